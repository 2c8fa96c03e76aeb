"""Finding what a trapped call names, as the kernel would for the command.

The path is read from the command's memory once, and walked with descriptors. What comes out is an open directory, one
name in it, and the real path that the kernel gives for that directory. Handlers judge that path and act on that name
without following it, so changing the memory or the links afterwards gains a command nothing.

The supervisor shares the command's root and identity, but not its directory in /proc. So `self` is translated, and the
links in /proc that lead to open files are followed only for the command's own processes.
"""

import errno
import os
import re
import stat
from typing import Self

from safemcp.core.linux.constants import AT_FDCWD, MAXSYMLINKS
from safemcp.core.linux.files import closing, open_directory_without_links
from safemcp.core.linux.traps import Trap
from safemcp.core.process import tree

DOTS = (".", "..")
_DIRECTORY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_REAL_PATH = 16_384
_PROCESS = re.compile(r"/proc/(\d+)(?:/|$)")


class Missing(FileNotFoundError):
    """A directory on the way is not there. `path` is what the whole would have been."""

    def __init__(self, path: str) -> None:
        super().__init__(errno.ENOENT, os.strerror(errno.ENOENT))
        self.path = path


class Found:
    """What a call names.

    Attributes:
        fd: An O_PATH descriptor for the directory, or for the file itself if `name` is empty.
        name: The last component. It need not exist, and may be `.` or `..`.
        slash: Whether a slash came after it.
        parent: The real path of `fd`.
        path: The real path of the whole.
    """

    def __init__(self, fd: int, name: str, slash: bool) -> None:
        self.fd = fd
        self.name = name
        self.slash = slash
        self.parent = real_path(fd)
        self.path = f"{self.parent.rstrip('/')}/{name}" if name else self.parent

    @property
    def as_given(self) -> str:
        """For the calls that never follow a last name, so that a trailing slash gives the kernel's own error."""
        return f"{self.name}/" if self.slash else self.name

    def status(self) -> os.stat_result | None:
        try:
            return os.stat(self.name, dir_fd=self.fd, follow_symlinks=False) if self.name else os.fstat(self.fd)
        except FileNotFoundError:
            return None

    def open(self, flags: int, mode: int = 0) -> int:
        if self.name:
            return os.open(self.name, flags | os.O_NOFOLLOW, mode, dir_fd=self.fd)
        if flags == os.O_PATH:
            return os.dup(self.fd)
        return os.open(f"/proc/self/fd/{self.fd}", flags & ~os.O_NOFOLLOW, mode)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        os.close(self.fd)


def entry(trap: Trap, start: int, path: str) -> Found:
    """For a call that makes, removes or moves a name. The last one is never followed."""
    return _found(*_walk(trap, start, path, follow=False, creating=False))


def file(trap: Trap, start: int, path: str, *, follow: bool, creating: bool = False) -> Found:
    """For a call that acts on a file. Its name is never `.` or `..`, and with a slash it is followed regardless."""
    fd, name, slash = _walk(trap, start, path, follow=follow or path.endswith("/"), creating=creating)
    if name in DOTS:
        with closing(fd):
            return _found(os.open(name, _DIRECTORY, dir_fd=fd), "", slash)
    return _found(fd, name, slash)


def descriptor(trap: Trap, number: int) -> Found:
    """For a call that acts on one of the command's descriptors, or on its working directory."""
    fd = _open_theirs(trap, number, os.O_PATH)
    return _found(_confirmed(trap, fd), "", False)


def _found(fd: int, name: str, slash: bool) -> Found:
    try:
        return Found(fd, name, slash)
    except OSError:
        os.close(fd)
        raise


def _confirmed(trap: Trap, fd: int) -> int:
    """All that we read under its id was the command's, and not that of a process which has since been given the id."""
    try:
        trap.confirm()
    except OSError:
        os.close(fd)
        raise
    return fd


def _open_theirs(trap: Trap, number: int, flags: int) -> int:
    try:
        return os.open(f"/proc/{trap.pid}/cwd" if number == AT_FDCWD else f"/proc/{trap.pid}/fd/{number}", flags)
    except FileNotFoundError:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF)) from None


