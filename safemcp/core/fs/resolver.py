"""From a caller's path to a checked descriptor.

First work out the real path, then ask the rules about it, then open exactly that path with no link followed (see
anchors.py). Working out the real path may race with other processes and give a stale answer; the rules then judge
the stale name and the open either reaches that name or fails. Most paths hold no link, so we first try the path as
its own real path, which takes one system call.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from safemcp.core.errors import AccessDenied
from safemcp.core.fs.anchors import Anchors, failure, open_name
from safemcp.core.linux.constants import MAXSYMLINKS, O_PATH
from safemcp.core.policy.paths import StrPath, within
from safemcp.core.scope import Scope

MAX_PATH = 32_768
_MAX_NAME = 512
_MAX_STEPS = 100_000
_MAX_RACES = 32
_MAX_GRANT_DEPTH = 32  # of a link's target, the components in which a grant is looked for

DIRECTORY = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)


# A real path has lost the way it ended, on which the kernel's answer depends, so that is kept beside it. An ending
# is "" for a plain name, "/" for a name that must be a directory, or one of these, which are not names of an entry.
DOTS = (".", "..")


@dataclass(frozen=True)
class Resolved:
    """A real path that the rules passed. It need not exist."""

    path: str
    ending: str
    linked: str  # where the last link on the way pointed, if there was one


@dataclass(frozen=True)
class Place:
    """A name in an open directory, and the real path that the rules passed. The name need not exist."""

    directory: int
    name: str
    path: str
    ending: str = ""

    def exists(self) -> bool:
        try:
            self._lstat()
        except FileNotFoundError:
            return False
        return True

    def status(self) -> os.stat_result:
        """Of the name itself, even if it is a link."""
        status = self._lstat()
        if self.ending and not stat.S_ISDIR(status.st_mode):
            raise failure(errno.ENOTDIR, self.path)
        return status

    def _lstat(self) -> os.stat_result:
        try:
            return os.stat(self.name, dir_fd=self.directory, follow_symlinks=False)
        except OSError as error:
            raise failure(error.errno or errno.EIO, self.path) from None


class Resolver:
    def __init__(self, anchors: Anchors, scope: Scope) -> None:
        self.anchors = anchors
        self.scope = scope
        self.rules = scope.rules
        self.checkpoint = scope.checkpoint
        self._first = self.rules.grants[0].path.rstrip("/") + "/" if self.rules.grants else "/"

    def uncancellable(self) -> "Resolver":
        """For cleaning up, which must finish even if the caller has cancelled."""
        return Resolver(self.anchors, self.scope.for_call(self.scope.record))

    def absolute(self, path: StrPath) -> str:
        text = path if type(path) is str else os.fsdecode(path)
        if len(text) > MAX_PATH:
            raise failure(errno.ENAMETOOLONG, text[:100] + "...")
        if text[:1] != "/":
            text = self._first + text
        if "\0" in text:
            raise self.rules.outside(text)
        if not text.isascii():
            # No filesystem has such a name, and normalising it would take quadratic time.
            if len(text) > _MAX_NAME and max(map(len, text.split("/"))) > _MAX_NAME:
                raise failure(errno.ENAMETOOLONG, text[:100] + "...")
            # Escaped bytes can spell a valid character; judge the name as a listing would give it.
            try:
                text = os.fsdecode(os.fsencode(text))
            except UnicodeError:
                raise failure(errno.EILSEQ, ascii(text)) from None
        return text

    def open(self, path: StrPath, flags: int) -> tuple[int, str]:
        """Open for reading, following links. Returns the descriptor and the real path."""
        text = self.absolute(path)
        self.anchors.links.refresh()
        tidy = "//" not in text and text[-1] != "/" and ("/." not in text or not _has_dots(text))
        if tidy and self.rules.refusal(text, "read") is None:
            try:
                fd = self.anchors.open(text, flags)
            except OSError as error:
                if error.errno != errno.ELOOP:
                    self.scope.require("read", text)
                    raise
            else:
                if self.scope.record:
                    self._record_open(fd, text)
                return fd, text
        return self._open_resolving(text, flags)

    def _record_open(self, fd: int, real: str) -> None:
        try:
            self.scope.require("read", real)
        except BaseException:
            os.close(fd)
            raise

    def _open_resolving(self, text: str, flags: int) -> tuple[int, str]:
        """Apart from `open`, which would pay for these closures on every call."""

        def open_real(resolved: Resolved) -> int:
            if resolved.ending in DOTS:
                return self.anchors.open(os.path.join(resolved.path, "."), flags | os.O_DIRECTORY)
            return self.anchors.open(resolved.path, flags | os.O_DIRECTORY if resolved.ending else flags)

        fd, resolved = self._retry(lambda: self.resolve(text, "read", follow=True), open_real)
        return fd, resolved.path

    @contextmanager
    def place(self, path: StrPath, effect: str, *, follow: bool, creating: bool = False) -> Iterator[Place]:
        """The parent directory and final name of `path`. Without `follow`, a final link is itself the resource."""

        def open_parent(resolved: Resolved) -> int:
            try:
                return self.anchors.open(self._split(resolved)[0], O_PATH | os.O_DIRECTORY)
            except OSError as error:
                raise OSError(error.errno, error.strerror, resolved.path) from None

        text = self.absolute(path)
        if effect == "read" and text.endswith("/"):
            follow = True  # lstat("link/") follows the link, though rmdir and rename do not
        directory, resolved = self._retry(
            lambda: self.resolve(text, effect, follow=follow, creating=creating), open_parent
        )
        try:
            yield Place(directory, self._split(resolved)[1], resolved.path, resolved.ending)
        except OSError as error:
            # Name the caller's file, not a bare component or a temporary name.
            if error.errno and not isinstance(error, AccessDenied) and not str(error.filename).startswith("/"):
                raise OSError(error.errno, error.strerror, resolved.path) from None
            raise
        finally:
            os.close(directory)

    def require_unmoved(self, place: Place) -> None:
        """Fails, as a later call would, unless the place's path still leads to its directory."""
        if self.anchors.closed:
            return  # a file that is open for writing outlives its Root
        parent = place.path if place.name == "." else os.path.dirname(place.path)
        try:
            fd = self.anchors.open(parent, O_PATH | os.O_DIRECTORY)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
        else:
            try:
                if os.path.samestat(os.fstat(fd), os.fstat(place.directory)):
                    return
            finally:
                os.close(fd)
        raise OSError(errno.ENOENT, "Its directory was moved or deleted meanwhile", place.path)

    def _split(self, resolved: Resolved) -> tuple[str, str]:
        real = resolved.path
        if resolved.ending in DOTS:
            return os.path.join(real, "."), "."
        parent, name = os.path.split(real)
        if name and (self.rules.grant_for(parent) or not os.path.isdir(real)):
            return parent, name
        return real, "."

    def _retry(self, resolve: Callable[[], Resolved], act: Callable[[Resolved], int]) -> tuple[int, Resolved]:
        for _ in range(_MAX_RACES):
            resolved = resolve()
            try:
                return act(resolved), resolved
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
        raise failure(errno.ELOOP, resolved.path)

    def real(self, text: str, effect: str, *, follow: bool) -> str:
        """The real path of an absolute one, if the rules allow `effect` there. What is missing is taken as given."""
        return self.resolve(text, effect, follow=follow).path

    def resolve(self, text: str, effect: str, *, follow: bool, creating: bool = False) -> Resolved:
        """`creating` stands for O_CREAT, with which the kernel follows no final link that has a slash after it."""
        self.anchors.links.refresh(changing=effect != "read")
        try:
            resolved = self._resolve(text, effect, follow, creating)
        except AccessDenied as denial:
            self.scope.refuse(effect, denial)
        self.scope.require(effect, resolved.path)
        return resolved

    def _resolve(self, text: str, effect: str, follow: bool, creating: bool) -> Resolved:
        rules = self.rules
        pending = _components(text)
        ending = _ending(text)
        given = len(pending)  # how many of the pending names are the caller's own, and not from a link
        here = linked = ""
        links = steps = 0
        cursor = _Cursor(self.anchors)
        try:
            while pending:
                name = pending.pop()
                from_link = len(pending) >= given
                given = min(given, len(pending))
                steps += 1
                if steps + cursor.steps > _MAX_STEPS:
                    raise failure(errno.ELOOP, text)
                if name == ".":
                    continue
                if name == "..":
                    here = self._above(here, cursor)
                    continue

                parent, here = here, f"{here}/{name}"
                if not rules.grant_for(parent or "/"):
                    # Outside the grants nothing is looked up for a caller, who could learn what exists there.
                    here = self._grant_spelled(here)
                    if not rules.leads_to_grant(here or "/"):
                        raise rules.outside(_joined(here, pending), by_link=links > 0)
                    continue
                is_last = not pending
                if is_last and (not follow or (creating and ending == "/")):
                    break
                target = cursor.link_target(parent, name)
                if target is None:
                    if from_link:
                        linked = here
                    continue

                links += 1
                if links > MAXSYMLINKS:
                    raise failure(errno.ELOOP, text)
                # The host opens `.bashrc` by that name even when it is a link to a harmless one.
                if refusal := rules.name_refusal(_joined(here, pending), effect):
                    raise refusal
                if is_last:
                    ending = _ending(target) or ending
                here = "" if target.startswith("/") else parent
                pending += _components(self._respelled(target))
        finally:
            cursor.close()
        real = here or "/"
        if not rules.grant_for(real):
            raise rules.outside(real, by_link=links > 0)
        return Resolved(real, ending, linked)

    def _grant_spelled(self, path: str) -> str:
        """The real path of a grant that was given through a link as `path`; otherwise `path`."""
        for grant in self.rules.grants:
            if grant.spelling == path:
                return grant.path.rstrip("/")
        return path

    def _above(self, here: str, cursor: "_Cursor") -> str:
        if self.rules.grant_for(here or "/"):
            # As for the kernel, it must be a directory; asking must not reveal that of a hidden name.
            if refusal := self.rules.name_refusal(here, "read"):
                raise refusal
            cursor.require_searchable(here)
        return here.rpartition("/")[0]

    def _respelled(self, target: str) -> str:
        """An absolute link may reach a grant through links outside it, as where /home points to /var/home."""
        if target.startswith("/") and not within(target, "/proc") and not self.rules.grant_for(target):
            names = target.split("/")
            for length in range(2, min(len(names), _MAX_GRANT_DEPTH) + 1):
                real = os.path.realpath("/".join(names[:length]))
                if self.rules.grant_for(real):
                    return "/".join([real, *names[length:]])
        return target


