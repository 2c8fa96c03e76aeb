"""Changes to protected files that bring nothing new.

A protected name keeps a caller from planting a program for the host to run. A version that the repository's history
held at that very path when the server started is not the caller's, so git may move between two such versions. Both
sides must be known: the new one so that nothing is planted, and the old one so that nothing is lost.
"""

from collections.abc import Sequence

from safemcp import AccessDenied
from safemcp_git.boundary import queries
from safemcp_git.boundary.access import READ
from safemcp_git.boundary.discovery import within
from safemcp_git.boundary.queries import ABSENT, LINK, Change
from safemcp_git.boundary.repo import Repo

_MAX_PATHS = 1000


async def among(repo: Repo, changes: Sequence[Change]) -> set[Change]:
    """Those of `changes` that go from one version that history held to another. Absence counts as a version."""
    tips = repo.served.tips_at_start
    # A link stands for whatever its target holds by now.
    eligible = [each for each in changes if each.old_id and LINK not in (each.old, each.new)]
    paths = sorted({each.path for each in eligible})
    if not tips or not 0 < len(paths) <= _MAX_PATHS:
        return set()
    specs = queries.literal(paths)
    walk = ("rev-list", "--ignore-missing", "--stdin")
    commits = (await repo.git.run([*walk, "--full-history", "--", *specs], access=READ, stdin=tips)).stdout
    held = {(each.path, each.new, each.new_id) for each in await queries.made_by(repo, commits, specs)}
    absent = {path for path, mode, _ in held if mode == ABSENT}
    roots = (await repo.git.run([*walk, "--max-parents=0"], access=READ, stdin=tips)).stdout
    in_roots = [each.path for each in await queries.made_by(repo, roots, specs)]
    absent |= {path for path in paths if in_roots.count(path) < len(roots.split())}

    def was_held(path: str, mode: str, id: str) -> bool:
        return path in absent if mode == ABSENT else (path, mode, id) in held

    return {
        each
        for each in eligible
        if was_held(each.path, each.old, each.old_id) and was_held(each.path, each.new, each.new_id)
    }


def only_protected(repo: Repo, change: Change) -> bool:
    """Whether a built-in protected name refuses this change, and no rule of the operator's does."""
    path = f"{repo.root}/{change.path}"
    effects = ("write", "delete") if change.new == ABSENT else ("write",)
    for effect in effects:
        try:
            repo.call.files.check(path, effect)
        except AccessDenied as denial:
            if denial.code != "protected":
                return False
        else:
            return False
    # The rules give only their first objection, and these two come after a protected name.
    return not any(within(path.casefold(), fixed.casefold()) for fixed in repo.served.fixed)
