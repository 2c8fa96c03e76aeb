"""What the SDK's own server offers, through the SDK's client: on stdio and HTTP, and on old and new revisions."""

import base64
import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Resolve
from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, ElicitResult, ListRootsResult, Root
from mcp_types.version import LATEST_MODERN_VERSION

from safemcp import Policy, PolicyError, SafeServer
from waiting import eventually
from wire import Wire, text_of

FULL = [sys.executable, str(Path(__file__).with_name("full_server.py"))]
slow = pytest.mark.slow


def furnish(top):
    (work := top / "work").mkdir()
    (work / "a.md").write_text("alpha")
    (work / "a.png").write_bytes(b"png")
    (work / ".ssh").mkdir()
    (work / ".ssh/key.png").write_text("secret")
    (top / "outside.md").write_text("secret")
    return work


@contextlib.asynccontextmanager
async def connected(transport, arguments, log, **options):
    if transport == "stdio":
        parameters = StdioServerParameters(command=FULL[0], args=[FULL[1], *arguments])
        async with Client(parameters, **options) as client:
            yield client
        return
    with open(log, "w") as stderr, subprocess.Popen([*FULL, *arguments, "--http", "0"], stderr=stderr) as process:
        try:
            eventually(lambda: "Listening on" in log.read_text() or process.poll() is not None, 60)
            url, token = (re.search(rf"{lead} (\S+)", log.read_text())[1] for lead in ("Listening on", "Bearer"))
            async with (
                httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=60) as http,
                Client(streamable_http_client(url, http_client=http), **options) as client,
            ):
                yield client
        finally:
            process.terminate()


async def refusal(request):
    with pytest.raises(MCPError) as caught:
        await request
    return caught.value.code, caught.value.message


async def use_resources(client, work):
    assert [str(each.uri) for each in (await client.list_resources()).resources] == ["notes://index"]
    templates = (await client.list_resource_templates()).resource_templates
    assert [each.uri_template for each in templates] == ["notes://{+path}", "bytes://{count}"]
    (note,) = (await client.read_resource("notes://a.md")).contents
    assert (note.text, note.mime_type, str(note.uri)) == ("alpha", "text/markdown", "notes://a.md")
    assert json.loads((await client.read_resource("notes://index")).contents[0].text) == {"first": "alpha"}
    assert base64.b64decode((await client.read_resource("bytes://3")).contents[0].blob) == bytes(3)
    for uri in ("notes://missing.md", "bytes://many", "other://thing"):
        assert (await refusal(client.read_resource(uri)))[0] == INVALID_PARAMS
    assert "Ask for less" in (await refusal(client.read_resource("bytes://2000000")))[1]
    for path in (work.parent / "outside.md", "%2E%2E/outside.md", ".ssh/key.png"):
        code, message = await refusal(client.read_resource(f"notes://{path}"))
        assert code == INTERNAL_ERROR and "Access denied" in message


async def use_prompts(client):
    (prompt,) = (await client.list_prompts()).prompts
    assert [(each.name, each.required) for each in prompt.arguments] == [("path", True), ("tone", False)]
    messages = (await client.get_prompt("review", {"path": "a.md"})).messages
    said = [(each.role, each.content.text) for each in messages]
    assert said == [("user", "Be kind: alpha"), ("assistant", "Gladly"), ("user", "Go on")]
    assert "Access denied" in (await refusal(client.get_prompt("review", {"path": "../outside.md"})))[1]
    assert await refusal(client.get_prompt("review")) == (
        INVALID_PARAMS,
        "Invalid arguments for prompt review: 'path' is required.",
    )
    assert "review" in (await refusal(client.get_prompt("reveiw")))[1]


async def use_results(client):
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert not [name for name in tools if ":" in name]
    assert tools["point"].output_schema["required"] == ["x", "y"]
    assert (await client.call_tool("point")).structured_content == {"x": 1, "y": 2}
    assert (await client.call_tool("points")).structured_content == {"result": [{"x": 1, "y": 2}]}
    assert [(await client.call_tool("count")).structured_content["result"] for _ in range(2)] == [1, 2]
    text, *images = (await client.call_tool("picture", {"path": "a.png"})).content
    found = [(image.mime_type, base64.b64decode(image.data)) for image in images]
    assert (text.text, found) == ("Here", [("image/png", b"png"), ("image/jpeg", b"jpeg")])
    assert "Access denied" in (await client.call_tool("picture", {"path": ".ssh/key.png"})).content[0].text
    assert "Unknown tool" in (await refusal(client.call_tool("resource:note", {"path": "a.md"})))[1]


