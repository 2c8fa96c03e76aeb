"""One thread closes what another is using, and the next open takes the freed descriptor's number."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from safemcp.core.fs import anchors, replacement


@pytest.fixture
def take_numbers(tmp_path, top, build):
    """Opens another directory, with the same names in it, under every low number that is free."""
    build(tmp_path, {"top/file": "ours", "other/file": "another's"})
    with ExitStack() as stack:

        def take_numbers():
            for _ in range(16):
                stack.callback(os.close, os.open(tmp_path / "other", os.O_RDONLY))

        yield take_numbers


def before_first_call(monkeypatch, owner, name, interruption):
    """Runs `interruption` in another thread, at the last moment before the function is entered."""
    original = getattr(owner, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(interruption).result()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, interrupted)


def test_a_read_under_way_stays_in_its_directory(take_numbers, make_root, top, resolver, monkeypatch):
    before = len(os.listdir("/proc/self/fd"))
    root = make_root(write=[top])
    function = "opener_beneath" if resolver == "openat2" else "descend"
    before_first_call(monkeypatch, anchors, function, lambda: (root.close(), take_numbers()))
    assert root.read_text("file") == "ours"
    assert len(os.listdir("/proc/self/fd")) == before + 16  # the read was the last use, so it closed the Root's
    with pytest.raises(ValueError, match="closed"):
        root.read_text("file")


@pytest.mark.parametrize("end", [list, lambda walk: walk.close()], ids=["moves on", "closes"])
@pytest.mark.parametrize(
    ("function", "size"),
    [
        ("stat", lambda entry: entry.stat().st_size),
        ("open", lambda entry: len(entry.read_bytes(99))),
    ],
)
def test_an_entry_stays_in_its_directory(take_numbers, root, monkeypatch, end, function, size):
    walk = root.walk()
    entry = next(walk)
    before_first_call(monkeypatch, os, function, lambda: (end(walk), take_numbers()))
    assert size(entry) == size(entry) == len("ours")
    root.close()
    with pytest.raises(ValueError, match="closed"):
        size(entry)


def test_an_entry_never_uses_a_directory_that_the_walk_has_yet_to_recognise(root, tmp_path, top, build, monkeypatch):
    build(tmp_path, {"top/a-file": "ours", "top/b/" + "d/" * 20 + "end": "", "other/a-file": "another's"})
    walk, seen, samestat = root.walk(), set(), os.path.samestat
    first = next(walk)
    assert any(entry.name == "end" for entry in walk)
    (top / "b").rename(tmp_path / "other/b")
    monkeypatch.setattr(os.path, "samestat", lambda a, b: seen.add(first.read_bytes(99)) or samestat(a, b))
    with pytest.raises(OSError, match="Stale"):
        list(walk)
    assert seen == {b"ours"}


def test_a_writer_that_outlives_its_root_writes_its_own_file(take_numbers, root, tmp_path, top):
    with root.open("file", "w") as writer:
        root.close()
        take_numbers()
        writer.write("new")
    assert ((top / "file").read_text(), (tmp_path / "other/file").read_text()) == ("new", "another's")


def test_two_threads_close_one_writer(root, top, monkeypatch):
    """Both find it open, since the first is held between that check and closing."""
    writer, commits, both_in = root.open("file", "wb"), [], threading.Barrier(2)
    writer.write(b"new")
    commit = replacement.Replacement.commit

    def counted_commit(self, *arguments, **options):
        commits.append(self)
        commit(self, *arguments, **options)

    monkeypatch.setattr(replacement.Replacement, "commit", counted_commit)
    closed = type(writer).closed

    def slow_closed(self):
        answer = closed.__get__(self)
        with suppress(threading.BrokenBarrierError):
            both_in.wait(0.1)
        return answer

    monkeypatch.setattr(type(writer), "closed", property(slow_closed), raising=False)
    with ThreadPoolExecutor(2) as pool:
        for closing in [pool.submit(writer.close) for _ in range(2)]:
            closing.result()
    assert (len(commits), (top / "file").read_text()) == (1, "new")
