"""open and truncate.

An open for writing is made here if it lies in a writable grant, and is otherwise resumed. Where the grants hold
something that may not be read, every open for reading is made here, and none is resumed: Landlock must let a command
read its grants, or it could not run a program in them. The supervisor's own Landlock rules then stand in for the
command's.
"""

import errno
import os
import stat

from safemcp.core.linux.constants import AT_FDCWD
from safemcp.core.linux.files import closing, is_in_proc
from safemcp.core.linux.traps import Trap
from safemcp.core.policy.paths import within_any
from safemcp.core.sandbox.broker import companions, fifos, lookup, terminals, verdicts
from safemcp.core.sandbox.broker.context import Area, Context
from safemcp.core.sandbox.broker.git import allowlist, concealed, install
from safemcp.core.sandbox.broker.lookup import Found
from safemcp.core.sandbox.broker.verdicts import Kind
from safemcp.core.sandbox.broker.writes import announce, failure
from safemcp.core.sandbox.plan import Brokering

_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def open_file(trap: Trap, context: Context, start: int, address: int, flags: int, mode: int) -> None:
    if flags & os.O_PATH:
        return trap.resume()  # it can neither read nor write, and every other flag is ignored
    path = trap.read_path(address)
    if flags & os.O_NOFOLLOW or path.startswith("/dev/shm/sem."):  # as from `shm_open` and `sem_open`
        path = context.redirected(path)
    if context.companions:
        with companions.named(trap, context, start, path, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL)) as found:
            if found:
                return companions.open_one(trap, context, found, flags, mode)
    if not flags & _CHANGING and context.brokering is Brokering.WRITES:
        return _open_if_special(trap, context, start, path, flags)
    if not flags & _CHANGING:
        with lookup.file(trap, start, path, follow=not flags & os.O_NOFOLLOW) as found:
            return _open(trap, context, found, flags, mode)

    creating = bool(flags & os.O_CREAT)
    if creating and flags & os.O_DIRECTORY:
        raise failure(errno.EINVAL)
    follow = not (flags & os.O_NOFOLLOW or (creating and flags & os.O_EXCL))
    with context.alone(), lookup.file(trap, start, path, follow=follow, creating=creating) as found:
        if context.holders and context.area(found.path) is not Area.GRANT and (creating or found.status()):
            companions.refuse_beside(context, found, "write")
        # Landlock would refuse a write to what may not be read, but not an open that only reads and could create.
        only_reads = flags & os.O_ACCMODE == os.O_RDONLY and context.brokering is Brokering.READS
        if context.area(found.path) is Area.LANDLOCK and not only_reads:
            return trap.resume()
        return _open(trap, context, found, flags, mode)


def _open_if_special(trap: Trap, context: Context, start: int, path: str, flags: int) -> None:
    """Nothing is concealed, so Landlock decides every read, but for three kinds of file that these flags suggest."""
    may_be_index = path.endswith("index") and concealed.may_mark(context)
    may_be_in_proc = path.startswith("/proc/") and not context.view.own_network
    if may_be_index or may_be_in_proc or os.path.dirname(path) == context.view.shared_memory:
        with lookup.file(trap, start, path, follow=not flags & os.O_NOFOLLOW) as found:
            if found.parent == context.view.shared_memory or (may_be_in_proc and lookup.is_of_a_process(found.path)):
                return _open(trap, context, found, flags, 0)
            is_index = may_be_index and found.name == "index" and context.area(found.path) is Area.GRANT
            if is_index and (fd := concealed.marked_index(context, found)) is not None:
                return _hand_over(trap, fd, flags)
    return trap.resume()


