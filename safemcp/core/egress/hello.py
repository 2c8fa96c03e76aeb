"""The name that a client asks for in TLS, since one address may serve many sites.

OpenSSL reads the hello, as the start of a handshake that goes no further.
"""

import asyncio
import functools
import re
import socket
import ssl
from collections.abc import Collection
from typing import NamedTuple

from safemcp.core.egress.streams import read
from safemcp.core.policy.hosts import canonical_host

HELLO_TIMEOUT = 30.0
MAX_HELLO = 1 << 16

_HANDSHAKE = 0x16
# Some servers ignore a record's version, so the first byte would be the safest test. But MySQL and MongoDB start with
# a length, which can be any byte.
_TLS = re.compile(
    rb"""
      [\x14-\x18] \x03   # any record of version 3.x
    | \x16 .... \x01     # a hello, in a record of any version
    | \x15 .. \x00\x02   # an alert, likewise
    | \x80 . \x01        # a hello in the format of SSL 2
    """,
    re.DOTALL | re.VERBOSE,
)
_BYTES_TO_TELL = {0x14: 2, 0x15: 5, 0x16: 6, 0x17: 2, 0x18: 2, 0x80: 3}  # by the first byte


class BadHello(Exception):
    """The text says what the client did."""


class Opening(NamedTuple):
    """A client's first bytes, and the canonical name that they ask for."""

    data: bytes
    is_tls: bool = False
    name: str | None = None


class _Handshake(ssl.SSLObject):
    heard = False
    name: str | None = None


def _hear(handshake: object, name: str | None, context: object) -> int:
    assert isinstance(handshake, _Handshake)
    handshake.heard, handshake.name = True, name
    return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE


@functools.cache
def _context() -> ssl.SSLContext:
    """It accepts all that it can, since how strong a connection must be is for its two ends to say."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
    context.set_ciphers("ALL:@SECLEVEL=0")
    context.sslobject_class = _Handshake
    context.sni_callback = _hear
    return context


async def checked_opening(client: socket.socket, data: bytes, names: Collection[str | None]) -> Opening:
    """The client's first bytes, once they are known not to be TLS or to ask for one of `names`. Raises BadHello.

    `data` is what it has sent already. None among `names` admits a hello that has no name, and no names any hello.
    """
    data = data or await read(client)  # with no time limit: in some protocols the server speaks first
    try:
        async with asyncio.timeout(HELLO_TIMEOUT):
            while data and len(data) < _BYTES_TO_TELL.get(data[0], 0) and (more := await read(client)):
                data += more
            if not _TLS.match(data):
                return Opening(data)
            if data[0] != _HANDSHAKE:
                raise BadHello("its TLS does not start with a hello")
            name, data = await _read_hello(client, data)
    except TimeoutError:
        raise BadHello(f"its TLS hello took over {HELLO_TIMEOUT:g} seconds") from None
    if names and name not in names:
        raise BadHello(f"its TLS hello asks for {name}" if name else "its TLS hello names no host")
    return Opening(data, True, name)


async def _read_hello(client: socket.socket, piece: bytes) -> tuple[str | None, bytes]:
    """The canonical name, and all that was read."""
    incoming = ssl.MemoryBIO()
    handshake = _context().wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    assert isinstance(handshake, _Handshake)
    received = bytearray()
    while piece:
        incoming.write(piece[: MAX_HELLO - len(received)])
        received += piece
        try:
            handshake.do_handshake()
        except ssl.SSLWantReadError:
            if len(received) >= MAX_HELLO:
                raise BadHello(f"its TLS hello is over {MAX_HELLO >> 10} KiB") from None
            piece = await read(client)
        except ssl.SSLError:
            break
    if not handshake.heard:
        raise BadHello("its TLS hello is malformed")
    try:
        return handshake.name and canonical_host(handshake.name), bytes(received)
    except ValueError:
        raise BadHello("its TLS hello asks for a malformed name") from None