def _walk(trap: Trap, start: int, path: str, *, follow: bool, creating: bool) -> tuple[int, str, bool]:
    if not path:
        raise FileNotFoundError(errno.ENOENT, "empty path")
    here = os.open("/", _DIRECTORY) if path[0] == "/" else _open_theirs(trap, start, os.O_PATH | os.O_DIRECTORY)
    walker = _Walker(trap, here, path)
    try:
        name = walker.run(follow=follow, creating=creating)
    except BaseException:
        os.close(walker.here)
        raise
    return _confirmed(trap, walker.here), name, walker.slash


class _Walker:
    def __init__(self, trap: Trap, here: int, path: str) -> None:
        self._trap = trap
        self._pending = _components(path)
        self._links = 0
        self.here = here
        self.slash = path.endswith("/")

    def run(self, *, follow: bool, creating: bool) -> str:
        """Walk up to the last name, and return it. It is empty if `here` is the file itself."""
        self._leap()
        while self._pending:
            name = self._pending.pop()
            is_last = not self._pending
            text = _link_text(self.here, name)
            if is_last and creating and self.slash and name not in DOTS:
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            if text is not None and (follow or not is_last):
                self._follow(name, text)
            elif is_last:
                return name
            else:
                self._enter(name)
        return ""

    def _move(self, fd: int) -> None:
        os.close(self.here)
        self.here = fd

    def _leap(self) -> None:
        """Most paths hold no link, and then one system call does for all of their directories."""
        directories = self._pending[1:]
        if directories and (fd := open_directory_without_links(self.here, "/".join(reversed(directories)))) is not None:
            self._move(fd)
            del self._pending[1:]

    def _enter(self, name: str) -> None:
        try:
            self._move(os.open(name, _DIRECTORY, dir_fd=self.here))
        except FileNotFoundError:
            raise Missing("/".join([real_path(self.here), name, *reversed(self._pending)])) from None

    def _follow(self, name: str, text: str) -> None:
        self._links += 1
        if self._links > MAXSYMLINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        directory = real_path(self.here)
        if is_of_a_process(directory):
            require_own_process(directory)
            self._move(os.open(name, os.O_PATH, dir_fd=self.here))
            return
        if directory == "/proc" and name == "self":
            text = str(self._trap.process_id())
        elif directory == "/proc" and name == "thread-self":
            text = f"{self._trap.process_id()}/task/{self._trap.pid}"
        if text.startswith("/"):
            self._move(os.open("/", _DIRECTORY))
        if not self._pending:
            self.slash |= text.endswith("/")
        self._pending += _components(text)


def _components(path: str) -> list[str]:
    """Last first, for popping. The root alone is `.` there."""
    return [name for name in reversed(path.split("/")) if name] or ["."]


def _link_text(directory: int, name: str) -> str | None:
    """Raises if the directory may not be searched."""
    try:
        return os.readlink(name, dir_fd=directory)
    except PermissionError:
        raise
    except OSError:
        return None  # not a link, or not there: whoever opens it next will say so


def is_of_a_process(path: str) -> bool:
    return _PROCESS.match(path) is not None


def require_own_process(path: str) -> None:
    """Refuse the directory in /proc of any process but the command's. The supervisor's own is what matters most."""
    found = _PROCESS.match(path)
    if found and not tree.is_descendant(int(found[1])):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def real_path(fd: int) -> str:
    try:
        path = os.readlink(f"/proc/self/fd/{fd}")
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG or not stat.S_ISDIR(os.fstat(fd).st_mode):
            raise
        return _climb(fd)
    # A file that has lost its name is judged by the name that it had, since it may hold what that name guarded.
    if path.endswith(" (deleted)") and not is_at(fd, path):
        return path.removesuffix(" (deleted)")
    return path


def is_at(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.lstat(path), os.fstat(fd))
    except OSError:
        return False


def _climb(fd: int) -> str:
    """The path of a directory that is too deep for the kernel to tell, found as `getcwd` used to."""
    below = ""
    here = os.dup(fd)
    try:
        while len(below) < _MAX_REAL_PATH:
            child = os.fstat(here)
            above = os.open("..", os.O_RDONLY | os.O_DIRECTORY, dir_fd=here)
            os.close(here)
            here = above
            below = f"/{_name_of(child, here)}{below}"
            try:
                return os.readlink(f"/proc/self/fd/{here}") + below
            except OSError:
                continue
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    finally:
        os.close(here)


def _name_of(child: os.stat_result, directory: int) -> str:
    with os.scandir(directory) as entries:
        for each in entries:
            if each.is_dir(follow_symlinks=False) and os.path.samestat(each.stat(follow_symlinks=False), child):
                return each.name
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
