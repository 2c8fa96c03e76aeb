"""Saving what a call is about to change.

A scope announces each path before its effect. "write" is about that one name, and "delete" about all that is below it
too. The first announcement that covers a path therefore sees it as it was before the call, and later ones are ignored.
A name that was no directory may become a whole tree with no more announcements, as by a rename.
"""

import errno
import itertools
import os
import threading
import time
from collections import defaultdict
from contextlib import closing, suppress

from safemcp.core.errors import AccessDenied
from safemcp.core.fs.resolver import DIRECTORY, Resolver
from safemcp.core.fs.walk import walk
from safemcp.core.linux import files
from safemcp.core.policy.paths import ancestors, outermost
from safemcp.core.scope import Decision
from safemcp.core.text import printable
from safemcp.records.undo import change, states
from safemcp.records.undo.change import Header
from safemcp.records.undo.difference import never_saved, worth_keeping
from safemcp.records.undo.journal import Journal
from safemcp.records.undo.states import NO_SUCH_PATH, Reader, State, TooLarge, git_directory, place_of

_HEARTBEAT_SECONDS = 0.1
_MAX_LINK_SEARCH = 50_000
_UNREADABLE = "it changed something that could not be read beforehand"


def _too_large() -> str:
    return f"it is too large to record (over {change.MAX_BYTES >> 20} MiB or {states.MAX_NAMES:,} names)"


def unwritable(error: OSError, path: str) -> AccessDenied:
    reason = f"the undo journal cannot be written ({error.strerror}), so {printable(path)} was not changed"
    remedy = "Make room for the journal and try again, or restart without --undo."
    return AccessDenied("undo-journal", reason, remedy, resource=path, rule="undo journal")


class Recording:
    """One call's change. It is the call's `Lifetime`, and ends when the last hold is released.

    The journal is not touched until something is about to change. Any thread may use it.

    Args:
        resolver: Reads what is saved. Its scope must record nothing.

    Attributes:
        id: The change's id in the journal, once it has one.
        warning: For the call's result, once `end_call` has found that the change cannot be undone.
    """

    def __init__(self, journal: Journal, resolver: Resolver, tool: str) -> None:
        self.journal = journal
        self.id: int | None = None
        self.warning: str | None = None
        self._resolver = resolver
        self._tool = tool
        self._lock = threading.Lock()
        self._holds = 0
        self._open: _OpenChange | None = None
        self._warned = False

    @property
    def begun(self) -> bool:
        return self._open is not None

    def begin(self, path: str, undoes: int | None = None) -> "_OpenChange":
        self._open = _OpenChange(self.journal, self._resolver, Header(self._tool, time.time(), path, undoes))
        self.id = self._open.change.id
        return self._open

    def hear(self, decision: Decision) -> None:
        """Raises AccessDenied if what is about to be lost cannot be saved."""
        effect, path, allowed, _ = decision
        if not allowed or effect not in ("write", "delete"):
            return
        with self._lock:
            if not self._holds or (self._open and self._open.knows(path, effect)) or not self._is_ours(path):
                return
            try:
                (self._open or self.begin(path)).save(path, effect)
            except OSError as error:
                raise unwritable(error, path) from None

    def _is_ours(self, path: str) -> bool:
        """An isolated tool can announce anything. And a command's HOME and /tmp are no part of the grants."""
        try:
            if self._resolver.absolute(path) != path or os.path.normpath(path) != path:
                return False
        except OSError:
            return False
        grant = self._resolver.rules.grant_for(path)
        return grant is not None and grant.writable

    def hold(self) -> None:
        with self._lock:
            self._holds += 1

    def end_call(self) -> None:
        """Releases the hold of the call itself."""
        self.warning = self.release()

    def release(self) -> str | None:
        """Says, once, if the change cannot be undone."""
        with self._lock:
            self._holds -= 1
            current = self._open
            if current is None:
                return None
            if not self._holds:
                self._open = None
                current.finish()
            if self._warned or not current.unrecorded:
                return None
            self._warned = True
            return f"This call cannot be undone: {current.unrecorded}."


