"""Progress notifications for one request. A long call that reports nothing itself still shows that it is alive."""

import asyncio
from typing import Any

from mcp.server import ServerRequestContext
from mcp.server.session import ServerSession

_HEARTBEAT = 1.0


class Progress:
    def __init__(self, session: ServerSession) -> None:
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._started = self._loop.time()
        self._done = -1.0
        self._total: float | None = None
        self._sending: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = self._loop.call_later(_HEARTBEAT, self._beat)

    def _beat(self) -> None:
        self.report(0, self._total, f"Working for {self._loop.time() - self._started:.0f} s")

    def report(self, done: float, total: float | None, message: str | None) -> None:
        if self._timer:
            # The protocol requires each value to be above the last.
            self._done, self._total = max(done, self._done + 0.001), total
            task = self._loop.create_task(self._session.report_progress(self._done, total, message))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)
            self._timer.cancel()
            self._timer = self._loop.call_later(_HEARTBEAT, self._beat)

    async def close(self) -> None:
        await asyncio.sleep(0)  # lets in a report that the tool made as its last act
        self.stop()
        await asyncio.gather(*self._sending, return_exceptions=True)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


def progress_for(context: ServerRequestContext[Any]) -> Progress | None:
    return Progress(context.session) if context.meta and "progress_token" in context.meta else None
