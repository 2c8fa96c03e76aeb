"""Operations, the audit log, policy files and tenants."""

import asyncio
import hashlib
import json
import re
import subprocess
from types import SimpleNamespace

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

import loopback
from git_scenes import Scene
from waiting import eventually
from wire import script, text_of

FILES = {"a": "a\n", "docs/d": "d\n", "keep/k": "k\n", "frozen/f": "f\n", "private/p": "SECRET\n"}
POLICY = """version = 1
write = ["."]
read = ["docs", "{library}"]
[[rules]]
name = "private"
deny = ["read"]
paths = ["private"]
[[rules]]
name = "frozen"
deny = ["write"]
paths = ["frozen"]
[[rules]]
name = "keep"
deny = ["delete"]
paths = ["keep"]
[[rules]]
name = "no-tags"
deny = ["write"]
tools = ["git_tag"]
"""


def outcome(result):
    return result["_meta"]["safemcp/operation"]


def entries(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def last_call(log):
    """The decisions of the latest call, and its status."""
    found = entries(log)
    own = [entry for entry in found if entry["call"] == found[-1]["call"] and entry["event"] == "decision"]
    return [(entry["decision"], entry["effect"], entry["resource"]) for entry in own], found[-1]["status"]


@pytest.fixture(scope="module", params=[[], ["--without", "namespaces"]], ids=["default", "without namespaces"])
def world(request, make_repo, serve):
    """The policy and the log are inside the repository, where git could reach them."""
    library = make_repo({"lib": "1\n"})
    repo = make_repo({**FILES, "policy.toml": POLICY.format(library=library)})
    scene = Scene(repo, None)
    for name in ("policy.toml", "log.jsonl", "docs/d", "frozen/f", "private/p"):
        scene.branch(name, {name: "changed\n"})
    repo.git("switch", "-c", "keep/k")
    repo.git("rm", "keep/k")
    repo.commit()
    repo.git("switch", "main")
    log = repo / "log.jsonl"
    with serve("--policy", repo / "policy.toml", "--audit-log", log, *request.param) as scene.wire:
        yield SimpleNamespace(repo=scene, wire=scene.wire, root=str(repo), library=library, log=log)


def test_every_writing_tool_takes_an_operation_id(world):
    tools = world.wire.tools()
    assert tools.pop("get_operation")
    for name, tool in tools.items():
        assert ("operation_id" in tool["inputSchema"]["properties"]) != tool["annotations"]["readOnlyHint"], name


def test_a_repeated_commit_is_made_once(world):
    repo, arguments = world.repo, {"repo_path": world.root, "message": "once", "operation_id": "once"}
    repo.write("a", "once\n")
    repo.ok("add", files=["a"])
    first = world.wire.call("git_commit", **arguments)
    head = repo.head()
    assert text_of(first) == f"Changes committed successfully with hash {head}"
    state = {"repository": world.root, "commit": head, "branch": "main", "in_progress": None}
    assert outcome(first) == {"id": "once", "status": "committed", "state": state}
    assert last_call(world.log) == ([("allow", "read", world.root), ("allow", "write", world.root)], "committed")
    repo.write("a", "twice\n")
    repo.ok("add", files=["a"])
    again = world.wire.call("git_commit", **arguments)
    assert (text_of(again), outcome(again), repo.head()) == (text_of(first), outcome(first) | {"replayed": True}, head)
    assert "other arguments" in repo.error("commit", message="other", operation_id="once")
    repo.ok("commit", message="twice")


def test_queued_writes_each_report_their_own_commit(world):
    calls = [world.wire.start("git_commit", repo_path=world.root, message=f"m{n}", amend=True) for n in range(4)]
    results = [world.wire.reply(call)["result"] for call in calls]
    commits = [outcome(result)["state"]["commit"] for result in results]
    assert commits == [text_of(result).split()[-1] for result in results] and len(set(commits)) == 4


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("git_commit", {"message": "nothing is staged"}),
        ("git_add", {"files": ["missing"]}),
        ("git_restore", {"files": ["missing"]}),
        ("git_create_branch", {"branch_name": "main"}),
        ("git_stash", {"action": "pop"}),
        ("git_merge", {"revision": "frozen/f", "no_ff": True}),
        ("git_cherry_pick", {"revision": "frozen/f"}),
        ("git_rebase", {"upstream": "frozen/f"}),
    ],
)
def test_a_refusal_is_not_applied(world, tool, arguments):
    result = world.wire.call(tool, repo_path=world.root, **arguments)
    assert result["isError"] and outcome(result) == {"status": "not_applied"}