class _OpenChange:
    def __init__(self, journal: Journal, resolver: Resolver, header: Header) -> None:
        self._journal = journal
        self._resolver = resolver
        self._undoes = header.undoes
        self.change, self._writer = journal.begin(header)
        self._reader = Reader(resolver, self._writer.copy)
        self._linked: dict[tuple[int, int], list[str]] | None = None
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="undo heartbeat", daemon=True)
        self._heart.start()

    @property
    def unrecorded(self) -> str | None:
        return self._writer.log.unrecorded

    def _beat(self) -> None:
        """If this process is killed, the last beat tells the call's work from what was done afterwards."""
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                self._writer.beat()

    def knows(self, path: str, effect: str) -> bool:
        log = self._writer.log
        if log.unrecorded or path in log.trees:
            return True
        if effect == "write" and path in log.before and log.before[path].kind != "directory":
            return True
        return not log.trees.isdisjoint(ancestors(path))

    def save(self, path: str, effect: str) -> None:
        try:
            if git := git_directory(path):
                self._note_git(git)
            elif first := self._first_to_change(path):
                self._save(first, whole=effect == "delete")
        except TooLarge:
            self._writer.give_up(_too_large())
        except PermissionError:
            self._writer.give_up(_UNREADABLE)

    def _note_git(self, git: str) -> None:
        if git not in self._writer.log.git:
            self._writer.git(git)

    def _first_to_change(self, path: str) -> str | None:
        """The path, or the topmost of its parents that would have to be made. None if it cannot be reached."""
        for candidate in itertools.chain([path], ancestors(path)):
            if not self._resolver.rules.grant_for(candidate):
                break
            try:
                with place_of(self._resolver, candidate) as place:
                    place.exists()
                return candidate
            except OSError as error:
                if error.errno in (errno.EACCES, errno.ENAMETOOLONG):
                    break
                if error.errno not in NO_SUCH_PATH:
                    raise
        return None

    def _save(self, path: str, *, whole: bool) -> None:
        state = self._writer.log.before.get(path)
        if state is None:
            state = self._reader.at(path)
            self._keep(path, state)
        if state.kind == "directory" and whole:
            for inner, found in self._reader.below(path, self._saved):
                self._keep(inner, found)
        elif state.kind == "directory" and os.path.lexists(git := os.path.join(path, ".git")):
            self._note_git(git)  # a tool that runs git announces its repository
        # Last, since it vouches for all that is above. A rename can put a tree in an empty directory's place.
        if state.kind != "directory" or whole or self._is_empty(path):
            self._writer.tree(path)

    def _saved(self, path: str) -> State | None:
        """A tree that is known whole is given as absent, so that no walk enters it."""
        log = self._writer.log
        return states.ABSENT if path in log.trees else log.before.get(path)

    def _is_empty(self, path: str) -> bool:
        with (
            suppress(OSError),
            files.closing(self._resolver.anchors.open(path, DIRECTORY)) as fd,
            os.scandir(fd) as scan,
        ):
            return next(scan, None) is None
        return False

    def _keep(self, path: str, state: State) -> None:
        self._writer.before(path, state)
        if state.kind == "file" and state.links > 1:
            # A write through one name changes the file under all of them.
            for other in self._other_names(state):
                if not self.knows(other, "write"):
                    self._writer.before(other, state)

    def _other_names(self, state: State) -> list[str]:
        """Nothing records a file's names, so the first file that has several costs one search of the grants."""
        if self._linked is None:
            self._linked = _find_hard_links(self._resolver)
        return self._linked.pop(state.identity, [])

    def finish(self) -> None:
        """If the after-states cannot be taken or written, the change is left as a kill would leave it."""
        self._ended.set()
        self._heart.join()
        with closing(self._writer), suppress(OSError):
            self._writer.beat()
            if not self.unrecorded:
                self._take_after()
        with suppress(OSError):  # the call has had its effect, and its result must not be lost
            self._journal.prune()

    def _take_after(self) -> None:
        log = self._writer.log
        try:
            after = worth_keeping(log.before, Reader(self._resolver).survey(log.before, log.trees))
        except TooLarge:
            self._writer.give_up(_too_large())
            return
        if never_saved(log.before, after):
            self._writer.give_up(_UNREADABLE)
        elif after or log.git or self._is_finished_undo():
            self.change.set_after(after)
        else:
            self._journal.remove(self.change)

    def _is_finished_undo(self) -> bool:
        """Its id has been reported, even if it found nothing to restore."""
        return self._undoes is not None and self._journal.change(self._undoes).undone


def _find_hard_links(resolver: Resolver) -> dict[tuple[int, int], list[str]]:
    """The writable names of each file that has several."""
    rules = resolver.rules
    found = defaultdict(list)
    for top in outermost(grant.path for grant in rules.grants if grant.writable):
        with suppress(OSError), closing(walk(resolver, resolver.anchors.open(top, DIRECTORY), top)) as entries:
            for _, entry in itertools.islice(entries, _MAX_LINK_SEARCH):
                if git_directory(entry.path):
                    entry.prune()
                elif entry.kind == "file":
                    with suppress(OSError):
                        status = entry.stat()
                        if status.st_nlink > 1 and rules.refusal(entry.path, "write") is None:
                            found[status.st_dev, status.st_ino].append(entry.path)
    return found
