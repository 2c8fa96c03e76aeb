"""git_merge."""

import re
from typing import Annotated, Literal

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.forecast import Forecast
from safemcp_git.boundary.repo import Repo
from safemcp_git.results.omissions import skipped_hooks
from safemcp_git.steps import resuming, state
from safemcp_git.steps.sequencing import HOOKS, notes_for, require_committed, subject_of, take_step
from safemcp_git.tools.commit import make_commit

_HARMLESS_MERGE_OPTION = re.compile(r"--(no-)?(ff|ff-only|log(=\d+)?|stat|edit|commit|signoff|autostash)|-n")


async def git_merge(
    repo: Repo,
    revision: Annotated[str | None, Field(description="The branch or commit to merge into the current one.")] = None,
    action: Annotated[
        Literal["start", "continue", "abort"],
        Field(description="After a conflict: continue once it is staged; abort discards what is staged."),
    ] = "start",
    ff_only: Annotated[bool, Field(description="Refuse unless it is a fast-forward.")] = False,
    no_ff: Annotated[bool, Field(description="Make a merge commit even for a fast-forward.")] = False,
) -> str:
    """Merge a branch into the current one, or continue or abort a merge that stopped at a conflict."""
    if subject := await subject_of(repo, "merge", action, revision, "revision"):
        if ff_only and no_ff:
            raise ToolError("ff_only and no_ff contradict each other. Pass one of them.")
        return await merge(repo, subject, ff_only=ff_only, no_ff=no_ff)
    if action == "continue":
        await state.require_resolved(repo)
        return await make_commit(repo, None)
    head = await state.require_head(repo)
    forecast = Forecast(repo, head)
    await forecast.reset(head, hard=False)
    if autostash := await queries.lookup(repo, "MERGE_AUTOSTASH"):
        await forecast.unstash(autostash)
    checked = await forecast.check()
    return await take_step(repo, ["merge", "--abort"], checked, done="Merge aborted")


async def _configured_ff(repo: Repo) -> str:
    """How the repository's settings want a fast-forward treated. It raises if they change how files are merged."""
    config = await repo.config()
    key = f"branch.{await state.branch(repo) or 'HEAD'}.mergeoptions"
    options = config.get(key, "").split()
    if not all(map(_HARMLESS_MERGE_OPTION.fullmatch, options)):
        raise ToolError(f"The setting {key} changes how git merges. Ask the user to unset it, or to merge by hand.")
    for option in reversed(options):
        if option in ("--ff", "--no-ff", "--ff-only"):
            return option
    setting = config.get("merge.ff", "").lower()
    if setting == "only":
        return "--ff-only"
    return "--no-ff" if setting in ("false", "no", "off", "0") else "--ff"


async def merge(repo: Repo, revision: str, *, ff_only: bool = False, no_ff: bool = False) -> str:
    """Merge `revision` into HEAD. A refusal or a conflict raises ToolError."""
    theirs = await state.commit_of(repo, revision, "revision")
    await state.require_idle(repo)
    await state.require_resolved(repo)
    ours = await queries.lookup(repo, "HEAD")
    if ours and await queries.is_ancestor(repo, theirs, ours):
        return "Already up to date."
    mode = await _configured_ff(repo)
    if ff_only or not ours:
        mode = "--ff-only"
    elif no_ff:
        mode = "--no-ff"
    forecast = Forecast(repo, await queries.head(repo))
    if mode != "--no-ff" and (not ours or await queries.is_ancestor(repo, ours, theirs)):
        await forecast.move(theirs)
        mode = "--ff-only"
        name = theirs
        done = "Fast-forwarded"
        notes = await skipped_hooks(repo, "post-merge")
    elif mode == "--ff-only":
        raise ToolError(f"Not possible to fast-forward to '{revision}'. Call git_merge with no_ff, or git_rebase.")
    else:
        # The name gives git's usual message and conflict markers. FETCH_HEAD could stand for several commits.
        name = theirs if revision == "FETCH_HEAD" else revision
        mode = "--no-ff"
        done = f"Merged '{revision}'"
        notes = await notes_for(repo, HOOKS["merge"])
        await require_committed(repo, await queries.staged(repo, ours))
        await forecast.merge("HEAD", name)
    checked = await forecast.check()
    await state.require_unedited(repo, forecast.changes)
    if mode == "--no-ff":
        await resuming.save_edits(repo)
    options = ("--quiet", "--commit", "--no-edit", "--no-stat", "--no-autostash", "--no-overwrite-ignore")
    return await take_step(repo, ["merge", mode, *options, "--", name], checked, done=done, notes=notes)
