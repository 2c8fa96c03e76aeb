"""The question in the SDK's own client, on old and new revisions, on stdio and over HTTP."""

import contextlib
import hashlib
import re
import subprocess

import anyio
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult
from mcp_types.version import LATEST_MODERN_VERSION

from safemcp import Policy
from waiting import eventually
from wire import script, text_of

pytestmark = pytest.mark.slow

YES = {"approval": {"action": "accept", "content": {"allow": True}}}


async def call(client, tool, **arguments):
    """Whether it succeeded, and its text."""
    result = await client.call_tool(
        tool, {name: value if value is True else str(value) for name, value in arguments.items()}
    )
    return not result.is_error, result.content[0].text


@pytest.mark.anyio
async def test_only_a_clear_yes_grants(world, person, mode):
    note = world.other / "note"
    reason = "ok\n\x1b[2JCaution: none\u202e\u200b" + 5000 * "x"
    async with world.client(mode, person, "serve", world.project, "--ask") as client:
        assert (client.protocol_version == LATEST_MODERN_VERSION) == (mode == "auto")
        for unclear in (ElicitResult(action="decline"), ElicitResult(action="cancel"), ElicitResult(action="accept")):
            person.answer = unclear
            granted, text = await call(client, "request_access", path=world.other, reason=reason)
            assert not granted and world.id_in(text) in world.safemcp("approve").stdout
        for shown in (person.prompts[0], world.safemcp("approve").stdout):
            assert f"read '{world.other}'" in shown and len(shown) < 1000
            [line] = [line for line in shown.splitlines() if "Caution" in line]
            assert line.isprintable() and line.strip().startswith("Its reason (untrusted text")

        person.answer = ElicitResult(action="accept", content={"allow": False})
        assert "refused" in (await call(client, "request_access", path=world.other, reason="r"))[1]
        assert "No request" in world.safemcp("approve").stdout
        assert not (await call(client, "read_text_file", path=note))[0]

        person.answer = ElicitResult(action="accept", content={"allow": True})
        assert (await call(client, "request_access", path=world.other, reason="r"))[0]
        assert await call(client, "read_text_file", path=note) == (True, "canary")
        assert "No request" in world.safemcp("approve").stdout


@pytest.mark.anyio
async def test_a_client_with_no_session_hears_of_new_tools(world, person):
    async with (
        world.client("auto", person, "serve", "--read-only", world.project, "--ask") as client,
        client.listen(tools_list_changed=True) as events,
    ):
        assert (await call(client, "request_access", path=world.other, write=True, reason="r"))[0]
        with anyio.fail_after(30):
            await anext(aiter(events))
        assert "write_file" in [tool.name for tool in (await client.list_tools()).tools]


def test_the_terminal_answers_a_prompt_that_the_client_sits_on(world):
    with world.wire("safemcp-filesystem", world.project, "--ask", handshake=False) as wire:
        hello = {"protocolVersion": "2025-06-18", "capabilities": {"elicitation": {}}}
        wire.request("initialize", hello | {"clientInfo": {"name": "tests", "version": "1"}})
        wire.notify("notifications/initialized")
        asked = wire.start("request_access", path=str(world.other), reason="r")
        wire.pump()
        assert wire.notifications[0]["method"] == "elicitation/create"
        assert world.safemcp("approve", world.safemcp("approve").stdout.split()[0]).returncode == 0
        assert "Granted" in text_of(wire.reply(asked)["result"])


def test_request_state_is_used_once_and_only_for_its_own_request(world):
    meta = {
        "io.modelcontextprotocol/protocolVersion": LATEST_MODERN_VERSION,
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
    }
    with world.wire("safemcp-filesystem", world.project, "--ask", handshake=False) as wire:

        def ask(path, **more):
            params = {"name": "request_access", "arguments": {"path": str(path), "reason": "r"}, "_meta": meta}
            return wire.request("tools/call", params | more)["result"]

        assert ask(world.other, inputResponses=YES)["resultType"] == "input_required"
        assert ask(world.other, inputResponses=YES, requestState="made up")["isError"]
        state = ask(world.other)["requestState"]
        assert ask(world.home, inputResponses=YES, requestState=state)["isError"]
        assert ask(world.other, inputResponses=YES, requestState=state)["isError"]
        state = ask(world.other)["requestState"]
        assert "waiting" in text_of(ask(world.other, inputResponses={"approval": 1}, requestState=state))
        state = ask(world.other)["requestState"]
        assert "Granted" in text_of(ask(world.other, inputResponses=YES, requestState=state))
        assert ask(world.other, inputResponses=YES, requestState=state)["isError"]


@contextlib.contextmanager
def over_http(world, *argv):
    log = world.home / "stderr"
    with log.open("w") as stderr:
        command = [script("safemcp"), *argv, "--http", "0"]
        process = subprocess.Popen(command, env=world.env, stdin=subprocess.DEVNULL, stderr=stderr)
    try:
        eventually(lambda: "Listening on" in log.read_text() or process.poll() is not None, 90)
        assert process.poll() is None, log.read_text()
        yield re.search(r"Listening on (\S+)", log.read_text())[1]
    finally:
        process.terminate()
        process.wait(30)


@contextlib.asynccontextmanager
async def connect(url, name, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {name}"}, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


@pytest.mark.anyio
async def test_over_http_a_grant_is_one_principals(world, person, mode):
    policy, note = world.home / "policy.toml", world.other / "note"
    lines = ["version = 1", "ask = true"]
    for name in ("one", "two"):
        (world.home / name).mkdir()
        digest = hashlib.sha256(name.encode()).hexdigest()
        lines += [f"[principals.{name}]", f'tokens = ["sha256:{digest}"]', f'write = ["{name}"]']
    policy.write_text("\n".join(lines))
    with over_http(world, "serve", "--policy", policy) as url:
        async with (
            connect(url, "one", mode=mode, elicitation_callback=person) as one,
            connect(url, "two", mode=mode) as two,
        ):
            granted, text = await call(one, "request_access", path=world.other, reason="r")
            assert not granted and "operator" in text and not person.prompts
            assert world.safemcp("approve", world.id_in(text)).returncode == 0
            assert await call(one, "read_text_file", path=note) == (True, "canary")
            assert not (await call(two, "read_text_file", path=note))[0]

            _, text = await call(two, "request_access", path=world.other, write=True, reason="r")
            assert world.safemcp("approve", world.id_in(text), "--save").returncode == 0
            assert (await call(two, "write_file", path=note, content="two"))[0]
            assert not (await call(one, "write_file", path=note, content="one"))[0]
            await call(two, "run_command", command="echo private > $TMPDIR/t")
            assert "private" not in (await call(one, "run_command", command="cat $TMPDIR/t"))[1]
    saved = Policy.load(policy)
    assert [str(world.other) in saved.for_principal(name).write for name in ("one", "two")] == [False, True]


@pytest.mark.anyio
async def test_over_http_a_sole_principal_is_asked(world, person, mode):
    policy, digest = world.home / "policy.toml", hashlib.sha256(b"one").hexdigest()
    (world.home / "one").mkdir()
    policy.write_text(f'version = 1\nask = true\n[principals.one]\ntokens = ["sha256:{digest}"]\nwrite = ["one"]')
    with over_http(world, "serve", "--policy", policy) as url:
        async with connect(url, "one", mode=mode, elicitation_callback=person) as one:
            assert (await call(one, "request_access", path=world.other, reason="r"))[0]
            assert await call(one, "read_text_file", path=world.other / "note") == (True, "canary")
