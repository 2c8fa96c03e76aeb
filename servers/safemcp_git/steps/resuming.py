"""Carrying a merge, rebase, cherry-pick or stash past another program's lock.

Each takes the index's lock several times, so it can meet one with a part of its work done. Running it again blindly
could skip a commit or save a stash twice. Here each goes on from where it stopped.
"""

from collections.abc import Collection, Sequence

from safemcp import CommandResult
from safemcp_git.boundary import locks, queries
from safemcp_git.boundary.access import ANY_PROGRAM, INDEX, READ, Checked, Programs, WorkTree
from safemcp_git.boundary.interruption import Interrupted
from safemcp_git.boundary.repo import Repo
from safemcp_git.inputs.files_argument import run_on_paths
from safemcp_git.steps import state

# As git itself commits a pick: with its message and author as they were, and without the hooks that judge a commit.
_COMMIT_PICK = ("commit", "--quiet", "--no-verify", "--no-edit", "--cleanup=verbatim", "--allow-empty-message")


async def take(
    repo: Repo, settings: Sequence[str], args: Sequence[str], hooks: Collection[str], checked: Checked
) -> CommandResult:
    """Run a merge, rebase or cherry-pick, whatever its exit code."""
    head = await queries.head(repo)
    picking = await _picking(repo)
    try:
        return await _persist(repo, settings, args, hooks, checked, reached=head, conflicted=picking)
    except Interrupted:
        if "--continue" in args or "--skip" in args:  # while nothing has moved, the caller's resolution is kept
            repo.watch.abort = (await queries.head(repo), await _picking(repo)) != (head, picking)
        else:
            repo.watch.abort = "--abort" not in args
        raise


async def _persist(
    repo: Repo,
    settings: Sequence[str],
    args: Sequence[str],
    hooks: Collection[str],
    checked: Checked,
    *,
    reached: str,
    conflicted: str,
) -> CommandResult:
    """`reached` is HEAD, and `conflicted` the commit at which an earlier call stopped, if any."""
    command = args[0]
    step = args
    patience = locks.Patience()
    while True:
        result = await _try_once(repo, [*settings, *step], checked, hooks)
        lock = locks.met(repo.served.layout, command, result)
        if not lock:
            # A single commit was made on the side, and the list has more.
            unfinished = step is not args and step[1] != "--continue" and await state.operation(repo)
            if result.exit_code or not unfinished:
                return result
            step = (command, "--continue")
            continue
        head = await queries.head(repo)
        if head != reached:
            reached = head
            patience = locks.Patience()
        if "--abort" not in args:  # which is safe to repeat
            if command == "merge":
                await _undo_merge(repo, checked)
            elif not (picking := await _picking(repo)):
                step = await _after_failed_pick(repo, step, args)
            elif picking != conflicted:  # otherwise it never got past the commit that the caller had resolved
                step = _COMMIT_PICK
        await patience.pause(lock)


async def _try_once(repo: Repo, argv: Sequence[str], checked: Checked, hooks: Collection[str] = ()) -> CommandResult:
    return await repo.git.run(argv, access=WorkTree(checked), programs=Programs(hooks), ok=None, retry=False)


async def _picking(repo: Repo) -> str:
    """The commit whose changes are in the index, and not yet committed."""
    return await queries.lookup(repo, "CHERRY_PICK_HEAD") if await state.stopped_at(repo) else ""


async def _after_failed_pick(repo: Repo, step: Sequence[str], args: Sequence[str]) -> Sequence[str]:
    """What to run next, when `step` met a lock before it had applied the next commit."""
    if args[0] == "rebase":  # git has put the commit back on its list
        return ("rebase", "--continue") if repo.has("rebase-merge") and "--skip" not in step else step
    if not repo.has("sequencer"):
        return step
    if not args[1].startswith("--") and state.read(repo, "sequencer/head") == await queries.head(repo):
        await repo.git.run(
            ["cherry-pick", "--quit"], access=INDEX, programs=ANY_PROGRAM
        )  # nothing was done yet, so a lock that stays leaves no trace
        return args
    # `--continue` would take the first commit on the list for done.
    return ("cherry-pick", (await state.picks(repo, "sequencer/todo"))[0])


async def _undo_merge(repo: Repo, checked: Checked) -> None:
    """Git can leave MERGE_HEAD without having merged, and a commit would then drop the other side's changes."""
    if await state.stopped_at(repo):
        if await queries.staged(repo, await queries.head(repo)):
            await repo.git.run(["merge", "--abort"], access=WorkTree(checked), programs=ANY_PROGRAM)
        else:
            await repo.git.run(["merge", "--quit"], access=INDEX, programs=ANY_PROGRAM)
    watch = repo.watch
    if not watch.edited:
        return
    if lost := watch.edited - {change.path for change in await queries.unstaged(repo)}:
        # The guard was not asked about these paths. They only get back what they held when the call began.
        await run_on_paths(repo, ["restore", "--quiet", f"--source={watch.saved}"], lost, access=WorkTree(checked))


async def save_edits(repo: Repo) -> None:
    """When a merge fails, git resets every file and then puts the uncommitted edits back, which can fail too."""
    if edited := {change.path for change in await queries.unstaged(repo)}:
        created = await repo.git.run(["stash", "create"], access=READ, ok=None)
        if saved := created.stdout.decode().strip():
            repo.watch.saved = saved
            repo.watch.edited = edited
            repo.watch.add(repo.root, edited)


async def push_stash(repo: Repo, argv: Sequence[str], checked: Checked) -> CommandResult:
    """Git saves the entry and then cleans the work tree. If that is what met the lock, a second push does it."""
    before = saved = await queries.lookup(repo, "refs/stash")
    patience = locks.Patience()
    while True:
        result = await _try_once(repo, argv, checked)
        top = await queries.lookup(repo, "refs/stash")
        if saved == before:
            saved = top
        elif top != saved and not await queries.between(repo, saved, top):
            await repo.git.run(["stash", "drop", "--quiet"], access=INDEX, programs=ANY_PROGRAM)
        lock = locks.met(repo.served.layout, "stash", result)
        if not lock:
            return result
        await patience.pause(lock)


async def apply_stash(repo: Repo, argv: Sequence[str], checked: Checked) -> CommandResult:
    """Applying an entry again changes nothing more, unless it conflicted."""
    patience = locks.Patience()
    while True:
        result = await _try_once(repo, argv, checked)
        lock = locks.met(repo.served.layout, "stash", result)
        if not lock or await queries.unmerged(repo):
            return result
        await patience.pause(lock)
