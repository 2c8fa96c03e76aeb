"""The tree of names that a file server shows: directories and links that are made up, and the host's files below."""

import errno
import os
import stat
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from safemcp.core.policy.paths import ancestors


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Layout:
    """
    Args:
        exports: For each name in the tree, the host's path that is shown there.
        empty: Directories in which nothing of the host's is shown, even if they lie in an export.
        links: The text of each.
    """

    def __init__(self, exports: Mapping[str, str], empty: Iterable[str] = (), links: Mapping[str, str] = {}) -> None:
        self.exports = exports
        self.links = links
        self.frames: dict[str, set[str]] = {path: set() for path in ("/", *empty)}  # with the names in each
        for path in (*exports, *empty, *links):
            if exports.keys().isdisjoint(ancestors(path)):
                for step in (path, *ancestors(path)):
                    self.frames.setdefault(os.path.dirname(step), set()).add(os.path.basename(step))


class Place(NamedTuple):
    """Where a name leads. `host` is None for one that is made up. Only an export's own name is ever followed."""

    path: str
    host: str | None
    follow: bool = False


class OpenFile:
    """Closed when the last fid that has it goes."""

    def __init__(self, fd: int, *, created: bool = False) -> None:
        self.fd = fd
        self.created = created
        weakref.finalize(self, _close, fd)


def _close(fd: int) -> None:
    """The broker may refuse what was written. It reports that itself, and the guest's kernel would tell nobody."""
    with suppress(OSError):
        os.close(fd)


class Node:
    """A name that the guest holds. It follows renames, and outlasts its removal for as long as the file is open."""

    def __init__(self, layout: Layout, parent: "Node | None" = None, name: str = "") -> None:
        self._layout = layout
        self.parent = parent
        self.name = name
        self.children: weakref.WeakValueDictionary[str, Node] = weakref.WeakValueDictionary()
        self.open_files: weakref.WeakSet[OpenFile] = weakref.WeakSet()

    def child(self, name: str) -> "Node":
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise failure(errno.EINVAL)
        return self.children.setdefault(name, Node(self._layout, self, name))

    def remove(self) -> None:
        assert self.parent
        self.parent.children.pop(self.name, None)
        self.parent = None

    def move_onto(self, other: "Node") -> None:
        parent, name = other.parent, other.name
        if parent and other is not self:
            other.remove()
            self.remove()
            self.parent, self.name = parent, name
            parent.children[name] = self

    def place(self) -> Place:
        names, node = [], self
        while node.parent:
            names.append(node.name)
            node = node.parent
        if node.name:
            raise failure(errno.ENOENT)
        path, host, follow = "", None, False
        for name in reversed(names):
            path += f"/{name}"
            if follow := path in self._layout.exports:
                host = self._layout.exports[path]
            elif path in self._layout.frames:
                host = None
            elif host:
                host += f"/{name}"
        return Place(path or "/", host, follow)

    def on_host(self) -> str:
        """Raises for a name that is made up."""
        if host := self.place().host:
            return host
        raise failure(errno.EROFS)

    def open_file(self) -> OpenFile | None:
        return next(iter(self.open_files), None)

    def status(self) -> os.stat_result:
        try:
            path, host, follow = self.place()
            if host:
                return os.stat(host, follow_symlinks=follow)
        except FileNotFoundError:
            if file := self.open_file():
                return os.fstat(file.fd)
            raise
        if path in self._layout.frames:
            return _made_up(path, stat.S_IFDIR | 0o755, 0)
        if path in self._layout.links:
            return _made_up(path, stat.S_IFLNK | 0o777, len(os.fsencode(self._layout.links[path])))
        raise failure(errno.ENOENT)

    def link_text(self) -> str:
        path, host, _ = self.place()
        if host:
            return os.readlink(host)
        if path in self._layout.links:
            return self._layout.links[path]
        raise failure(errno.EINVAL)

    def made_up_names(self) -> list[str]:
        return sorted(self._layout.frames.get(self.place().path, ()))


def _made_up(path: str, mode: int, size: int) -> os.stat_result:
    times = dict.fromkeys(("st_atime_ns", "st_mtime_ns", "st_ctime_ns"), 0)
    rest = {"st_blksize": 4096, "st_blocks": 0, "st_rdev": 0}
    return os.stat_result((mode, hash(path) % 2**40, 0, 1, 0, 0, size, 0, 0, 0), times | rest)
