"""Filling the empty work tree of a clone or a new worktree."""

from safemcp_git.boundary import guard, queries
from safemcp_git.boundary.access import INDEX, READ, WorkTree
from safemcp_git.boundary.concealment import listed
from safemcp_git.boundary.repo import Repo

_WHOLE = {"core.sparsecheckout": "false"}


async def check_out(repo: Repo) -> str:
    """Write HEAD's files, and say which were left out.

    Refusing would make any project with a `.vscode` impossible to clone. What is left out is marked skip-worktree, so
    git neither takes it for deleted nor writes it later.
    """
    if not (commit := await queries.lookup(repo, "HEAD")):
        return "It has no commits yet."
    await repo.git.run(["read-tree", commit], access=READ, settings=_WHOLE)
    changes = await queries.between(repo, await queries.empty_tree(repo), commit)
    writable = await guard.writable_among(repo, changes)
    paths = [change.path for change in writable]
    left_out = sorted({change.path for change in changes}.difference(paths))
    argv = ["update-index", "--skip-worktree", "-z", "--stdin"]
    await repo.git.run(argv, access=INDEX, stdin=queries.joined(left_out), settings=_WHOLE)
    checked = await guard.require_changeable(repo, writable)
    argv = ["checkout-index", "--index", "-z", "--stdin"]
    await repo.git.run(argv, access=WorkTree(checked), stdin=queries.joined(paths), settings=_WHOLE)
    if not left_out:
        return ""
    return (
        f"Left out, because they are protected, hidden or denied, or need a filter:{listed(repo, left_out)}\n"
        "Commits keep them unchanged. To get one, the user can run "
        "`git update-index --no-skip-worktree FILE` and `git restore FILE`."
    )
