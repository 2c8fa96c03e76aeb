"""Talking to the operator's proxy. It may echo what we sent, so no message quotes more of its reply than the status."""

import socket
from http import HTTPStatus
from urllib.parse import quote

import h11

from safemcp.core.egress.streams import read, write
from safemcp.core.policy.upstream import Upstream

MAX_REPLY = 1 << 14


class NoTunnel(OSError):
    """The text says what the upstream did."""


def refusal(status: int) -> str:
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        return "the upstream proxy wants another user name or password (407), which the operator gives in its URL"
    return f"the upstream proxy answered {status}"


async def ask_for_tunnel(stream: socket.socket, upstream: Upstream, where: str) -> None:
    """Raises OSError. The reply is read a byte at a time, since what follows it is the server's."""
    state = h11.Connection(h11.CLIENT)
    request = h11.Request(method="CONNECT", target=where, headers=[(b"Host", where.encode()), *upstream.headers])
    await write(stream, state.send(request) + (state.send(h11.EndOfMessage()) or b""))
    try:
        for _ in range(MAX_REPLY):
            state.receive_data(await read(stream, 1))
            if isinstance(reply := state.next_event(), h11.Response):
                if reply.status_code >= HTTPStatus.MULTIPLE_CHOICES:
                    raise NoTunnel(refusal(reply.status_code))
                return
    except h11.RemoteProtocolError:
        pass
    raise NoTunnel("the upstream proxy did not give a valid HTTP response")


def blanking(upstream: Upstream | None) -> dict[bytes, bytes]:
    """Blanks for the credential, also as a link would spell it. The length stays, so Content-Length holds."""
    credential = upstream.credential.rstrip(b"=") if upstream else b""
    spellings = (credential, quote(credential).encode(), quote(credential, safe="").encode())
    return {spelling: b"*" * len(spelling) for spelling in spellings if spelling}
