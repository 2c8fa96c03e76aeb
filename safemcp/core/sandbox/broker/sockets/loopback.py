"""The sandbox's TCP loopback, without namespaces. sandbox/ownership.py says how its ports are kept apart."""

import errno
import select
import socket
import threading
from contextlib import ExitStack

from safemcp.core.linux.constants import TCP_SYN_SENT
from safemcp.core.linux.loopback import disconnect
from safemcp.core.linux.traps import Trap
from safemcp.core.sandbox import ownership
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.sockets import handling
from safemcp.core.sandbox.broker.sockets.addresses import Internet
from safemcp.core.sandbox.broker.writes import failure

_DEVICE = b"lo\0"
_NAME_SIZE = 16
_LONGEST_QUEUE = 4096
_HANDSHAKE_SECONDS = 0.5  # a SYN is first sent again after a second


def pin(stream: socket.socket, family: int | None = None) -> None:
    """Tie a socket to the loopback device, which only a capability can undo. It then meets no other interface."""
    if not handling.is_tcp(stream) or family not in (None, stream.family):
        raise failure(errno.EAFNOSUPPORT)
    if stream.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _NAME_SIZE) != _DEVICE:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _DEVICE)


def bind(context: Context, stream: socket.socket, asked: Internet) -> None:
    if not asked.is_local:
        raise failure(errno.EADDRNOTAVAIL)
    pin(stream, asked.family)
    ledger = context.ledger
    with ledger.alone():
        # On the port that the sandbox had before, so that the kernel judges a clash. Unless another listens there now.
        real = ownership.mapped_port(ledger, asked.port) or 0
        stream.bind((asked.written, 0 if False in ownership.owners_of(ledger, real) else real))
        _map(context, stream, asked.port)


def _map(context: Context, stream: socket.socket, asked: int) -> None:
    address, real, *_ = stream.getsockname()
    if asked:
        ownership.map_port(context.ledger, asked, real)
    else:
        asked = ownership.map_any_port(context.ledger, real)
    if asked != real:
        context.sockets.names[handling.inode_of(stream)] = Internet(address, asked)


def listen(context: Context, stream: socket.socket) -> None:
    """With the longest queue, since `handshake` does not wait for room in one.

    Never on a granted service's port, which the kernel may hand out while the service is down. The proxy would bring
    the command what is meant for that service, and that may be a secret.
    """
    pin(stream)
    of_services = {port for _, port in context.plan.services}
    with context.ledger.alone():
        bound = stream.getsockname()[1]
        if bound in of_services:
            raise failure(errno.EADDRINUSE)
        if False in ownership.owners_of(context.ledger, bound):  # SO_REUSEPORT would let it share their connections
            raise failure(errno.EADDRINUSE)
        ownership.claim_listener(context.ledger, stream)
        stream.listen(_LONGEST_QUEUE)
        real = stream.getsockname()[1]
        if real in of_services:  # it was not bound, so the kernel has chosen just now
            disconnect(stream.fileno())
            raise failure(errno.EADDRINUSE)
        if real != bound:
            _map(context, stream, 0)


def connect(trap: Trap, context: Context, fd: int, real: Internet) -> None:
    with ExitStack() as held:
        stream = held.enter_context(handling.take(trap, context, fd))
        pin(stream, real.family)
        handling.connect_later(trap, context, stream, lambda: handshake(stream, real), held)


def handshake(stream: socket.socket, address: tuple[str, int]) -> None:
    """Connect at once or not at all. The kernel would try again for minutes, and the port may be another's by then."""
    timer = threading.Timer(_HANDSHAKE_SECONDS, _give_up, [stream])  # for a socket that blocks
    timer.start()
    try:
        stream.connect(address)
    except BlockingIOError as error:
        if error.errno != errno.EINPROGRESS:
            raise
        poller = select.poll()
        poller.register(stream, select.POLLOUT)
        poller.poll(_HANDSHAKE_SECONDS * 1000)
    finally:
        timer.cancel()
        timer.join()
        _give_up(stream)
    if code := stream.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise failure(code)


def _give_up(stream: socket.socket) -> None:
    """If it is still trying. That leaves it with an error."""
    [state] = stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)
    if state == TCP_SYN_SENT:
        disconnect(stream.fileno())
