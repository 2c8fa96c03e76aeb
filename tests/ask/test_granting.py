"""What an approval changes, and what it leaves alone."""

import http.server
import json
import os
import threading

import psutil
import pytest

from waiting import eventually, gone
from wire import script, text_of

pytestmark = pytest.mark.slow


def run(wire, command):
    return wire.call("run_command", command=command)["structuredContent"]


def start(wire, command):
    return wire.call("start_command", command=command)["structuredContent"]["handle"]


def workers(wire):
    [spawner] = psutil.Process(wire.process.pid).children()
    return len(spawner.children())


@pytest.fixture
def site():
    class Hello(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"hello")

        def log_message(self, *details):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_day_of_grants_loses_no_job_and_no_history(world, layers, site, tmp_path):
    log, note = tmp_path / "log", world.other / "note"
    with world.wire("safemcp", "serve", world.project, "--ask", "--audit-log", log, *layers) as wire:
        assert len(json.dumps(wire.tools()["request_access"], separators=(",", ":"))) <= 900
        wire.ok("write_file", path="early", content="1", operation_id="one")
        run(wire, "echo kept > $TMPDIR/t; echo kept > ~/h")
        first = start(wire, f"python3 -u -m http.server 0 --bind 127.0.0.1 & read; cat {note}; echo first")
        port = wire.ok("read_output", handle=first, wait=30, until="output").split("port ")[1].split()[0]
        assert "request_access" in wire.error("read_text_file", path=str(note))
        denied = wire.call("run_command", command=f"cat {note}")
        assert "canary" not in text_of(denied) and "request_access" in text_of(denied)

        world.grant(wire, path=world.other)
        assert wire.ok("read_text_file", path=str(note)) == "canary"
        assert run(wire, f"cat {note} $TMPDIR/t ~/h; pwd")["stdout"] == f"canarykept\nkept\n{world.project}\n"
        assert "early" in run(wire, f"curl -s http://127.0.0.1:{port}/")["stdout"]
        assert run(wire, f"echo x > {note}")["exit_code"] != 0
        assert "read-only" in wire.error("write_file", path=str(note), content="x")
        assert run(wire, f"curl -s http://{site}/")["stdout"] != "hello"
        second = start(wire, "read; echo second")

        world.grant(wire, host=site)
        world.grant(wire, path=world.other, write=True)
        assert run(wire, f"curl -s http://{site}/")["stdout"] == "hello"
        assert run(wire, f"echo x > {world.other}/new")["exit_code"] == 0
        eventually(lambda: workers(wire) == 3)
        for handle, word in ((first, "first"), (second, "second")):
            wire.ok("send_input", handle=handle, text="\n")
            output = wire.ok("read_output", handle=handle, wait=30)
            assert word in output and "canary" not in output
        eventually(lambda: workers(wire) == 2)
        assert "No job has that handle" in wire.error("read_output", handle=second)

        assert "committed" in wire.ok("get_operation", operation_id="one")
        wire.ok("undo_change")
        wire.ok("undo_change")
        assert not (world.other / "new").exists() and not (world.project / "early").exists()
        everyone = psutil.Process(wire.process.pid).children(recursive=True)
    assert not psutil.wait_procs(everyone, 20)[1]
    entries = [each for each in map(json.loads, log.read_text().splitlines()) if each["tool"] == "request_access"]
    assert [(each["event"], each["effect"], each["resource"]) for each in entries] == [
        (event, effect, str(resource))
        for effect, resource in (("read", world.other), ("connect", site), ("write", world.other))
        for event in ("request", "grant")
    ]
    assert f'grant read {world.other}  by "terminal"' in world.safemcp("log", "show", log).stdout


def test_tools_appear_and_relative_paths_stay(world):
    (world.project / "note").write_text("project")
    with world.wire("safemcp-filesystem", "--read-only", world.project, "--ask") as wire:
        assert "write_file" not in wire.tools()
        assert "request_access" in wire.error("write_file", path=str(world.other / "new"), content="x")
        world.grant(wire, path=world.other, write=True)
        assert "write_file" in wire.tools()
        assert [each["method"] for each in wire.notifications] == ["notifications/tools/list_changed"]
        wire.ok("write_file", path=str(world.other / "new"), content="x")
        assert wire.ok("read_text_file", path="note") == "project"
        assert "read-only" in wire.error("write_file", path="note", content="x")
        assert "allowed already" in wire.ok("request_access", path=str(world.other / "new"), reason="r")
        assert "uses the network" in wire.error("request_access", host="example.org", reason="r")


@pytest.mark.parametrize("roots_decide", [False, True])
def test_a_grant_holds_beside_the_clients_roots(world, roots_decide):
    (world.project / "note").write_text("project")
    directories = [] if roots_decide else [world.project]
    with world.wire("safemcp-filesystem", *directories, "--ask", roots=[world.project.as_uri()]) as wire:
        wire.error("read_text_file", path=str(world.other / "note"))
        world.grant(wire, path=world.other)
        assert wire.ok("read_text_file", path=str(world.other / "note")) == "canary"
        assert wire.ok("read_text_file", path="note") == "project"


