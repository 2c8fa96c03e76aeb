"""Unix sockets. A command reaches those that the sandbox's commands made, and those that are granted by their paths."""

import errno
import hashlib
import os
import shlex
import socket
import stat
from contextlib import ExitStack

from safemcp.core.errors import AccessDenied
from safemcp.core.linux.constants import AT_FDCWD
from safemcp.core.linux.files import closing
from safemcp.core.linux.traps import Trap
from safemcp.core.policy.paths import within_any
from safemcp.core.sandbox import ownership
from safemcp.core.sandbox.broker import lookup, writes
from safemcp.core.sandbox.broker.context import Area, Context, Refused
from safemcp.core.sandbox.broker.sockets import handling
from safemcp.core.sandbox.broker.sockets.addresses import Unix
from safemcp.core.sandbox.broker.verdicts import Kind
from safemcp.core.sandbox.broker.writes import failure
from safemcp.core.sandbox.plan import State
from safemcp.core.text import printable

# libc tries these by itself and does well without them, so a denial would only mislead.
_ASKED_BY_LIBC = ("/run/nscd", "/var/run/nscd", "/run/systemd", "/run/avahi-daemon", "/var/lib/sss", "/dev/log")


def bind(trap: Trap, context: Context, fd: int, asked: Unix) -> None:
    if asked.path:
        return _bind_path(trap, context, fd, asked)
    if not asked.name:
        asked = Unix(b"\0" + os.urandom(3).hex()[:5].encode())  # five digits, as when the kernel picks one
    with _take(trap, context, fd) as stream:
        stream.bind(_private_name(context, asked))
        context.sockets.names[handling.inode_of(stream)] = asked
    return trap.succeed()


def _bind_path(trap: Trap, context: Context, fd: int, asked: Unix) -> None:
    with context.alone(), lookup.entry(trap, AT_FDCWD, asked.path) as found:
        if _is_in_private_mount(context, found.parent) and context.area(found.parent) is Area.LANDLOCK:
            return trap.resume()
        if found.status():
            raise failure(errno.EADDRINUSE)
        if not context.is_writable(found.parent):
            raise failure(errno.EROFS if context.view.rest_is_read_only else errno.EACCES)
        with writes.creating(trap, context, found, Kind.SPECIAL), _take(trap, context, fd) as stream:
            _bind_at(stream, found, asked.path, whole=context.view.own_network)
            context.sockets.names[handling.inode_of(stream)] = asked
        with closing(found.open(os.O_PATH)) as made:
            ownership.claim_socket_file(context.ledger, made)
    return trap.succeed()


def _bind_at(stream: socket.socket, found: lookup.Found, given: str, *, whole: bool) -> None:
    """There is no bindat, so only the last name is safe from a link that is swapped in.

    With namespaces the kernel answers `getsockname`, and only the broker could swap one. A path without links is then
    bound `whole`.
    """
    if whole and (given == found.path or found.path.endswith(f"/{given}")):
        os.chdir(found.path.removesuffix(given) or "/")
        stream.bind(given)
    else:
        os.fchdir(found.fd)
        stream.bind(found.name)


def _is_in_private_mount(context: Context, path: str) -> bool:
    return context.view.own_network and context.is_private(path)


def connect(trap: Trap, context: Context, fd: int, asked: Unix) -> None:
    with ExitStack() as held:
        address = _private_name(context, asked)
        if asked.path:
            with lookup.file(trap, AT_FDCWD, asked.path, follow=True) as found:
                file = held.enter_context(closing(found.open(os.O_PATH)))
                _require_reachable(context, file, found.path)
            address = b"/proc/self/fd/%d" % file
        stream = held.enter_context(_take(trap, context, fd))
        handling.connect_later(trap, context, stream, lambda: stream.connect(address), held)


def _require_reachable(context: Context, file: int, path: str) -> None:
    if _is_in_private_mount(context, path) or ownership.is_own_socket_file(context.ledger, file):
        return
    if path in dict(context.grants) and not context.rules.refusal(path, "read"):
        return
    if not (stat.S_ISSOCK(os.fstat(file).st_mode) or context.marks.get(path) is State.MASKED):
        raise failure(errno.ECONNREFUSED)
    if within_any(path, _ASKED_BY_LIBC):
        raise failure(errno.EACCES)
    reason = f"no command of this sandbox made the socket {printable(path)}"
    remedy = f"The operator can grant it by its path, with --write {shlex.quote(printable(path))}."
    raise Refused(errno.EACCES, "connect", AccessDenied("host", reason, remedy, resource=path, rule="host's socket"))


def _take(trap: Trap, context: Context, fd: int) -> socket.socket:
    stream = handling.take(trap, context, fd)
    if stream.family != socket.AF_UNIX:
        stream.close()
        raise failure(errno.EAFNOSUPPORT)
    return stream


def _private_name(context: Context, asked: Unix) -> bytes:
    """The abstract name that stands for this one. The sandbox's directory makes it differ from any other's."""
    return b"\0safemcp-" + hashlib.sha256(os.fsencode(context.plan.state) + asked.name).hexdigest().encode()
