"""`safemcp serve`, through a real client."""

import json
import os
import subprocess

import pytest

from wire import Wire, script

pytestmark = pytest.mark.slow

SERVE = (script("safemcp"), "serve")
COMMAND_TOOLS = {"run_command", "start_command", "read_output", "send_input", "stop_command"}
UNDO_TOOLS = {"list_changes", "undo_change"}


def git(directory, *words):
    return subprocess.check_output(["git", "-C", directory, *words], text=True)


def repository(path):
    (path / "build").mkdir(parents=True)
    (path / ".gitignore").write_text("build/\n")
    (path / "app.py").write_text("needle = 1\n")
    (path / "build/made.py").write_text("needle = 2\n")
    git(path, "init", "-q")
    (path / ".git/info/exclude").write_text("/src/mine.py\n")
    (path / "src").mkdir()
    (path / "src/mine.py").write_text("needle = 3\n")
    git(path, "config", "user.name", "Tester")
    git(path, "config", "user.email", "tester@example.org")
    git(path, "add", ".")
    git(path, "commit", "-qm", "First")
    return path


@pytest.fixture(scope="module", autouse=True)
def own_state(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="module", params=[[], ["--without", "namespaces"]], ids=["namespaces", "without"])
def server(request, tmp_path_factory):
    top = tmp_path_factory.mktemp("serve")
    with Wire(*SERVE, repository(top / "work"), "--audit-log", top / "log", *request.param) as server:
        server.top, server.work = top, top / "work"
        yield server


def test_it_lists_the_everyday_tools(server):
    tools = server.tools()
    assert {"read_text_file", "write_file", "edit_file", "search_content", *COMMAND_TOOLS, *UNDO_TOOLS} <= tools.keys()
    assert not [name for name in tools if name.startswith("git_")]
    assert "run_command" in server.hello["instructions"]


def test_bounds_that_are_not_listed_still_apply(server):
    assert "maximum" not in server.tools()["search_content"]["inputSchema"]["properties"]["context"]
    assert "50" in server.error("search_content", path=".", pattern="a", context=51)


@pytest.mark.parametrize(("tool", "pattern"), [("search_files", "**/*.py"), ("search_content", "needle")])
def test_searches_skip_what_git_ignores_unless_asked(server, tool, pattern):
    found = server.ok(tool, path=".", pattern=pattern)
    assert "app.py" in found and "made.py" not in found
    assert "made.py" in server.ok(tool, path=".", pattern=pattern, gitignore=False)
    assert "mine.py" not in found + server.ok(tool, path="src", pattern=pattern)
    assert "mine.py" in server.ok(tool, path="src", pattern=pattern, gitignore=False)


def test_files_and_commands_share_one_history_and_one_log(server):
    note = server.work / "note"
    server.ok("write_file", path="note", content="one\n")
    server.ok("run_command", command="echo two >> note")
    assert note.read_text() == "one\ntwo\n"
    server.ok("undo_change")
    assert note.read_text() == "one\n"
    server.ok("undo_change")
    assert not note.exists()
    logged = {json.loads(line).get("tool") for line in (server.top / "log").read_text().splitlines()}
    assert {"write_file", "run_command", "undo_change"} <= logged


def test_a_command_can_commit_but_not_plant_a_hook(server):
    server.ok("edit_file", path="app.py", edits=[{"oldText": "1", "newText": "3"}])
    assert "[Exit code 0]" in server.ok("run_command", command="git commit -am Second")
    assert git(server.work, "log", "-1", "--format=%s") == "Second\n"
    assert "--unprotect" in server.ok("run_command", command="echo true > .git/hooks/pre-commit")
    assert "--unprotect" in server.error("write_file", path=".git/hooks/pre-commit", content="true")
    assert not (server.work / ".git/hooks/pre-commit").exists()


def test_home_lasts_and_undo_can_be_switched_off(tmp_path):
    with Wire(*SERVE, tmp_path) as first:
        first.ok("run_command", command="echo kept > ~/cache")
    with Wire(*SERVE, tmp_path, "--no-undo") as second:
        assert second.ok("run_command", command="cat ~/cache").startswith("kept\n")
        assert not UNDO_TOOLS & second.tools().keys()


