"""Which paths in the grants are guarded, kept current with inotify so that no command waits for a tree walk.

If the host runs out of watches or drops events, the index walks the trees again: slower, but never stale.
"""

import errno
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from safemcp.core.linux import inotify
from safemcp.core.linux.inotify import IN_ATTRIB, IN_CREATE, IN_DELETE, IN_ISDIR, IN_MOVED_FROM, IN_MOVED_TO
from safemcp.core.policy.names import LEADING, PROTECTED, built_in, fold
from safemcp.core.policy.paths import outermost, within, within_any
from safemcp.core.policy.rules import Rules
from safemcp.core.sandbox.plan import State

LONGEST_PATH = 4095
_DEEPEST = LONGEST_PATH - 256  # below a longer directory there can be paths that no system call takes
_CLOCK_SLACK_NS = 10_000_000  # a file's times come from a coarser clock than ours

_CONTENT = inotify.IN_MODIFY | IN_ATTRIB | inotify.IN_CLOSE_WRITE | inotify.IN_DONT_FOLLOW
_WATCH_FILE = _CONTENT | inotify.IN_MASK_ADD
_WATCH_DIRECTORY = _CONTENT | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE | inotify.IN_ONLYDIR

_LEADING = tuple(f"/{name}" for name in LEADING)
_GIT_RUNS = re.compile(r"/\.git/(?:(?:modules|worktrees)/.+/)?(?:hooks|config|config\.worktree|commondir)(?:/|$)")


class _GivingUp(Exception):
    pass


class _Found(NamedTuple):
    path: str
    is_directory: bool
    is_socket: bool
    parent: State


