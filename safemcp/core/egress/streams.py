"""Moving bytes between non-blocking sockets. For back-pressure, each piece is written before the next is read."""

import asyncio
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

from safemcp.core.linux.constants import LINGER
from safemcp.core.linux.files import closing

CHUNK = 1 << 18
_FIRST_PIECE = 1 << 14  # a read that gives this much shows that more is waiting
_PIPE_SIZE = 1 << 20
_BURST = 4 << 20  # then the other connections get their turn

# Gives the client's first bytes, or raises OSError to end the tunnel.
Opening = Callable[[], Awaitable[bytes]]


def prepare(stream: socket.socket) -> None:
    stream.setblocking(False)
    if stream.family != socket.AF_UNIX:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def abort(stream: socket.socket) -> None:
    """Make closing send a reset, so that the peer cannot take a broken stream for a complete one."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, LINGER.pack(1, 0))


async def read(stream: socket.socket, size: int = CHUNK) -> bytes:
    await asyncio.sleep(0)  # a socket that is always ready would otherwise keep the loop to itself
    return await asyncio.get_running_loop().sock_recv(stream, size)


async def write(stream: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(stream, data)


async def tunnel(client: socket.socket, server: socket.socket, opening: Opening | None = None) -> None:
    """Copy both ways until both have ended. The server is heard at once, and the client once `opening` returns."""

    async def upload() -> None:
        await _one_way(client, server, await opening() if opening else b"")

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(upload())
            group.create_task(_one_way(server, client, b""))
    except* OSError:
        abort(client)
        abort(server)


async def _one_way(source: socket.socket, sink: socket.socket, first: bytes) -> None:
    # If the sink leaves, what it said before must still get through, in the other direction.
    if await _delivered(sink, first):
        await copy(source, sink)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


async def copy(source: socket.socket, sink: socket.socket, most: int = sys.maxsize) -> bool:
    """Pass on `most` bytes, unseen. False if the source ends or the sink leaves first. The source's errors raise."""
    while most:
        data = await read(source, min(most, _FIRST_PIECE))
        most -= len(data)
        if not data or not await _delivered(sink, data):
            return False
        if len(data) == _FIRST_PIECE:
            taken, unsent = _splice(source, sink, min(most, _BURST))
            most -= taken
            if not await _delivered(sink, unsent):
                return False
    return True


async def _delivered(sink: socket.socket, data: bytes) -> bool:
    try:
        if data:
            await write(sink, data)
    except OSError:
        return False
    return True


def _splice(source: socket.socket, sink: socket.socket, most: int) -> tuple[int, bytes]:
    """Move what is waiting within the kernel. Gives how much was taken, and the part that the sink would not take.

    The pipe lasts only for this call, so connections that wait hold none: a user may have only so many.
    """
    import fcntl  # Windows lacks it, and importing must work there

    try:
        outlet, inlet = os.pipe()
    except OSError:
        return 0, b""
    taken = 0
    with closing(outlet), closing(inlet), suppress(BlockingIOError):
        with suppress(OSError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        while in_pipe := os.splice(source.fileno(), inlet, min(most - taken, _PIPE_SIZE)):
            taken += in_pipe
            with suppress(OSError):  # an ordinary write will wait, or meet the same error
                in_pipe -= os.splice(outlet, sink.fileno(), in_pipe)
            if in_pipe:
                return taken, os.read(outlet, in_pipe)
    return taken, b""
