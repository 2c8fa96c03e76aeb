"""Connections for a process that cannot open one.

It hands the proxy one end of a socket pair and asks for a tunnel. TLS runs inside, so the proxy sees only the host.
"""

import socket
from collections.abc import Sequence
from http import HTTPStatus

from safemcp.core.egress.proxy import start_proxy
from safemcp.core.errors import AccessDenied
from safemcp.core.policy.hosts import authority, canonical_host
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.messages import Serve
from safemcp.core.scope import Scope


class Unreachable(Exception):
    """The host is allowed, or is no host, and there is no connection. The text is fit for the caller."""


class Tunnels:
    """Make it before confining. Whatever this process does later, it can reach no more than `patterns`."""

    def __init__(self, patterns: Sequence[str], upstream_proxy: str | None = None) -> None:
        self._proxy = start_proxy(patterns, upstream_proxy) if patterns else None
        # The proxy keeps a caller's connections until this pair closes.
        self._ours, self._events = Channel.pair()

    def open(self, scope: Scope, written: str, port: int, timeout: float | None) -> socket.socket:
        """Raises AccessDenied, Unreachable or TimeoutError."""
        try:
            where = authority(canonical_host(written), port)
        except ValueError as error:
            raise Unreachable(f"{written[:100]!a} is not a host: {error}") from None
        scope.require("connect", where)
        ours, theirs = socket.socketpair()
        try:
            ours.settimeout(timeout)
            with theirs:
                self._hand_over(theirs, scope)
            status = _ask_for_tunnel(ours, where)
            if status == HTTPStatus.OK:
                return ours
            why = ours.recv(4096).decode(errors="replace").strip() or "The egress proxy has ended."
        except OSError as error:
            ours.close()
            kind = TimeoutError if isinstance(error, TimeoutError) else Unreachable
            raise kind(f"{where}: {error}") from None
        ours.close()
        if status == HTTPStatus.FORBIDDEN:  # the name is allowed, so it is the address that is not
            reason = f"host not allowed: {where}"
            scope.refuse("connect", AccessDenied("host", reason, why, resource=where, rule="private address"))
        raise Unreachable(why)

    def _hand_over(self, stream: socket.socket, scope: Scope) -> None:
        assert self._proxy
        request = Serve(
            stream=Descriptor(stream.fileno()),
            listening=False,
            target=None,
            hosts=scope.reach.patterns,
            events=Descriptor(self._events.fileno()),
            report=False,  # the scope has recorded it
        )
        self._proxy.channel.send(request)


def _ask_for_tunnel(stream: socket.socket, where: str) -> int | None:
    """The answer's status. It is read a byte at a time, since what follows the head is the server's."""
    stream.sendall(f"CONNECT {where} HTTP/1.1\r\nHost: {where}\r\n\r\n".encode())
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := stream.recv(1)):
        head += byte
    return int(head.split()[1]) if head else None
