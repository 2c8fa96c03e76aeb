"""Which listeners and socket files are the sandbox's own.

Without namespaces, a sandbox's listeners lie among the host's. A command never chooses a real port: the kernel picks
one, and the ledger maps the port that the command asked for to it. So it can take no port that the host counts on,
and two sandboxes can use the same one. A port is the sandbox's only while every socket that listens there is one that
the broker made listen, which the kernel is asked each time.
"""

import errno
import os
import socket
import stat

from safemcp.core.linux.files import birth_time
from safemcp.core.linux.listeners import cookie, listeners_on
from safemcp.core.sandbox.ledger import Ledger

_SPARE_PORTS = range(65500, 65536)  # above those that the kernel hands out


def map_port(ledger: Ledger, asked: int, real: int) -> None:
    ledger.remember(f"real port of {asked}", real)
    ledger.remember(f"asked port of {real}", asked)


def map_any_port(ledger: Ledger, real: int) -> int:
    """For a command that asked for no port. It is told the real one, unless that already stands for a listener."""
    for asked in (real, *_SPARE_PORTS):
        earlier = mapped_port(ledger, asked)
        if earlier in (None, real) or not listening_port(ledger, asked):
            map_port(ledger, asked, real)
            return asked
    raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))


def mapped_port(ledger: Ledger, asked: int) -> int | None:
    """None also if the kernel has since given that real port out for another."""
    real = ledger.number(f"real port of {asked}")
    return real if real and ledger.number(f"asked port of {real}") == asked else None


def claim_listener(ledger: Ledger, stream: socket.socket) -> None:
    ledger.remember(f"listener {cookie(stream)}")


def owners_of(ledger: Ledger, real: int) -> set[bool]:
    """For each listener on a real port, whether it is the sandbox's."""
    return {ledger.recalls(f"listener {found}") for found in listeners_on(real)}


def listening_port(ledger: Ledger, asked: int) -> int | None:
    """The real port that stands for `asked`, if the sandbox listens there and nobody else does."""
    real = mapped_port(ledger, asked) or asked
    return real if owners_of(ledger, real) == {True} else None


def claim_socket_file(ledger: Ledger, fd: int) -> None:
    ledger.remember(_identity(fd))


def is_own_socket_file(ledger: Ledger, fd: int) -> bool:
    return stat.S_ISSOCK(os.fstat(fd).st_mode) and ledger.recalls(_identity(fd))


def _identity(fd: int) -> str:
    """With the time at which it was made, since the host's next socket could get the inode of one that was removed."""
    status = os.fstat(fd)
    return f"socket file {status.st_dev} {status.st_ino} {birth_time(fd) or status.st_mtime_ns}"
