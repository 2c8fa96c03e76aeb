"""git_reset."""

from typing import Annotated, Literal

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import guard, queries
from safemcp_git.boundary.access import ANY_PROGRAM, FILTERS, INDEX, READ, WorkTree
from safemcp_git.boundary.concealment import listed
from safemcp_git.boundary.forecast import Forecast
from safemcp_git.boundary.queries import SUBMODULE
from safemcp_git.boundary.repo import Repo
from safemcp_git.inputs.files_argument import Files, named, run_on_paths
from safemcp_git.steps import state

_MODES = "soft keeps the index and the files, mixed keeps the files, and hard discards uncommitted changes."


async def git_reset(
    repo: Repo,
    files: Files | None = None,
    revision: Annotated[str | None, Field(description="The commit to move the current branch to.")] = None,
    mode: Annotated[Literal["soft", "mixed", "hard"], Field(description=_MODES)] = "mixed",
) -> str:
    """Unstage everything, or only `files`. With `revision`, move the branch there. Only mode hard changes files."""
    if revision is None and mode == "mixed":
        return await _unstage(repo, files)
    if files is not None:
        raise ToolError(
            "`files` goes with neither `revision` nor a mode. To take files from a commit, use git_restore."
        )
    commit = await state.commit_of(repo, "HEAD" if revision is None else revision, "revision")
    await state.require_idle(repo)
    old = await queries.lookup(repo, "HEAD")
    discarded = ""
    if mode == "hard":
        discarded = await _reset_hard(repo, commit)
    else:
        await repo.git.run(["reset", "--quiet", f"--{mode}", commit, "--"], access=INDEX, programs=ANY_PROGRAM)
    moved = f"It was at {old}. To go back, reset to that." if old not in ("", commit) else ""
    return state.lines(f"HEAD is now at {commit} ({mode} reset)", moved, discarded)


async def _unstage(repo: Repo, files: Files | None) -> str:
    specs = [] if files is None else await named(repo, files, "unstage")
    name = await state.operation(repo)
    if name and (await queries.unmerged(repo, specs) or (not specs and name != "rebase")):
        raise ToolError(f"A {name} is in progress, and unstaging would lose track of it. {state.way_out(name)}")
    if not specs:
        await repo.git.run(["reset", "--quiet", "--"], access=INDEX, programs=ANY_PROGRAM)
        return "All staged changes reset"
    changes = await queries.staged(repo, await queries.head(repo), specs)
    if not (paths := [change.path for change in changes if not repo.concealed(change.path)]):
        return "Nothing was unstaged: the given paths have no staged changes. git_status shows what is staged."
    await run_on_paths(repo, ["reset", "--quiet"], paths, access=INDEX)
    return f"Unstaged:{listed(repo, paths)}"


async def _reset_hard(repo: Repo, commit: str) -> str:
    """Says what was discarded."""
    head = await queries.head(repo)
    forecast = Forecast(repo, head)
    await forecast.reset(commit, hard=True)
    guard.require_no_submodule_replaced(repo, forecast.changes)
    checked = await forecast.check()
    unstaged = [change for change in await queries.unstaged(repo) if change.new != SUBMODULE]  # those stay as they are
    edited = sorted({change.path for change in await queries.staged(repo, head) + unstaged})
    saved = ""
    if edited:  # Git cannot save a conflict, or anything before the first commit.
        stash = await repo.git.run(["stash", "create"], access=READ, programs=FILTERS, ok=None)
        saved = "" if stash.exit_code else stash.stdout.decode().strip()
    repo.watch.restore = "by repeating"
    argv = ["reset", "--hard", "--quiet", "--no-recurse-submodules", commit, "--"]
    await repo.git.run(argv, access=WorkTree(checked), programs=ANY_PROGRAM)
    return state.lines(
        f"Discarded uncommitted changes to:{listed(repo, edited)}" if edited else "",
        f"To get them back, call git_restore with source '{saved}'." if saved else "",
    )
