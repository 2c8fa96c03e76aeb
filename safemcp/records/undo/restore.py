"""Taking a change back. The undo is a change too: all that it replaces is saved before its first step.

Each file is replaced whole, and the saved content stays in the journal. So an undo that a full disk or a kill
interrupts has lost nothing, and can be repeated.
"""

import errno
import io
import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from safemcp.core.errors import AccessDenied, SafeMCPError
from safemcp.core.fs.anchors import open_name
from safemcp.core.fs.regular_files import READ
from safemcp.core.fs.replacement import Draft, change_mode, temporary_name
from safemcp.core.fs.resolver import Place, Resolver
from safemcp.core.linux import files
from safemcp.core.text import printable
from safemcp.records.undo.change import Change
from safemcp.records.undo.history import History, describe, limited
from safemcp.records.undo.journal import Journal
from safemcp.records.undo.plan import Plan, Planner, Step
from safemcp.records.undo.recording import Recording, unwritable
from safemcp.records.undo.states import ACL, NO_SUCH_PATH, State, chunks, place_of

_SET_ID = stat.S_ISUID | stat.S_ISGID


def undo(recording: Recording, resolver: Resolver, id: int | None) -> str:
    """Says what it did, or raises SafeMCPError. The resolver's scope must tell `recording` of its decisions."""
    journal = recording.journal
    history = History(journal, resolver)
    history.find(id)  # says so if there is none, in which case there may be no journal to lock
    with journal.one_undo_at_a_time():
        recorded = history.find(id)
        change = recorded.change
        with files.closing(change.open_contents()) as contents:
            plan = Planner(journal, resolver, recorded).plan(contents)
            try:
                recording.begin(recorded.paths[0], undoes=change.id)
                _announce(resolver, plan)
                if recorded.after is None:
                    change.set_after(plan.after)
                change.mark_undoing()
            except AccessDenied:
                raise
            except OSError as error:
                raise unwritable(error, recorded.paths[0]) from None
            _Restorer(resolver.uncancellable(), change, plan, contents).run()
        _mark_undone(journal, change)
    done = [describe(step.path, step.now, step.wanted) for step in plan.steps]
    title = f"Undid change {change.id} ({printable(recorded.header.tool)}). This undo is change {recording.id}."
    notes = [*plan.notes, *_parted_links(plan)]
    return "\n".join([title, *limited(done or ["There was nothing to restore."]), *limited(notes)])


def _announce(resolver: Resolver, plan: Plan) -> None:
    for step in plan.steps:
        resolver.checkpoint()
        resolver.scope.require("delete" if step.removes else "write", step.path)


def _mark_undone(journal: Journal, change: Change) -> None:
    """Undoing an undo brings back what that undid, and so on down."""
    with suppress(OSError, SafeMCPError):  # the rest has been pruned
        change.mark_undone()
        undone = True
        while (header := change.header()) and header.undoes and header.undoes < change.id:
            change, undone = journal.change(header.undoes), not undone
            if undone:
                change.mark_undoing()
                change.mark_undone()
            else:
                change.unmark()


def _link_key(state: State) -> tuple[int, int, str, int]:
    """Equal for the names of one file. With the content, since a file may have changed between two savings."""
    return state.device, state.inode, state.content, state.mode


def _parted_links(plan: Plan) -> list[str]:
    restored = {step.path: step.wanted for step in plan.steps if step.wanted.kind == "file"}
    names = Counter(map(_link_key, [*restored.values(), *plan.in_place.values()]))
    parted = [path for path, state in restored.items() if state.links > names[_link_key(state)]]
    return [f"restored as a copy: {path} (it had a hard link elsewhere, which is left as it is)" for path in parted]


