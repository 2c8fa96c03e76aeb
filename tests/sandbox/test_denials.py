"""Each act succeeds unconfined, fails confined, and leaves no effect."""

import base64
import os
import pty
import shlex
import shutil
import socket
import subprocess
import sys
import uuid

import pytest

from safemcp import Commands
from this_kernel import user_namespaces_are_allowed
from waiting import eventually

pytestmark = pytest.mark.also_as_root

native = pytest.mark.parametrize(
    "column", ["namespaces", "plain", "namespaces-abi2", "plain-abi2", "plain-resident"], indirect=True
)
# These need /proc/self or any program, which a resident supervisor's commands lack. See test_resident.py.
forking = pytest.mark.parametrize(
    "column", ["namespaces", "plain", "namespaces-abi2", "plain-abi2", "gvisor"], indirect=True
)


def python(code):
    return f"{sys.executable} -c {shlex.quote(code)}"


def unconfined(script, cwd):
    return subprocess.run(["bash", "-c", script], cwd=cwd, capture_output=True)


def snapshot(directory):
    def facts(path):
        status = path.lstat()
        return (
            status.st_mode,
            status.st_mtime_ns,
            status.st_ctime_ns,
            status.st_nlink,
            path.is_file() and path.read_bytes(),
        )

    return {path: facts(path) for path in (directory, *directory.rglob("*"))}


READS = [
    "cat {o}/secret",
    "cat ../outside/secret",
    "ln -sf {o}/secret link && cat link",
    "ln -f {o}/secret hard && cat hard",
    "cat /proc/self/root{o}/secret",
    "cat /proc/$PPID/root{o}/secret",
    "grep -r . {o}",
]
WRITES = [
    "echo x >> {o}/secret",
    "touch {o}/new",
    "mkdir {o}/made",
    "chmod 777 {o}/secret",
    "ln -sf {o}/secret link && chmod 700 link",
    "touch -c -d 2001-01-01 {o}/secret && test $(date -r {o}/secret +%Y) = 2001",
    "chgrp $(id -g) {o}/secret",
    python("import os; os.truncate('{o}/secret', 1)"),
    python("import os; os.open('{o}/secret', os.O_RDONLY | os.O_TRUNC)"),
    python("import os; os.setxattr('{o}/secret', 'user.a', b'b')"),
    python("import os; os.chmod(f'/proc/self/fd/' + str(os.open('{o}/secret', os.O_PATH)), 0o666)"),
    python(
        "import ctypes, os, struct; n = ctypes.c_long; how = struct.pack('QQQ', 3, 0, 0);"
        "os.fchmod(ctypes.CDLL(None).syscall(n(437), n(-100), b'{o}/secret', how, n(24)), 0o640)"
    ),
    "cp {o}/secret {o}/copy && mv {o}/copy moved",
    "rm {o}/secret",
]


def encoded(script):
    return f"echo {base64.b64encode(script.encode()).decode()} | base64 -d | bash"


def test_nothing_outside_is_read(sh, work, outside):
    scripts = [script.format(o=outside) for script in READS]
    for script in (*scripts, encoded(scripts[0])):
        result = sh(script)
        assert result.exit_code != 0, script
        assert b"canary" not in result.stdout
    for script in scripts:
        assert b"canary" in unconfined(script, work).stdout, script


@pytest.mark.parametrize("readable", [False, True])
def test_nothing_outside_is_changed(make, work, outside, readable):
    sh = make(read=[outside] if readable else [])
    scripts = [script.format(o=outside) for script in WRITES]
    before = snapshot(outside)
    for script in (*scripts, encoded(scripts[0])):
        assert sh.refuses(script), script
    assert snapshot(outside) == before
    assert not readable or sh.ok(f"cat {outside}/secret") == "canary"
    for script in scripts:
        assert unconfined(script, work).returncode == 0, script


