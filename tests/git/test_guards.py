"""No writing tool changes a protected, hidden or denied path, or gets a filtered file wrong."""

import pytest

from git_scenes import Scene, stage
from safemcp.core.policy.names import HIDDEN, LEADING, PROTECTED
from safemcp_git.boundary.guard import BELOW_LINKS

TEXT = "".join(f"line {number}\n" for number in range(20))
ARRIVALS = {
    "checkout": {"branch_name": "topic"},
    "merge": {"revision": "topic"},
    "rebase": {"upstream": "topic"},
    "cherry_pick": {"revision": "topic"},
    "restore": {"files": ["."], "source": "topic"},
}
MERGES = ["merge", "rebase", "cherry_pick"]


@pytest.fixture(scope="module", params=[[], ["--without", "namespaces"]], ids=["default", "without namespaces"])
def scene(request, make_repo, serve):
    yield from stage(make_repo, serve, "--deny", "*.key", *request.param)


@pytest.fixture
def repo(scene):
    return scene({"a": "a\n", "b": TEXT})


def test_add_leaves_out_concealed_files(scene):
    repo = scene({"old.key": "1", "a": "a\n"})
    for name in ("a", "old.key", "d/new.key", ".ssh/id", ".envrc"):
        repo.write(name, "new\n")
    for name in ("old.key", "./.ssh", "d/../old.key", "absent.key"):
        assert "Access denied" in repo.refused("add", files=["a", name])
    assert "Left out 2" in repo.ok("add", files=["*.k?y"])
    assert "new.key" not in repo.refused("add", files=[".", "missing"])
    assert repo.ok("add", files=["."]) == "Files staged successfully\nLeft out 3 hidden or denied file(s)."
    assert repo.git("diff", "--cached", "--name-only") == ".envrc\na"


@pytest.mark.parametrize("name", [".vscode/tasks.json", "d/.SSH/id", "x.key"])
def test_nothing_brings_a_guarded_path(repo, name):
    repo.branch("topic", {name: "new\n"})
    for diverged in (False, True):
        if diverged:
            repo.commit("main", {"m": ""})
        for tool, arguments in ARRIVALS.items():
            text = repo.refused(tool, **arguments)
            assert "Access denied" in text and "--unprotect" in text
            assert (name in text) == name.startswith(".vscode")
    repo.git("merge", "topic")
    assert repo.has(name)
    assert "Access denied" in repo.refused("checkout", branch_name="HEAD~")  # nor takes it away


def test_a_protected_file_that_stays_as_it_is_is_no_obstacle(scene):
    repo = scene({".envrc": "1\n", "x.key": "1\n"})
    repo.branch("topic", {"t": ""})
    repo.commit("main", {".envrc": "2\n"})
    repo.write("x.key", "local\n")
    repo.ok("merge", revision="topic")
    assert (repo.read(".envrc"), repo.read("x.key"), repo.has("t")) == ("2\n", "local\n", True)


def test_every_commit_on_the_way_counts(repo):
    repo.git("switch", "-c", "topic")
    repo.commit("add", {".envrc": "x\n"})
    repo.git("rm", ".envrc")
    repo.commit("remove")
    repo.git("switch", "main")
    repo.commit("main", {"m": ""})
    assert ".envrc" in repo.refused("cherry_pick", revision="main..topic")
    repo.ok("checkout", branch_name="topic")
    assert ".envrc" in repo.refused("rebase", upstream="main")


@pytest.mark.parametrize(
    ("old", "new", "edit", "landing"),
    [("d/b", ".envrc", "d/b", ".envrc"), ("d", ".vscode", "d/tasks.json", ".vscode/tasks.json")],
)
def test_renames_of_files_and_directories_are_followed(scene, old, new, edit, landing):
    repo = scene({"d/b": TEXT})
    repo.branch("topic", {edit: TEXT + "run this\n"})
    repo.git("mv", old, new)
    repo.commit("move")
    for tool in ("merge", "cherry_pick"):
        assert landing in repo.refused(tool, revision="topic")
    repo.git("merge", "topic", check=False)
    assert "run this" in repo.read(landing)


@pytest.mark.parametrize("name", [".config", "d/.LOCAL"])
def test_a_link_cannot_stand_in_for_a_protected_directory(repo, name):
    repo.git("switch", "-c", "topic")
    (repo.path / name).parent.mkdir(exist_ok=True)
    (repo.path / name).symlink_to("elsewhere")
    repo.commit()
    repo.git("switch", "main")
    for tool, arguments in ARRIVALS.items():
        assert "stand in for protected" in repo.refused(tool, **arguments)


def test_the_link_check_knows_every_leading_name():
    for name in LEADING - set(PROTECTED):
        assert any(f"{name}/{below}" in {*PROTECTED, *HIDDEN} for below in BELOW_LINKS), name


