"""Walking a tree through descriptors, at any depth, with a bounded number of them open."""

import errno
import io
import itertools
import operator
import os
from collections.abc import Callable, Generator, Iterator
from typing import Literal

from safemcp.core.fs.anchors import failure, open_name
from safemcp.core.fs.regular_files import READ, reader, regular
from safemcp.core.fs.resolver import DIRECTORY, Resolver
from safemcp.core.fs.shared_descriptor import SharedDescriptor

Kind = Literal["file", "directory", "symlink", "special"]

_MAX_OPEN = 8
_BATCH = 4096  # names read between two chances to cancel
_NAME = operator.attrgetter("name")


class Entry:
    """One name found by `Root.walk` or `Root.scandir`. Its methods never follow a link.

    Attributes:
        name: The last component.
        path: The real, absolute path.
        relative: The path below where the walk started.
        depth: 1 for the children of the start.
        kind: "file", "directory", "symlink" or "special".
    """

    __slots__ = ("_level", "depth", "kind", "name", "path", "relative")

    def __init__(self, level: "Level", name: str, kind: Kind) -> None:
        self._level = level
        self.name = name
        self.path = f"{level.path}/{name}"
        self.relative = f"{level.relative}/{name}" if level.relative else name
        self.depth = level.depth
        self.kind = kind

    def prune(self) -> None:
        """Keep the walk out of this directory."""
        if self.kind == "directory":
            self._level.pruned.add(self.name)

    def stat(self) -> os.stat_result:
        return self._level.stat(self.name, self.path)

    def open(self) -> io.BufferedReader:
        return reader(self._level.open(self.name, self.path), self.path)

    def read_bytes(self, limit: int) -> bytes:
        """The first `limit` bytes."""
        fd = self._level.open(self.name, self.path)
        size = regular(fd, self.path).st_size
        try:
            # Asking for no more than there is saves memory. The files of /proc claim a size of 0.
            return os.read(fd, min(size, limit) if size else limit)
        finally:
            os.close(fd)

    def __repr__(self) -> str:
        return f"<Entry {self.kind} {self.path!r}>"


class Level:
    """A directory that a walk is in. It owns `fd`, which is -1 while closed.

    Only the walk itself may use `fd`. An Entry can be in another thread's hands while the walk moves on, so it uses
    `stat` and `open`, which keep the descriptor open meanwhile, or go by the path once it is closed.
    """

    __slots__ = ("_shared", "depth", "fd", "identity", "path", "pruned", "relative", "resolver", "rest")

    def __init__(self, resolver: Resolver, fd: int, path: str, entry: Entry | None) -> None:
        self.resolver = resolver
        self.fd = fd
        self._shared = SharedDescriptor(fd)
        self.path = path.rstrip("/")
        self.relative: str = entry.relative if entry else ""
        self.depth: int = entry.depth + 1 if entry else 1
        self.identity: os.stat_result | None = None
        self.rest: Iterator[tuple[str, Kind]] = iter(())
        self.pruned: set[str] = set()

    def load(self, conceal: bool) -> None:
        found = self._scan()
        # One test of all the names together spares most directories the work on each.
        names = "/".join(map(_NAME, found))
        if names.isascii():
            found.sort(key=_NAME)
        else:
            found.sort(key=lambda item: os.fsencode(item.name))
        if conceal and not self.resolver.rules.plain(f"{self.path}/{names}"):
            found = list(filter(self._is_shown, found))
        # Now, because finding a kind may need the descriptor, which a deep walk closes.
        listing = [(item.name, _kind(item)) for item in found]
        self.rest = iter(listing)

    def _scan(self) -> list[os.DirEntry[str]]:
        found: list[os.DirEntry[str]] = []
        with os.scandir(self.fd) as scan:
            while batch := list(itertools.islice(scan, _BATCH)):
                if found:
                    self.resolver.checkpoint()
                found += batch
        return found

    def _is_shown(self, item: os.DirEntry[str]) -> bool:
        self.resolver.checkpoint()
        path, rules = f"{self.path}/{item.name}", self.resolver.rules
        # Anyone can commit a link named `.ssh`. The directory that it hides is still listed, so that this shows.
        if item.is_dir(follow_symlinks=False):
            return not rules.conceals_own_name(path)
        return not rules.conceals(path)

    def stat(self, name: str, path: str) -> os.stat_result:
        shared = self._shared
        directory = shared.acquire()
        if directory is None:
            with self.resolver.place(path, "read", follow=False) as place:
                return place.status()
        try:
            return os.stat(name, dir_fd=directory, follow_symlinks=False)
        finally:
            shared.release()

    def open(self, name: str, path: str) -> int:
        shared = self._shared
        directory = shared.acquire()
        if directory is None:
            return self.resolver.anchors.open(path, READ)
        try:
            return os.open(name, READ | os.O_NOFOLLOW, dir_fd=directory)
        finally:
            shared.release()

    @staticmethod
    def of(entry: Entry) -> "Level":
        return entry._level  # noqa: SLF001 - it is private from tools, not from us

    def adopt(self, entry: Entry) -> None:
        """Let an entry of the same directory use this descriptor."""
        entry._level = self  # noqa: SLF001

    def duplicate(self, path: str) -> "Level":
        """The same directory on a descriptor of its own, which stays open when the walk moves on."""
        shared = self._shared
        directory = shared.acquire()
        if directory is None:
            return Level(self.resolver, self.resolver.anchors.open(path, DIRECTORY), path, None)
        try:
            return Level(self.resolver, os.dup(directory), path, None)
        finally:
            shared.release()

    def close(self) -> None:
        self.fd = -1
        self._shared.close()

    def suspend(self) -> None:
        if self.fd >= 0:
            self.identity = os.fstat(self.fd)
            self.path = self.relative = ""  # kept for every level, they would take memory by the square of the depth
            self.close()

    def resume(self, child: "Level") -> None:
        """Reopen through the child's `..`, which may have been moved anywhere: accept only the same directory."""
        self.path = child.path.rpartition("/")[0]
        self.relative = child.relative.rpartition("/")[0]
        fd = os.open("..", DIRECTORY, dir_fd=child.fd)
        if self.identity is None or not os.path.samestat(self.identity, os.fstat(fd)):
            os.close(fd)
            raise failure(errno.ESTALE, f"{self.path}/")
        self.fd = fd
        self._shared = SharedDescriptor(fd)


