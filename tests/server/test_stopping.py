"""A server that is told to stop lets its calls clean up, and does stop."""

import os
import signal
import sys
from pathlib import Path

import pytest

from waiting import eventually, gone
from wire import Wire, script

pytestmark = pytest.mark.slow

STOPPING = [sys.executable, Path(__file__).with_name("stopping_server.py")]


def start(command, directory, where):
    """In a process group of its own. Without a directory on the command line, a worker runs the tools."""
    granted = [directory] if where == "server" else []
    return Wire(*command, *granted, roots=[directory.as_uri()], start_new_session=True)


def stop(wire, how):
    match how.split():
        case ["stdin"]:
            wire.process.stdin.close()
        case [name, "group"]:
            os.killpg(wire.process.pid, signal.Signals[name])
        case [name]:
            wire.process.send_signal(signal.Signals[name])
    assert wire.process.wait(30) == 0
    assert "Traceback" not in wire.stderr


def begin(wire, tool, directory):
    wire.call("stage", directory=str(directory / "absent"))  # a call that is waited for gets the roots answered
    return wire.start(tool, directory=str(directory))


@pytest.mark.parametrize(
    ("where", "tool", "how"),
    [
        *(("server", "stage", how) for how in ("SIGTERM", "SIGINT", "SIGHUP", "stdin")),
        *(("worker", "stage", how) for how in ("SIGTERM", "SIGTERM group", "SIGINT group", "SIGHUP group", "stdin")),
        ("server", "stage_isolated", "SIGTERM"),
        ("worker", "stage_isolated", "SIGTERM group"),
    ],
)
def test_calls_have_unwound_by_the_time_it_exits(tmp_path, where, tool, how):
    with start(STOPPING, tmp_path, where) as wire:
        begin(wire, tool, tmp_path)
        eventually((tmp_path / "staging").exists)
        stop(wire, how)
        assert not list(tmp_path.iterdir())


def test_a_cancelled_isolated_tool_cleans_up(tmp_path):
    with start(STOPPING, tmp_path, "server") as wire:
        id = begin(wire, "stage_isolated", tmp_path)
        eventually((tmp_path / "staging").exists)
        wire.notify("notifications/cancelled", {"requestId": id})
        eventually(lambda: not list(tmp_path.iterdir()))


@pytest.mark.parametrize(("tool", "how"), [("block", "SIGTERM"), ("block_isolated", "SIGTERM group")])
def test_a_tool_that_will_not_unwind_does_not_keep_it_alive(tmp_path, tool, how):
    with start(STOPPING, tmp_path, "server") as wire:
        begin(wire, tool, tmp_path)
        eventually((tmp_path / "pid").exists)
        stop(wire, how)
        assert gone(int((tmp_path / "pid").read_text()))


def test_under_nohup_it_survives_a_hangup(tmp_path):
    with start(["nohup", script("safemcp-filesystem")], tmp_path, "worker") as wire:
        wire.ok("write_file", path="a", content="kept")
        os.killpg(wire.process.pid, signal.SIGHUP)
        assert wire.ok("read_text_file", path="a") == "kept"


@pytest.mark.parametrize("where", ["server", "worker"])
def test_a_tree_copy_leaves_nothing_behind(tmp_path, where):
    (tree := tmp_path / "tree").mkdir()
    for number in range(5000):
        (tree / str(number)).touch()
    with start([script("safemcp-filesystem")], tmp_path, where) as wire:
        wire.ok("list_allowed_directories")
        wire.start("copy_file", source="tree", destination="copy")
        eventually(lambda: len(os.listdir(tmp_path)) > 1)
        stop(wire, "SIGTERM")
        assert set(os.listdir(tmp_path)) <= {"tree", "copy"}
