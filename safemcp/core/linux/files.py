"""The calls on files and descriptors that `os` lacks, or has only if Python was built against a recent libc."""

import ctypes
import errno
import functools
import os
import struct
from collections.abc import Callable

from safemcp.core.linux.constants import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW
from safemcp.core.linux.syscalls import NUMBER_OF, libc, syscall

RESOLVE_NO_MAGICLINKS = 0x02
RESOLVE_NO_SYMLINKS = 0x04
RESOLVE_BENEATH = 0x08
RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2
MFD_CLOEXEC = 1
MFD_ALLOW_SEALING = 2
F_ADD_SEALS = 1033
F_SEAL_SHRINK = 2
F_SEAL_GROW = 4
F_SEAL_FUTURE_WRITE = 0x10
PROC_SUPER_MAGIC = 0x9FA0
STATX_BTIME = 0x800
F_OFD_GETLK = 36
F_OFD_SETLK = 37

_FLOCK = struct.Struct("=h6xqq8x")  # type, start, length
_OPEN_HOW = struct.Struct("=QQQ")  # flags, mode, resolve
_STATFS_SIZE = 120
_STAT_SIZES = {"x86_64": 144, "aarch64": 128}
_STATX_SIZE = 256
_STATX_BTIME_OFFSET = 80


class closing:  # named like contextlib's. A generator would cost more, and the broker has several for each call
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *details: object) -> None:
        os.close(self._fd)


def openat2(directory: int, path: bytes, flags: int, resolve: int = 0) -> int:
    return syscall("openat2", directory, path, _OPEN_HOW.pack(flags | os.O_CLOEXEC, 0, resolve), _OPEN_HOW.size)


@functools.cache
def opener_beneath(flags: int) -> Callable[[int, bytes], int]:
    """A function that opens a path beneath a directory, following no link, or returns minus the errno.

    This is the hot path, so all that can be is prepared once. The path must hold no NUL: ctypes would cut it there.
    """
    how = _OPEN_HOW.pack(flags | os.O_CLOEXEC, 0, RESOLVE_BENEATH | RESOLVE_NO_MAGICLINKS | RESOLVE_NO_SYMLINKS)
    call = libc().syscall
    number = ctypes.c_long.from_param(NUMBER_OF["openat2"])
    size = ctypes.c_size_t.from_param(len(how))

    def open_beneath(directory: int, path: bytes) -> int:
        fd: int = call(number, directory, path, how, size)
        return fd if fd >= 0 else -ctypes.get_errno()

    return open_beneath


def open_directory_without_links(start: int, path: str) -> int | None:
    """An O_PATH descriptor for a directory beneath `start`. None on any failure, such as a link on the way."""
    fd = opener_beneath(os.O_PATH | os.O_DIRECTORY)(start, os.fsencode(path))
    return fd if fd >= 0 else None


def is_in_proc(fd: int) -> bool:
    buffer = ctypes.create_string_buffer(_STATFS_SIZE)
    syscall("fstatfs", fd, buffer)
    return bool(struct.unpack_from("=q", buffer)[0] == PROC_SUPER_MAGIC)


def renameat2(source_dir: int, source: str, target_dir: int, target: str, flags: int) -> None:
    syscall("renameat2", source_dir, os.fsencode(source), target_dir, os.fsencode(target), flags)


def rename_no_replace(source_dir: int, source: str, target_dir: int, target: str) -> None:
    try:
        renameat2(source_dir, source, target_dir, target, RENAME_NOREPLACE)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS):
            raise
        # NFS and some FUSE filesystems lack the flag. Making a link or a directory refuses an existing name too.
        try:
            os.link(source, target, src_dir_fd=source_dir, dst_dir_fd=target_dir, follow_symlinks=False)
        except PermissionError:
            os.mkdir(target, 0o700, dir_fd=target_dir)
            try:
                os.rename(source, target, src_dir_fd=source_dir, dst_dir_fd=target_dir)
            except OSError:
                os.rmdir(target, dir_fd=target_dir)
                raise
        else:
            os.unlink(source, dir_fd=source_dir)


def birth_time(fd: int) -> float | None:
    buffer = ctypes.create_string_buffer(_STATX_SIZE)
    try:
        syscall("statx", fd, b"", AT_EMPTY_PATH, STATX_BTIME, buffer)
    except OSError:
        return None
    [filled] = struct.unpack_from("I", buffer)
    seconds, nanoseconds = struct.unpack_from("qI", buffer, _STATX_BTIME_OFFSET)
    return seconds + nanoseconds / 1e9 if filled & STATX_BTIME else None


def packed_stat(directory: int, name: str) -> bytes:
    """The kernel's `struct stat` for a name, which is not followed."""
    buffer = ctypes.create_string_buffer(_STAT_SIZES[os.uname().machine])
    syscall("newfstatat", directory, os.fsencode(name), buffer, AT_SYMLINK_NOFOLLOW)
    return buffer.raw


def packed_statx(directory: int, name: str, mask: int) -> bytes:
    buffer = ctypes.create_string_buffer(_STATX_SIZE)
    syscall("statx", directory, os.fsencode(name), AT_SYMLINK_NOFOLLOW, mask, buffer)
    return buffer.raw


def chown_descriptor(fd: int, uid: int, gid: int) -> None:
    """Unlike fchown, this takes an O_PATH descriptor."""
    syscall("fchownat", fd, b"", uid, gid, AT_EMPTY_PATH)


def set_times(fd: int, timespecs: bytes | None) -> None:
    """Takes an O_PATH descriptor, and the two `struct timespec` as the kernel does."""
    syscall("utimensat", AT_FDCWD, f"/proc/self/fd/{fd}".encode(), timespecs, 0)


def ioctl(fd: int, request: int, argument: object) -> int:
    return syscall("ioctl", fd, request, argument)


def memfd_create(name: str, *, sealable: bool = False) -> int:
    return syscall("memfd_create", name.encode(), MFD_CLOEXEC | MFD_ALLOW_SEALING if sealable else MFD_CLOEXEC)


def seal(memfd: int) -> None:
    syscall("fcntl", memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE)


def lock_range(fd: int, kind: int, start: int, length: int) -> None:
    """A lock that belongs to the open file, and not to the process. Raises BlockingIOError if another is in its way."""
    syscall("fcntl", fd, F_OFD_SETLK, _FLOCK.pack(kind, start, length))


def locked_range(fd: int, kind: int, start: int, length: int) -> tuple[int, int, int]:
    """The kind, start and length of a lock that is in the way of this one. The kind is F_UNLCK if none is."""
    buffer = ctypes.create_string_buffer(_FLOCK.pack(kind, start, length), _FLOCK.size)
    syscall("fcntl", fd, F_OFD_GETLK, buffer)
    return _FLOCK.unpack(buffer.raw)


def close_all_but(keep: list[int]) -> None:
    """Close every other descriptor above stderr. Built against an old libc, Python would try each number."""
    start = 3
    for stop in [*sorted(keep), 2**31]:
        if start < stop:
            syscall("close_range", start, stop - 1, 0)
        start = max(start, stop + 1)


def open_until_signalled(path: str, flags: int) -> int | None:
    """None if a signal interrupts it. `os.open` would try again."""
    try:
        return syscall("openat", AT_FDCWD, os.fsencode(path), flags | os.O_CLOEXEC, 0)
    except InterruptedError:
        return None
