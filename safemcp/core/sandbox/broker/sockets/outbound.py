"""Connections and DNS questions that are not for the sandbox itself. They lead to the proxy, which decides them."""

import errno
import os
import socket
from contextlib import ExitStack, suppress

from safemcp.core.linux.loopback import disconnect
from safemcp.core.linux.traps import Trap
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import BadMessage
from safemcp.core.process.messages import NotConnected, Ready
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.sockets import handling, loopback
from safemcp.core.sandbox.broker.sockets.addresses import Internet
from safemcp.core.sandbox.broker.writes import failure
from safemcp.core.sandbox.runtimes.interface import Target

_PATIENCE_SECONDS = 5
_MAX_REMEMBERED = 1024


def connect(trap: Trap, context: Context, fd: int, target: Target) -> None:
    """The command's socket is connected to one that the proxy gets. That is real TCP, since clients set its options."""
    with ExitStack() as held:
        stream = held.enter_context(handling.take(trap, context, fd))
        loopback.pin(stream)
        listener = held.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(_PATIENCE_SECONDS)
        handling.connect_later(trap, context, stream, lambda: _lead_to_proxy(context, stream, listener, target), held)


def _lead_to_proxy(context: Context, stream: socket.socket, listener: socket.socket, target: Target) -> None:
    address = "127.0.0.1" if stream.family == socket.AF_INET else "::ffff:127.0.0.1"
    loopback.handshake(stream, (address, listener.getsockname()[1]))
    answer, far_answer = Channel.pair()
    with answer:
        with far_answer, _accept_from(stream, listener) as far:
            patient = os.get_blocking(stream.fileno())
            context.caller.to_proxy(far, target, answer=far_answer if target else None, patient=patient)
        if target and (code := _verdict(answer)):
            disconnect(stream.fileno())
            raise failure(code)


def _accept_from(stream: socket.socket, listener: socket.socket) -> socket.socket:
    while True:
        far, peer = listener.accept()
        if peer == ("127.0.0.1", stream.getsockname()[1]):
            return far
        far.close()


def _verdict(answer: Channel) -> int:
    """The errno, or 0."""
    with suppress(BadMessage):
        match answer.receive(Ready, NotConnected):
            case Ready():
                return 0
            case NotConnected(code):
                return code
    return errno.ECONNREFUSED


def inert_socket(trap: Trap, flags: int) -> None:
    """In place of a UDP socket, which could send anywhere. It reaches nothing until `connect_to_name_stub`."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as inert:
        inert.setblocking(not flags & socket.SOCK_NONBLOCK)
        trap.succeed_with(inert.fileno(), cloexec=bool(flags & socket.SOCK_CLOEXEC))


def connect_to_name_stub(trap: Trap, context: Context, fd: int, server: Internet) -> None:
    """A SEQPACKET pair keeps datagrams whole, and ignores the address in a `sendto`."""
    theirs, stubs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs, stubs:
        context.caller.to_name_stub(stubs)
        handling.replace(trap, fd, theirs)
        known = context.sockets.name_servers
        known[handling.inode_of(theirs)] = server
        if len(known) > _MAX_REMEMBERED:
            del known[next(iter(known))]
    trap.succeed()
