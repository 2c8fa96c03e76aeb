"""What merge, rebase and cherry-pick share. Each step is rehearsed and checked before git takes it."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.access import Checked
from safemcp_git.boundary.arguments import not_option
from safemcp_git.boundary.concealment import listed
from safemcp_git.boundary.forecast import SETTINGS, Forecast
from safemcp_git.boundary.repo import Repo
from safemcp_git.results.omissions import signing, skipped_hooks
from safemcp_git.steps import resuming, state

COMMIT_HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit")
HOOKS = {
    "merge": ("pre-merge-commit", "prepare-commit-msg", "commit-msg", "post-merge"),
    "rebase": ("pre-rebase", "post-checkout", "prepare-commit-msg", "post-commit", "post-rewrite"),
    "cherry-pick": COMMIT_HOOKS,
}
# Settings that would make git replay something other than the plain list of commits that was rehearsed.
_PLAIN_REBASE = (
    *("-c", "rebase.autoSquash=false"),
    *("-c", "rebase.autoStash=false"),
    *("-c", "rebase.forkPoint=false"),
    *("-c", "rebase.rebaseMerges=false"),
    *("-c", "rebase.updateRefs=false"),
    *("-c", "rebase.abbreviateCommands=false"),
    *("-c", "rebase.instructionFormat=%s"),
)

Step = Annotated[
    Literal["start", "continue", "skip", "abort"],
    Field(description="After a conflict: continue once it is staged; skip and abort discard uncommitted changes."),
]


async def subject_of(repo: Repo, name: str, action: str, value: str | None, what: str) -> str:
    """The revision to start with, or "" if the action goes on with an operation in progress."""
    if value is not None:
        not_option(value, what)
    if action == "start":
        if not value:
            raise ToolError(f"Pass `{what}` to start a {name}, or an action for one that is in progress.")
        return value
    if value is not None:
        raise ToolError(f"`{what}` is for starting a {name}. Leave it out to {action}.")
    if await state.operation(repo) != name:
        await state.require_idle(repo)
        raise ToolError(f"No {name} is in progress, so there is nothing to {action}.")
    return ""


async def take_step(repo: Repo, args: Sequence[str], checked: Checked, *, done: str, notes: str = "") -> str:
    """Take the step. Stopping half-way is an error that says what to call next."""
    result = await resuming.take(repo, [*SETTINGS, *_PLAIN_REBASE], args, HOOKS[args[0]], checked)
    words = repo.git.words(result)
    conflicts = await state.conflicts(repo)
    position = await state.position(repo)
    if name := position["in_progress"]:
        after = conflicts or state.way_out(name)
        raise ToolError(state.lines(f"The {name} stopped before the end.", words, after, notes))
    if result.exit_code:
        raise ToolError(state.lines(words, conflicts))
    return state.lines(
        f"{done}; HEAD is now at {position['commit']}",
        *(line for line in words.split("\n") if "stash" in line),
        conflicts,
        state.detached_note(position),
        notes,
    )


async def notes_for(repo: Repo, hooks: tuple[str, ...]) -> str:
    """What a step that makes commits must own up to. It raises if they would have to be signed."""
    return state.lines(await skipped_hooks(repo, *hooks), await signing(repo))


async def require_committed(repo: Repo, changes: list[queries.Change]) -> None:
    if changes:
        paths = listed(repo, sorted({change.path for change in changes}))
        raise ToolError(f"There are uncommitted changes in:{paths}\nCall git_commit or git_stash first.")


async def resumed(repo: Repo, action: str, *, hard: bool) -> Forecast:
    """The forecast up to the point where the remaining commits are picked."""
    if action == "continue":
        await state.require_resolved(repo)
        return Forecast(repo, await repo.git.text("write-tree"))
    forecast = Forecast(repo, await state.require_head(repo))
    await forecast.reset(forecast.tree, hard=hard)
    return forecast
