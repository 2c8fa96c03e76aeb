"""What is settled before any command runs, and what is settled ahead of each."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple

from safemcp.core.policy.grants import Grant
from safemcp.core.policy.paths import within, within_any
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.rules import Rules
from safemcp.core.sandbox.ledger import Ledger

DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")

# The one descriptor whose `close` is trapped: see broker/git/install.py. It is just below the usual limit of 1,024.
STAGED_FD = 1019


class Brokering(Enum):
    """Which of a command's file calls go to the broker."""

    NOTHING = "Landlock and mounts hold it"
    WRITES = "those that change something"
    READS = "those, and every open"


@dataclass(frozen=True)
class Plan:
    """The launcher gets this once, at its start. No later message can change it."""

    policy: Policy
    grants: tuple[Grant, ...]
    sealed: tuple[str, ...]
    readable: tuple[str, ...]  # the system and the toolchains, as spelt
    fixed: tuple[str, ...]  # the real paths of those that no command can replace
    programs: tuple[str, ...]  # real paths; if there are any, nothing else may be executed
    landlock: frozenset[str]
    seccomp: bytes
    can_trap: bool
    broker: Mapping[Brokering, bytes]  # what goes in front of `seccomp`. Empty if the sandbox has no broker
    owner: tuple[int, int] | None  # whom root becomes
    state: str  # holds tmp, shm, and the home unless that persists
    home: str
    proxy_port: int
    services: tuple[tuple[str, int], ...]  # the host's loopback services that are granted
    capabilities: tuple[str, ...] = ()  # that root keeps, where it cannot become the owner


class Shape(NamedTuple):
    """All that must be known of a command to confine its process. Commands of one shape can be got ready in advance."""

    grants: tuple[tuple[str, bool], ...]  # real paths, and whether each is writable
    network: bool
    piped: bool
    tty: bool = False
    debugs: bool = False
    brokering: Brokering = Brokering.NOTHING

    @property
    def writable(self) -> list[str]:
        return [path for path, is_writable in self.grants if is_writable]

    def overlaps_writable(self, directory: str) -> bool:
        return any(within(directory, path) or within(path, directory) for path in self.writable)


class State(IntEnum):
    """What a command may do with a path in its grants."""

    OPEN = 0
    READ_ONLY = 1
    MASKED = 2


class Confinement(NamedTuple):
    """What one command is to be held to.

    Attributes:
        marks: For mounts: the paths whose state differs from their parent's.
        stdio: The command's, if they are not pipes.
    """

    plan: Plan
    shape: Shape
    rules: Rules
    marks: Mapping[str, State]
    ledger: Ledger
    stdio: Sequence[int] = ()

    @property
    def lone_files(self) -> list[Grant]:
        """The files that it may write, in directories that it may not."""
        writable = self.shape.writable
        files = [grant for grant in self.plan.grants if grant.alone and grant.path in writable]
        return [grant for grant in files if not within_any(os.path.dirname(grant.path), writable)]
