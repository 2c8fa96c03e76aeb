"""Refusing a file whose attributes name a filter or a merge driver. Without the program, its content would be wrong."""

import os
from collections.abc import Iterable, Sequence

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.access import READ
from safemcp_git.boundary.concealment import listed
from safemcp_git.boundary.repo import Repo
from safemcp_git.text.spelling import shown


async def filtered(repo: Repo, paths: Iterable[str]) -> dict[str, str]:
    """The filter of each path that needs one."""
    names = queries.joined(paths)
    if not names:
        return {}
    found = await repo.git.run(["check-attr", "-z", "--stdin", "filter"], access=READ, stdin=names)
    fields = os.fsdecode(found.stdout).split("\0")
    known = (await repo.settings()).filters | {"lfs"}
    values = zip(fields[::3], fields[2::3], strict=False)  # each record is a path, the attribute and its value
    return {path: name for path, name in values if name in known}


async def require_no_filter(repo: Repo, paths: Iterable[str]) -> None:
    if not repo.options.allow_hooks and (found := await filtered(repo, paths)):
        path, name = next(iter(found.items()))
        raise ToolError(
            f"'{shown(path)}' needs the filter {name!r}, and filters are not run, so its content would be wrong. "
            "Use git yourself for this file, or the operator can start the server with --allow-hooks."
        )


async def _attribute(repo: Repo, name: str, paths: Sequence[str], tree: str | None = None) -> dict[str, str]:
    """Each path's value in the work tree, or in `tree`. Before git 2.40 only an index can stand for a tree."""
    args = ["check-attr", "-z", "--stdin", name]
    env = None
    if tree:
        env = {"GIT_INDEX_FILE": repo.scratch("attributes-index")}
        await repo.git.run(["-c", "core.splitIndex=false", "read-tree", tree], access=READ, env=env)
        args.insert(1, "--cached")
    found = await queries.fields(repo, *args, stdin=queries.joined(paths), env=env)
    return dict(zip(found[::3], found[2::3], strict=True))


async def require_no_filter_in(repo: Repo, tree: str, paths: Sequence[str]) -> None:
    known = (await repo.settings()).filters | {"lfs"}
    filters = await _attribute(repo, "filter", paths, tree)
    if needy := [path for path, name in filters.items() if name in known]:
        raise ToolError(
            f"The incoming .gitattributes gives these files a filter, such as Git LFS:{listed(repo, needy)}\n"
            "Filters do not run here, so nothing was done. Ask the user to run git by hand. "
            "The operator can run them in a sandbox with --allow-hooks."
        )


async def require_no_driver(repo: Repo, paths: Sequence[str], tree: str) -> None:
    """Refuse to merge the content of a file for which the work tree or `tree` names a program."""
    if not paths or repo.options.allow_hooks:
        return
    config = await repo.config()
    for source in (None, tree):
        needy = []
        for path, value in (await _attribute(repo, "merge", paths, source)).items():
            driver = config.get("merge.default", value) if value == "unspecified" else value
            # For a name that no setting defines, git falls back on its own merge.
            if f"merge.{driver}.driver" in config or driver == "lfs":
                needy.append(path)
        if needy:
            raise ToolError(
                f"These files need a merge driver:{listed(repo, needy)}\n"
                "Merge drivers do not run here, so nothing was done. Ask the user to run git by hand. "
                "The operator can run them in a sandbox with --allow-hooks."
            )
