"""Landlock: which rights this kernel enforces, and a ruleset that denies all of them except where allowed.

A right that a ruleset does not handle is allowed everywhere, so we handle every one that the kernel accepts.
Rules bind to inodes and only ever add: a read-only rule inside a writable tree does nothing.
"""

import os
import stat
import struct
from collections.abc import Iterable
from typing import NamedTuple, Self

from safemcp.core.errors import ConfinementError
from safemcp.core.linux.syscalls import syscall

CAP_VARIABLE = "SAFEMCP_MAX_LANDLOCK_ABI"

LANDLOCK_CREATE_RULESET_VERSION = 1
LANDLOCK_RULE_PATH_BENEATH = 1
LANDLOCK_RESTRICT_SELF_TSYNC = 1 << 3

# LANDLOCK_ACCESS_FS_*
EXECUTE = 1 << 0
WRITE_FILE = 1 << 1
READ_FILE = 1 << 2
READ_DIR = 1 << 3
REMOVE_DIR = 1 << 4
REMOVE_FILE = 1 << 5
MAKE_CHAR = 1 << 6
MAKE_DIR = 1 << 7
MAKE_REG = 1 << 8
MAKE_SOCK = 1 << 9
MAKE_FIFO = 1 << 10
MAKE_BLOCK = 1 << 11
MAKE_SYM = 1 << 12
REFER = 1 << 13
TRUNCATE = 1 << 14
IOCTL_DEV = 1 << 15
RESOLVE_UNIX = 1 << 16

# LANDLOCK_ACCESS_NET_*
BIND_TCP = 1 << 0
CONNECT_TCP = 1 << 1
BIND_UDP = 1 << 2
CONNECT_SEND_UDP = 1 << 3

# LANDLOCK_SCOPE_*
ABSTRACT_UNIX_SOCKET = 1 << 0
SIGNAL = 1 << 1

# The classes to pass to Ruleset.allow, with EXECUTE. None creates device nodes: one would open a whole disk.
READ = READ_FILE | READ_DIR
_MAKE = MAKE_DIR | MAKE_REG | MAKE_SOCK | MAKE_FIFO | MAKE_SYM
WRITE = READ | WRITE_FILE | TRUNCATE | REMOVE_DIR | REMOVE_FILE | REFER | _MAKE
DEVICE = READ | WRITE_FILE | TRUNCATE | IOCTL_DEV

_FIRST_RIGHTS = EXECUTE | READ | WRITE_FILE | REMOVE_DIR | REMOVE_FILE | _MAKE | MAKE_CHAR | MAKE_BLOCK
_FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX


class Feature(NamedTuple):
    abi: int
    linux: str  # the first release with it, where known
    fs: int = 0
    net: int = 0
    scoped: int = 0


FEATURES = {
    "files": Feature(1, "5.13", fs=_FIRST_RIGHTS),
    "refer": Feature(2, "5.19", fs=REFER),
    "truncate": Feature(3, "6.2", fs=TRUNCATE),
    "tcp": Feature(4, "6.7", net=BIND_TCP | CONNECT_TCP),
    "device-ioctl": Feature(5, "6.10", fs=IOCTL_DEV),
    "abstract-unix": Feature(6, "6.12", scoped=ABSTRACT_UNIX_SOCKET),
    "signals": Feature(6, "6.12", scoped=SIGNAL),
    "threads": Feature(8, "7.0"),
    "unix": Feature(9, "", fs=RESOLVE_UNIX),
    "udp": Feature(10, "", net=BIND_UDP | CONNECT_SEND_UDP),
}


class Support(NamedTuple):
    """`abi` is the version in use: the kernel's, unless capped. 0 means no Landlock."""

    abi: int
    kernel_abi: int
    features: frozenset[str]


def features_at(abi: int) -> frozenset[str]:
    """What a version promises."""
    return frozenset(name for name, feature in FEATURES.items() if feature.abi <= abi)


def probe() -> Support:
    """Ask the kernel, changing nothing. Each feature is tried, since some backports report more than they accept."""
    try:
        kernel_abi = syscall("landlock_create_ruleset", None, 0, LANDLOCK_CREATE_RULESET_VERSION)
    except OSError:
        kernel_abi = 0
    abi = _capped(kernel_abi)
    accepted = frozenset(name for name in features_at(abi) if _accepts(name))
    return Support(abi, kernel_abi, accepted) if "files" in accepted else Support(0, kernel_abi, frozenset())


def _capped(abi: int) -> int:
    cap = os.environ.get(CAP_VARIABLE)
    if not cap:
        return abi
    if not (cap.isascii() and cap.isdigit() and len(cap) < 10):
        raise ConfinementError(
            "bad-abi-cap", f"{CAP_VARIABLE} is {cap[:40]!r}, not a version.", "Set it to 0, 1, 2 ... or unset it."
        )
    return min(abi, int(cap))


def _accepts(name: str) -> bool:
    try:
        Ruleset({"files", name}).close()
    except OSError:
        return False
    return True


class Ruleset:
    """Denies all that `features` cover, except what `allow` adds.

    Pass `probe().features`, less any to leave unrestricted: `features - {"tcp", "udp", "unix"}`. The file rights in
    `unrestricted` are left so too.
    """

    def __init__(self, features: Iterable[str], *, unrestricted: int = 0) -> None:
        fs = net = scoped = 0
        for name in features:
            feature = FEATURES[name]
            fs |= feature.fs
            net |= feature.net
            scoped |= feature.scoped
        fs &= ~unrestricted
        self._handled = fs
        # Older kernels accept the longer structure as long as the fields they do not know are zero.
        attributes = struct.pack("=QQQ", fs, net, scoped)
        self._fd = syscall("landlock_create_ruleset", attributes, len(attributes), 0)

    def allow(self, target: str | int, rights: int) -> None:
        """Allow `rights` on a file, or beneath a directory, given by path or descriptor."""
        fd = os.open(target, os.O_PATH | os.O_CLOEXEC) if isinstance(target, str) else os.dup(target)
        try:
            if not stat.S_ISDIR(os.fstat(fd).st_mode):
                rights &= _FILE_RIGHTS
            rights &= self._handled
            if rights:
                syscall("landlock_add_rule", self._fd, LANDLOCK_RULE_PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
        finally:
            os.close(fd)

    def restrict(self, *, all_threads: bool = False) -> None:
        """Bind this thread for good. Needs no_new_privs; `all_threads` needs the "threads" feature."""
        syscall("landlock_restrict_self", self._fd, LANDLOCK_RESTRICT_SELF_TSYNC if all_threads else 0)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
