"""Paths that git is told to follow: a remote's URL, a submodule's work tree, the target of a `.git` file.

Each is judged by where it leads. A link that was put on its way afterwards would change that, so none may be.
"""

import os
import re
import stat

from safemcp.core.policy.paths import within_any
from safemcp.core.sandbox.broker.context import Area, Context
from safemcp.core.sandbox.broker.git import repositories
from safemcp.core.sandbox.broker.git.repositories import denial


def pin(context: Context, start: str, path: str) -> str:
    """Where a path leads from a real directory. Raises ValueError if a command could change that."""
    # Commands write to the first two unjudged, and the links in the others mean something else to each process.
    unjudged = (context.plan.state, context.plan.home, "/proc", "/dev")
    if path != path.strip() or re.search(r"[\x00-\x1f]", path):
        raise ValueError("git might read the spaces in its path differently")
    here = "/" if path.startswith("/") else start
    for name in path.split("/"):
        here = os.path.normpath(os.path.join(here, name))
        is_link = stat.S_ISLNK(repositories.mode(here))
        if context.area(here) is Area.GRANT:
            keep_links_from(context, here)
        if is_link and context.is_writable(here):
            raise ValueError("its path leads through a link that a command could change")
        here = os.path.realpath(here) if is_link else here
        if within_any(here, unjudged) and context.area(here) is not Area.GRANT:
            raise ValueError("its path leads where commands write unjudged")
    return here


def keep_links_from(context: Context, path: str) -> None:
    context.ledger.remember(f"way {path}")


def to_make_link(context: Context, path: str) -> None:
    if context.ledger.recalls(f"way {path}"):
        raise denial(path, "a repository's settings lead git through this name, and a link would send it elsewhere")
