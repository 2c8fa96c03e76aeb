"""The commands that outlive a call."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from safemcp import Job, ToolError
from safemcp_shell._results import Output, Reader

MAX_JOBS = 64
_FIRST_PAUSE = 0.01  # seconds
_LONGEST_PAUSE = 0.5


@dataclass(frozen=True)
class Entry:
    job: Job
    reader: Reader

    def read(self) -> Output:
        return self.reader.take(self.job.read())

    async def read_when_new(self, seconds: float) -> Output:
        deadline = time.monotonic() + seconds
        pause = _FIRST_PAUSE
        while True:
            output = self.read()
            news = output.stdout or output.stderr or output.denials or output.exit_code is not None
            if news or time.monotonic() >= deadline:
                return output
            await asyncio.sleep(min(pause, deadline - time.monotonic()))
            pause = min(1.2 * pause, _LONGEST_PAUSE)  # a long wait should cost next to nothing


class Jobs:
    """Jobs by handle. Each principal is served by a process of its own, and so has a table of its own.

    With --ask it may have several. The server finds a job's process by the names `handle` and `exit_code` in results.
    """

    def __init__(self) -> None:
        self._table: dict[str, Entry] = {}

    def add(self, start: Callable[[], Entry]) -> str:
        table = self._table
        finished = [handle for handle, entry in table.items() if not entry.job.running]
        if len(table) - len(finished) >= MAX_JOBS:
            raise ToolError(f"{MAX_JOBS} jobs are running, which is the limit. End one with stop_command.")
        handle = secrets.token_hex(16)
        table[handle] = start()
        if len(table) > MAX_JOBS:
            del table[finished[0]]
        return handle

    def get(self, handle: str) -> Entry:
        if entry := self._table.get(handle):
            return entry
        raise ToolError(
            f"No job has that handle. Use one from start_command. Past {MAX_JOBS} jobs, the oldest finished one is "
            "forgotten, one that was read to its end may be once access is granted, and none survives a restart."
        )
