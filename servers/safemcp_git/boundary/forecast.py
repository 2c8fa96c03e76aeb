"""Rehearsing merges in the object store, to learn every path that the real ones would write.

Comparing the two sides is not enough: a merge follows renames of files and of directories, so a change to `notes` can
land in `.envrc`. `git merge-tree` runs the same machinery as the real merge and touches no file, index or ref.
"""

import os
import re

from safemcp import ToolError
from safemcp_git.boundary import attributes, guard, queries
from safemcp_git.boundary.access import FILTERS, READ, Checked
from safemcp_git.boundary.queries import ABSENT, FILE, Change
from safemcp_git.boundary.repo import Repo

# Holds the real merge to the strategy that was rehearsed, and to the paths that it named.
SETTINGS = ("-c", "pull.twohead=ort", "-c", "rerere.enabled=false")

_MAX_COMMITS = 1000
_USAGE_ERROR = 129  # git's exit code for an option that it does not know
_NOBODY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "rehearsal"), ("EMAIL", "rehearsal@invalid"), ("DATE", "@1 +0000"))
}


class Forecast:
    """Follows the work tree from `tree` through each step of an operation. `check` then judges them all."""

    def __init__(self, repo: Repo, tree: str) -> None:
        self._repo = repo
        self._trees: list[str] = []
        self.tree = tree
        self.changes: list[Change] = []

    async def move(self, tree: str) -> None:
        changes = await queries.between(self._repo, self.tree, tree)
        self.changes += changes
        self.tree = tree
        if any(change.path.endswith(".gitattributes") for change in changes):
            self._trees.append(tree)

    async def reset(self, tree: str, *, hard: bool) -> None:
        """Give up what is staged or in conflict for `tree`, and with `hard` what is not staged too."""
        changes = await queries.staged(self._repo, tree)
        if hard:
            await guard.require_no_unseen_edits(self._repo)
            changes += await queries.unstaged(self._repo)
        self.changes += [change.reversed() for change in changes]
        self.tree = tree
        self._trees.append(tree)

    async def merge(self, ours: str, theirs: str) -> None:
        """Merge two commits, of which `ours` holds the present tree."""
        repo = self._repo
        args = ("merge-tree", "--write-tree", "-z", "--name-only", "--messages", ours, theirs)
        result = await repo.git.run(args, access=READ, programs=FILTERS, ok=None)
        found = os.fsdecode(result.stdout).split("\0")
        if result.exit_code == _USAGE_ERROR:
            raise ToolError("Checking a merge beforehand needs git 2.38 or later. The operator can install that.")
        if result.exit_code not in (0, 1) or "" not in found or not re.fullmatch("[0-9a-f]{40,64}", found[0]):
            words = repo.git.words(result)
            if "unrelated histories" not in words:  # A driver that could not run is the likely cause.
                differing = await queries.between(repo, ours, theirs)
                await attributes.require_no_driver(repo, [change.path for change in differing], self.tree)
            raise ToolError(f"Cannot work out this merge, so nothing was done.\n{words}")
        end = found.index("")
        before = self.tree
        await self.move(found[0])
        # A conflict can leave the file as it was, and is still the caller's to resolve.
        self.changes += [Change(path, FILE, FILE) for path in found[1:end]]
        merged = _content_merged(found[end + 1 : -1])
        await attributes.require_no_driver(repo, [path for path in merged if not repo.concealed(path)], before)

    async def pick(self, commits: list[str]) -> None:
        """Apply each commit's difference from its first parent."""
        if len(commits) > _MAX_COMMITS:
            raise ToolError(f"That is more than {_MAX_COMMITS} commits. Take fewer at a time, or run git by hand.")
        for commit in commits:
            parent = await queries.lookup(self._repo, f"{commit}^")
            if not parent:
                parent = await self._commit(await queries.empty_tree(self._repo))
                commit = await self._commit(commit, parent)
            # A child of the same parent makes that parent the merge base, which git 2.38 has no option for.
            await self.merge(await self._commit(self.tree, parent), commit)

    async def unstash(self, stash: str) -> None:
        await self.pick([stash])
        if untracked := await queries.lookup(self._repo, f"{stash}^3"):
            added = await queries.between(self._repo, await queries.empty_tree(self._repo), untracked)
            self.changes += [Change(change.path, ABSENT, change.new) for change in added]
            self._trees.append(untracked)

    async def check(self) -> Checked:
        return await guard.require_changeable(self._repo, self.changes, self._trees)

    async def _commit(self, tree: str, parent: str = "") -> str:
        args = ["commit-tree", "--no-gpg-sign", f"{tree}^{{tree}}"]
        if parent:
            args += ["-p", parent]
        return (await self._repo.git.run(args, access=READ, env=_NOBODY)).stdout.decode().strip()


def _content_merged(records: list[str]) -> list[str]:
    """Each of merge-tree's messages is a count, that many paths, a kind and a sentence."""
    paths = []
    at = 0
    while at < len(records) and records[at].isdigit():
        kind = at + 1 + int(records[at])
        if records[kind] == "Auto-merging":
            paths += records[at + 1 : kind]
        at = kind + 2
    return paths
