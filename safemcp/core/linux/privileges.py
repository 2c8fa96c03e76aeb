"""Capabilities and no_new_privs. Both belong to a thread, not to the process."""

import ctypes
import itertools
import struct
from collections.abc import Iterable

from safemcp.core.linux.constants import PR_CAPBSET_DROP, PR_CAPBSET_READ, PR_SET_DUMPABLE, PR_SET_NO_NEW_PRIVS
from safemcp.core.linux.syscalls import syscall

CAPABILITIES = {
    "CAP_CHOWN": 0,
    "CAP_DAC_OVERRIDE": 1,
    "CAP_FOWNER": 3,
    "CAP_FSETID": 4,
    "CAP_SETGID": 6,
    "CAP_SETUID": 7,
    "CAP_SETPCAP": 8,
}

_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_SETS = struct.Struct("=6I")  # effective, permitted, inheritable: the low words, then the high words


def prctl(option: int, argument: int = 0) -> int:
    return syscall("prctl", option, argument, 0, 0, 0)


def forbid_new_privileges() -> None:
    prctl(PR_SET_NO_NEW_PRIVS, 1)


def set_dumpable(dumpable: bool) -> None:
    """If not, other processes of the same user cannot reach our memory or descriptors through /proc."""
    prctl(PR_SET_DUMPABLE, int(dumpable))


def mask(names: Iterable[str]) -> int:
    return sum(1 << CAPABILITIES[name] for name in set(names))


def permitted(thread: int = 0) -> int:
    """The capabilities that a thread has or can switch on, as a mask. 0 is the caller."""
    sets = ctypes.create_string_buffer(_SETS.size)
    syscall("capget", _header(thread), sets)
    _, low, _, _, high, _ = _SETS.unpack(sets.raw)
    return int(low | high << 32)


def drop_capabilities(keep: int = 0) -> None:
    """Leave this thread only `keep`, which it must hold. Emptying the inheritable set empties the ambient one."""
    held = permitted()
    # Only CAP_SETPCAP can empty the bounding set. Under no_new_privs a full one gives nothing.
    if held & mask(["CAP_SETPCAP"]):
        _set(held)
        for capability in itertools.takewhile(_exists, itertools.count()):
            prctl(PR_CAPBSET_DROP, capability)
    _set(keep)


def _header(thread: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack("=Ii", _LINUX_CAPABILITY_VERSION_3, thread))


def _exists(capability: int) -> bool:
    try:
        prctl(PR_CAPBSET_READ, capability)
    except OSError:
        return False
    return True


def _set(capabilities: int) -> None:
    high, low = divmod(capabilities, 2**32)
    syscall("capset", _header(0), _SETS.pack(low, low, 0, high, high, 0))
