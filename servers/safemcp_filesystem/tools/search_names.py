"""search_files, which looks at names."""

from typing import Annotated

from pydantic import Field

from safemcp import Call, Entry
from safemcp_filesystem._locating import locate
from safemcp_filesystem._names import shown
from safemcp_filesystem._paging import NO_MATCHES, Offset, page
from safemcp_filesystem._walking import Depth, Excludes, UseGitignore, matcher, walk


def search_files(
    call: Call,
    path: str,
    pattern: Annotated[str, Field(description="A glob for the whole path below `path`.")],
    excludePatterns: Excludes = [],  # noqa: B006 - the schema's default, never changed
    depth: Depth = None,
    gitignore: UseGitignore = False,
    offset: Offset = 0,
) -> str:
    """Find files and directories by name, and give their absolute paths.

    '*.py' matches directly in the directory and '**/*.py' at any depth. Case matters. Links and .git are not
    entered. To look inside files, use search_content.
    """
    files = call.files
    start = files.resolve(locate(files, path))
    matches = matcher([pattern], call)
    assert matches is not None

    def is_wanted(entry: Entry) -> bool:
        # A link that dangles, or leads out of reach, is left out.
        return matches(entry.relative) and (entry.kind != "symlink" or files.exists(entry.path))

    entries = walk(call, start, exclude=excludePatterns, gitignore=gitignore, depth=_reach(pattern, depth))
    found = (shown(entry.path) for entry in entries if is_wanted(entry))
    return page(found, offset, call.max_output) or NO_MATCHES


def _reach(pattern: str, depth: int | None) -> int | None:
    """How deep a walk need go: a plain glob matches only paths with as many components as it has."""
    if any(mark in pattern for mark in ("**", "!", "{", "(")):
        return depth
    levels = pattern.count("/") + 1
    return min(levels, depth or levels)
