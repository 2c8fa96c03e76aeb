"""From a caller's `repo_path` to a repository."""

import os
from collections.abc import Sequence

from safemcp import Call, ToolError
from safemcp_git.boundary import discovery
from safemcp_git.boundary.discovery import within
from safemcp_git.boundary.repo import outside
from safemcp_git.boundary.served import ServedRepository
from safemcp_git.text import spelling

_SHOWN = 20


def choose(
    repositories: Sequence[ServedRepository], call: Call, given: str | None, roots: tuple[str, ...]
) -> ServedRepository:
    """The repository that `given` lies in, among those that the client's `roots` touch."""
    allowed = touched(repositories, roots)
    if not given:
        return _only_one(allowed, call)
    path = given
    for base in bases(allowed):
        try:
            path = real_path(base, given)
        except (ValueError, OSError):
            break
        if outer := holder(allowed, path):
            call.files.check(path)  # first, or the answer would tell whether a concealed name exists
            if not os.path.exists(path):
                raise ToolError(f"Repository path '{given}' does not exist. Use {names(allowed)}")
            if found := innermost(allowed, outer, path):
                return found
            raise ToolError(f"'{given}' is not in a repository. Make one with git_init or git_clone.")
    reason = f"Repository path '{given}' is outside the allowed repository {names(allowed)}"
    raise ToolError(reason) from outside(path)


def touched(repositories: Sequence[ServedRepository], roots: tuple[str, ...]) -> Sequence[ServedRepository]:
    def overlaps(top: str) -> bool:
        return any(within(top, root) or within(root, top) for root in roots)

    if not repositories:  # only in `safemcp serve`, which starts without one
        raise ToolError("No repository is served. The operator can grant the top of one, with all of its git data.")
    if not repositories:
        raise ToolError("No repository is served. The operator can grant the top of one, and start the server again.")
    return [each for each in repositories if overlaps(each.layout.root)] or repositories


def bases(allowed: Sequence[ServedRepository]) -> list[str]:
    """A relative path is against the working directory, unless that leads outside and there is no doubt."""
    main = _main(allowed)
    return [".", main[0].layout.root] if len(main) == 1 else ["."]


def holder(allowed: Sequence[ServedRepository], path: str) -> ServedRepository | None:
    """The innermost grant around a real path."""
    around = [each for each in allowed if within(path, each.layout.root)]
    return max(around, key=lambda each: len(each.layout.root), default=None)


def names(allowed: Sequence[ServedRepository]) -> str:
    return ", ".join(f"'{each.layout.root}'" for each in allowed)


def real_path(base: str, given: str) -> str:
    """Of the first spelling that exists, or else of the one that was typed."""
    paths = [os.path.join(base, os.path.expanduser(form)) for form in spelling.forms(given)]
    return os.path.realpath(next(filter(os.path.exists, paths), paths[0]))


def innermost(allowed: Sequence[ServedRepository], outer: ServedRepository, path: str) -> ServedRepository | None:
    """The submodule, worktree or nested repository around `path`, or else `outer` if that is a repository."""
    while path != outer.layout.root and not os.path.lexists(f"{path}/.git"):
        if discovery.is_bare_top(path) and not within(path, outer.layout.common_dir):
            # Any tool that writes files could have made it, so it is not trusted as a submodule is.
            raise ToolError(f"'{path}' is a bare repository of its own. The operator can name it with -r.")
        path = os.path.dirname(path)
    if path == outer.layout.root and outer.is_repository:
        return outer
    if not os.path.lexists(f"{path}/.git"):
        return None
    # A worktree in a directory of --create-in runs in the sandboxes of the repository that it belongs to.
    store = discovery.at(path, [top for each in allowed for top in each.layout.alternates]).common_dir
    owners = [each for each in allowed if each.layout.holds(store) and each.reaches(path)]
    return max(owners, key=lambda each: len(each.layout.root), default=outer).nested(path)


def _main(allowed: Sequence[ServedRepository]) -> Sequence[ServedRepository]:
    """A directory of --create-in makes no call ambiguous that would be clear without it."""
    return [each for each in allowed if each.is_repository] or allowed


def _only_one(allowed: Sequence[ServedRepository], call: Call) -> ServedRepository:
    first, *others = main = _main(allowed)
    if others:
        raise ToolError(f"There are several repositories. Give repo_path: one of {names(main)}")
    area = first.layout.root
    if found := innermost(allowed, first, area):
        return found
    tops = [entry.path for entry in call.files.scandir(area) if entry.kind == "directory"]
    tops = [top for top in tops if os.path.lexists(f"{top}/.git")]
    if len(tops) == 1:
        return first.nested(tops[0])
    if not tops:
        raise ToolError(f"Give repo_path, or make a repository in '{area}' with git_init or git_clone.")
    shown = ", ".join(f"'{spelling.shown(top)}'" for top in tops[:_SHOWN])
    raise ToolError(f"There are several repositories. Give repo_path, such as {shown}")
