"""Connections from programs that know of no proxy. All that they give is an address, which may stand for a name."""

import asyncio
import errno
import socket
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from safemcp.core.egress.gate import Gate, tls_names
from safemcp.core.egress.hosts_file import names_at
from safemcp.core.egress.http import HTTP_PORT, carry
from safemcp.core.egress.names import StandIns
from safemcp.core.linux.listeners import listeners_on
from safemcp.core.policy.hosts import LOCALHOST, canonical_host, is_loopback
from safemcp.core.process.channel import Channel
from safemcp.core.process.messages import NotConnected, Ready

HEAD_START = 0.05

_UNSPECIFIED = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # as the kernel takes them in `connect`


class Caller:
    """The command's `connect`, which hears one answer. With no channel, it has returned already."""

    def __init__(self, channel: Channel | None, *, patient: bool) -> None:
        self._channel = channel
        self.patient = patient

    def tell(self, outcome: Ready | NotConnected) -> None:
        channel, self._channel = self._channel, None
        if channel:
            with channel, suppress(OSError):
                channel.send(outcome, wait=False)


class _Meaning(NamedTuple):
    host: str
    tls_names: Collection[str | None]


async def serve_direct(
    stream: socket.socket, target: tuple[str, int], caller: Caller, gate: Gate, stand_ins: StandIns
) -> None:
    """Raises Failure or OSError, which the caller has yet to hear of."""
    written, port = target
    try:
        address = canonical_host(written)
    except ValueError:
        raise ConnectionRefusedError(errno.ECONNREFUSED, "not an address") from None
    address = _UNSPECIFIED.get(address, address)
    host, names = _meaning(address, port, gate, stand_ins)
    if is_loopback(address):
        gate = gate.without_upstream()
        if not gate.allows(host, port) and _nothing_listens_on(port):
            # No flag would help, and a script that waits for its own server does this many times.
            raise ConnectionRefusedError(errno.ECONNREFUSED, "nothing listens there")
    await gate.admit(host, port)
    if not caller.patient and not is_loopback(address):
        # The program meant not to block, and may have other connections to look after.
        asyncio.get_running_loop().call_later(HEAD_START, caller.tell, Ready())
    route = await gate.route(host, port, plain=port == HTTP_PORT)

    async def connected() -> None:
        caller.tell(Ready())

    await carry(stream, gate, route, names, connected)


def _meaning(address: str, port: int, gate: Gate, stand_ins: StandIns) -> _Meaning:
    if name := stand_ins.name_of(address):
        return _Meaning(name, tls_names(name))
    listed = names_at(address)
    allowed = [name for name in listed if gate.allows(name, port)]
    is_granted = gate.allows(address, port)
    for name in allowed:
        if not is_loopback(name) and any(hosts.named(name, port) for hosts in gate.lists):
            # A client that was given the address itself sends no name.
            return _Meaning(name, [*allowed, None] if is_granted else allowed)
    if listed and not allowed and not is_granted and address not in LOCALHOST:
        return _Meaning(listed[0], listed[:1])  # so that the denial names the flag for the name
    return _Meaning(address, tls_names(address))


def _nothing_listens_on(port: int) -> bool:
    try:
        return not listeners_on(port)
    except OSError:
        return False