def test_what_is_granted_is_what_was_shown(world):
    link, secret = world.project / "link", world.home / "code/secret"
    secret.mkdir()
    (secret / "note").write_text("secret")
    link.symlink_to(world.other)
    with world.wire("safemcp-filesystem", world.project, "--ask") as wire:
        id = world.ask(wire, path="link")
        assert f"read '{world.other}'" in world.safemcp("approve").stdout
        link.unlink()
        link.symlink_to(secret)
        assert world.safemcp("approve", id).returncode == 0
        assert wire.ok("read_text_file", path=str(world.other / "note")) == "canary"
        wire.error("read_text_file", path="link/note")

        id = world.ask(wire, path=world.other, write=True)
        world.other.rename(world.home / "moved")
        world.other.symlink_to(secret)
        done = world.safemcp("approve", id)
        assert done.returncode == 1 and "no longer what was shown" in done.stderr
        world.grant(wire, path=world.home / "moved")  # a new worker, which must not follow the link either
        wire.error("read_text_file", path=str(secret / "note"))
        wire.error("read_text_file", path=str(world.other / "note"))


def test_requests_are_bounded_and_end_with_their_server(world):
    for number in range(17):
        (world.other / str(number)).mkdir()
    with world.wire("safemcp-filesystem", world.project, "--ask") as wire:
        ids = [world.ask(wire, path=world.other / str(number)) for number in range(17)]
        assert world.ask(wire, path=world.other / "16") == ids[-1]
        listed = world.safemcp("approve").stdout
        assert [id in listed for id in ids] == [False] + 16 * [True]
        wire.process.kill()
        wire.process.wait()
    done = world.safemcp("approve", ids[-1])
    assert done.returncode == 1 and "No request" in done.stderr
    assert not os.listdir(world.home / ".local/state/safemcp/.safemcp-approval")


@pytest.mark.parametrize("state", [".local/state", "state"])
@pytest.mark.parametrize("flags", [[], ["--unprotect", "**"]], ids=["names", "unprotected"])
def test_no_server_that_holds_the_home_can_approve(world, layers, state, flags):
    world.env["XDG_STATE_HOME"] = str(world.home / state)
    with world.wire("safemcp-filesystem", world.project, "--ask") as asker:
        id = world.ask(asker, path=world.other)
        file = world.home / state / "safemcp/.safemcp-approval" / id
        before = file.read_text()
        with world.wire("safemcp", "serve", world.home, *layers, *flags) as wire:
            wire.error("read_text_file", path=str(file))
            wire.error("write_file", path=str(file), content="x")
            for command in (
                f"cat {file}",
                f"echo x >> {file}",
                f"HOME={world.home} XDG_STATE_HOME={world.home / state} {script('safemcp')} approve {id}",
            ):
                assert run(wire, command)["exit_code"] != 0, command
        assert file.read_text() == before
        asker.error("read_text_file", path=str(world.other / "note"))
        assert world.safemcp("approve", id).returncode == 0


def test_at_a_terminal_the_person_sees_it_first(world):
    with world.wire("safemcp-filesystem", world.project, "--ask") as wire:
        id = world.ask(wire, path=world.other)
        keyboard, terminal = os.openpty()
        for answer, status in ((b"\n", 1), (b"y\n", 0)):
            wire.error("read_text_file", path=str(world.other / "note"))
            os.write(keyboard, answer)
            assert world.safemcp("approve", id, stdin=terminal).returncode == status
        os.close(keyboard)
        os.close(terminal)
        assert wire.ok("read_text_file", path=str(world.other / "note")) == "canary"


def test_a_worker_that_dies_is_replaced_with_its_grants(world, layers):
    with world.wire("safemcp-shell", world.project, "--ask", *layers) as wire:
        world.grant(wire, path=world.other)
        [spawner] = psutil.Process(wire.process.pid).children()
        family = spawner.children(recursive=True)
        for worker in spawner.children():
            worker.kill()
        eventually(lambda: all(gone(each.pid) for each in family))
        assert run(wire, f"cat {world.other}/note")["stdout"] == "canary"


def test_commands_go_on_when_an_approved_directory_is_removed(world, layers):
    with world.wire("safemcp", "serve", world.project, "--ask", *layers) as wire:
        world.grant(wire, path=world.other, write=True)
        world.other.rename(world.home / "moved")
        world.other.symlink_to(world.home / "moved")
        assert run(wire, f"cat {world.other}/note || echo still here")["stdout"] == "still here\n"
        assert "lapsed" in wire.stderr


def test_without_the_flag_there_is_no_such_tool(world):
    with world.wire("safemcp-filesystem", world.project) as wire:
        assert "request_access" not in wire.tools()
        assert "request_access" not in wire.error("read_text_file", path=str(world.other / "note"))
