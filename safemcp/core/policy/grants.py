"""Finding a policy's paths on this host. This happens once, at start; deciding then needs no I/O."""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from safemcp.core.errors import PolicyError
from safemcp.core.policy.globs import escape, unescape
from safemcp.core.policy.names import alternatives
from safemcp.core.policy.paths import within_any
from safemcp.core.policy.policy import Policy

# SQLite keeps these beside a database, which is not whole without them.
COMPANIONS = ("-journal", "-wal", "-shm")

_OWN_PACKAGES = ("safemcp", "safemcp_filesystem", "safemcp_git", "safemcp_shell")


@dataclass(frozen=True)
class Grant:
    """`path` is free of symlinks; `spelling` is how it was given. `alone` marks a writable regular file."""

    path: str
    spelling: str
    writable: bool
    alone: bool = False

    def companions(self) -> list["Grant"]:
        """The names that come with a file that is granted alone. They need not exist."""
        return [Grant(self.path + end, self.spelling + end, self.writable) for end in COMPANIONS if self.alone]


def find_grants(policy: Policy, *, files: bool = False) -> tuple[Grant, ...]:
    """The policy's grants, writable ones first. A directory named for both reading and writing is writable.

    A socket may be named for either. It can then be connected to, and not replaced.
    A regular file may be writable only with `files`, which is for commands: they change it in place.
    What a person approved later comes last, since relative paths start at the first grant.
    """
    writable = {os.path.realpath(path) for path in policy.write if not Path(path).is_socket()}
    grants = []
    first = tuple(path for path in policy.write if path not in policy.approved)
    for spelling in dict.fromkeys(first + policy.read + policy.write):
        try:
            path = os.path.realpath(spelling, strict=True)
        except OSError as error:
            raise PolicyError(
                "missing-grant", f"Cannot grant {spelling}: {error.strerror}.", "Create it, or correct the path."
            ) from None
        if spelling in policy.approved and path != spelling:
            raise PolicyError("grant-moved", f"{spelling} has become a link since it was shown.", "Ask again.")
        alone = files and path in writable and os.path.isfile(path)
        if path in writable and not (alone or os.path.isdir(path)):
            raise PolicyError(
                "not-a-directory",
                f"Cannot grant writing to {spelling}: it is not a directory.",
                "Here files are written by replacing them, so grant a directory that holds it. "
                "harden(), Sandbox and `safemcp run` can take one regular file.",
            )
        grants.append(Grant(path, spelling, path in writable, alone))
    return tuple(grants)


def nested_read_only(grants: Sequence[Grant]) -> tuple[str, ...]:
    """The read-only grants that lie inside writable ones."""
    writable = [grant.path for grant in grants if grant.writable]
    return tuple(grant.path for grant in grants if not grant.writable and within_any(grant.path, writable))


def sealed_paths(policy: Policy) -> list[str]:
    """A sealed link is sealed under its own name too, or it could be swapped for another file."""
    named = [os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)) for path in policy.sealed]
    return [*map(os.path.realpath, policy.sealed), *named]


def ways_to(path: str) -> list[str]:
    """Its real path, and its name under each link on the way: that link could be replaced by another file."""
    given = PurePosixPath(path)
    return [str(PurePosixPath(os.path.realpath(top), given.relative_to(top))) for top in (given, *given.parents)]


def real_spellings(globs: Sequence[str], grants: Sequence[Grant]) -> list[str]:
    """Rules are judged on real paths, so an absolute one that reaches a grant through a link is rewritten.

    Only the links that lead to a grant count. One inside it is the workspace's, and must not move a rule.
    """
    spellings = []
    for glob in globs:
        choices = alternatives(glob)
        real = [_real_spelling(choice, grants) for choice in choices]
        spellings += [glob] if real == choices else real
    return spellings


def _real_spelling(glob: str, grants: Sequence[Grant]) -> str:
    if not glob.startswith("/"):
        return glob
    names = glob.split("/")
    for length in range(2, len(names) + 1):
        given = unescape("/".join(names[:length]))
        real = next((grant.path for grant in grants if grant.spelling == given), None) or os.path.realpath(given)
        if within_any(real, (grant.path for grant in grants)):
            return glob if real == given else "/".join([escape(real), *names[length:]])
    return glob


def own_code() -> tuple[str, ...]:
    """Where the code that enforces the policy is loaded from. A tool that wrote here would own the next start."""
    places = [sys.executable, sysconfig.get_path("stdlib"), *site.getsitepackages()]
    if site.ENABLE_USER_SITE:
        places.append(site.getusersitepackages())
    if sys.prefix != sys.base_prefix:
        places += [sysconfig.get_path("scripts"), os.path.join(sys.prefix, "pyvenv.cfg")]
    for package in _OWN_PACKAGES:
        if spec := importlib.util.find_spec(package):
            places += spec.submodule_search_locations or ()
    return tuple(dict.fromkeys(os.path.realpath(place) for place in places if place))
