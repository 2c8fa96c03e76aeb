"""Moving, copying and deleting. A directory is judged by every name inside it, before anything changes."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress

from safemcp.core.errors import AccessDenied
from safemcp.core.fs.anchors import failure, open_name
from safemcp.core.fs.locks import claim, lock_directory
from safemcp.core.fs.regular_files import READ, regular, special
from safemcp.core.fs.replacement import (
    Draft,
    adopt,
    change_mode,
    copy_data,
    copy_metadata,
    sync_directory,
    temporary_name,
)
from safemcp.core.fs.resolver import DIRECTORY, DOTS, Place, Resolved, Resolver
from safemcp.core.fs.walk import Entry, walk
from safemcp.core.linux.constants import O_PATH
from safemcp.core.linux.files import rename_no_replace
from safemcp.core.policy.paths import within
from safemcp.core.text import printable


def _refuse_dots(place: Place, code: int) -> None:
    """As the kernel does. Whoever writes `a/b/..` seldom means to lose all of `a`."""
    if place.ending in DOTS:
        reason = f"A path that ends in '{place.ending}' is never moved or deleted; give the directory's own name"
        raise OSError(code, reason, place.path)


def _require_free(target: Place) -> None:
    if target.exists():
        raise failure(errno.EEXIST, target.path)


def _fail(entry: Entry, error: OSError) -> None:
    raise error


def _below(
    resolver: Resolver, top: Place, on_leave: Callable[[int, str], None] | None = None
) -> Iterator[tuple[Place, Entry]]:
    """Every entry, hidden ones too. What cannot be read cannot be judged, so that is an error."""
    fd = open_name(top.directory, top.name, DIRECTORY)
    for directory, entry in walk(resolver, fd, top.path, conceal=False, on_error=_fail, on_leave=on_leave):
        resolver.checkpoint()  # the walk does so only between directories, and one can hold any number of files
        yield Place(directory, entry.name, entry.path), entry


def judge_tree(resolver: Resolver, source: Place, effects: tuple[str, ...], target: Place | None = None) -> None:
    def judge(path: str, is_link: bool) -> None:
        for effect in effects:
            resolver.scope.check(effect, path)
        if target:
            new = target.path + path[len(source.path) :]
            resolver.scope.check("write", new, new_link=is_link)

    mode = source.status().st_mode
    judge(source.path, stat.S_ISLNK(mode))
    if target:
        _require_free(target)
        if target.ending and not stat.S_ISDIR(mode):
            raise failure(errno.ENOTDIR, target.path)
        if within(target.path, source.path):
            raise OSError(errno.EINVAL, "A directory cannot be put inside itself", target.path)
    if stat.S_ISDIR(mode):
        for _, entry in _below(resolver, source):
            _require_not_concealed(resolver, effects[0], entry.path, source.path)
            judge(entry.path, entry.kind == "symlink")


def _require_not_concealed(resolver: Resolver, effect: str, path: str, top: str) -> None:
    """Listings keep a hidden or denied name secret, so this message must too."""
    if resolver.rules.plain(path):
        return
    if refusal := resolver.rules.name_refusal(path, "read"):
        reason = f"{refusal.code} path inside {printable(top)}"
        remedy = "Act on the entries that a listing shows, one by one."
        resolver.scope.refuse(effect, AccessDenied(refusal.code, reason, remedy, resource=path, rule=refusal.rule))


def make_directory(directory: int, name: str) -> None:
    os.mkdir(name, dir_fd=directory)
    if os.geteuid() == 0:
        fd = open_name(directory, name, DIRECTORY)
        try:
            adopt(fd, directory)
        finally:
            os.close(fd)
    sync_directory(directory)


def make_parents(resolver: Resolver, resolved: Resolved) -> bool:
    """Create the missing directories on the way, in one descent, if the rules allow them all. True if any was."""
    real = resolved.path
    grant = resolver.rules.grant_for(real)
    assert grant
    way = f"{real}/" if resolved.ending == "." else real
    ends = [at for at in range(len(grant.path) + 1, len(way)) if way[at] == "/"]
    fd = resolver.anchors.open(grant.path, O_PATH | os.O_DIRECTORY)
    making = False
    claims = ExitStack()
    try:
        for index, end in enumerate(ends):
            resolver.checkpoint()
            name = os.path.basename(real[:end])
            try:
                child = open_name(fd, name, O_PATH | os.O_DIRECTORY)
            except FileNotFoundError:
                if within(resolved.linked, real[:end]):
                    raise  # like `mkdir -p`, we do not make what a dangling link points to
                if not making:
                    for missing in ends[index:]:
                        resolver.checkpoint()
                        resolver.scope.check("write", real[:missing])
                    claims.enter_context(claim(resolver, Place(fd, name, real[:end])))
                    making = True
                with suppress(FileExistsError):
                    make_directory(fd, name)
                child = open_name(fd, name, O_PATH | os.O_DIRECTORY)
            parent, fd = fd, child
            os.close(parent)
    except AccessDenied:
        raise
    except OSError as error:
        raise failure(error.errno or errno.EIO, real) from None
    finally:
        claims.close()
        os.close(fd)
    return making


def remove(resolver: Resolver, place: Place, *, recursive: bool) -> None:
    _refuse_dots(place, errno.EINVAL if place.ending == "." else errno.ENOTEMPTY)
    if not stat.S_ISDIR(place.status().st_mode):
        with lock_directory(place.directory):
            os.unlink(place.name, dir_fd=place.directory)
    elif recursive:
        judge_tree(resolver, place, ("delete",))
        _remove_tree(resolver, place, lambda inner: resolver.scope.check("delete", inner.path))
    else:
        os.rmdir(place.name, dir_fd=place.directory)
    sync_directory(place.directory)


def _remove_tree(resolver: Resolver, top: Place, before: Callable[[Place], None]) -> None:
    """`before` is called for each entry before it is entered or deleted, and may raise to keep it."""
    locked = True
    for place, entry in _below(resolver, top, lambda directory, name: os.rmdir(name, dir_fd=directory)):
        if entry.kind == "directory":
            before(place)
            continue
        # Wait for a lock that someone keeps only once, not once for each file. What has vanished since it was listed
        # may be the temporary name of another process's write.
        with lock_directory(place.directory, wait=locked) as locked, suppress(FileNotFoundError):
            before(place)
            os.unlink(place.name, dir_fd=place.directory)
    os.rmdir(top.name, dir_fd=top.directory)


def _discard(resolver: Resolver, draft: Place) -> None:
    """Delete an unfinished copy, even if the caller has cancelled."""
    _make_emptiable(draft)
    _remove_tree(resolver.uncancellable(), draft, _make_emptiable)


def _make_emptiable(place: Place) -> None:
    """A directory of a copy takes its source's mode once it is complete, and that may be read-only."""
    with suppress(OSError):  # some filesystems have no modes
        if stat.S_ISDIR(place.status().st_mode):
            change_mode(place, 0o700)