@pytest.mark.parametrize("name", [".envrc", "x.key"])
def test_stash_and_restore(scene, name):
    repo = scene({name: "1\n", "a": "a\n"})
    repo.write(name, "2\n")
    repo.write("a", "edited\n")
    assert "Access denied" in repo.refused("stash")
    assert "Access denied" in repo.refused("restore", files=["."])
    repo.ok("stash", files=["a"])
    assert repo.git("stash", "show", "--name-only") == "a"
    repo.git("stash")
    assert "Access denied" in repo.refused("stash", action="pop")
    repo.write(f"d/{name}", "")
    assert "Access denied" in repo.refused("stash", include_untracked=True)
    repo.git("stash", "-u")
    assert "Access denied" in repo.refused("stash", action="apply")


def test_a_staged_secret_does_not_ride_along_in_a_stash(repo):
    repo.write("x.key", "secret")
    repo.git("add", ".")
    repo.write("a", "edited\n")
    assert "Access denied" in repo.refused("stash", files=["a"])


def test_restore_cannot_rename_a_hidden_directory(scene):
    repo = scene({".ssh/id": "secret"})
    assert "not a commit" in repo.refused("restore", files=["."], source="HEAD:.ssh")


@pytest.mark.parametrize("tool", MERGES)
def test_abort_and_skip_leave_a_protected_edit(scene, tool):
    repo = scene({"a": "a\n", ".envrc": "1\n"})
    repo.branch("topic", {"a": "topic\n"})
    repo.commit("main", {"a": "main\n"})
    repo.error(tool, **ARRIVALS[tool])
    repo.write(".envrc", "2\n")
    if tool != "rebase":
        repo.git("add", ".envrc")
    for action in ["abort"] if tool == "merge" else ["abort", "skip"]:
        assert ".envrc" in repo.refused(tool, action=action)


def test_continue_checks_the_commits_to_come(repo):
    repo.branch("topic", {"a": "topic\n"}, {".envrc": "x\n"})
    repo.commit("main", {"a": "main\n"})
    for tool, start in [("cherry-pick", ["main..topic"]), ("rebase", ["main", "topic"])]:
        repo.git(tool, *start, check=False)
        repo.write("a", "both\n")
        repo.git("add", "a")
        for action in ("continue", "skip"):
            assert ".envrc" in repo.refused(tool.replace("-", "_"), action=action)
        repo.git(tool, "--abort")


@pytest.mark.parametrize("tool", ["merge", "rebase"])
def test_an_autostash_is_checked(scene, tool):
    repo = scene({"a": "a\n", ".envrc": "1\n"})
    repo.branch("topic", {"a": "topic\n"})
    repo.commit("main", {"a": "main\n"})
    repo.write(".envrc", "2\n")
    repo.git(tool, "--autostash", "topic", check=False)
    repo.write("a", "both\n")
    repo.git("add", "a")
    for action in ("continue", "abort"):
        assert ".envrc" in repo.refused(tool, action=action)
    repo.git(tool, "--abort")
    assert repo.read(".envrc") == "2\n"


def test_merge_options_cannot_move_the_merge(repo):
    repo.branch("topic", {"t": ""})
    repo.git("config", "branch.main.mergeOptions", "-Xsubtree=.vscode")
    assert "mergeoptions" in repo.refused("merge", revision="topic")


@pytest.mark.parametrize(("theirs", "mine"), [("out", "out"), ("out", "out/x.key"), ("out/x", "out")])
def test_ignored_files_are_not_overwritten(repo, theirs, mine):
    repo.branch("topic", {theirs: "theirs\n"})
    repo.write(".git/info/exclude", "out\n")
    repo.write(mine, "precious\n")
    for tool, arguments in ARRIVALS.items():
        text = repo.refused(tool, **arguments)
        assert "would be overwritten" in text and "x.key" not in text


def test_edits_that_git_assumes_away_are_not_lost(repo):
    repo.git("update-index", "--assume-unchanged", "b")
    repo.write("a", "edited\n")
    repo.write("b", "precious\n")
    assert "assume-unchanged" in repo.refused("stash")
    repo.ok("restore", files=["."])
    assert (repo.read("a"), repo.read("b")) == ("a\n", "precious\n")


def test_a_file_that_needs_a_filter(repo):
    repo.branch("topic", {".gitattributes": "*.bin filter=lfs\n", "x.bin": "pointer\n"})
    for tool, arguments in ARRIVALS.items():
        assert "--allow-hooks" in repo.refused(tool, **arguments)
    repo.git("switch", "topic")
    repo.write("x.bin", "content\n")
    for tool, arguments in [("add", {"files": ["."]}), ("stash", {}), ("restore", {"files": ["x.bin"]})]:
        assert "--allow-hooks" in repo.refused(tool, **arguments)


