"""git_fetch, git_pull and git_push."""

import os
from typing import Annotated

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary.access import INDEX, READ
from safemcp_git.boundary.arguments import not_option, revision
from safemcp_git.boundary.configuration import is_true
from safemcp_git.boundary.connection import Remote, choose_remote, connect
from safemcp_git.boundary.repo import Repo
from safemcp_git.results.omissions import signing, skipped_hooks
from safemcp_git.steps import state
from safemcp_git.text.spelling import decode
from safemcp_git.tools.merge import merge

_Remote = Annotated[str | None, Field(description="A remote's name. By default the branch's own, else origin.")]


async def _branch(repo: Repo, name: str) -> str:
    """A plain name, which cannot be read as a refspec that forces, deletes or matches many."""
    checked = await repo.git.run(
        ["check-ref-format", f"refs/heads/{not_option(name, 'branch name')}"], access=READ, ok=(0, 1)
    )
    if checked.exit_code or name.startswith("+"):
        raise ToolError(f"Invalid branch name: {name!r}. Give a plain name, not a refspec.")
    return name


async def _fetch(repo: Repo, remote: Remote, branch: str, *, prune: bool = False) -> str:
    # Remote-tracking branches follow the remote wherever it went. No branch or tag of the user's is overwritten.
    refspec = f"+refs/heads/{branch}:refs/remotes/{remote.name}/{branch}"
    flags = ["--prune" if prune else "--no-prune", "--no-prune-tags", "--no-recurse-submodules", "--no-auto-gc"]
    return await connect(repo, remote, "fetch", *flags, "--", remote.url, refspec)


async def _pre_push(repo: Repo, remote: Remote, line: str) -> str:
    """Run apart from the push, so that the hook has neither the token nor the network."""
    for hook in await repo.hooks("pre-push"):
        if repo.options.allow_hooks and not hook.outside:
            result = await repo.git.run_hook([*hook.argv, remote.name, remote.url], stdin=os.fsencode(line))
            if result.exit_code:
                raise ToolError(f"The pre-push hook refused:\n{decode(result.stdout + result.stderr).rstrip()}")
    return await skipped_hooks(repo, "pre-push")


async def git_fetch(repo: Repo, remote: _Remote = None, branch: str | None = None, prune: bool = False) -> str:
    """Update a remote's tracking branches, or one of them. `prune` drops those that the remote no longer has."""
    pattern = await _branch(repo, branch) if branch else "*"
    source = await choose_remote(repo, remote, await state.branch(repo))
    return f"Fetched from {source.name}\n{await _fetch(repo, source, pattern, prune=prune)}".rstrip()


async def git_pull(repo: Repo, remote: _Remote = None, branch: str | None = None, ff_only: bool = False) -> str:
    """Fetch a branch, by default the upstream, and merge it. To rebase, use git_fetch and git_rebase."""
    config = await repo.config()
    current = await state.branch(repo)
    source = await choose_remote(repo, remote, current)
    tracks = config.get(f"branch.{current}.remote") == source.name
    upstream = config.get(f"branch.{current}.merge", "").removeprefix("refs/heads/") if tracks else ""
    branch = branch or upstream or current
    if not branch:
        raise ToolError("HEAD is detached. Give the branch to pull.")
    await _fetch(repo, source, await _branch(repo, branch))
    # Someone who pulls by rebasing does not want a merge commit.
    rebases = is_true(config.get(f"branch.{current}.rebase", config.get("pull.rebase")))
    ff_only = ff_only or rebases or config.get("pull.ff") == "only"
    return await merge(repo, f"refs/remotes/{source.name}/{branch}", ff_only=ff_only)


async def git_push(repo: Repo, remote: _Remote = None, branch: str | None = None, set_upstream: bool = False) -> str:
    """Push a branch, by default the current one, to the same name on a remote. It never forces or deletes."""
    branch = branch or await state.branch(repo)
    if not branch:
        raise ToolError("HEAD is detached. Give the branch to push, or make one with git_create_branch.")
    ref = f"refs/heads/{await _branch(repo, branch)}"
    target = await choose_remote(repo, remote, branch, push=True)
    commit = await revision(repo, ref)
    tracking = f"refs/remotes/{target.name}/{branch}"
    known = await repo.git.run(["rev-parse", "--verify", "--quiet", tracking], access=READ, ok=(0, 1))
    before = decode(known.stdout).strip() or "0" * len(commit)
    notes = "" if (await repo.config()).get("push.gpgsign") == "if-asked" else await signing(repo, "push")
    repo.call.require("connect", target.address)  # before the hook runs for a push that cannot be made
    notes += await _pre_push(repo, target, f"{ref} {commit} {ref} {before}\n")
    flags = ["--no-verify", "--no-follow-tags", "--recurse-submodules=no"]
    text = await connect(repo, target, "push", *flags, "--", target.url, f"{commit}:{ref}")
    await repo.git.run(["update-ref", "--no-deref", "-m", "update by push", tracking, commit], access=INDEX)
    if set_upstream:
        await repo.git.run(["config", f"branch.{branch}.remote", target.name], access=INDEX)
        await repo.git.run(["config", f"branch.{branch}.merge", ref], access=INDEX)
    return f"Pushed {branch} to {target.name}\n{text}{notes}"
