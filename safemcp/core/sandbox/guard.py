"""The launcher's watch over protected and hidden names.

With a broker, all that it needs to know is whether the grants hold anything that may not be read. Without one, it keeps
an index of every guarded path, and what could not be prevented is reported when a command ends.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from safemcp.core.fs.link_search import LinkSearch
from safemcp.core.policy.paths import ancestors, within_any
from safemcp.core.policy.rules import Rules
from safemcp.core.process.messages import Denied
from safemcp.core.sandbox.index import Index, is_closed, is_socket
from safemcp.core.sandbox.plan import Brokering, Shape, State
from safemcp.core.text import printable

MAX_SHOWN = 400  # characters of a path, of up to 12 bytes each in JSON: a report must fit in one packet
_MAX_INDEXED = 200_000
_MAX_REPORTED = 20
_MAX_REMEMBERED = 1000
_CHANGED = "This protected path was created or changed while the command ran. Review it before the host uses it."


@dataclass(eq=False)
class Watch:
    """One running command."""

    writable: list[str]
    out_of_reach: set[str]  # a change inside one of these was not its doing
    changed: set[str] = field(default_factory=set)


class Guard(ABC):
    def __init__(self, index: Index) -> None:
        self.index = index

    @abstractmethod
    def refresh(self) -> None:
        """Catch up with the host."""

    def admit(self) -> None:
        """Just before a command. Raises ConfinementError if none may start now."""
        self.refresh()

    def brokering(self, *, writes: bool) -> Brokering:
        """What a command needs of the broker now."""
        return Brokering.NOTHING

    def marks(self) -> Mapping[str, State]:
        """What needs a mount now."""
        return {}

    def version(self) -> object:
        """A supervisor that was set up under another version is out of date."""
        return None

    def begin(self, shape: Shape) -> Watch:
        return Watch([], set())

    def end(self, watch: Watch) -> tuple[Denied, ...]:
        return ()


class BrokerGuard(Guard):
    """Brokering reads slows every open, so it is done only if something must be concealed, or that cannot be known."""

    def __init__(self, rules: Rules, *, mask_sockets: bool) -> None:
        # Sockets have no other guard, so looking for them cannot be cut short.
        most = None if mask_sockets else _MAX_INDEXED
        index = Index(rules, can_mask=True, mask_sockets=mask_sockets, only_sockets=mask_sockets, most_names=most)
        super().__init__(index)
        self._links = LinkSearch(rules, warn=False)  # the caller searches too, and does
        self._always_conceals = rules.conceals_by_rule
        self._mask_sockets = mask_sockets
        self._guarded_names_changed = True

    def refresh(self) -> None:
        if self._mask_sockets or not self._always_conceals:
            self._guarded_names_changed |= bool(self.index.refresh())

    def admit(self) -> None:
        self.refresh()
        self._links.refresh(changing=self._guarded_names_changed or self.index.fd < 0)
        self._guarded_names_changed = False

    def brokering(self, *, writes: bool) -> Brokering:
        masked = (path for path, state in self.index.marks.items() if state is State.MASKED)
        known = self._always_conceals or self.index.rules.aliases.conceal
        if known or self.index.gave_up or not all(map(self._is_ordinary_socket, masked)):
            return Brokering.READS
        return Brokering.WRITES if writes else Brokering.NOTHING

    def _is_ordinary_socket(self, path: str) -> bool:
        return self._mask_sockets and is_socket(path) and not self.index.rules.conceals(path)

    def marks(self) -> Mapping[str, State]:
        """The broker does not see a datagram being sent, and may resume a `connect` whose address is then changed."""
        if not self._mask_sockets:
            return {}
        masked = (path for path, state in self.index.marks.items() if state is State.MASKED)
        return {path: State.MASKED for path in masked if is_socket(path) or is_closed(path)}

    def version(self) -> object:
        return self.index.rules.aliases.version, self._mask_sockets and self.index.version


class ScanningGuard(Guard):
    """Each runtime adds what it can do to prevent a change."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self._watches: list[Watch] = []

    def refresh(self) -> None:
        for path in sorted(self.index.refresh()):
            watches = [watch for watch in self._watches if within_any(path, watch.writable)]
            self._changed(path, during_a_command=bool(watches))
            for watch in watches:
                if len(watch.changed) < _MAX_REMEMBERED and watch.out_of_reach.isdisjoint(ancestors(path)):
                    watch.changed.add(path)

    def begin(self, shape: Shape) -> Watch:
        writable = [grant.path for grant in self.index.rules.grants if grant.writable] if shape.writable else []
        self._watches.append(Watch(writable, self._out_of_reach()))
        return self._watches[-1]

    def end(self, watch: Watch) -> tuple[Denied, ...]:
        self.refresh()
        self._watches.remove(watch)
        # Shallow paths first, so that a flood of objects cannot push a new hook out of sight.
        paths = sorted(watch.changed, key=lambda path: (path.count("/"), path))
        denials = [Denied("protected", printable(path)[-MAX_SHOWN:], _CHANGED) for path in paths[:_MAX_REPORTED]]
        if more := paths[_MAX_REPORTED:]:
            denials.append(Denied("protected", "...", f"At least {len(more)} more protected paths changed."))
        return tuple(denials)

    def _changed(self, path: str, *, during_a_command: bool) -> None:
        """A guarded path was made, changed or removed."""

    def _out_of_reach(self) -> set[str]:
        return set()


def inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
