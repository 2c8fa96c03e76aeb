"""What a recent git adds: refs in a reftable, and hooks in the settings."""

import pytest

import loopback
from git_scenes import Scene, stage

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("with_current_git")]


@pytest.fixture(scope="module")
def scene(with_current_git, make_repo, serve):
    yield from stage(make_repo, serve)


@pytest.fixture
def clashing(scene):
    repo = scene({"a": "a\n"})
    repo.git("refs", "migrate", "--ref-format=reftable")
    repo.branch("topic", {"a": "topic\n"})
    repo.commit("main", {"a": "main\n"})
    return repo


@pytest.mark.parametrize(
    ("tool", "argument"), [("cherry_pick", "revision"), ("merge", "revision"), ("rebase", "upstream")]
)
def test_abort_and_continue_with_a_reftable(clashing, tool, argument):
    repo, start = clashing, clashing.head()
    assert f"Call git_{tool} with action 'continue'" in repo.error(tool, **{argument: "topic"})
    assert "in progress" in repo.error("checkout", branch_name="topic")
    repo.ok(tool, action="abort")
    assert (repo.head(), repo.status()) == (start, [""])
    repo.error(tool, **{argument: "topic"})
    repo.write("a", "both\n")
    repo.ok("add", files=["a"])
    repo.ok(tool, action="continue")
    assert repo.git("show", "HEAD:a") == "both"


def test_a_revert_with_a_reftable(clashing):
    clashing.git("revert", "topic", check=False)
    assert "A revert is in progress" in clashing.error("merge", revision="topic")


def test_a_branch_is_not_taken_for_an_operation(clashing):
    clashing.git("branch", "CHERRY_PICK_HEAD")
    clashing.ok("checkout", branch_name="topic")


@pytest.mark.parametrize("scope", ["--local", "--global"])
def test_a_configured_hook_is_like_any_other(make_repo, serve, tmp_path, scope):
    env = {"GIT_CONFIG_GLOBAL": str(tmp_path / "config")}
    tree = make_repo({"a": "1\n"})
    tree.env = tree.env | env
    for key, value in [
        ("user.name", "Ada"),
        ("user.email", "ada@example.com"),
        ("hook.lint.command", "echo >> ran"),
        ("hook.lint.event", "pre-commit"),
        ("hook.lint.event", "post-checkout"),
        ("hook.far.command", "~/bin/lint"),
        ("hook.far.event", "commit-msg"),
        ("hook.off.command", "false"),
        ("hook.off.event", "pre-commit"),
        ("hook.off.enabled", "false"),
    ]:
        tree.git("config", scope, "--add", key, value)
    with serve("-r", tree, env=env) as wire:
        text = wire.ok("git_commit", message="one", amend=True)
        assert "Hooks skipped: pre-commit (lint), commit-msg (far)." in text and "--allow-hooks" in text
        assert "Hooks skipped: post-checkout (lint)." in wire.ok("git_checkout", branch_name="main")
        assert not (tree / "ran").exists()
    with serve("-r", tree, "--allow-hooks", env=env) as wire:
        text = wire.ok("git_commit", message="two", amend=True)
        assert "Hooks skipped: commit-msg (far). They are outside" in text
        assert (tree / "ran").read_text() == "\n"
        tree.git("config", "hook.off.enabled", "true")
        wire.error("git_commit", message="three", amend=True)
        assert Scene(tree, wire).subjects() == ["two"]


def test_a_configured_hook_in_the_work_tree_is_protected(scene):
    repo = scene({"a": ""})
    repo.branch("topic", {"tools/lint": "#!/bin/sh\n"})
    repo.git("config", "hook.lint.command", "./tools/lint --all")
    repo.git("config", "hook.lint.event", "pre-commit")
    assert "--unprotect tools/lint" in repo.refused("checkout", branch_name="topic")


def test_a_configured_hook_can_refuse_a_push(make_repo, serve):
    repo = make_repo({"a": ""})
    repo.git("config", "hook.gate.command", "cat; false")
    repo.git("config", "hook.gate.event", "pre-push")
    with loopback.web(lambda request: None) as host:
        repo.git("remote", "add", "origin", f"{host.url}/repo")
        with serve("-r", repo, "--allow-hooks", "--allow-host", host.host) as wire:
            assert "The pre-push hook refused:\nrefs/heads/main" in wire.error("git_push")
