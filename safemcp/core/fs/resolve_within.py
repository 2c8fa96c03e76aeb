"""The check for a path that must stay a string."""

import errno
import os

from safemcp.core.errors import AccessDenied
from safemcp.core.fs.anchors import failure
from safemcp.core.policy.grants import Grant
from safemcp.core.policy.paths import StrPath, within
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.rules import Rules


def resolve_within(directory: StrPath, path: StrPath) -> str:
    """The real path of `path`, taken relative to `directory`; AccessDenied if it lies outside. It need not exist.

    This is NOT race-free: another process can swap a component for a link between this check and your use of the
    result. It applies no name rules either. It is for a path that you hand to another program; otherwise use `Root`.
    """
    base = os.path.realpath(os.path.expanduser(directory), strict=True)
    joined = os.path.join(base, path)
    if "\0" in joined:
        raise _outside(base, joined)
    try:
        real = os.path.realpath(joined)
        # At a link loop realpath gives up and tidies the rest as text, so "loop/../link" comes back with its link.
        if not within(real, base) or os.path.realpath(real) != real:
            raise _outside(base, real)
    except RecursionError:
        raise failure(errno.ELOOP, joined) from None
    return real


def _outside(base: str, path: str) -> AccessDenied:
    return Rules(Policy(), [Grant(base, base, False)]).outside(path)
