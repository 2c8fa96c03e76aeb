"""The guest's root: the system and the toolchains, read-only and at their own paths, and empty places for the rest.

Nothing in a grant is part of it. A command gets that from its own bridge.
"""

import glob
import os
from typing import NamedTuple

from safemcp.core.linux.files import memfd_create
from safemcp.core.policy.paths import outermost, within_any
from safemcp.core.sandbox.plan import Plan
from safemcp.core.sandbox.runtimes import private_root
from safemcp.core.sandbox.runtimes.microvm.protocol import RESOLVER, STAGING, TEMP
from safemcp.core.sandbox.runtimes.microvm.tree import Layout
from safemcp.core.sandbox.toolchains import links_on

_GUESTS_OWN = ("/proc", "/sys", "/dev", "/tmp", TEMP, STAGING, private_root.HOME)
_USERS = "/etc/passwd"


class System(NamedTuple):
    """`layout` leads through `descriptors`. Of those, `trees` are the host's, and the others are files in memory."""

    layout: Layout
    descriptors: list[int]
    trees: list[int]


def open_system(plan: Plan) -> System:
    """By descriptor, since root may be about to become a user to whom the directories above are closed."""
    granted = outermost(grant.path for grant in plan.grants)
    shown = [path for path in outermost(plan.fixed) if not within_any(path, [*granted, "/sys"])]
    trees = {path: os.open(path, os.O_PATH) for path in shown}
    files = [path for path in granted if not os.path.isdir(path)]
    made = {path: _in_memory(b"") for path in files}
    if RESOLVER not in trees and not within_any(RESOLVER, granted):
        made[RESOLVER] = _in_memory(b"")
    for store in glob.glob(f"{glob.escape(plan.state)}/tmp/.trust-*"):  # see lending.py
        if not os.path.islink(store):
            with open(store, "rb") as file:
                made[f"{TEMP}/{os.path.basename(store)}"] = _in_memory(file.read())
    if plan.policy.commands.carry_settings and _USERS in trees:
        made[_USERS] = _in_memory(b"")
        private_root.write_users(f"/proc/self/fd/{made[_USERS]}", plan.owner[0] if plan.owner else os.getuid())

    spellings = (*plan.readable, *(grant.spelling for grant in plan.grants))
    links = dict(link for path in spellings for link in links_on(path))
    layout = Layout(
        exports={path: f"/proc/self/fd/{fd}" for path, fd in (trees | made).items()},
        empty=[*_GUESTS_OWN, *(path for path in granted if path not in files)],
        links={path: text for path, text in links.items() if not within_any(path, [*shown, *granted, "/proc"])},
    )
    return System(layout, [*trees.values(), *made.values()], list(trees.values()))


def _in_memory(content: bytes) -> int:
    fd = memfd_create("guest")
    os.fchmod(fd, 0o644)
    os.write(fd, content)
    return fd
