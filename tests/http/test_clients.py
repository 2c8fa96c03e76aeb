"""What real clients send that is not quite what the server listed, on the oldest revision and the newest."""

from pathlib import Path

import pytest
from mcp.shared.exceptions import MCPError
from mcp_types.version import OLDEST_SUPPORTED_VERSION

from wire import script

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.fixture(scope="module")
def server(serve, toy, tmp_path_factory):
    with serve(*toy, tmp_path_factory.mktemp("clients")) as server:
        yield server


async def test_an_extra_argument_is_ignored_and_a_near_miss_is_not(server, revision):
    async with server.client(server.token, revision) as client:
        answer, note = (await client.sdk.call_tool("echo", {"text": "hi", "explanation": "x"})).content
        assert answer.text == "hi"
        assert "ignored 'explanation'" in note.text
        assert "Did you mean 'text'?" in await client.error("echo", Text="hi")


async def test_an_unknown_tool_or_cursor_is_a_protocol_error(server, revision):
    async with server.client(server.token, revision) as client:
        with pytest.raises(MCPError, match="Unknown tool: ecko") as tool:
            await client.sdk.call_tool("ecko", {})
        with pytest.raises(MCPError, match="Invalid cursor") as cursor:
            await client.sdk.list_tools(cursor="page-2")
        assert tool.value.code == cursor.value.code == -32602


def test_a_retry_without_roots_is_sent_back_again(server):
    meta = {"protocolVersion": "2026-07-28", "clientCapabilities": {"roots": {}}}
    params = {"name": "read", "arguments": {"path": "f"}}
    params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
    headers = {"mcp_protocol_version": "2026-07-28", "mcp_method": "tools/call", "mcp_name": "read"}
    for responses in ({}, {"roots": {"action": "decline"}}, {"roots": {"roots": [1]}}):
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params | {"inputResponses": responses}}
        assert "roots" in server.post(server.token, body, **headers).json()["result"]["inputRequests"]


async def test_a_call_fails_until_the_session_lists_its_roots(serve, toy, tmp_path):
    (tmp_path / "part").mkdir()
    (tmp_path / "part/f").write_text("narrowed")
    roots = [Path("relative, so the client fails to list it")]
    with serve(*toy, tmp_path) as server:
        async with server.client(server.token, OLDEST_SUPPORTED_VERSION, roots) as client:
            assert "did not list them" in await client.error("read", path="part/f")
            roots[:] = [tmp_path / "part"]
            assert await client.ok("read", path="f") == "narrowed"


def test_a_flood_of_values_is_refused(serve, tmp_path):
    with serve(script("safemcp-filesystem"), tmp_path) as server:
        body = b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":[' + b"{}," * 1_000_000 + b"0]}}"
        answer = server.post(server.token, body)
        assert answer.status_code == 400
        assert "over 250000 values" in answer.json()["error"]["message"]
