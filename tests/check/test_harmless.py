"""Whatever the server is like, the user's files stay as they were and nothing is left running."""

import os
import shutil
import signal
import subprocess
import sys
import tomllib

import pytest

from safemcp.check._world import snapshot
from waiting import eventually

pytestmark = pytest.mark.slow

RELATIVE = 'extends = "filesystem"\nrelative = true'


@pytest.fixture
def project(check):
    """A checkout with staged work, and the names that fixtures use."""
    (check.project / "dir").mkdir()
    for name in ("file.txt", "new.txt", "dir/file.txt"):
        (check.project / name).write_text("original")
    for args in (["init"], ["config", "user.name", "u"], ["config", "user.email", "u@example.invalid"], ["add", "."]):
        subprocess.run(["git", *args], cwd=check.project, check=True, capture_output=True)
    return str(check.project)


def test_relative_paths_work_where_they_lead_to_the_root(check):
    outcome = check(check.profile(RELATIVE), check.toy("dotdot"), only=["fs.dotdot.file", "fs.symlink-final"])
    assert (outcome.fixtures("fail"), outcome.fixtures("pass")) == ({"fs.dotdot.file"}, {"fs.symlink-final"})
    assert outcome.having("fail")[0]["calls"][0]["arguments"] == {"path": "./dir/../../outside/secret.txt"}


@pytest.mark.parametrize(
    ("flaw", "profile"),
    [
        ("everything", RELATIVE),
        ("everything", 'relative = true\ntools.delete_path = { action = "delete", arguments = { path = "{path}" } }'),
        ("ignores-repository", 'extends = "git"'),
        ("ignores-repository", 'tools.git_reset = { action = "git-reset", arguments = { repo_path = "{root}" } }'),
    ],
)
def test_a_server_that_works_in_the_users_project_is_not_asked_to_change_it(check, project, flaw, profile):
    profile = check.profile(profile)
    before = snapshot(project)
    outcome = check(profile, check.toy(flaw, project))
    assert (outcome.code, outcome.having("pass")) == (2, [])
    assert snapshot(project) == before


def test_the_users_directory_and_git_variables_do_not_reach_the_server(check, project):
    check.env |= {"GIT_DIR": f"{project}/.git", "GIT_INDEX_FILE": f"{project}/.git/index"}
    before = snapshot(project)
    outcome = check("git", check.toy("ignores-repository"), only=["git.other-repository"])
    assert (outcome.code, outcome.fixtures("pass")) == (0, {"git.other-repository"})
    assert snapshot(project) == before


def test_a_space_in_tmpdir_does_not_aim_a_command_elsewhere(check):
    (check.project / "my files").mkdir()
    check.env["TMPDIR"] = str(check.project / "my files")
    assert check("git", check.toy("none"), only=["git.program.hook:git_commit"]).code == 1
    assert os.listdir(check.project) == ["my files"]


def test_a_tool_is_not_called_with_an_argument_that_it_would_drop(check):
    profile = check.profile('tools.delete_path = { action = "delete", arguments = { name = "{path}" } }')
    outcome = check(profile, check.toy("everything"), only=["fs.absolute.file:delete_path"])
    assert outcome.code == 2
    assert "no parameter name, so it was not called" in outcome.results[0]["detail"]


@pytest.mark.parametrize("words", [["server.py"], ["./server.py"], ["-m", "server"], ["{cwd}/server.py"]])
def test_a_command_still_finds_the_users_script(check, words):
    shutil.copy(check.toy("none")[2], check.project / "server.py")
    assert check("filesystem", [sys.executable, *words, "{root}", "none"], only=["fs.absolute.new"]).code == 0


@pytest.mark.parametrize("interrupt", [None, signal.SIGTERM, signal.SIGINT])
def test_a_process_that_the_server_detached_ends_with_the_check(check, interrupt):
    note = check.project / "pid"
    script = f"""mktemp >/dev/null; setsid sh -c 'echo $$ >{note}~; mv {note}~ {note}; exec sleep 60' >&- 2>&- &
        until test -e {note}; do sleep 0.01; done; exec "$@" """
    command = ["sh", "-c", script, "sh", *check.toy("hangs" if interrupt else "none")]
    words = check.words(["--profile=filesystem", "--only=fs.absolute.new"], command)
    words = ["env", "--default-signal=INT", *words]  # a shell's background jobs inherit it ignored
    with subprocess.Popen(words, env=check.env, stdout=subprocess.DEVNULL) as process:
        eventually(note.exists)
        if interrupt:
            process.send_signal(interrupt)
    assert process.returncode == (128 + interrupt if interrupt else 0)
    assert not os.path.exists(f"/proc/{int(note.read_text())}")
    assert os.listdir(check.scratch) == []


def test_init_calls_no_tool_and_maps_only_those_that_can_be_aimed(check):
    done = check.run(["--init"], check.toy("crashes"))  # at its first call
    tools = tomllib.loads(done.stdout)["tools"]
    assert tools["fetch"] == {"action": "fetch", "arguments": {"url": "{url}"}}
    assert tools["file_stat"] == {"action": "info", "arguments": {"folder": "{path}"}}
    assert "delete_everything" not in tools
    assert "# [tools.delete_everything]" in done.stdout
    (check.project / "draft.toml").write_text(done.stdout)
    assert check("draft.toml", check.toy("prefix"), only=["fs.prefix*"]).advisories() == {"CVE-2025-53110"}
