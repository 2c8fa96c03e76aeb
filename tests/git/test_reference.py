"""The 12 tools of mcp-server-git, compared with ours on twin repositories."""

import os
import re
import shutil

import pytest

import peers
from wire import Wire, text_of

LINES = "".join(f"line {number}\n" for number in range(30))
WHEN = "2024-03-0{}T10:00:00+05:30"

# How the twins stand before a call: git commands, or (name, content) to write.
DIRTY = [("a.txt", LINES.replace("line 5", "five")), ("new.txt", "new\n"), "add new.txt", ("loose.txt", "loose\n")]
STATES = {
    "clean": [],
    "dirty": [*DIRTY, "rm -q gone.txt", ("src/b c.py", "changed"), ("x.log", "")],
    "renamed": ["mv a.txt moved.txt"],
    "detached": ["switch --detach HEAD~1"],
    "conflict": ["merge clash"],
    "resolved": ["merge clash", ("src/b c.py", "both\n"), "add src"],
    "autostash": [("a.txt", "mine\n"), "merge --autostash --no-commit feat"],
    "unborn": ["switch --orphan fresh", ("first.txt", "1\n"), "add first.txt"],
    "blocked": [("src/b c.py", "mine\n")],
}

SAME = [
    *((state, "git_status", {}) for state in STATES),
    *((state, f"git_diff_{kind}", {}) for state in STATES for kind in ("staged", "unstaged")),
    *(("dirty", "git_diff_unstaged", {"context_lines": lines}) for lines in (0, 10)),
    *(("dirty", "git_diff", {"target": target}) for target in ("HEAD", "feat", "HEAD~2", "v1", "--stat", "nope")),
    *(("clean", "git_log", {"max_count": count}) for count in (0, 1, 10, -1)),
    ("detached", "git_log", {}),
    ("clean", "git_log", {"start_timestamp": "2024-03-02T00:00:00", "end_timestamp": "2024-03-03T00:00:00"}),
    ("clean", "git_log", {"start_timestamp": "Jan 15 2024", "end_timestamp": "yesterday"}),
    ("clean", "git_log", {"start_timestamp": None, "end_timestamp": ""}),
    *(("clean", "git_log", {name: "--all"}) for name in ("start_timestamp", "end_timestamp")),
    *(("clean", "git_show", {"revision": name}) for name in ("HEAD", "HEAD~1", "HEAD~2", "merged", "v1", "feat", "-p")),
    *(("dirty", "git_show", {"revision": name}) for name in ("HEAD:a.txt", ":new.txt", "HEAD:src", "HEAD^{tree}")),
    *(("clean", "git_branch", {"branch_type": kind}) for kind in ("local", "remote", "all", "other")),
    *(
        ("clean", "git_branch", {"branch_type": "all", name: value})
        for name in ("contains", "not_contains")
        for value in ("feat", "-x")
    ),
    ("detached", "git_branch", {"branch_type": "local"}),
    *(("dirty", "git_add", {"files": files}) for files in (["."], ["a.txt"], ["*.py"], ["new.txt"], ["../x"])),
    ("dirty", "git_add", {"files": '["a.txt", "loose.txt"]'}),
    ("clean", "git_add", {"files": ["."]}),
    *((state, "git_commit", {"message": "Subject\n\nBody\n"}) for state in ("clean", "dirty", "unborn", "resolved")),
    ("autostash", "git_commit", {"message": "Merge\n"}),
    *((state, "git_reset", {}) for state in ("clean", "dirty", "renamed")),
    *(("dirty", "git_create_branch", {"branch_name": name}) for name in ("topic", "feat", "-f")),
    *(("clean", "git_create_branch", {"branch_name": "b", "base_branch": base}) for base in ("feat", "v1", "-f")),
    *(("clean", "git_checkout", {"branch_name": name}) for name in ("feat", "main", "v1", "HEAD~1", "-f", "nope")),
    ("dirty", "git_checkout", {"branch_name": "merged"}),
    ("clean", "git_status", {"repo_path": "/"}),
]

# Both refuse. The wording is free, but for these words.
REFUSED = [
    ("dirty", "git_add", {"files": ["x.log"]}, "ignored"),
    ("dirty", "git_add", {"files": ["missing"]}, "did not match"),
    ("dirty", "git_add", {"files": []}, "files"),
    ("blocked", "git_checkout", {"branch_name": "clash"}, "would be overwritten"),
    ("clean", "git_show", {"revision": "HEAD:missing"}, "missing"),
]


