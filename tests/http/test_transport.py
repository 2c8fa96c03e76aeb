"""One server, with no token configured, and what it does with each kind of request."""

import json
import socket

import anyio
import pytest
from mcp.shared.exceptions import MCPError
from mcp_types.version import OLDEST_SUPPORTED_VERSION

from waiting import eventually

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def server(serve, toy, tmp_path_factory):
    top = tmp_path_factory.mktemp("transport")
    for name in ("work", "work/one", "work/two", "outside"):
        (top / name).mkdir()
        (top / name / "f").write_text(name)
    policy = top / "policy.toml"
    policy.write_text('version = 1\n[http]\nnames = ["MCP.example.com"]\norigins = ["https://app.example.com"]')
    with serve(*toy, top / "work", "--policy", policy) as server:
        server.work = top / "work"
        yield server
        assert "Traceback" not in server.stderr


async def test_the_random_token_lets_a_client_in(server, revision):
    assert len(server.token) >= 43
    assert "Listening on http://127.0.0.1:" in server.stderr
    async with server.client(server.token, revision) as client:
        assert await client.ok("whoami") == "default"
        assert await client.ok("echo", text="caf\u00e9\r\n\U0001f600") == "caf\u00e9\r\n\U0001f600"
        assert client.sdk.server_capabilities.resources is client.sdk.server_capabilities.prompts is None
        assert (await client.sdk.list_resources()).resources == (await client.sdk.list_prompts()).prompts == []


def test_nothing_is_served_without_it(server):
    for value in ("", "Bearer", "Bearer wrong", f"Basic {server.token}", f"Bearer {server.token}x", b"Bearer \xff"):
        reply = server.post(None, authorization=value)
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, 'Bearer error="invalid_token"')
    for method in ("GET", "POST", "DELETE", "OPTIONS"):
        assert server.http.request(method, server.url, params={"access_token": server.token}).status_code == 401
    assert server.post(None, authorization=f"bearer  {server.token}").status_code == 200
    assert "/mcp" in server.http.get(server.url.removesuffix("mcp")).text


def test_host_and_origin_are_checked(server):
    for host in (f"localhost:{server.port}", f"[::1]:{server.port}", "mcp.EXAMPLE.com"):
        assert server.post(server.token, host=host).status_code == 200
    for host in ("other.example", f"localhost.other.example:{server.port}", "localhost:1", "mcp.example.com:1", ""):
        assert server.post(server.token, host=host).status_code == 421
    for origin in (f"http://localhost:{server.port}", "https://app.example.com"):
        assert server.post(server.token, origin=origin).status_code == 200
    for origin in ("https://other.example", "null", "http://localhost:1", "http://app.example.com", ""):
        reply = server.post(server.token, origin=origin)
        assert (reply.status_code, "origins" in reply.text) == (403, True)


@pytest.mark.slow
def test_they_are_checked_on_any_address(serve, toy, tmp_path, server):
    with serve(*toy, tmp_path, address="0.0.0.0:0") as wide:
        assert "Put TLS in front" in wide.stderr
        assert wide.post(wide.token).status_code == 200
        assert wide.post(wide.token, host=f"other.example:{wide.port}").status_code == 421
        assert wide.post(wide.token, origin="http://other.example").status_code == 403
        assert wide.post(server.token).status_code == 401


def test_a_browser_is_answered_only_for_a_listed_origin(server):
    ask = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    listed = server.http.options(server.url, headers=ask | {"origin": "https://app.example.com"})
    assert (listed.status_code, listed.headers["access-control-allow-origin"]) == (200, "https://app.example.com")
    other = server.http.options(server.url, headers=ask | {"origin": "https://other.example"})
    assert (other.status_code, other.headers.get("access-control-allow-origin")) == (403, None)
    reply = server.post(server.token, origin="https://app.example.com")
    assert "Mcp-Session-Id" in reply.headers["access-control-expose-headers"]


async def test_a_message_past_a_limit_is_refused_and_the_client_carries_on(server, revision):
    async with server.client(server.token, revision) as client:
        with pytest.raises(MCPError, match="over 65536 bytes"):
            await client.ok("echo", text="x" * 70_000)
        with pytest.raises(MCPError, match="over 16 levels"):
            await client.ok("echo", text=json.loads("[" * 20 + "]" * 20))
        assert await client.ok("echo", text="x" * 60_000) == "x" * 60_000


def test_bad_bodies(server):
    assert server.post(server.token, (b" " * 10_000 for _ in range(7))).status_code == 413  # chunked
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 60_000, b'{"jsonrpc": "2.0", "id": {}, "method": "ping"}'):
        reply = server.post(server.token, body)
        assert (reply.status_code, reply.json()["error"]["code"] in (-32700, -32600)) == (400, True)


def test_a_body_that_will_be_too_large_is_not_waited_for(server):
    head = f"POST /mcp HTTP/1.1\r\nHost: localhost:{server.port}\r\nAuthorization: Bearer {server.token}\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as stream:
        stream.sendall(f"{head}Content-Length: {1 << 40}\r\n\r\n{{".encode())
        assert stream.recv(100).startswith(b"HTTP/1.1 413")


async def test_progress_arrives_while_the_call_runs(server, revision):
    go, seen = server.work / f"go-{revision}", []

    async def note(done, total, message):
        seen.append(done)
        if len(seen) == 3:
            go.touch()

    async with server.client(server.token, revision) as client:
        arguments = {"path": str(go), "ended": str(server.work / "ended")}
        result = await client.sdk.call_tool("wait_for", arguments, progress_callback=note)
    assert result.content[0].text == "released"
    assert seen == sorted(set(seen))


async def test_cancelling_stops_the_tool(server, revision):
    ended = server.work / f"cancelled-{revision}"

    async def cancel(*progress):
        scope.cancel()

    async with server.client(server.token, revision) as client:
        with anyio.CancelScope() as scope:
            await client.sdk.call_tool("wait_for", {"path": "never", "ended": str(ended)}, progress_callback=cancel)
        assert scope.cancelled_caught
        await anyio.to_thread.run_sync(eventually, ended.exists)
        assert await client.ok("echo", text="still here") == "still here"


async def test_roots_narrow_their_own_session_only(server, revision):
    work, roots = server.work, [server.work / "one"]
    async with (
        server.client(server.token, revision, roots) as one,
        server.client(server.token, revision, [work / "two"]) as two,
        server.client(server.token, revision, [work.parent / "outside"]) as stray,
    ):
        texts = [await client.ok("read", path="f") for client in (one, two, stray, one)]
        assert texts == ["work/one", "work/two", "work", "work/one"]
        assert "outside" in await one.error("read", path=str(work / "two/f"))
        assert "outside" in await stray.error("read", path=str(work.parent / "outside/f"))
        roots[:] = [work.parent]
        if revision == OLDEST_SUPPORTED_VERSION:
            await one.sdk.send_roots_list_changed()
        assert [await client.ok("read", path="f") for client in (one, two)] == ["work", "work/two"]
