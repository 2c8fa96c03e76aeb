"""One thing that a person can allow, and the policy that results."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from safemcp.config.policy import Policy
from safemcp.core.policy.paths import within_any


def identity(path: str) -> tuple[int, int] | None:
    """None if it is missing, or is reached through a link."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if os.path.realpath(path) == path else None


class Access(NamedTuple):
    """`effect` is "read" or "write" for a real path, which has an `identity`, and "connect" for a host pattern.

    `obstacle` says why what is at that path cannot be granted. The model hears it only if the person allows the
    request: otherwise asking would be a way to look around outside the grants.
    """

    effect: str
    resource: str
    identity: tuple[int, int] | None = None
    obstacle: str = ""

    @property
    def stands(self) -> bool:
        """Whether it still names what the person was shown."""
        return self.effect == "connect" or identity(self.resource) == self.identity


def widened(policy: Policy, approved: Iterable[Access]) -> Policy:
    approved = list(approved)
    hosts, read, write = (
        [each.resource for each in approved if each.effect == effect] for effect in ("connect", "read", "write")
    )
    read = [path for path in read if not within_any(path, write)]  # it would keep that part read-only
    return replace(
        policy,
        hosts=(*policy.hosts, *hosts),
        read=(*policy.read, *read),
        write=(*policy.write, *write),
        approved=(*read, *write),
    )
