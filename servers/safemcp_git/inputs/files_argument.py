"""The `files` argument of the writing tools."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.access import ANY_PROGRAM, Access
from safemcp_git.boundary.arguments import pathspecs
from safemcp_git.boundary.repo import Repo
from safemcp_git.inputs import name_lookup


def _decoded(value: object) -> object:
    """Some clients send a list as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


Files = Annotated[
    list[str],
    BeforeValidator(_decoded),
    Field(description="Paths or globs, from the top of the repository. '.' is everything."),
]


async def named(repo: Repo, files: list[str], verb: str, *commits: str) -> list[str]:
    """A concealed name is refused whether or not the file exists, so that the answer tells nothing."""
    if not files:
        raise ToolError(f"No files provided to {verb}. Pass one or more paths, or ['.'] to {verb} everything.")
    specs = list(pathspecs(repo, files))
    for spec in specs:
        if not spec.startswith((":!", ":^", ":(exclude)")):  # leaving one out is the remedy for most refusals
            repo.check(spec, "read")
    return await name_lookup.resolve(repo, specs, commits)


async def run_on_paths(repo: Repo, argv: Sequence[str], paths: Iterable[str], *, access: Access) -> None:
    """Exactly these paths, however many: they are literal, and go through stdin."""
    await repo.git.run(
        [*argv, "--pathspec-from-file=-", "--pathspec-file-nul"],
        access=access,
        programs=ANY_PROGRAM,
        stdin=queries.joined(queries.literal(paths)),
    )