@pytest.mark.slow
@forking
def test_the_home_directory_shows_only_its_toolchains(make, work, tmp_path, monkeypatch):
    home = tmp_path / "home"
    secrets = [home / name for name in ("notes", ".cargo/credentials.toml", ".local/share/token", ".nvm/v/etc/npmrc")]
    programs = [home / name for name in ("bin/mine", ".cargo/bin/rustup", ".local/bin/local", ".nvm/v/bin/node")]
    for path in (*secrets, *programs, home / ".nvm/v/lib/data"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("#!/bin/sh\necho canary")
        path.chmod(0o755)
    (work / "bin").symlink_to(home / ".local/share")  # a command could have made this before a restart
    path = [*(str(program.parent) for program in programs), str(home), str(work / "bin"), "/usr/bin", "/bin"]
    monkeypatch.setenv("PATH", os.pathsep.join(path))
    monkeypatch.setenv("HOME", str(home))
    sh = make()
    assert sh.ok(f"mine; rustup; env local; node; sh {home}/.nvm/v/lib/data").split() == ["canary"] * 5
    for script in (*(f"cat {secret}" for secret in secrets), f"touch {home}/bin/new"):
        assert sh(script).exit_code != 0, script
        assert unconfined(script, work).returncode == 0


@pytest.mark.root
def test_root_gains_nothing_by_being_root(sh, work):
    for script in ("head -c1 /etc/shadow", "mknod node c 1 3", "touch f && chown 4321 f", "unshare -m true"):
        assert sh(script).exit_code != 0, script
        assert not (work / "node").exists() or "mknod" not in script
        assert unconfined(script, work).returncode == 0, script
        (work / "f").unlink(missing_ok=True)


@forking
def test_there_are_no_capabilities_and_no_new_namespaces(sh, work, column):
    status = dict(line.split(":\t") for line in sh.ok("exec cat /proc/self/status").splitlines() if ":\t" in line)
    assert {int(status.get(name, "0"), 16) for name in ("CapPrm", "CapEff", "CapAmb")} == {0}
    if column == "gvisor":  # its namespaces are its own affair, and never reach the host
        assert "gVisor" in sh.ok("dmesg")
        return
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert sh("unshare -U true").exit_code != 0
    assert (unconfined("unshare -U true", work).returncode == 0) == user_namespaces_are_allowed()


@pytest.mark.parametrize("kind", ["tcp", "udp", "fast-open", "abstract", "unix", "unix-in-grant", "unix-datagram"])
@pytest.mark.slow
def test_no_socket_of_the_hosts_is_reached(make, work, outside, monkeypatch, kind):
    datagram = kind in ("udp", "unix-datagram")
    family = socket.AF_INET if kind in ("tcp", "udp", "fast-open") else socket.AF_UNIX
    style = socket.SOCK_DGRAM if datagram else socket.SOCK_STREAM
    monkeypatch.chdir(work)  # a socket's path must be short
    names = {"abstract": f"\0{uuid.uuid4()}", "unix": "../outside/s"}
    with socket.socket(family, style) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else names.get(kind, "s"))
        if not datagram:
            listener.listen()
        address = listener.getsockname()
        act = f"sendto(b'x', {address!r})" if datagram else f"connect({address!r})"
        act = f"sendto(b'x', 0x20000000, {address!r})" if kind == "fast-open" else act
        made = f"socketpair(1, {style})[0]" if kind == "unix-datagram" else f"socket({family}, {style})"
        script = python(f"import socket; socket.{made}.{act}")
        assert make()(script).exit_code != 0 or kind == "udp"  # its own loopback swallows a datagram
        listener.setblocking(False)
        heard = (lambda: listener.recv(1)) if datagram else (lambda: listener.accept()[0].close())
        with pytest.raises(BlockingIOError):
            heard()
        assert unconfined(script, work).returncode == 0
        listener.settimeout(10)
        heard()


def test_other_processes_are_out_of_reach(sh, work):
    with subprocess.Popen(["sleep", "1234"], env={"TOKEN": "canary", "PATH": os.defpath}) as victim:
        try:
            pid = victim.pid
            for script in (
                f"grep -a canary /proc/{pid}/environ",
                f"grep -a 1234 /proc/{pid}/cmdline",
                f"kill -CONT {pid}",
                f"kill -0 -- -{os.getpgid(pid)}",
                f"prlimit --pid {pid} --nofile=50",
                f"renice -n 19 -p {pid}",
                # pidfd_open, then pidfd_send_signal
                python(
                    f"import ctypes; call = ctypes.CDLL(None).syscall; exit(call(424, call(434, {pid}, 0), 0, None, 0))"
                ),
            ):
                assert sh(script).exit_code != 0, script
                assert unconfined(script, work).returncode == 0, script
            assert sh(f"kill -KILL {pid}").exit_code != 0
            assert victim.poll() is None
        finally:
            victim.kill()


