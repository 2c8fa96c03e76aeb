"""git_init, git_clone, git_worktree and git_reset to a revision, with namespaces and without."""

import itertools
import os
import select
import shutil
import socket
import subprocess
import threading
from types import SimpleNamespace

import pytest

import loopback
from git.conftest import Tree
from git.test_remotes import HEADER, TOKEN, backend
from wire import script, text_of

pytestmark = pytest.mark.slow

FILES = {"a.txt": "a\n", "src/b.txt": "b\n", ".gitignore": "*.log\n"}
GUARDED = {".envrc": "run\n", ".vscode/tasks.json": "{}\n", ".ssh/id": "key\n", "x.secret": "s\n", "big.bin": "p\n"}
_names = (f"n{n}" for n in itertools.count())


@pytest.fixture(scope="module", params=[[], ["--without", "namespaces"]], ids=["default", "without namespaces"])
def world(request, make_repo, serve, git_env, tmp_path_factory):
    tls, ca = loopback.make_tls(tmp_path_factory.mktemp("tls"))
    area = tmp_path_factory.mktemp("area")
    theirs = make_repo(FILES)
    os.symlink("src", theirs / ".config")
    theirs.commit("guarded", GUARDED | {".gitattributes": "*.bin filter=lfs\n"})
    ours = make_repo(FILES)
    with (
        loopback.web(lambda request: None, tls) as unlisted,
        loopback.web(backend(theirs, unlisted), tls) as host,
    ):
        ours.git("remote", "add", "origin", f"{host.url}/.git")
        flags = ["--create-in", area, "--allow-host", host.host, "--token-env", "TOKEN", "--undo"]
        flags += ["--deny", "*.secret", "--deny", "./anchored", "--deny", f"{ours}/*/private", *request.param]
        state = tmp_path_factory.mktemp("state")
        env = {"TOKEN": TOKEN, "GIT_SSL_CAINFO": str(ca), "XDG_STATE_HOME": str(state)}
        with serve("-r", ours, *flags, env=env) as wire:
            yield SimpleNamespace(
                wire=wire,
                ours=ours,
                theirs=theirs,
                area=area,
                host=host,
                unlisted=unlisted,
                new=lambda where=area: Tree(where / next(_names), git_env),
            )


@pytest.fixture
def repo(world, make_repo):
    return make_repo(FILES, world.new().path)


def names(tree):
    return sorted(str(path.relative_to(tree.path)) for path in tree.path.rglob("*") if ".git" not in path.parts)


def commits_through_the_tools(wire, tree):
    tree.write("new.txt", "new\n")
    wire.ok("git_add", repo_path=str(tree), files=["."])
    wire.ok("git_commit", repo_path=str(tree), message="new")
    assert tree.git("show", "--name-status", "--format=") == "A\tnew.txt"
    assert "working tree clean" in wire.ok("git_status", repo_path=str(tree))


@pytest.mark.parametrize("where", ["area", "ours"])
def test_a_new_repository_is_usable_at_once(world, where):
    tree = world.new(getattr(world, where) / "deep")
    result = world.wire.call("git_init", repo_path=str(tree), operation_id=f"init-{tree.path.name}")
    assert text_of(result) == f"Initialized empty Git repository in {tree}/.git"
    state = result["_meta"]["safemcp/operation"]["state"]
    assert (state["repository"], state["branch"]) == (str(tree), "main")
    assert not (tree / ".git/hooks").exists()
    commits_through_the_tools(world.wire, tree)
    assert "already" in world.wire.ok("git_init", repo_path=str(tree))


def test_nothing_is_made_outside_the_grants_or_under_a_guarded_name(world, repo, tmp_path):
    os.symlink(tmp_path, repo / "out")
    repo.git("config", "core.hooksPath", "tools/hooks")
    before = sorted(repo.path.rglob("*"))
    refused = {tmp_path / "x": "--create-in", repo / "out/x": "--create-in", repo / "a.txt": "not a directory"}
    refused |= {repo / "a.txt/x": "directory"}
    refused |= {repo / name: "Access denied" for name in (".git/x", ".vscode", ".ssh", "a.secret", "tools/hooks")}
    for path, words in refused.items():
        assert words in world.wire.error("git_init", repo_path=str(path))
        assert words in world.wire.error("git_clone", repo_path=str(path), url=str(repo))
        assert words in world.wire.error("git_worktree", repo_path=str(repo), action="add", path=str(path))
    assert sorted(repo.path.rglob("*")) == before and not os.listdir(tmp_path)


