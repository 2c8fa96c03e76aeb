"""git_commit."""

from typing import Annotated

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.access import INDEX, READ, Access, Programs, WorkTree
from safemcp_git.boundary.forecast import SETTINGS, Forecast
from safemcp_git.boundary.repo import Repo
from safemcp_git.results.omissions import signing, skipped_hooks
from safemcp_git.steps import state
from safemcp_git.steps.sequencing import COMMIT_HOOKS

_AMEND_HOOKS = (*COMMIT_HOOKS, "post-rewrite")


async def git_commit(
    repo: Repo,
    message: str,
    amend: Annotated[bool, Field(description="Replace the last commit, adding what is staged to it.")] = False,
) -> str:
    """Commit what is staged. This also concludes a merge or a cherry-pick whose conflicts are resolved."""
    if not message.strip():
        raise ToolError("The commit message is empty. Pass a message that says what changed.")
    await state.require_resolved(repo)
    if amend:
        await state.require_head(repo)
    elif not await _anything_staged(repo) and await state.stopped_at(repo) != "MERGE_HEAD":
        raise ToolError(
            "No changes staged for commit. Use git_add to stage changes first; "
            "git_status shows what is currently staged."
        )
    return await make_commit(repo, message, amend=amend)


async def _anything_staged(repo: Repo) -> bool:
    compare = ("diff-index", "--cached", "--quiet", "--ita-invisible-in-index", "--ignore-submodules=none")
    result = await repo.git.run([*compare, "HEAD", "--"], access=READ, ok=(0, 1, 128))
    if result.exit_code not in (0, 1):  # there is no commit yet
        result = await repo.git.run([*compare, await queries.head(repo), "--"], access=READ, ok=(0, 1))
    return result.exit_code == 1


async def make_commit(repo: Repo, message: str | None, *, amend: bool = False) -> str:
    """Without a message, git's own for the merge in progress is used."""
    unsigned = await signing(repo)
    access: Access = INDEX
    autostash = await queries.lookup(repo, "MERGE_AUTOSTASH")
    if autostash:  # git applies it after the commit
        forecast = Forecast(repo, await repo.git.text("write-tree"))
        await forecast.unstash(autostash)
        access = WorkTree(await forecast.check())
    argv = [*SETTINGS, "commit", "--quiet"]
    argv += ["--no-edit", "--cleanup=strip"] if message is None else ["--file=-", "--cleanup=whitespace"]
    if amend:
        argv.append("--amend")
    programs = Programs(hooks=_AMEND_HOOKS)
    result = await repo.git.run(argv, access=access, programs=programs, ok=None, stdin=(message or "").encode())
    if result.exit_code:
        raise ToolError(repo.git.words(result))
    hooks = _AMEND_HOOKS if amend else COMMIT_HOOKS
    position = repo.left = await state.position(repo)
    name = position["in_progress"]
    return state.lines(
        f"Changes committed successfully with hash {position['commit']}",
        repo.git.words(result) if autostash else "",
        await state.conflicts(repo) if autostash else "",
        f"The {name} is still in progress. {state.way_out(name)}" if name else "",
        state.detached_note(position),
        await skipped_hooks(repo, *hooks),
        unsigned,
    )
