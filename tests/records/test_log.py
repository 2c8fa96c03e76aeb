"""What servers write to the audit log, and what they do when they cannot."""

import base64
import fcntl
import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

from safemcp import PolicyError
from safemcp.records.chain import START, seal
from safemcp.records.messages import Answer, Line, Record
from safemcp.records.recorder import Recorder
from wire import Wire, script

VERSION_1 = Path(__file__).with_name("version-1.jsonl")


@pytest.fixture
def here(tmp_path):
    return tmp_path.resolve()


@pytest.fixture
def writer(here):
    """Opens the log as a server does, and gives a function that adds a line to it."""
    recorders = []

    def start():
        recorders.append(Recorder("test", str(here / "log")))
        ask = recorders[-1].client("me")
        return lambda: ask(Record(Line("outcome", "a call", "a_tool", status="ok")))

    yield start
    for recorder in recorders:
        recorder.close()


def test_decisions_name_the_resolved_resource_and_the_rule(shared, here):
    (here / "link").symlink_to("real")
    shared.one.ok("write_file", path=f"{here}/link", content="x")
    [allowed] = shared.entries(resource=f"{here}/real", effect="write")
    assert (allowed["tool"], allowed["decision"], allowed["rule"]) == ("write_file", "allow", f"write {shared.top}")
    assert allowed["principal"]
    assert shared.entries(call=allowed["call"])[-1]["status"] == "ok"
    shared.one.error("write_file", path=f"{here}/.envrc", content="x")
    [denied] = shared.entries(resource=f"{here}/.envrc", decision="deny")
    assert (denied["effect"], denied["rule"]) == ("write", "built-in protected name .envrc")
    assert shared.entries(call=denied["call"])[-1]["status"] == "denied"
    assert shared.log.stat().st_mode & 0o777 == 0o600


def test_no_content_reaches_it(shared, here):
    secret, path, server = "hunter2-canary", f"{here}/f", shared.one
    server.ok("write_file", path=path, content=secret, operation_id=f"{here}1")
    server.ok("edit_file", path=path, edits=[{"oldText": secret, "newText": secret * 2}], operation_id=f"{here}2")
    server.error("edit_file", path=path, edits=[{"oldText": f"{secret}?", "newText": ""}], operation_id=f"{here}3")
    server.ok("write_file", path=path, content=secret, **{secret: secret})
    assert secret in server.ok("read_text_file", path=path)
    assert secret in server.ok("search_content", path=str(here), pattern=secret)
    assert len(shared.entries(resource=path)) >= 4
    assert not any(form in shared.log.read_bytes() for form in (b"hunter2", base64.b64encode(b"hunter")))


def test_a_callers_text_stays_text(shared, here, log_command):
    name, op = 'a\n{"v":1,"operation":"x"}\r\x1b[2J\x9b\u202e\u2028 by "me"', '","hash":"\\'
    shared.one.ok("write_file", path=f"{here}/{name}", content="", operation_id=op)
    assert shared.entries(resource=f"{here}/{name}", operation=op)
    assert shared.log.read_bytes().isascii()
    assert shared.two.call("get_operation", operation_id=op)["structuredContent"]["status"] == "committed"
    status, shown = log_command("show", shared.log, "--operation", op)
    assert status == 0
    assert len(shown.splitlines()) == len(shared.entries(operation=op))
    assert shown.replace("\n", "").isprintable()
    assert json.dumps(f"{here}/{name}") in shown


def test_servers_share_one_chain(shared, here):
    servers = [shared.one, shared.two] * 10
    calls = [(server, server.start("write_file", path=f"{here}/{n}", content="")) for n, server in enumerate(servers)]
    for n, (server, number) in enumerate(calls):
        assert not server.reply(number)["result"].get("isError")
        assert len(shared.entries(resource=f"{here}/{n}", effect="write")) == 1
    done = subprocess.run([script("safemcp"), "log", "verify", shared.log], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert shared.entries()[-1]["hash"] in done.stdout


def test_no_tool_can_change_it(shared, here):
    server, log, before = shared.one, str(shared.log), shared.log.read_bytes()
    (here / "soft").symlink_to(log)
    for path in (log, f"{here}/soft"):
        assert "Access denied" in server.error("write_file", path=path, content="x", append=True)
        assert "Access denied" in server.error("edit_file", path=path, edits=[{"oldText": "{", "newText": ""}])
    for path in (log, str(shared.log.parent)):
        assert "Access denied" in server.error("delete_path", path=path, recursive=True)
        assert "Access denied" in server.error("move_file", source=path, destination=f"{here}/moved")
    os.link(log, here / "hard")
    server.ok("write_file", path=f"{here}/hard", content="x")
    server.ok("write_file", path=f"{log}.neighbour", content="x")
    assert shared.log.read_bytes().startswith(before)


@pytest.mark.slow
def test_a_full_or_deleted_log_stops_writes_but_not_reads(here, log_command):
    log, file = shutil.copy(VERSION_1, here / "log"), here / "f"
    file.write_text("old")
    room = (log.stat().st_size + 10, resource.RLIM_INFINITY)  # part of a line fits, and so would the file

    def refuses():
        for more in ({}, {"operation_id": "new"}):
            assert "audit log cannot be written" in server.error("write_file", path="f", content="new", **more)
        assert "audit log cannot be written" in server.error("delete_path", path="f")
        assert server.ok("read_text_file", path="f") == "old"

    command = (script("safemcp-filesystem"), here, "--audit-log", log)
    with Wire(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, room)) as server:
        refuses()
        assert server.stderr.count("cannot write the audit log") == 1
        assert log.read_bytes() == VERSION_1.read_bytes()
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (room[1], room[1]))
        server.ok("write_file", path="g", content="x", operation_id="g")
        assert log_command("verify", log)[0] == 0
        log.unlink()
        refuses()


