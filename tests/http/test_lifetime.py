"""Starting, losing a worker, and stopping."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from mcp.shared.exceptions import MCPError
from mcp_types.version import OLDEST_SUPPORTED_VERSION

import loopback
from waiting import eventually, gone
from wire import script

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


def descendants(pid):
    children = [
        int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
    ]
    return [each for child in children for each in (child, *descendants(child))]


def refusal(name, *flags):
    done = subprocess.run([script(name), *flags], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    assert done.returncode
    assert "Traceback" not in done.stderr
    assert "Listening" not in done.stderr
    return done.stderr


@pytest.mark.parametrize("name", ["safemcp-filesystem", "safemcp-shell", "safemcp-git"])
def test_http_needs_a_grant(name):
    assert "directory" in refusal(name, "--http", "0")


def test_other_mistakes_at_the_start(tmp_path, tenancy):
    with loopback.tcp(loopback.echo) as taken:
        for address in ("localhost", taken.host):
            assert "Give --http a free PORT" in refusal("safemcp-filesystem", tmp_path, "--http", address)
    flags = ["--policy", tenancy(tmp_path, alice=""), "--principal", "alice", "--http", "0"]
    assert "Drop --principal" in refusal("safemcp-filesystem", *flags)


@pytest.fixture(scope="module")
def server(serve, toy, tenancy, tmp_path_factory):
    top = tmp_path_factory.mktemp("workers")
    made = subprocess.run([script("safemcp"), "token"], capture_output=True, text=True, check=True).stdout
    token, line = re.search(r"client: (\S+)\n.*(tokens = .*)", made).groups()
    policy = tenancy(top, f"[principals.carol]\n{line}", alice="", bob='read = ["bob-files/part"]')
    env = os.environ | {"PYTHONPATH": str(top / "bob-files")}
    with serve(*toy, "--policy", policy, "--audit-log", top / "alice-files/log", env=env) as server:
        server.top, server.carol = top, token
        yield server


async def test_a_made_token_works_and_a_principal_without_directories_has_none(server):
    async with server.client(server.carol, roots=[server.top]) as carol:
        assert await carol.ok("whoami") == "carol"
        await carol.error("read", path=str(server.top / "policy.toml"))


def test_a_log_that_a_tenant_can_read_is_warned_of(server):
    assert "log tells of every principal, and is in a directory of alice" in server.stderr


async def test_the_kernel_keeps_tenants_apart_even_from_a_directory_on_pythons_path(server):
    async with server.client("alice-token") as alice, server.client("bob-token") as bob:
        for owner, other, name in ((alice, bob, "alice"), (bob, alice, "bob")):
            path = str(server.top / f"{name}-files/secret")
            assert await owner.ok("raw_read", path=path) == f"canary of {name}"
            assert (await other.error("raw_read", path=path)).startswith("EACCES")


async def test_a_killed_worker_is_replaced_by_one_as_confined(server, revision):
    async with server.client("alice-token", revision) as alice, server.client("bob-token", revision) as bob:
        hers, his, killed = await alice.ok("pid"), await bob.ok("pid"), []

        async def kill(*progress):
            if not killed:
                killed.append(os.kill(int(hers), signal.SIGKILL))

        result = await alice.sdk.call_tool("wait_for", {"path": "never", "ended": "none"}, progress_callback=kill)
        assert "may have taken effect" in result.content[0].text
        assert await alice.ok("pid") != hers
        assert await alice.ok("read", path="secret") == "canary of alice"
        assert (await alice.error("raw_read", path=str(server.top / "bob-files/secret"))).startswith("EACCES")
        assert await alice.ok("internet_sockets") == "0"
        assert await bob.ok("pid") == his


async def test_a_replacement_does_not_follow_a_grant_that_has_become_a_link(server):
    part = server.top / "bob-files/part"
    async with server.client("bob-token") as bob:
        worker = int(await bob.ok("pid"))
        part.rmdir()
        part.symlink_to(server.top / "alice-files")
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: gone(worker))
        await bob.error("read", path="part/secret")  # may yet go to the dead one
        assert "leads somewhere else" in await bob.error("read", path="part/secret")
        part.unlink()
        part.mkdir()
        assert await bob.ok("read", path=str(part.parent / "secret")) == "canary of bob"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
async def test_nothing_outlives_the_server(serve, tenancy, tmp_path, number, status):
    policy = tenancy(tmp_path, alice='hosts = ["example.com"]', bob="")
    (scratch := tmp_path / "scratch").mkdir()
    with serve(script("safemcp-shell"), "--policy", policy, env=os.environ | {"TMPDIR": str(scratch)}) as server:
        async with server.client("alice-token", OLDEST_SUPPORTED_VERSION) as alice, server.client("bob-token") as bob:
            job = await alice.data("start_command", command="setsid sleep 600 & echo up; sleep 600")
            await alice.ok("read_output", wait=60, until="output", **job)
            family = []

            async def stop(*progress):
                if not family:
                    family.extend(descendants(server.process.pid))
                    server.process.send_signal(number)

            with pytest.raises(MCPError):
                await bob.sdk.call_tool("run_command", {"command": "sleep 600"}, progress_callback=stop)
            assert len(family) > 6
            assert await anyio.to_thread.run_sync(server.process.wait, 30) == status
        eventually(lambda: all(map(gone, family)))
        assert not list(scratch.iterdir())
        assert "Traceback" not in server.stderr


@pytest.mark.parametrize(
    ("tool", "send", "number"),
    [("stage", os.kill, signal.SIGTERM), ("stage_isolated", os.killpg, signal.SIGHUP)],
)
async def test_calls_have_unwound_by_the_time_it_exits(serve, tmp_path, revision, tool, send, number):
    stopping = Path(__file__).parent.parent / "server/stopping_server.py"
    with serve(sys.executable, stopping, tmp_path, start_new_session=True) as server:

        def stop():
            eventually((tmp_path / "staging").exists)
            send(server.process.pid, number)
            assert server.process.wait(30) == 0
            assert not list(tmp_path.iterdir())

        async with server.client(server.token, revision) as client, anyio.create_task_group() as tasks:
            tasks.start_soon(anyio.to_thread.run_sync, stop)
            with contextlib.suppress(MCPError):
                await client.error(tool, directory=str(tmp_path))
        assert "Traceback" not in server.stderr
