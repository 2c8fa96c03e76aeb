"""The audit log names the files that a command changed, and those that it was refused."""

import json

import pytest

from waiting import eventually
from wire import Wire, script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("column", [[], ["--without", "namespaces"]], ids=["with", "without"]),
]


@pytest.fixture
def shell(tmp_path, column):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/old").write_text("old")
    (tmp_path / "work/kept").write_text("kept")
    with Wire(script("safemcp-shell"), tmp_path / "work", "--audit-log", tmp_path / "log", *column) as server:
        yield server


def test_changes_and_refusals_are_logged_once_each(shell, tmp_path):
    command = "cat kept; echo a > new; echo b >> new; mkdir d; mv old d/; touch .envrc $TMPDIR/scratch"
    shell.call("run_command", command=command)
    entries = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    logged = [
        (entry["decision"], entry["effect"], entry["resource"].removeprefix(f"{tmp_path}/work/"))
        for entry in entries
        if entry.get("effect") in ("write", "delete")
    ]
    assert logged == [
        ("allow", "write", "new"),
        ("allow", "write", "d"),
        ("allow", "delete", "old"),
        ("allow", "write", "d/old"),
        ("deny", "write", ".envrc"),
    ]


def test_a_running_command_changes_nothing_once_the_log_is_gone(shell, tmp_path):
    job = shell.call("start_command", command="touch first; read go; echo x > kept")["structuredContent"]
    eventually((tmp_path / "work/first").exists)
    (tmp_path / "log").unlink()
    shell.ok("send_input", **job, text="\n")
    result = shell.call("read_output", **job, wait=30)["structuredContent"]
    assert result["exit_code"] and result["denials"]
    assert (tmp_path / "work/kept").read_text() == "kept"
