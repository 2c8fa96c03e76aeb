"""git_create_branch, git_checkout and git_delete_branch."""

import os
from typing import Annotated

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.access import ANY_PROGRAM, INDEX, READ, WorkTree
from safemcp_git.boundary.arguments import not_option, require_valid_name
from safemcp_git.boundary.forecast import Forecast
from safemcp_git.boundary.repo import Repo
from safemcp_git.results.omissions import skipped_hooks
from safemcp_git.steps import state


async def git_create_branch(
    repo: Repo,
    branch_name: str,
    base_branch: Annotated[str | None, Field(description="A branch, tag or commit. Default: HEAD.")] = None,
) -> str:
    """Create a branch, without switching to it."""
    not_option(branch_name, "branch name")
    base = await state.commit_of(repo, base_branch or "HEAD", "base branch")
    await require_valid_name(repo, branch_name, "branch name")
    if await queries.exact_ref(repo, f"refs/heads/{branch_name}"):
        raise ToolError(f"Cannot create branch '{branch_name}': refs/heads/{branch_name} already exists")
    await repo.git.run(["branch", "--no-track", "--", branch_name, base], access=INDEX)
    return f"Created branch '{branch_name}' from '{base_branch or await state.branch(repo) or base[:7]}'"


async def _destination(repo: Repo, name: str) -> tuple[str, list[str]]:
    """The commit that `name` means, and the arguments that make `git switch` go exactly there."""
    if commit := await queries.exact_ref(
        repo, f"refs/heads/{name}"
    ):  # As in git, a branch wins over a tag of its name.
        return commit, ["--", name]
    remotes = [
        f"refs/remotes/{remote}/"
        for remote in os.fsdecode((await repo.git.run(["remote"], access=READ)).stdout).split()
    ]
    try:
        commit = await state.commit_of(repo, name, "branch name")
    except ToolError:
        found = [remote + name for remote in remotes if await queries.exact_ref(repo, remote + name)]
        if not found:
            raise
        if len(found) > 1:
            choices = ", ".join(ref.removeprefix("refs/remotes/") for ref in found)
            raise ToolError(f"Several remotes have a branch '{name}'. Pass one of: {choices}") from None
        ref = found[0]
        commit = await queries.exact_ref(repo, ref)
    else:
        full_name = await repo.git.run(["rev-parse", "--verify", "--quiet", "--symbolic-full-name", name], access=READ)
        ref = os.fsdecode(full_name.stdout).removesuffix("\n")
    if ref.startswith("refs/heads/"):
        return commit, ["--", ref.removeprefix("refs/heads/")]
    for remote in remotes:
        short = ref.removeprefix(remote)
        if ref.startswith(remote) and not short.startswith("-"):
            local = await queries.exact_ref(repo, f"refs/heads/{short}")
            if not local:
                return commit, ["--no-track", f"--create={short}", ref]
            if local == commit:
                return commit, ["--", short]
    return commit, ["--detach", commit]


async def git_checkout(repo: Repo, branch_name: str) -> str:
    """Switch branch, keeping local changes. A remote's branch gets a local one; other revisions detach HEAD."""
    not_option(branch_name, "branch name")
    commit, args = await _destination(repo, branch_name)
    await state.require_idle(repo)
    await state.require_resolved(repo)
    old = await queries.head(repo)
    was_on = await state.branch(repo)
    forecast = Forecast(repo, old)
    await forecast.move(commit)
    if not repo.has("index"):  # After `clone --no-checkout`, git writes every file.
        await forecast.reset(commit, hard=False)
    checked = await forecast.check()
    await state.require_unedited(repo, forecast.changes)
    argv = ["switch", "--quiet", "--no-guess", "--no-overwrite-ignore", "--no-recurse-submodules", *args]
    await repo.git.run(argv, access=WorkTree(checked), programs=ANY_PROGRAM)
    if "--no-track" in args:  # Set apart: hooks cannot write the configuration, and this step can wait for its lock.
        await repo.git.run(["branch", f"--set-upstream-to={args[-1]}"], access=INDEX)
    now_on = await state.branch(repo)
    stranded = not was_on and await repo.git.text("rev-list", "-1", old, "--not", "--all", "--")
    return state.lines(
        f"Switched to branch '{now_on}'" if now_on else f"HEAD is now detached at {commit[:7]}",
        f"Commit {old} is on no branch. To keep it, call git_create_branch with it as base_branch." if stranded else "",
        await skipped_hooks(repo, "post-checkout"),
    )


async def git_delete_branch(
    repo: Repo,
    branch_name: str,
    force: Annotated[bool, Field(description="Delete it even if its commits are not merged.")] = False,
) -> str:
    """Delete a local branch."""
    not_option(branch_name, "branch name")
    if not (commit := await queries.exact_ref(repo, f"refs/heads/{branch_name}")):
        raise ToolError(f"There is no local branch '{branch_name}'. git_branch lists them.")
    if branch_name == await state.branch(repo):
        raise ToolError(f"'{branch_name}' is the current branch. Switch to another with git_checkout first.")
    flags = ["--delete", "--force"] if force else ["--delete"]
    result = await repo.git.run(["branch", *flags, "--", branch_name], access=INDEX, ok=(0, 1))
    if result.exit_code:
        words = repo.git.words(result)
        if "not fully merged" in words:
            words = f"The branch '{branch_name}' is not fully merged. Merge it, or pass force to lose its commits."
        raise ToolError(words)
    return f"Deleted branch '{branch_name}' (was {commit})"
