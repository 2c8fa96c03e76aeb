"""Opening a terminal for a command."""

import errno
import os

from safemcp.core.linux.constants import TIOCGPTPEER, UNIX98_PTY_SLAVE_MAJOR
from safemcp.core.linux.files import closing, ioctl
from safemcp.core.linux.traps import Trap
from safemcp.core.sandbox.broker.context import Context


def open_peer(trap: Trap, context: Context) -> None:
    """A new pty's other end, without namespaces.

    The host's /dev/pts stays closed, since others' terminals are there. Holding the master proves this one.
    """
    flags = trap.int_arg(2)
    with (
        closing(trap.take(trap.int_arg(0))) as master,
        closing(ioctl(master, TIOCGPTPEER, flags & (os.O_ACCMODE | os.O_NONBLOCK) | os.O_NOCTTY)) as peer,
    ):
        trap.succeed(trap.give(peer, cloexec=bool(flags & os.O_CLOEXEC)))


def open_controlling(trap: Trap, flags: int) -> int:
    """What /dev/tty means to the command. It starts with no terminal, so this is a pty that it has taken."""
    device = trap.terminal()
    if os.major(device) != UNIX98_PTY_SLAVE_MAJOR:
        raise OSError(errno.ENXIO, os.strerror(errno.ENXIO))
    trap.confirm()
    return os.open(f"/dev/pts/{os.minor(device)}", flags & os.O_ACCMODE | os.O_NOCTTY | os.O_NONBLOCK)
