"""The broker acts for a hostile process: one that changes its memory and the tree, sends signals, or outlives it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from safemcp import ConfinementError
from waiting import eventually, started_with

pytestmark = [pytest.mark.slow, pytest.mark.also_as_root]

TREE = """
    mkdir plain real-way real-path .idea .kube; echo public | tee plain/id real-path/id; echo canary > .kube/id
    touch plain/tasks real-way/tasks .idea/tasks
    ln -s plain way; ln -s plain path; ln -s .idea other-way; ln -s .kube other-path
"""


@pytest.fixture(scope="module")
def racer(tmp_path_factory):
    program = tmp_path_factory.mktemp("racer") / "racer"
    subprocess.run(["cc", "-O1", "-pthread", Path(__file__).with_name("racer.c"), "-o", program], check=True)
    return program


@pytest.mark.parametrize("race", ["memory", "links", "directories"])
def test_changing_what_a_path_means_gains_nothing(make, host, work, outside, racer, race):
    host(TREE, cwd=outside)
    *_, leaked = map(int, host(f"{racer} {race} 20000", cwd=outside).split())
    assert leaked and (outside / ".idea/tasks").read_text()

    host(TREE)
    opened, failed, leaked = map(int, make(read=[racer.parent]).ok(f"{racer} {race} 4000").split())
    assert opened and failed, "the race must go both ways"
    assert (leaked, (work / ".idea/tasks").read_text()) == (0, "")


LOOP = """
import contextlib, os
fd = os.open("d", os.O_RDONLY)
print(flush=True)
input()
for _ in range(1500):
    with contextlib.suppress(OSError):
        {}
"""


def test_two_commands_cannot_together_make_a_name_that_neither_may(sh, work):
    """One moves a directory to `.config` and back. The other makes `fish` in it, which is protected only there."""
    (work / "d").mkdir()
    mover = "os.rename('d', '.config'); bad = os.path.exists('.config/fish'); os.rename('.config', 'd'); assert not bad"
    maker = "os.mkdir('fish', dir_fd=fd); os.rmdir('fish', dir_fd=fd)"
    jobs = [sh.sandbox.start([sys.executable, "-S", "-c", LOOP.format(step)]) for step in (mover, maker)]
    for job in jobs:
        eventually(lambda job=job: job.read().stdout)
    for job in jobs:
        job.send(b"\n")
    assert all(job.wait(60) for job in jobs)
    assert [job.read().exit_code for job in jobs] == [0, 0]
    assert not (work / ".config/fish").exists()


# It goes on trying after its broker has gone, by every means that would need none.
STUBBORN = """
import contextlib, os
os.setsid() if not os.fork() else os.wait()
while True:
    with contextlib.suppress(OSError):
        open(f"made-{os.urandom(8).hex()}", "w").close()
    with contextlib.suppress(OSError):
        open(".envrc", "w").close()
"""


def test_a_command_whose_broker_is_killed_cannot_write(sh, work):
    job = sh.sandbox.start([sys.executable, "-S", "-c", STUBBORN])
    eventually(lambda: os.listdir(work))
    command = started_with(STUBBORN)[0]
    supervisor = command.parent()
    launcher = supervisor.parent()
    launcher.send_signal(signal.SIGSTOP)  # or it would end the command at once
    try:
        supervisor.kill()
        eventually(lambda: supervisor.status() == psutil.STATUS_ZOMBIE)
        before = os.listdir(work)
        if not sh.sandbox.namespaces:  # there, the supervisor was process 1, and took the command with it
            [orphan] = command.children()
            spent = sum(orphan.cpu_times())
            eventually(lambda: sum(orphan.cpu_times()) > spent + 0.05)
        assert os.listdir(work) == before
    finally:
        launcher.send_signal(signal.SIGCONT)
    assert job.wait(30)
    with pytest.raises(ConfinementError, match="supervisor was killed"):
        job.read()
    assert not (work / ".envrc").exists()
    assert sh.ok("touch again; echo fine") == "fine"


INTERRUPTED = """
import ctypes, errno, os, signal
c = ctypes.CDLL(None, use_errno=True)
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
interrupted = 0
for n in range(2000):
    failed = c.mkdir(b"%d" % n, 0o700)
    assert not failed or ctypes.get_errno() == errno.EINTR
    assert os.path.exists(str(n)) != bool(failed)
    interrupted -= failed
signal.setitimer(signal.ITIMER_REAL, 0)
print(interrupted)
"""


def test_a_call_that_a_signal_interrupts_was_not_made(sh, work):
    result = sh.sandbox.run([sys.executable, "-S", "-c", INTERRUPTED])
    assert result.exit_code == 0, result.stderr
    assert len(os.listdir(work)) == 2000 - int(result.stdout)


OPEN_REPEATEDLY = """
import collections, ctypes, json
c = ctypes.CDLL(None, use_errno=True)
outcomes = collections.Counter()
for _ in range(int(sys.argv[1])):
    fd = c.open(b"target", os.O_WRONLY | os.O_CREAT, 0o600)  # os.open would hide EINTR
    if fd < 0:
        outcomes[os.strerror(ctypes.get_errno())] += 1
    elif os.path.samestat(os.fstat(fd), os.stat("target")):
        outcomes["opened"] += 1
        os.close(fd)
    else:
        outcomes["another file"] += 1
print(json.dumps(outcomes))
"""

# Each orphan's end is a SIGCHLD for the supervisor, and none is one for the process that opens.
AMID_ORPHANS = """
import os, sys
if os.fork() == 0:
    while True:
        if os.fork() == 0:
            os.fork()
            os._exit(0)
        os.wait()
"""

# The process that opens is slow to take its descriptor, and meanwhile its call looks like one that has ended.
FIFO_ON_A_BUSY_PROCESSOR = """
import os, sys
os.mkfifo("target")
os.open("target", os.O_RDWR)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
for _ in range(4):
    if os.fork() == 0:
        while True:
            pass
os.nice(10)
"""


@pytest.mark.parametrize(
    ("setting", "times"), [(AMID_ORPHANS, 3000), (FIFO_ON_A_BUSY_PROCESSOR, 100)], ids=["orphans", "fifo"]
)
def test_the_supervisors_own_signals_spoil_no_call(sh, setting, times):
    result = sh.sandbox.run([sys.executable, "-S", "-c", setting + OPEN_REPEATEDLY, str(times)])
    assert result.exit_code == 0, result.stderr
    assert json.loads(result.stdout) == {"opened": times}


NESTED = """
import sys
from safemcp import Policy, Sandbox
from safemcp.core.linux import privileges, seccomp
privileges.forbid_new_privileges()
listener = seccomp.load_and_listen(seccomp.ALLOW_EVERYTHING)
with Sandbox(Policy(write=[sys.argv[1]], without=sys.argv[2:])) as sandbox:
    print(sandbox.broker, sandbox.warnings, sandbox.run(["touch", "made", ".envrc"]).denials)
"""


def test_where_no_listener_can_be_installed_it_falls_back_and_says_so(work, column):
    without = ["namespaces"] if column == "plain" else []
    printed = subprocess.check_output([sys.executable, "-c", NESTED, work, *without], text=True)
    assert printed.startswith("False") and "listener cannot be installed" in printed
    assert "kind='protected'" in printed
    assert (work / "made").exists()
