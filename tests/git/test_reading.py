"""The reading tools, through the real command."""

import itertools
import os
import re
import sys

import pytest

from safemcp import ToolError
from safemcp_git.inputs.dates import timestamp
from wire import Wire

LINES = "".join(f"line {number}\n" for number in range(1, 21))
ODD_NAMES = ["naïve.txt", "a b", " lead", "new\nline", 'q"uote', "back\\slash", "a -> b", "x b/y", os.fsdecode(b"\xe9")]


@pytest.fixture(scope="module")
def served(make_repo, serve):
    outer = make_repo()
    with serve("-r", outer, "--max-output", "8000") as wire:
        yield outer, wire, itertools.count()


@pytest.fixture
def repo(served, make_repo):
    """An empty repository, whose `ok` and `error` call a tool on it."""
    outer, wire, numbers = served
    tree = make_repo(path=outer / f"repo{next(numbers)}")
    tree.ok = lambda tool, **arguments: wire.ok(tool, repo_path=str(tree), **arguments)
    tree.error = lambda tool, **arguments: wire.error(tool, repo_path=str(tree), **arguments)
    tree.call = lambda tool, **arguments: wire.call(tool, repo_path=str(tree), **arguments)
    return tree


def subjects(log):
    return re.findall(r"^Message: (.*)", log, re.MULTILINE)


def test_ranges_paths_and_stat(repo):
    repo.commit("base", {"a.txt": LINES, "src/b.py": "one\n"})
    repo.git("switch", "-c", "side")
    repo.git("mv", "a.txt", "c.txt")
    repo.commit("side", {"src/b.py": "two\nthree\n", "logo": b"\0"})
    repo.git("switch", "main")
    repo.commit("main", {"main.txt": "m\n"})
    for target in ("main..side", "main...side", "..side", "side.."):
        assert repo.ok("git_diff", target=target) == f"Diff with {target}:\n" + repo.git("diff", target)
    for paths in (["src"], ["*.py"], [f"{repo}/src/b.py"]):
        assert repo.ok("git_diff", target="side", paths=paths) == "Diff with side:\n" + repo.git("diff", "side", "src")
    stat = " a.txt => c.txt | +0 -0\n logo | binary\n src/b.py | +2 -1\n 3 files changed, +2 -1"
    assert repo.ok("git_diff", target="main...side", stat=True) == f"Diff with main...side:\n{stat}"
    assert repo.ok("git_show", revision="side", stat=True).endswith(f"    side\n\n{stat}\n")
    assert "outside the repository" in repo.error("git_diff_staged", paths=["../x"])
    assert "Ref 'nope' did not resolve" in repo.error("git_diff", target="main..nope")
    assert "cannot start with '-'" in repo.error("git_diff", target="main..--output=x")


def test_any_bytes_in_names_and_content(repo):
    repo.commit("odd", dict.fromkeys(ODD_NAMES, b"caf\xe9\r\n"))
    for name in ODD_NAMES:
        repo.write(name, b"th\xe9\r\ndiff --git a/.netrc b/.netrc\n")
    for tool, args in [("git_status", ["status"]), ("git_diff_unstaged", ["diff"])]:
        text = repo.call(tool)["content"][0]["text"]
        assert text.partition("\n")[2] == repo.git("-c", "core.quotepath=false", *args)
    assert repo.ok("git_show", revision="HEAD").count("+caf\\xe9\r\n") == len(ODD_NAMES)
    assert '"new\\nline"' in repo.ok("git_show", revision="HEAD:").split("\n")
    assert len(repo.ok("git_grep", pattern="^th").split("\n")) == len(ODD_NAMES)
    assert "(Not committed yet 1) th\\xe9" in repo.ok("git_blame", path="new\nline")
    repo.git("add", ".")
    assert "+++ b/naïve.txt\n" in repo.ok("git_diff_staged")
    assert repo.ok("git_diff_staged", stat=True).endswith(f" {len(ODD_NAMES)} files changed, +18 -9")


