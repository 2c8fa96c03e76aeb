"""Where a new repository or worktree may go, and taking it away again if it could not be finished.

It goes inside a writable repository or a directory of --create-in. The sandboxes that were made at start reach both, so
nothing is granted here, and the other tools can use it at once.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from safemcp import AccessDenied, Call, ToolError
from safemcp_git.boundary import guard, queries, repo_path
from safemcp_git.boundary.arguments import not_option
from safemcp_git.boundary.options import Options
from safemcp_git.boundary.repo import Repo, outside
from safemcp_git.boundary.served import ServedRepository
from safemcp_git.text.spelling import shown


@dataclass(frozen=True)
class Site:
    """A real path that need not exist, and the grant that holds it."""

    holder: Repo
    path: str

    def open(self, *, writes: bool) -> Repo:
        """The repository that is there by now."""
        served = repo_path.choose(self.holder.granted, self.holder.call, self.path, self.holder.call.roots)
        if served.layout.root != self.path:
            raise ToolError(f"There is no repository or worktree at '{shown(self.path)}'.")
        return self.holder.other(served, writes=writes)

    async def require_allowed(self, *, empty: bool) -> None:
        holder = self.holder
        holder.check(os.path.relpath(self.path, holder.root), "write")
        try:
            holder.call.files.check(f"{self.path}/.git", "write")
        except AccessDenied as denial:
            if denial.code != "protected":  # the built-in protection of .git is for other servers
                raise
        if os.path.lexists(self.path) and not os.path.isdir(self.path):
            raise ToolError(f"'{shown(self.path)}' exists and is not a directory. Choose another path.")
        if empty and os.path.isdir(self.path) and os.listdir(self.path):
            raise ToolError(f"'{shown(self.path)}' exists and is not empty. Choose a new or an empty directory.")
        for served in self._around():
            await guard.require_room_for_repository(holder.other(served, writes=False), self.path)

    def _around(self) -> Iterator[ServedRepository]:
        """Every served repository that the site lies in."""
        granted = self.holder.granted
        path = self.path
        while path != "/" and (outer := repo_path.holder(granted, path := os.path.dirname(path))):
            if served := repo_path.innermost(granted, outer, path):
                yield served
                path = served.layout.root
            else:
                path = outer.layout.root

    @contextmanager
    def building(self) -> Iterator[None]:
        """Make the directory. If the block fails or is cancelled, remove what has appeared since."""
        missing = [path for path in (*queries.parents(self.path), self.path) if path and not os.path.lexists(path)]
        was_empty = bool(missing) or not os.listdir(self.path)
        try:
            self.holder.call.files.mkdir(self.path, parents=True, exist_ok=True)
            self.holder.call.require("write", self.path)
            yield
        except BaseException:
            with suppress(OSError):
                os.makedirs(self.path, exist_ok=True)  # git removes a worktree's directory, even one that it found
                for name in os.listdir(self.path) if was_empty else [".git"]:
                    _remove(f"{self.path}/{name}")
            for path in reversed(missing):
                with suppress(OSError):
                    os.rmdir(path)
            raise


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        os.unlink(path)


def find(granted: Sequence[ServedRepository], call: Call, options: Options, given: str, base: str = "") -> Site:
    """A relative path is against `base`. Without one it is read as in `repo_path`."""
    if not not_option(given, "path"):
        raise ToolError("Invalid path: it is empty. Name a directory.")
    allowed = repo_path.touched(granted, call.roots)
    path = given
    for start in [base] if base else repo_path.bases(allowed):
        try:
            path = repo_path.real_path(start, given)
        except (ValueError, OSError):
            break
        if served := repo_path.holder(allowed, path):
            call.files.check(path)  # first, or the answer would tell whether a concealed name exists
            return Site(Repo(served, call, options, writes=True, granted=granted), path)
    raise ToolError(
        f"Path '{given}' is outside the allowed directories {repo_path.names(allowed)}. "
        "Use a path in one of them. The operator can add one with --create-in DIR."
    ) from outside(path)


async def require_same_concealment(source: Repo, site: Site) -> None:
    """A copy has all of history under new paths. A rule that is tied to the old ones would not follow it."""
    if not source.served.has_concealing_rules:
        return
    history = ["log", "--all", "--reflog", "-m", "--root", "--format=", "--name-only", "--no-renames", "-z"]
    names = {*await queries.fields(source, *history), *await queries.fields(source, "ls-files", "-z")}

    def exposes(name: str) -> bool:
        source.call.checkpoint()
        there = os.path.relpath(f"{site.path}/{name}", site.holder.root)
        return source.concealed(name) and not site.holder.concealed(there)

    if source.served.conceals_by_tool or await source.call.run_sync(any, map(exposes, filter(None, names))):
        raise ToolError(
            "Access denied - a copy there could show files that are denied in this repository, so nothing was done.\n"
            "The operator can write the rule for every tool and any place, such as 'secrets' for './secrets'."
        )
