"""Hosts that change while commands run, for a caller that knows what they are doing just now.

It is one more list that a request must pass, so it can never allow what the proxy's own does not.
"""

import asyncio
from collections.abc import Callable, Iterable

from safemcp.core.policy.hosts import Hosts


class Narrowing(Hosts):
    def __init__(self, patterns: Iterable[str]) -> None:
        super().__init__(patterns)
        self._connections: dict[asyncio.Task[object], Callable[[], bool]] = {}

    def watch(self, is_allowed: Callable[[], bool]) -> None:
        """The current task has a connection, which may last only while `is_allowed`."""
        task = asyncio.current_task()
        assert task
        if task not in self._connections:
            task.add_done_callback(self._connections.pop)
        self._connections[task] = is_allowed

    async def change(self, patterns: Iterable[str]) -> None:
        """Returns once every connection that is no longer allowed has been closed."""
        super().__init__(patterns)
        ended = [task for task, is_allowed in self._connections.items() if not is_allowed()]
        for task in ended:
            task.cancel()
        await asyncio.gather(*ended, return_exceptions=True)
