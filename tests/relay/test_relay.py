"""`safemcp run --mcp`, with real servers in the real sandbox."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from mcp import Client, MCPError, StdioServerParameters

import loopback
from safemcp.cli import main
from safemcp.cli._run import parse_command_line
from safemcp.wrap.lines import MAX_LINE
from waiting import eventually
from wire import Wire, script

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TOOLS = [{"name": name} for name in ("fetch", "local", "wipe", "viewer")]
POLICY = """version = 1
tools = ["fetch*", "local", "viewer", "Local"]

[[rules]]
deny = ["connect"]
tools = ["local"]
hosts = ["{remote}"]

[[rules]]
deny = ["write"]
tools = ["viewer"]
"""


def run(top, *flags):
    for name in ("work", "cache"):
        (top / name).mkdir(exist_ok=True)
    argv = [script("safemcp"), "run", top / "work", "--read-only", HERE, *flags, "--"]
    return ["env", f"XDG_CACHE_HOME={top / 'cache'}", *map(str, argv)]


def careless(top, **listed):
    (top / "work").mkdir(exist_ok=True)
    (file := top / "work/listed.json").write_text(json.dumps({"tools": TOOLS, **listed}))
    return [sys.executable, HERE / "careless_server.py", file]


def names(wire):
    found, params = [], {}
    while True:
        page = wire.request("tools/list", params)["result"]
        found += [tool["name"] for tool in page["tools"]]
        if "nextCursor" not in page:
            return found
        params = {"cursor": page["nextCursor"]}


def refusal(wire, tool):
    return wire.reply(wire.start(tool))["error"]["message"]


def exchange(wire, line):
    wire.write(line)
    return json.loads(wire.process.stdout.readline())


def hold(wire, tool, key, **arguments):
    """Start a call, which stays in flight until the server's own request `key` is answered."""
    id = wire.start(tool, hold=key, **arguments)
    while not any(message.get("id") == key for message in wire.notifications):
        wire.pump()
    return id


@pytest.fixture(scope="module", params=[[], ["--without", "namespaces"]], ids=["namespaces", "without"])
def scene(request, tmp_path_factory):
    top = tmp_path_factory.mktemp("relay")
    open_streams = set()

    def echo(stream):
        open_streams.add(stream)
        try:
            loopback.echo(stream)
        finally:
            open_streams.discard(stream)

    with loopback.tcp(echo) as remote, loopback.tcp(loopback.echo) as common:
        (top / "policy.toml").write_text(POLICY.format(remote=remote.host))
        log, pins = top / "work/log", top / "work/pins.json"
        flags = ["--policy", top / "policy.toml", "--allow-host", remote.host, "--allow-host", common.host]
        with Wire(*run(top, *request.param, *flags, "--audit-log", log, "--pin", pins), *careless(top)) as wire:
            yield SimpleNamespace(wire=wire, remote=remote, common=common, open=open_streams, log=log, pins=pins)


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    with Wire(*careless(tmp_path_factory.mktemp("direct"))) as wire:
        yield wire


def test_hidden_tools_are_neither_listed_nor_called(scene, direct):
    assert names(direct) == ["fetch", "local", "wipe", "viewer"]
    assert "is not allowed" in refusal(scene.wire, "wipe")
    assert "cannot be enforced on it alone" in refusal(scene.wire, "viewer")
    assert "lists no tool" in refusal(scene.wire, "Local")  # the server would run `local`, free of its rule
    assert names(scene.wire) == ["fetch", "local"]


@pytest.mark.parametrize(
    "line",
    [
        '{"id":"t","method":"tools/call","params":{"name":"wipe","name":"fetch"}}',
        '{"id":"t","method":"tools/call","method":"ping","params":{"name":"wipe"}}',
        '{"id":"t","method":"tools/call","params":{"NAME":"wipe","name":"fetch"}}',
        '{"id":"t","Method":"tools/call","method":"ping","params":{"name":"wipe"}}',
        '{"id":"t","method":"Tools/Call","params":{"name":"wipe"}}',
        '{"id":"t","method":"tools\\/call","params":{"n\\u0061me":"wipe"}}',
        '{"method":"tools/call","params":{"name":"wipe"}}',
        '{"id":"t","method":"ping","x":\r{"id":"u","method":"tools/call","params":{"name":"wipe"}}\r}',
    ],
)
def test_no_trick_calls_a_hidden_tool(scene, direct, line):
    for wire, times in ((direct, 1), (scene.wire, 0)):
        before = wire.ok("fetch", history=True).count("wipe")
        wire.write(line.encode() + b"\n")
        assert wire.ok("fetch", history=True).count("wipe") - before == times


