"""Finding the links in the grants whose own names are guarded, so that what they point to is guarded with them.

Nothing records which links point at a file, so the grants must be searched. That is done by path, which is safe: what
is found only ever adds refusals, and no file tool can move or remove a link that has a guarded name.
"""

import collections
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from safemcp.core.linux.constants import MAXSYMLINKS
from safemcp.core.policy.aliases import Aliases
from safemcp.core.policy.paths import outermost, within
from safemcp.core.policy.rules import Rules

MAX_NAMES = 50_000
_SMALL = 500  # names. So few take less time to search than a write takes to sync.
_LIFETIME = 10.0
_MAX_NESTING = 4
_CUT_SHORT = (
    "Warning: only the first %d names in the grants were searched for links such as .envrc. "
    "The target of a deeper one is not guarded."
)
# Large, and nobody keeps their settings there.
_PASSED_OVER = ("/node_modules", "/site-packages", "/__pycache__", "/.git/objects")


class LinkSearch:
    """Keeps `rules.aliases` up to date. Rules that are narrowed from these share them."""

    def __init__(self, rules: Rules, *, warn: bool = True) -> None:
        self._warn = warn
        self.expires = 0.0
        self._rules = rules
        self._names = 0
        self._lock = threading.Lock()

    def refresh(self, *, changing: bool = False) -> None:
        if time.monotonic() < self.expires and not (changing and self._names <= _SMALL):
            return
        expires = self.expires
        with self._lock:
            if self.expires == expires:  # or another thread has just done it
                self._search()
                self.expires = time.monotonic() + _LIFETIME

    def _search(self) -> None:
        rules = self._rules
        waiting = list(self._links())
        found: list[tuple[str, str]] = []
        # A link inside the target of a guarded one is guarded too, which shows only once the outer one is known.
        for _ in range(_MAX_NESTING):
            known = Aliases()
            known.replace(found, conceal=False)
            guarded = {link: name for link in waiting if (name := _guarded_name(rules, link, known))}
            if not guarded:
                break
            for link, name in guarded.items():
                found += [(name, target) for target in _ways(link) if _guardable(rules, link, target)]
            waiting = [link for link in waiting if link not in guarded]
        rules.aliases.replace(found, conceal=any(rules.guards_link(name, "read") for name, _ in found))

    def _links(self) -> Iterator[str]:
        """Breadth first, so that in a large tree it is the deepest links that are missed."""
        rules = self._rules
        directories = collections.deque(outermost(grant.path for grant in rules.grants))
        names = 0
        while directories and names < MAX_NAMES:
            with suppress(OSError), os.scandir(directories.popleft()) as entries:
                for entry in entries:
                    names += 1
                    if names >= MAX_NAMES:
                        break
                    if entry.is_symlink():
                        yield entry.path
                    elif entry.is_dir(follow_symlinks=False) and _worth_entering(rules, entry.path):
                        directories.append(entry.path)
        if self._warn and names >= MAX_NAMES > self._names:
            logging.getLogger("safemcp").warning(_CUT_SHORT, MAX_NAMES)
        self._names = names


def _worth_entering(rules: Rules, directory: str) -> bool:
    """A denied build directory may hold links to every source file, and must not take those with it."""
    return not directory.endswith(_PASSED_OVER) and not rules.denies(directory)


def _guarded_name(rules: Rules, link: str, known: Aliases) -> str | None:
    return next((name for name in (link, *known.of(link)) if rules.guards_link(name, "delete")), None)


def _guardable(rules: Rules, link: str, target: str) -> bool:
    """A link to a whole grant, or to a directory above itself, says nothing about the files there."""
    grant = rules.grant_for(target)
    return grant is not None and grant.path != target and not within(link, target)


def _ways(link: str) -> Iterator[str]:
    """How the link's target is spelt at each further link on the way, and at last its real path.

    Each of those links could be replaced by a real file, which would then be the target.
    """
    here, pending = os.path.dirname(link), [os.path.basename(link)]
    followed = 0
    while pending and followed < MAXSYMLINKS:
        step = os.path.normpath(os.path.join(here, pending.pop()))
        try:
            text = os.readlink(step)
        except OSError:
            here = step
            continue
        if followed:
            yield os.path.normpath("/".join([step, *reversed(pending)]))
        followed += 1
        here = "/" if text.startswith("/") else here
        pending += reversed(text.split("/"))
    if not pending:
        yield here