def move(resolver: Resolver, source: Place, target: Place) -> None:
    _refuse_dots(source, errno.EBUSY)
    if target.ending in DOTS or source.exists():
        _require_free(target)  # the kernel reports this ahead of other faults of the source
    # Moving makes a file readable under its new name, so it needs the right to read as well.
    judge_tree(resolver, source, ("read", "delete"), target)
    try:
        with lock_directory(source.directory):
            rename_no_replace(source.directory, source.name, target.directory, target.name)
    except OSError as error:
        # Another device, or Landlock ABI 1, which forbids every rename between directories.
        if error.errno != errno.EXDEV:
            raise failure(error.errno or errno.EIO, target.path) from None
        _move_by_copy(resolver, source, target)
    sync_directory(target.directory)
    sync_directory(source.directory)


def _version(status: os.stat_result) -> tuple[int, ...]:
    if stat.S_ISDIR(status.st_mode):
        return (status.st_ino,)  # its entries are compared one by one
    return status.st_ino, status.st_size, status.st_mtime_ns


def _move_by_copy(resolver: Resolver, source: Place, target: Place) -> None:
    if not os.access(".", os.W_OK, dir_fd=source.directory):
        raise failure(errno.EACCES, source.path)
    copied = _Copy(resolver, moving=True).run(source, target)

    def require_copied(place: Place) -> None:
        if _version(place.status()) not in copied:
            raise OSError(errno.EBUSY, "Changed during the move, so it was kept as well as its copy", place.path)

    with lock_directory(source.directory):
        require_copied(source)
        if not stat.S_ISDIR(source.status().st_mode):
            os.unlink(source.name, dir_fd=source.directory)
            return
    # The copy is in place, so finish even if the caller has cancelled.
    _remove_tree(resolver.uncancellable(), source, require_copied)