def _open(trap: Trap, context: Context, found: Found, flags: int, mode: int) -> None:
    status = found.status()
    _require_openable(found, status, flags)
    companions.require_commands_own_right(context, found.path, status, flags)
    is_temporary = flags & os.O_TMPFILE == os.O_TMPFILE
    if status is None or is_temporary:
        os.umask(trap.umask())
    reads = flags & os.O_ACCMODE != os.O_WRONLY and not is_temporary
    if status and reads and (stand_in := _to_read(trap, context, found, status, flags)) is not None:
        return _hand_over(trap, stand_in, flags)

    if is_temporary:
        verdicts.to_change(context, found.path, Kind.DIRECTORY)
    elif status is None or flags & _CHANGING & ~os.O_CREAT:
        kind = Kind.of(status.st_mode) if status else Kind.FILE
        judge = verdicts.to_change if status else verdicts.to_create
        if judge(context, found.path, kind):
            return install.stage(trap, context, found.path, flags, exists=status is not None)
        if kind is Kind.FILE and (status is None or status.st_nlink):
            announce(context, "write", found.path)

    if status and stat.S_ISFIFO(status.st_mode) and not flags & os.O_NONBLOCK:
        return fifos.open_later(trap, found.open(os.O_PATH), flags, lambda fd: _hand_over(trap, fd, flags))
    # Without blocking, in case the host has just put a FIFO there.
    fd = found.open(flags | os.O_NONBLOCK | os.O_NOCTTY, stat.S_IMODE(mode))
    return _hand_over(trap, fd, flags, path=found.path)


def _require_openable(found: Found, status: os.stat_result | None, flags: int) -> None:
    """The errors that the kernel gives before it looks at permissions."""
    if status is None:
        if not flags & os.O_CREAT:
            raise failure(errno.ENOENT)
    elif flags & os.O_CREAT and flags & os.O_EXCL:
        raise failure(errno.EEXIST)
    elif (found.slash or flags & os.O_DIRECTORY) and not stat.S_ISDIR(status.st_mode):
        raise failure(errno.ENOTDIR)
    elif stat.S_ISLNK(status.st_mode):
        raise failure(errno.ELOOP)
    elif stat.S_ISDIR(status.st_mode) and flags & _CHANGING and flags & os.O_TMPFILE != os.O_TMPFILE:
        raise failure(errno.EISDIR)


def _to_read(trap: Trap, context: Context, found: Found, status: os.stat_result, flags: int) -> int | None:
    """Raises if it may not be read. Returns a descriptor if the command is to get that, and not a fresh one."""
    path = found.path
    if path == "/dev/tty":
        return terminals.open_controlling(trap, flags)
    if lookup.is_of_a_process(path):
        lookup.require_own_process(path)
    elif within_any(path, dict(context.view.supervisor_only)) and path not in dict(context.view.system):
        raise failure(errno.EACCES)
    if context.area(path) is Area.PRIVATE or not context.rules.grant_for(path):
        return None
    plain_read = not flags & _CHANGING and stat.S_ISREG(status.st_mode)
    if context.rules.conceals(path):
        denial = context.rules.name_refusal(path, "read")
        assert denial
        if plain_read and denial.code == "hidden" and (fd := concealed.open_if_tracked(context, found)) is not None:
            return fd
        raise verdicts.refused("read", denial)
    if plain_read and found.name == "index" and concealed.may_mark(context):
        return concealed.marked_index(context, found)
    return None


def _hand_over(trap: Trap, fd: int, flags: int, *, path: str = "/proc/") -> None:
    with closing(fd):
        # A procfs that is mounted anywhere else would show the supervisor as `self`. Its files all claim to be empty.
        if not path.startswith("/proc/") and not os.fstat(fd).st_size and is_in_proc(fd):
            raise failure(errno.EACCES)
        os.set_blocking(fd, not flags & os.O_NONBLOCK)
        trap.succeed_with(fd, cloexec=bool(flags & os.O_CLOEXEC))


def truncate(trap: Trap, context: Context, address: int, length: int) -> None:
    """Never resumed, since Landlock judges it only from ABI 3."""
    if length < 0:
        raise failure(errno.EINVAL)
    with context.alone(), lookup.file(trap, AT_FDCWD, trap.read_path(address), follow=True) as found:
        status = found.status()
        _require_openable(found, status, os.O_WRONLY)
        assert status
        if not stat.S_ISREG(status.st_mode):
            raise failure(errno.EINVAL)
        if verdicts.to_change(context, found.path, Kind.FILE):
            raise verdicts.refused("write", allowlist.not_through_git(found.path))
        if not context.is_writable(found.path):
            raise failure(errno.EACCES)
        if length > (context.plan.policy.commands.max_file_size or length):
            raise failure(errno.EFBIG)
        announce(context, "write", found.path)
        with closing(found.open(os.O_WRONLY | os.O_NONBLOCK)) as fd:
            os.ftruncate(fd, length)
    trap.succeed()
