"""Many streams over the one that joins host and guest. The same code runs at both ends.

Each stream copies between a descriptor here and one there. A sender may be only a window ahead of what the other end
has written out, so a stream that nobody reads stalls no other. Nothing here blocks, and whatever the other end sends,
the memory held is at most a window for each stream.
"""

import os
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum

WINDOW = 1 << 19
MAX_PAYLOAD = 1 << 17
HEADER = struct.Struct("<IBI")  # the stream, the kind of frame, the length of its payload

_MAX_UNSENT = 1 << 20


class Kind(IntEnum):
    OPEN = 1
    DATA = 2
    CREDIT = 3  # half a window has been written out
    END = 4  # no more data will come
    STOP = 5  # no more data is wanted
    PING = 6


class Broken(Exception):
    """The other end has gone, or has broken the rules."""


@dataclass
class _Stream:
    number: int
    source: int | None
    sink: int | None
    credit: int = WINDOW
    written: int = 0  # since the last credit
    waiting: bytearray = field(default_factory=bytearray)
    ended: bool = False


class Link:
    """`hear` is given each OPEN and PING frame."""

    def __init__(self, fd: int, hear: Callable[[Kind, int, bytes], None]) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._hear = hear
        self._streams: dict[int, _Stream] = {}
        self._unread = bytearray()
        self._unsent = bytearray()
        self._paused: list[_Stream] = []
        self._poller = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._poller.register(fd, select.EPOLLIN)
        self._awaits_room = False

    def __contains__(self, number: int) -> bool:
        return number in self._streams

    def watch(self, fd: int, handler: Callable[[], None], event: int = select.EPOLLIN) -> None:
        if fd not in self._handlers:
            self._poller.register(fd, event)
            self._handlers[fd] = handler

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poller.unregister(fd)

    def add(self, number: int, *, source: int | None = None, sink: int | None = None) -> None:
        """It takes over the descriptors."""
        for fd in (source, sink):
            if fd is not None:
                os.set_blocking(fd, False)
        self._streams[number] = _Stream(number, source, sink)
        self._resume(self._streams[number])

    def add_socket(self, number: int, fd: int) -> None:
        self.add(number, source=fd, sink=os.dup(fd))

    def send(self, kind: Kind, number: int = 0, payload: bytes = b"") -> None:
        self._unsent += HEADER.pack(number, kind, len(payload))
        self._unsent += payload

    def step(self, timeout: float | None, *, sending: bool = True) -> None:
        """Do what can be done, waiting at most this long for something. Raises Broken."""
        if sending:
            self._flush()
        for fd, condition in self._poller.poll(timeout):
            if fd == self._fd and condition != select.EPOLLOUT:
                self._receive()
            elif handler := self._handlers.get(fd):
                handler()

    def _flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            pass
        except OSError as error:
            raise Broken("it has ended") from error
        if self._awaits_room != bool(self._unsent):
            self._awaits_room = bool(self._unsent)
            self._poller.modify(self._fd, select.EPOLLIN | select.EPOLLOUT if self._unsent else select.EPOLLIN)
        while self._paused and len(self._unsent) < _MAX_UNSENT:
            self._resume(self._paused.pop())

    def _receive(self) -> None:
        try:
            data = os.read(self._fd, MAX_PAYLOAD)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            raise Broken("it has ended")
        self._unread += data
        while len(self._unread) >= HEADER.size:
            number, kind, length = HEADER.unpack_from(self._unread)
            if length > MAX_PAYLOAD or not Kind.OPEN <= kind <= Kind.PING:
                raise Broken("it sent something that is no frame")
            if len(self._unread) < HEADER.size + length:
                return
            payload = bytes(self._unread[HEADER.size : HEADER.size + length])
            del self._unread[: HEADER.size + length]
            if kind in (Kind.OPEN, Kind.PING):
                self._hear(Kind(kind), number, payload)
            elif stream := self._streams.get(number):  # or it has been closed here meanwhile
                self._take(stream, kind, payload)

    def _take(self, stream: _Stream, kind: int, payload: bytes) -> None:
        if kind == Kind.CREDIT:
            stream.credit = min(stream.credit + WINDOW // 2, WINDOW)
            self._resume(stream)
        elif kind == Kind.STOP:
            self._close_source(stream)
        elif stream.sink is not None:
            stream.ended |= kind == Kind.END
            stream.waiting += payload
            if len(stream.waiting) > WINDOW:
                raise Broken("it sent more than there was room for")
            self._write(stream)

    def _resume(self, stream: _Stream) -> None:
        if stream.source is not None and stream.credit:
            self.watch(stream.source, lambda: self._read(stream))

    def _read(self, stream: _Stream) -> None:
        assert stream.source is not None
        if len(self._unsent) >= _MAX_UNSENT:
            self.forget(stream.source)
            if not any(other is stream for other in self._paused):
                self._paused.append(stream)
            return
        try:
            data = os.read(stream.source, min(stream.credit, MAX_PAYLOAD))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.send(Kind.DATA if data else Kind.END, stream.number, data)
        stream.credit -= len(data)
        if not data:
            self._close_source(stream)
        elif not stream.credit:
            self.forget(stream.source)

    def _write(self, stream: _Stream) -> None:
        assert stream.sink is not None
        try:
            while stream.waiting:
                count = os.write(stream.sink, stream.waiting)
                del stream.waiting[:count]
                stream.written += count
        except BlockingIOError:
            self.watch(stream.sink, lambda: self._write(stream), select.EPOLLOUT)
        except OSError:
            self.send(Kind.STOP, stream.number)
            return self._close_sink(stream)
        while stream.written >= WINDOW // 2:
            stream.written -= WINDOW // 2
            self.send(Kind.CREDIT, stream.number)
        if stream.waiting:
            return None
        return self._close_sink(stream) if stream.ended else self.forget(stream.sink)

    def _close_source(self, stream: _Stream) -> None:
        if stream.source is not None:
            self.forget(stream.source)
            os.close(stream.source)
            stream.source = None
        self._drop_if_closed(stream)

    def _close_sink(self, stream: _Stream) -> None:
        assert stream.sink is not None
        self.forget(stream.sink)
        with suppress(OSError):  # it is a pipe, or its peer has gone
            half = socket.socket(fileno=stream.sink)
            try:
                half.shutdown(socket.SHUT_WR)
            finally:
                half.detach()
        os.close(stream.sink)
        stream.sink = None
        self._drop_if_closed(stream)

    def _drop_if_closed(self, stream: _Stream) -> None:
        if stream.source is None and stream.sink is None:
            del self._streams[stream.number]
