"""The handlers for sockets.

With namespaces the sandbox has a network of its own, which leads nowhere, so any call can be resumed. The broker steps
in to hand a connection to the proxy, and to tell the sandbox's socket files from the host's.

Without, no bind, listen or connect is resumed. The broker makes the call on the command's socket, with an address that
it has judged, and ties every TCP socket to the loopback device first. A command gets no datagram socket at all.
"""

import errno
import socket

from safemcp.core.linux.constants import SOCKLEN
from safemcp.core.linux.listeners import listeners_on
from safemcp.core.linux.traps import Trap
from safemcp.core.policy.hosts import LOCALHOST
from safemcp.core.process.messages import Denied
from safemcp.core.sandbox import ownership
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.sockets import addresses, handling, loopback, outbound, unix
from safemcp.core.sandbox.broker.sockets.addresses import Internet, Unix
from safemcp.core.sandbox.broker.writes import failure

_DNS_PORT = 53
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_NO_UDP = Denied("network", "UDP", "Without namespaces, UDP serves only to look names up. Use TCP or a unix socket.")


def bind(trap: Trap, context: Context, fd: int, address: int, length: int) -> None:
    asked = addresses.read(trap, address, length)
    if isinstance(asked, Unix) and (asked.path or not context.view.own_network):
        return unix.bind(trap, context, fd, asked)
    if isinstance(asked, Internet) and _is_tcp(trap, fd) and _is_taken_by_a_service(context, asked):
        raise failure(errno.EADDRINUSE)
    if context.view.own_network:
        return trap.resume()
    with handling.take(trap, context, fd) as stream:
        if stream.family == socket.AF_NETLINK:  # to list the interfaces
            stream.bind((0, 0))
            handling.let_go(context, stream)
        elif not isinstance(asked, Internet):
            raise failure(errno.EAFNOSUPPORT)
        elif handling.is_tcp(stream):
            loopback.bind(context, stream, asked)
        else:
            context.caller.deny(_NO_UDP)
            raise failure(errno.EPERM)
    return trap.succeed()


def _is_taken_by_a_service(context: Context, asked: Internet) -> bool:
    """Connections to the proxy's port, or to a granted service's, go there. A listener would never get one."""
    plan = context.plan
    services = [*plan.services, ("127.0.0.1", plan.proxy_port)] if plan.policy.host_patterns else []
    return any(port == asked.port and asked.host in (host, *_LOOPBACK_FOR) for host, port in services)


def connect(trap: Trap, context: Context, fd: int, address: int, length: int) -> None:
    asked = addresses.read(trap, address, length)
    if isinstance(asked, Unix) and (asked.path or not context.view.own_network):
        return unix.connect(trap, context, fd, asked)
    if isinstance(asked, Internet) and _is_tcp(trap, fd):
        return _connect_tcp(trap, context, fd, asked)
    if context.view.own_network:
        return trap.resume()
    if isinstance(asked, Internet) and asked.port == _DNS_PORT:
        return outbound.connect_to_name_stub(trap, context, fd, asked)
    raise failure(errno.ENETUNREACH)  # with no denial: libc connects UDP sockets only to sort addresses


def _connect_tcp(trap: Trap, context: Context, fd: int, asked: Internet) -> None:
    if (trap.socket_protocol(fd) == "TCPv6") != (asked.family == socket.AF_INET6):
        raise failure(errno.EAFNOSUPPORT)
    plan = context.plan
    target = _LOOPBACK_FOR.get(asked.host, asked.host), asked.port
    if target == ("127.0.0.1", plan.proxy_port) and plan.policy.host_patterns:
        return outbound.connect(trap, context, fd, None)
    if asked.is_local and target not in plan.services:
        if context.view.own_network and _may_listen_here(asked.port):
            return trap.resume()
        if not context.view.own_network and (real := ownership.listening_port(context.ledger, asked.port)):
            return loopback.connect(trap, context, fd, Internet(asked.written, real))
        # The host listens there, and no flag is missing: a client of `localhost` tries both of its addresses.
        is_granted = target[0] in LOCALHOST and any((host, asked.port) in plan.services for host in LOCALHOST)
        if is_granted or asked.port in plan.policy.commands.publish:
            raise failure(errno.ECONNREFUSED)
    return outbound.connect(trap, context, fd, target)


def _may_listen_here(port: int) -> bool:
    try:
        return bool(listeners_on(port))
    except OSError:
        return True  # all that is lost is the denial


def _is_tcp(trap: Trap, fd: int) -> bool:
    return trap.socket_protocol(fd) in ("TCP", "TCPv6")


# The rest are trapped only without namespaces.


def udp_socket(trap: Trap, context: Context, flags: int) -> None:
    outbound.inert_socket(trap, flags)


def listen(trap: Trap, context: Context, fd: int, backlog: int) -> None:
    try:
        stream = handling.take(trap, context, fd)
    except handling.Settled:
        return trap.succeed()
    with stream:
        handling.let_go(context, stream)
        if stream.family == socket.AF_UNIX:
            stream.listen(backlog)
        else:
            loopback.listen(context, stream)
    return trap.succeed()


def getsockname(trap: Trap, context: Context, fd: int, address: int, length_address: int) -> None:
    """A program sees the address that it asked for, and not the one that stands for it."""
    inode = trap.inode(fd)
    name = context.sockets.names.get(inode) or context.sockets.name_servers.get(inode)
    if not name:
        return trap.resume()
    _write_address(trap, name.packed(), address, length_address)
    return trap.succeed()


def recvfrom(trap: Trap, context: Context, fd: int, address: int, length_address: int) -> None:
    """c-ares drops an answer that is not from its server. The kernel will leave what we write as it is."""
    if server := context.sockets.name_servers.get(trap.inode(fd)):
        _write_address(trap, server.packed(), address, length_address)
    trap.resume()


def _write_address(trap: Trap, packed: bytes, address: int, length_address: int) -> None:
    [room] = SOCKLEN.unpack(trap.read(length_address, SOCKLEN.size).ljust(SOCKLEN.size, b"\0"))
    trap.write(address, packed[:room])
    trap.write(length_address, SOCKLEN.pack(len(packed)))


def setsockopt(trap: Trap, context: Context, fd: int, level: int, option: int, value: int) -> None:
    """The options that libc's resolver needs of a UDP socket, and the one that a twin must not lose."""
    if not _is_tcp(trap, fd):
        return trap.succeed()
    if (level, option) != (socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
        return trap.resume()
    with handling.take(trap, context, fd) as stream:
        stream.setsockopt(level, option, trap.read(value, SOCKLEN.size))
    return trap.succeed()
