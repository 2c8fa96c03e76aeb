"""Several principals of the filesystem and shell servers."""

import hashlib
import os
import subprocess

import pytest

import loopback
from wire import Wire, script

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def files(serve, tenancy, tmp_path_factory):
    top = tmp_path_factory.mktemp("tenants")
    policy = tenancy(top, alice="", bob="", carol='tools = ["read_*"]', slow="max_rate = 1")
    with serve(script("safemcp-filesystem"), "--policy", policy, "--audit-log", top / "log") as server:
        server.top = top
        yield server


@pytest.fixture(scope="module", params=[[], ["--without", "namespaces"]], ids=["namespaces", "without"])
def shell(request, serve, tenancy, tmp_path_factory):
    top = tmp_path_factory.mktemp("shells")
    (top / "gitconfig").write_text(f'[includeIf "gitdir:{top}/alice-files/"]\npath = alice.inc\n')
    (top / "alice.inc").write_text("[user]\nname = Alice\n")
    with loopback.web(lambda request: (200, {}, b"welcome")) as site:
        policy = tenancy(top, alice=f'hosts = ["{site.host}"]', bob="")
        subprocess.run(["git", "init", "-q", top / "alice-files"], check=True)
        flags = ["--policy", policy, "--allow-git-write", *request.param]
        env = os.environ | {"GIT_CONFIG_GLOBAL": str(top / "gitconfig")}
        with serve(script("safemcp-shell"), *flags, env=env) as server:
            server.top, server.site = top, site
            yield server


def test_only_the_token_itself_is_accepted(files):
    assert files.token is None
    digest = hashlib.sha256(b"alice-token").hexdigest()
    statuses = [files.post(token).status_code for token in ("alice-token", "alice", digest, f"sha256:{digest}")]
    assert statuses == [200, 401, 401, 401]


async def test_files_are_apart_and_errors_name_no_other_directory(files, revision):
    theirs = files.top / "alice-files"
    async with files.client("alice-token", revision) as alice, files.client("bob-token", revision, [theirs]) as bob:
        assert await alice.ok("read_text_file", path="secret") == "canary of alice"
        assert await bob.ok("read_text_file", path="secret") == "canary of bob"
        there, absent = [await bob.error("read_text_file", path=str(theirs / name)) for name in ("secret", "absent")]
        assert there.replace("secret", "absent") == absent
        await bob.error("write_file", path=str(theirs / "planted"), content="x")
        seen = [
            await bob.error("list_directory", path=str(files.top)),
            await bob.error("read_text_file", path="../alice-file/secret"),
            await bob.error("read_text_file", path=str(files.top / "log")),
            await bob.ok("list_allowed_directories"),
            str(await bob.tools()),
        ]
        assert not any("alice-files" in text or "carol" in text for text in seen)
    assert not (theirs / "planted").exists()


async def test_tool_lists(files, revision):
    async with files.client("carol-token", revision) as carol:
        assert {name.split("_")[0] for name in await carol.tools()} == {"read"}
        assert "not allowed" in await carol.error("write_file", path="new", content="x")
    assert not (files.top / "carol-files/new").exists()


async def test_a_rate_binds_one_principal_and_counts_a_call_once(files):
    async with files.client("slow-token", roots=[files.top]) as slow, files.client("bob-token") as bob:
        await slow.ok("read_text_file", path="secret")  # two requests, since it is sent back for the roots
        results = [await slow.sdk.call_tool("read_text_file", {"path": "secret"}) for _ in range(10)]
        assert any("Rate limit" in result.content[0].text for result in results)
        for _ in range(10):
            await bob.ok("read_text_file", path="secret")


async def test_operations_are_apart(files, revision):
    name = f"note-{revision}"
    async with files.client("alice-token", revision) as alice, files.client("bob-token", revision) as bob:
        await alice.ok("write_file", path=name, content="hers", operation_id=name)
        assert (await alice.data("get_operation", operation_id=name))["status"] == "committed"
        unseen = await bob.data("get_operation", operation_id=name)
        assert (unseen["status"], unseen.get("state")) == ("not_applied", None)
        await bob.ok("write_file", path=name, content="his", operation_id=name)
    assert [(files.top / f"{who}-files" / name).read_text() for who in ("alice", "bob")] == ["hers", "his"]


