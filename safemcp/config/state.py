"""The directories in which safemcp keeps things from one start to the next, out of the tools' reach."""

import dataclasses
import os
from typing import TypeVar

import platformdirs

from safemcp.core.errors import PolicyError
from safemcp.core.policy.globs import escape
from safemcp.core.policy.grants import Grant
from safemcp.core.policy.paths import within, within_any
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.rules import Rules

P = TypeVar("P", bound=Policy)


def state_directory(name: str) -> str | None:
    """None for a user who has no home, as in many containers."""
    try:
        return os.path.realpath(os.path.join(platformdirs.user_state_dir("safemcp"), name))
    except RuntimeError:
        return None


def cache_directory() -> str:
    """The user's. `safemcp run` keeps its homes below it."""
    cache = os.environ.get("XDG_CACHE_HOME", "")
    return cache if os.path.isabs(cache) else os.path.expanduser("~/.cache")


def guarding(policy: P, top: str, what: str, *, even_if_hidden: bool = False) -> P:
    """The policy, denying and sealing the real path `top` if a grant holds it.

    In its usual place `top` has a built-in hidden name, which is enough unless the operator lifted it. A deny is
    stronger, since it stops a start that cannot enforce it: `even_if_hidden` asks for one anyway.
    """
    # Not `find_grants`: a server's hook may be about to make a directory that is missing.
    grants = [Grant(os.path.realpath(path), path, path in policy.write) for path in (*policy.write, *policy.read)]
    if inside := [grant.spelling for grant in grants if within(grant.path, top)]:
        raise PolicyError("conflict", f"Cannot grant {inside[0]}: it is in {what}.", "Grant another directory.")
    if not within_any(top, (grant.path for grant in grants)):
        return policy
    if even_if_hidden or Rules(policy, grants).refusal(top, "read") is None:
        return dataclasses.replace(policy, deny=(*policy.deny, escape(top)), sealed=(*policy.sealed, top))
    return policy


def guarding_homes(policy: P) -> P:
    """The policy, denying and sealing the kept homes if a grant holds them. Those of other servers count too."""
    commands, what = policy.commands, "the commands' kept homes"
    top = state_directory("homes")
    if top and (commands.keep_home or os.path.isdir(top)):
        policy = guarding(policy, top, what)
    top = os.path.realpath(f"{cache_directory()}/safemcp/run")
    if (commands.keep_home or commands.carry_settings) and os.path.isdir(top):
        policy = guarding(policy, top, what)
    return policy
