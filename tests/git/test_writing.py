"""Staging, committing, branches, tags, restoring and stashing, through the real command."""

import os
from pathlib import Path

import pytest

from git_scenes import Scene, stage

NOTHING_NEW = (
    "No changes were staged: the given paths had nothing new to stage. git_status shows what is modified or untracked."
)
NOTHING_STAGED = (
    "Error executing tool git_commit: No changes staged for commit. Use git_add to stage changes first; "
    "git_status shows what is currently staged."
)


@pytest.fixture(scope="module", params=[[], ["--without", "namespaces"]], ids=["default", "without namespaces"])
def scene(request, make_repo, serve):
    yield from stage(make_repo, serve, *request.param)


@pytest.fixture
def repo(scene):
    return scene({"a": "a\n", "b": "b\n", "d/c.py": "c\n", ".gitignore": "*.log\n"})


def test_annotations(repo):
    hints = {name[4:]: tool["annotations"] for name, tool in repo.wire.tools().items()}
    writers = {name: hint for name, hint in hints.items() if not hint["readOnlyHint"]}
    gentle = {name for name, hint in writers.items() if not hint["destructiveHint"]}
    assert gentle == {"add", "create_branch", "checkout", "init", "clone"}
    assert {name for name, hint in writers.items() if hint["idempotentHint"]} == {"add", "init", "restore"}
    assert len(writers) == 15


def test_add_takes_globs_deletions_and_absolute_paths(repo):
    repo.write("d/new.py", "")
    repo.write("a", "edited\n")
    repo.write("-n", "")
    (repo.path / "b").unlink()
    assert repo.ok("add", files=["*.py"]) == "Files staged successfully"
    assert repo.ok("add", files=["*.py"]) == NOTHING_NEW
    repo.ok("add", files=f'["b", "-n", "{repo.path}/a"]')
    assert repo.status() == ["A  -n", "M  a", "D  b", "A  d/new.py"]


def test_add_of_everything_agrees_with_git(scene):
    ours, theirs = (scene({"file": "1", "dir/x": "2", "linked/y": "3", "run": "4"}) for _ in "12")
    for each in (ours, theirs):
        for name in ("file", "dir/x", "linked/y"):
            (each.path / name).unlink()
        for name in ("dir", "linked"):
            (each.path / name).rmdir()
        for name in ("file/inner", "dir", "other/y", os.fsdecode(b"caf\xe9\n*"), ":odd"):
            each.write(name, b"\xff\r\n")
        (each.path / "linked").symlink_to("other")
        (each.path / "run").chmod(0o755)
    ours.ok("add", files=["."])
    theirs.git("add", ".")
    assert ours.git("write-tree") == theirs.git("write-tree")


def test_add_fails_whole(repo):
    repo.write("x.log", "")
    repo.write("a", "edited\n")
    assert "ignored" in repo.refused("add", files=["a", "x.log"])
    assert "did not match any files" in repo.refused("add", files=["a", "missing"])
    assert f"Path '../x' is outside the repository '{repo.path}'" in repo.refused("add", files=["../x"])
    assert "No files provided" in repo.refused("add", files=[])


def test_an_empty_repository(scene):
    repo = scene()
    assert repo.refused("commit", message="x") == NOTHING_STAGED
    repo.write("a", "a\n")
    repo.ok("add", files=["."])
    assert repo.ok("reset") == "All staged changes reset"
    assert repo.status() == ["?? a"]
    for tool, arguments in [
        ("create_branch", {"branch_name": "x"}),
        ("tag", {"tag_name": "x"}),
        ("stash", {}),
        ("rebase", {"upstream": "x"}),
        ("commit", {"message": "x", "amend": True}),
    ]:
        assert "no commits yet. Make the first with git_add" in repo.refused(tool, **arguments)
    repo.ok("add", files=["a"])
    assert repo.ok("commit", message="first") == f"Changes committed successfully with hash {repo.head()}"
    assert repo.git("log", "--format=%an <%ae>") == "Ada <ada@example.com>"


def test_commit_messages_stay_text(repo):
    repo.write("a", "edited\n")
    repo.git("add", "a")
    assert "message is empty" in repo.refused("commit", message=" \n")
    assert "NUL" in repo.refused("commit", message="a\0b")
    repo.ok("commit", message="\n--amend $(é)  \n\n\n#1 " + "x" * 200_000)
    assert repo.git("log", "-1", "--format=%B") == "--amend $(é)\n\n#1 " + "x" * 200_000 + "\n"


