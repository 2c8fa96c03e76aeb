"""git_branch, git_stash_list and git_tag_list."""

from typing import Annotated

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary.arguments import not_option
from safemcp_git.boundary.queries import lookup
from safemcp_git.boundary.repo import Repo
from safemcp_git.results.viewing import Offset, capture, commit
from safemcp_git.text import spelling
from safemcp_git.text.paging import page

_BRANCH_TYPES = {"local": "--list", "remote": "--remotes", "all": "--all"}


async def git_branch(
    repo: Repo,
    branch_type: Annotated[str, Field(description="`local`, `remote` or `all`.")] = "local",
    contains: Annotated[str | None, Field(description="Only branches that contain this commit.")] = None,
    not_contains: Annotated[str | None, Field(description="Only branches that lack this commit.")] = None,
    offset: Offset = 0,
) -> str:
    """List branches. A star marks the current one."""
    filters = []
    if contains:
        filters.append(f"--contains={await commit(repo, contains, 'contains value')}")
    if not_contains:
        filters.append(f"--no-contains={await commit(repo, not_contains, 'not_contains value')}")
    if branch_type not in _BRANCH_TYPES:
        raise ToolError(f"Invalid branch type: {branch_type}")
    return await _lines(repo, ["branch", "--no-column", _BRANCH_TYPES[branch_type], *filters], offset)


async def git_stash_list(repo: Repo, offset: Offset = 0) -> str:
    """List the stashes, newest first. git_show shows one, such as `stash@{0}`."""
    if not await lookup(repo, "refs/stash"):
        return "No stashes"
    command = ["log", "--walk-reflogs", "--no-show-signature", "--format=%gd: %gs", "refs/stash", "--"]
    return await _lines(repo, command, offset)


async def git_tag_list(
    repo: Repo,
    pattern: Annotated[str, Field(description="A glob for the names, such as `v1.*`.")] = "*",
    offset: Offset = 0,
) -> str:
    """List tags in version order, each with the first line of its message or its commit's."""
    not_option(pattern, "pattern")
    layout = "--format=%(refname:lstrip=2)  %(contents:subject)"
    command = ["tag", "--list", "--no-column", "--sort=version:refname", layout, "--", *spelling.forms(pattern)]
    return await _lines(repo, command, offset) or "No tags"


async def _lines(repo: Repo, command: list[str], offset: int) -> str:
    output, overflow = await capture(repo, *command)
    return page(repo, output.removesuffix(b"\n") + overflow, offset)
