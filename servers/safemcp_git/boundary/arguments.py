"""A caller's text, checked before it comes near git's command line."""

import os
from collections.abc import Iterable

from safemcp import ToolError
from safemcp_git.boundary.access import READ
from safemcp_git.boundary.discovery import within
from safemcp_git.boundary.repo import Repo, outside

_MAX_LENGTH = 32768


def _plain(value: str, what: str) -> str:
    if len(value) > _MAX_LENGTH:
        raise ToolError(f"Invalid {what}: it has {len(value)} characters, and the limit is {_MAX_LENGTH}")
    if "\0" in value:
        raise ToolError(f"Invalid {what}: {value!r} - cannot contain a NUL character")
    return value


def not_option(value: str, what: str) -> str:
    if _plain(value, what).startswith("-"):
        raise ToolError(f"Invalid {what}: '{value}' - cannot start with '-'")
    return value


async def revision(repo: Repo, value: str, what: str = "revision") -> str:
    """The id of the one object that `value` names."""
    found = await repo.git.run(
        ["rev-parse", "--verify", "--quiet", not_option(value, what)], access=READ, ok=(0, 1, 128)
    )
    name = found.stdout.strip()
    if found.exit_code or not name.isalnum():
        raise ToolError(f"Ref '{value}' did not resolve to an object")
    return name.decode()


def pathspecs(repo: Repo, values: Iterable[str]) -> list[str]:
    """Pathspecs relative to the top of the work tree. They go after `--`."""
    specs = []
    for value in values:
        if not _plain(value, "path"):
            raise ToolError("Invalid path: it is empty. Use '.' for the whole repository.")
        path = os.path.normpath(os.path.join(repo.root, value))
        if os.path.isabs(value) and not within(path, repo.root):  # perhaps it leads in through a link
            directory, name = os.path.split(path)
            whole = os.path.realpath(path)
            path = whole if whole == repo.root else os.path.join(os.path.realpath(directory), name)
        if not within(path, repo.root):
            raise ToolError(f"Path '{value}' is outside the repository '{repo.root}'") from outside(path)
        relative = os.path.relpath(path, repo.root)
        if not os.path.isabs(value):
            specs.append(value)
        elif relative.startswith(":"):  # which git would take for pathspec magic
            specs.append(f"./{relative}")
        else:
            specs.append(relative)
    return specs


async def require_valid_name(repo: Repo, name: str, what: str) -> None:
    if (
        name in ("HEAD", "@")
        or (await repo.git.run(["check-ref-format", f"refs/heads/{name}"], access=READ, ok=(0, 1))).exit_code
    ):
        raise ToolError(f"Invalid {what}: '{name}'. Use a name like 'fix/login', without spaces, '..' or ~^:?*[\\.")