def copy(resolver: Resolver, source: Place, target: Place) -> None:
    judge_tree(resolver, source, ("read",), target)
    _Copy(resolver, moving=False).run(source, target)


class _Copy:
    """A tree is built under a temporary name, so the target appears whole or not at all."""

    def __init__(self, resolver: Resolver, *, moving: bool) -> None:
        self._resolver = resolver
        self._moving = moving
        self._copied: set[tuple[int, ...]] = set()
        self._here = -1
        self._above: list[os.stat_result] = []

    def run(self, source: Place, target: Place) -> set[tuple[int, ...]]:
        """Returns the versions of what a move copied."""
        if stat.S_ISDIR(source.status().st_mode):
            self._tree(source, target)
        else:
            self._leaf(source, target.directory, target.name)
        sync_directory(target.directory)
        return self._copied

    def _tree(self, source: Place, target: Place) -> None:
        draft = Place(target.directory, temporary_name(), target.path)
        scope = self._resolver.scope
        self._here = os.dup(target.directory)
        try:
            self._enter(draft.name)
            for place, entry in _below(self._resolver, source, self._leave):
                # Asked again, because the tree may have gained a name since it was judged.
                scope.check("read", entry.path)
                scope.check("write", f"{target.path}/{entry.relative}")
                if entry.kind == "directory":
                    self._enter(entry.name)
                else:
                    self._leaf(place, self._here, entry.name)
            self._leave(source.directory, source.name)
            rename_no_replace(target.directory, draft.name, target.directory, target.name)
        except BaseException:
            with suppress(OSError):
                _discard(self._resolver, draft)
            raise
        finally:
            os.close(self._here)

    def _step(self, name: str) -> None:
        previous = self._here
        self._here = open_name(previous, name, DIRECTORY)
        os.close(previous)

    def _enter(self, name: str) -> None:
        os.mkdir(name, 0o700, dir_fd=self._here)
        self._above.append(os.fstat(self._here))
        parent = os.dup(self._here)
        try:
            self._step(name)
            adopt(self._here, parent)
        finally:
            os.close(parent)

    def _leave(self, source_directory: int, name: str) -> None:
        fd = open_name(source_directory, name, DIRECTORY)
        try:
            self._finish(fd, self._here, os.fstat(fd))
        finally:
            os.close(fd)
        self._step("..")
        if not os.path.samestat(self._above.pop(), os.fstat(self._here)):
            raise failure(errno.ESTALE, name)

    def _leaf(self, source: Place, directory: int, name: str) -> None:
        self._resolver.checkpoint()
        status = source.status()
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source.name, dir_fd=source.directory), name, dir_fd=directory)
            self._copied.add(_version(status))
            return
        if not stat.S_ISREG(status.st_mode):
            raise special(source.path)
        fd = open_name(source.directory, source.name, READ)
        status = regular(fd, source.path)
        try:
            with closing(Draft(directory, 0o600)) as draft:
                copy_data(fd, draft.fd, self._resolver.checkpoint)
                adopt(draft.fd, directory)
                self._finish(fd, draft.fd, status)
                draft.publish(name, replace=False)
        finally:
            os.close(fd)

    def _finish(self, source: int, target: int, status: os.stat_result) -> None:
        copy_metadata(source, target, owner=self._moving, set_id=self._moving or stat.S_ISDIR(status.st_mode))
        if self._moving:
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
            self._copied.add(_version(status))
        os.fsync(target)
