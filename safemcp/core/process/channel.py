"""One end of a connection between two processes, which carries messages.

The socket keeps packets whole, so several processes can share an end, as long as each of their messages fits in one
packet. A longer message goes in several, whose first byte says whether more follow.
"""

import array
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from typing import Self

from safemcp.core.process.encoding import BadMessage, M, decode, encode

PACKET = 1 << 17
MAX_MESSAGE = 1 << 30
MAX_DESCRIPTORS = 8

_MORE, _LAST = b"+", b"."


def packets(data: bytes) -> Iterator[bytes]:
    size = PACKET - len(_MORE)
    for start in range(0, len(data), size):
        yield (_MORE if start + size < len(data) else _LAST) + data[start : start + size]


def add_packet(data: bytearray, packet: bytes, limit: int) -> bool:
    """Whether the message is now complete."""
    data += packet[len(_MORE) :]
    if len(data) > limit:
        raise BadMessage(f"over {limit} bytes")
    return not packet.startswith(_MORE)


class Channel:
    """It takes over the descriptor."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fd)
        self._sending = threading.Lock()

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(one.detach()), cls(other.detach())

    def send(self, message: object, *, wait: bool = True) -> None:
        """Raises OSError if the other end is closed. Without `wait`, which suits only a short message, also if full."""
        data, fds = encode(message)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        flags = socket.MSG_NOSIGNAL if wait else socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
        with self._sending:
            for packet in packets(data):
                self.socket.sendmsg([packet], rights, flags)
                rights = []

    def receive(self, *kinds: type[M], limit: int = MAX_MESSAGE) -> M | None:
        """The next message, or None at the end.

        Raises BadMessage unless it is of one of `kinds`, and also if we had no room for its descriptors.
        """
        data = bytearray()
        fds: list[int] = []
        try:
            while packet := self._next_packet(fds):
                if add_packet(data, packet, limit):
                    return decode(bytes(data), fds, kinds)
        except BadMessage:
            _close(fds)
            raise
        _close(fds)
        return None

    def _next_packet(self, fds: list[int]) -> bytes:
        room = socket.CMSG_SPACE(MAX_DESCRIPTORS * array.array("i").itemsize)
        try:
            packet, control, _, _ = self.socket.recvmsg(PACKET, room, socket.MSG_CMSG_CLOEXEC)
        except ConnectionResetError:
            # The peer left with something of ours unread. What it had sent is still queued behind this error.
            return self._next_packet(fds)
        for _, _, packed in control:
            fds += array.array("i", packed)
        return packet

    def stop_sending(self) -> None:
        """The other end sees the end, even if a fork of this process holds ours too."""
        self.socket.shutdown(socket.SHUT_WR)

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _close(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
