"""Asking the kernel which TCP sockets listen on a port, over netlink. It answers for this network namespace."""

import os
import socket
import struct
from collections.abc import Iterator

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLMSG_ERROR = 2
NLMSG_DONE = 3
NLM_F_REQUEST = 1
NLM_F_DUMP = 0x300
TCP_LISTEN = 10
SO_COOKIE = 57

_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_REQUEST = struct.Struct("=BB2xI2s46x")  # inet_diag_req_v2: family, protocol, states, the local port
_REPLY = struct.Struct("=44xII")  # inet_diag_msg: the two halves of the cookie
_ERROR = struct.Struct("=i")
_COOKIE = struct.Struct("=Q")
_BUFFER = 1 << 15


def cookie(stream: socket.socket) -> int:
    """A number that no other socket has until the machine restarts."""
    return int(_COOKIE.unpack(stream.getsockopt(socket.SOL_SOCKET, SO_COOKIE, _COOKIE.size))[0])


def listeners_on(port: int) -> list[int]:
    """The cookie of each, whatever its address. Raises OSError if the kernel lacks the tcp_diag module."""
    if not port:  # the kernel would take it for any port
        return []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
        return [found for family in (socket.AF_INET, socket.AF_INET6) for found in _dump(kernel, family, port)]


def _dump(kernel: socket.socket, family: int, port: int) -> Iterator[int]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << TCP_LISTEN, port.to_bytes(2, "big"))
    kernel.send(_HEADER.pack(_HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP) + request)
    while True:
        replies = kernel.recv(_BUFFER)
        while replies:
            length, kind, _ = _HEADER.unpack_from(replies)
            if kind in (NLMSG_DONE, NLMSG_ERROR):
                if code := -_ERROR.unpack_from(replies, _HEADER.size)[0]:
                    raise OSError(code, os.strerror(code))
                return
            low, high = _REPLY.unpack_from(replies, _HEADER.size)
            yield high << 32 | low
            replies = replies[length:]
