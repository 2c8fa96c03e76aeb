"""What is particular to a supervisor that starts command after command from a confined thread."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from safemcp import Commands
from waiting import eventually

pytestmark = [pytest.mark.also_as_root, pytest.mark.parametrize("column", ["plain-resident"], indirect=True)]

# Prints each way in which it could touch its parent's other thread, whose id it reads from stdin.
REACH = """
import ctypes, os
parent, libc = os.getppid(), ctypes.CDLL(None, use_errno=True)
print(parent, flush=True)
thread = int(input())

def check(result):
    if result:
        raise OSError

ways = {
    "kill": lambda: os.kill(thread, 0),
    "tgkill": lambda: check(libc.tgkill(parent, thread, 0)),
    "pidfd": lambda: check(libc.syscall(424, libc.syscall(434, parent, 0), 0, None, 0)),
    "status": lambda: open(f"/proc/{thread}/status").close(),
    "environ": lambda: open(f"/proc/{thread}/environ").close(),
    "descriptor": lambda: os.readlink(f"/proc/{thread}/fd/0"),
}
for name, way in ways.items():
    try:
        way()
        print(name)
    except OSError:
        pass
"""


def status(pid):
    return dict(line.split(":\t") for line in Path(f"/proc/{pid}/status").read_text().splitlines() if ":\t" in line)


def test_the_thread_that_starts_a_command_is_out_of_its_reach(sh):
    job = sh.sandbox.start([sys.executable, "-c", REACH])
    supervisor = int(eventually(lambda: job.read().stdout))
    (thread,) = set(map(int, os.listdir(f"/proc/{supervisor}/task"))) - {supervisor}
    assert (status(supervisor)["Seccomp_filters"] != status(thread)["Seccomp_filters"], job.running) == (True, True)
    job.send(b"%d\n" % thread, close=True)
    job.wait()
    result = job.read()
    assert (result.exit_code, result.stdout.split()) == (0, [])
    free = subprocess.run([sys.executable, "-c", REACH], input=b"%d\n" % os.getpid(), capture_output=True)
    assert free.stdout.split()[1:] == b"kill tgkill pidfd status environ descriptor".split()


def test_a_command_starts_with_no_privilege_and_plain_signals(sh):
    job = sh.sandbox.start(["sh", "-c", "echo $$; exec cat"])
    pid = int(eventually(lambda: job.read().stdout))
    found = eventually(lambda: (now := status(pid))["Name"] == "cat" and now)
    assert {int(found[name], 16) for name in ("CapPrm", "CapEff", "CapAmb", "SigBlk", "SigIgn")} == {0}
    assert (found["NoNewPrivs"], found["Seccomp"], os.getsid(pid)) == ("1", "2", pid)
    job.stop()


def test_one_command_leaves_nothing_to_the_next(sh, work):
    (work / "sub").mkdir()
    parents = []
    for _ in range(20):
        parents.append(sh.ok("umask 777; ulimit -n 20; echo $PPID", cwd="sub", env={"FIRST": "1"}))
        parent, seen = sh.ok('echo $PPID; echo "$(pwd -P) $FIRST"; touch new; test -r new; rm new').split("\n")
        assert seen == str(work)
        if parent == parents[-1]:
            break
    else:
        pytest.fail("no supervisor served two commands")
    assert sh.refuses("touch new", read_only=True)
    assert not (work / "new").exists()


def test_a_program_that_cannot_run_is_a_result(sh, work):
    missing, directory = sh.sandbox.run(["no-such-program"]), sh.sandbox.run([work])
    assert (missing.exit_code, missing.stderr) == (127, b"no-such-program: command not found\n")
    assert (directory.exit_code, sh.ok("echo next")) == (126, "next")


def test_limits_hold_for_each_command(make, work):
    sh = make(commands=Commands(max_processes=20, max_file_size=1 << 20))
    for script in ("head -c 2M /dev/zero > big", "for i in $(seq 40); do sleep 100 & done; wait") * 2:
        result = sh(script)
        assert (result.exit_code > 128, [denial.kind for denial in result.denials]) == (True, ["limit"])
    assert (work / "big").stat().st_size == 1 << 20
