"""What git lacks when a grant is only part of a repository. This is advice: nothing is granted on its strength."""

import os
import shlex
from contextlib import suppress

from safemcp.core.policy.paths import ancestors
from safemcp.core.policy.rules import Rules
from safemcp.core.text import printable
from safemcp.home import values


def advice(rules: Rules) -> str:
    """Empty if git has all that it needs."""
    return " ".join(filter(None, dict.fromkeys(_for_grant(grant.path, rules) for grant in rules.grants)))


def _for_grant(grant: str, rules: Rules) -> str:
    if grant != rules.grants[0].path and rules.refusal(grant, "write"):
        return ""
    holders = [path for path in (grant, *ancestors(grant)) if os.path.lexists(f"{path}/.git")]
    top = max(holders, key=len, default="")
    if top in ("", "/", os.path.realpath(os.path.expanduser("~"))):
        return ""
    data = _data_elsewhere(top, rules)
    missing = [shlex.quote(printable(path)) for path in (top, data) if path and not rules.grant_for(path)]
    if not missing:
        return ""
    write, read = (" ".join(f"{flag} {path}" for path in missing) for flag in ("--write", "--read-only"))
    what = "is a worktree or submodule whose repository is not granted" if top == grant else "is part of a repository"
    return f"{printable(grant)} {what}. For git to work there, the operator can add {write}, or {read} only to look."


def _data_elsewhere(top: str, rules: Rules) -> str:
    """Where a `.git` file leads, if that place names this work tree in return: a command may have written the file."""
    with suppress(FileNotFoundError, ValueError, values.Left):
        pointer = values.read_text(f"{top}/.git", rules).removeprefix("gitdir:").strip()
        data = os.path.realpath(os.path.join(top, pointer))
        if os.path.isfile(f"{data}/gitdir"):
            back = os.path.realpath(os.path.join(data, values.read_text(f"{data}/gitdir", rules).strip()))
            return os.path.dirname(os.path.dirname(data)) if back == f"{top}/.git" else ""
        outer, is_submodule, _ = data.partition("/.git/modules/")
        if is_submodule and top.startswith(f"{outer}/"):
            return f"{outer}/.git"
    return ""
