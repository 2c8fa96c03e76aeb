"""Getting hold of a command's socket, and acting on it without holding up the command's other calls."""

import errno
import os
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack

from safemcp.core.linux.traps import Trap
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.writes import failure

# By the kernel's names for them. What is needed to make another.
_PROTOCOLS = {
    "TCP": (socket.AF_INET, socket.SOCK_STREAM),
    "TCPv6": (socket.AF_INET6, socket.SOCK_STREAM),
    "UNIX-STREAM": (socket.AF_UNIX, socket.SOCK_STREAM),
    "UNIX": (socket.AF_UNIX, socket.SOCK_SEQPACKET),
    "NETLINK": (socket.AF_NETLINK, socket.SOCK_RAW),
}
_MAX_TWINS = 256
_MAX_WAITING = 256

_waiting = threading.BoundedSemaphore(_MAX_WAITING)


class Settled(OSError):
    """A twin that listens or is connected already, and is out of our hands."""


def take(trap: Trap, context: Context, fd: int) -> socket.socket:
    """The command's own socket, for the handler to close.

    Docker forbids taking another process's descriptor. There the command's socket is replaced by a twin of our making,
    which we hold until `let_go`. The options that it had set are lost.
    """
    protocol = trap.socket_protocol(fd)
    try:
        taken = trap.take(fd)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS) or protocol not in _PROTOCOLS:
            raise
        return _twin(trap, context, fd, protocol)
    try:
        return socket.socket(fileno=taken)
    except OSError:  # another thread has just put a file there
        os.close(taken)
        raise


def _twin(trap: Trap, context: Context, fd: int, protocol: str) -> socket.socket:
    inode = trap.inode(fd)
    if inode in context.sockets.settled:
        raise Settled(errno.EISCONN, os.strerror(errno.EISCONN))
    twins = context.sockets.twins
    if inode not in twins:
        twin = socket.socket(*_PROTOCOLS[protocol])
        twin.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as nearly every server does
        replace(trap, fd, twin)
        inode = inode_of(twin)
        twins[inode] = twin
        if len(twins) > _MAX_TWINS:
            twins.pop(next(iter(twins))).close()
    return socket.socket(fileno=os.dup(twins[inode].fileno()))


def let_go(context: Context, stream: socket.socket) -> None:
    """Before it listens or connects, so that it ends when the command closes it."""
    if twin := context.sockets.twins.pop(inode_of(stream), None):
        context.sockets.settled.add(inode_of(stream))
        twin.close()


def replace(trap: Trap, fd: int, stream: socket.socket) -> None:
    flags = trap.descriptor_flags(fd)
    os.set_blocking(stream.fileno(), not flags & os.O_NONBLOCK)
    trap.give(stream.fileno(), replacing=fd, cloexec=bool(flags & os.O_CLOEXEC))


def inode_of(stream: socket.socket) -> int:
    return os.fstat(stream.fileno()).st_ino


def is_tcp(stream: socket.socket) -> bool:
    return stream.family in (socket.AF_INET, socket.AF_INET6) and stream.type == socket.SOCK_STREAM


def connect_later(
    trap: Trap, context: Context, stream: socket.socket, connect: Callable[[], None], held: ExitStack
) -> None:
    """Answer the call from a thread: whether a socket blocks is the command's to change, at any moment.

    The thread takes over what `held` holds.
    """

    def finish(resources: ExitStack) -> None:
        code = 0
        with resources:
            try:
                connect()
            except OSError as error:
                code = error.errno or errno.EINVAL
            except RuntimeError:  # the user has no more tasks
                code = errno.EAGAIN
            if code:
                context.sockets.settled.discard(inode_of(stream))
        _waiting.release()
        if code:
            trap.fail(code)
        else:
            trap.succeed()

    if not _waiting.acquire(blocking=False):
        raise failure(errno.EAGAIN)
    let_go(context, stream)
    resources = held.pop_all()
    try:
        threading.Thread(target=finish, args=[resources], daemon=True).start()
    except RuntimeError:  # the user has no more tasks
        resources.close()
        _waiting.release()
        raise failure(errno.EAGAIN) from None