class _Cursor:
    """One descriptor that follows the resolution down, so that depth costs neither descriptors nor time."""

    def __init__(self, anchors: Anchors) -> None:
        self._anchors = anchors
        self._path: str | None = None
        self._missing: str | None = None
        self._fd = -1
        self.steps = 0

    def move(self, path: str) -> None:
        if path != self._path:
            parent, _, name = path.rpartition("/")
            if parent == self._path:
                fd = open_name(self._fd, name, O_PATH | os.O_DIRECTORY)
            else:
                self.steps += path.count("/")
                fd = self._anchors.open(path or "/", O_PATH | os.O_DIRECTORY)
            self.close()
            self._path, self._fd = path, fd

    def require_searchable(self, path: str) -> None:
        try:
            self.move(path)
            os.stat(".", dir_fd=self._fd)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None

    def link_target(self, directory: str, name: str) -> str | None:
        if self._missing is not None and within(directory, self._missing):
            return None
        try:
            self.move(directory)
        except OSError:
            self._missing = directory
            return None
        try:
            return os.readlink(name, dir_fd=self._fd)
        except OSError:
            # Not a link, or not there. The open that follows reports it, after the rules have been asked.
            return None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._path, self._fd = None, -1


def _has_dots(text: str) -> bool:
    return "/./" in text or "/../" in text or text.endswith(("/.", "/.."))


def _ending(text: str) -> str:
    last = text.rstrip("/").rpartition("/")[2]
    if last in DOTS:
        return last
    return "/" if text.endswith("/") else ""


def _components(text: str) -> list[str]:
    """Last first, for popping. A last `.` is kept, since it makes the name before it a directory on the way."""
    names = [name for name in reversed(text.split("/")) if name not in ("", ".")]
    return [".", *names] if _ending(text) == "." else names


def _joined(here: str, pending: list[str]) -> str:
    return os.path.normpath("/".join([here, *reversed(pending)]))