def _kind(item: os.DirEntry[str]) -> Kind:
    if item.is_file(follow_symlinks=False):
        return "file"
    if item.is_dir(follow_symlinks=False):
        return "directory"
    return "symlink" if item.is_symlink() else "special"


def walk(
    resolver: Resolver,
    fd: int,
    path: str,
    *,
    conceal: bool = True,
    on_error: Callable[[Entry, OSError], None] | None = None,
    on_leave: Callable[[int, str], None] | None = None,
) -> Generator[tuple[int, Entry], None, None]:
    """Everything below the open directory `fd`, which is closed at the end.

    Each entry comes after its directory's descriptor, which is valid until the walk is asked for the next.
    `on_leave` is given the same, and the name, for each directory that is finished.
    """
    stack = [Level(resolver, fd, path, None)]
    try:
        stack[0].load(conceal)
        while stack:
            resolver.checkpoint()
            level = stack[-1]
            for name, kind in level.rest:
                entry = Entry(level, name, kind)
                yield level.fd, entry
                if kind == "directory" and name not in level.pruned and _enter(stack, entry, conceal, on_error):
                    break
            else:
                _leave(stack, on_leave)
    finally:
        for level in stack:
            level.close()


def _leave(stack: list[Level], on_leave: Callable[[int, str], None] | None) -> None:
    level = stack[-1]
    parent = stack[-2] if len(stack) > 1 else None
    if parent and parent.fd < 0:
        parent.resume(level)
    stack.pop().close()
    if parent and on_leave:
        on_leave(parent.fd, os.path.basename(level.path))


def _enter(stack: list[Level], entry: Entry, conceal: bool, on_error: Callable[[Entry, OSError], None] | None) -> bool:
    parent = stack[-1]
    rules = parent.resolver.rules
    if conceal and rules.aliases.conceal and (refusal := rules.name_refusal(entry.path, "read")):
        if on_error:
            on_error(entry, refusal)
        return False
    try:
        fd = open_name(parent.fd, entry.name, DIRECTORY)
        stack.append(Level(parent.resolver, fd, entry.path, entry))
        stack[-1].load(conceal)
    except OSError as error:
        if stack[-1] is not parent:
            stack.pop().close()
        # Running out of descriptors or memory says nothing of this directory, and skipping it would be silently wrong.
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        if on_error:
            on_error(entry, OSError(error.errno, error.strerror, entry.path))
        return False
    if len(stack) > _MAX_OPEN:
        stack[-_MAX_OPEN - 1].suspend()
    return True