@pytest.fixture(scope="module")
def template(make_repo):
    repo = make_repo()

    def commit(day, message, files):
        repo.env = repo.env | {"GIT_AUTHOR_DATE": WHEN.format(day), "GIT_COMMITTER_DATE": WHEN.format(day)}
        repo.commit(message, files)

    commit(1, "First", {"a.txt": LINES, "gone.txt": "gone\n", "old.txt": "old\n", ".gitignore": "*.log\n", "nil": ""})
    (repo / "old.txt").unlink()
    commit(2, "Sécond\n\nA body,\n\n  indented.", {"src/b c.py": "no newline", "src/d/logo": b"\0\1"})
    repo.git("tag", "v1")
    for branch, files in ("feat", {"feat.txt": "feat\n"}), ("clash", {"src/b c.py": "theirs\n"}):
        repo.git("switch", "-c", branch, "main")
        commit(3, branch, files)
    repo.git("switch", "main")
    commit(4, "Third", {"src/b c.py": "ours\n", "a.txt": LINES + "end\n"})
    repo.git("switch", "-c", "merged")
    repo.git("merge", "feat")
    repo.git("switch", "main")
    repo.git("update-ref", "refs/remotes/origin/main", "HEAD")
    return repo


@pytest.fixture(scope="module")
def twins(make_repo, serve, git_env):
    """(server, its repository) for the reference, then for ours."""
    left, right = make_repo(), make_repo()
    with Wire(*peers.git_reference(), "-r", left, env=git_env) as theirs, serve("-r", right) as ours:
        yield (theirs, left), (ours, right)


def plant(repo, template, state):
    """Sandbox rules bind to inodes, so the repository's own directories stay."""
    for directory in (repo.path, repo / ".git"):
        for old in directory.iterdir():
            if old.name not in (".git", "hooks", "config"):
                shutil.rmtree(old) if old.is_dir() else old.unlink()
    shutil.copytree(template, repo, dirs_exist_ok=True)
    repo.git("update-index", "--refresh")
    for step in STATES[state]:
        repo.git(*step.split(), check=not step.startswith("merge")) if isinstance(step, str) else repo.write(*step)


def snapshot(repo):
    """Everything but the ids of new commits, which depend on the clock."""
    return [
        repo.git("status", "--porcelain=2", "--branch", "--ignored").split("\n")[1:],
        repo.git("ls-files", "--stage"),
        repo.git("diff"),
        repo.git("for-each-ref", "--format=%(refname) %(tree) %(parent) %(authorname) %(authoremail) %(contents)"),
        sorted(name for name in os.listdir(repo / ".git") if name in ("MERGE_HEAD", "MERGE_AUTOSTASH", "index.lock")),
    ]


def outcome(server, repo, template, state, tool, arguments):
    plant(repo, template, state)
    result = server.call(tool, **{"repo_path": str(repo), **arguments})
    assert len(result["content"]) == 1 and "structuredContent" not in result
    text = text_of(result).replace(str(repo), "/twin")
    if tool == "git_commit":
        text = text.replace(repo.git("rev-parse", "HEAD"), "NEW")
    return text, bool(result.get("isError")), snapshot(repo)


def name_of(value):
    return re.sub(r"\W+", "-", " ".join(map(str, value.values()))) if isinstance(value, dict) else None


@pytest.mark.parametrize(("state", "tool", "arguments"), SAME, ids=name_of)
def test_same_answer_and_effect(twins, template, state, tool, arguments):
    theirs, ours = (outcome(*twin, template, state, tool, arguments) for twin in twins)
    assert ours == theirs


@pytest.mark.parametrize(("state", "tool", "arguments", "words"), REFUSED, ids=name_of)
def test_same_refusal(twins, template, state, tool, arguments, words):
    theirs, ours = (outcome(*twin, template, state, tool, arguments) for twin in twins)
    assert ours[1:] == theirs[1:] and ours[1]
    assert words in ours[0] and words in theirs[0]


def test_same_arguments_defaults_and_annotations(twins):
    theirs, ours = (server.tools() for server, _ in twins)
    assert set(theirs) == {tool for _, tool, _ in SAME} and len(theirs) == 12
    for name, tool in theirs.items():
        amends = {"destructiveHint": True} if name == "git_commit" else {}  # theirs cannot
        amends |= {"idempotentHint": False} if name == "git_reset" else {}  # ours can go to HEAD~1
        assert (tool["annotations"] | amends).items() <= ours[name]["annotations"].items(), name
        assert "outputSchema" not in ours[name]
        expected, schema = tool["inputSchema"], ours[name]["inputSchema"]
        assert set(schema.get("required", [])) <= set(expected["required"]), name
        for argument, described in expected["properties"].items():
            assert types(described) - {"null"} <= types(schema["properties"][argument]), (name, argument)
            if "default" in described:
                assert schema["properties"][argument].get("default") == described["default"], (name, argument)


def types(schema):
    return {choice["type"] for choice in schema.get("anyOf", [schema])}