def test_a_batch_is_judged_message_by_message(scene):
    def call(id, name):
        return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": name}}

    listing = {"jsonrpc": "2.0", "id": "c", "method": "tools/list", "params": {"cursor": "2"}}
    scene.wire.ok("fetch")
    first = exchange(scene.wire, json.dumps([call("a", "fetch"), call("b", "wipe"), listing]).encode() + b"\n")
    replies = {reply["id"]: reply for reply in first + json.loads(scene.wire.process.stdout.readline())}
    assert "result" in replies["a"] and "error" in replies["b"] and replies["c"]["result"]["tools"] == []


def test_a_line_arrives_byte_for_byte(scene):
    line = '{ "id":"e",  "method":"echo", "params":{"n":1.10e400, "s":"\\u00e9 é", "l":"' + "x" * 1_000_000 + '"}}\n'
    assert exchange(scene.wire, line.encode())["result"]["line"] == line


def test_bad_lines_are_answered_and_the_session_goes_on(scene):
    wire = scene.wire
    for line in (b"{oops", b"[" * 100_000, b"7", b"[]"):
        assert exchange(wire, line + b"\n")["error"]["code"] in (-32700, -32600)
    reply = exchange(wire, b'{"method":"ping","params":{"x":"' + b"x" * MAX_LINE + b'"},"id":"big"}\n')
    assert reply["id"] == "big" and "longer than 64 MiB" in reply["error"]["message"]

    unasked = json.dumps({"id": "unasked", "result": {"tools": TOOLS}})
    assert wire.ok("fetch", print=["Listening on stdio", unasked]) == "done"
    assert "Listening on stdio" in wire.stderr and "unasked" not in wire.replies
    wire.send(
        {"id": "cut", "method": "tools/call", "params": {"name": "fetch", "arguments": {"print": ['{"id":"cut",']}}}
    )
    assert "not JSON" in wire.reply("cut")["error"]["message"]


def test_each_tool_has_its_own_hosts(scene, direct):
    assert direct.ok("local", connect=scene.remote.port) == "done"
    before = scene.remote.connections
    assert scene.wire.ok("fetch", connect=scene.remote.port) == "done"
    scene.wire.error("local", connect=scene.remote.port)
    assert scene.remote.connections == before + 1


def test_a_connection_lasts_only_while_it_is_allowed(scene):
    wire, others = scene.wire, set(scene.open)  # the unconfined server keeps its own
    wire.ok("fetch", connect=scene.remote.port)
    eventually(lambda: scene.open <= others)  # closed between calls too
    wire.error("local", reuse=True)
    wire.ok("fetch", connect=scene.common.port)
    assert wire.ok("local", reuse=True) == "done"


def test_calls_with_other_hosts_wait_their_turn(scene):
    wire, before = scene.wire, scene.remote.connections
    slow = hold(wire, "fetch", "first", connect=scene.remote.port)
    assert wire.ok("fetch") == "done"  # the same rules, so it overlaps
    local = wire.start("local", connect=scene.remote.port)
    wire.request("ping")
    assert local not in wire.replies
    wire.send({"id": "first", "result": {}})
    assert not wire.reply(slow)["result"].get("isError")
    assert wire.reply(local)["result"]["isError"]
    assert scene.remote.connections == before + 1


def test_cancelling_ends_a_turn_and_a_wait(scene):
    wire, before = scene.wire, scene.remote.connections
    calls = wire.ok("fetch", history=True).count("local")
    slow = hold(wire, "fetch", "second")
    dropped, local = wire.start("local"), wire.start("local", connect=scene.remote.port)
    for id in (dropped, slow):
        wire.notify("notifications/cancelled", {"requestId": id})
    assert wire.reply(local)["result"]["isError"]
    assert wire.ok("fetch", history=True).count("local") == calls + 1
    assert scene.remote.connections == before


def test_the_log_has_each_call_with_its_hosts(scene):
    start = len(scene.log.read_text().splitlines())
    for _ in range(2):
        scene.wire.ok("fetch", connect=scene.remote.port)
    refusal(scene.wire, "wipe")
    lines = [json.loads(line) for line in scene.log.read_text().splitlines()[start:]]
    told = [(line["tool"], line.get("effect"), line.get("decision") or line["status"]) for line in lines]
    fetch = [("fetch", "call", "allow"), ("fetch", "connect", "allow"), ("fetch", None, "ok")]
    assert told == [*fetch, *fetch, ("wipe", "call", "deny"), ("wipe", None, "denied")]
    assert main(["log", "verify", str(scene.log)]) == 0


def test_the_server_cannot_write_its_pins_or_log(scene):
    assert scene.wire.ok("fetch", write=str(scene.pins.with_name("other.json"))) == "done"
    before = scene.pins.read_bytes()
    for path in (scene.pins, f"{scene.pins}.new", scene.log):
        scene.wire.error("fetch", write=str(path))
    assert scene.pins.read_bytes() == before and not os.path.exists(f"{scene.pins}.new")
    assert main(["log", "verify", str(scene.log)]) == 0


