"""Undo of what commands do, through the write broker: on the shell server and in `safemcp run`."""

import os
import shlex

import pytest

from waiting import eventually
from wire import Wire, script, text_of

pytestmark = pytest.mark.slow

MESS = """set -e
    echo two >> notes.txt; ln notes.txt twin; sed -i s/1/2/ src/main.py; touch -d 2001-01-01 notes.txt
    mkdir -p out/a/b; mkfifo out/pipe; cp -a src out/copy; tar cf out/src.tar src
    mv src out/a/moved; ln -s out src; chmod 500 out/a/moved out/a
"""


@pytest.fixture(params=[[], ["--without", "namespaces"]], ids=["namespaces", "without"])
def flags(request):
    return ["--undo", *request.param]


@pytest.fixture
def shell(work, flags):
    with Wire(script("safemcp-shell"), work, *flags) as server:
        yield server


def run(shell, command):
    result = shell.call("run_command", command=command)
    assert result["structuredContent"]["exit_code"] == 0, text_of(result)
    return text_of(result)


@pytest.mark.also_as_root
def test_commands_are_taken_back_in_turn(shell, work, picture):
    pictures = []
    for command in (MESS, "echo three >> twin", "chmod -R u+w out; rm -r out src twin notes.txt"):
        pictures.append(picture(work))
        run(shell, command)
    run(shell, "ls; echo private > $HOME/file; echo private > $TMPDIR/file")
    listing = shell.ok("list_changes")
    assert listing.startswith("Change 3: run_command") and f"  changed {work}/notes.txt" in listing
    for before in reversed(pictures):
        shell.ok("undo_change")
        assert picture(work) == before


def test_a_job_is_one_change_that_ends_with_it(shell, work, picture):
    before = picture(work)
    started = shell.call("start_command", command="rm notes.txt; read; rm -r src")
    eventually(lambda: not (work / "notes.txt").exists())
    assert "still running" in shell.error("undo_change")
    shell.ok("send_input", handle=started["structuredContent"]["handle"], text="\n")
    eventually(lambda: "still running" not in shell.ok("list_changes"))
    assert not (work / "src").exists()
    shell.ok("undo_change")
    assert picture(work) == before


def test_a_server_killed_mid_command_is_undone_from_a_terminal(shell, work, picture, terminal):
    before = picture(work)
    shell.start("run_command", command=f"{MESS}\n exec >> log; while :; do echo more; sleep 0.02; done")
    eventually(lambda: (work / "log").exists() and (work / "log").stat().st_size > 20)
    shell.process.kill()
    shell.process.wait()
    assert "cut off" in terminal("undo", work, "--list").stdout
    # It refuses, or stops, for as long as the command still writes.
    eventually(lambda: terminal("undo", work).returncode == 0)
    assert picture(work) == before


def test_a_command_that_is_too_large_says_so_once(shell, work):
    with open(work / "zeros", "wb") as file:
        file.truncate(1 << 30)
    assert run(shell, "rm zeros notes.txt").count("too large to record") == 1
    assert os.listdir(work) == ["src"]


def test_a_command_cannot_reach_a_journal_inside_its_grant(work, flags, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "state"))
    saved = work / "state/safemcp/undo/default/1/contents"
    with Wire(script("safemcp-shell"), work, *flags) as server:
        run(server, "rm notes.txt")
        for act in ("grep one {}", "echo forged > {}", "rm {}", "mv state moved"):
            run(server, f"! ({act.format(shlex.quote(str(saved)))})")
        server.ok("undo_change", id=1)
    assert saved.read_text() == (work / "notes.txt").read_text() == "one\n"


def test_run_records_its_command(work, flags, picture, terminal):
    before = picture(work)
    assert terminal("run", work, *flags, "--", "bash", "-c", f"{MESS} exit 3").returncode == 3
    assert terminal("undo", work, "--list").stdout.startswith("Change 1: safemcp run bash")
    assert terminal("undo", work).returncode == 0
    assert picture(work) == before
