"""The calls that make, remove or move a name.

Each looks the name up, resumes the call if it lies where Landlock decides, and otherwise judges it, tells the caller,
and makes the real call on the real tree. An error that the kernel gives before it looks at permissions comes first here
too, so that `mkdir -p .git` or `rm -f .envrc` is not a denial when it would change nothing.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from safemcp.core.linux.constants import AT_EMPTY_PATH, AT_REMOVEDIR, AT_SYMLINK_FOLLOW
from safemcp.core.linux.files import RENAME_EXCHANGE, RENAME_NOREPLACE, closing, renameat2
from safemcp.core.linux.traps import Trap
from safemcp.core.sandbox.broker import companions, lookup, verdicts
from safemcp.core.sandbox.broker.context import Area, Context
from safemcp.core.sandbox.broker.git import allowlist, install
from safemcp.core.sandbox.broker.lookup import DOTS, Found
from safemcp.core.sandbox.broker.verdicts import Kind


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _unless_unwritable(found: Found, code: int) -> OSError:
    """For an error that the kernel gives only after it has looked at the directory's permissions."""
    return failure(code if os.access(".", os.W_OK, dir_fd=found.fd) else errno.EACCES)


def _is_ours(context: Context, found: Found) -> bool:
    """Whether the broker is to change this name. A last `.` or `..` changes nothing, and gets the kernel's error."""
    return found.name not in DOTS and context.area(found.parent) is not Area.LANDLOCK


def announce(context: Context, effect: str, path: str) -> None:
    if context.area(path) is Area.GRANT:
        context.caller.announce(effect, path)


@contextmanager
def creating(trap: Trap, context: Context, found: Found, kind: Kind) -> Iterator[None]:
    """The block makes the name, under the command's umask."""
    if found.status():
        raise failure(errno.EEXIST)
    if found.slash and kind is not Kind.DIRECTORY:
        raise failure(errno.ENOENT)
    if verdicts.to_create(context, found.path, kind):
        raise verdicts.refused("write", allowlist.not_through_git(found.path))
    announce(context, "write", found.path)
    os.umask(trap.umask())
    yield


def mkdir(trap: Trap, context: Context, start: int, address: int, mode: int) -> None:
    with context.alone(), lookup.entry(trap, start, trap.read_path(address)) as found:
        if context.holders and not found.status():
            companions.refuse_beside(context, found, "write")
        if not _is_ours(context, found):
            return trap.resume()
        with creating(trap, context, found, Kind.DIRECTORY):
            os.mkdir(found.name, stat.S_IMODE(mode), dir_fd=found.fd)
        if found.name == ".git":
            allowlist.adopt(context, found.path)
    return trap.succeed()


