"""Bounds on what a client can make a server do."""

import asyncio
import dataclasses
import time

from mcp.server.mcpserver.exceptions import ToolError

from safemcp.core.errors import PolicyError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The defaults are beyond the reach of one client that waits for each answer.

    Attributes:
        max_message: Bytes in one incoming message.
        max_nesting: Levels of arrays and objects in one incoming message.
        max_in_flight: Calls running at once.
        max_waiting: Further calls that wait for their turn. Any more are refused.
        max_rate: Calls a second, with bursts of one second's worth. Any more are refused.
        max_output: Bytes of text in one result.
    """

    max_message: int = 32 << 20
    max_nesting: int = 64
    max_in_flight: int = 64
    max_waiting: int = 1024
    max_rate: int = 20_000
    max_output: int = 1 << 20

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            least = {"max_waiting": 0, "max_nesting": 8, "max_message": 1024, "max_output": 256}.get(name, 1)
            if not isinstance(value, int) or value < least:
                raise PolicyError("bad-limit", f"{name} is {value!r}.", f"Give a whole number, at least {least}.")


class Gate:
    """Admits calls: `async with gate`."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._slots = asyncio.Semaphore(limits.max_in_flight)
        self._admitted = 0
        self._tokens = float(limits.max_rate)
        self._refilled = time.monotonic()

    async def __aenter__(self) -> None:
        limits, now = self._limits, time.monotonic()
        self._tokens = min(limits.max_rate, self._tokens + (now - self._refilled) * limits.max_rate)
        self._refilled = now
        if self._tokens < 1:
            raise ToolError(f"Rate limit: more than {limits.max_rate} calls a second. Wait a second, then call again.")
        if self._admitted >= limits.max_in_flight + limits.max_waiting:
            raise ToolError(f"Too many calls in flight ({self._admitted}). Wait for some to finish, then call again.")
        self._tokens -= 1
        self._admitted += 1
        try:
            await self._slots.acquire()
        except BaseException:
            self._admitted -= 1
            raise

    async def __aexit__(self, *details: object) -> None:
        self._admitted -= 1
        self._slots.release()
