"""What a handler knows of the command that it acts for, and how it tells the caller."""

import os
import socket
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol

from safemcp.core.errors import AccessDenied
from safemcp.core.policy.paths import within, within_any
from safemcp.core.process.channel import Channel
from safemcp.core.process.messages import Denied
from safemcp.core.sandbox.plan import Brokering, Confinement
from safemcp.core.sandbox.runtimes.interface import Target, View


class Caller(Protocol):
    def to_proxy(self, connection: socket.socket, target: Target, *, answer: Channel | None, patient: bool) -> None: ...

    def to_name_stub(self, stream: socket.socket) -> None: ...

    def deny(self, denial: Denied) -> None: ...

    def announce(self, effect: str, path: str) -> None:
        """Before a change. Returns once it is on record, and raises OSError if it cannot be."""


class Address(Protocol):
    def packed(self) -> bytes: ...


class Area(Enum):
    """Where a path lies, as far as changing it goes."""

    GRANT = "the broker judges a change, and makes it"
    PRIVATE = "the broker makes any change, since the directory overlaps a writable grant, or stands for /dev/shm"
    LANDLOCK = "the call is resumed, and Landlock allows it only in the command's private directories"


class Refused(OSError):
    """Fails the call, and goes into the command's denials."""

    def __init__(self, code: int, effect: str, denial: AccessDenied) -> None:
        super().__init__(code, denial.reason)
        self.effect = effect
        self.denial = denial


@dataclass
class Sockets:
    """What is known of a command's sockets, by their inodes.

    Attributes:
        names: The address that it asked for, where it was bound to another.
        name_servers: For those that stand in for UDP, the address that it connected them to.
        twins: Those that the broker made and still holds: see sockets/handling.py.
        settled: The twins that it has let go of.
    """

    names: dict[int, Address] = field(default_factory=dict)
    name_servers: dict[int, Address] = field(default_factory=dict)
    twins: dict[int, socket.socket] = field(default_factory=dict)
    settled: set[int] = field(default_factory=set)


class Context:
    """One command's.

    Attributes:
        rules: The sandbox's rules.
        rules_apart_from_git: The same, as if `.git` were an ordinary name.
        staged: The files that are judged when the command closes them: our descriptor and their path, by inode.
        unmade: The directories that git was refused, and told that it had made.
        holders: Each directory that holds a file which is granted alone, with that file.
        companions: The paths that come with those files: see companions.py.
    """

    def __init__(self, confinement: Confinement, view: View, caller: Caller) -> None:
        self.plan = confinement.plan
        self.brokering = confinement.shape.brokering
        self.view = view
        self.caller = caller
        self.rules = confinement.rules
        self.rules_apart_from_git = confinement.rules.apart_from(".git")
        self.staged: dict[int, tuple[int, str]] = {}
        self.unmade: set[str] = set()
        self.sockets = Sockets()
        self.ledger = confinement.ledger
        self.grants = confinement.shape.grants
        self.holders = {os.path.dirname(grant.path): grant.path for grant in confinement.lone_files}
        beside = {companion.path for grant in confinement.lone_files for companion in grant.companions()}
        self.companions = beside - {grant.path for grant in self.plan.grants}
        self.marks = confinement.marks
        self._writable = confinement.shape.writable
        self._innermost_first = _areas(confinement, view)

    def area(self, path: str) -> Area:
        for top, area in self._innermost_first:
            if within(path, top):
                return area
        return Area.LANDLOCK

    def is_writable(self, path: str) -> bool:
        """Whether it lies in a writable grant or a private directory, whatever the rules say of its name."""
        return within_any(path, (*self._writable, *self.view.private))

    def is_in_writable_grant(self, path: str) -> bool:
        """Unlike `area`, this holds for a command whose writes are not brokered too."""
        return within_any(path, self._writable)

    def is_private(self, path: str) -> bool:
        return within_any(path, self.view.private) and not self.rules.grant_for(path)

    def alone(self) -> AbstractContextManager[None]:
        """No other command of the sandbox changes a name meanwhile, so what is judged stays so until it is acted on."""
        return self.ledger.alone()

    def redirected(self, path: str) -> str:
        """Where a name that libc gives to shared memory or to a semaphore really is."""
        directory, name = os.path.split(path)
        return f"{self.view.shared_memory}/{name}" if directory == "/dev/shm" and self.view.shared_memory else path


def _areas(confinement: Confinement, view: View) -> list[tuple[str, Area]]:
    shape = confinement.shape
    if shape.brokering is Brokering.NOTHING:
        return []
    areas = [(path, Area.GRANT) for path in shape.writable]
    areas += [(path, Area.PRIVATE) for path in view.private if shape.overlaps_writable(path)]
    if view.shared_memory:
        areas.append((view.shared_memory, Area.PRIVATE))
    # A read-only grant in a writable one is the rules' to refuse, so that the denial names it.
    areas += [(path, Area.LANDLOCK) for path, _ in shape.grants if not within_any(path, shape.writable)]
    return sorted(areas, key=lambda area: -len(area[0]))
