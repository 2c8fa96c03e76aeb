"""Nothing that a repository names is run, by either layer alone; and calls leave no lock."""

import itertools
import os
import sys

import pytest

from waiting import eventually
from wire import Wire, text_of

# The server with its first layer taken out, and with tools that pass anything to git.
UNGUARDED = """
import safemcp_git.tools
from safemcp_git.boundary import git, overrides
from safemcp_git.boundary.access import INDEX
from safemcp_git.boundary.repo import Repo

git.require_declared = lambda *args: None
overrides.ALWAYS.clear()
overrides.NO_HOOKS.clear()
overrides.switched_off = lambda keys: {}
overrides.without_diff_programs = list

async def read(repo: Repo, args: list[str]) -> str:
    return await repo.git.text(*args)

async def write(repo: Repo, args: list[str]) -> str:
    return (await repo.git.run(args, access=INDEX)).stdout.decode()

def register(tools):
    tools.reader(read, "Read")
    tools.writer(write, "Write")

safemcp_git.tools.register = register
safemcp_git.main()
"""
# A setting, and a command that makes plain git run it.
PROGRAMS = {
    "core.hooksPath": ["commit", "--allow-empty", "-m", "x"],
    "core.fsmonitor": ["status"],
    "filter.x.clean": ["add", "a.txt"],
    "diff.x.textconv": ["diff"],
    "diff.x.command": ["diff"],
    "diff.external": ["diff"],
    "gpg.program": ["commit", "--allow-empty", "-S", "-m", "x"],
    "trailer.x.cmd": ["commit", "--allow-empty", "--trailer", "x:y", "-m", "x"],
}
FILES = {"a.txt": "a\n", ".gitattributes": "a.txt filter=x diff=x\n"}
_names = itertools.count()


@pytest.fixture(scope="module")
def outer(make_repo):
    return make_repo({"top.txt": "top\n"})


@pytest.fixture
def repo(outer, make_repo):
    return make_repo(FILES, outer / f"repo{next(_names)}")


@pytest.fixture(scope="module")
def wire(serve, outer):
    with serve("-r", outer) as wire:
        yield wire


@pytest.fixture(scope="module", params=[[], ["--without", "namespaces"]], ids=["default", "without namespaces"])
def unguarded(request, outer, git_env):
    with Wire(sys.executable, "-c", UNGUARDED, "-r", outer, *request.param, env=git_env) as wire:
        yield wire


def arm(repo, key):
    """Have the setting name a program, and give the file that shows that it ran."""
    program = repo.write(".git/armed/pre-commit", f"#!/bin/sh\n: > {repo}/.git/ran\necho IT-RAN >&2\n", 0o755)
    repo.git("config", key, str(program.parent if key == "core.hooksPath" else program))
    repo.write("a.txt", "b\n")
    return repo / ".git/ran"


@pytest.mark.parametrize("key", PROGRAMS)
def test_the_kernel_alone_stops_a_program(unguarded, repo, key):
    ran = arm(repo, key)
    assert "none is run" in unguarded.error("write", repo_path=str(repo), args=PROGRAMS[key])
    assert not ran.exists()
    repo.write("a.txt", "c\n")
    repo.git(*PROGRAMS[key], check=False)
    assert ran.exists()


def test_the_kernel_alone_holds_git_to_the_repository(unguarded, repo, make_repo):
    private = make_repo({"secret": "private text\n"})
    acts = [
        ("read", ["log", "--output=out"], repo / "out"),
        ("read", ["branch", "new"], repo / ".git/refs/heads/new"),
        ("write", ["log", f"--output={private}/out"], private / "out"),
    ]
    for tool, args, effect in acts:
        unguarded.error(tool, repo_path=str(repo), args=args)
        assert not effect.exists()
        repo.git(*args)
        assert effect.exists()
    peek = ["diff", "--no-index", "top.txt", str(private / "secret")]
    for tool in ("read", "write"):
        assert "private text" not in text_of(unguarded.call(tool, args=peek))
    assert "private text" in repo.git("-C", "..", *peek, check=False)


@pytest.mark.parametrize("key", [*PROGRAMS, "core.pager", "core.editor", "filter.x.process"])
def test_a_program_named_after_start_is_not_even_tried(wire, repo, key):
    at = {"repo_path": str(repo)}
    wire.ok("git_status", **at)
    ran = arm(repo, key)
    repo.write("plain.txt", "plain\n")
    assert "a.txt" in wire.ok("git_status", **at)
    assert ("filter" if key.startswith("filter") else "+b") in wire.ok("git_diff_unstaged", **at)
    assert "+a" in wire.ok("git_show", revision="HEAD", **at)
    assert "Ada" in wire.ok("git_blame", path="a.txt", revision="HEAD", **at)
    wire.ok("git_add", files=["plain.txt"], **at)
    committed = wire.ok("git_commit", message="second\n\nx: y", **at)
    assert ("Hooks skipped: pre-commit" in committed) == (key == "core.hooksPath")
    if key.startswith("filter"):
        assert "need a filter" in wire.ok("git_status", **at)
        assert "--allow-hooks" in wire.error("git_add", files=["a.txt"], **at)
    assert not ran.exists()


