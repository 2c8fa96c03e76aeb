"""git_init and git_clone."""

import os
import re
import shutil
from typing import Annotated
from urllib.parse import unquote

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import discovery, queries, repo_path, sites
from safemcp_git.boundary.access import INDEX
from safemcp_git.boundary.arguments import not_option, require_valid_name
from safemcp_git.boundary.connection import Remote, connect, remote_to_clone
from safemcp_git.boundary.repo import Repo
from safemcp_git.boundary.sites import Site
from safemcp_git.steps import state
from safemcp_git.steps.first_checkout import check_out
from safemcp_git.text.spelling import decode, shown

# A template can hold hooks and settings, so none is used.
_NO_TEMPLATE = "--template="
_CLONE = ("clone", "--no-checkout", "--quiet", "--no-recurse-submodules", "--origin=origin", _NO_TEMPLATE)
# As git tells a URL, `host:path` or `helper::address` from a path.
_NOT_A_PATH = re.compile(r"[^/]*:")
_MAX_COMPLAINT = 2000


async def git_init(
    site: Site,
    initial_branch: Annotated[str | None, Field(description="Default: the user's init.defaultBranch.")] = None,
) -> str:
    """Create a repository, and its directory if need be. Files that are there stay, untracked."""
    if discovery.is_top(site.path):
        return f"'{shown(site.path)}' is a Git repository already. Nothing was changed."
    await site.require_allowed(empty=False)
    argv = ["init", "--quiet", _NO_TEMPLATE]
    if initial_branch:
        await require_valid_name(site.holder, not_option(initial_branch, "branch name"), "branch name")
        argv.append(f"--initial-branch={initial_branch}")
    with site.building():
        await site.holder.git.run([*argv, "--", site.path], access=INDEX)
    return f"Initialized empty Git repository in {shown(site.path)}/.git"


async def git_clone(
    site: Site,
    url: Annotated[str, Field(description="An HTTP(S) URL on an allowed host, or the path of a served repository.")],
    branch: Annotated[str | None, Field(description="The branch or tag to check out.")] = None,
    depth: Annotated[int | None, Field(ge=1, lt=1 << 31, description="Fetch only this many commits of a URL.")] = None,
) -> str:
    """Clone into a new or empty directory. Submodules are not cloned."""
    source = await _source(site, not_option(url, "url"))
    flags = [f"--branch={not_option(branch, 'branch name')}"] if branch else []
    if depth:
        if isinstance(source, Repo):
            raise ToolError("A served repository is cloned whole. Leave out `depth`.")
        flags += [f"--depth={depth}", "--no-single-branch"]
    await site.require_allowed(empty=True)
    with site.building():
        # No other tool finds the repository until all of its history has arrived.
        staging = f"{site.path}/.unfinished-clone"
        site.holder.call.files.mkdir(staging)
        if isinstance(source, Remote):
            await connect(site.holder, source, *_CLONE, *flags, "--", source.url, f"{staging}/clone")
        else:
            await _copy(source, site.holder, flags, staging)
        os.rename(f"{staging}/clone/.git", f"{site.path}/.git")
        shutil.rmtree(staging)
        repo = site.open(writes=True)
        if isinstance(source, Repo):
            await repo.git.run(["config", "remote.origin.url", source.root], access=INDEX)
        left_out = await check_out(repo)
        now_on = await state.branch(repo)
    where = f"on branch '{now_on}'" if now_on else "with HEAD detached"
    return state.lines(f"Cloned into '{shown(site.path)}', {where}", left_out)


async def _source(site: Site, url: str) -> Remote | Repo:
    holder = site.holder
    if url.startswith("file:///"):
        url = unquote(url.removeprefix("file://"))
    if not url or _NOT_A_PATH.match(url):
        remote = await remote_to_clone(holder, url)
        holder.call.require("connect", remote.address)
        return remote
    source = holder.other(repo_path.choose(holder.granted, holder.call, url, holder.call.roots), writes=False)
    holder.call.require("read", source.root)
    if not await queries.lookup(source, "HEAD"):
        raise ToolError(f"'{shown(source.root)}' has no commits on its current branch. Commit first, or use git_init.")
    if await source.git.text("rev-parse", "--is-shallow-repository") == "true":
        raise ToolError(f"'{shown(source.root)}' is a shallow clone. Clone its remote instead, or use git_worktree.")
    await sites.require_same_concealment(source, site)
    return source


async def _copy(source: Repo, holder: Repo, flags: list[str], staging: str) -> None:
    """By way of a bundle: no one sandbox need reach both repositories, and git's local transport needs a shell."""
    bundle = f"{staging}/source.bundle"
    with open(bundle, "xb") as output, open(f"{staging}/complaints", "xb+") as complaints:
        os.fchmod(output.fileno(), 0o644)  # git may run as the directory's owner
        argv = ["bundle", "create", "--quiet", "-", "--branches", "--tags", "HEAD"]
        if not await source.git.run_into(argv, output.fileno(), complaints.fileno()):
            said = decode(os.pread(complaints.fileno(), _MAX_COMPLAINT, 0))
            raise ToolError(f"Git could not copy the history of '{shown(source.root)}':\n{said}".rstrip())
    if not flags and (current := await state.branch(source)):  # a bundle does not say which branch HEAD is on
        flags = [f"--branch={current}"]
    argv = [*_CLONE, *flags, "--", bundle, f"{staging}/clone"]
    await holder.git.run(argv, access=INDEX, env={"GIT_ALLOW_PROTOCOL": "file"})
