"""Counting a command's processes and memory.

The kernel's own limits are for one process, or for a whole user, and exempt root.
"""

import time

from safemcp.core.policy.policy import Commands
from safemcp.core.process import tree
from safemcp.core.process.messages import Denied
from safemcp.core.sandbox.runtimes.interface import Prepared

_BUSY_SECONDS = 0.05
_IDLE_SECONDS = 1.0
_PAUSE_PER_SECOND_SPENT = 10


class Census:
    """`due` is the time, by `time.monotonic`, at which to `take` the next."""

    def __init__(self, limits: Commands, prepared: Prepared) -> None:
        self._limits = limits
        self._prepared = prepared
        self._last: list[tree.Usage] = []
        self._interval = _BUSY_SECONDS
        self.due = time.monotonic() + self._interval

    def take(self) -> Denied | None:
        """The limit that the command is over, if any."""
        started = time.monotonic()
        usage = tree.usage()
        excess = self._excess(usage)
        # A command that has not run since the last count is counted less and less often, and so is a costly one.
        self._interval = 2 * self._interval if usage == self._last else _BUSY_SECONDS
        self._interval = max(self._interval, _PAUSE_PER_SECOND_SPENT * (time.monotonic() - started))
        self._interval = min(self._interval, _IDLE_SECONDS)
        self._last = usage
        self.due = time.monotonic() + self._interval
        return excess

    def _excess(self, usage: list[tree.Usage]) -> Denied | None:
        most_tasks, most_memory = self._limits.max_processes, self._limits.max_memory
        if most_tasks and self._prepared.count_tasks(usage) > most_tasks:
            return killed_for("processes", self._limits)
        if (
            most_memory
            and sum(process.resident for process in usage) > most_memory  # quick to find, and never the smaller
            and sum(map(tree.proportional_size, usage)) > most_memory
        ):
            return killed_for("memory", self._limits)
        return None


def killed_for(limit: str, limits: Commands) -> Denied | None:
    """None if there is no limit of that name."""
    amounts = {
        "processes": (f"{limits.max_processes} processes and threads", "--max-processes"),
        "memory": (f"{limits.max_memory} bytes of memory", "--max-memory"),
        "guest-memory": (f"what was free of the microVM's {limits.guest_memory} bytes", "--guest-memory"),
    }
    if limit not in amounts:
        return None
    amount, flag = amounts[limit]
    return Denied("limit", limit, f"Killed for using over {amount}. The operator can raise {flag}.")
