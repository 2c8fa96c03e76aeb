"""git_worktree."""

import os
from contextlib import suppress
from typing import Annotated, Literal

import anyio
from pydantic import Field

from safemcp import SafeMCPError, ToolError
from safemcp_git.boundary import guard, queries, sites
from safemcp_git.boundary.access import INDEX, READ, WorkTree
from safemcp_git.boundary.arguments import not_option, require_valid_name
from safemcp_git.boundary.concealment import listed
from safemcp_git.boundary.queries import ABSENT, Change
from safemcp_git.boundary.repo import Repo
from safemcp_git.boundary.sites import Site
from safemcp_git.steps import state
from safemcp_git.steps.first_checkout import check_out
from safemcp_git.text.spelling import shown

_PRUNABLE = "A worktree outside the served directories is shown as prunable even if it exists and is in use."
_BRANCH = "For add: the branch to check out, which is made if it is new. Without one, HEAD is detached."


async def git_worktree(
    repo: Repo,
    action: Literal["list", "add", "remove"] = "list",
    path: Annotated[str | None, Field(description="The worktree's directory, from the top of the repository.")] = None,
    branch_name: Annotated[str | None, Field(description=_BRANCH)] = None,
    revision: Annotated[str | None, Field(description="For add: where a new branch starts. Default: HEAD.")] = None,
    force: Annotated[bool, Field(description="For remove: discard uncommitted, untracked and ignored files.")] = False,
) -> str:
    """List, add or remove linked worktrees. To work in one, pass its directory as repo_path to the other tools."""
    if action == "list":
        listing = await repo.git.text("worktree", "list")
        return f"{listing}\n{_PRUNABLE}" if " prunable" in listing else listing
    if not path:
        raise ToolError(f"Give the `path` of the worktree to {action}.")
    site = sites.find(repo.granted, repo.call, repo.options, path, base=repo.root)
    if not repo.served.reaches(site.path):
        raise ToolError("A worktree must be inside its own repository, or in a directory of --create-in.")
    if action == "add":
        return await _add(repo, site, branch_name, revision)
    return await _remove(repo, site, force=force)


async def _add(repo: Repo, site: Site, branch: str | None, revision: str | None) -> str:
    await site.require_allowed(empty=True)
    await sites.require_same_concealment(repo, site)
    exists = False
    if branch:
        await require_valid_name(repo, not_option(branch, "branch name"), "branch name")
        exists = bool(await queries.exact_ref(repo, f"refs/heads/{branch}"))
    if exists and revision:
        raise ToolError(f"The branch '{branch}' exists already. Leave out `revision`, or choose a new name.")
    upstream = "" if exists or revision or not branch else await _only_remote_branch(repo, branch)
    if branch and exists:
        flags, start = [], branch
    else:
        flags = ["--no-track", "-b", branch] if branch else ["--detach"]
        start = await state.commit_of(repo, revision or upstream or "HEAD", "revision")
    with site.building():
        try:
            argv = ["worktree", "add", "--no-checkout", "--quiet", *flags, "--", site.path, start]
            await repo.git.run(argv, access=INDEX, settings={"core.sparsecheckout": "false"})
            worktree = site.open(writes=True)
            if upstream:
                await worktree.git.run(["branch", f"--set-upstream-to={upstream}"], access=INDEX)
            left_out = await check_out(worktree)
        except BaseException:
            with anyio.CancelScope(shield=True), suppress(ToolError, SafeMCPError):
                await _take_back(repo, site, None if exists else branch, start)
            raise
    where = f"on branch '{branch}'" if branch else f"with HEAD detached at {start[:7]}"
    return state.lines(f"Added the worktree '{shown(site.path)}', {where}", left_out)


async def _only_remote_branch(repo: Repo, branch: str) -> str:
    """As in git_checkout, a name that one remote has means that remote's branch."""
    refs = [f"refs/remotes/{remote}/{branch}" for remote in (await repo.git.text("remote")).split()]
    found = [ref for ref in refs if await queries.exact_ref(repo, ref)]
    if len(found) > 1:
        raise ToolError(f"Several remotes have a branch '{branch}'. Give one as `revision`, such as '{found[0]}'.")
    return found[0] if found else ""


