"""Published ports: the host's 127.0.0.1:PORT leads to that port of the sandbox.

The caller listens, so that a port in use stops the start. The launcher accepts and connects inside, and the proxy moves
the bytes.
"""

import errno
import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress

from safemcp.core.errors import ConfinementError
from safemcp.core.policy.hosts import LOCALHOST
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.messages import Relay


def listen_on_host(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
    except OSError as error:
        in_use = error.errno == errno.EADDRINUSE
        cause = "it is already in use" if in_use else os.strerror(error.errno or errno.EIO)
        remedy = "Stop the program that listens there, or publish another port." if in_use else "Publish another port."
        raise ConfinementError("port-unavailable", f"Cannot publish 127.0.0.1:{port}: {cause}.", remedy) from None
    listener.setblocking(False)
    return listener


def has_room(proxy: Channel) -> bool:
    poller = select.poll()
    poller.register(proxy, select.POLLOUT)
    return bool(poller.poll(0))


def forward(
    listener: socket.socket, inner_port: Callable[[int], int | None], proxy: Channel, *, wait: bool = False
) -> None:
    """Take one connection. It is closed at once if nothing listens inside."""
    with suppress(OSError), listener.accept()[0] as outside:
        port = inner_port(listener.getsockname()[1])
        if port and (inside := _connect(port)):
            with inside:
                proxy.send(Relay(Descriptor(outside.fileno()), Descriptor(inside.fileno())), wait=wait)


def _connect(port: int) -> socket.socket | None:
    """Without waiting: on loopback, a refusal is known as soon as the call returns."""
    for address in LOCALHOST:
        inside = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        inside.setblocking(False)
        started = inside.connect_ex((address, port)) in (0, errno.EINPROGRESS)
        if started and not inside.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return inside
        inside.close()
    return None
