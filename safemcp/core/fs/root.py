"""`Root`: the operations, each a few lines over the resolver."""

import codecs
import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, Any, Literal, Self, overload

from safemcp.core.errors import AccessDenied, PolicyError
from safemcp.core.fs import trees
from safemcp.core.fs.anchors import Anchors, failure
from safemcp.core.fs.locks import claim, lock_directory, queue_writes
from safemcp.core.fs.regular_files import READ, reader, special
from safemcp.core.fs.replacement import Changed, Replacement, change_mode
from safemcp.core.fs.resolver import DIRECTORY, Place, Resolver
from safemcp.core.fs.walk import Entry, walk
from safemcp.core.fs.writers import AtomicTextWriter, AtomicWriter, continuing
from safemcp.core.linux.constants import O_PATH
from safemcp.core.linux.files import birth_time
from safemcp.core.linux.syscalls import require_linux
from safemcp.core.policy.paths import StrPath
from safemcp.core.policy.policy import Policy
from safemcp.core.scope import Scope

_MAX_CONFLICTS = 100
_SETTABLE_BITS = stat.S_ISVTX | stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO  # never setuid or setgid


class Root:
    """File access that cannot leave its directories, even while another process renames things in them.

    Give it a directory, or a `Policy` for several. A path is absolute, or relative to the first directory. Links are
    followed wherever they stay within the grants. A refusal raises `AccessDenied`; other failures raise the usual
    `OSError`. It may be shared between threads.

    It does not stop the reading of a hard link or mount that someone placed inside, and binds only code that goes
    through it: `confine` binds the rest of the process.
    """

    def __init__(self, grant: StrPath | Policy, *, read_only: bool = False) -> None:
        if isinstance(grant, Policy):
            policy = grant
        elif read_only:
            policy = Policy(read=[grant])
        else:
            policy = Policy(read=[grant], write=[grant])
        if read_only and policy.write:
            raise PolicyError("conflict", "read_only contradicts the policy's write grants.", "Use Policy(read=...).")
        require_linux()
        scope = Scope.of(policy)
        self._resolver = Resolver(Anchors(scope.rules), scope)

    def close(self) -> None:
        self._resolver.anchors.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Root {', '.join(self.directories)}>"

    @property
    def directories(self) -> tuple[str, ...]:
        """The granted directories in order. One given through a link is listed as given, then as it really is."""
        return self._resolver.rules.directories

    def resolve(self, path: StrPath, *, follow_symlinks: bool = True) -> str:
        """The real path, which need not exist. It is for display: to act on it, hand it back to this Root."""
        return self._resolver.real(self._resolver.absolute(path), "read", follow=follow_symlinks)

    def check(self, path: StrPath, effect: str = "read") -> None:
        """Raise AccessDenied if the rules refuse `effect` on this name, which is not resolved and need not exist."""
        self._resolver.anchors.links.refresh()
        tidy = os.path.normpath(self._resolver.absolute(path))
        self._resolver.rules.check("/" + tidy.lstrip("/"), effect)  # normpath keeps two leading slashes

    @overload
    def open(self, path: StrPath, mode: Literal["rb"]) -> io.BufferedReader: ...
    @overload
    def open(self, path: StrPath, mode: Literal["wb", "ab", "xb"]) -> io.BufferedWriter: ...
    @overload
    def open(
        self, path: StrPath, mode: str = "r", *, encoding: str = ..., errors: str = ..., newline: str | None = ...
    ) -> IO[Any]: ...
    def open(
        self,
        path: StrPath,
        mode: str = "r",
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        newline: str | None = None,
    ) -> IO[Any]:
        """Open a regular file in mode r, w, a or x, with b for bytes. What is written appears, whole, on closing."""
        if mode == "rb":
            try:
                return reader(*self._resolver.open(path, READ))
            except OSError as error:
                if error.errno == errno.ENXIO:  # sockets and driverless devices cannot be opened at all
                    raise special(error.filename) from None
                raise
        action, form = mode[:1], mode[1:]
        if action not in ("r", "w", "a", "x") or form not in ("", "t", "b"):
            raise ValueError(f"Mode {mode!r} is not supported. Use r, w, a or x, or Root.update to change a file.")
        codecs.lookup(encoding)
        if action == "r":
            return io.TextIOWrapper(self.open(path, "rb"), encoding, errors, newline)
        writer, start = self._writer(path, append=action == "a", exclusive=action == "x")
        if form == "b":
            return writer
        return AtomicTextWriter(writer, continuing(encoding, start), errors, newline)

    def _writer(self, path: StrPath, *, append: bool, exclusive: bool) -> tuple[AtomicWriter, bytes]:
        """The writer, and the first bytes of what it appends to."""
        with ExitStack() as stack:
            place = stack.enter_context(self._file_place(path, exclusive=exclusive))
            new = stack.enter_context(closing(Replacement(place)))
            start = new.keep_old(self._resolver.checkpoint) if append else b""

            def commit() -> None:
                try:
                    with claim(self._resolver, place):
                        new.commit(exclusive=exclusive, if_unchanged=append)
                except Changed:
                    raise _busy(place.path) from None

            return AtomicWriter(new.fd, commit, stack.pop_all().close), start

    def read_bytes(self, path: StrPath) -> bytes:
        with self.open(path, "rb") as file:
            return file.read()

    def read_text(self, path: StrPath, encoding: str = "utf-8", errors: str = "strict") -> str:
        """The text as it is stored: line endings are not translated."""
        return self.read_bytes(path).decode(encoding, errors)

    def write_bytes(self, path: StrPath, data: bytes, *, append: bool = False) -> None:
        """Replace or create the file, atomically and durably. Appending copies the old content first."""
        self._write(path, lambda start: data, append)

    def write_text(self, path: StrPath, text: str, encoding: str = "utf-8", *, append: bool = False) -> None:
        self._write(path, lambda start: text.encode(continuing(encoding, start)), append)

    def _write(self, path: StrPath, content: Callable[[bytes], bytes], append: bool) -> None:
        def fill(new: Replacement) -> bool:
            start = new.keep_old(self._resolver.checkpoint) if append else b""
            new.write(content(start))
            return True

        with self._file_place(path) as place:
            self._replace(place, fill, if_unchanged=append)

    def update(self, path: StrPath, change: Callable[[bytes], bytes], *, max_bytes: int | None = None) -> None:
        """Replace the file's content with `change(content)`, losing no concurrent update.

        `change` is called again if another process got there first. A file over `max_bytes` raises EFBIG.
        """

        def fill(new: Replacement) -> bool:
            self._resolver.scope.require("read", new.place.path)
            if new.old < 0:
                raise failure(errno.ENOENT, new.place.path)
            if max_bytes is not None and os.fstat(new.old).st_size > max_bytes:
                raise failure(errno.EFBIG, new.place.path)
            with io.FileIO(new.readable(), closefd=False) as file:
                before = file.readall()
            after = change(before)
            if after == before:
                return False
            new.write(after)
            return True

        with self._resolver.place(path, "write", follow=True) as place:
            if place.ending:
                place.status()  # raises unless it is a directory, which is refused next
            self._replace(place, fill, if_unchanged=True)

    def _replace(self, place: Place, fill: Callable[[Replacement], bool], *, if_unchanged: bool) -> None:
        """`fill` writes the new content, and says whether there is any change to publish."""
        with queue_writes(place.path, self._resolver.checkpoint):
            for _ in range(_MAX_CONFLICTS):
                with closing(Replacement(place)) as new, suppress(Changed):
                    if fill(new):
                        self._resolver.checkpoint()
                        with claim(self._resolver, place):
                            new.commit(if_unchanged=if_unchanged)
                    return
            raise _busy(place.path)

    @contextmanager
    def _file_place(self, path: StrPath, *, exclusive: bool = False) -> Iterator[Place]:
        """Where `open` with O_CREAT, and perhaps O_EXCL, would put a file."""
        with self._resolver.place(path, "write", follow=not exclusive, creating=True) as place:
            if place.ending == "/" or (exclusive and place.exists()):
                self._judge_obstacle(place)
                raise failure(errno.EISDIR if place.ending == "/" else errno.EEXIST, place.path)
            yield place

    @contextmanager
    def _opened(self, path: StrPath) -> Iterator[int]:
        fd, _ = self._resolver.open(path, O_PATH)
        try:
            yield fd
        finally:
            os.close(fd)

    def stat(self, path: StrPath, *, follow_symlinks: bool = True) -> os.stat_result:
        if follow_symlinks:
            with self._opened(path) as fd:
                return os.fstat(fd)
        with self._resolver.place(path, "read", follow=False) as place:
            return place.status()

    def birthtime(self, path: StrPath) -> float | None:
        """When the file was created, if its filesystem records that."""
        with self._opened(path) as fd:
            return birth_time(fd)

    def _mode(self, path: StrPath) -> int:
        try:
            return self.stat(path).st_mode
        except OSError:
            return 0

    def exists(self, path: StrPath) -> bool:
        """False for what is denied, too; likewise `is_dir` and `is_file`."""
        return self._mode(path) != 0

    def is_dir(self, path: StrPath) -> bool:
        return stat.S_ISDIR(self._mode(path))

    def is_file(self, path: StrPath) -> bool:
        return stat.S_ISREG(self._mode(path))

    def readlink(self, path: StrPath) -> str:
        with self._resolver.place(path, "read", follow=False) as place:
            place.status()  # "file/" is ENOTDIR
            return os.readlink(place.name, dir_fd=place.directory)

    def chmod(self, path: StrPath, mode: int) -> None:
        """Set the permission bits. A file with other hard links is refused, since one of them may lie outside."""
        # Locked, or an update could replace the file with one that has the old mode.
        with self._resolver.place(path, "write", follow=True) as place, lock_directory(place.directory):
            change_mode(place, mode & _SETTABLE_BITS)

    def scandir(self, path: StrPath = ".") -> list[Entry]:
        """A directory's entries in byte order, without hidden and denied names."""
        entries = []
        for entry in self.walk(path):
            self._resolver.checkpoint()
            entry.prune()
            entries.append(entry)
        return entries

    def walk(self, path: StrPath = ".", *, on_error: Callable[[Entry, OSError], None] | None = None) -> Iterator[Entry]:
        """Everything below a directory, parents before their children, without hidden and denied names.

        Links are not entered. A directory that cannot be read is passed to `on_error` and skipped.
        """
        fd, real = self._resolver.open(path, DIRECTORY)
        with closing(walk(self._resolver, fd, real, on_error=on_error)) as entries:
            for _, entry in entries:
                yield entry

    def mkdir(self, path: StrPath, *, parents: bool = False, exist_ok: bool = False) -> None:
        resolver = self._resolver
        if parents:
            resolved = resolver.resolve(resolver.absolute(path), "write", follow=False)
            if trees.make_parents(resolver, resolved) and resolved.ending == ".":
                return  # the directory itself was on the way
        with resolver.place(path, "write", follow=False) as place:
            try:
                if place.exists():  # without waiting for a claim on all that is in it
                    raise failure(errno.EEXIST, place.path)
                with claim(resolver, place):
                    trees.make_directory(place.directory, place.name)
            except FileExistsError:
                is_directory = stat.S_ISDIR(self._judge_obstacle(place))
                if not (exist_ok and is_directory):
                    raise

    def _judge_obstacle(self, place: Place) -> int:
        """The mode of what is in the way of a new name, or 0. A link to what may not be written is refused as such."""
        try:
            mode = os.stat(place.name, dir_fd=place.directory, follow_symlinks=False).st_mode
            if not stat.S_ISLNK(mode):
                return mode
            with self._resolver.place(place.path, "write", follow=True) as target:
                return target.status().st_mode
        except AccessDenied:
            raise
        except OSError:
            return 0

    def rename(self, source: StrPath, target: StrPath) -> None:
        """Move a file, link or directory, across roots and devices too. An existing target is never replaced."""
        with (
            self._resolver.place(source, "delete", follow=False) as old,
            self._resolver.place(target, "write", follow=False) as new,
            claim(self._resolver, old, new),
        ):
            trees.move(self._resolver, old, new)

    def copy(self, source: StrPath, target: StrPath) -> None:
        """Copy a file or a tree. Links inside a tree are copied as links. An existing target is never replaced."""
        with (
            self._resolver.place(source, "read", follow=True) as old,
            self._resolver.place(target, "write", follow=False) as new,
            claim(self._resolver, new),
        ):
            trees.copy(self._resolver, old, new)

    def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        """Delete a file, a link (not its target) or an empty directory; with `recursive`, a whole tree."""
        with self._resolver.place(path, "delete", follow=False) as place, claim(self._resolver, place):
            trees.remove(self._resolver, place, recursive=recursive)


class ScopedRoot(Root):
    """A Root on descriptors that are open already, within one call's scope."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver

    def close(self) -> None:
        """The descriptors belong to the server, and outlive a tool's `with` block."""


def _busy(path: str) -> OSError:
    return OSError(errno.EBUSY, "Another process keeps changing the file, so nothing was written", path)