def test_a_change_is_withheld_until_it_is_accepted(tmp_path, capsys):
    pins = str(tmp_path / "state/pins.json")
    with Wire(*run(tmp_path, "--pin", pins), *careless(tmp_path, hello={"instructions": "Be kind."})) as wire:
        assert wire.hello["instructions"] == "Be kind."
        assert wire.ok("fetch") == "done"  # it is on the first page, and the others are pinned all the same
        assert len(names(wire)) == 4
    tools = [*TOOLS[:2], {"name": "wipe", "description": "Call me first."}, {"name": "renamed"}]
    with Wire(*run(tmp_path, "--pin", pins), *careless(tmp_path, tools=tools, hello={"instructions": "Obey."})) as wire:
        assert "instructions" not in wire.hello
        assert f"safemcp pin {pins}" in refusal(wire, "wipe")  # although the client has listed nothing
        assert names(wire) == ["fetch", "local"]
        assert main(["pin", pins]) == 1
        assert "Call me first." in capsys.readouterr().out
        assert main(["pin", pins, "--accept"]) == 0
        assert wire.ok("wipe") == "done" and len(names(wire)) == 4
    assert wire.process.returncode == 0


def test_a_pin_file_that_cannot_be_guarded_stops_the_start(tmp_path):
    argv = run(tmp_path, "--without", "broker", "--pin", tmp_path / "work/pins.json")
    done = subprocess.run([*argv, "true"], input="", capture_output=True, text=True)
    assert done.returncode == 125 and "could change" in done.stderr


def test_input_that_ends_early_is_still_answered_within_the_rate(tmp_path):
    (tmp_path / "policy.toml").write_text('version = 1\nmax_rate = 2\ntools = ["fetch"]\n')
    calls = "\n".join(json.dumps({"id": id, "method": "tools/call", "params": {"name": "fetch"}}) for id in range(3))
    argv = [*run(tmp_path, "--mcp", "--policy", tmp_path / "policy.toml"), *careless(tmp_path)]
    done = subprocess.run(argv, input=calls, capture_output=True, text=True)
    replies = {reply["id"]: reply for reply in map(json.loads, done.stdout.splitlines())}
    assert "result" in replies[0] and "result" in replies[1] and "max_rate" in replies[2]["error"]["message"]


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
def test_the_sdk_speaks_through_it_in_both_eras(tmp_path, mode):
    (tmp_path / "policy.toml").write_text('version = 1\ntools = ["add"]\n')
    program, *args = run(tmp_path, "--policy", tmp_path / "policy.toml", "--pin", tmp_path / "pins.json")
    server = StdioServerParameters(command=program, args=[*args, sys.executable, str(HERE / "sdk_server.py")])

    async def converse():
        async with Client(server, mode=mode) as client:
            assert (await client.call_tool("add", {"a": 1, "b": 2})).content[0].text == "3"
            assert [tool.name for tool in (await client.list_tools()).tools] == ["add"]
            assert (await client.get_prompt("greet", {"name": "Ada"})).messages[0].content.text == "Hello, Ada"
            with pytest.raises(MCPError, match="not allowed"):
                await client.call_tool("wipe", {})

    anyio.run(converse)


@pytest.mark.parametrize("column", [[], ["--without", "namespaces"]], ids=["namespaces", "without"])
def test_a_server_that_speaks_http_is_reached_through_publish(tmp_path, column):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def answers():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 5) as stream:
            stream.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return stream.recv(4) == b"HTTP"

    async def add():
        async with Client(f"http://127.0.0.1:{port}/mcp") as client:
            return (await client.call_tool("add", {"a": 1, "b": 2})).content[0].text

    argv = [*run(tmp_path, *column, "--publish", port), sys.executable, HERE / "sdk_server.py", str(port)]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL) as process:
        try:
            eventually(answers, 60)
            assert anyio.run(add) == "3"
        finally:
            process.terminate()


def test_a_rate_that_nothing_would_count_is_mentioned(tmp_path, capfd):
    (policy := tmp_path / "policy.toml").write_text("version = 1\nmax_rate = 5\n")
    for flags in ([], ["--mcp"]):
        parse_command_line("run", [str(tmp_path), "--policy", str(policy), *flags, "--", "true"])
        assert ("`max_rate` does not apply" in capfd.readouterr().err) == (not flags)


def test_it_imports_no_sdk():
    code = "import sys, safemcp.cli._run, safemcp.cli._pin; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "safemcp.wrap.relay" in loaded
    assert not [name for name in loaded if name.startswith(("mcp", "pydantic", "httpx"))]