def test_a_clone_leaves_out_guarded_files_and_can_pull_and_push(world):
    tree = world.new()
    text = world.wire.ok("git_clone", repo_path=str(tree), url=f"{world.host.url}/.git")
    assert all(name in text for name in (".envrc", ".vscode/tasks.json", ".config", "big.bin", "2 not shown"))
    assert ".ssh" not in text and "x.secret" not in text
    kept = [".gitattributes", ".gitignore", "a.txt", "src", "src/b.txt"]
    assert names(tree) == kept and TOKEN not in (tree / ".git/config").read_text()
    assert "up to date" in world.wire.ok("git_pull", repo_path=str(tree))
    world.wire.ok("git_create_branch", repo_path=str(tree), branch_name=tree.path.name)
    world.wire.ok("git_checkout", repo_path=str(tree), branch_name=tree.path.name)
    commits_through_the_tools(world.wire, tree)
    world.wire.ok("git_push", repo_path=str(tree))
    assert world.theirs.git("rev-parse", tree.path.name) == tree.git("rev-parse", "HEAD")
    world.wire.ok("git_reset", repo_path=str(tree), revision="HEAD~1", mode="hard")
    assert names(tree) == kept


def test_a_shallow_clone(world):
    tree = world.new()
    world.wire.ok("git_clone", repo_path=str(tree), url=f"{world.host.url}/.git", depth=1, branch="main")
    assert tree.git("rev-list", "--count", "HEAD") == "1"
    assert "shallow" in world.wire.error("git_clone", repo_path=str(world.new()), url=str(tree))


def test_a_failed_clone_leaves_nothing(world, repo, make_repo):
    parent = world.new()
    failures = [
        ({"url": f"{world.host.url}/missing"}, "not found"),
        ({"url": f"{world.host.url}/moved"}, "302"),
        ({"url": f"{world.host.url}/.git", "branch": "missing"}, "not found"),
        ({"url": f"{world.unlisted.url}/r"}, "--allow-host"),
        ({"url": world.host.url.replace("//", "//me:password@")}, "password out"),
        ({"url": "ext::true"}, "Invalid url"),
        ({"url": f"ssh://{world.host.host}/r"}, "Invalid url"),
        ({"url": f"file://{make_repo(FILES)}"}, "outside"),
        ({"url": str(repo), "branch": "missing"}, "not found"),
    ]
    for arguments, words in failures:
        assert words in world.wire.error("git_clone", repo_path=str(parent / "clone"), **arguments)
        assert not parent.path.exists()
    parent.path.mkdir()
    world.wire.error("git_clone", repo_path=str(parent), url=f"{world.host.url}/missing")
    assert os.listdir(parent) == [] and world.unlisted.connections == 0
    assert "not empty" in world.wire.error("git_clone", repo_path=str(repo / "src"), url=str(repo))
    assert "--create-in" in world.wire.error("git_clone", repo_path=str(world.ours / "x"), url=world.host.url)


def test_a_served_repository_is_cloned_without_its_hooks_and_undo_removes_the_files(world, repo):
    repo.git("switch", "-c", "topic")
    repo.git("tag", "v1")
    repo.write(".git/hooks/post-checkout", "#!/bin/sh\n", 0o755)
    tree = world.new(world.ours)
    arguments = {"repo_path": str(tree), "url": f"file://{repo}", "operation_id": f"clone-{tree.path.name}"}
    assert "on branch 'topic'" in world.wire.ok("git_clone", **arguments)
    assert "on branch 'topic'" in world.wire.ok("git_clone", **arguments)  # it is not run again
    assert names(tree) == names(repo) and not (tree / ".git/hooks").exists()
    assert tree.git("remote", "get-url", "origin") == str(repo) and tree.git("tag") == "v1"
    assert tree.git("status", "--short") == ""
    world.wire.ok("undo_change")
    assert names(tree) == []


def test_a_copy_cannot_take_history_out_from_under_a_rule(world, make_repo):
    repo = make_repo(FILES | {"private": "p\n"}, world.new(world.ours).path)
    repo.git("rm", "private")
    repo.commit()
    tree = world.new()
    assert "denied" in world.wire.error("git_clone", repo_path=str(tree), url=str(repo))
    assert "denied" in world.wire.error("git_worktree", repo_path=str(repo), action="add", path=str(tree))
    assert not tree.path.exists()


@pytest.mark.parametrize("where", ["area", "ours"])
def test_a_worktree_is_usable_at_once(world, where):
    tree = world.new(getattr(world, where))
    branch = tree.path.name
    world.wire.ok("git_worktree", action="add", path=str(tree), branch_name=branch)
    assert f"[{branch}]" in world.wire.ok("git_worktree")
    commits_through_the_tools(world.wire, tree)
    world.wire.ok("git_fetch", repo_path=str(tree))
    assert world.wire.ok("git_worktree", action="remove", path=str(tree)) == f"Removed the worktree '{tree}'"
    assert not tree.path.exists() and world.ours.git("show", f"{branch}:new.txt") == "new"
    world.wire.ok("git_init", repo_path=str(tree))
    commits_through_the_tools(world.wire, tree)