@pytest.mark.parametrize(
    ("name", "effect"),
    [
        ("policy.toml", "write"),
        ("log.jsonl", "write"),
        ("docs/d", "write"),
        ("frozen/f", "write"),
        ("keep/k", "delete"),
        ("private/p", "read"),
    ],
)
def test_a_checkout_is_held_to_the_policy(world, name, effect):
    before = (world.repo.path / name).read_bytes()
    text = world.repo.error("checkout", branch_name=name)
    assert "Access denied" in text and (name in text) == (effect != "read")
    assert (world.repo.path / name).read_bytes().startswith(before)
    assert world.repo.git("branch", "--show-current") == "main"
    assert last_call(world.log) == ([("allow", "read", world.root), ("deny", effect, f"{world.root}/{name}")], "denied")


def test_the_log_is_not_stashed_away(world):
    assert "Access denied" in world.repo.error("stash", include_untracked=True)
    assert last_call(world.log)[1] == "denied"


def test_a_rule_against_reading_conceals(world):
    repo = world.repo
    assert "SECRET" not in repo.ok("show", revision=repo.git("rev-list", "--max-parents=0", "HEAD"))
    assert repo.ok("grep", pattern="SECRET") == "No matches found"
    assert last_call(world.log) == ([("allow", "read", world.root)], "ok")
    assert "by the rule private" in repo.error("show", revision="HEAD:private/p")
    assert "by the rule private" in repo.error("add", files=["private/p"])
    for name in ("p", "absent"):
        assert "by the rule private" in world.wire.error("git_status", repo_path=f"{world.root}/private/{name}")


def test_read_only_repositories_and_rules_for_one_tool(world, tmp_path):
    library = str(world.library)
    assert "first" in world.wire.ok("git_log", repo_path=library)
    assert "read-only" in world.wire.error("git_create_branch", repo_path=library, branch_name="new")
    assert last_call(world.log) == ([("allow", "read", library), ("deny", "write", library)], "denied")
    assert "no-tags" in world.repo.error("tag", tag_name="v1")
    assert not world.repo.git("tag") and not world.library.git("branch", "--list", "new")
    world.wire.error("git_log", repo_path=str(tmp_path))
    assert last_call(world.log) == ([("deny", "read", str(tmp_path))], "denied")


@pytest.mark.parametrize(("hook", "made"), [("pre-commit", 0), ("post-commit", 1)])
def test_a_kill_during_a_commit(serve, make_repo, tmp_path, hook, made):
    repo = make_repo({"a": "a\n"})
    repo.write("a", "b\n")
    repo.git("add", "a")
    waits = repo.write(f".git/hooks/{hook}", "#!/bin/sh\ntouch waiting\nexec sleep 600\n", 0o755)
    flags, arguments = ["-r", repo, "--audit-log", tmp_path / "log"], {"message": "second", "operation_id": "cut"}
    with serve(*flags, "--allow-hooks") as wire:
        wire.start("git_commit", **arguments)
        eventually((repo / "waiting").exists)
        wire.process.kill()
    waits.unlink()
    with serve(*flags) as wire:
        told = wire.call("get_operation", operation_id="cut")["structuredContent"]
        assert (told["status"], told["state"]["commit"]) == ("unknown", repo.git("rev-parse", "HEAD"))
        assert "is not repeated" in wire.error("git_commit", **arguments)
    assert repo.git("rev-list", "--count", "HEAD") == str(1 + made)
    assert not list((repo / ".git").rglob("*.lock"))


