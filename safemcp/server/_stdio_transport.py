"""The stdio transport, on the event loop.

The SDK's own has no size limit and makes three thread hops for each call, in a pool that slow tools can fill.
"""

import asyncio
import collections
import os
import select
from contextlib import suppress
from typing import Self

import anyio
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCError, JSONRPCMessage, JSONRPCNotification, JSONRPCRequest, JSONRPCResponse

from safemcp.server._jsonrpc import Rejected, encode, parse, too_large
from safemcp.server._limits import Limits
from safemcp.server._stopping import exit_after_unwinding

_PIPE_SIZE = 1 << 20
_MAX_BACKLOG = 64 << 20
_GRACE = 3.0
_EDGE = 1024


def claim_stdio() -> tuple[int, int]:
    """Take the pipes for ourselves, so that a tool's `print` goes to stderr and its `input` finds nothing."""
    import fcntl

    pipes = fcntl.fcntl(0, fcntl.F_DUPFD_CLOEXEC, 3), fcntl.fcntl(1, fcntl.F_DUPFD_CLOEXEC, 3)
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    os.dup2(2, 1)
    with suppress(OSError):
        fcntl.fcntl(pipes[1], fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
    return pipes


class Stdio:
    """Both of the streams that the SDK's `Server.run` takes."""

    def __init__(self, source: int, sink: int, limits: Limits) -> None:
        self._loop = asyncio.get_running_loop()
        self._source, self._sink, self._limits = source, sink, limits
        self._partial = bytearray()
        self._oversized = False
        self._lines: collections.deque[bytes] = collections.deque()
        self._output: collections.deque[memoryview] = collections.deque()
        self._backlog = 0
        # What each unanswered request weighs. They are held in memory, so reading waits when they add up.
        self._unanswered: dict[object, int] = {}
        self._held = 0
        self._changed = asyncio.Event()
        self._ended = self._broken = self._reading = False
        self._was_blocking = os.get_blocking(sink)
        os.set_blocking(sink, False)

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _wait_without_reading(self) -> None:
        """The end of the input cannot reach us now, so ask: a client that has hung up and takes nothing is gone."""
        with anyio.move_on_after(_GRACE):
            await self._wait()
            return
        poller = select.poll()
        poller.register(self._source, select.POLLRDHUP)
        self._broken |= self._ended or bool(poller.poll(0))

    def _watch(self, wanted: bool) -> None:
        if wanted and not self._reading:
            try:
                self._loop.add_reader(self._source, self._read)
                self._reading = True
            except PermissionError:  # a regular file, which is always ready
                self._loop.call_soon(self._read)
        elif self._reading and not wanted:
            self._loop.remove_reader(self._source)
            self._reading = False

    def _read(self) -> None:
        if self._lines:
            self._watch(False)
            return
        try:
            data = os.read(self._source, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._ended = True
            self._watch(False)
        *complete, rest = (data or b"\n").split(b"\n")
        for line in complete:
            if self._partial:
                line = b"".join((self._partial, line))
                self._partial.clear()
            if self._oversized:
                self._oversized = False
                self._write(too_large(line, self._limits).reply)
            elif line and not line.isspace():
                self._lines.append(line)
        self._partial += rest
        if self._oversized or len(self._partial) > self._limits.max_message:
            self._oversized = True
            del self._partial[_EDGE:-_EDGE]  # the ends are kept, to find the id
        if complete or not self._reading:
            self._changed.set()

    async def receive(self) -> SessionMessage:
        while not self._broken:
            if self._backlog > _MAX_BACKLOG or self._held > 4 * self._limits.max_message:
                await self._wait_without_reading()
            elif self._lines:
                if message := self._admit(self._lines.popleft()):
                    return SessionMessage(message)
            elif self._ended:
                break
            else:
                self._watch(True)
                await self._wait()
        # A client may close its end right after asking, as `echo ... | server` does.
        with anyio.move_on_after(_GRACE):
            while (self._unanswered or self._output) and not self._broken:
                await self._wait()
        exit_after_unwinding()
        raise anyio.EndOfStream  # on which the SDK cancels the calls in flight

    def stop(self) -> None:
        """End the input now, without waiting for the calls in flight to finish."""
        self._broken = True
        self._changed.set()

    def _admit(self, line: bytes) -> JSONRPCMessage | None:
        try:
            message = parse(line, self._limits)
        except Rejected as rejection:
            self._write(rejection.reply)
            return None
        if type(message) is JSONRPCRequest:
            self._settle(message.id)
            self._unanswered[message.id] = len(line)
            self._held += len(line)
        elif type(message) is JSONRPCNotification and message.method == "notifications/cancelled":
            with suppress(TypeError):
                self._settle((message.params or {}).get("requestId"))
        return message

    def _settle(self, request_id: object) -> None:
        held = self._held
        self._held -= self._unanswered.pop(request_id, 0)
        if self._ended or held > self._limits.max_message:
            self._changed.set()

    async def send(self, item: SessionMessage) -> None:
        self._write(item.message)
        if isinstance(item.message, JSONRPCResponse | JSONRPCError):
            self._settle(item.message.id)

    async def drained(self) -> None:
        """Waits while the client is behind with its reading, so that results do not pile up here."""
        while self._backlog > _MAX_BACKLOG and not self._broken:
            await self._wait()

    def _write(self, message: JSONRPCMessage) -> None:
        idle = not self._output
        for piece in encode(message):
            self._output.append(memoryview(piece))
            self._backlog += len(piece)
            if idle:
                self._flush()
        if idle and self._output:
            self._loop.add_writer(self._sink, self._writable)

    def _flush(self) -> bool:
        try:
            while self._output:
                written = os.write(self._sink, self._output[0])
                self._backlog -= written
                if rest := self._output.popleft()[written:]:
                    self._output.appendleft(rest)
        except BlockingIOError:
            return False
        except OSError:
            self._broken = True
            self._output.clear()
            self._changed.set()
        return True

    def _writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._sink)
        self._changed.set()

    async def aclose(self) -> None:
        """The SDK closes each direction separately; `close` ends both, once it is done."""

    def close(self) -> None:
        self._watch(False)
        os.set_blocking(self._sink, self._was_blocking)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionMessage:
        try:
            return await self.receive()
        except anyio.EndOfStream:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        pass
