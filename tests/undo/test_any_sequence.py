"""Undo restores any sequence of calls, each of any sequence of operations, and undoing the undos brings all back."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from undo_calls import Calls

PATHS = st.lists(st.sampled_from(["a", "b", "c\udcff\n"]), min_size=1, max_size=3).map("/".join)


def announced(first_effect, act, second_effect=None):
    """An operation of a command. Like the broker, it announces real paths, and may then fail."""

    def operation(call, first, second, number):
        first, second = (Path(os.path.realpath(path.parent), path.name) for path in (first, second))
        call.announce(first_effect, first)
        if second_effect:
            call.announce(second_effect, second)
        act(first, second, number)

    return operation


def overwrite_keeping_size_and_time(path, _, number):
    status = path.lstat()
    if stat.S_ISREG(status.st_mode):
        path.write_bytes(bytes([number]) * status.st_size)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def append(path, _, number):
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK), "wb") as file:
        file.write(bytes([number]))


def chmod(path, _, number):
    if not path.is_symlink():
        path.chmod([0o500, 0o555, 0o700, 0o1777, 0o2750][number % 5])


def link(source, target, _):
    if stat.S_ISREG(source.lstat().st_mode):
        os.link(source, target)


OPERATIONS = {
    "append": announced("write", append),
    "overwrite": announced("write", overwrite_keeping_size_and_time),
    "chmod": announced("write", chmod),
    "touch": announced("write", lambda path, _, number: os.utime(path, (number, number), follow_symlinks=False)),
    "mkdir": announced("write", lambda path, *_: path.mkdir()),
    "mkfifo": announced("write", lambda path, *_: os.mkfifo(path)),
    "symlink": announced("write", lambda path, target, _: path.symlink_to(target.name)),
    "link": announced("write", link, "write"),
    "unlink": announced("delete", lambda path, *_: path.unlink()),
    "rmdir": announced("delete", lambda path, *_: path.rmdir()),
    "rename": announced("delete", lambda source, target, _: source.rename(target), "write"),
    "Root.write": lambda call, path, _, number: call.files.write_bytes(path, bytes([number]) * number),
    "Root.mkdir": lambda call, path, *_: call.files.mkdir(path, parents=True),
    "Root.copy": lambda call, source, target, _: call.files.copy(source, target),
    "Root.rename": lambda call, source, target, _: call.files.rename(source, target),
    "Root.remove": lambda call, path, *_: call.files.remove(path, recursive=True),
}
CALLS = st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), PATHS, PATHS, st.integers(0, 9)), min_size=3, max_size=12)


def furnish(top):
    (top / "a/a").mkdir(parents=True)
    (top / "a/b").write_text("linked")
    (top / "a/a/a").write_text("alone")
    (top / "a/a/b").mkdir()
    os.link(top / "a/b", top / "b")


@settings(max_examples=30)
@given(sequence=st.lists(CALLS, min_size=1, max_size=4), cut_off=st.booleans())
def test_undo_restores_any_sequence(picture, sequence, cut_off):
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", f"{scratch}/state")
        top = Path(scratch, "work").resolve()
        furnish(top)
        calls = Calls(top)
        history = []
        for operations in sequence:
            before = picture(top)
            with calls.call() as call:
                for name, first, second, number in operations:
                    with suppress(OSError):
                        OPERATIONS[name](call, top / first, top / second, number)
            last = calls.last()
            if last and last.id == call.recording.id:
                history.append((before, picture(top)))
                if cut_off:
                    (last.directory / "end.json").unlink()
            else:
                assert picture(top) == before

        undos = []
        for before, _ in reversed(history):
            calls.undo()
            undos.append(calls.last().id)
            assert picture(top) == before
        for (_, after), undo in zip(history, reversed(undos), strict=True):
            calls.undo(undo)
            assert picture(top) == after
        for before, _ in reversed(history):
            calls.undo()
            assert picture(top) == before
