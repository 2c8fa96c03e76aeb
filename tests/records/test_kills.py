"""A kill at each step of each writing tool. After a restart, the answer must be true and a repeat harmless."""

import itertools
import sys
from pathlib import Path

import pytest

from wire import Wire, script

pytestmark = pytest.mark.slow

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "tests", "version": "1"}}
BEFORE = {"a": "old"}
# A tool's arguments in a directory, and what it leaves there.
CASES = {
    "write_file": (lambda d: {"path": f"{d}/a", "content": "+", "append": True}, {"a": "old+"}),
    "edit_file": (lambda d: {"path": f"{d}/a", "edits": [{"oldText": "old", "newText": "older"}]}, {"a": "older"}),
    "create_directory": (lambda d: {"path": f"{d}/b"}, {"a": "old", "b": None}),
    "move_file": (lambda d: {"source": f"{d}/a", "destination": f"{d}/b"}, {"b": "old"}),
    "copy_file": (lambda d: {"source": f"{d}/a", "destination": f"{d}/b"}, {"a": "old", "b": "old"}),
    "delete_path": (lambda d: {"path": f"{d}/a"}, {}),
}


def contents(directory):
    paths = (path for path in directory.iterdir() if not path.match(".safemcp-*.tmp"))
    return {path.name: path.read_text() if path.is_file() else None for path in paths}


def survives(server, tool, **arguments):
    number = server.start(tool, **arguments)
    while number not in server.replies and not server.notifications:
        server.pump()
    if not server.notifications:
        return True
    assert server.notifications.pop()["method"] == "killed"
    server.request("initialize", HELLO)
    server.notify("notifications/initialized")
    return False


@pytest.fixture(scope="module")
def aftermath(tmp_path_factory):
    top = tmp_path_factory.mktemp("kills").resolve()
    log = top / "log"
    killed = {tool: [] for tool in CASES}
    with Wire(sys.executable, Path(__file__).with_name("dying_server.py"), top, "--audit-log", log) as server:
        for tool, (arguments, _) in CASES.items():
            for step in itertools.count(1):
                (directory := top / f"{tool}-{step}").mkdir()
                (directory / "a").write_text("old")
                if survives(server, tool, **arguments(directory), operation_id=directory.name):
                    break
                killed[tool].append(directory)
    with Wire(script("safemcp-filesystem"), top, "--audit-log", log) as server:
        yield server, killed, log


@pytest.mark.parametrize("tool", CASES)
def test_a_kill_at_each_step(aftermath, tool):
    server, killed, _ = aftermath
    arguments, after = CASES[tool]
    seen = set()
    for directory in killed[tool]:
        found = contents(directory)
        assert found in (BEFORE, after)
        answer = server.call("get_operation", operation_id=directory.name)["structuredContent"]
        seen.add((answer["status"], found == after))
        assert bool(answer["state"]) == (answer["status"] != "not_applied")
        for state in answer["state"] or ():
            name = Path(state["path"]).name
            assert (state["type"] != "absent") == (name in found)
            assert state.get("size") == (found.get(name) and len(found[name]))
        for _ in range(2):
            repeat = server.call(tool, **arguments(directory), operation_id=directory.name)
            assert bool(repeat.get("isError")) == (answer["status"] == "unknown")
            assert contents(directory) == (found if answer["status"] == "unknown" else after)
    assert seen == {("not_applied", False), ("unknown", False), ("unknown", True), ("committed", True)}


def test_the_chain_survives_them_all(aftermath, log_command):
    log = aftermath[2]
    assert b'"event":"recovery"' in log.read_bytes()
    assert log_command("verify", log)[0] == 0
