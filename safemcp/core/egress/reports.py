"""Telling a command's caller what the proxy decided. A connection is made only once the caller has recorded it.

Others write to the events channel too, so it is never read here and its blocking mode is left alone. The answer to a
report comes on a channel that is sent along with it.
"""

import asyncio
from contextlib import closing, suppress
from http import HTTPStatus

from safemcp.core.egress.gate import Failure
from safemcp.core.policy.principals import SECRET
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import BadMessage, Descriptor
from safemcp.core.process.loop_channel import LoopChannel
from safemcp.core.process.messages import Asking, Denied, Ready

MAX_TARGETS = 10_000  # each is remembered, here and by the caller, so that it is reported once
_RETRY = 0.01


class Reporter:
    def __init__(self, events: Channel, *, silent: bool) -> None:
        self.events = events
        self._silent = silent
        self._denied: set[str] = set()
        self._recorded: set[str] = set()
        self._limits: set[str] = set()

    async def deny(self, target: str, message: str, rule: str) -> None:
        if self._silent or target in self._denied:
            return
        if len(self._denied) >= MAX_TARGETS:
            self.note_limit("refusals", f"Over {MAX_TARGETS} hosts were refused. The rest are not listed.")
            return
        self._denied.add(target)
        with suppress(OSError):  # the caller has gone, and the request is refused all the same
            await self._send(Denied("network", target, message, rule, effect="connect"))

    async def allow(self, where: str) -> None:
        if self._silent or where in self._recorded:
            return
        if len(self._recorded) >= MAX_TARGETS:
            reason = f"A connection was refused: one command may reach {MAX_TARGETS} hosts. Split the work."
            self.note_limit("hosts", reason)
            raise Failure(HTTPStatus.FORBIDDEN, reason)
        recorded = self._recorded  # an answer that `forget` overtakes is not remembered
        if not await self._is_recorded("connect", where):
            raise Failure(HTTPStatus.FORBIDDEN, f"The connection to {where} was refused: it could not be recorded.")
        recorded.add(where)

    def forget(self) -> None:
        """The caller's scope has changed, so it must hear of everything afresh."""
        self._denied.clear()
        self._recorded = set()

    async def use(self, secret: str) -> None:
        """Asked each time: every use is logged, and the caller's scope may have changed since the last."""
        if self._silent or not await self._is_recorded(SECRET, secret):
            reason = f"The secret {secret} was not sent: a rule denies it here, or its use could not be recorded."
            raise Failure(HTTPStatus.FORBIDDEN, reason)

    def note_limit(self, name: str, message: str) -> None:
        """Without waiting. If the channel is full, the next time that the limit is met will try again."""
        if not self._silent and name not in self._limits:
            with suppress(OSError):
                self.events.send(Denied("limit", name, message), wait=False)
                self._limits.add(name)

    async def _is_recorded(self, effect: str, resource: str) -> bool:
        ours, theirs = Channel.pair()
        with closing(LoopChannel(ours)) as answer, suppress(OSError, BadMessage):
            with theirs:
                await self._send(Asking(effect, resource, Descriptor(theirs.fileno())))
            return await answer.receive(Ready) is not None
        return False

    async def _send(self, report: Denied | Asking) -> None:
        while True:
            try:
                return self.events.send(report, wait=False)
            except BlockingIOError:
                await asyncio.sleep(_RETRY)
