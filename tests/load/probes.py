"""What the load scenarios share: their record, and views of a server's whole process tree from outside."""

import os
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from waiting import eventually
from wire import Wire, script

COLUMNS = {"namespaces": [], "no namespaces": ["--without", "namespaces"]}
LONG = 120  # seconds to wait for what must happen, however busy the machine is
ENDED = (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError)  # while we were looking at it
CPUCLOCK_SCHED = 2
CARELESS_SERVER = Path(__file__).parent.parent / "relay/careless_server.py"


@dataclass
class Run:
    scratch: Path
    bulk: Path  # in memory: on a disk, the smaller size would be served from the cache and the larger would not
    quick: bool
    failures: list[str] = field(default_factory=list)

    def size(self, full, quick):
        return quick if self.quick else full

    def columns(self):
        """For a costly scenario, a quick run has only the first."""
        return list(COLUMNS.items())[: self.size(None, 1)]

    def directory(self, name):
        """In `scratch`, unless the name is absolute."""
        (path := self.scratch / name).mkdir(parents=True, exist_ok=True)
        return path

    def environment(self):
        """Private directories go in our `temp`, where we can see whether they are removed."""
        return os.environ | {"TMPDIR": str(self.directory("temp")), "XDG_STATE_HOME": str(self.directory("state"))}

    def serve(self, kind, *flags, through=(), variables=None):
        return Wire(*through, script(f"safemcp-{kind}"), *flags, env=self.environment() | (variables or {}))

    def relay(self, top, *flags, through=()):
        """`safemcp run --mcp`, before a server with the one tool `act`."""
        (top / "server.py").write_text(CARELESS_SERVER.read_text())
        (top / "listed.json").write_text('{"tools": [{"name": "act"}]}')
        server = [*through, "python3", "server.py", "listed.json"]
        return Wire(script("safemcp"), "run", "--mcp", top, *flags, "--", *server, cwd=top, env=self.environment())

    def say(self, label, measured):
        print(f"  {label:<58} {measured}", flush=True)

    def expect(self, holds, promise):
        if not holds:
            self.failures.append(promise)
            print(f"  FAILED: {promise}", flush=True)

    def expect_in_time(self, holds, promise):
        """A quick run must pass on a slow or busy machine."""
        self.expect(holds or self.quick, promise)


class Census(NamedTuple):
    processes: int
    threads: int
    descriptors: int
    memory: float  # resident MiB
    peak: float  # the sum of each process's own


def family(pid):
    """The process and its descendants."""
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _descriptors(process):
    try:
        return process.num_fds()
    except psutil.AccessDenied:
        # A supervisor is closed to its own user. The size is the count from Linux 6.2, and 0 before.
        return os.stat(f"/proc/{process.pid}/fd").st_size


def _peak(process):
    """Read directly, because psutil does not give the peak on Linux. A zombie has none."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def census_of(pid):
    """Of the process and its descendants. Pages that they share count in each."""
    rows = []
    for process in family(pid):
        with suppress(*ENDED):
            memory = process.memory_info().rss / 2**20
            rows.append(Census(1, process.num_threads(), _descriptors(process), memory, _peak(process)))
    return Census(*(sum(column) for column in zip(*rows, strict=True)))


def census(server):
    return census_of(server.process.pid)


def _processor_seconds(pid):
    """psutil counts in ticks of 10 ms, which is too coarse for a short call, and for telling that a tree is idle."""
    clock = (~pid << 3) | CPUCLOCK_SCHED  # the id that clock_getcpuclockid(3) gives
    return time.clock_gettime(clock)


def clocks(server):
    """The processor seconds of each process in the tree."""
    found = {}
    for process in family(server.process.pid):
        with suppress(OSError):
            found[process.pid] = _processor_seconds(process.pid)
    return found


def spent(server, since):
    return sum(seconds - since.get(pid, 0) for pid, seconds in clocks(server).items())


def spent_in_all(server):
    """By an idle tree since it began, with the processes that have ended."""
    reaped = (process.cpu_times() for process in family(server.process.pid))
    return spent(server, {}) + sum(times.children_user + times.children_system for times in reaped)


def _wants_to_run(pid):
    try:
        states = [psutil.Process(thread.id).status() for thread in psutil.Process(pid).threads()]
    except ENDED:
        return True
    return psutil.STATUS_RUNNING in states or psutil.STATUS_DISK_SLEEP in states


def settle(server):
    """Wait until the tree is idle, and return since when. A thread that a busy machine keeps waiting is not idle."""
    quiet_clocks = quiet_since = None

    def idle():
        nonlocal quiet_clocks, quiet_since
        now, moment = clocks(server), time.monotonic()
        if any(_wants_to_run(pid) for pid in now):
            quiet_clocks = None
            return False
        if now == quiet_clocks:
            return True
        quiet_clocks, quiet_since = now, moment
        return False

    eventually(idle, LONG)
    return quiet_since


def happens(condition, seconds=LONG):
    with suppress(AssertionError):
        return eventually(condition, seconds)
    return False


def survivors():
    """The processes that we started, directly or not, and that do not end."""

    def alive():
        return [process for process in psutil.Process().children(recursive=True) if not has_ended(process)]

    happens(lambda: not alive())
    return alive()


def cancel(server, number):
    server.notify("notifications/cancelled", {"requestId": number})


def verified(log):
    return subprocess.run([script("safemcp"), "log", "verify", log], capture_output=True).returncode == 0


def in_new_namespace(kind, setup, argument="-"):
    """The start of a command line that runs `setup` there first, with `argument` as its $0."""
    shell = ["sh", "-c", f'PATH=$PATH:/usr/sbin {setup} && exec "$@"', argument]
    if os.geteuid() == 0:
        return ["unshare", kind, *shell]
    return ["unshare", "--map-current-user", "--keep-caps", kind, *shell, "setpriv", "--inh-caps=-all"]
