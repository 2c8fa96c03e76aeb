"""The two ways in which git writes a file whose content must be judged.

Most go to a lock file, which git renames: that is judged at the rename. A few are written in place. For those the
command gets a file in memory, under a descriptor number whose `close` is trapped, and that is judged at the close.
"""

import errno
import os

from safemcp.core.errors import AccessDenied
from safemcp.core.linux.files import closing, memfd_create, seal
from safemcp.core.linux.traps import Trap
from safemcp.core.sandbox.broker import denials, verdicts
from safemcp.core.sandbox.broker.context import Context, Refused
from safemcp.core.sandbox.broker.git import allowlist, concealed, repositories, vetting
from safemcp.core.sandbox.broker.git.layout import Checked
from safemcp.core.sandbox.broker.lookup import Found
from safemcp.core.sandbox.plan import STAGED_FD

_MAX_STAGED = 64
_NAME = "safemcp-staged"


def _install(context: Context, kind: Checked, path: str, content: bytes, like: os.stat_result) -> None:
    old = repositories.read(path)
    try:
        vetting.require_content(context, kind, path, old, content)
        if kind is Checked.GITFILE:
            target = repositories.pointed_to(path, content)
            allowlist.require_open(context, path, repositories.split(target or "")[0])
    except AccessDenied as denial:
        raise verdicts.refused("write", denial) from None
    if kind is Checked.INDEX:
        content = concealed.unmarked_index(context, path, old, content)
    vetting.put(path, content, like)


def move(context: Context, source: Found, target: Found, kind: Checked) -> None:
    if source.slash or target.slash:
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    with closing(source.open(os.O_PATH)) as fd:
        _install(context, kind, target.path, repositories.read_descriptor(fd), os.fstat(fd))
    if source.path != target.path:
        os.unlink(source.name, dir_fd=source.fd)


def stage(trap: Trap, context: Context, path: str, flags: int, *, exists: bool) -> None:
    """Answer an open."""
    if exists and not flags & os.O_TRUNC:
        raise verdicts.refused("write", allowlist.not_through_git(path))
    theirs = f"/proc/{trap.pid}/fd/{STAGED_FD}"
    taken = os.path.lexists(theirs) and (_NAME not in os.readlink(theirs) or os.stat(theirs).st_ino in context.staged)
    if taken or len(context.staged) >= _MAX_STAGED:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    fd = memfd_create(_NAME, sealable=True)
    os.fchmod(fd, 0o666 & ~trap.umask())
    context.staged[os.fstat(fd).st_ino] = fd, path
    trap.succeed(trap.give(fd, replacing=STAGED_FD, cloexec=bool(flags & os.O_CLOEXEC)))


def close(trap: Trap, context: Context) -> None:
    try:
        fd, path = context.staged.pop(os.stat(f"/proc/{trap.pid}/fd/{STAGED_FD}").st_ino)
    except (OSError, KeyError):
        return trap.resume()
    _finish(context, fd, path)
    return trap.resume()


def close_the_rest(context: Context) -> None:
    """When the command has ended, as the kernel closes what a process leaves open."""
    while context.staged:
        try:
            _finish(context, *context.staged.popitem()[1])
        except Refused as refused:
            denials.report(context, refused)
        except OSError:
            continue  # as with any file, nobody is left to tell


def _finish(context: Context, fd: int, path: str) -> None:
    with closing(fd), context.alone():
        seal(fd)  # so that a write through a copy of the descriptor fails, and is not lost
        content = repositories.read_descriptor(fd)
        kind = verdicts.to_create(context, path, verdicts.Kind.FILE)
        # A shell's `>` closes this descriptor before anything is written, and would empty the file.
        if kind is None or (not content and repositories.read(path)):
            raise verdicts.refused("write", allowlist.not_through_git(path))
        context.caller.announce("write", path)
        _install(context, kind, path, content, os.fstat(fd))