def test_a_submodules_programs_are_not_run(wire, repo, make_repo):
    wire.ok("git_status", repo_path=str(repo))
    inner = make_repo(FILES, repo / "inner")
    repo.commit()
    ran = arm(inner, "filter.x.clean")
    arm(inner, "core.fsmonitor")
    assert "inner (modified content)" in wire.ok("git_status", repo_path=str(repo))
    assert not ran.exists()
    repo.git("status")
    assert ran.exists()


def test_includes(wire, repo, tmp_path):
    repo.git("config", "include.path", "../settings")
    wire.ok("git_status", repo_path=str(repo))
    repo.write("settings", '[filter "x"]\nclean = false\n')
    repo.write("a.txt", "b\n")
    assert "needs the filter" in wire.error("git_add", repo_path=str(repo), files=["a.txt"])
    (tmp_path / "outside").write_text("[user]\nname = Outside\n")
    for path in (tmp_path / "outside", "~/outside"):
        repo.git("config", "include.path", str(path))
        assert "the repository" in wire.error("git_status", repo_path=str(repo))


def test_allowed_hooks_and_filters_run_in_the_sandbox(serve, make_repo, tmp_path):
    repo = make_repo({**FILES, ".env": "SECRET\n"})
    config = (repo / ".git/config").read_text
    repo.git("config", "filter.x.clean", "tr a-z A-Z")
    repo.git("remote", "add", "origin", "https://example.invalid/repo")
    repo.git("update-ref", "refs/remotes/origin/topic", "HEAD")
    before = config()
    acts = f"echo > {tmp_path}/out; echo > .git/hooks/post-commit; echo '#' >> .git/config; cat .env > seen"
    hook = repo.write(".git/hooks/pre-commit", f"#!/bin/sh\n{acts}\necho > ran\n", 0o755)
    repo.write("a.txt", "lower\n")
    with serve("-r", repo, "--allow-hooks", "--deny", ".env") as wire:
        wire.ok("git_add", files=["a.txt"])
        assert "skipped" not in wire.ok("git_commit", message="second")
        assert repo.git("show", "HEAD:a.txt") == "LOWER" and (repo / "ran").exists()
        assert (config(), os.listdir(tmp_path), (repo / "seen").read_text()) == (before, [], "")
        assert not (repo / ".git/hooks/post-commit").exists()
        wire.ok("git_checkout", branch_name="topic")
        assert repo.git("config", "branch.topic.remote") == "origin"
        hook.write_text("#!/bin/sh\necho lint failed\nexit 1\n")
        wire.ok("git_add", files=["ran"])
        assert "lint failed" in wire.error("git_commit", message="third")


def test_parallel_calls_take_turns(wire, repo):
    names = [repo.write(f"file{n}", "x\n").name for n in range(12)]
    calls = [wire.start("git_add", repo_path=str(repo), files=[name]) for name in names]
    calls.append(wire.start("git_status", repo_path=str(repo)))
    results = [wire.reply(call)["result"] for call in calls]
    assert not any(result.get("isError") for result in results)
    assert text_of(results[-1]).count("new file") == len(names)


def test_another_programs_lock_is_left_alone(wire, repo):
    lock = repo.write(".git/index.lock", "theirs")
    repo.write("new", "x\n")
    assert "index.lock" in wire.error("git_add", repo_path=str(repo), files=["new"])
    assert lock.read_text() == "theirs"


def test_a_cancelled_or_timed_out_call_leaves_no_lock(serve, make_repo):
    repo = make_repo(FILES)
    repo.git("config", "filter.x.clean", "touch waiting; sleep 600")
    repo.write("a.txt", "changed\n")
    repo.write("plain.txt", "plain\n")
    with serve("-r", repo, "--allow-hooks", "--timeout", "4") as wire:
        call = wire.start("git_add", files=["a.txt"])
        eventually((repo / "waiting").exists)
        assert (repo / ".git/index.lock").exists()
        wire.notify("notifications/cancelled", {"requestId": call})
        wire.ok("git_add", files=["plain.txt"])
        assert "--timeout" in wire.error("git_add", files=["a.txt"])
        assert not list((repo / ".git").rglob("*.lock"))
