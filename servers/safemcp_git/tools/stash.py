"""git_stash."""

from typing import Annotated, Literal

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import announcing, guard, queries
from safemcp_git.boundary.access import ANY_PROGRAM, INDEX, READ
from safemcp_git.boundary.forecast import SETTINGS, Forecast
from safemcp_git.boundary.interruption import Interrupted
from safemcp_git.boundary.queries import ABSENT, Change
from safemcp_git.boundary.repo import Repo
from safemcp_git.inputs.files_argument import Files, named
from safemcp_git.steps import resuming, state
from safemcp_git.text.spelling import decode


async def git_stash(
    repo: Repo,
    action: Literal["push", "pop", "apply", "drop"] = "push",
    message: Annotated[str | None, Field(description="For push: a label.")] = None,
    files: Files | None = None,
    include_untracked: Annotated[bool, Field(description="For push: new files too.")] = False,
    index: Annotated[int, Field(ge=0, le=1 << 20, description="For the others: N in stash@{N}; 0 is newest.")] = 0,
) -> str:
    """Set uncommitted changes aside (push), bring them back (pop; apply keeps the entry) or discard them (drop)."""
    if action == "push":
        if index:
            raise ToolError("`index` is for pop, apply and drop. Pass one of those as the action.")
        return await _push(repo, message, [] if files is None else await named(repo, files, "stash"), include_untracked)
    if message is not None or files is not None or include_untracked:
        raise ToolError(f"`message`, `files` and `include_untracked` are for push; {action} takes a whole entry.")
    name = f"stash@{{{index}}}"
    entries = []
    if await _stash(repo):
        entries = await queries.fields(repo, "stash", "list", "-z", "--format=%H", programs=ANY_PROGRAM)
    if index >= len(entries):
        raise ToolError(f"There is no {name}: the stash has {len(entries)} entries, numbered from 0.")
    if action != "drop":
        await _apply(repo, entries[index], name)
    if action == "apply":
        return f"Applied {name}, which is still in the stash"
    await repo.git.run(["stash", "drop", "--quiet", name], access=INDEX, programs=ANY_PROGRAM)
    return f"{'Applied and dropped' if action == 'pop' else 'Dropped'} {name} ({entries[index]})"


async def _stash(repo: Repo) -> str:
    return await queries.lookup(repo, "refs/stash")


async def _push(repo: Repo, message: str | None, specs: list[str], include_untracked: bool) -> str:
    if message is not None and ("\0" in message or len(message) > 1000):
        raise ToolError("Invalid message: a stash's label has at most 1000 characters and no NUL. Shorten it.")
    head = await state.require_head(repo)
    await state.require_resolved(repo)
    if await state.operation(repo) != "rebase":  # Stashing would make git forget a merge or a cherry-pick.
        await state.require_idle(repo)
    changes = await queries.unstaged(repo, specs) + await queries.staged(repo, head, specs)
    if include_untracked:
        new = await queries.untracked(repo, specs)
        changes += [Change(path.rstrip("/"), ABSENT, guard.mode_of(repo, path)) for path in new]
    if not changes:
        return "No local changes to save" + ("" if include_untracked else ". New files need include_untracked.")
    # An entry records the whole index, whichever files were named.
    if specs:
        changes += [change for change in await queries.staged(repo, head) if repo.concealed(change.path)]
    checked = await guard.require_changeable(repo, [change.reversed() for change in changes], [head])
    if not specs:
        await guard.require_no_unseen_edits(repo)
        await guard.require_unmasked(repo)
    before = await _stash(repo)
    argv = [*SETTINGS, "stash", "push", "--quiet"]
    if include_untracked:
        argv.append("--include-untracked")
        await announcing.announce_empty_directories(repo, specs)
    if message:
        # `git stash` cannot read a message from stdin. Joined to its option, it cannot become another.
        argv.append(f"--message={message}")
    try:
        result = await resuming.push_stash(repo, [*argv, "--", *specs], checked)
    except Interrupted:
        if await _stash(repo) != before:
            repo.watch.last_step = "Your changes are saved as stash@{0}. To have them back, pop it with git_stash."
        raise
    if result.exit_code:
        raise ToolError(repo.git.words(result))
    if await _stash(repo) == before:
        return "No local changes to save"
    label = decode((await repo.git.run(["log", "-1", "--format=%s", "refs/stash", "--"], access=READ)).stdout).strip()
    return f"Saved as stash@{{0}}: {label}"


async def _apply(repo: Repo, stash: str, name: str) -> None:
    await state.require_resolved(repo)
    forecast = Forecast(repo, await repo.git.text("write-tree"))
    await forecast.unstash(stash)
    checked = await forecast.check()
    await state.require_unedited(repo, forecast.changes)
    repo.watch.restore = "from the index"  # which may hold work of the user's
    repo.watch.last_step = f"Repeat the call: {name} was kept."
    argv = [*SETTINGS, "-c", "stash.index=false", "stash", "apply", "--quiet", stash]
    result = await resuming.apply_stash(repo, argv, checked)
    if result.exit_code:
        raise ToolError(state.lines(repo.git.words(result), await state.conflicts(repo), f"{name} was kept."))