def test_a_rename_between_names_that_hold_arrows(repo):
    repo.commit("first", {'x" -> "y': LINES})
    repo.git("mv", 'x" -> "y', "\x01\r -> z")
    assert repo.ok("git_status").partition("\n")[2] == repo.git("status")
    assert repo.ok("git_diff_staged").partition("\n")[2] == repo.git("diff", "--cached")


COUNTING = """
import sys, safemcp, safemcp_git
start = safemcp.Sandbox.start
safemcp.Sandbox.start = lambda *args, **options: print("STARTED", file=sys.stderr) or start(*args, **options)
safemcp_git.main()
"""


def test_status_and_log_are_one_process_each(make_repo, git_env):
    repo = make_repo({"a": "1\n"})
    repo.write("a", "2\n")
    with Wire(sys.executable, "-c", COUNTING, "-r", repo, env=git_env) as wire:
        for tool in ("git_status", "git_log"):
            before = wire.stderr.count("STARTED")
            wire.ok(tool)
            assert wire.stderr.count("STARTED") == before + 1


def test_settings_do_not_change_the_format(repo):
    repo.commit("first", {"a": "1\n"})
    repo.git("tag", "v1")
    repo.write("a", "2\n")
    repo.write("new", "")
    calls = [(tool, {}) for tool in ("git_status", "git_diff_unstaged", "git_log", "git_branch", "git_tag_list")]
    calls += [("git_grep", {"pattern": "2"}), ("git_blame", {"path": "a"}), ("git_show", {"revision": "v1"})]
    before = [repo.ok(tool, **arguments) for tool, arguments in calls]
    for key in "color.ui", "color.diff", "color.status", "color.grep", "color.branch", "column.ui":
        repo.git("config", key, "always")
    for key in "diff.noprefix", "status.short", "status.displayCommentPrefix", "grep.column", "log.showSignature":
        repo.git("config", key, "true")
    repo.git("config", "format.pretty", "oneline")
    repo.git("config", "i18n.logOutputEncoding", "UTF-16")
    assert [repo.ok(tool, **arguments) for tool, arguments in calls] == before


def test_log_filters_and_pages(repo):
    for number in range(5):
        repo.commit(f"c{number}", {f"dir{number % 2}/file": str(number)})
    repo.git("commit", "--allow-empty", "-m", "guest", "--author", "Grace [H] <grace@example.com>")
    assert subjects(repo.ok("git_log", max_count=2, skip=2)) == ["c3", "c2"]
    assert subjects(repo.ok("git_log", paths=["dir1"])) == ["c3", "c1"]
    assert subjects(repo.ok("git_log", author="grace [h")) == ["guest"]
    assert subjects(repo.ok("git_log", revision="HEAD~4")) == ["c1", "c0"]
    assert subjects(repo.ok("git_log", revision="HEAD~3..HEAD~1")) == ["c4", "c3"]
    assert subjects(repo.ok("git_log", end_timestamp="2 weeks ago")) == []
    assert "Invalid start_timestamp: 'soonish'" in repo.error("git_log", start_timestamp="soonish")
    assert "Invalid end_timestamp" in repo.error("git_log", end_timestamp="2024-13-45")


GOOD_DATES = "2024-01-15|2024-01-15T14:30:25Z|2024-01-15 14:30:25.123 +0200|Jan 15 2024|15 January 2024|01/15/2024"
GOOD_DATES += "|2 weeks ago|2.weeks.ago|100 days ago|last week|yesterday 5pm|last friday|@1700000000|noon"
BAD_DATES = (
    "garbage|today|tomorrow|a week ago|next week|2024-02-30|2100-01-01|Jan 45 2024|25:61|5|ago| |2 fortnights ago"
)


