"""git_rebase."""

from typing import Annotated

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.concealment import listed
from safemcp_git.boundary.forecast import Forecast
from safemcp_git.boundary.repo import Repo
from safemcp_git.results.omissions import skipped_hooks
from safemcp_git.steps import state
from safemcp_git.steps.sequencing import HOOKS, Step, notes_for, require_committed, resumed, subject_of, take_step


async def git_rebase(
    repo: Repo,
    upstream: Annotated[str | None, Field(description="The branch or commit to replay the current one on.")] = None,
    action: Step = "start",
) -> str:
    """Replay the current branch's commits on top of another, or continue, skip or abort after a conflict."""
    if subject := await subject_of(repo, "rebase", action, upstream, "upstream"):
        return await _rebase(repo, subject)
    if repo.has("rebase-apply"):
        raise ToolError("This is `git am`, or a rebase that applies patches. Ask the user to end it by hand.")
    if action == "abort":
        original = await state.commit_of(repo, state.read(repo, "rebase-merge/orig-head"), "original commit")
        notes = ""
        forecast = Forecast(repo, original)
        await forecast.reset(original, hard=True)
    else:
        for name in ("strategy", "strategy_opts", "gpg_sign_opt", "update-refs", "current-fixups"):
            if state.read(repo, f"rebase-merge/{name}") not in ("", "ort"):
                raise state.foreign(f"it sets {name}")
        commits = await state.picks(repo, "rebase-merge/git-rebase-todo")
        notes = await notes_for(repo, HOOKS["rebase"])
        forecast = await resumed(repo, action, hard=True)
        if action == "continue" and (edited := await queries.unstaged(repo)):
            paths = listed(repo, [change.path for change in edited])
            raise ToolError(f"There are unstaged changes in:{paths}\nCall git_add or git_restore first.")
        await forecast.pick(commits)
    if autostash := state.read(repo, "rebase-merge/autostash"):
        await forecast.unstash(await state.commit_of(repo, autostash, "autostash"))
    checked = await forecast.check()
    done = "Rebase aborted" if action == "abort" else "Rebased"
    return await take_step(repo, ["rebase", f"--{action}"], checked, done=done, notes=notes)


async def _rebase(repo: Repo, upstream: str) -> str:
    head = await state.require_head(repo)
    onto = await state.commit_of(repo, upstream, "upstream")
    await state.require_idle(repo)
    await state.require_resolved(repo)
    if await queries.is_ancestor(repo, onto, head) and not await repo.git.text(
        "rev-list", "-1", "--merges", f"{onto}..{head}"
    ):
        return "Already up to date."
    await require_committed(repo, await queries.unstaged(repo) + await queries.staged(repo, head))
    selection = ("--reverse", "--topo-order", "--no-merges", "--right-only", "--cherry-pick")
    commits = (await repo.git.text("rev-list", *selection, f"{onto}...{head}", "--")).split()
    if commits:
        notes = await notes_for(repo, HOOKS["rebase"])
    else:
        notes = await skipped_hooks(repo, "pre-rebase", "post-checkout")
    forecast = Forecast(repo, head)
    await forecast.move(onto)
    await forecast.pick(commits)
    checked = await forecast.check()
    return await take_step(repo, ["rebase", "--merge", onto], checked, done=f"Rebased onto '{upstream}'", notes=notes)
