"""git_cherry_pick."""

import re
from typing import Annotated

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.forecast import Forecast
from safemcp_git.boundary.repo import Repo
from safemcp_git.steps import state
from safemcp_git.steps.sequencing import (
    COMMIT_HOOKS,
    Step,
    notes_for,
    require_committed,
    resumed,
    subject_of,
    take_step,
)

_HARMLESS_PICK_OPTION = re.compile(
    r"\[options\]|strategy = ort|(edit|signoff|record-origin|allow-[a-z-]+|[a-z]+-redundant-commits) = \w+|gpg-sign ="
)


async def git_cherry_pick(
    repo: Repo,
    revision: Annotated[str | None, Field(description="A commit, or a range 'a..b' (after a, up to b).")] = None,
    action: Step = "start",
) -> str:
    """Copy commits onto the current branch, or continue, skip or abort after a conflict."""
    if subject := await subject_of(repo, "cherry-pick", action, revision, "revision"):
        return await _cherry_pick(repo, subject)
    if action == "abort":
        original = await state.commit_of(repo, state.read(repo, "sequencer/head") or "HEAD", "original commit")
        notes = ""
        forecast = Forecast(repo, original)
        await forecast.reset(original, hard=False)
    else:
        for line in filter(None, state.read(repo, "sequencer/opts").split("\n")):
            if not _HARMLESS_PICK_OPTION.fullmatch(line.strip()):
                raise state.foreign("it has options that change how commits are picked")
        commits = await state.picks(repo, "sequencer/todo")
        notes = await notes_for(repo, COMMIT_HOOKS)
        forecast = await resumed(repo, action, hard=False)
        await forecast.pick(commits[1:])  # The first is the one that stopped.
    checked = await forecast.check()
    done = "Cherry-pick aborted" if action == "abort" else "Cherry-picked"
    return await take_step(repo, ["cherry-pick", f"--{action}"], checked, done=done, notes=notes)


async def _cherry_pick(repo: Repo, revision: str) -> str:
    head = await state.require_head(repo)
    after, dots, last = revision.partition("..")
    if dots:
        selection = "..".join([await state.commit_of(repo, end or "HEAD", "revision") for end in (after, last)])
    else:
        selection = f"{await state.commit_of(repo, revision, 'revision')}^!"
    await state.require_idle(repo)
    await state.require_resolved(repo)
    commits = (await repo.git.text("rev-list", "--reverse", "--topo-order", selection, "--")).split()
    if not commits:
        raise ToolError(f"The range '{revision}' holds no commits. Write it as 'older..newer'.")
    if found := await repo.git.text("rev-list", "-1", "--merges", selection, "--"):
        raise ToolError(f"{found} is a merge commit. Pick the commits that it merged, or call git_merge.")
    await require_committed(repo, await queries.staged(repo, head))
    notes = await notes_for(repo, ("prepare-commit-msg", "post-commit"))
    forecast = Forecast(repo, head)
    await forecast.pick(commits)
    checked = await forecast.check()
    await state.require_unedited(repo, forecast.changes)
    done = f"Cherry-picked {len(commits)} commit(s)"
    return await take_step(repo, ["cherry-pick", *commits], checked, done=done, notes=notes)