def test_sessions_are_apart(files):
    session = files.post("alice-token").headers["mcp-session-id"]
    ping = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
    for method in ("GET", "DELETE"):
        headers = {"authorization": "Bearer bob-token", "mcp-session-id": session, "accept": "text/event-stream"}
        assert files.http.request(method, files.url, headers=headers).status_code == 404
    statuses = [
        files.post(token, ping, mcp_session_id=session).status_code for token in ("bob-token", None, "alice-token")
    ]
    assert statuses == [404, 401, 200]


@pytest.mark.slow
def test_on_stdio_the_operator_names_the_principal(files):
    command = [script("safemcp-filesystem"), "--policy", files.top / "policy.toml"]
    with Wire(*command, "--principal", "carol", roots=[(files.top / "alice-files").as_uri()]) as wire:
        assert wire.ok("read_text_file", path="secret") == "canary of carol"
        assert "Access denied" in wire.error("read_text_file", path=str(files.top / "alice-files/secret"))
        assert "write_file" not in wire.tools()
    for flags, advice in {(): "--principal", ("--principal", "carl"): "Did you mean 'carol'"}.items():
        done = subprocess.run([*command, *flags], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert (done.returncode, advice in done.stderr) == (1, True)


@pytest.mark.slow
async def test_commands_see_no_other_files_home_or_processes(shell, revision):
    async with shell.client("alice-token", revision) as alice, shell.client("bob-token", revision) as bob:
        made = await alice.data(
            "run_command", command='echo canary | tee ~/mine "$TMPDIR/mine" >&2; ls ~/mine "$TMPDIR/mine"'
        )
        job = await alice.data("start_command", command="read canary")
        for path in [*made["stdout"].split(), f"{shell.top}/alice-files/secret"]:
            assert "canary" in (await alice.data("run_command", command=["cat", path]))["stdout"]
            assert "canary" not in await bob.ok("run_command", command=["cat", path])
        await bob.ok("run_command", command=["touch", f"{shell.top}/alice-files/planted"])
        survey = (
            f"ls {shell.top}; env; cat /proc/*/cmdline /proc/self/mountinfo | grep -aoE 'alice-f[i]les|read c[a]nary'"
        )
        seen = await bob.ok("run_command", command=survey) + await bob.error("run_command", command="true", cwd="..")
        seen += str(await bob.tools())
        assert "alice-files" not in seen
        assert "read canary" not in seen
        await alice.ok("stop_command", **job)
    assert not (shell.top / "alice-files/planted").exists()


@pytest.mark.slow
async def test_jobs_belong_to_a_principal_and_outlive_its_session(shell, revision):
    async with shell.client("alice-token", revision) as alice:
        job = await alice.data("start_command", command=["cat"])
    async with shell.client("alice-token", revision) as alice, shell.client("bob-token", revision) as bob:
        for tool in ("read_output", "send_input", "stop_command"):
            assert "No job has that handle" in await bob.error(tool, **job)
        await alice.ok("send_input", text="hers", close=True, **job)
        output = await alice.data("read_output", wait=60, **job)
        assert (output["exit_code"], output["stdout"]) == (0, "hers")


@pytest.mark.slow
async def test_hosts_and_git_identity_are_each_principals_own(shell):
    fetch = ["curl", "-sS", "--noproxy", "", shell.site.url]
    async with shell.client("alice-token") as alice, shell.client("bob-token") as bob:
        assert (await alice.data("run_command", command=fetch))["stdout"] == "welcome"
        assert (await bob.data("run_command", command=fetch))["exit_code"]
        assert shell.site.connections == 1
        hers, his = [(await client.tools())["run_command"] for client in (alice, bob)]
        assert (shell.site.host in hers.description, hers.annotations.open_world_hint) == (True, True)
        assert "There is no network" in his.description
        names = [await client.data("run_command", command="git config user.name") for client in (alice, bob)]
        assert [name["stdout"] for name in names] == ["Alice\n", ""]


@pytest.mark.slow
def test_an_allowed_command_is_never_one_that_a_tenant_can_replace(tenancy, tmp_path):
    policy = tenancy(tmp_path, alice="", bob="")
    (tmp_path / "bob-files/his-tool").touch(0o755)
    command = [script("safemcp-shell"), "--policy", policy, "--http", "0", "--allow-command", "his-tool"]
    env = os.environ | {"PATH": f"{tmp_path}/bob-files:{os.environ['PATH']}"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "outside the writable directories" in done.stderr) == (1, True)
