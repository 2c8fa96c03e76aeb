"""Limits, and that nothing survives its command."""

import asyncio
import dataclasses
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safemcp import Commands, ConfinementError
from safemcp.core.sandbox.capture import Capture, take_both
from safemcp.core.sandbox.client import LauncherClient
from waiting import eventually, gone

pytestmark = [pytest.mark.slow, pytest.mark.also_as_root]

# Each holds the FIFO open, so its reader sees a hang-up exactly when the last of them is dead.
STRAGGLERS = """
exec 9> alive; trap '' TERM HUP
setsid sleep 1000 & (setsid bash -c 'sleep 1000 &' &); nohup sleep 1000 >/dev/null 2>&1 &
echo started; echo >&9
"""


@pytest.fixture
def alive(work):
    os.mkfifo(work / "alive")
    fd = os.open(work / "alive", os.O_RDONLY | os.O_NONBLOCK)

    class Alive:
        def started(self):
            assert select.select([fd], [], [], 30)[0]
            assert os.read(fd, 1) == b"\n"

        def none_left(self):
            try:
                return os.read(fd, 1) == b""
            except BlockingIOError:
                return False

    yield Alive()
    os.close(fd)


def children(pid):
    return [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]


def test_nothing_survives_the_end(sh, alive):
    assert sh(STRAGGLERS).exit_code == 0
    alive.started()
    assert alive.none_left()


def test_nothing_survives_a_timeout_and_the_output_is_kept(sh, alive, column):
    result = sh(STRAGGLERS + "sleep 1000", timeout=3 if column == "gvisor" else 1)
    assert (result.timed_out, result.stdout, result.exit_code) == (True, b"started\n", 137)
    alive.started()
    assert alive.none_left()


def test_nothing_survives_cancelling(sh, alive):
    async def main():
        task = asyncio.create_task(sh.sandbox.arun(["bash", "-c", STRAGGLERS + "sleep 1000"]))
        await asyncio.to_thread(alive.started)
        assert not alive.none_left()
        assert (await sh.sandbox.arun(["echo", "meanwhile"])).stdout == b"meanwhile\n"
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert alive.none_left()


def test_nothing_survives_the_callers_being_killed(make, column, work, alive, tmp_path):
    (temp := tmp_path / "temp").mkdir()
    code = f"""
from safemcp import Commands, Policy, Sandbox, confine
commands = Commands(runtime={"gvisor" if column == "gvisor" else "native"!r})
policy = Policy(write=[{str(work)!r}], without={["namespaces"] * column.startswith("plain")}, commands=commands)
sandbox = Sandbox(policy)
confine(policy)
sandbox.run(["bash", "-c", {STRAGGLERS + "sleep 1000"!r}])
"""
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(temp)}) as caller:
        try:
            alive.started()
            (keeper,) = children(caller.pid)
        finally:
            caller.kill()
    eventually(lambda: gone(keeper))
    assert (alive.none_left(), list(temp.iterdir())) == (True, [])


@pytest.mark.parametrize("victim", ["launcher", "supervisor"])
def test_nothing_survives_a_helpers_being_killed(make, alive, victim):
    before = set(children(os.getpid()))
    sh = make()
    job = sh.sandbox.start(["bash", "-c", STRAGGLERS + "sleep 1000"])
    alive.started()
    (keeper,) = set(children(os.getpid())) - before
    (launcher,) = children(keeper)
    os.kill(launcher if victim == "launcher" else children(launcher)[0], signal.SIGKILL)
    job.wait()
    eventually(alive.none_left)
    if victim == "supervisor":
        with pytest.raises(ConfinementError, match="supervisor was killed"):
            job.read()
        assert sh.ok("echo next") == "next"
    else:
        eventually(lambda: gone(keeper))
        with pytest.raises(ConfinementError, match="did not run"):
            sh("true")


def test_a_job_takes_input_and_signals_and_gives_what_is_new(sh):
    job = sh.sandbox.start(["bash", "-c", "trap 'echo bye; exit 3' USR1; read a; echo $a; sleep 1000 & wait"])
    job.send(b"hello\n", close=True)
    assert eventually(lambda: job.read().stdout) == b"hello\n"
    assert (job.wait(0.01), job.running, job.read().exit_code) == (False, True, None)
    with pytest.raises(BrokenPipeError):
        job.send(b"more")
    job.signal(signal.SIGUSR1)
    job.wait()
    result = job.read()
    assert (result.stdout, result.exit_code) == (b"bye\n", 3)


