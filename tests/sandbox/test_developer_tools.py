"""Terminals, debuggers and sanitizers work on a command's own processes, and on nothing else."""

import os
import subprocess
import sys

import psutil
import pytest

from safemcp import Commands
from waiting import eventually, started_with

pytestmark = pytest.mark.slow

on_any_host = pytest.mark.parametrize("column", ["namespaces", "plain", "plain-abi2"], indirect=True)

PROGRAM = """
#include <stdlib.h>
int twice(int number) { return 2 * number; }
int main(int count, char **words) {
    char *bytes = malloc(4);
    if (count == 2) bytes[4] = 1;
    if (count == 3) bytes = 0;
    free(bytes);
    return twice(21) - 42;
}
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("programs")
    (directory / "a.c").write_text(PROGRAM)
    subprocess.run(
        "gcc -g a.c -o plain; gcc -g -fsanitize=address a.c -o checked", shell=True, cwd=directory, check=True
    )
    return directory


@pytest.mark.parametrize("column", ["namespaces", "plain", "plain-resident", "plain-no-broker"], indirect=True)
def test_a_terminal_is_the_commands_own(sh):
    script = "test -t 0 -a -t 1 -a -t 2; stty size </dev/tty; echo $TERM >/dev/stderr; read -r line; echo [$line]; cat"
    result = sh(f"set -e; {script}", tty=True, stdin=b"typed\n")
    assert (result.exit_code, result.stderr, result.denials) == (0, b"", ())
    assert result.stdout.replace(b"typed\r\n", b"") == b"50 160\r\nxterm\r\n[typed]\r\n"
    assert sh("test -t 0").exit_code == 1


@on_any_host
def test_a_terminal_loses_no_output_and_takes_control_c(sh):
    assert sh("seq 50000", tty=True).stdout.split() == [b"%d" % number for number in range(1, 50001)]
    job = sh.sandbox.start(["sh", "-c", "echo ready; exec sleep 100"], tty=True)
    eventually(lambda: job.read().stdout)
    job.send(b"\x03")
    assert job.wait(30) and job.read().exit_code == 130


@on_any_host
def test_gdb_and_strace(make, programs):
    sh = make(read=[programs])
    result = sh(f"gdb -batch -ex 'break twice' -ex run -ex 'print number' -ex continue {programs}/plain")
    assert b"$1 = 21" in result.stdout and b"exited normally" in result.stdout, result
    assert result.denials == ()
    assert 'openat(AT_FDCWD, "made", O_WRONLY' in sh.ok("strace -f -e openat sh -c 'touch made' 2>&1")


@pytest.mark.parametrize("column", ["plain"], indirect=True)
def test_a_debugger_inside_a_script_is_told_what_it_needs(make, programs, work):
    (work / "script").write_text(f"gdb -batch -ex 'break twice' -ex run {programs}/plain")
    sh = make(read=[programs])
    assert "Name the debugger" in sh("sh script").denials[0].message
    assert b"number=21" in sh("sh script", tty=True).stdout.replace(b"\x1b[36m", b"").replace(b"\x1b[m", b"")


@on_any_host
def test_address_sanitizer_under_the_default_memory_limit(make, programs):
    sh = make(read=[programs])
    assert sh.ok(f"{programs}/checked 2>&1; true") == ""
    assert "heap-buffer-overflow" in sh.ok(f"{programs}/checked x 2>&1 || true")
    leak = sh.ok(f"{programs}/checked x y 2>&1 || true")
    assert "detected memory leaks" in leak and "a.c:5" in leak


@on_any_host
def test_lifting_the_limit_for_one_process_leaves_the_count(make):
    sh = make(commands=Commands(max_memory=200 << 20))
    result = sh("ulimit -d unlimited; python3 -c 'import time; data = b\"x\" * (400 << 20); time.sleep(30)'")
    assert (result.exit_code, [denial.target for denial in result.denials]) == (137, ["memory"])


ATTACH = """
import ctypes, sys
libc = ctypes.CDLL(None)
SEIZE, buffer = 0x4206, ctypes.create_string_buffer(1)
vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), 1)
for pid in map(int, sys.argv[1:]):
    if libc.ptrace(SEIZE, pid, 0, 0) == 0 or libc.process_vm_readv(pid, vector, 1, vector, 1, 0) >= 0:
        print(pid)
"""
WILLING = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1)); print(flush=True); input()"


@pytest.mark.parametrize(
    "column", ["namespaces", "plain", "plain-abi2", "plain-resident", "plain-no-broker"], indirect=True
)
def test_nothing_else_can_be_attached_to(sh):
    """Not the supervisor or any other helper, another command, or a process of the user's that would allow it."""
    with subprocess.Popen([sys.executable, "-c", WILLING], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as users:
        users.stdout.readline()
        assert int(subprocess.check_output([sys.executable, "-c", ATTACH, str(users.pid)])) == users.pid
        other = sh.sandbox.start([sys.executable, "-c", WILLING])
        eventually(lambda: other.read().stdout)
        ours = [child.pid for child in psutil.Process().children(recursive=True)]
        script = f'"$0" -c "$1" $PPID {" ".join(map(str, ours))}'
        result = sh.sandbox.run(["bash", "-c", script, sys.executable, ATTACH])
        assert (result.exit_code, result.stdout, other.running) == (0, b"", True)
        users.communicate(b"\n")


@pytest.mark.parametrize("column", ["plain"], indirect=True)
def test_where_a_tracer_would_be_unsafe_it_is_refused_with_the_reason(make):
    result = make(commands=Commands(programs=["/usr/bin", "/usr/lib"], max_memory=None))("strace true")
    assert result.exit_code == 1 and "shares a Landlock domain" in result.denials[0].message


HOLD_THE_EXIT = """
import ctypes, os, time
libc = ctypes.CDLL(None)
libc.prctl(0x59616D61, ctypes.c_long(-1))
first = os.getpid()
if os.fork() == 0:
    os.setsid()
    print(libc.ptrace(0x4206, first, 0, 0), flush=True)
time.sleep(100)
"""


@on_any_host
def test_a_tracer_cannot_keep_its_command_alive(sh):
    marker = f"marker-{os.getpid()}"
    result = sh.sandbox.run([sys.executable, "-c", HOLD_THE_EXIT, marker], timeout=2)
    assert (result.stdout, result.timed_out) == (b"0\n", True)
    assert not started_with(marker)


@on_any_host
def test_a_traced_command_meets_the_same_walls(sh, work, outside):
    result = sh(f"strace -f -o /dev/null sh -c 'echo >.envrc; cat {outside}/secret'")
    assert (os.listdir(work), result.stdout) == ([], b"")
    assert [denial.target for denial in result.denials] == [f"{work}/.envrc"]
