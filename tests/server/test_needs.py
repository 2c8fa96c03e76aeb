"""Tools get the hosts and files that they declare, and an isolated one gets no more whatever its code does."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

import loopback
from waiting import eventually, gone
from wire import Wire

SERVER = [sys.executable, str(Path(__file__).with_name("needy_server.py"))]
UNUSED_HOSTS = "a.invalid,b.invalid,c.invalid"


def respond(request):
    if target := request.path.partition("?to=")[2]:
        return 302, {"Location": unquote(target)}, b""
    return 200, {}, b"hello"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    top = tmp_path_factory.mktemp("needs")
    for name in ("work", "tmp"):
        (top / name).mkdir()
    for name in ("work/note", "secret"):
        (top / name).write_text("canary")
    tls, ca = loopback.make_tls(top)
    with contextlib.ExitStack() as stack:
        first, second, ungranted, ruled = (stack.enter_context(loopback.web(respond)) for _ in range(4))
        secure = stack.enter_context(loopback.web(respond, tls))
        unknown = stack.enter_context(loopback.web(respond, loopback.make_tls(top / "tmp")[0]))
        (top / "policy.toml").write_text(f"""
            version = 1
            write = ["work"]
            hosts = {[web.host for web in (first, second, secure, unknown, ruled)]}
            commands.env = ["PASSED", "REPLACED=new"]
            rules = [{{name = "not there", deny = ["connect"], hosts = {[ruled.host]}}}]
        """)
        env = os.environ | {"SSL_CERT_FILE": str(ca), "TMPDIR": str(top / "tmp")}
        env |= dict.fromkeys(("SECRET", "PASSED", "REPLACED"), "old")
        flags = ["--policy", top / "policy.toml", "--audit-log", top / "log"]
        wire = stack.enter_context(Wire(*SERVER, f"{secure.host},{second.host},{ungranted.host}", *flags, env=env))
        yield SimpleNamespace(**locals())


def decisions(world):
    entries = map(json.loads, (world.top / "log").read_text().splitlines())
    return [(each["tool"], each["resource"], each["decision"]) for each in entries if "decision" in each]


@pytest.mark.parametrize("tool", ["fetch", "fetch_async"])
def test_a_client_reaches_only_what_the_tool_and_the_policy_both_allow(world, tool):
    wire, secure = world.wire, world.secure
    assert wire.ok(tool, url=secure.url) == wire.ok(tool, url=f"{secure.url}/?to=/again") == "hello"
    for web, clue in (
        (world.second, "does not declare"),
        (world.ungranted, "--allow-host"),
        (world.ruled, "not there"),
    ):
        before = web.connections
        assert clue in wire.error(tool, url=web.url)
        assert clue in wire.error(tool, url=f"{secure.url}/?to={web.url}")
        assert web.connections == before
        assert (tool, web.host, "deny") in decisions(world)
    assert (tool, secure.host, "allow") in decisions(world)


@pytest.mark.slow
def test_both_clients_over_plain_http(world):
    with Wire(*SERVER, ",".join([world.first.host] * 3), world.top / "work", "--allow-host", world.first.host) as wire:
        assert [wire.ok(tool, url=world.first.url) for tool in ("fetch", "fetch_async")] == ["hello"] * 2


def test_connect_alone_means_the_policys_hosts(world):
    assert world.wire.ok("fetch_any", url=f"{world.first.url}/?to={world.secure.url}") == "hello"
    assert "not there" in world.wire.error("fetch_any", url=world.ruled.url)
    assert "CERTIFICATE_VERIFY_FAILED" in world.wire.error("fetch_any", url=world.unknown.url)
    assert not world.unknown.seen


def test_a_tool_can_ask_for_a_decision(world):
    world.wire.ok("shared", code=f"call.require('connect', {world.second.host!r})")
    for arguments in (("connect", world.first.host), ("connect", "a:b:c"), ("execute", "ls"), ("read", "note")):
        assert "Access denied" in world.wire.error("shared", code=f"call.require{arguments}")


@pytest.mark.parametrize("tool", ["shared", "bare", "caller"])
def test_a_tool_that_imports_socket_gets_nowhere(world, tool):
    with loopback.tcp(loopback.echo) as listener:
        with socket.create_connection(("127.0.0.1", listener.port)):
            eventually(lambda: listener.connections == 1)
        before = world.second.connections
        for port in (listener.port, world.second.port):
            code = f"import socket; socket.create_connection(('127.0.0.1', {port}))"
            assert "EPERM" in world.wire.error(tool, code=code)
        assert (listener.connections, world.second.connections) == (1, before)


def test_an_isolated_tool_is_held_to_its_own_hosts_by_the_proxy(world):
    assert world.wire.ok("caller", code=f"result = http.get({world.second.url!r}).text") == "hello"
    assert ("caller", world.second.host, "allow") in decisions(world)
    # Past the library's check, which is all that keeps apart the tools of one process.
    wider = f"Scope.of(Policy(hosts=[{world.first.host!r}]))"
    code = "from safemcp import Policy; from safemcp.core.scope import Scope\n"
    code += f"call._resources.http.blocking({wider}).get({world.first.url!r})"
    before = world.first.connections
    world.wire.ok("shared", code=code)
    eventually(lambda: world.first.connections == before + 1)
    assert "host not allowed" in world.wire.error("caller", code=code)
    assert world.first.connections == before + 1


def test_an_isolated_tool_is_held_to_its_own_files_by_the_kernel(world):
    wire, top = world.wire, world.top
    read, write = f"result = open('{top}/work/note').read()", f"open('{top}/work/new', 'w').close()"
    assert wire.ok("shared", code=read) == wire.ok("reader", code=read) == "canary"
    assert wire.ok("reader", code="result = files.read_text('note')") == "canary"
    for tool, code in (("bare", read), ("bare", write), ("reader", write), ("reader", f"os.remove('{top}/work/note')")):
        assert "EACCES" in wire.error(tool, code=code)
    for name in ("secret", "policy.toml", "log"):
        for mode in "ra":
            assert "EACCES" in wire.error("writer", code=f"open('{top}/{name}', '{mode}')")
    assert os.listdir(top / "work") == ["note"]
    wire.ok("writer", code=f"{write}; files.write_text('newer', '')")
    assert sorted(os.listdir(top / "work")) == ["new", "newer", "note"]


def test_an_isolated_tool_has_neither_the_environment_nor_the_servers_descriptors(world):
    code = "result = [os.environ.get(name) for name in ('SECRET', 'PASSED', 'REPLACED')]"
    assert world.wire.ok("shared", code=code) == "['old', 'old', 'old']"
    assert world.wire.ok("bare", code=code) == "[None, 'old', 'new']"
    pipes = (os.fstat(pipe.fileno()) for pipe in (world.wire.process.stdin, world.wire.process.stdout))
    private = {(status.st_dev, status.st_ino) for status in (*pipes, os.stat(world.top / "work"))}
    log = os.stat(world.top / "log")
    code = "result = len({(s.st_dev, s.st_ino) for s in descriptors().values()} & %r)"
    assert world.wire.ok("shared", code=code % private) == "3"
    assert world.wire.ok("bare", code=code % (private | {(log.st_dev, log.st_ino)})) == "0"


def test_an_isolated_call_leaves_no_state_for_the_next(world):
    code = "STATE.append(1); result = len(STATE)"
    assert [world.wire.ok(tool, code=code) for tool in ("shared", "shared", "bare", "bare")] == ["1", "2", "1", "1"]


def test_an_isolated_tool_runs_commands_and_leaves_no_directory(world):
    code = "result = [sandbox.run(argv).exit_code for argv in (['cat', 'note'], ['rm', 'note'])]"
    assert world.wire.ok("commander", code=code) == "[0, 1]"
    eventually(lambda: not list((world.top / "tmp").glob("safemcp-*")))


DETACH = """
import time
if (child := os.fork()) == 0:
    os.setsid()
    time.sleep(120)
    os._exit(0)
