"""Any network library, in a tool that declares its hosts."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import loopback
import peers
from network.world import OTHER_PUBLIC, PUBLIC, World
from wire import Wire, script

pytestmark = pytest.mark.slow

SERVER = str(Path(__file__).with_name("connecting_server.py"))
# As on a host with Yama, where the server carries on in a child of its supervisor.
BELOW = (
    "import runpy, sys, safemcp.core.linux.processes as p; p.only_ancestors_may_trace = lambda: True;"
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)
LIBRARIES = ["urllib", "socket", "asyncio"]


@pytest.fixture(scope="module", params=["with namespaces", "without, below its supervisor"])
def world(request, tmp_path_factory):
    top = tmp_path_factory.mktemp("sockets")
    tls, ca = loopback.make_tls(top)
    with (
        loopback.web(lambda _: (200, {}, b"first")) as first,
        loopback.web(lambda _: (200, {}, b"second")) as second,
        loopback.web(lambda _: (200, {}, b"neither")) as neither,
    ):
        usual = request.param == "with namespaces"
        argv = [sys.executable, *([] if usual else ["-c", BELOW]), SERVER, f"{first.host},{second.host}"]
        argv += [flag for site in (first, second, neither) for flag in ("--allow-host", site.host)]
        argv += ["--audit-log", top / "audit.jsonl", *([] if usual else ["--without", "namespaces"])]
        with Wire(*argv, env=os.environ | {"SSL_CERT_FILE": str(ca)}) as wire:
            yield SimpleNamespace(
                wire=wire, first=first, second=second, neither=neither, tls=tls, audit=top / "audit.jsonl"
            )


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_tool_reaches_its_own_hosts(world, library):
    assert world.wire.ok("first", library=library, url=world.first.url) == "first"
    assert world.wire.ok("second", library=library, url=world.second.url) == "second"
    before = world.second.connections
    assert "does not declare it" in world.wire.error("first", library=library, url=world.second.url)
    assert "Access denied" in world.wire.error("offline", library=library, url=world.second.url)
    assert world.second.connections == before
    lines = [json.loads(line) for line in world.audit.read_text().splitlines()]
    decided = {(line.get("tool"), line.get("resource"), line.get("decision")) for line in lines}
    assert {("first", world.first.host, "allow"), ("first", world.second.host, "deny")} <= decided


def test_overlapping_calls_keep_their_own_hosts(world):
    tools = ["first", "second"] * 5
    calls = [world.wire.start(tool, library="urllib", url=world.second.url) for tool in tools]
    failed = [bool(world.wire.reply(call)["result"].get("isError")) for call in calls]
    assert failed == [tool == "first" for tool in tools]


def test_a_plain_function_speaks_tls(world):
    world.first.tls = world.tls
    try:
        assert world.wire.ok("plain", url=f"https://{world.first.host}") == "first"
    finally:
        world.first.tls = None


def test_a_thread_of_no_call_is_refused(world):
    assert "copy_context" in world.wire.error("first", library="thread", url=world.first.url)


def test_the_kernel_holds_a_shared_process_to_the_hosts_of_all_its_tools(world):
    assert world.wire.ok("first", library="c", url=world.second.url) == "second"
    assert "not connected" in world.wire.error("first", library="c", url=world.neither.url)
    assert world.neither.connections == 0


def test_the_kernel_holds_an_isolated_tool_to_its_own(world):
    assert world.wire.ok("isolated", library="urllib", url=world.first.url) == "first"
    before = world.second.connections
    assert "not connected" in world.wire.error("isolated", library="c", url=world.second.url)
    assert world.second.connections == before


@pytest.mark.peers
def test_published_libraries_reach_their_tools_host_by_name(tmp_path_factory):
    wheel = peers.our_wheel(tmp_path_factory.mktemp("wheel"))
    python = peers.environment(tmp_path_factory.mktemp("env"), wheel, "requests==2.34.2", "aiohttp==3.14.5")
    with contextlib.ExitStack() as stack:
        world = World(tmp_path_factory.mktemp("net"), stack)
        world.dns.addresses |= {"first.test": PUBLIC, "second.test": OTHER_PUBLIC}
        world.site(PUBLIC, 80)
        other = world.site(OTHER_PUBLIC, 80)
        argv = [python, SERVER, "first.test,second.test", "--allow-host", "first.test", "--allow-host", "second.test"]
        wire = stack.enter_context(Wire(*world.machine.as_user, *argv, env=world.environment))
        for library in [*LIBRARIES, "requests", "aiohttp"]:
            for tool in ("first", "isolated"):
                assert PUBLIC in wire.ok(tool, library=library, url="http://first.test:80/"), (tool, library)
                before = other.connections
                wire.error(tool, library=library, url="http://second.test:80/")
                assert other.connections == before
            assert OTHER_PUBLIC in wire.ok("second", library=library, url="http://second.test:80/")
            assert "does not declare it" in wire.error("first", library=library, url="http://second.test:80/")


def test_without_seccomp_a_tool_that_asks_for_sockets_stops_the_start():
    argv = [sys.executable, SERVER, "a.test,b.test", "--without", "seccomp"]
    done = subprocess.run(argv, input="", capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "makes its own sockets" in done.stderr


def test_the_git_server_has_no_supervisor(tmp_path):
    """Its tools declare "connect" for git. A supervisor, or a temporary directory, would be a fork of the server."""
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    with Wire(script("safemcp-git"), "--repository", tmp_path, "--allow-host", "a.test") as wire:
        assert "git_fetch" in wire.tools()
        commands = [each.info["cmdline"] for each in psutil.process_iter(["cmdline"])]
        assert sum(str(tmp_path) in (command or ()) for command in commands) == 1
