"""From a recorded change to the steps that take it back. Every reason to refuse is found here, before any is made."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from safemcp.core.errors import SafeMCPError
from safemcp.core.fs.resolver import DIRECTORY, Resolver
from safemcp.core.policy.paths import ancestors
from safemcp.records.undo.difference import States, changed_paths, differs, never_saved, worth_keeping
from safemcp.records.undo.history import Recorded, left_alone, limited
from safemcp.records.undo.journal import Journal
from safemcp.records.undo.states import ABSENT, MAX_NAMES, Reader, State, TooLarge, chunks, digest

# A command whose server was killed is told to end, and has half a second to do so.
_AFTER_LAST_HEARTBEAT = 1_000_000_000
_TO_LIST = stat.S_IRUSR | stat.S_IXUSR


class Step(NamedTuple):
    path: str
    now: State
    wanted: State

    @property
    def removes(self) -> bool:
        """Whether the name must go first. Anything but a directory can take another's place in one rename."""
        if self.now.kind == "absent":
            return False
        return self.wanted.kind == "absent" or (self.now.kind == "directory") != (self.wanted.kind == "directory")


class Plan(NamedTuple):
    """An undo that has passed every check.

    Attributes:
        steps: Each directory before what is in it.
        in_place: Files that are as they should be, and that a restored file may have been a hard link to.
        after: What the change left.
        notes: What will not be as it was.
    """

    steps: list[Step]
    in_place: dict[str, State]
    after: States
    notes: list[str]