def with_driver(repo):
    repo.commit("attributes", {".gitattributes": "b merge=mine\n"})
    repo.branch("topic", {"b": TEXT + "end\n"})
    repo.git("config", "merge.mine.driver", "echo driven > %A")
    repo.commit("main", {"b": "start\n" + TEXT})


def test_a_file_that_needs_a_merge_driver(repo):
    with_driver(repo)
    for tool in MERGES:
        assert "need a merge driver:\n  b" in repo.refused(tool, **ARRIVALS[tool])
    repo.ok("checkout", branch_name="topic")


def test_the_operator_can_allow_each(make_repo, serve):
    tree = make_repo({"a": "a\n", "b": TEXT})
    with serve("-r", tree, "--allow-hooks", "--allow-unsigned", "--unprotect", ".envrc") as wire:
        repo = Scene(tree, wire)
        with_driver(repo)
        repo.branch("setup", {".envrc": "x\n"})
        repo.ok("merge", revision="setup")
        repo.ok("merge", revision="topic")
        assert (repo.read("b"), repo.read(".envrc")) == ("driven\n", "x\n")
        repo.git("config", "filter.upper.clean", "tr a-z A-Z")
        repo.git("config", "commit.gpgsign", "true")
        repo.git("config", "tag.gpgsign", "true")
        repo.write(".gitattributes", "loud filter=upper\n")
        repo.write("loud", "hello\n")
        repo.ok("add", files=["."])
        hook = repo.write(".git/hooks/pre-commit", "#!/bin/sh\necho not today\nexit 1\n", 0o755)
        assert "not today" in repo.refused("commit", message="x")
        hook.unlink()
        assert "not signed" in repo.ok("commit", message="x")
        assert "not signed" in repo.ok("tag", tag_name="v1", message="x")
        assert repo.git("show", "v1:loud") == "HELLO"


def test_a_tag_that_must_be_signed(repo):
    repo.git("config", "tag.gpgsign", "true")
    assert "--allow-unsigned" in repo.refused("tag", tag_name="v1")


@pytest.mark.parametrize("without", ["", "namespaces", "broker"])
def test_denied_files_hold_and_do_not_get_in_the_way_when_hooks_run(make_repo, serve, without):
    tree = make_repo({"a": "a\n", "x.key": "secret\n", ".aws/config": "secret\n"})
    with serve("-r", tree, "--allow-hooks", "--deny", "*.key", *(["--without", without] if without else [])) as wire:
        repo = Scene(tree, wire)
        repo.branch("topic", {"t": ""})
        repo.write("a", "edited\n")
        repo.ok("stash")
        assert repo.git("stash", "show", "--name-only") == "a"
        repo.ok("stash", action="pop")
        assert repo.ok("add", files=["."]) == "Files staged successfully"
        repo.ok("commit", message="edit")
        repo.ok("rebase", upstream="topic")
        assert (repo.status(), repo.read("x.key")) == ([""], "secret\n")
        repo.git("config", "filter.upper.clean", "tr a-z A-Z")
        repo.write("a", "again\n")
        if without == "broker":
            assert "in `files`" in repo.refused("stash")
            repo.ok("stash", files=["a"])
        else:
            repo.ok("stash")
        assert repo.git("stash", "show", "--name-only") == "a"


def test_a_concealed_name_that_git_cannot_add_is_neither_named_nor_in_the_way(repo):
    repo.git("init", "empty.key")
    repo.write("new", "n\n")
    repo.write("locked.key", "").chmod(0)
    assert "Left out 2" in repo.ok("add", files=["."])
    assert "A  new" in repo.status()


def test_gits_complaints_do_not_name_concealed_files(scene):
    repo = scene({"a": "a\n", "x.key": "1\n"})
    repo.write("x.key", "2\n")
    repo.write(".gitattributes", "*.key working-tree-encoding=UTF-16\n")
    repo.git("config", "core.autocrlf", "true")
    repo.write("a", "edited\n")
    repo.write(".git/refs/stash.lock", "")
    said = repo.error("stash", files=["a"])
    assert "x.key" not in said and "a line about a hidden or denied file" in said


def test_a_concealed_file_can_be_left_out_by_name(scene):
    repo = scene({"a": "a\n", "x.key": "1\n"})
    for name in ("a", "x.key"):
        repo.write(name, "edited\n")
    repo.ok("restore", files=[".", ":!x.key"])
    assert repo.status() == [" M x.key"]


@pytest.mark.parametrize(
    ("key", "value", "name"), [("core.hooksPath", "tools", "tools/pre-commit"), ("include.path", "../shared", "shared")]
)
def test_hooks_and_settings_kept_in_the_work_tree_are_protected(repo, key, value, name):
    repo.branch("topic", {name: "# new\n"})
    repo.git("config", key, value)
    assert f"--unprotect {name}" in repo.refused("checkout", branch_name="topic")
    repo.git("config", "--unset", key)
    repo.ok("checkout", branch_name="topic")
