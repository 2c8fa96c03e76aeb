"""Each trapped system call, and the handler that answers it.

A handler runs in the supervisor, which has the command's identity and no more. It answers the call, or raises OSError
to fail it. It may resume a call only where Landlock, or a register, then decides: the command can change its memory.
"""

import errno
import os
from collections.abc import Callable

from safemcp.core.linux.constants import AT_FDCWD as CWD
from safemcp.core.linux.constants import AT_REMOVEDIR, UMODE_MASK
from safemcp.core.linux.constants import AT_SYMLINK_NOFOLLOW as NOFOLLOW
from safemcp.core.linux.processes import signals_held
from safemcp.core.linux.traps import Trap
from safemcp.core.sandbox.broker import (
    companions,
    debuggers,
    denials,
    metadata,
    opens,
    signals,
    system_v,
    terminals,
    writes,
)
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.git import install
from safemcp.core.sandbox.broker.sockets import calls as sockets

Argument = Callable[[Trap], int | None]


def word(position: int) -> Argument:
    """An address or a size."""
    return lambda trap: trap.args[position]


def integer(position: int) -> Argument:
    return lambda trap: trap.int_arg(position)


def long(position: int) -> Argument:
    return lambda trap: trap.long_arg(position)


def mode(position: int) -> Argument:
    return lambda trap: trap.args[position] & UMODE_MASK


def always(value: int | None) -> Argument:
    return lambda trap: value


_HERE, _NONE, _NO_PATH = always(CWD), always(0), always(None)
_XATTR = (word(1), word(2), word(3), integer(4))

# For each call: its handler, and the arguments that the handler takes after the trap and the context.
CALLS: dict[str, tuple[Callable[..., None], tuple[Argument, ...]]] = {
    "open": (opens.open_file, (_HERE, word(0), integer(1), mode(2))),
    "openat": (opens.open_file, (integer(0), word(1), integer(2), mode(3))),
    "creat": (opens.open_file, (_HERE, word(0), always(os.O_WRONLY | os.O_CREAT | os.O_TRUNC), mode(1))),
    "truncate": (opens.truncate, (word(0), long(1))),
    "stat": (companions.describe, (_HERE, word(0), _NONE, always(None), word(1))),
    "lstat": (companions.describe, (_HERE, word(0), always(NOFOLLOW), always(None), word(1))),
    "newfstatat": (companions.describe, (integer(0), word(1), integer(3), always(None), word(2))),
    "statx": (companions.describe, (integer(0), word(1), integer(2), integer(3), word(4))),
    "close": (install.close, ()),
    "mkdir": (writes.mkdir, (_HERE, word(0), mode(1))),
    "mkdirat": (writes.mkdir, (integer(0), word(1), mode(2))),
    "mknod": (writes.mknod, (_HERE, word(0), mode(1))),
    "mknodat": (writes.mknod, (integer(0), word(1), mode(2))),
    "symlink": (writes.symlink, (word(0), _HERE, word(1))),
    "symlinkat": (writes.symlink, (word(0), integer(1), word(2))),
    "link": (writes.link, (_HERE, word(0), _HERE, word(1), _NONE)),
    "linkat": (writes.link, (integer(0), word(1), integer(2), word(3), integer(4))),
    "rename": (writes.rename, (_HERE, word(0), _HERE, word(1), _NONE)),
    "renameat": (writes.rename, (integer(0), word(1), integer(2), word(3), _NONE)),
    "renameat2": (writes.rename, (integer(0), word(1), integer(2), word(3), integer(4))),
    "unlink": (writes.unlink, (_HERE, word(0), _NONE)),
    "rmdir": (writes.unlink, (_HERE, word(0), always(AT_REMOVEDIR))),
    "unlinkat": (writes.unlink, (integer(0), word(1), integer(2))),
    "chmod": (metadata.chmod, (_HERE, word(0), mode(1))),
    "fchmod": (metadata.chmod, (integer(0), _NO_PATH, mode(1))),
    "fchmodat": (metadata.chmod, (integer(0), word(1), mode(2))),
    "chown": (metadata.chown, (_HERE, word(0), integer(1), integer(2), _NONE)),
    "lchown": (metadata.chown, (_HERE, word(0), integer(1), integer(2), always(NOFOLLOW))),
    "fchown": (metadata.chown, (integer(0), _NO_PATH, integer(1), integer(2), _NONE)),
    "fchownat": (metadata.chown, (integer(0), word(1), integer(2), integer(3), integer(4))),
    "utimensat": (metadata.utime, (integer(0), word(1), word(2), integer(3))),
    "setxattr": (metadata.set_attribute, (_HERE, word(0), _NONE, *_XATTR)),
    "lsetxattr": (metadata.set_attribute, (_HERE, word(0), always(NOFOLLOW), *_XATTR)),
    "fsetxattr": (metadata.set_attribute, (integer(0), _NO_PATH, _NONE, *_XATTR)),
    "removexattr": (metadata.remove_attribute, (_HERE, word(0), _NONE, word(1))),
    "lremovexattr": (metadata.remove_attribute, (_HERE, word(0), always(NOFOLLOW), word(1))),
    "fremovexattr": (metadata.remove_attribute, (integer(0), _NO_PATH, _NONE, word(1))),
    "socket": (sockets.udp_socket, (integer(1),)),
    "bind": (sockets.bind, (integer(0), word(1), integer(2))),
    "listen": (sockets.listen, (integer(0), integer(1))),
    "connect": (sockets.connect, (integer(0), word(1), integer(2))),
    "getsockname": (sockets.getsockname, (integer(0), word(1), word(2))),
    "recvfrom": (sockets.recvfrom, (integer(0), word(4), word(5))),
    "setsockopt": (sockets.setsockopt, (integer(0), integer(1), integer(2), word(3))),
    "shmget": (system_v.get, (integer(0), long(1), integer(2))),
    "semget": (system_v.get, (integer(0), integer(1), integer(2))),
    "msgget": (system_v.get, (integer(0), _NONE, integer(1))),
    "shmctl": (system_v.control, (integer(0), integer(1))),
    "semctl": (system_v.control, (integer(0), integer(2))),
    "msgctl": (system_v.control, (integer(0), integer(1))),
    "shmat": (system_v.use, (integer(0),)),
    "semop": (system_v.use, (integer(0),)),
    "semtimedop": (system_v.use, (integer(0),)),
    "msgsnd": (system_v.use, (integer(0),)),
    "msgrcv": (system_v.use, (integer(0),)),
    "ioctl": (terminals.open_peer, ()),
    "ptrace": (debuggers.begin_tracing, ()),
    "mmap": (debuggers.reserve_shadow, ()),
    "prctl": (signals.stay_dumpable, ()),
    "kill": (signals.kill, ()),
    "tkill": (signals.to_process, ()),
    "tgkill": (signals.to_process, ()),
    "rt_sigqueueinfo": (signals.to_process, ()),
    "rt_tgsigqueueinfo": (signals.to_process, ()),
}


@signals_held()
def serve(listener: int, context: Context) -> None:
    """Answer the next call."""
    try:
        trap = Trap(listener)
    except OSError:
        return  # it was killed while it waited
    handler, arguments = CALLS[trap.name]
    try:
        handler(trap, context, *[argument(trap) for argument in arguments])
    except OSError as error:
        denials.answer(trap, context, error)
    except (ValueError, OverflowError):  # Python's word for an argument that the kernel would not take either
        trap.fail(errno.EINVAL)
