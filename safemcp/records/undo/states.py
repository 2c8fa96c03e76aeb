"""What is at a path, as far as undo cares, and how to find that out without following a link."""

import errno
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Literal, NamedTuple

from safemcp.core.fs.anchors import open_name
from safemcp.core.fs.regular_files import READ
from safemcp.core.fs.resolver import DIRECTORY, Place, Resolver
from safemcp.core.fs.walk import Entry, walk
from safemcp.core.linux import files
from safemcp.core.linux.constants import O_PATH
from safemcp.core.policy.names import fold
from safemcp.core.policy.paths import outermost

# "special" is a socket or a device, "git" is a `.git`, and "concealed" is a name that the rules keep from being read.
Kind = Literal["absent", "file", "directory", "symlink", "fifo", "special", "git", "concealed"]

MAX_NAMES = 200_000
_NAME_LENGTH = 256  # a path counts as one more name for each of these, or a deep tree would fill the memory
_MAX_HASHED = 4 << 30
_CHUNK = 1 << 20
_KINDS: dict[int, Kind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
    stat.S_IFIFO: "fifo",
}
ACL = "system.posix_acl_access"
_KEPT_ATTRIBUTES = ("user.", ACL)

# A link or a file on the way to a real path means that nothing has that path.
NO_SUCH_PATH = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class TooLarge(Exception):
    """There is more than one change may hold."""


class State(NamedTuple):
    """Times are in nanoseconds.

    Attributes:
        content: A link's target, or a file's SHA-256. It is empty for a file that was not read.
        offset: Where a saved file starts in its change's contents.
        attributes: A file's extended attributes, with the values in hex.
    """

    kind: Kind
    mode: int = 0
    uid: int = 0
    gid: int = 0
    device: int = 0
    inode: int = 0
    links: int = 0
    size: int = 0
    mtime: int = 0
    ctime: int = 0
    content: str = ""
    offset: int = 0
    attributes: dict[str, str] | None = None

    @property
    def identity(self) -> tuple[int, int]:
        return self.device, self.inode

    @property
    def unread(self) -> bool:
        return self.kind == "concealed" or (self.kind == "file" and not self.content)

    def matches(self, other: "State") -> bool:
        """Whether both hold the same. An mtime proves nothing, since a command can set it."""
        if self.unread or other.unread:
            return (self.inode, self.ctime, self.size) == (other.inode, other.ctime, other.size)
        if self.kind != other.kind:
            return False
        if self.kind == "git":
            return True
        return (self.mode, self.content, self.attributes) == (other.mode, other.content, other.attributes)


ABSENT = State("absent")


def git_directory(path: str) -> str | None:
    """The `.git` that a path is, or lies in."""
    if "/.git" not in fold(path):
        return None
    names = path.split("/")
    return next(("/".join(names[:end]) for end, name in enumerate(names, 1) if fold(name) == ".git"), None)


@contextmanager
def place_of(resolver: Resolver, path: str) -> Iterator[Place]:
    """For a real path that the rules have been asked about. No link is followed."""
    parent, name = os.path.split(path)
    if not name or not (resolver.rules.grant_for(parent) or path in resolver.rules.lone_files):
        parent, name = path, "."
    with files.closing(resolver.anchors.open(parent, O_PATH | os.O_DIRECTORY)) as directory:
        yield Place(directory, name, path)


def chunks(fd: int, start: int, size: int) -> Iterator[bytes]:
    """At most `size` bytes, so that a file that keeps growing has an end."""
    end = start + size
    while start < end and (chunk := os.pread(fd, min(_CHUNK, end - start), start)):
        start += len(chunk)
        yield chunk


def digest(parts: Iterable[bytes]) -> str:
    sha256 = hashlib.sha256()
    for part in parts:
        sha256.update(part)
    return sha256.hexdigest()


def _from_status(kind: Kind, status: os.stat_result) -> State:
    return State(
        kind,
        mode=stat.S_IMODE(status.st_mode),
        uid=status.st_uid,
        gid=status.st_gid,
        device=status.st_dev,
        inode=status.st_ino,
        links=status.st_nlink,
        size=status.st_size,
        mtime=status.st_mtime_ns,
        ctime=status.st_ctime_ns,
    )


def _attributes(fd: int) -> dict[str, str] | None:
    try:
        names = [name for name in os.listxattr(fd) if name.startswith(_KEPT_ATTRIBUTES)]
        return {name: os.getxattr(fd, name).hex() for name in names} or None
    except OSError:  # the filesystem has none
        return None


def _unless_gone(entry: Entry, error: OSError) -> None:
    if error.errno not in NO_SUCH_PATH:
        raise error


class Reader:
    """Finds states, of at most MAX_NAMES names. Saving and comparing both use it, so they leave out the same.

    Args:
        take_content: Is given each open file and its state, and completes that. By default the file is hashed.
    """

    def __init__(self, resolver: Resolver, take_content: Callable[[int, State], State] | None = None) -> None:
        self._resolver = resolver
        self._take_content = take_content or self._hash
        self._names = 0
        self._hashed = 0

    def _hash(self, fd: int, state: State) -> State:
        if self._hashed + state.size > _MAX_HASHED:
            return state  # its ctime will have to tell
        self._hashed += state.size
        return state._replace(content=digest(chunks(fd, 0, state.size)))

    def at(self, path: str) -> State:
        try:
            with place_of(self._resolver, path) as place:
                return self._state(place)
        except OSError as error:
            if error.errno not in NO_SUCH_PATH:
                raise
            return ABSENT

    def below(self, top: str, known: Callable[[str], State | None] = lambda path: None) -> Iterator[tuple[str, State]]:
        """All that is in a directory. What `known` gives a state for is not read again, nor yielded."""
        fd = self._resolver.anchors.open(top, DIRECTORY)
        with closing(walk(self._resolver, fd, top, conceal=False, on_error=_unless_gone)) as entries:
            for directory, entry in entries:
                state = known(entry.path)
                if state is None:
                    state = self._state(Place(directory, entry.name, entry.path))
                    yield entry.path, state
                if state.kind != "directory":
                    entry.prune()

    def survey(self, paths: Iterable[str], trees: Iterable[str]) -> dict[str, State]:
        """The states of `paths`, and of `trees` with all that is in them."""
        found: dict[str, State] = {}
        for top in outermost(trees):
            found[top] = self.at(top)
            if found[top].kind == "directory":
                found.update(self.below(top))
        for path in paths:
            if path not in found:
                found[path] = self.at(path)
        return found

    def _state(self, place: Place) -> State:
        try:
            status = place.status()
            self._count(place.path)
            if fold(place.name) == ".git":
                return State("git")
            if self._resolver.rules.refusal(place.path, "read"):
                return _from_status("concealed", status)
            state = _from_status(_KINDS.get(stat.S_IFMT(status.st_mode), "special"), status)
            if state.kind == "symlink":
                return state._replace(content=os.readlink(place.name, dir_fd=place.directory))
            return self._file(place, state) if state.kind == "file" else state
        except FileNotFoundError:
            return ABSENT

    def _count(self, path: str) -> None:
        self._names += 1 + len(path) // _NAME_LENGTH
        if self._names > MAX_NAMES:
            raise TooLarge

    def _file(self, place: Place, unread: State) -> State:
        try:
            fd = open_name(place.directory, place.name, READ)
        except PermissionError:
            return unread
        with files.closing(fd):
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):  # it was swapped just now
                return unread
            return self._take_content(fd, _from_status("file", status)._replace(attributes=_attributes(fd)))