def test_a_lock_that_is_kept_is_not_waited_for(here, writer, monkeypatch):
    monkeypatch.setattr("safemcp.records.log._PATIENCE", 0.01)
    add = writer()
    with open(here / "log") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "locked" in add().error
    assert add() == Answer()


@pytest.mark.slow
def test_a_command_is_logged_without_its_arguments_and_cannot_change_the_log(here, log_command):
    with Wire(script("safemcp-shell"), here, "--audit-log", here / "log") as server:
        server.call("run_command", command="for f in log other; do echo hunter2 >> $f; mv $f $f.moved; done")
    assert sorted(os.listdir(here)) == ["log", "other.moved"]
    assert "hunter2" not in (here / "log").read_text()
    status, shown = log_command("show", here / "log", "--effect", "execute")
    assert (status, len(shown.splitlines())) == (0, 1)


@pytest.mark.slow
def test_a_log_that_cannot_be_opened_stops_the_start(here):
    command = [script("safemcp-filesystem"), here, "--audit-log", here / "missing/log"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 1
    assert "Cannot use the audit log" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b"my notes\n",
        VERSION_1.read_bytes().replace(b'"committed"', b'"cancelled"', 1),
        seal({"server": "test", "operation": "x"}, START)[0],
    ],
    ids=["text", "lines", "changed", "incomplete"],
)
def test_another_or_a_damaged_file_is_left_alone(here, writer, content):
    (here / "log").write_bytes(content)
    with pytest.raises(PolicyError, match="a line is broken"):
        writer()
    assert (here / "log").read_bytes() == content


@pytest.mark.parametrize("whole", [0, 2])
@pytest.mark.parametrize("kept", [1, 40, -2, -1])
def test_a_torn_line_is_recovered(here, writer, log_command, whole, kept):
    lines, log = VERSION_1.read_bytes().splitlines(keepends=True), here / "log"
    log.write_bytes(b"".join(lines[:whole]) + lines[whole][:kept])
    assert ("cut short" in log_command("verify", log)[1]) == (kept != -1)
    assert writer()() == Answer()
    assert log_command("verify", log)[0] == 0
    line = log.read_bytes().splitlines(keepends=True)[whole]
    assert line == lines[whole] if kept == -1 else json.loads(line)["torn"].encode() == lines[whole][:kept]


@pytest.mark.parametrize("since", [0, 2, 3])
def test_rotation_by_emptying(here, writer, log_command, since):
    one, two = writer(), writer()
    assert one() == one() == Answer()
    os.truncate(here / "log", 0)
    for add in [two] * since + [one]:
        assert add() == Answer()
    assert f"chain of {since + 1} lines is intact" in log_command("verify", here / "log")[1]


@pytest.mark.slow
@pytest.mark.parametrize("windows", [False, True])
def test_a_version_1_log_verifies_and_replays(here, log_command, windows):
    """Never write the fixture anew: logs like it are on people's disks."""
    data, log = VERSION_1.read_bytes(), here / "log"
    log.write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") if windows else data)
    assert log_command("verify", log)[0] == 0
    statuses = {"done": "committed", "failed": "not_applied", "cut-off": "unknown"}
    with Wire(script("safemcp-filesystem"), here, "--audit-log", log) as server:
        for op, status in statuses.items():
            answer = server.call("get_operation", operation_id=op)["structuredContent"]
            assert (answer["status"], bool(answer["tool"])) == (status, True)
        repeat = server.ok("write_file", path="a.txt", content="héllo\n", operation_id="done")
        assert "Status: committed" in repeat
        assert '"size": 7' in repeat
    assert os.listdir(here) == ["log"]
    assert log_command("verify", log)[0] == 0