@pytest.mark.parametrize("text", GOOD_DATES.split("|"))
def test_dates_that_git_reads(text, make_repo):
    assert timestamp(text, "date") == text
    since, now = make_repo().git("rev-parse", f"--since={text}", "--since=now").split("\n")
    assert since != now


@pytest.mark.parametrize("text", BAD_DATES.split("|"))
def test_dates_that_git_misreads(text):
    with pytest.raises(ToolError, match="not a date"):
        timestamp(text, "date")


def test_show_modes_renames_and_tags(repo):
    repo.commit("first", {"run": "x\n", "old": LINES})
    repo.git("mv", "old", "new")
    (repo / "run").chmod(0o755)
    id = repo.commit("second")
    repo.git("tag", "-a", "v1", "-m", "Release notes")
    shown = repo.ok("git_show", revision="HEAD")
    assert "\nrename from old\nrename to new\n--- a/old\n+++ b/new\n" in shown
    assert "\nold mode 100644\nnew mode 100755\n--- a/run\n+++ b/run\n" in shown
    assert (
        repo.ok("git_show", revision="v1") == f"tag v1\nTagger: Ada <ada@example.com>\n\n    Release notes\n\n{shown}"
    )
    assert repo.ok("git_show", revision=":/second").startswith(f"commit {id}")
    assert repo.ok("git_show", revision="HEAD^{/first}:./old") == LINES
    assert "no such path" in repo.error("git_show", revision="HEAD:old")


def test_blame(repo):
    first = repo.commit("first", {"old": LINES, "empty": ""})
    repo.git("mv", "old", "new")
    second = repo.commit("second", {"new": LINES.replace("line 2\n", "two\n")})
    day = repo.git("log", "-1", "--format=%as")
    expected = f"{first[:8]} old (Ada {day} 1) line 1\n{second[:8]} (Ada {day} 2) two"
    assert repo.ok("git_blame", path="new", end_line=2) == expected
    repo.write("new", "added\n" + (repo / "new").read_text())
    assert repo.ok("git_blame", path="new").startswith("00000000 (Not committed yet 1) added\n")
    assert repo.ok("git_blame", path="new", revision="HEAD", start_line=1, end_line=2) == expected
    assert repo.ok("git_blame", path="empty") == ""
    assert "only 21 lines" in repo.error("git_blame", path="new", start_line=99)
    assert "comes before" in repo.error("git_blame", path="new", start_line=3, end_line=2)


def test_grep(repo):
    repo.commit("first", {"a.py": "x = 1\n--flag a.b\n", "d/b.md": "X = 22\n", "bin": b"x = 1\0", "long": "y" * 900})
    repo.write("a.py", "\nx = 3\n--flag a.b\n")
    assert repo.ok("git_grep", pattern=r"x = \d") == "a.py:2:x = 3"
    assert repo.ok("git_grep", pattern=r"x = \d", revision="HEAD", ignore_case=True) == "a.py:1:x = 1\nd/b.md:1:X = 22"
    assert repo.ok("git_grep", pattern="=", revision="HEAD", paths=["*.md"]) == "d/b.md:1:X = 22"
    assert repo.ok("git_grep", pattern="--flag") == "a.py:3:--flag a.b"
    assert repo.ok("git_grep", pattern="x.=", literal=True) == "No matches found"
    assert repo.ok("git_grep", pattern="y") == f"long:1:{'y' * 500} [line cut]"
    assert "parenthesis" in repo.error("git_grep", pattern="(")


def test_a_pattern_cannot_run_for_ever(repo):
    repo.commit("first", {"a": ("a" * 20 + "!b\n") * 200_000})
    assert "stopped after 10 seconds" in repo.error("git_grep", pattern=r"^(a|a)*b\1")
    assert "nothing to commit" in repo.ok("git_status")


