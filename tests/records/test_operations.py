"""Calls with an operation_id, through real servers."""

import hashlib
import sys
import uuid
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from waiting import eventually
from wire import Wire, script, text_of

META = "safemcp/operation"
GATED = str(Path(__file__).with_name("gated_server.py"))


@pytest.fixture
def op():
    return str(uuid.uuid4())


@pytest.fixture
def file(tmp_path):
    return tmp_path.resolve() / "file"


@pytest.fixture
def append(file, op):
    return {"path": str(file), "content": "x", "append": True, "operation_id": op}


@pytest.fixture(scope="module")
def gated(shared):
    command = (sys.executable, GATED, shared.top, shared.log)
    with Wire(*command) as one, Wire(*command) as two:
        yield one, two


def look(server, op):
    return server.call("get_operation", operation_id=op)["structuredContent"]


def state_of(file):
    data = file.read_bytes()
    return [{"path": str(file), "type": "file", "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}]


def test_every_writing_tool_takes_an_id(shared):
    tools = shared.one.tools()
    writing = {name for name, tool in tools.items() if not tool["annotations"]["readOnlyHint"]}
    assert len(writing) == 6
    taking = {name for name, tool in tools.items() if "operation_id" in tool["inputSchema"].get("properties", {})}
    assert taking == writing | {"get_operation"}


def test_a_repeat_returns_the_first_outcome(shared, file, op):
    file.write_text("a\n")
    edit = {"path": str(file), "edits": [{"oldText": "a", "newText": "aa"}], "operation_id": op}
    first = shared.one.call("edit_file", **edit)
    state = state_of(file)
    assert first["_meta"][META] == {"id": op, "status": "committed", "state": state}
    file.write_text("a later\n")
    again = shared.one.call("edit_file", dryRun=False, **dict(reversed(edit.items())))
    assert again["_meta"][META].pop("replayed")
    assert again == first
    assert file.read_text() == "a later\n"
    assert look(shared.one, op)["state"] == state
    assert len(shared.entries(operation=op, event="repeat")) == 1


def test_without_an_id_each_call_acts(shared, file):
    for _ in range(2):
        result = shared.one.call("write_file", path=str(file), content="x", append=True)
    assert file.read_text() == "xx"
    assert result["_meta"][META] == {"status": "committed", "state": state_of(file)}


def test_concurrent_repeats_on_two_servers(shared, file, append):
    calls = [(server, server.start("write_file", **append)) for _ in range(6) for server in (shared.one, shared.two)]
    facts = [server.reply(number)["result"]["_meta"][META] for server, number in calls]
    assert file.read_text() == "x"
    assert [fact.get("replayed") for fact in facts].count(None) == 1
    assert all(fact["status"] == "committed" and fact["state"] == state_of(file) for fact in facts)


def test_the_same_id_with_other_arguments(shared, file, append, op):
    shared.one.ok("write_file", **append)
    for server in (shared.one, shared.two):
        assert "other arguments" in server.error("write_file", **{**append, "content": "y"})
        assert "other arguments" in server.error("delete_path", path=str(file), operation_id=op)
    assert file.read_text() == "x"
    assert look(shared.two, op)["status"] == "committed"


@pytest.mark.parametrize("bad", ["", "a b", "a\n", "é", "x" * 201, 7])
def test_a_bad_id_does_nothing(shared, file, bad):
    assert "operation_id" in shared.one.error("write_file", path=str(file), content="x", operation_id=bad)
    assert not file.exists()


def test_a_failure_is_an_outcome_too(shared, file, op):
    assert "not seen" in look(shared.one, op)["message"]
    first = shared.one.error("delete_path", path=str(file), operation_id=op)
    file.write_text("made since")
    assert shared.one.error("delete_path", path=str(file), operation_id=op) == first
    assert "new operation_id" in shared.two.error("delete_path", path=str(file), operation_id=op)
    assert look(shared.two, op)["status"] == "not_applied"
    assert file.exists()


def test_a_failure_on_a_directory_is_unknown(shared, file, op):
    file.write_text("")
    first = shared.one.error("delete_path", path=str(file.parent), operation_id=op)
    again = shared.one.error("delete_path", path=str(file.parent), operation_id=op)
    assert again.startswith(first)
    assert "Status: unknown" in again
    assert look(shared.one, op)["state"] == [{"path": str(file.parent), "type": "directory"}]


def test_a_failure_that_made_some_parents_is_unknown(shared, file, op):
    assert "ENAMETOOLONG" in shared.one.error("create_directory", path=f"{file}/{'x' * 300}", operation_id=op)
    assert file.is_dir()
    assert look(shared.one, op)["status"] == "unknown"


def test_a_dry_run_does_not_claim_an_effect(shared, file, op):
    file.write_text("a")
    shared.one.ok("edit_file", path=str(file), edits=[{"oldText": "a", "newText": "b"}], dryRun=True, operation_id=op)
    assert "change nothing" in look(shared.one, op)["message"]


@pytest.mark.slow
def test_a_repeat_waits_for_the_first(gated, file, op):
    one, two = gated
    call = {"path": str(file), "gate": f"{file}.gate", "operation_id": op}
    calls = [(one, one.start("add", **call))]
    eventually(lambda: look(two, op)["status"] == "running")
    calls += [(server, server.start("add", **call)) for server in gated]
    assert "other arguments" in two.error("add", **call, early=True)
    assert look(one, op)["status"] == "running"
    Path(call["gate"]).touch()
    assert not any(server.reply(number)["result"].get("isError") for server, number in calls)
    assert file.read_text() == "x\n"


@pytest.mark.parametrize(
    ("early", "heed", "status"), [(False, True, "not_applied"), (True, True, "unknown"), (True, False, "committed")]
)
def test_a_repeat_after_cancellation(gated, file, op, early, heed, status):
    one, two = gated
    call = {"path": str(file), "gate": f"{file}.gate", "early": early, "heed": heed, "operation_id": op}
    number = one.start("add", **call)
    eventually(lambda: look(two, op)["status"] == "running" and file.exists() == early)
    one.notify("notifications/cancelled", {"requestId": number})
    one.request("ping")
    if heed:
        eventually(lambda: look(two, op)["status"] != "running")
    Path(call["gate"]).touch()
    eventually(lambda: look(two, op)["status"] != "running")
    assert look(one, op)["status"] == status
    for server in gated:
        assert bool(server.call("add", **call).get("isError")) == (status == "unknown")
    assert file.read_text() == "x\n"


def test_ids_belong_to_a_kind_of_server(shared, gated, append, op):
    shared.one.ok("write_file", **append)
    assert look(gated[0], op)["status"] == "not_applied"


@pytest.mark.slow
def test_without_a_log_and_with_the_clients_roots(file, append, op):
    with Wire(script("safemcp-filesystem"), roots=[file.parent.as_uri()]) as server:
        assert "--audit-log" in look(server, op)["message"]
        assert server.ok("write_file", **append) == server.ok("write_file", **append)
        assert look(server, op)["state"] == state_of(file)
    assert file.read_text() == "x"


@pytest.mark.slow
@pytest.mark.anyio
async def test_the_sdk_accepts_a_repeat_from_a_new_server(shared, file, append, op):
    shared.one.ok("write_file", **append)
    args = [str(shared.top), "--audit-log", str(shared.log)]
    async with Client(StdioServerParameters(command=script("safemcp-filesystem"), args=args)) as client:
        repeat = await client.call_tool("write_file", append)
        assert not repeat.is_error
        assert "Status: committed" in repeat.structured_content["content"]
        assert repeat.meta[META] == {"id": op, "status": "committed", "state": state_of(file), "replayed": True}
        for id, status in ((op, "committed"), ("never", "not_applied")):
            assert (await client.call_tool("get_operation", {"operation_id": id})).structured_content[
                "status"
            ] == status
        for _ in range(2):
            assert not (await client.call_tool("write_file", {**append, "operation_id": f"{op}2"})).is_error
    assert file.read_text() == "xx"


def test_a_lost_result_that_text_cannot_stand_in_for(gated, file, op):
    call = {"path": str(file), "operation_id": op}
    for _ in range(2):
        assert gated[0].call("count", **call)["structuredContent"] == {"lines": 1}
    repeat = gated[1].call("count", **call)
    assert repeat["isError"]
    assert "Status: committed" in text_of(repeat)
    assert file.read_text() == "x\n"
