"""A command's limits on memory and processes, which a control group of its own holds it to."""

import os
import resource
from contextlib import suppress

from safemcp.core.confine.restriction import lower_limit
from safemcp.core.linux import mounts
from safemcp.core.sandbox.runtimes.microvm.protocol import Start

_GROUPS = "/sys/fs/cgroup"
_NEVER_KILLED = -1000
_MOST_PROCESSES = 1 << 22  # that the kernel takes


def _write(path: str, value: object) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(str(value).encode())


def set_up() -> None:
    """When memory runs out, the kernel is to kill a command, and not what serves them all."""
    mounts.mount("cgroup2", _GROUPS)
    _write(f"{_GROUPS}/cgroup.subtree_control", "+memory +pids +cpu")
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            _write(f"/proc/{pid}/oom_score_adj", _NEVER_KILLED)


class Group:
    """`refusals` has an urgent event when the command was refused a process."""

    def __init__(self, number: int, start: Start) -> None:
        self._path = f"{_GROUPS}/{number}"
        self._start = start
        os.mkdir(self._path, 0o755)
        _write(f"{self._path}/memory.max", start.max_memory or "max")
        _write(f"{self._path}/memory.oom.group", 1)
        _write(f"{self._path}/pids.max", min(start.max_processes or _MOST_PROCESSES, _MOST_PROCESSES))
        self.refusals = os.open(f"{self._path}/pids.events", os.O_RDONLY)
        os.read(self.refusals, 64)

    def enter(self) -> None:
        """In the process that becomes the command."""
        _write(f"{self._path}/cgroup.procs", 0)
        _write("/proc/self/oom_score_adj", 0)

    def apply_to_process(self) -> None:
        lower_limit(resource.RLIMIT_FSIZE, self._start.max_file_size)
        lower_limit(resource.RLIMIT_CORE, 0)

    def exceeded(self) -> str:
        """The name of the limit that it has reached, if any."""
        if self._count("pids.events", "max"):
            return "processes"
        if self._count("memory.events", "oom_kill"):
            return "memory" if self._count("memory.events", "oom") else "guest-memory"
        return ""

    def _count(self, file: str, name: str) -> int:
        with open(f"{self._path}/{file}", "rb", buffering=0) as events:
            words = events.readall().decode().split()
        return int(words[words.index(name) + 1])

    def remove(self) -> None:
        with suppress(OSError):
            os.rmdir(self._path)