class _Restorer:
    def __init__(self, resolver: Resolver, change: Change, plan: Plan, contents: int) -> None:
        self._resolver = resolver
        self._change = change
        self._steps = plan.steps
        self._contents = contents
        self._files = {_link_key(state): path for path, state in plan.in_place.items()}
        self._opened: dict[str, int] = {}  # the modes of the read-only directories that we made writable
        self._path = ""

    def run(self) -> None:
        try:
            try:
                self._open_directories()
                for step in reversed(self._steps):
                    if step.removes:
                        self._remove(step)
                for step in self._steps:
                    if step.wanted.kind != "absent":
                        self._make(step)
                for step in reversed(self._steps):
                    if step.wanted.kind == "directory":
                        self._settle(step)
            finally:
                self._close_directories()
        except OSError as error:
            reason = f"The undo of change {self._change.id} stopped at {printable(self._path)}: {error.strerror}."
            raise SafeMCPError(
                "undo-stopped", reason, "Nothing is lost. Remove the cause, and undo it again."
            ) from None

    def _place(self, path: str) -> AbstractContextManager[Place]:
        self._path = path
        return place_of(self._resolver, path)

    def _open_directories(self) -> None:
        parents = {os.path.dirname(step.path) for step in self._steps if _changes_parent(step)}
        for path in sorted(parents):
            if self._resolver.rules.refusal(path, "write"):
                continue
            try:
                with self._place(path) as place:
                    mode = place.status().st_mode
                    if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
                        change_mode(place, stat.S_IMODE(mode) | stat.S_IRWXU)
                        self._opened[path] = stat.S_IMODE(mode)
            except OSError as error:
                if error.errno not in NO_SUCH_PATH:  # it is still to be made
                    raise

    def _close_directories(self) -> None:
        for path, mode in reversed(self._opened.items()):
            with suppress(OSError), place_of(self._resolver, path) as place:
                change_mode(place, mode)

    def _remove(self, step: Step) -> None:
        with self._place(step.path) as place:
            if step.now.kind == "directory":
                os.rmdir(place.name, dir_fd=place.directory)
                self._opened.pop(step.path, None)
            else:
                _require_as_checked(place, step.now)
                os.unlink(place.name, dir_fd=place.directory)

    def _make(self, step: Step) -> None:
        wanted = step.wanted
        replace = step.now.kind != "absent" and not step.removes
        with self._place(step.path) as place:
            if wanted.kind == "directory":
                if not replace:
                    os.mkdir(place.name, 0o700, dir_fd=place.directory)
                return
            if replace:
                _require_as_checked(place, step.now)
            if wanted.kind == "file":
                self._make_file(place, wanted, replace)
                return
            with _drafting(place, replace) as name:
                if wanted.kind == "symlink":
                    os.symlink(wanted.content, name, dir_fd=place.directory)
                    with suppress(OSError):  # only root can give a link away, and only when not confined
                        os.chown(name, wanted.uid, wanted.gid, dir_fd=place.directory, follow_symlinks=False)
                else:
                    os.mkfifo(name, 0o600, dir_fd=place.directory)
                    with files.closing(open_name(place.directory, name, READ)) as fd:
                        _set_metadata(fd, wanted)

    def _make_file(self, place: Place, wanted: State, replace: bool) -> None:
        first = self._files.setdefault(_link_key(wanted), place.path)
        if first != place.path:
            with place_of(self._resolver, first) as source, _drafting(place, replace) as name:
                os.link(
                    source.name, name, src_dir_fd=source.directory, dst_dir_fd=place.directory, follow_symlinks=False
                )
            return
        with closing(Draft(place.directory, 0o600)) as draft:
            with io.BufferedWriter(io.FileIO(draft.fd, "w", closefd=False)) as file:
                file.writelines(chunks(self._contents, wanted.offset, wanted.size))
            _set_metadata(draft.fd, wanted)
            if replace:
                os.fsync(draft.fd)
            draft.publish(place.name, replace=replace)

    def _settle(self, step: Step) -> None:
        """After all that is in it, since the mode may forbid writing and each entry moves the mtime."""
        with self._place(step.path) as place:
            if step.now.kind == "directory":
                change_mode(place, step.wanted.mode)
            else:
                with files.closing(open_name(place.directory, place.name, READ | os.O_DIRECTORY)) as fd:
                    _set_metadata(fd, step.wanted)
        self._opened.pop(step.path, None)


def _changes_parent(step: Step) -> bool:
    return step.now.kind != "directory" or step.wanted.kind != "directory"


@contextmanager
def _drafting(place: Place, replace: bool) -> Iterator[str]:
    """Gives the name under which to make something. If that is to replace another, it is renamed afterwards."""
    if not replace:
        yield place.name
        return
    name = temporary_name()
    try:
        yield name
        os.rename(name, place.name, src_dir_fd=place.directory, dst_dir_fd=place.directory)
    finally:
        with suppress(OSError):
            os.unlink(name, dir_fd=place.directory)


def _require_as_checked(place: Place, checked: State) -> None:
    """Not by ctime, which our own work on a file's other names moves."""
    status = place.status()
    if (status.st_ino, status.st_size, status.st_mtime_ns) != (checked.inode, checked.size, checked.mtime):
        raise OSError(errno.EBUSY, "Another process has just changed it")


def _set_metadata(fd: int, wanted: State) -> None:
    mode = wanted.mode
    try:
        os.fchown(fd, wanted.uid, wanted.gid)
    except OSError:  # only root can give a file away, and set-id bits must not pass to another owner
        mode &= ~_SET_ID
        with suppress(OSError):
            os.fchown(fd, -1, wanted.gid)
    if wanted.kind == "file":
        with suppress(OSError):
            os.removexattr(fd, ACL)  # inherited from the directory
        # The ACL goes last: it can take away the write permission that setting the others needs.
        for name, value in sorted((wanted.attributes or {}).items(), key=lambda item: item[0] == ACL):
            os.setxattr(fd, name, bytes.fromhex(value))
    os.utime(fd, ns=(wanted.mtime, wanted.mtime))
    try:
        os.fchmod(fd, mode)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP):  # FAT and some network filesystems have no modes
            raise
