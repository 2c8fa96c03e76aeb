"""A channel on an event loop. Sending never blocks, so two processes that both send cannot stall each other."""

import asyncio
import collections
import socket
from contextlib import suppress

from safemcp.core.process.channel import MAX_MESSAGE, PACKET, Channel, add_packet, packets
from safemcp.core.process.encoding import M, decode, encode


class LoopChannel:
    """It takes over the channel. Its messages carry no descriptors."""

    def __init__(self, channel: Channel) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket = channel.socket
        self._socket.setblocking(False)
        self._unsent: collections.deque[bytes] = collections.deque()

    def send(self, message: object) -> None:
        """If the other end has gone, the message is dropped, and `receive` tells."""
        if self._socket.fileno() < 0:
            return
        waiting = bool(self._unsent)
        self._unsent += packets(encode(message)[0])
        if not waiting and not self._flush():
            self._loop.add_writer(self._socket, self._writable)

    def _flush(self) -> bool:
        try:
            while self._unsent:
                self._socket.send(self._unsent[0], socket.MSG_NOSIGNAL)
                self._unsent.popleft()
        except BlockingIOError:
            return False
        except OSError:
            self._unsent.clear()
        return True

    def _writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._socket)

    async def receive(self, *kinds: type[M], limit: int = MAX_MESSAGE) -> M | None:
        """As for `Channel`."""
        data = bytearray()
        while True:
            await asyncio.sleep(0)  # a peer that never pauses would otherwise keep the loop to itself
            try:
                packet = await self._loop.sock_recv(self._socket, PACKET)
            except ConnectionResetError:
                continue
            if not packet:
                return None
            if add_packet(data, packet, limit):
                return decode(bytes(data), (), kinds)

    def hang_up(self) -> None:
        """Both ends see the end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._unsent:
            self._loop.remove_writer(self._socket)
        self._socket.close()