def test_intent_to_add_is_not_committed_and_index_version_4_works(repo):
    repo.write("later", "content\n")
    repo.git("add", "-N", "later")
    repo.git("update-index", "--index-version", "4")
    assert repo.refused("commit", message="x") == NOTHING_STAGED
    repo.write("a", "edited\n")
    repo.ok("add", files=["a"])
    repo.ok("commit", message="x")
    assert "later" not in repo.git("ls-tree", "HEAD")
    assert repo.ok("add", files=["later"]) == "Files staged successfully"


def test_amend(repo):
    repo.write("a", "edited\n")
    repo.ok("add", files=["a"])
    repo.ok("commit", message="better", amend=True)
    repo.ok("commit", message="best", amend=True)
    assert (repo.subjects(), repo.git("show", "HEAD:a")) == (["best"], "edited")


def test_reset_leaves_the_work_tree(repo):
    repo.write("a", "edited\n")
    repo.write("new", "")
    repo.git("add", ".")
    assert repo.ok("reset", files=["new"]) == "Unstaged:\n  new"
    assert repo.ok("reset", files=["new"]).startswith("Nothing was unstaged")
    assert "No files provided" in repo.refused("reset", files=[])
    assert repo.status() == ["M  a", "?? new"]
    assert repo.ok("reset") == "All staged changes reset"
    assert repo.status() == [" M a", "?? new"]


def test_create_branch(repo):
    assert repo.ok("create_branch", branch_name="x") == "Created branch 'x' from 'main'"
    assert repo.git("branch", "--show-current") == "main"
    assert "Cannot create branch 'x': refs/heads/x already exists" in repo.refused("create_branch", branch_name="x")
    for number, base in enumerate(["x", "HEAD", repo.head()]):
        text = repo.ok("create_branch", branch_name=f"n{number}", base_branch=base)
        assert text == f"Created branch 'n{number}' from '{base}'"
    for name in ("a b", "HEAD", "@{-1}", "", "-D"):
        assert "Invalid branch name" in repo.refused("create_branch", branch_name=name)
    assert "Invalid base branch: '-f' - cannot" in repo.refused("create_branch", branch_name="y", base_branch="-f")


def test_a_detached_head(repo):
    assert repo.ok("checkout", branch_name=repo.head()) == f"HEAD is now detached at {repo.head()[:7]}"
    repo.write("a", "edited\n")
    repo.ok("add", files=["a"])
    assert "git_create_branch" in repo.ok("commit", message="adrift")
    adrift = repo.head()
    assert f"Commit {adrift} is on no branch" in repo.ok("checkout", branch_name="main")
    repo.ok("checkout", branch_name=adrift)
    assert repo.ok("create_branch", branch_name="kept") == f"Created branch 'kept' from '{adrift[:7]}'"
    assert repo.ok("checkout", branch_name="main") == "Switched to branch 'main'"


def test_checkout_keeps_local_changes(repo):
    repo.branch("topic", {"a": "topic\n"})
    repo.git("tag", "topic")
    repo.write("a", "mine\n")
    assert "local changes" in repo.refused("checkout", branch_name="topic")
    assert "Ref 'a' did not resolve" in repo.refused("checkout", branch_name="a")
    repo.write("a", "a\n")
    repo.write("b", "mine\n")
    assert repo.ok("checkout", branch_name="topic") == "Switched to branch 'topic'"
    assert (repo.read("a"), repo.read("b")) == ("topic\n", "mine\n")
    assert repo.ok("checkout", branch_name="@{-1}") == "Switched to branch 'main'"


@pytest.mark.parametrize("name", ["o", "origin/o"])
def test_checkout_of_a_remote_branch_tracks_it(repo, name):
    repo.git("remote", "add", "origin", "unused")
    repo.git("update-ref", "refs/remotes/origin/o", "HEAD")
    assert repo.ok("checkout", branch_name=name) == "Switched to branch 'o'"
    assert repo.git("rev-parse", "--abbrev-ref", "@{upstream}") == "origin/o"


def test_delete_branch(repo):
    repo.branch("topic", {"a": "topic\n"})
    commit = repo.git("rev-parse", "topic")
    assert "force" in repo.refused("delete_branch", branch_name="topic")
    assert "git_checkout" in repo.refused("delete_branch", branch_name="main")
    assert "no local branch" in repo.refused("delete_branch", branch_name="@{-1}", force=True)
    assert commit in repo.ok("delete_branch", branch_name="topic", force=True)
    assert repo.git("branch") == "* main"