def test_removing_a_worktree_loses_nothing_silently(world, repo):
    def worktree(action, **arguments):
        return world.wire.call("git_worktree", repo_path=str(repo), action=action, path="tree", **arguments)

    repo.commit("guarded", {".envrc": "run\n"})
    assert ".envrc" in text_of(worktree("add"))
    tree = Tree(repo / "tree", repo.env)
    assert not (tree / ".envrc").exists()
    commit = tree.commit("on no branch")
    tree.git("update-index", "--assume-unchanged", "src/b.txt")
    work = {"a.txt": "edited\n", "src/b.txt": "unseen\n", "loose.txt": "loose\n", "ignored.log": "log\n"}
    for name, content in work.items():
        tree.write(name, content)
    refusal = worktree("remove")
    assert refusal["isError"] and all(word in text_of(refusal) for word in (*work, commit, "force"))
    for name in ("x.secret", ".mcp.json"):
        path = tree.write(name, "mine\n")
        assert "Access denied" in text_of(worktree("remove", force=True))
        path.unlink()
    text = text_of(worktree("remove", force=True))
    assert all(word in text for word in (*work, commit)) and not tree.path.exists()
    world.wire.ok("undo_change")
    assert {name: (tree / name).read_text() for name in work} == work


def test_a_failed_worktree_leaves_nothing_and_a_deleted_one_can_be_removed(world, repo):
    here = {"repo_path": str(repo), "path": "trees/one"}
    assert "already" in world.wire.error("git_worktree", action="add", branch_name="main", **here)
    blob = repo.git("hash-object", "-w", "--stdin", stdin=b"x")
    tree = repo.git("mktree", stdin=f"100644 blob {blob}\t{'n' * 300}\n".encode())
    unwritable = repo.git("commit-tree", "-m", "a name that is too long", tree)
    world.wire.error("git_worktree", action="add", branch_name="new", revision=unwritable, **here)
    assert not (repo / "trees").exists() and repo.git("branch") == "* main"
    assert len(repo.git("worktree", "list").splitlines()) == 1
    (repo / "trees/one").mkdir(parents=True)
    world.wire.error("git_worktree", action="add", branch_name="new", revision=unwritable, **here)
    assert os.listdir(repo / "trees/one") == [] and len(repo.git("worktree", "list").splitlines()) == 1
    world.wire.ok("git_worktree", action="add", branch_name="new", **here)
    shutil.rmtree(repo / "trees/one")
    world.wire.ok("git_worktree", action="remove", **here)
    assert len(repo.git("worktree", "list").splitlines()) == 1
    assert "no repository" in world.wire.error("git_worktree", repo_path=str(repo), action="remove", path="src")


@pytest.mark.parametrize(("mode", "status"), [("soft", "M  a.txt"), ("mixed", " M a.txt"), ("hard", "")])
def test_reset_to_a_revision(world, repo, mode, status):
    first = repo.git("rev-parse", "HEAD")
    second = repo.commit("second", {"a.txt": "second\n"})
    assert second in world.wire.ok("git_reset", repo_path=str(repo), revision="HEAD~1", mode=mode)
    assert (repo.git("rev-parse", "main"), repo.git("status", "--short")) == (first, status)


def test_a_hard_reset_says_what_it_discards_and_how_to_get_it_back(world, repo):
    repo.write("a.txt", "edited\n")
    repo.write("loose.txt", "loose\n")
    text = world.wire.ok("git_reset", repo_path=str(repo), mode="hard")
    assert "Discarded uncommitted changes to:\n  a.txt" in text and repo.git("status", "--short") == "?? loose.txt"
    world.wire.ok("undo_change")
    assert (repo / "a.txt").read_text() == "edited\n"
    world.wire.ok("git_reset", repo_path=str(repo), mode="hard")
    world.wire.ok("git_restore", repo_path=str(repo), source=text.split("'")[-2], files=["a.txt"])
    assert (repo / "a.txt").read_text() == "edited\n"


@pytest.mark.parametrize("name", [".envrc", ".ssh/id", "x.secret", "loose.txt"])
def test_a_hard_reset_writes_no_guarded_name_and_over_no_untracked_file(world, repo, name):
    target = repo.commit("with it", {name: "theirs\n"})
    repo.git("reset", "--hard", "HEAD~1")
    repo.write("loose.txt", "mine\n")
    before = names(repo), repo.git("rev-parse", "HEAD")
    world.wire.error("git_reset", repo_path=str(repo), revision=target, mode="hard")
    assert (names(repo), repo.git("rev-parse", "HEAD")) == before and (repo / "loose.txt").read_text() == "mine\n"
    assert "git_restore" in world.wire.error("git_reset", repo_path=str(repo), revision=target, files=["a.txt"])


