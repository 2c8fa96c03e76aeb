"""Beside a file that is granted alone: SQLite's journals, and nothing else.

They come and go in a directory that the command has no right to, and Landlock cannot grant a name that does not exist.
So the supervisor is given the directory, and opens and removes those three names there, as regular files only. They
are the host's real files: a program outside shares the database's locks, and recovers it after a crash.

With namespaces the directory is not mounted at all. The supervisor has a descriptor for it, and answers `stat` too.
"""

import errno
import os
import shlex
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from safemcp.core.errors import AccessDenied
from safemcp.core.fs.replacement import sync_directory
from safemcp.core.linux.constants import AT_SYMLINK_NOFOLLOW
from safemcp.core.linux.files import closing, packed_stat, packed_statx
from safemcp.core.linux.landlock import READ, READ_DIR, READ_FILE
from safemcp.core.linux.traps import Trap
from safemcp.core.policy.grants import COMPANIONS
from safemcp.core.policy.paths import within, within_any
from safemcp.core.sandbox.broker import lookup, verdicts
from safemcp.core.sandbox.broker.context import Area, Context, Refused
from safemcp.core.sandbox.broker.lookup import Found
from safemcp.core.text import printable


def is_one(context: Context, found: Found) -> bool:
    return found.path in context.companions and bool(found.name) and not found.slash


def _directory(context: Context, found: Found) -> int:
    return context.view.host_directories.get(found.parent, found.fd)


def _status(context: Context, found: Found) -> os.stat_result | None:
    try:
        return os.stat(found.name, dir_fd=_directory(context, found), follow_symlinks=False)
    except FileNotFoundError:
        return None


def _require(context: Context, found: Found, effect: str) -> None:
    if denial := context.rules.refusal(found.path, effect):
        raise verdicts.refused(effect, denial)
    if effect != "read":
        context.caller.announce(effect, found.path)


def open_one(trap: Trap, context: Context, found: Found, flags: int, mode: int) -> None:
    status = _status(context, found)
    if status is None and not flags & os.O_CREAT:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    _require(context, found, "read")
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
        _require(context, found, "write")
    os.umask(trap.umask())
    directory = _directory(context, found)
    safely = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    with closing(os.open(found.name, flags | safely, stat.S_IMODE(mode), dir_fd=directory)) as fd:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if status is None:
            sync_directory(directory)  # as SQLite would, if it could open it
        os.set_blocking(fd, not flags & os.O_NONBLOCK)
        trap.succeed_with(fd, cloexec=bool(flags & os.O_CLOEXEC))


def remove(trap: Trap, context: Context, found: Found) -> None:
    if _status(context, found):
        _require(context, found, "delete")
    os.unlink(found.name, dir_fd=_directory(context, found))
    trap.succeed()


@contextmanager
def named(trap: Trap, context: Context, start: int, path: str, *, follow: bool) -> Iterator[Found | None]:
    """The companion that a call which changes nothing names. With None, the kernel can answer the call."""
    with ExitStack() as stack:
        found = None
        if path.endswith(COMPANIONS):
            try:
                found = stack.enter_context(lookup.file(trap, start, path, follow=follow))
            except OSError:
                found = None
        yield found if found and is_one(context, found) else None


def describe(trap: Trap, context: Context, start: int, address: int, flags: int, mask: int | None, answer: int) -> None:
    """`stat` and its kin. Only statx has a `mask`."""
    with named(trap, context, start, trap.read_path(address), follow=not flags & AT_SYMLINK_NOFOLLOW) as found:
        if found is None:
            return trap.resume()
        directory = _directory(context, found)
        packed = packed_stat(directory, found.name) if mask is None else packed_statx(directory, found.name, mask)
    trap.write(answer, packed)
    return trap.succeed()


def refuse_beside(context: Context, found: Found, effect: str) -> None:
    """For a name that is to be made, removed or moved. The kernel would refuse too, but give no remedy."""
    if found.parent not in context.holders:
        return
    # With namespaces, a file in /tmp is shown in the command's own. One deeper down is in a read-only frame.
    if not (context.is_writable(found.parent) and os.access(".", os.W_OK, dir_fd=found.fd)):
        raise _refusal(context, found.parent, found.path, effect)


def require_commands_own_right(context: Context, path: str, status: os.stat_result | None, flags: int) -> None:
    """Where the broker opens every file, its Landlock rules stand in for the command's. Here they are wider."""
    if not within_any(path, context.holders) or context.area(path) is not Area.LANDLOCK or context.is_private(path):
        return
    view = context.view
    needed = READ_DIR if status and stat.S_ISDIR(status.st_mode) else READ_FILE
    granted = [(top, READ) for top in (*dict(context.grants), *context.plan.programs)]
    may_read = any(within(path, top) and rights & needed for top, rights in (*view.system, *granted))
    if status is None or flags & os.O_TRUNC or not (may_read or lookup.is_of_a_process(path)):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _refusal(context: Context, directory: str, path: str, effect: str) -> Refused:
    file = context.holders[directory]
    reason = f"{printable(file)} is granted alone, so it can be changed only in place: {printable(path)}"
    remedy = (
        "For a program that replaces the file, or keeps others beside it, the operator can move it to a directory of "
        f"its own and grant that, or allow --write {shlex.quote(printable(directory))}."
    )
    return verdicts.refused(effect, AccessDenied("outside", reason, remedy, resource=path, rule=f"write {file}"))
