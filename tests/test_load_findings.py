"""Faults that only size or a failing client brings out. tests/load/ meets them at full scale."""

import os
import sys
import tempfile
import tracemalloc

import pytest

from safemcp import Policy, Root, Sandbox
from safemcp.core.fs import replacement, walk
from scoped import scoped
from waiting import eventually
from wire import Wire, script

pytestmark = pytest.mark.slow


class Stop(Exception):
    pass


def stopping(root, condition):
    """A view that is cancelled once the condition holds."""

    def tick():
        if condition():
            raise Stop

    return scoped(root, tick)


@pytest.fixture
def wide(tmp_path):
    (tmp_path / "wide").mkdir()
    for number in range(50):
        (tmp_path / f"wide/{number:02}").touch()
    with Root(tmp_path) as root:
        yield root


def test_deleting_one_wide_directory_can_be_cancelled(wide, tmp_path):
    with pytest.raises(Stop):
        stopping(wide, lambda: not (tmp_path / "wide/00").exists()).remove("wide", recursive=True)
    assert len(os.listdir(tmp_path / "wide")) == 49


def test_listing_one_wide_directory_can_be_cancelled_throughout(wide, monkeypatch):
    monkeypatch.setattr(walk, "_BATCH", 10)
    ticks = []
    view = stopping(wide, lambda: ticks.append(None))
    assert next(view.walk("wide")).name == "00"
    assert len(ticks) >= 5  # while the names were read
    ticks.clear()
    assert [entry.name for entry in view.scandir("wide")] == [f"{number:02}" for number in range(50)]
    assert len(ticks) >= 50


def test_a_deep_walk_does_not_keep_the_path_of_every_level(tmp_path):
    deep = "/".join(["d" * 100] * 250)
    with Root(tmp_path) as root:
        root.mkdir(deep, parents=True)
        root.write_text(f"{deep[:201]}/later", "")
        tracemalloc.start()
        try:
            later = [(entry.relative, entry.path) for entry in root.walk() if entry.name == "later"]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        root.remove(deep[:100], recursive=True)
    assert later == [(f"{deep[:201]}/later", f"{tmp_path}/{deep[:201]}/later")]
    assert peak < 250 * len(deep) / 4


def test_a_long_copy_never_has_much_to_sync(wide, tmp_path, monkeypatch):
    monkeypatch.setattr(replacement, "_CHUNK", 100)
    monkeypatch.setattr(replacement, "_MOST_UNSYNCED", 300)
    synced = []
    monkeypatch.setattr(os, "fdatasync", lambda fd: synced.append(os.fstat(fd).st_size))
    (tmp_path / "file").write_bytes(data := bytes(range(250)) * 4)
    wide.copy("file", "copy")
    assert (synced, (tmp_path / "copy").read_bytes()) == ([300, 600, 900], data)


@pytest.mark.parametrize("without", [[], ["namespaces"]], ids=["namespaces", "without"])
def test_a_deep_and_locked_home_is_removed(tmp_path, monkeypatch, without):
    for name in ("work", "temp"):
        (tmp_path / name).mkdir()
    (tmp_path / "work/kept").touch()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    levels = sys.getrecursionlimit() + 100
    command = f"mkdir -p ~/{'d/' * levels} && ln -s $PWD ~/d/link && touch ~/d/d/file && chmod 0 ~/d/d ~/d"
    with Sandbox(Policy(write=[tmp_path / "work"], without=without)) as sandbox:
        assert sandbox.run(["bash", "-c", command]).exit_code == 0
        assert os.listdir(tmp_path / "temp")
    eventually(lambda: not os.listdir(tmp_path / "temp"))
    assert os.listdir(tmp_path / "work") == ["kept"]


def test_the_server_ends_when_a_client_that_never_read_hangs_up(tmp_path):
    (tmp_path / "file").write_text("x" * 40_000_000)  # it is in the answer twice: more than the server will queue
    with Wire(script("safemcp-filesystem"), tmp_path, "--max-output", 64 << 20) as server:
        server.start("read_text_file", path="file")
        server.process.stdout.peek(1)
        server.begin("ping")
        server.process.stdin.close()
        assert server.process.wait(60) == 0