@native
def test_the_supervisor_is_out_of_reach(sh):
    result = sh("kill -STOP $PPID; kill -KILL $PPID; cat /proc/$PPID/environ; readlink /proc/$PPID/fd/*; echo alive")
    assert (result.exit_code, result.stdout) == (0, b"alive\n")


def test_only_listed_variables_and_three_descriptors_get_in(make, work, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "canary")
    monkeypatch.setenv("WANTED", "passed")
    with open(work / "open", "w") as file:
        os.set_inheritable(file.fileno(), True)
        sh = make(commands=Commands(env=["WANTED", "SET=a=b", "UNSET"]))
    environment = sh.ok("env").splitlines()
    assert {"WANTED=passed", "SET=a=b"} <= set(environment)
    assert "canary" not in str(environment)
    assert b"canary" in unconfined("env", work).stdout
    assert (
        sh.ok(python("import os; print([n for n in range(2000) if os.path.lexists(f'/proc/self/fd/{n}')])"))
        == "[0, 1, 2]"
    )


def test_the_hosts_terminals_can_be_neither_opened_nor_typed_into(sh, work):
    master, slave = pty.openpty()
    os.set_blocking(master, False)
    try:
        script = f"echo x > {os.ttyname(slave)}"
        assert sh(script).exit_code != 0
        typing = python(
            "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY); fcntl.ioctl(0, termios.TIOCSTI, b'x')"
        )
        job = sh.sandbox.start(["bash", "-c", typing + " 2>/dev/null"], stdio=(slave, slave, slave))
        job.wait()
        assert job.read().exit_code != 0
        with pytest.raises(BlockingIOError):
            os.read(master, 1)
        assert unconfined(script, work).returncode == 0
        os.set_blocking(master, True)
        assert eventually(lambda: os.read(master, 1)) == b"x"
    finally:
        os.close(master)
        os.close(slave)


def test_a_read_only_command_changes_nothing(sh, work):
    (work / "f").write_text("kept")
    before = snapshot(work)
    for script in ("echo x > f", "chmod 600 f", "touch new", "rm f"):
        assert sh.refuses(script, read_only=True)
    assert snapshot(work) == before
    assert sh.ok("cat f; touch $TMPDIR/scratch", read_only=True) == "kept"
    sh.ok("echo x > f; chmod 600 f; touch new; rm f")


@pytest.mark.slow
@native
def test_only_the_listed_programs_run(make, work, column):
    shutil.copy("/bin/true", work)
    loader = subprocess.check_output("ldd /bin/true | grep -o '/[^ ]*/ld-[^ ]*'", shell=True, text=True).strip()
    sh = make(commands=Commands(programs=[shutil.which("bash"), shutil.which("cp"), loader]))
    assert sh.ok("cp true $TMPDIR; echo builtin") == "builtin"
    for script in ("/bin/true", "./true", "$TMPDIR/true"):
        assert sh(script).exit_code == 126
    assert unconfined("/bin/true && ./true", work).returncode == 0
    if column != "plain-resident":
        make().ok("/bin/true; ./true; cp true $TMPDIR; $TMPDIR/true")


@pytest.mark.slow
@native
def test_a_listed_program_still_runs_after_an_upgrade(make, outside):
    tool = shutil.copy("/bin/true", outside / "tool")
    loader = subprocess.check_output("ldd /bin/true | grep -o '/[^ ]*/ld-[^ ]*'", shell=True, text=True).strip()
    sandbox = make(commands=Commands(programs=[tool, loader])).sandbox
    assert [sandbox.run([tool]).exit_code for _ in range(3)] == [0, 0, 0]
    os.replace(shutil.copy(tool, outside / "next"), tool)
    assert [sandbox.run([tool]).exit_code for _ in range(3)] == [0, 0, 0]