def test_tags(repo):
    assert repo.ok("tag", tag_name="v1") == f"Created tag 'v1' at {repo.head()}"
    repo.ok("tag", tag_name="v2", revision="main", message="#2 --sign")
    assert repo.git("tag", "--format=%(objecttype) %(subject)") == "commit first\ntag #2 --sign"
    assert "already exists" in repo.refused("tag", tag_name="v1")
    assert "not a commit" in repo.refused("tag", tag_name="v3", revision="HEAD:a")
    assert repo.head() in repo.ok("tag", tag_name="v1", action="delete")
    assert "no tag" in repo.refused("tag", tag_name="v1", action="delete")


def test_restore(repo):
    repo.commit("second", {"a": "second\n", "added": ""})
    repo.write("a", "staged\n")
    repo.git("add", "a")
    repo.write("a", "edited\n")
    repo.write("b", "edited\n")
    assert "did not match" in repo.refused("restore", files=["a", "missing"])
    assert repo.ok("restore", files=["a"]) == "Restored:\n  a"
    assert (repo.read("a"), repo.read("b")) == ("staged\n", "edited\n")
    repo.ok("restore", files=["a"], staged=True)
    assert repo.status() == [" M b"]
    repo.ok("restore", files=["."], source="HEAD~")
    assert (repo.status(), repo.read("a")) == ([" M a", " D added"], "a\n")


def test_stash(repo):
    assert repo.ok("stash").startswith("No local changes")
    repo.write("a", "edited\n")
    repo.write("b", "edited\n")
    repo.write("new", "new\n")
    assert repo.ok("stash", files=["a"], message="--all") == "Saved as stash@{0}: On main: --all"
    assert "for push" in repo.refused("stash", action="drop", files=["a"])
    repo.ok("stash", include_untracked=True)
    assert repo.status() == [""]
    assert "has 2 entries" in repo.refused("stash", action="pop", index=2)
    repo.ok("stash", action="apply", index=1)
    repo.ok("stash", action="pop")
    assert repo.status() == [" M a", " M b", "?? new"]
    assert repo.git("rev-parse", "stash") in repo.ok("stash", action="drop")
    assert repo.git("stash", "list") == ""


def test_a_stash_that_conflicts_is_kept(repo):
    repo.write("a", "stashed\n")
    repo.ok("stash")
    repo.commit("other", {"a": "other\n"})
    text = repo.error("stash", action="pop")
    assert "conflicts in:\n  a" in text and "was kept" in text and repo.git("stash", "list")
    repo.ok("restore", files=["a"], source="HEAD", staged=True)
    assert repo.status() == [""]


def test_this_project_from_status_to_commit(make_repo, serve):
    clone = make_repo()
    project = Path(__file__).resolve().parents[2]
    # A bundle, since git will not clone from a checkout that another user owns.
    bundle = clone / ".git" / "project.bundle"
    clone.git("-c", f"safe.directory={project}", f"--git-dir={project}/.git", "bundle", "create", bundle, "HEAD")
    if shallow := clone.git(f"--git-dir={project}/.git", "rev-list", "--max-parents=0", "HEAD"):
        clone.write(".git/shallow", shallow + "\n")  # CI's checkout may have no more history than this
    tip = clone.git("bundle", "unbundle", bundle).split()[0]
    clone.git("reset", "--hard", tip)
    with serve("-r", clone) as wire:
        repo = Scene(clone, wire)
        assert "working tree clean" in repo.ok("status")
        assert f"Commit: {tip}" in repo.ok("log", max_count=3)
        repo.ok("create_branch", branch_name="trial")
        repo.ok("checkout", branch_name="trial")
        repo.write("pyproject.toml", repo.read("pyproject.toml") + "# A trial.\n")
        assert "+# A trial." in repo.ok("diff_unstaged")
        repo.ok("stash")
        repo.ok("stash", action="pop")
        repo.ok("add", files=["."])
        assert "+# A trial." in repo.ok("diff_staged")
        assert repo.ok("commit", message="Try it") == f"Changes committed successfully with hash {repo.head()}"
        assert "+# A trial." in repo.ok("show", revision="HEAD")
        repo.ok("checkout", branch_name="main")
        repo.ok("merge", revision="trial", no_ff=True)
        repo.ok("delete_branch", branch_name="trial")
    assert clone.git("diff", "--name-only", tip) == "pyproject.toml"
    clone.git("fsck")