def test_the_list_stays_within_its_bound(tmp_path):
    flags = ["--ask"]
    for number in range(12):
        for flag in ("--write", "--read-only"):
            directory = tmp_path / f"{flag}-{number}-{'a-long-näme-' * 8}"
            directory.mkdir()
            flags += [flag, directory]
        flags += ["--allow-host", f"{'host' * 12}{number}.example.org"]
        flags += ["--deny", f"{'secret' * 9}{number}", "--unprotect", f".vscode/{'open' * 9}{number}"]
    with Wire(*SERVE, *flags) as server:
        listing = server.request("tools/list")["result"]
        assert len(json.dumps(listing, separators=(",", ":"))) <= 16_000
        assert "(12 in all)" in server.tools()["run_command"]["description"]
        assert server.ok("list_allowed_directories").count(str(tmp_path)) == 24


@pytest.mark.parametrize(
    "flags", [["--without", "broker"], pytest.param(["--runtime", "gvisor"], marks=pytest.mark.gvisor)], ids=" ".join
)
def test_without_a_broker_only_an_explicit_undo_stops_the_start(tmp_path, flags):
    with Wire(*SERVE, tmp_path, *flags) as server:
        assert server.ok("run_command", command="echo hello").startswith("hello\n")
        assert not UNDO_TOOLS & server.tools().keys()
        assert "There is no undo" in server.stderr
    done = subprocess.run([*SERVE, tmp_path, *flags, "--undo"], input="", capture_output=True, text=True)
    assert done.returncode == 1
    assert "--undo needs the write broker" in done.stderr


def test_a_principal_gets_only_its_own(tmp_path):
    for name in ("docs", "code"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    policy = tmp_path / "policy.toml"
    policy.write_text('version = 1\n[principals.reader]\nread = ["docs"]\n[principals.writer]\nwrite = ["code"]\n')
    with Wire(*SERVE, "--policy", policy, "--principal", "reader") as server:
        assert not {"write_file", *UNDO_TOOLS} & server.tools().keys()
        assert server.ok("read_text_file", path="file") == "docs"
        assert "Access denied" in server.error("read_text_file", path="../code/file")
        assert "[Exit code 1]" in server.ok("run_command", command="cat ../code/file")


def arguments(tools):
    return {name: set(tool["inputSchema"]["properties"]) for name, tool in tools.items()}


def test_all_tools_are_those_of_the_three_servers(tmp_path):
    work, plain, linked = repository(tmp_path / "work"), tmp_path / "plain", tmp_path / "linked"
    plain.mkdir()
    git(repository(tmp_path / "other"), "worktree", "add", "-q", linked)
    flags = ["--allow-host", "example.org", "--undo"]
    separate = {}
    for argv in (["filesystem", work, "--undo"], ["shell", work, *flags], ["git", "-r", work, *flags]):
        with Wire(script(f"safemcp-{argv[0]}"), *argv[1:]) as one:
            separate |= arguments(one.tools())

    with Wire(*SERVE, plain, work, linked, "--all-tools", *flags) as server:
        assert len(server.request("tools/list")["result"]["tools"]) == len(separate)
        assert arguments(server.tools()) == separate
        server.ok("write_file", path=str(work / "app.py"), content="changed\n")
        server.ok("git_add", files=["app.py"])
        server.ok("git_commit", message="Second")
        assert git(work, "show", "HEAD:app.py") == "changed\n"
        server.ok("write_file", path="in-plain", content="")
        assert (plain / "in-plain").exists()

        assert f"{tmp_path}/other/.git" in server.stderr
        server.error("git_log", repo_path=str(linked))
        assert "Access denied" in server.error("read_text_file", path=str(tmp_path / "other/.git/HEAD"))


def test_all_tools_need_no_repository(tmp_path):
    with Wire(*SERVE, tmp_path, "--all-tools") as server:
        assert "repository" in server.error("git_status")
        server.ok("run_command", command="git init -q made && touch made/new-file")
        assert "new-file" in server.ok("git_status")
        server.ok("git_init", repo_path=str(tmp_path / "second"))
        assert (tmp_path / "second/.git").is_dir()
    with Wire(*SERVE, "--read-only", tmp_path, "--all-tools") as server:
        assert "No repository is served" in server.error("git_status")


def test_neither_git_nor_a_terminal_is_imported_unless_needed(tmp_path):
    with Wire(*SERVE, tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        server.ok("run_command", command="true")
        assert "safemcp_shell" in server.stderr
        assert "safemcp_git" not in server.stderr and "pyte" not in server.stderr
