"""Keeping hidden and denied names out of what git is asked, and out of what the caller is told."""

import posixpath
from collections.abc import Iterable, Sequence

from safemcp import ToolError
from safemcp_git.boundary.arguments import pathspecs
from safemcp_git.boundary.repo import Repo
from safemcp_git.text.spelling import shown

_SHOWN = 20
MAX_EXCLUDED = 2_000  # names on one command line


def visible(repo: Repo, names: Sequence[str]) -> bool:
    return bool(names) and not any(map(repo.concealed, names))


def require_visible(repo: Repo, path: str) -> str:
    """The path from the top of the repository, in its plain form, if the rules let it be read."""
    name = posixpath.relpath(posixpath.join(repo.root, *pathspecs(repo, [path])), repo.root)
    repo.call.files.check(posixpath.join(repo.root, name))
    return name


def exclusions(repo: Repo, names: Iterable[str]) -> list[str]:
    """Literal pathspecs that keep git off the concealed ones among `names`, a whole directory at a time."""
    found = set()
    for name in filter(repo.concealed, names):
        while (parent := posixpath.dirname(name)) and repo.concealed(parent):
            name = parent
        found.add(name)
    return excluding(found)


def excluding(names: set[str]) -> list[str]:
    if len(names) > MAX_EXCLUDED:
        raise ToolError(f"More than {MAX_EXCLUDED} paths would have to be left out. Give narrower paths.")
    return [f":(top,exclude,literal){name}" for name in sorted(names)]


def listed(repo: Repo, paths: Sequence[str]) -> str:
    """Indented lines for a message, without the names that the operator conceals."""
    lines = [shown(path) for path in paths if not repo.concealed(path)][:_SHOWN]
    if len(paths) > len(lines):
        lines.append(f"({len(paths) - len(lines)} not shown)")
    return "".join(f"\n  {line}" for line in lines)