class Index:
    """It is empty until the first `refresh`.

    Args:
        can_mask: What is masked is out of a command's reach, and need not be looked into or watched.
        mask_sockets: Mark every socket as masked.
        only_sockets: Nothing else will get a mask, so look for them inside masked directories too.
        most_names: Give up for good if one walk meets more, or meets a hidden name. It is for a caller that asks only
            whether anything may need concealing.

    Attributes:
        marks: Each path whose state differs from its parent's, each masked socket, and each closed directory.
        version: Moves on when a mark is made or goes.
        fd: Becomes readable when there is something to catch up with. It is -1 while there are no events to go by.
    """

    def __init__(
        self,
        rules: Rules,
        *,
        can_mask: bool,
        mask_sockets: bool = False,
        only_sockets: bool = False,
        most_names: int | None = None,
    ) -> None:
        self.gave_up = False
        self._most_names = most_names
        self._names = 0
        self.rules = rules
        self.marks: dict[str, State] = {}
        self.version = 0
        self.fd = -1
        self._can_mask = can_mask
        self._mask_sockets = mask_sockets
        self._skips_masked = can_mask and not only_sockets
        self._fixed = {*rules.sealed, *(grant.path for grant in rules.grants)}
        self._directories: dict[int, tuple[str, State]] = {}  # by watch
        self._files: dict[int, str] = {}
        self._touched: set[str] = set()
        self._since: int | None = None

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = -1

    def refresh(self) -> set[str]:
        """Catch up, and return the guarded paths that were made, changed or removed since the last time."""
        now = time.time_ns() - _CLOCK_SLACK_NS
        since, self._since = self._since, now
        try:
            if since is None:
                self._rebuild(now)
                self._touched.clear()
            elif not self.gave_up and not self._follow_events(since):
                self._rebuild(since)
        except _GivingUp:
            self.gave_up = True
            self.close()
        touched, self._touched = self._touched, set()
        return touched

    def _state(self, path: str, is_directory: bool, parent: State) -> State:
        rules = self.rules
        if parent is State.OPEN and rules.unguarded(path) and path not in self._fixed:
            return State.OPEN
        grant = rules.grant_for(path)
        writable = grant is not None and grant.writable
        if writable and within_any(path, rules.sealed):
            return State.MASKED if rules.conceals(path) else State.READ_ONLY
        unreadable = rules.name_refusal(path, "read")
        refusal = unreadable or (rules.name_refusal(path, "write") if writable else None)
        if refusal is None:
            return State.OPEN
        if refusal.code in ("hidden", "protected") and is_directory and rules.lifts_all_below(path):
            return State.OPEN
        if unreadable:
            return State.MASKED
        if refusal.code == "protected" and rules.policy.commands.git_write and _is_git_data(fold(path), is_directory):
            return State.OPEN
        return State.READ_ONLY

    def _rebuild(self, since: int) -> None:
        """Without events to go by, what changed is told from change times."""
        self.close()
        with suppress(OSError):
            self.fd = inotify.start()
        self.version += 1
        before = self.marks
        self.marks, self._directories, self._files = {}, {}, {}
        for top in outermost(grant.path for grant in self.rules.grants):
            self._add(top, State.OPEN, since)
            if self.marks.get(top) is State.MASKED:  # no parent's watch will say when it can be read again
                self.close()
        gone = (path for path, state in before.items() if state is not State.OPEN and path not in self.marks)
        self._touched.update(gone)

    def _add(self, top: str, parent: State, since: int = 0) -> None:
        """Index a path and all below it. What is guarded, and changed after `since`, counts as touched."""
        try:
            mode = os.lstat(top).st_mode
        except PermissionError:  # a directory above it has been locked since the event
            self._touched.add(top)
            self.close()
            return
        except OSError:
            return
        if stat.S_ISDIR(mode) and os.path.realpath(top) != top:  # or replaced by a link
            return
        self._names = 0
        pending = [_Found(top, stat.S_ISDIR(mode), stat.S_ISSOCK(mode), parent)]
        while pending:
            pending += self._visit(pending.pop(), since)

    def _visit(self, found: _Found, since: int) -> list[_Found]:
        """Mark one path, and return those inside it."""
        path = found.path
        state = self._state(path, found.is_directory, found.parent)
        guarded = state is not State.OPEN
        if guarded and not found.is_directory and not self._can_mask and "/.git/objects/" not in path:
            # A write through a new hard link is not an event of this file's directory.
            with suppress(OSError):
                self._files[self._watch(path, _WATCH_FILE)] = path
        if guarded or (not found.is_directory and _leads(path)):
            self._note(path, since)
        needs_own_mask = found.is_socket and self._mask_sockets
        inside = []
        if found.is_directory and not (state is State.MASKED and self._skips_masked):
            try:
                inside = list(self._children(path, state))
            except (FileNotFoundError, NotADirectoryError):
                return []
            except OSError:
                needs_own_mask = True  # what we cannot look into may hold anything
                self._note(path, since)
        if needs_own_mask or state is not found.parent:
            self.marks[path] = State.MASKED if needs_own_mask else state
            self.version += 1
        return inside

    def _note(self, path: str, since: int) -> None:
        with suppress(OSError):
            if os.lstat(path).st_ctime_ns >= since:
                self._touched.add(path)

    def _watch(self, path: str, mask: int) -> int:
        try:
            return inotify.add_watch(self.fd, path, mask) if self.fd >= 0 else -1
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM):
                raise
            self.close()
            return -1

    def _children(self, directory: str, state: State) -> Iterator[_Found]:
        if too_deep(directory):
            raise OSError(errno.ENAMETOOLONG, "too deep")
        os.lstat(directory + "/.")  # listing is not enough: we must be able to enter it
        # Watch first and list second, so that nothing made in between is missed.
        watch = self._watch(directory, _WATCH_DIRECTORY)
        known_as, _ = self._directories.setdefault(watch, (directory, state))
        if known_as != directory:
            self.close()  # one directory under two names: its events could mean either
        with os.scandir(directory) as entries:
            for entry in entries:
                self._names += 1
                if self._most_names and (self._names > self._most_names or self._is_hidden(entry)):
                    raise _GivingUp
                if entry.is_dir(follow_symlinks=False):
                    yield _Found(entry.path, True, False, state)
                elif not entry.is_file(follow_symlinks=False):
                    yield _Found(entry.path, False, not entry.is_symlink() and is_socket(entry.path), state)
                elif state is not State.OPEN or entry.path in self._fixed or not self.rules.unguarded(entry.path):
                    yield _Found(entry.path, False, False, state)

    def _is_hidden(self, entry: os.DirEntry[str]) -> bool:
        return entry.name.startswith(".") and self.rules.conceals(entry.path)

    def _unmark(self, path: str) -> bool:
        if self.marks.pop(path, None) is None:
            return False
        self.version += 1
        return True

    def _forget_below(self, top: str) -> None:
        for path in [path for path in self.marks if within(path, top)]:
            self._touched.add(path)
            self._unmark(path)
        for watch in [watch for watch, (path, _) in self._directories.items() if within(path, top)]:
            del self._directories[watch]
            with suppress(OSError):
                inotify.remove_watch(self.fd, watch)

    def _follow_events(self, since: int) -> bool:
        """Whether they told the whole story."""
        if self.fd < 0:
            return False
        complete = True
        for watch, mask, name in inotify.queued_events(self.fd):
            if mask & inotify.IN_Q_OVERFLOW:
                complete = False
            elif mask & inotify.IN_IGNORED:
                self._directories.pop(watch, None)
                self._files.pop(watch, None)
            elif not name and watch in self._files:
                self._note(self._files[watch], since)
            elif name and watch in self._directories:
                directory, parent = self._directories[watch]
                self._follow(f"{directory}/{name}", parent, mask, since)
        return complete and self.fd >= 0

    def _follow(self, path: str, parent: State, mask: int, since: int) -> None:
        is_directory = bool(mask & IN_ISDIR)
        if self._state(path, is_directory, parent) is not State.OPEN:
            self._touched.add(path)
        if mask & (IN_MOVED_FROM | IN_MOVED_TO | IN_DELETE):
            self._unmark(path)
        if mask & IN_MOVED_FROM and is_directory:
            self._forget_below(path)
        if mask & (IN_CREATE | IN_MOVED_TO | IN_MOVED_FROM):  # after an exchange, the old name is still there
            self._add(path, parent)
        elif mask & IN_ATTRIB and is_directory and self._unmark(path):
            self._add(path, parent, since)  # it may have become readable


def too_deep(directory: str) -> bool:
    return len(os.fsencode(directory)) > _DEEPEST


def is_closed(path: str) -> bool:
    """Whether it is a directory that cannot be looked into."""
    try:
        os.close(os.open(f"{path}/.", os.O_RDONLY | os.O_DIRECTORY))
    except OSError:
        return os.path.isdir(path)
    return too_deep(path)


def _is_git_data(folded: str, is_directory: bool) -> bool:
    """Whether a protected path is so only for lying in `.git`, and is nothing there that git runs or follows."""
    is_gitfile = folded.endswith("/.git") and not is_directory
    protected_anyway = built_in(f"{folded}/".replace("/.git/", "/"), PROTECTED)
    return not (is_gitfile or protected_anyway or _GIT_RUNS.search(folded))


def _leads(path: str) -> bool:
    """A link named `.config` supplies `.config/fish` from wherever it points."""
    return "/." in path and fold(path).endswith(_LEADING) and os.path.islink(path)


def is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    except OSError:
        return False
