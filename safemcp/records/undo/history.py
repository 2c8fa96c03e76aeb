"""The changes that one caller may see, and their description. Nothing outside its grants is ever named."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime

from safemcp.core.errors import SafeMCPError
from safemcp.core.fs.resolver import Resolver
from safemcp.core.text import printable
from safemcp.records.undo.change import Change, Header
from safemcp.records.undo.difference import States, changed_paths
from safemcp.records.undo.journal import MAX_DAYS, Journal
from safemcp.records.undo.states import ABSENT, Reader, State, TooLarge

MAX_NAMED = 20


def limited(lines: Sequence[str], limit: int | None = MAX_NAMED) -> list[str]:
    """Indented, and with a count in place of those past the limit."""
    shown = [f"  {printable(line)}" for line in lines[:limit]]
    if len(shown) < len(lines):
        shown.append(f"  ... and {len(lines) - len(shown):,} more")
    return shown


def describe(path: str, before: State, after: State) -> str:
    if "git" in (before.kind, after.kind):
        return left_alone(path)
    verb = "created" if before.kind == "absent" else "deleted" if after.kind == "absent" else "changed"
    kind = before.kind if after.kind == "absent" else after.kind
    return f"{verb} {path}{'/' if kind == 'directory' else ''}"


def left_alone(git: str) -> str:
    return f"left alone: {git} (undo neither saves nor restores what is in .git)"


class Recorded:
    """A change, read.

    Attributes:
        after: None for one that is running or was cut off.
    """

    def __init__(self, change: Change, header: Header) -> None:
        self.change = change
        self.header = header
        self.running = change.running()  # first, so that a change that has ended is read whole
        self.log = change.log()
        self.after: States | None = change.after()

    @property
    def paths(self) -> list[str]:
        """All that it changed, or may have."""
        paths = [*(self.log.before if self.after is None else self.after), *self.log.git]
        return paths or [self.header.path]

    def title(self) -> str:
        when = datetime.fromtimestamp(self.header.time).astimezone().isoformat(" ", "seconds")
        facts = [f"Change {self.change.id}: {printable(self.header.tool)}", when]
        if self.header.undoes:
            facts.append(f"undoes change {self.header.undoes}")
        if self.running:
            facts.append("still running")
        elif self.change.undone:
            facts.append("undone")
        elif self.change.partly_undone:
            facts.append("partly undone")
        elif self.after is None and not self.log.unrecorded:
            facts.append("cut off")
        return ", ".join(facts)


class History:
    """`resolver` has the caller's rules."""

    def __init__(self, journal: Journal, resolver: Resolver) -> None:
        self._journal = journal
        self._resolver = resolver
        resolver.anchors.links.refresh()

    def _sees(self, path: str) -> bool:
        return self._resolver.rules.refusal(path, "read") is None

    def _read(self, change: Change) -> Recorded | None:
        with suppress(FileNotFoundError):  # it was pruned just now
            if header := change.header():
                recorded = Recorded(change, header)
                if any(map(self._resolver.rules.grant_for, recorded.paths)):
                    return recorded
        return None

    def find(self, id: int | None) -> Recorded:
        """By default, the last that is not itself an undo and not yet undone."""
        if id is not None:
            if recorded := self._read(self._journal.change(id)):
                return recorded
            remedy = f"List the changes to see their ids. They are kept for at most {MAX_DAYS} days."
            raise SafeMCPError("undo-unknown", f"There is no change {id} in the allowed directories.", remedy)
        # One that cannot be read raises. Passing over it would undo an older change than was meant.
        for change in self._journal.changes():
            if not change.undone and (recorded := self._read(change)) and not recorded.header.undoes:
                return recorded
        reason = "There is no change to undo in the allowed directories."
        raise SafeMCPError("undo-unknown", reason, "Only calls that were made with --undo are recorded.")

    def listing(self, limit: int | None = None) -> str:
        """The newest first."""
        entries = self._entries()
        shown = list(itertools.islice(entries, limit))
        if next(entries, None):
            shown.append("There are older changes. `safemcp undo DIR --list` shows them all.")
        return "\n\n".join(shown) or "No changes are recorded in the allowed directories."

    def _entries(self) -> Iterator[str]:
        for change in self._journal.changes():
            try:
                if recorded := self._read(change):
                    yield self.entry(recorded, MAX_NAMED)
            except SafeMCPError as error:
                yield str(error)

    def entry(self, recorded: Recorded, limit: int | None = None) -> str:
        log = recorded.log
        if log.unrecorded:
            return "\n".join([recorded.title(), *limited([f"It cannot be undone: {log.unrecorded}."])])
        try:
            after = self._now(recorded) if recorded.after is None else recorded.after
        except (OSError, TooLarge):
            return "\n".join([recorded.title(), *limited(["What it changed cannot be read now, or is too much."])])
        changed = changed_paths(log.before, after)
        lines = [describe(path, log.before.get(path, ABSENT), after[path]) for path in changed if self._sees(path)]
        notes = [left_alone(path) for path in sorted(log.git) if self._sees(path)]
        if len(lines) < len(changed) or not all(map(self._resolver.rules.grant_for, recorded.paths)):
            notes.append("It also changed something that may not be read from here.")
        return "\n".join([recorded.title(), *limited(lines, limit), *limited(notes)])

    def _now(self, recorded: Recorded) -> States:
        """Nothing is hashed for a listing: a ctime tells well enough what was touched."""
        reader = Reader(self._resolver, lambda fd, state: state)
        return reader.survey(filter(self._sees, recorded.log.before), filter(self._sees, recorded.log.trees))