files.write_text("pids", f"{os.getpid()} {child}")
"""
SPIN = "end = time.monotonic() + 120\nwhile time.monotonic() < end: pass"


@pytest.mark.slow
@pytest.mark.parametrize("end", ["return", "cancel", "timeout", "server exit"])
def test_nothing_of_an_isolated_call_outlives_it(tmp_path, end):
    with Wire(*SERVER, UNUSED_HOSTS, tmp_path, "--timeout", 3 if end == "timeout" else 0) as wire:
        id = wire.start("writer", code=DETACH + SPIN * (end != "return"))
        eventually((tmp_path / "pids").exists)
        pids = (tmp_path / "pids").read_text().split()
        if end == "cancel":
            assert not any(map(gone, pids))
            wire.notify("notifications/cancelled", {"requestId": id})
        elif end == "timeout":
            assert "Stopped after 3 seconds" in str(wire.reply(id))
        elif end == "server exit":
            wire.process.kill()
        eventually(lambda: all(map(gone, pids)))
        assert end == "server exit" or wire.ok("bare", code="result = 1") == "1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "clue"),
    [
        ("os._exit(3)", "ended during the call"),
        ("os.kill(os.getpid(), 9)", "ended during the call"),
        ("sys.exit(3)", "ended with SystemExit"),
        ("raise BaseException", "ended with BaseException"),
        ("bytearray(1 << 40)", "MemoryError"),
        (r"send_everywhere(b'\xff garbage\n')", "ended during the call"),
        (r"send_everywhere(b'[]\n')", "ended during the call"),
        (r"""send_everywhere(b'.["CallResult", {"number": 0, "result": 7}]')""", "ended during the call"),
        (r"""send_everywhere(b'.["CallResult", {"number": 0, "result": {"content": 7}}]')""", "not a result"),
        (
            r"""send_everywhere(rb'.["CallResult", {"number": 0, "result": '
                rb'{"content": [{"type": "text", "text": "\ud800"}]}}]')""",
            "not a result",
        ),
        (r"[send_everywhere(b'+' * 100_000) for _ in range(1000)]", "ended during the call"),
    ],
)
def test_a_crash_or_garbage_is_a_clean_error(world, code, clue):
    assert clue in world.wire.error("bare", code=code)
    assert world.wire.ok("bare", code="result = 1") == "1"


def test_progress_comes_through_unless_it_is_garbage(world):
    code = "import time; call.progress(1, 'x'); time.sleep(0.1); call.progress(2, 2, 'done')"
    params = {"name": "bare", "arguments": {"code": code}, "_meta": {"progressToken": "p"}}
    assert not world.wire.request("tools/call", params)["result"].get("isError")
    sent = [each["params"] for each in world.wire.notifications]
    assert [each["message"] for each in sent if not each["message"].startswith("Working")] == ["done"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "clue"),
    [
        ('write = ["."]', "policy.toml unchanged"),
        ('write = ["work"]\ndeny = [".env"]', "deny '.env'"),
        ('write = ["work"]\nread = ["work/docs"]', "docs read-only"),
        ('write = ["work"]\nrules = [{deny = ["read"], name = "blind"}]', "the rule blind"),
        ('write = ["work"]\nrules = [{deny = ["delete"], tools = ["writer"], name = "keep"}]', "the rule keep"),
    ],
)
def test_a_rule_that_an_isolated_tool_would_escape_refuses_to_start(tmp_path, text, clue):
    (tmp_path / "work/docs").mkdir(parents=True)
    (tmp_path / "policy.toml").write_text(f"version = 1\n{text}")
    command = [*SERVER, UNUSED_HOSTS, "--policy", tmp_path / "policy.toml"]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert (done.returncode, f"{clue} for the isolated tool" in done.stderr) == (1, True), done.stderr


@pytest.mark.slow
def test_a_rule_takes_effects_from_an_isolated_tool(tmp_path):
    rule = '{deny = ["read", "write", "execute"], tools = ["reader", "writer", "commander"]}'
    (tmp_path / "policy.toml").write_text(f'version = 1\nwrite = ["."]\ndeny = [".env"]\nrules = [{rule}]')
    with Wire(*SERVER, UNUSED_HOSTS, "--policy", tmp_path / "policy.toml") as wire:
        code = f"os.listdir('{tmp_path}')"
        wire.ok("shared", code=code)
        assert "EACCES" in wire.error("writer", code=code)
        assert "by the rule policy.toml:rules[0]" in wire.error("commander", code="")