@pytest.mark.parametrize("column", ["namespaces", "plain", "namespaces-abi2", "plain-abi2", "gvisor"], indirect=True)
def test_limits(make, work, column):
    sh = make(
        commands=Commands(
            max_memory=(150 if column == "gvisor" else 100) << 20, max_processes=20, max_file_size=1 << 20
        )
    )
    hog = f"{sys.executable} -c 'import time; a = b\"x\" * (%d << 20); time.sleep(%d)'"
    assert column == "gvisor" or b"MemoryError" in sh(hog % (200, 0)).stderr
    for script, limit in (
        (f"for i in 1 2 3 4; do {hog % (50, 100)} & done; wait", "memory"),
        ("for i in $(seq 40); do sleep 100 & done; wait", "processes"),
        ("head -c 2M /dev/zero > big", "file-size"),
    ):
        # gVisor's own memory for so many processes would reach the other limit first.
        result = (make(commands=Commands(max_processes=20)) if limit == "processes" else sh)(script)
        assert result.exit_code > 128
        assert [(denial.kind, f"--max-{limit}" in denial.message) for denial in result.denials] == [("limit", True)]
    assert (work / "big").stat().st_size == 1 << 20
    sh.ok(hog % (50, 0) + "; for i in $(seq 10); do sleep 0.2 & done; wait")


def test_long_output_keeps_its_head_and_tail(sh):
    result = sh("echo first; head -c 50M /dev/zero; echo last; echo error >&2", max_output=1000)
    assert (result.stdout[:6], result.stdout[-5:], result.stderr, result.truncated) == (
        b"first\n",
        b"last\n",
        b"error\n",
        True,
    )
    assert b"bytes cut" in result.stdout
    assert len(result.stdout + result.stderr) <= 1000


@given(st.lists(st.binary(max_size=90)), st.lists(st.binary(max_size=90)), st.integers(100, 400))
def test_capture_is_bounded_and_exact(outs, errs, limit):
    captures = Capture(limit), Capture(limit)
    for capture, chunks in zip(captures, (outs, errs), strict=True):
        for chunk in chunks:
            capture.add(chunk)
    *kept, cut = take_both(*captures, limit)
    assert len(b"".join(kept)) <= limit
    assert cut == (kept != [b"".join(outs), b"".join(errs)])
    for text, whole in zip(kept, (b"".join(outs), b"".join(errs)), strict=True):
        assert (text[:5], text[-5:]) == (whole[:5], whole[-5:])


def test_a_failed_set_up_step_means_that_nothing_runs(sh, work):
    work.rename(work.with_name("old"))
    work.mkdir()
    with pytest.raises(OSError, match="replaced"):
        sh.sandbox.run(["touch", "ran"], cwd="sub/..")
    assert not list(work.parent.glob("*/ran"))


def test_the_launcher_does_not_trust_its_caller(sh, work, outside, monkeypatch):
    honest = LauncherClient.start

    def dishonest(self, order, *args, **options):
        return honest(self, dataclasses.replace(order, grants=((str(outside), True),)), *args, **options)

    monkeypatch.setattr(LauncherClient, "start", dishonest)
    with pytest.raises(ConfinementError, match="beyond the sandbox's policy"):
        sh(f"touch {outside}/new")
    assert not (outside / "new").exists()


def test_bad_commands_get_clear_errors(sh):
    for argv, error in (("ls -l", TypeError), ([], ValueError), (["a\0b"], ValueError)):
        with pytest.raises(error):
            sh.sandbox.run(argv)
    for name in ("", "A=B"):
        with pytest.raises(ValueError, match="cannot name a variable"):
            sh.sandbox.run(["true"], env={name: "1"})
    assert b"too long" in sh.sandbox.run(["true", "x" * 200_000]).stderr


@pytest.mark.parametrize("column", ["namespaces", "plain"], indirect=True)
def test_a_limit_still_holds_after_a_long_sleep(make):
    sh = make(commands=Commands(max_processes=8))
    result = sh("sleep 2; for i in $(seq 20); do sleep 60 & done; wait")
    assert (result.exit_code, [denial.target for denial in result.denials]) == (137, ["processes"])
