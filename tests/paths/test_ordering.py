"""Two changes at once must end as one order or the other would.

The first is held just before a system call while the second gets its chance, so each test is one worst interleaving.
"""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest

from safemcp import AccessDenied
from safemcp.core.fs import trees
from scoped import scoped

TREE = {"dir/a": "a", "dir/file": "old", "spare": "spare"}
CHANCE = 0.05  # seconds; the second change needs far less unless it is made to wait


def stream(root, mode):
    with root.open("dir/file", mode) as file:
        file.write("new")


# Each is given a Root and a directory on another device.
WRITES = {
    "update": lambda root, far: root.update("dir/file", bytes.upper),
    "append": lambda root, far: root.write_text("dir/file", "new", append=True),
    "write": lambda root, far: root.write_text("dir/file", "new"),
    "stream": lambda root, far: stream(root, "w"),
    "create": lambda root, far: root.write_text("dir/new", "new"),
    "mkdir": lambda root, far: root.mkdir("dir/new"),
    "copy": lambda root, far: root.copy("spare", "dir/new"),
}
REMOVALS = {
    "remove": lambda root, far: root.remove("dir/file"),
    "rename": lambda root, far: root.rename("dir/file", "moved"),
    "move far": lambda root, far: root.rename("dir/file", far / "moved"),
    "remove above": lambda root, far: root.remove("dir", recursive=True),
    "rename above": lambda root, far: root.rename("dir", "moved"),
    "move above far": lambda root, far: root.rename("dir", far / "moved"),
}


def outcome(act, *arguments):
    try:
        act(*arguments)
    except OSError as error:
        return error.errno
    return "done"


@contextmanager
def interleaved(calls, second):
    """Starts `second` in a thread just before this thread's first use of one of the calls. Gives its future."""
    first, started = threading.current_thread(), []

    def holding(original):
        def call(*arguments, **options):
            if threading.current_thread() is first and not started:
                started.append(pool.submit(second))
                wait(started, CHANCE)
            return original(*arguments, **options)

        return call

    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        for owner, name in calls:
            patch.setattr(owner, name, holding(getattr(owner, name)))
        yield started


PUBLISHING = [(os, "link"), (os, "mkdir")]
REMOVING = [(os, "unlink"), (trees, "rename_no_replace")]


@pytest.mark.parametrize("resolver", ["openat2"])
@pytest.mark.parametrize("removal", REMOVALS)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.slow
def test_a_write_beside_a_removal(make_root, top, other_device, build, snapshot, write, removal):
    root = make_root(write=[top, other_device])
    acts = {"write": WRITES[write], "removal": REMOVALS[removal]}

    def run(name):
        return outcome(acts[name], root, other_device)

    def afresh():
        for path in [*top.iterdir(), *other_device.iterdir()]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        build(top, TREE)

    orders = []
    for order in (["write", "removal"], ["removal", "write"]):
        afresh()
        orders.append(({name: run(name) for name in order}, snapshot(top), snapshot(other_device)))

    deleting = [(os, "unlink")] if "far" in removal else REMOVING
    for first, calls, second in [("write", PUBLISHING, "removal"), ("removal", deleting, "write")]:
        afresh()
        with interleaved(calls, lambda second=second: run(second)) as started:
            outcomes = {first: run(first)}
        outcomes[second] = started[0].result()
        assert (outcomes, snapshot(top), snapshot(other_device)) in orders, first


OTHER_PROCESS = """
import safemcp, sys
root = safemcp.Root(safemcp.Policy(write=sys.argv[1:3]))
print(flush=True)
sys.stdin.readline()
try:
    eval(sys.argv[3])
except OSError as error:
    sys.exit(error.errno)
"""


@contextmanager
def other_process(top, far, code):
    """Gives a function that lets it run the code, and returns its errno or 0."""
    command = [sys.executable, "-c", OTHER_PROCESS, top, far, code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()

        def release():
            process.stdin.close()
            return process.wait()

        yield release


@pytest.mark.parametrize("resolver", ["openat2"])
@pytest.mark.parametrize(
    ("code", "after"),
    [
        ("root.remove('dir/file')", {"dir": None, "dir/a": "a"}),
        ("root.remove('dir', recursive=True)", {}),
        ("root.rename('dir/file', 'moved')", {"dir": None, "dir/a": "a", "moved": "OLD"}),
    ],
)
def test_another_process_removes_only_after_an_update(root, top, build, snapshot, code, after):
    build(top, TREE)
    with other_process(top, top, code) as release, interleaved([(os, "rename")], release) as started:
        root.update("dir/file", bytes.upper)
    assert (started[0].result(), snapshot(top)) == (0, after | {"spare": "spare"})


@pytest.mark.parametrize("resolver", ["openat2"])
@pytest.mark.parametrize("source", ["dir", "dir/file"])
def test_another_process_cannot_update_what_a_move_is_about_to_delete(make_root, top, other_device, build, source):
    build(top, {"dir/file": "old"})
    root = make_root(write=[top, other_device])
    with (
        other_process(top, top, "root.update('dir/file', bytes.upper)") as release,
        interleaved([(os, "unlink")], release) as started,
    ):
        root.rename(source, other_device / "moved")
    assert started[0].result() == errno.ENOENT


def test_an_append_does_not_replace_a_file_that_arrives_at_the_last_moment(root, top, build, snapshot):
    build(top, {"spare": "spare"})
    with interleaved([(os, "link")], lambda: (top / "spare").rename(top / "file")):
        root.write_text("file", " new", append=True)
    assert snapshot(top) == {"file": "spare new"}


def test_a_chmod_beside_an_update_is_not_lost(root, top, build):
    build(top, TREE)
    with interleaved([(os, "link")], lambda: root.chmod("dir/file", 0o700)):
        root.update("dir/file", bytes.upper)
    assert ((top / "dir/file").read_text(), (top / "dir/file").stat().st_mode & 0o777) == ("OLD", 0o700)


def test_a_write_is_not_carried_to_a_protected_name(root, top, build, snapshot):
    build(top, {"staging": None})
    with pytest.raises(AccessDenied):
        root.write_text(".config/fish", "x")
    with pytest.raises(FileNotFoundError, match="moved or deleted"), root.open("staging/fish", "w") as file:
        root.rename("staging", ".config")
        file.write("x")
    assert snapshot(top) == {".config": None}


def test_waiting_can_be_cancelled_and_holds_up_no_other_name(root, top, build, snapshot):
    build(top, TREE)
    deleting, finish = threading.Event(), threading.Event()
    ticks = []

    def hold():
        deleting.set()
        finish.wait()

    def cancel_the_second_time():
        ticks.append(None)
        if len(ticks) == 2:
            raise InterruptedError

    with ThreadPoolExecutor(1) as pool:
        removal = pool.submit(scoped(root, hold).remove, "dir", recursive=True)
        try:
            deleting.wait()
            root.write_text("dir2", "free")
            with pytest.raises(InterruptedError):
                scoped(root, cancel_the_second_time).write_text("dir/file", "new")
        finally:
            finish.set()
    removal.result()
    assert snapshot(top) == {"spare": "spare", "dir2": "free"}


def test_a_lock_that_another_program_keeps_is_waited_for_once(root, top, build, monkeypatch):
    build(top, {f"dir/{number}": "" for number in range(20)})
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    fd = os.open(top / "dir", os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        root.remove("dir", recursive=True)
    finally:
        os.close(fd)
    assert (os.listdir(top), sum(pauses)) == ([], pytest.approx(1))