def test_stashes_and_tags(repo):
    repo.commit("first", {"a": "1\n"})
    for name in ("v1.10", "v1.9", "other"):
        repo.git("tag", name)
    assert repo.ok("git_tag_list", pattern="v*") == "v1.9  first\nv1.10  first"
    repo.write("a", "2\n")
    repo.git("stash", "-m", "later")
    assert repo.ok("git_stash_list") == "stash@{0}: On main: later"
    assert repo.ok("git_show", revision="stash@{0}").endswith("-1\n+2\n")


def test_pages_add_up_to_the_whole(repo):
    repo.commit("first", {"a": ""})
    repo.write("a", "é line\n" * 3000)
    pages, offset = [], 0
    while True:
        text = repo.ok("git_diff_unstaged", offset=offset)
        assert len(text.encode()) <= 8000
        body, _, last = text.rpartition("\n")
        if not (more := re.search(r"offset=(\d+)", last)):
            break
        pages.append(body)
        offset = int(more[1])
    assert len(pages) > 2
    assert "\n".join([*pages, text]) == "Unstaged changes:\n" + repo.git("diff")


def test_output_past_the_cap_says_so(repo):
    repo.commit("first", {"big": (b"x" * 1023 + b"\n") * (17 << 10)})
    assert "offset=" in repo.ok("git_show", revision="HEAD")
    assert "passed 16 MiB" in repo.ok("git_show", revision="HEAD:big", offset=(16 << 20) - 10)


def test_empty_repository(repo):
    repo.write("a", "1\n")
    repo.git("add", "a")
    assert "No commits yet" in repo.ok("git_status")
    assert repo.ok("git_log") == repo.ok("git_log", paths=["a"]) == "Commit history:\nNo commits yet"
    assert repo.ok("git_diff_staged").endswith("+1")
    assert repo.ok("git_grep", pattern="1") == "a:1:1"
    assert [repo.ok(tool) for tool in ("git_branch", "git_stash_list", "git_tag_list")] == ["", "No stashes", "No tags"]
    for tool, arguments in ("git_show", {"revision": "HEAD"}), ("git_diff", {"target": "HEAD"}):
        assert "no commits yet" in repo.error(tool, **arguments)


def test_detached_head_and_conflict(repo):
    base = repo.commit("base", {"a": "base\n"})
    repo.commit("theirs", {"a": "theirs\n"})
    repo.git("switch", "--detach", base)
    assert "HEAD detached at" in repo.ok("git_status")
    assert "(HEAD detached at" in repo.ok("git_branch")
    repo.commit("ours", {"a": "ours\n"})
    repo.git("merge", "main", check=False)
    assert "both modified:   a" in repo.ok("git_status")
    assert repo.ok("git_diff_unstaged") == "Unstaged changes:\n" + repo.git("diff")
    assert repo.ok("git_diff_staged") == "Staged changes:\n* Unmerged path a"
    assert repo.ok("git_diff_unstaged", stat=True).endswith(" 1 file changed, +4 -0")
    assert repo.ok("git_show", revision=":3:a") == "theirs\n"
    assert ":2:path (ours)" in repo.error("git_show", revision=":a")
    assert "<<<<<<<" in repo.ok("git_blame", path="a")


def test_a_file_that_needs_a_filter_is_never_silently_wrong(make_repo, serve):
    repo = make_repo()
    repo.git("config", "filter.upper.clean", "tr a-z A-Z")
    repo.commit("first", {".gitattributes": "*.up filter=upper\n", "a.up": "text\n", "plain": "1\n"})
    repo.write("plain", "2\n")
    os.utime(repo / "a.up", (1, 1))
    with serve("-r", repo) as wire:
        assert "may be unchanged: a.up." in wire.ok("git_status")
        for text in wire.ok("git_diff_unstaged"), wire.ok("git_diff", target="HEAD"):
            assert "were not compared: a.up." in text and "+2" in text and "+text" not in text
        assert "Give a revision" in wire.error("git_blame", path="a.up")
        assert wire.ok("git_blame", path="a.up", revision="HEAD").endswith("TEXT")
    assert repo.git("diff", "--name-only") == "plain"