@slow
@pytest.mark.anyio
@pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")
@pytest.mark.parametrize(
    ("transport", "mode", "flags"),
    [
        ("stdio", "legacy", []),
        ("stdio", LATEST_MODERN_VERSION, ["--without", "namespaces"]),
        ("http", "legacy", ["--without", "namespaces"]),
        ("http", LATEST_MODERN_VERSION, []),
    ],
)
async def test_a_whole_session(tmp_path, transport, mode, flags):
    work, audit = furnish(tmp_path), tmp_path / "audit.jsonl"
    logged, progress = [], []

    async def elicit(context, params):
        if params.message == "First?":
            return ElicitResult(action="accept", content={"name": "Ada"})
        return ElicitResult(action="decline")

    async def hear(params):
        logged.append(params.data)

    async def advance(done, total, message):
        progress.append(message)

    async def roots(context):
        return ListRootsResult(roots=[Root(uri=work.as_uri())])

    options = {"elicitation_callback": elicit, "logging_callback": hear, "list_roots_callback": roots}
    arguments = [str(work), "--audit-log", str(audit), *flags]
    async with connected(transport, arguments, tmp_path / "stderr", mode=mode, log_level="info", **options) as client:
        await use_resources(client, work)
        await use_prompts(client)
        await use_results(client)
        if mode == "legacy":
            await client.set_logging_level("info")
        for tool in ("interview", "interview_isolated"):
            result = await client.call_tool(tool, {"log": tool}, progress_callback=advance)
            assert (result.content[0].text, (work / tool).read_text()) == ("Ada decline", "ran ")
        assert (logged, progress.count("ready")) == (["asking"] * 2, 2)

        directories = [(await client.call_tool(tool)).content[0].text for tool in ("sort", "sort_isolated")]
        assert os.listdir(directories[0]) == ["left behind"] and os.stat(directories[0]).st_mode & 0o077 == 0
        assert os.path.isabs(directories[1]) and directories[0] != directories[1]
        assert "OperationalError" in (await client.call_tool("sort_undeclared")).content[0].text

    eventually(lambda: not any(map(os.path.exists, directories)))
    assert (work / "lifespan").read_text() == "started\nended\n"
    lines = [json.loads(line) for line in audit.read_text().splitlines()]
    decided = {(line.get("tool"), line.get("decision")) for line in lines if line.get("effect") == "read"}
    assert {(tool, verdict) for tool in ("resource:note", "prompt:review") for verdict in ("allow", "deny")} <= decided


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    top = tmp_path_factory.mktemp("limited")
    work = furnish(top)
    (top / "policy.toml").write_text('version = 1\nwrite = ["work"]\ntools = ["interview", "resource:note"]\n')
    with Wire(*FULL, "--policy", top / "policy.toml", handshake=False) as wire:
        yield wire, work


def modern(wire, method, capabilities=None, **params):
    meta = {"protocolVersion": LATEST_MODERN_VERSION, "clientCapabilities": capabilities or {}}
    return wire.request(method, {**params, "_meta": {f"io.modelcontextprotocol/{k}": v for k, v in meta.items()}})


@slow
def test_the_policy_hides_resources_and_prompts(limited):
    wire, _ = limited
    assert modern(wire, "resources/list")["result"]["resources"] == []
    assert modern(wire, "prompts/list")["result"]["prompts"] == []
    assert modern(wire, "resources/read", uri="notes://a.md")["result"]["contents"][0]["text"] == "alpha"
    assert "resource:index is not allowed" in modern(wire, "resources/read", uri="notes://index")["error"]["message"]
    assert "prompt:review is not allowed" in modern(wire, "prompts/get", name="review")["error"]["message"]


@slow
def test_a_question_is_answered_once_and_for_its_own_call(limited):
    wire, work = limited

    def call(log="once", **more):
        return modern(wire, "tools/call", {"elicitation": {}}, name="interview", arguments={"log": log}, **more)[
            "result"
        ]

    answer = {"answer": {"action": "accept", "content": {"name": "Ada"}}}
    first = call()["requestState"]
    assert "other arguments" in text_of(call("other", requestState=first, inputResponses=answer))
    second = call(requestState=first, inputResponses=answer)["requestState"]
    assert "used" in text_of(call(requestState=first, inputResponses=answer))
    assert "without an answer" in text_of(call(requestState=second, inputResponses={"answer": {"action": "?"}}))
    assert (work / "once").read_text() == "ran " and not (work / "other").exists()


@slow
def test_a_client_that_cannot_ask_is_told_so(limited):
    result = modern(limited[0], "tools/call", name="interview", arguments={"log": "unasked"})["result"]
    assert result["isError"] and "elicitation" in text_of(result)


@slow
@pytest.mark.parametrize("flags", [[], ["--http", "0"]])
def test_a_lifespan_that_fails_stops_the_start(tmp_path, flags):
    (tmp_path / "lifespan").mkdir()
    done = subprocess.run([*FULL, tmp_path, *flags], input="", capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "lifespan did not start. EISDIR" in done.stderr


def test_mistakes_in_registering_are_named():
    server = SafeServer("mistaken", Policy())

    def confirmed(sure: Annotated[bool, Resolve(lambda: True)]): ...

    def opaque() -> SafeServer: ...

    for words, register in {
        "same names": lambda: server.resource("a://{name}")(lambda other: ""),
        "no URI template": lambda: server.resource("a://{")(lambda: ""),
        "needs a URI": lambda: server.resource(lambda: ""),
        "name=": lambda: server.tool("named"),
        "no hosts": lambda: server.tool(sockets=True)(lambda: ""),
        "no return annotation": lambda: server.tool(structured_output=True)(lambda: ""),
        "No schema describes": lambda: server.tool(structured_output=True)(opaque),
        "Resolve": lambda: server.tool(confirmed),
    }.items():
        with pytest.raises(PolicyError, match=words):
            register()