class Planner:
    """`resolver` has the caller's rules."""

    def __init__(self, journal: Journal, resolver: Resolver, recorded: Recorded) -> None:
        self._journal = journal
        self._resolver = resolver
        self._rules = resolver.rules
        self._recorded = recorded
        self._change = recorded.change
        self._before = recorded.log.before
        self._resuming = recorded.change.partly_undone

    def _refusal(self, code: str, why: str, remedy: str, paths: Iterable[str] = ()) -> SafeMCPError:
        named = [path for path in paths if self._rules.refusal(path, "read") is None]
        lines = [f"Change {self._change.id} was not undone: {why}{':' if named else '.'}", *limited(named)]
        return SafeMCPError(f"undo-{code}", "\n".join(lines), remedy)

    def plan(self, contents: int) -> Plan:
        """Raises SafeMCPError. `contents` is the open file of what was saved."""
        self._require_undoable()
        try:
            after, now = self._survey()
            for path in after:
                if now[path].kind == "directory":  # a confined process can change a mode only through a descriptor
                    os.close(self._resolver.anchors.open(path, DIRECTORY))
        except PermissionError as error:
            remedy = "Let its owner read and enter it (chmod u+rx), and try again."
            raise self._refusal("unreadable", "a directory cannot be read", remedy, [str(error.filename)]) from None
        except TooLarge:
            raise self._refusal("unrecorded", f"it spans over {MAX_NAMES:,} names", "Undo it by hand.") from None
        if lost := never_saved(self._before, after):
            raise self._refusal("unrecorded", "it changed what could not be read beforehand", "Undo it by hand.", lost)

        changed = changed_paths(self._before, after)
        steps, notes = self._steps(changed, now)
        if conflicts := sorted({*self._changed_since(steps, after), *self._obstacles(steps, now)}):
            remedy = (
                "Undo the later changes first, or put these back as the change left them: move away what is new, "
                "and take back edits and deletions. Nothing was touched."
            )
            raise self._refusal("conflict", "these have changed since", remedy, conflicts)
        self._require_allowed(steps)
        self._require_intact(steps, contents)
        stepped = {step.path for step in steps}
        in_place = {
            path: self._before[path]
            for path in after
            if path not in stepped and now[path].kind == "file" and now[path].matches(self._before.get(path, ABSENT))
        }
        return Plan(steps, in_place, after, notes)

    def _require_undoable(self) -> None:
        recorded = self._recorded
        if recorded.running:
            raise self._refusal(
                "running", "it is still running", "Stop its command or wait for it, or give another id."
            )
        if recorded.log.unrecorded:
            raise self._refusal("unrecorded", recorded.log.unrecorded, "To undo an earlier change, give its id.")
        if self._change.undone:
            raise self._refusal("undone", "it is undone already", "To have it back, undo the change that undid it.")
        if not all(map(self._rules.grant_for, recorded.paths)):
            remedy = "Use `safemcp undo` with every directory that it changed."
            raise self._refusal("outside", "part of it lies outside the allowed directories", remedy)

    def _survey(self) -> tuple[States, States]:
        """What the change left, and what is there now."""
        reader = Reader(self._resolver)
        after = self._recorded.after
        if after is not None:
            made = [path for path in after if after[path].kind == "directory" and not self._was_directory(path)]
            return after, reader.survey(after, made)
        now = reader.survey(self._before, self._recorded.log.trees)
        return worth_keeping(self._before, now), now

    def _was_directory(self, path: str) -> bool:
        return self._before.get(path, ABSENT).kind == "directory"

    def _steps(self, changed: list[str], now: States) -> tuple[list[Step], list[str]]:
        gits = {path for path, state in now.items() if state.kind == "git"}
        holding_git = {directory for path in gits for directory in ancestors(path)}
        gits -= self._before.keys()
        steps, notes = [], []
        for path in changed:
            step = Step(path, now[path], self._before.get(path, ABSENT))
            if "git" in (step.now.kind, step.wanted.kind):
                gits.add(path)
            elif step.wanted.kind == "absent" and path in holding_git:
                continue
            elif step.wanted.kind == "special":
                notes.append(f"not restored: {path} (a socket or a device)")
            elif differs(step.wanted, step.now):
                steps.append(step)
        notes += self._parted_repositories(changed, now)
        return steps, notes + [left_alone(path) for path in sorted(gits | self._recorded.log.git)]

    def _parted_repositories(self, changed: list[str], now: States) -> list[str]:
        """A work tree that was moved or deleted comes back without its history."""
        gone = [path for path in changed if self._before.get(path, ABSENT).kind == "git" and now[path].kind != "git"]
        return [f"not restored: {path} (if the call moved that repository, move its .git back here)" for path in gone]

    def _changed_since(self, steps: list[Step], after: States) -> list[str]:
        if self._recorded.after is None:
            return self._newer_than_the_end(steps)
        return [step.path for step in steps if not self._is_expected(step, after[step.path])]

    def _is_expected(self, step: Step, after: State) -> bool:
        if step.now.matches(after) or step.now.matches(step.wanted):
            return True
        if self._resuming and step.now.kind in ("absent", "directory"):
            return True  # as an undo that was interrupted leaves them
        # We told the user to make this one readable.
        return step.now.kind == after.kind == "directory" and after.mode & _TO_LIST != _TO_LIST

    def _newer_than_the_end(self, steps: list[Step]) -> list[str]:
        """With no after-states, a ctime must tell."""
        end = self._change.last_heartbeat() + _AFTER_LAST_HEARTBEAT
        newer = {step.path: step.now for step in steps if _touched_after(step, end)}
        # Undoing a later change gives a file a new ctime, but that change saw it as this one left it.
        for later in self._journal.changes():
            if not newer or later.id <= self._change.id:
                break
            with suppress(OSError, SafeMCPError):
                for path, seen in later.log().before.items():
                    if path in newer and seen.ctime <= end and seen.matches(newer[path]):
                        del newer[path]
        return list(newer)

    def _obstacles(self, steps: list[Step], now: States) -> Iterator[str]:
        """What has appeared in a directory that must go, and the directories that are needed and have gone."""
        by_path = {step.path: step for step in steps}
        going = {step.path for step in steps if step.removes and step.now.kind == "directory"}
        for path, state in now.items():
            parent = os.path.dirname(path)
            if parent in going and state.kind != "absent" and path not in by_path:
                yield parent if state.kind == "concealed" else path
        needed = {os.path.dirname(step.path) for step in steps if step.now.kind == "absent"}
        reader = Reader(self._resolver)
        yield from (path for path in needed - by_path.keys() if reader.at(path).kind != "directory")

    def _require_allowed(self, steps: list[Step]) -> None:
        self._resolver.anchors.links.refresh(changing=True)
        for step in steps:
            if step.now.kind == "concealed":
                why = "it holds a name that may not be read from here"
                raise self._refusal("concealed", why, "Use the --deny and --unprotect that it was made with.")
            effect = "delete" if step.removes else "write"
            if refusal := self._rules.refusal(step.path, effect) or self._rules.refusal(step.path, "read"):
                self._resolver.scope.refuse(effect, refusal)
            if step.wanted.kind != "absent":
                self._rules.check(step.path, "write")
            if step.wanted.kind == "symlink":
                self._rules.check_new_link(step.path)

    def _require_intact(self, steps: list[Step], contents: int) -> None:
        for step in steps:
            saved = step.wanted
            if saved.kind == "file" and digest(chunks(contents, saved.offset, saved.size)) != saved.content:
                raise self._change.damaged()


def _touched_after(step: Step, end: int) -> bool:
    if step.now.ctime <= end:
        return False
    if step.now.kind != "directory":
        return True
    # A directory's ctime and mtime move together with its entries, which speak for themselves. One that was moved
    # here has a new ctime alone, and nothing in it has one.
    return step.removes and step.now.ctime != step.now.mtime
