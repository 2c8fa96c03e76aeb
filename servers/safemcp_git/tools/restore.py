"""git_restore."""

from typing import Annotated

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import guard, queries
from safemcp_git.boundary.access import FILTERS, READ, WorkTree
from safemcp_git.boundary.concealment import listed
from safemcp_git.boundary.repo import Repo
from safemcp_git.inputs.files_argument import Files, named, run_on_paths
from safemcp_git.steps import state


async def git_restore(
    repo: Repo,
    files: Files,
    source: Annotated[str | None, Field(description="The commit to take them from. Default: what is staged.")] = None,
    staged: Annotated[bool, Field(description="Discard staged changes too. The default source is then HEAD.")] = False,
) -> str:
    """Discard uncommitted changes to tracked files in the work tree. To only unstage, use git_reset."""
    argv = ["restore", "--quiet", "--no-recurse-submodules", "--worktree"]
    if staged:
        argv.append("--staged")
    trees = []
    if source is not None or staged:
        trees = [await state.commit_of(repo, "HEAD" if source is None else source, "source")]
    specs = await named(repo, files, "restore", *trees)
    changes = await queries.unstaged(repo, specs)
    if trees:
        changes += await queries.staged(repo, trees[0], specs)
        argv.append(f"--source={trees[0]}")
    elif await queries.unmerged(repo, specs):
        await state.require_resolved(repo)
    await _require_tracked(repo, specs, trees)
    if not changes:
        return "Nothing was restored: the given paths have no changes to discard."
    checked = await guard.require_changeable(repo, [change.reversed() for change in changes], trees)
    paths = sorted({change.path for change in changes})
    repo.watch.restore = "by repeating"
    await run_on_paths(repo, argv, paths, access=WorkTree(checked))
    return f"Restored:{listed(repo, paths)}"


async def _require_tracked(repo: Repo, specs: list[str], trees: list[str]) -> None:
    argv = ["ls-files", "--error-unmatch", *(f"--with-tree={tree}" for tree in trees), "--", *specs]
    result = await repo.git.run(argv, access=READ, programs=FILTERS, ok=None)
    if result.exit_code:
        raise ToolError(repo.git.words(result))
