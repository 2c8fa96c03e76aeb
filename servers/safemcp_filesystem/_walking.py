"""The walk that trees and searches share: what it leaves out, and the arguments that say so."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

from pydantic import Field

from safemcp import Call, Entry, Glob, ToolError
from safemcp_filesystem._gitignore import Gitignore
from safemcp_filesystem._names import unshown
from safemcp_filesystem.text.accents import normalized

MAX_GLOBS = 100

Depth = Annotated[int | None, Field(ge=1, description="How many levels to go down. 1 is the directory's own entries.")]
UseGitignore = Annotated[bool, Field(description="Leave out .git and whatever the .gitignore files exclude.")]
Excludes = Annotated[
    list[str],
    Field(
        max_length=MAX_GLOBS,
        description="Globs to leave out, with all that is below them. One without '*', such as 'node_modules', applies "
        "at any depth. One with '*' must match the whole relative path, so write '**/*.md' for any depth.",
    ),
]


def matcher(patterns: Iterable[str], call: Call) -> Callable[[str], bool] | None:
    """A test of relative paths against any of the globs, or None if there are none. Accents match in any form."""
    try:
        tests = [Glob(normalized("NFC", unshown(pattern))).match for pattern in patterns]
    except ValueError as error:
        raise ToolError(f"Cannot use that glob: {error}") from error

    def matches(path: str) -> bool:
        composed = normalized("NFC", path)
        for test in tests:
            if test(composed):
                return True
            call.checkpoint()
        return False

    return matches if tests else None


def walk(
    call: Call,
    start: str,
    *,
    exclude: list[str],
    gitignore: bool,
    depth: int | None = None,
    on_error: Callable[[Entry, OSError], None] | None = None,
) -> Iterator[Entry]:
    """`Root.walk` from a resolved path, less what is excluded, and without entering .git."""
    excluded = matcher((glob for pattern in exclude for glob in _spellings(pattern)), call)
    ignored = Gitignore(call.files, start).excludes if gitignore else None
    deepest = depth or sys.maxsize
    for entry in call.files.walk(start, on_error=on_error):
        call.checkpoint()  # with costly patterns, once a directory would be too seldom
        if (ignored and ignored(entry)) or (excluded and excluded(entry.relative)):
            entry.prune()
            continue
        if entry.kind == "directory" and (entry.depth >= deepest or entry.name == ".git"):
            entry.prune()
        yield entry


def _spellings(pattern: str) -> list[str]:
    if "*" in pattern or not pattern or pattern.startswith(("!", "#")):
        return [pattern]
    return [f"**/{pattern}**" if pattern.endswith("/") else f"**/{pattern}"]