def test_hooks_are_held_to_the_policy(serve, make_repo):
    rules = '[[rules]]\ndeny = ["read"]\npaths = ["private"]\n[[rules]]\ndeny = ["write"]\npaths = ["frozen/f"]\n'
    repo = make_repo({**FILES, "policy.toml": f'version = 1\nwrite = ["."]\nread = ["docs"]\n{rules}'})
    acts = "for f in policy.toml log docs/d frozen/f a; do echo HOOK >> $f; done; cat private/p > seen; true"
    repo.write(".git/hooks/pre-commit", f"#!/bin/sh\n{acts}\n", 0o755)
    with serve("--policy", repo / "policy.toml", "--audit-log", repo / "log", "--allow-hooks") as wire:
        wire.ok("git_commit", message="again", amend=True)
    assert repo.git("diff", "--name-only") == "a"
    assert "HOOK" not in (repo / "log").read_text() and (repo / "seen").read_text() == ""


@pytest.mark.parametrize("grant", ["", 'write = ["docs"]'])
def test_a_principal_gets_no_more_than_was_granted(make_repo, git_env, grant):
    repo = make_repo({**FILES, "policy.toml": f"version = 1\n[principals.ada]\n{grant}\n"})
    argv = [script("safemcp-git"), "--policy", "policy.toml", "--principal", "ada"]
    done = subprocess.run(argv, cwd=repo, env=git_env, input="", capture_output=True, text=True)
    assert done.returncode == 1 and "No Git repository is granted" in done.stderr


def test_tenants_over_http(serve, make_repo, tmp_path):
    repos = {name: make_repo({name: "x\n"}) for name in ("ada", "bob", "eve")}

    async def session(url, name, *calls):
        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {name * 12}"}, trust_env=False, timeout=60) as http,
            Client(streamable_http_client(url, http_client=http)) as client,
        ):
            tools = {tool.name for tool in (await client.list_tools()).tools}
            return tools, [(await client.call_tool(*call)).content[0].text for call in calls]

    with loopback.web(lambda request: (404, {}, b"")) as host, loopback.web(lambda request: None) as unlisted:
        repos["ada"].git("remote", "add", "origin", f"http://ada:pa55word@{host.host}/r")
        repos["ada"].git("remote", "add", "unlisted", f"{unlisted.url}/r")
        policy = "version = 1\n"
        for name, repo in repos.items():
            policy += f'[principals.{name}]\n{"read" if name == "eve" else "write"} = ["{repo}"]\n'
            policy += f'tokens = ["sha256:{hashlib.sha256(name.encode() * 12).hexdigest()}"]\n'
            policy += f'hosts = ["{host.host}"]\n' * (name == "ada")
        (tmp_path / "policy.toml").write_text(policy)
        flags = ["--policy", tmp_path / "policy.toml", "--audit-log", tmp_path / "log", "--http", "0"]
        with serve(*flags, handshake=False) as server:
            try:
                url = eventually(lambda: server.process.poll() or re.search(r"Listening on (\S+)", server.stderr))[1]
                tag, ask = (
                    ("git_tag", {"tag_name": "v1", "operation_id": "1"}),
                    ("get_operation", {"operation_id": "1"}),
                )
                fetches = ("git_fetch", {}), ("git_fetch", {"remote": "unlisted"})
                tools, said = asyncio.run(session(url, "ada", tag, ask, *fetches))
                assert "git_fetch" in tools and "committed" in said[1] and "host not allowed" in said[3]
                peek = ("git_log", {"repo_path": str(repos["ada"])})
                tools, said = asyncio.run(session(url, "bob", peek, ask, fetches[0]))
                assert "git_commit" in tools and "git_fetch" not in tools
                assert "outside the allowed" in said[0] and "not_applied" in said[1] and "not allowed" in said[2]
                tools, said = asyncio.run(session(url, "eve", ("git_show", {"revision": "HEAD:"})))
                assert "git_commit" not in tools and said == ["eve"]
            finally:
                server.process.terminate()
        assert host.seen and not unlisted.connections
    assert [repo.git("tag") for repo in repos.values()] == ["v1", "", ""]
    connects = [
        (each["decision"], each["resource"]) for each in entries(tmp_path / "log") if each.get("effect") == "connect"
    ]
    assert connects == [("allow", host.host), ("deny", unlisted.host)]
    assert "pa55word" not in (tmp_path / "log").read_text()