async def _take_back(repo: Repo, site: Site, new_branch: str | None, commit: str) -> None:
    """Drop what a failed `add` left in the git directory. Every file in the worktree is this call's own."""
    if os.path.lexists(f"{site.path}/.git"):
        nothing = await guard.require_changeable(repo, [])
        await repo.git.run(["worktree", "remove", "--force", "--", site.path], access=WorkTree(nothing), ok=None)
    if new_branch:
        await repo.git.run(["update-ref", "-d", f"refs/heads/{new_branch}", commit], access=INDEX, ok=None)


async def _remove(repo: Repo, site: Site, *, force: bool) -> str:
    name = shown(site.path)
    argv = ["worktree", "remove", "--force", "--", site.path]
    if not os.path.lexists(site.path):  # It was deleted by hand, and git still holds its branch for it.
        await repo.git.run(argv, access=WorkTree(await guard.require_changeable(repo, [])))
        return f"Removed the record of the worktree '{name}', whose directory had gone"
    worktree = site.open(writes=True)
    layout = worktree.served.layout
    if layout.common_dir != repo.served.layout.common_dir or layout.git_dir == layout.common_dir:
        raise ToolError(f"'{name}' is not a linked worktree of this repository. The action 'list' shows them.")
    if worktree.root == repo.root:
        raise ToolError("A worktree cannot remove itself. Pass the main repository as repo_path.")
    worktree.check("", "delete")
    files, directories = await repo.call.run_sync(_contents, worktree)
    changes, unsaved = await _deletions(worktree, files)
    checked = await guard.require_changeable(worktree, changes)
    losses = state.lines(
        f"Uncommitted, untracked or ignored files:{listed(worktree, unsaved)}" if unsaved else "",
        f"An unfinished {operation}" if (operation := await state.operation(worktree)) else "",
        await _stranded(worktree),
    )
    if losses and not force:
        raise ToolError(f"Removing '{name}' would lose work, so nothing was done. Keep it, or pass force.\n{losses}")
    for directory in directories:
        worktree.check(directory, "delete")
    for directory in directories:  # so that undo brings back the empty ones too
        repo.call.require("write", os.path.normpath(f"{worktree.root}/{directory}"), follow_symlinks=False)
    await repo.git.run(argv, access=WorkTree(checked))
    return state.lines(f"Removed the worktree '{name}'", f"Discarded with it:\n{losses}" if losses else "")


def _contents(worktree: Repo) -> tuple[list[str], list[str]]:
    """Every file and directory that removal deletes. Git's own lists leave some out. It blocks."""
    files: list[str] = []
    directories = [""]
    for directory in directories:
        worktree.call.checkpoint()
        try:
            entries = list(os.scandir(f"{worktree.root}/{directory}"))
        except OSError as error:
            raise ToolError(f"Cannot read all of the worktree ({error.strerror}). Ask the user to remove it.") from None
        for entry in entries:
            path = os.path.join(directory, entry.name)
            if entry.name != ".git":
                (directories if entry.is_dir(follow_symlinks=False) else files).append(path)
            elif directory:
                inner = listed(worktree, [directory])
                raise ToolError(f"The worktree holds another repository or worktree. Remove that first:{inner}")
    return files, directories


async def _deletions(worktree: Repo, files: list[str]) -> tuple[list[Change], list[str]]:
    """The change for each file, and the paths whose content no commit holds."""
    head = await queries.head(worktree)
    committed = {each.path: each for each in await queries.between(worktree, head, await queries.empty_tree(worktree))}
    unsaved = {each.path for each in await queries.staged(worktree, head) + await queries.unstaged(worktree)}
    # Git does not look at a file that is marked assume-unchanged or skip-worktree.
    watched = {entry[2:] for entry in await queries.fields(worktree, "ls-files", "-z", "-v") if entry.startswith("H ")}
    unsaved.update(path for path in files if path not in watched or path not in committed)
    changes = [
        Change(path, guard.mode_of(worktree, path), ABSENT) if path in unsaved else committed[path] for path in files
    ]
    return changes, sorted(unsaved)


async def _stranded(worktree: Repo) -> str:
    argv = ["rev-list", "-1", "--ignore-missing", "HEAD", "--not", "--branches", "--tags", "--remotes", "--"]
    commit = (await worktree.git.run(argv, access=READ)).stdout.decode().strip()
    return f"Commit {commit}, which is on no branch. git_create_branch can keep it." if commit else ""