def test_a_hard_reset_does_not_write_over_a_submodule(world, repo, make_repo):
    repo.git("rm", "-r", "src")
    inner = make_repo({"b.txt": "inner\n"}, repo / "src")
    repo.commit("src becomes a submodule")
    inner.write("b.txt", "uncommitted\n")
    assert "submodules" in world.wire.error("git_reset", repo_path=str(repo), revision="HEAD~1", mode="hard")
    assert (inner / "b.txt").read_text() == "uncommitted\n"


def test_an_empty_directory_needs_create_in_and_can_become_the_repository(serve, git_env, tmp_path):
    refused = subprocess.run([script("safemcp-git"), "-r", tmp_path], env=git_env, capture_output=True, text=True)
    assert refused.returncode == 1 and "--create-in" in refused.stderr
    with serve("--create-in", tmp_path) as wire:
        assert "git_init" in wire.error("git_status")
        assert "--allow-host" in wire.error("git_clone", repo_path="clone", url="https://git.test/r")
        wire.ok("git_init", repo_path=".", initial_branch="trunk")
        assert "On branch trunk" in wire.ok("git_status")
        commits_through_the_tools(wire, Tree(tmp_path, git_env))


def test_grants_hooks_and_cancelling(serve, make_repo, git_env, tmp_path):
    (area := tmp_path / "area").mkdir()
    frozen, ours = make_repo(FILES), make_repo(FILES)
    ours.write(".git/hooks/post-checkout", "#!/bin/sh\ntouch ran\n", 0o755)
    ours.write(".git/hooks/pre-commit", "#!/bin/sh\necho the hook refuses\nexit 1\n", 0o755)
    (policy := tmp_path / "policy.toml").write_text(f'version = 1\nread = ["{frozen}"]\n')
    asked, released = threading.Event(), threading.Event()

    def stall(request):
        asked.set()
        released.wait(30)

    with loopback.web(stall) as host:
        flags = ["--create-in", area, "--policy", policy, "--allow-hooks", "--allow-host", host.host]
        with serve("-r", ours, *flags) as wire:
            assert "read-only" in wire.error("git_init", repo_path=str(frozen / "new"))
            assert "read-only" in wire.error("git_worktree", repo_path=str(frozen), action="add", path=f"{area}/x")
            call = wire.start("git_clone", repo_path=f"{area}/stalled", url=host.url)
            assert asked.wait(30)
            wire.notify("notifications/cancelled", {"requestId": call})
            wire.ok("git_clone", repo_path=f"{area}/copy", url=str(frozen))
            released.set()
            assert os.listdir(area) == ["copy"]

            tree = Tree(area / "tree", git_env)
            wire.ok("git_worktree", repo_path=str(ours), action="add", path=str(tree))
            assert names(tree) == names(ours) == names(frozen)
            assert "the hook refuses" in wire.error("git_commit", repo_path=str(tree), message="m", amend=True)
            ours.git("worktree", "lock", str(tree))
            assert "locked" in wire.error(
                "git_worktree", repo_path=str(ours), action="remove", path=str(tree), force=True
            )
            assert names(tree) == names(ours)


@pytest.mark.parametrize("flags", [[], ["--without", "namespaces"]], ids=["default", "without namespaces"])
def test_fetch_through_an_upstream_proxy(serve, make_repo, tmp_path, flags):
    """Only the proxy knows where git.test is."""
    tls, ca = loopback.make_tls(tmp_path, ["git.test"])
    theirs, ours = make_repo(FILES), make_repo()
    ours.git("remote", "add", "origin", "https://git.test/.git")
    heads = []

    def tunnel(client):
        with client.makefile("rb", buffering=0) as reader:
            heads.append(b"".join(iter(reader.readline, b"\r\n")).decode())
        with socket.create_connection(host.server_address) as server:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                (server if ready is client else client).sendall(data)

    with loopback.web(backend(theirs, None), tls) as host, loopback.tcp(tunnel) as proxy:
        flags = [*flags, "--allow-host", "git.test", "--token-env", "TOKEN", "--upstream-proxy", proxy.url]
        with serve("-r", ours, *flags, env={"TOKEN": TOKEN, "GIT_SSL_CAINFO": str(ca), "no_proxy": "none"}) as wire:
            wire.ok("git_fetch")
    assert ours.git("rev-parse", "origin/main") == theirs.git("rev-parse", "main")
    assert heads and all(head.startswith("CONNECT git.test:443 ") and HEADER not in head for head in heads)
