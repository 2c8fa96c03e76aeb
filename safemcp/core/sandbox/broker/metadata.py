"""Modes, owners, times and extended attributes. Landlock judges none of them, so these calls are never resumed."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from safemcp.core.linux.constants import ACL_FIRST_ENTRY, AT_EMPTY_PATH, AT_SYMLINK_NOFOLLOW, TIMESPEC, XATTR_SIZE_MAX
from safemcp.core.linux.files import chown_descriptor, closing, set_times
from safemcp.core.linux.traps import Trap
from safemcp.core.sandbox.broker import lookup, verdicts
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.verdicts import Kind
from safemcp.core.sandbox.broker.writes import announce, failure

_SEARCHABLE = stat.S_IRUSR | stat.S_IXUSR
_NAMELESS = ("/memfd:", "pipe:", "socket:", "anon_inode:")


def chmod(trap: Trap, context: Context, start: int, address: int | None, mode: int) -> None:
    with _file(trap, context, start, address, 0) as fd:
        if stat.S_ISLNK(os.fstat(fd).st_mode):
            raise failure(errno.EOPNOTSUPP)
        if mode & _SEARCHABLE != _SEARCHABLE:
            _to_lock(context, fd)
        os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(mode))


def chown(trap: Trap, context: Context, start: int, address: int | None, uid: int, gid: int, flags: int) -> None:
    with _file(trap, context, start, address, flags) as fd:
        chown_descriptor(fd, uid, gid)


def utime(trap: Trap, context: Context, start: int, address: int, times_address: int, flags: int) -> None:
    times = _read_exactly(trap, times_address, 2 * TIMESPEC.size) if times_address else None
    with _file(trap, context, start, address or None, flags) as fd:
        set_times(fd, times)


def set_attribute(
    trap: Trap,
    context: Context,
    start: int,
    address: int | None,
    flags: int,
    name: int,
    value: int,
    size: int,
    how: int,
) -> None:
    if size > XATTR_SIZE_MAX:
        raise failure(errno.E2BIG)
    attribute, data = trap.read_path(name), _read_exactly(trap, value, size)
    with _file(trap, context, start, address, flags) as fd:
        if attribute == "system.posix_acl_access" and not _lets_owner_search(data):
            _to_lock(context, fd)
        os.setxattr(f"/proc/self/fd/{fd}", attribute, data, how)


def remove_attribute(trap: Trap, context: Context, start: int, address: int | None, flags: int, name: int) -> None:
    attribute = trap.read_path(name)
    with _file(trap, context, start, address, flags) as fd:
        os.removexattr(f"/proc/self/fd/{fd}", attribute)


def _lets_owner_search(acl: bytes) -> bool:
    """The kernel takes an ACL only with the owner's entry first."""
    [rights] = ACL_FIRST_ENTRY.unpack_from(acl.ljust(ACL_FIRST_ENTRY.size, b"\0"))
    return bool(rights & os.R_OK and rights & os.X_OK)


def _to_lock(context: Context, fd: int) -> None:
    if stat.S_ISDIR(os.fstat(fd).st_mode):
        verdicts.to_lock(context, lookup.real_path(fd))


def _read_exactly(trap: Trap, address: int, size: int) -> bytes:
    data = trap.read(address, size) if size else b""
    if len(data) < size:
        raise failure(errno.EFAULT)
    return data


@contextmanager
def _file(trap: Trap, context: Context, start: int, address: int | None, flags: int) -> Iterator[int]:
    """An O_PATH descriptor for the file that a call names, if it may be changed. The call succeeds if the block does.

    Without an `address`, the file is the descriptor `start`.
    """
    if flags & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH):
        raise failure(errno.EINVAL)
    path = None if address is None else trap.read_path(address)
    with context.alone(), _look_up(trap, start, path, flags) as found, closing(found.open(os.O_PATH)) as fd:
        status = os.fstat(fd)
        if found.slash and not stat.S_ISDIR(status.st_mode):
            raise failure(errno.ENOTDIR)
        verdicts.to_change(context, found.path, Kind.of(status.st_mode))
        nameless = not found.name and found.path.startswith(_NAMELESS) and not os.path.lexists(found.path)
        # A descriptor from the host has a path on the host, and `/tmp` there is not the command's.
        is_foreign = not found.name and status.st_nlink and not lookup.is_at(fd, found.path)
        is_own = context.is_in_writable_grant(found.path) or (context.is_writable(found.path) and not is_foreign)
        if not (is_own or nameless):
            raise failure(errno.EROFS if context.view.rest_is_read_only else errno.EPERM)
        if status.st_nlink:
            announce(context, "write", found.path)
        yield fd
    trap.succeed()


def _look_up(trap: Trap, start: int, path: str | None, flags: int) -> lookup.Found:
    if path is None and (start < 0 or trap.descriptor_flags(start) & os.O_PATH):
        raise failure(errno.EBADF)
    if path is None or (not path and flags & AT_EMPTY_PATH):
        return lookup.descriptor(trap, start)
    return lookup.file(trap, start, path, follow=not flags & AT_SYMLINK_NOFOLLOW)
