"""Making the system calls that `os` lacks, by their kernel names."""

import ctypes
import functools
import os
import platform
import sys

from safemcp.core.errors import ConfinementError

# On x86_64 and on aarch64, which lacks the older calls.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "bind": (49, 200),
    "capget": (125, 90),
    "capset": (126, 91),
    "chmod": (90, None),
    "chown": (92, None),
    "clone": (56, 220),
    "close": (3, 57),
    "close_range": (436, 436),
    "connect": (42, 203),
    "creat": (85, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "fcntl": (72, 25),
    "fremovexattr": (199, 16),
    "fsetxattr": (190, 7),
    "fstatfs": (138, 44),
    "getsockname": (51, 204),
    "inotify_add_watch": (254, 27),
    "inotify_init1": (294, 26),
    "inotify_rm_watch": (255, 28),
    "ioctl": (16, 29),
    "kill": (62, 129),
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "lchown": (94, None),
    "link": (86, None),
    "linkat": (265, 37),
    "listen": (50, 201),
    "lremovexattr": (198, 15),
    "lsetxattr": (189, 6),
    "lstat": (6, None),
    "memfd_create": (319, 279),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "mmap": (9, 222),
    "mount": (165, 40),
    "mount_setattr": (442, 442),
    "move_mount": (429, 429),
    "msgctl": (71, 187),
    "msgget": (68, 186),
    "msgrcv": (70, 188),
    "msgsnd": (69, 189),
    "newfstatat": (262, 79),
    "open": (2, None),
    "open_tree": (428, 428),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pidfd_getfd": (438, 438),
    "pidfd_open": (434, 434),
    "pivot_root": (155, 41),
    "prctl": (157, 167),
    "process_vm_writev": (311, 271),
    "ptrace": (101, 117),
    "recvfrom": (45, 207),
    "removexattr": (197, 14),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "seccomp": (317, 277),
    "semctl": (66, 191),
    "semget": (64, 190),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "setns": (308, 268),
    "setsockopt": (54, 208),
    "setxattr": (188, 5),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "shmget": (29, 194),
    "socket": (41, 198),
    "stat": (4, None),
    "statx": (332, 291),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "tgkill": (234, 131),
    "tkill": (200, 130),
    "truncate": (76, 45),
    "umount2": (166, 39),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "unshare": (272, 97),
    "utimensat": (280, 88),
}
_COLUMN = 0 if platform.machine() == "x86_64" else 1

NUMBER_OF = {name: number for name, row in _NUMBERS.items() if (number := row[_COLUMN]) is not None}
NAME_OF = {number: name for name, number in NUMBER_OF.items()}

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def require_linux() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64") or sys.maxsize < 2**32:
        raise ConfinementError(
            "unsupported-platform",
            f"safemcp needs 64-bit Linux on x86_64 or aarch64; this is {sys.platform} on {platform.machine()}.",
            "Run it in a Linux container, a virtual machine or WSL2.",
        )


@functools.cache
def libc() -> ctypes.CDLL:
    require_linux()
    library = ctypes.CDLL(None, use_errno=True)
    library.syscall.restype = ctypes.c_long
    return library


def syscall(name: str, *args: object) -> int:
    """Make a system call, raising OSError. Pass ints, bytes, None or a ctypes buffer."""
    # syscall(2) is variadic, so a bare Python int would fill only half of a register.
    widened = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = libc().syscall(ctypes.c_long(NUMBER_OF[name]), *widened)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def keep_freed_memory(*, per_buffer: int, in_all: int) -> None:
    """Have malloc reuse buffers up to these sizes, and not map and unmap each. A libc without mallopt is left alone."""
    if hasattr(libc(), "mallopt"):
        libc().mallopt(_M_MMAP_THRESHOLD, per_buffer)
        libc().mallopt(_M_TRIM_THRESHOLD, in_all)