def mknod(trap: Trap, context: Context, start: int, address: int, mode: int) -> None:
    with context.alone(), lookup.entry(trap, start, trap.read_path(address)) as found:
        if not _is_ours(context, found) or stat.S_IFMT(mode) not in (0, stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
            return trap.resume()
        with creating(trap, context, found, Kind.of(mode) if stat.S_IFMT(mode) else Kind.FILE):
            os.mknod(found.name, mode, dir_fd=found.fd)
    return trap.succeed()


def symlink(trap: Trap, context: Context, text_address: int, start: int, address: int) -> None:
    text = trap.read_path(text_address)
    with context.alone(), lookup.entry(trap, start, trap.read_path(address)) as found:
        if not _is_ours(context, found) or not text:
            return trap.resume()
        with creating(trap, context, found, Kind.LINK):
            os.symlink(text, found.name, dir_fd=found.fd)
    return trap.succeed()


def unlink(trap: Trap, context: Context, start: int, address: int, flags: int) -> None:
    with context.alone(), lookup.entry(trap, start, context.redirected(trap.read_path(address))) as found:
        if companions.is_one(context, found) and not flags:
            return companions.remove(trap, context, found)
        if context.holders and found.status():
            companions.refuse_beside(context, found, "delete")
        if not _is_ours(context, found) or flags & ~AT_REMOVEDIR:
            return trap.resume()
        status = found.status()
        if status is None:
            raise failure(errno.ENOENT)
        is_directory = stat.S_ISDIR(status.st_mode)
        if found.slash and not flags:
            raise failure(errno.EISDIR if is_directory else errno.ENOTDIR)
        if is_directory != bool(flags):
            raise _unless_unwritable(found, errno.EISDIR if is_directory else errno.ENOTDIR)
        if is_directory:
            _require_empty(found)
        verdicts.to_delete(context, found.path)
        announce(context, "delete", found.path)
        remove = os.rmdir if is_directory else os.unlink
        remove(found.name, dir_fd=found.fd)
    return trap.succeed()


def _require_empty(directory: Found) -> None:
    """Git tries to remove every directory above a file. Announcing that would have the caller save each one whole."""
    try:
        with closing(directory.open(os.O_RDONLY | os.O_DIRECTORY)) as fd, os.scandir(fd) as entries:
            is_empty = next(entries, None) is None
    except PermissionError:
        return  # the kernel will say
    if not is_empty:
        raise _unless_unwritable(directory, errno.ENOTEMPTY)


def _same_area(context: Context, one: str, other: str) -> bool:
    """Whether the broker is to move or link between them. Raises if nobody may.

    A command writes to its private directories unjudged, even while we look through one. So they count as another
    device, as they are with namespaces, and programs copy instead.
    """
    if context.area(one) is not context.area(other):
        raise failure(errno.EXDEV)
    return context.area(one) is not Area.LANDLOCK


def rename(
    trap: Trap, context: Context, start: int, address: int, new_start: int, new_address: int, flags: int
) -> None:
    with (
        context.alone(),
        lookup.entry(trap, start, trap.read_path(address)) as old,
        lookup.entry(trap, new_start, trap.read_path(new_address)) as new,
    ):
        if old.name in DOTS or new.name in DOTS or flags not in (0, RENAME_NOREPLACE, RENAME_EXCHANGE):
            return trap.resume()
        companions.refuse_beside(context, new, "write")
        companions.refuse_beside(context, old, "delete")
        if not _same_area(context, old.parent, new.parent):
            return trap.resume()
        moving = old.status()
        replaced = new.status() if moving else None
        if moving is None or (replaced is None and flags == RENAME_EXCHANGE):
            raise failure(errno.ENOENT)
        if replaced and flags == RENAME_NOREPLACE:
            raise failure(errno.EEXIST)
        checked = verdicts.to_move(context, old, new.path, Kind.of(moving.st_mode))
        if replaced and flags == RENAME_EXCHANGE:
            if checked or verdicts.to_move(context, new, old.path, Kind.of(replaced.st_mode)):
                raise verdicts.refused("write", allowlist.not_through_git(new.path))
        elif replaced and not checked:
            verdicts.to_change(context, new.path, Kind.of(replaced.st_mode))
        announce(context, "delete", old.path)
        announce(context, "write", new.path)
        if replaced and stat.S_ISDIR(replaced.st_mode):
            announce(context, "delete", new.path)
        if checked:
            install.move(context, old, new, checked)
        else:
            renameat2(old.fd, old.as_given, new.fd, new.as_given, flags)
    return trap.succeed()


def link(trap: Trap, context: Context, start: int, address: int, new_start: int, new_address: int, flags: int) -> None:
    """A new name for a file is a way to change it, so the old name must be one that may be changed freely."""
    if flags & ~(AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
        return trap.resume()
    path = context.redirected(trap.read_path(address))
    with (
        context.alone(),
        lookup.descriptor(trap, start)
        if not path and flags & AT_EMPTY_PATH
        else lookup.file(trap, start, path, follow=bool(flags & AT_SYMLINK_FOLLOW)) as old,
        closing(old.open(os.O_PATH)) as source,
    ):
        status = os.fstat(source)
        if old.slash and not stat.S_ISDIR(status.st_mode):
            raise failure(errno.ENOTDIR)
        with lookup.entry(trap, new_start, context.redirected(trap.read_path(new_address))) as new:
            if new.name in DOTS or new.status():
                raise failure(errno.EEXIST)
            if new.slash:
                raise failure(errno.ENOENT)
            if stat.S_ISDIR(status.st_mode):
                raise _unless_unwritable(new, errno.EPERM)
            if not _same_area(context, old.path, new.parent):
                return trap.resume()
            kind = Kind.of(status.st_mode)
            _to_link(context, old.path, kind)
            with creating(trap, context, new, kind):
                if status.st_nlink:
                    announce(context, "write", old.path)
                os.link(f"/proc/self/fd/{source}", new.name, dst_dir_fd=new.fd, follow_symlinks=True)
    return trap.succeed()


def _to_link(context: Context, path: str, kind: Kind) -> None:
    if denial := context.rules.refusal(path, "read") if context.area(path) is Area.GRANT else None:
        raise verdicts.refused("read", denial)
    try:
        checked = verdicts.to_change(context, path, kind)
    except OSError:
        if "/.git/objects/" in path:  # `git clone` of a directory tries this first, and then copies
            raise failure(errno.EXDEV) from None
        raise
    if checked:
        raise verdicts.refused("write", allowlist.not_through_git(path))
