"""`harden` in a real program, both where it stays in place and where Yama makes it fork."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import types

import psutil
import pytest

import loopback
from safemcp.core.linux.processes import only_ancestors_may_trace
from waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.also_as_root]

WAYS = {
    "in place": "",
    "below its supervisor": "import safemcp.core.linux.processes as p; p.only_ancestors_may_trace = lambda: True",
}


@pytest.fixture(params=WAYS)
def world(request, tmp_path):
    for name in ("work", "outside", "program", "tmp"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside/secret").write_text("canary")
    work, script = tmp_path / "work", tmp_path / "program/server.py"

    def start(body, policy="", *, hardened=True, before="", env=None):
        call = f"report = harden(Policy(write=[{str(work)!r}], {policy}))" if hardened else ""
        names = "Commands, ConfinementError, Policy, confine, harden"
        head = f"import os, subprocess, sys\nfrom safemcp import {names}\n{WAYS[request.param]}\n{before}\n{call}\n"
        script.write_text(head + textwrap.dedent(body))
        variables = os.environ | {"TMPDIR": str(tmp_path / "tmp")} | (env or {})
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, script], cwd=work, env=variables, text=True, **pipes)

    def run(*arguments, **options):
        with start(*arguments, **options) as process:
            out, err = process.communicate()
        return types.SimpleNamespace(out=out.strip(), err=err, code=process.returncode, pid=process.pid)

    yield types.SimpleNamespace(top=tmp_path, work=work, start=start, run=run, way=request.param)
    eventually(lambda: not os.listdir(tmp_path / "tmp"))


def test_it_changes_nothing_else(world):
    (world.top / "program/helper.py").write_text("value = 'sibling'")
    body = """
        import helper, multiprocessing, sqlite3, ssl, tempfile, threading, zoneinfo
        print(helper.value, os.getcwd(), os.environ["HOME"], os.environ["TOKEN"], os.getuid())
        print(subprocess.check_output("git init -q r; echo made > r/f; cat r/f", shell=True, text=True).strip())
        with multiprocessing.Pool(2) as pool:
            print(pool.map(abs, [-1, -2]))
        try:
            os.wait()
        except ChildProcessError:
            print("no children")
        sys.exit(7)
    """
    (world.top / "outside/.gitconfig").write_text("")
    env = {"TOKEN": "t", "HOME": str(world.top / "outside")}
    plain = world.run(body, hardened=False, env=env)
    subprocess.run(["rm", "-r", world.work / "r"], check=True)
    hardened = world.run(body, env=env)
    assert (hardened.out, hardened.code) == (plain.out, 7), hardened.err
    assert "safemcp:" not in hardened.err


def test_a_dotenv_file_stays_closed_and_the_remedy_works(world):
    dotenv = world.top / "program/.env"
    dotenv.write_text("KEY=canary")
    body = f"print(open({str(dotenv)!r}).read())"
    closed = world.run(body)
    assert closed.code and f"safemcp: {dotenv} cannot be read now" in closed.err
    granted = world.run(body, f"read=[{str(dotenv)!r}]")
    assert (granted.out, granted.err) == ("KEY=canary", "")


def test_a_denied_file_in_its_own_package_is_not_left_open(world):
    (package := world.top / "program/package").mkdir()
    (package / "__init__.py").touch()
    (key := package / "key.pem").write_text("canary")
    body = f"import package; print('imported'); print(open({str(key)!r}).read())"
    assert "canary" in world.run(body).out
    refused = world.run(body, f"deny=[{str(key)!r}]")
    assert not refused.out and f"add {package} to the policy's `read`" in refused.err
    judged = world.run(body, f"deny=[{str(key)!r}], read=[{str(package)!r}]", before="import package")
    assert judged.out == "imported" and "PermissionError" in judged.err


def test_the_process_id_stays_unless_yama_forbids_it(world):
    result = world.run("print(os.getpid())")
    assert (int(result.out) == result.pid) == (world.way == "in place" and not only_ancestors_may_trace())


def test_sqlite_can_sort_on_disk_and_the_directory_goes_afterwards(world):
    body = """
        import sqlite3, tempfile
        database = sqlite3.connect("a.db")
        database.executescript("pragma temp_store = file; pragma cache_size = 10; pragma journal_mode = wal")
        rows = "with recursive n(i) as (select 1 union all select i + 1 from n limit 30000)"
        print(len(database.execute(f"{rows} select randomblob(200) from n order by 1").fetchall()))
        print(tempfile.mkdtemp())
    """
    count, directory = world.run(body).out.split()
    assert count == "30000" and directory.startswith(str(world.top / "tmp"))


ESCAPES = {
    "read": "print(open('../outside/secret').read())",
    "a child reads": "subprocess.run(['cat', '../outside/secret'], check=True)",
    "beside the script": "print(open('../program/notes').read())",
    "denied name": "print(open('.env').read())",
    "write": "open('../outside/made', 'w').write('canary'); print('canary')",
    "protected name": "subprocess.run('echo canary > .envrc && cat .envrc', shell=True, check=True)",
    "chmod": "os.chmod('../outside/secret', 0o600); print('canary')",
    "signal": "os.kill(int(os.environ['TESTS']), 0); print('canary')",
    "environment": "open(f\"/proc/{os.environ['TESTS']}/environ\").read(); print('canary')",
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_what_works_unhardened_fails(world, escape):
    (world.work / ".env").write_text("canary")
    (world.top / "program/notes").write_text("canary")
    env = {"TESTS": str(os.getpid())}
    hardened = world.run(ESCAPES[escape], "deny=['.env']", env=env)
    assert (hardened.out, hardened.code) == ("", 1)
    assert (os.listdir(world.work), os.listdir(world.top / "outside")) == ([".env"], ["secret"])
    assert (world.top / "outside/secret").stat().st_mode & 0o044
    assert world.run(ESCAPES[escape], hardened=False, env=env).out == "canary"


def test_on_an_old_kernel_its_own_group_is_not_its_to_signal(world):
    """The client that started it is in there."""
    body = """
        os.kill(os.getpid(), 0)
        child = subprocess.Popen(["sleep", "30"], process_group=0)
        os.killpg(child.pid, 9)
        print(child.wait())
        os.kill(0, 0)
    """
    result = world.run(body, env={"SAFEMCP_MAX_LANDLOCK_ABI": "2"})
    assert (result.out, result.code) == ("-9", 1) and "os.kill(0, 0)" in result.err


def test_any_library_reaches_the_allowed_hosts_and_no_other(world):
    body = """
        import asyncio, socket, urllib.request
        for port in map(int, os.environ["PORTS"].split()):
            url = f"http://localhost:{port}/"
            for attempt in (
                lambda: urllib.request.urlopen(url).read(),
                lambda: socket.create_connection(("127.0.0.1", port)),
                lambda: subprocess.run(["curl", "-fs", "-o", "/dev/null", url], check=True),
            ):
                try:
                    print(bool(attempt()))
                except Exception:
                    print(False)
    """
    with loopback.web(lambda _: (200, {}, b"a")) as allowed, loopback.web(lambda _: (200, {}, b"b")) as other:
        result = world.run(body, f"hosts=[{allowed.host!r}]", env={"PORTS": f"{allowed.port} {other.port}"})
        assert (result.out.split(), other.connections) == (["True"] * 3 + ["False"] * 3, 0)
        assert f"--allow-host {other.host}" in result.err


def test_a_listener_is_reached_only_if_it_is_published(world):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        published, hidden = one.getsockname(), other.getsockname()
    body = f"""
        import socket
        listeners = [socket.create_server(address) for address in ({published}, {hidden})]
        print(flush=True)
        listeners[0].accept()[0].send(b"hi")
    """
    with world.start(body, f"commands=Commands(publish=[{published[1]}])") as process:
        process.stdout.readline()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(hidden)
        with socket.create_connection(published) as stream:
            assert stream.recv(9) == b"hi"
        assert f"publish=[{hidden[1]}]" in process.communicate()[1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_it_and_all_of_its_helpers(world, number):
    marker = {"MARKER": str(world.top)}

    def left():
        everyone = psutil.process_iter(["environ", "status"])
        alive = (each for each in everyone if each.info["status"] != psutil.STATUS_ZOMBIE)
        return [each for each in alive if marker.items() <= (each.info["environ"] or {}).items()]

    with world.start("print(flush=True); input()", env=marker) as process:
        process.stdout.readline()
        assert left()
        process.send_signal(number)
        assert process.wait() == -number
        assert process.stdout.read() == ""
        eventually(lambda: not left())


def test_closing_stdout_tells_the_client(world):
    with world.start("os.close(1); input()") as process:
        assert process.stdout.read() == ""
        process.communicate("\n")


def test_the_report_says_what_is_enforced(world):
    result = world.run("print(report)", "deny=['.env'], hosts=['example.org']")
    lines = {line.split()[0]: line for line in result.out.splitlines()}
    assert "enforced" in lines["deny"] and "only example.org" in lines["network"]


@pytest.mark.parametrize("world", ["in place"], indirect=True)
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("harden(Policy(tools=['a']))", "does not see tool calls"),
        ("harden(Policy(undo=True))", "`undo`"),
        ("harden(Policy(commands=Commands(max_memory=1 << 30)))", "`max_memory`"),
        ("harden(Policy(commands=Commands(runtime='gvisor')))", "gvisor"),
        ("harden(Policy(without=['broker']))", "write broker"),
        ("threading.Thread(target=input, daemon=True).start(); harden(Policy())", "before starting threads"),
        ("confine(Policy(hosts=['example.org']))", "Use harden()"),
    ],
)
def test_what_cannot_be_enforced_is_refused_and_changes_nothing(world, call, cause):
    body = f"""
        import threading
        try:
            {call}
        except ConfinementError as error:
            print(error, open("../outside/secret").read(), flush=True)
        os._exit(0)
    """
    with world.start(body, hardened=False) as process:
        out = process.stdout.read()
        process.communicate()
    assert cause in out and out.endswith("canary\n")


def test_a_server_that_connects_is_otherwise_confined_as_ever(world):
    body = """
        import socket, tempfile, urllib.request
        print(urllib.request.urlopen(os.environ["URL"]).read().decode())
        tempfile.TemporaryFile()
        for escape in (
            lambda: open("../outside/secret"),
            lambda: subprocess.run(["true"]),
            lambda: socket.create_connection(("127.0.0.1", int(os.environ["OTHER"]))),
        ):
            try:
                escape()
            except OSError:
                print("refused")
    """
    with loopback.web(lambda _: (200, {}, b"a")) as allowed, loopback.tcp(loopback.echo) as other:
        before = "from safemcp.core.sandbox.in_place.network import confine_with_hosts\n"
        before += f"confine_with_hosts(Policy(write=['.'], hosts=[{allowed.host!r}]))"
        result = world.run(body, hardened=False, before=before, env={"URL": allowed.url, "OTHER": str(other.port)})
        assert (result.out.split(), other.connections) == (["a", *["refused"] * 3], 0), result.err
