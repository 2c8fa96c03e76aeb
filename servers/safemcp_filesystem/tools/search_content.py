"""search_content, which looks inside files."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Annotated

from pydantic import Field

from safemcp import Call, Entry, ToolError
from safemcp_filesystem import _encoding_notes
from safemcp_filesystem._locating import locate
from safemcp_filesystem._names import shown
from safemcp_filesystem._paging import NO_MATCHES, Offset, page
from safemcp_filesystem._results import Answer
from safemcp_filesystem._walking import MAX_GLOBS, Excludes, UseGitignore, matcher, walk
from safemcp_filesystem.text.encoding import NotText, look_up
from safemcp_filesystem.text.grep import BLOCK, Grep
from safemcp_filesystem.text.regex import MAX_REACH, Pattern

_Includes = Annotated[
    list[str],
    Field(
        max_length=MAX_GLOBS,
        description="Search only files that match one of these globs. One without '/', such as '*.py', applies at any "
        "depth.",
    ),
]


def search_content(
    call: Call,
    path: Annotated[str, Field(description="A directory to search, or one file.")],
    pattern: Annotated[str, Field(description="A regular expression (RE2: no lookaround or backreferences).")],
    literal: Annotated[bool, Field(description="Take the pattern as plain text.")] = False,
    ignoreCase: bool = False,
    include: _Includes = [],  # noqa: B006 - the schema's default, never changed
    excludePatterns: Excludes = [],  # noqa: B006
    context: Annotated[int, Field(ge=0, le=50, description="Lines to show before and after each match.")] = 0,
    gitignore: UseGitignore = True,
    limit: Annotated[int, Field(ge=1, description="The most matching lines to give.")] = 200,
    offset: Offset = 0,
    encoding: Annotated[
        str | None,
        Field(max_length=40, description="The encoding of the files that are not UTF-8. Guessed if left out."),
    ] = None,
) -> Answer:
    """Find the lines that match a pattern, like grep: 'path:line:text', and 'path-line-text' for context.

    Binary files, links, .git and what .gitignore excludes are skipped. A long line is shortened around its match.
    """
    files = call.files
    regex = Pattern(pattern, literal=literal, ignore_case=ignoreCase, checkpoint=call.checkpoint)
    start = files.resolve(locate(files, path))
    is_tree = files.is_dir(start)
    grep = Grep(regex, context=context, named=look_up(encoding, many_files=is_tree), checkpoint=call.checkpoint)
    unreadable = 0

    def count() -> None:
        nonlocal unreadable
        unreadable += 1

    if is_tree:
        found = _in_tree(grep, call, _to_search(call, start, include, excludePatterns, gitignore), count)
    else:
        found = _in_file(grep, call, start)
    with closing(found):
        text = page(found, offset, call.max_output, limit) or NO_MATCHES
    if unreadable:
        text += f"\n[Not searched: {unreadable} unreadable files or directories.]"
    notes = _encoding_notes.guessed_for_files(grep.guesses, first=grep.matched)
    if regex.searched_in_pieces and regex.reach < MAX_REACH and not literal:
        notes.append(
            f"The pattern is so large that lines of over {regex.window} bytes were searched in pieces. "
            f"A match of over {regex.reach} bytes may have been missed there."
        )
    return Answer(text, notes)


def _at_any_depth(pattern: str) -> str:
    if "/" in pattern:
        return pattern
    return f"!**/{pattern[1:]}" if pattern.startswith("!") else f"**/{pattern}"


def _to_search(call: Call, start: str, include: list[str], exclude: list[str], gitignore: bool) -> Iterator[Entry]:
    """The files, and in their place among them the directories that could not be read."""
    wanted = matcher(map(_at_any_depth, include), call)
    failed: list[Entry] = []
    for entry in walk(call, start, exclude=exclude, gitignore=gitignore, on_error=lambda each, _: failed.append(each)):
        if failed:
            yield from failed
            failed.clear()
        if entry.kind == "file" and (not wanted or wanted(entry.relative)):
            yield entry
    yield from failed


def _in_tree(
    grep: Grep, call: Call, entries: Iterator[Entry], on_unreadable: Callable[[], None]
) -> Generator[str, None, None]:
    with closing(call.sift(entries, grep.rules_out)) as remaining:
        for entry in remaining:
            if entry.kind == "directory":
                on_unreadable()
                continue
            try:
                with entry.open() as file:
                    yield from grep.search(shown(entry.path), file.read(BLOCK), file)
            except (NotText, FileNotFoundError):
                continue
            except OSError:
                on_unreadable()


def _in_file(grep: Grep, call: Call, path: str) -> Generator[str, None, None]:
    with call.files.open(path, "rb") as file:
        try:
            yield from grep.search(shown(path), file.read(BLOCK), file)
        except NotText:
            raise ToolError(f"{shown(path)} is a binary file. If it is text after all, give encoding.") from None
