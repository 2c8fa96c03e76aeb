"""git_grep. Git does the searching, except in lines that must be decoded first."""

import os
import posixpath
import re
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import anyio
import re2
from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary.access import READ
from safemcp_git.boundary.concealment import excluding, exclusions
from safemcp_git.boundary.queries import empty_tree
from safemcp_git.boundary.repo import Repo
from safemcp_git.results.viewing import MAX_CAPTURE, OVERFLOW, Offset, Paths, commit, listing, selection
from safemcp_git.text.decoding import Decoder, Encoding
from safemcp_git.text.paging import page
from safemcp_git.text.spelling import either_form, quote

GREP_SECONDS = 10
MAX_LINE = 500  # bytes of a matching line

_MAX_RECORD = 8192  # room for the longest path too
_RECORD = re.compile(rb"([^\0]+)\0(\d+)\0(.*)\n")
# A line without these reads the same in every encoding that git can search. ISO 2022 shifts with the escape character.
_ENCODED = rb"[\x1b\x80-\xff]"
_NOT_UTF8 = (
    "Some of the files searched are not UTF-8, so letters outside ASCII cannot match there. "
    "To search those, repeat the call with their `encoding`, such as cp1252, gbk or shift_jis."
)


class _Line(NamedTuple):
    path: bytes
    number: int
    text: bytes


async def git_grep(
    repo: Repo,
    pattern: Annotated[str, Field(min_length=1, max_length=4096, description="A Perl-style regular expression.")],
    revision: Annotated[str | None, Field(description="Search this commit, not the work tree.")] = None,
    paths: Paths = None,
    literal: Annotated[bool, Field(description="Take the pattern as plain text.")] = False,
    ignore_case: bool = False,
    encoding: Encoding = None,
    offset: Offset = 0,
) -> str:
    """Find lines in tracked text files. Each match is `path:line:text`."""
    if "\0" in pattern or "\n" in pattern:
        raise ToolError("Invalid pattern: it is matched within one line, so it cannot hold a line break or NUL")
    decoder = Decoder(repo.notes, encoding)
    decoder.require_lines()
    source = [await commit(repo, revision, "revision")] if revision else []
    specs = await selection(repo, paths, source)
    # Git must not even read what is concealed: how long a pattern takes on a file tells what the file holds.
    names = await _searched(repo, source, specs)
    specs += await repo.call.run_sync(exclusions, repo, names)
    if not source:
        specs += excluding(await repo.call.run_sync(_linked_directories, repo, names))
    search = _Search(repo, source, specs, names)
    expression = either_form(pattern, literal=literal)
    try:
        with anyio.fail_after(GREP_SECONDS):
            lines = await search.matches(expression, ignore_case, decoder.codec)
            if not (lines or encoding or pattern.isascii()) and await search.meets_another_encoding():
                repo.notes.append(_NOT_UTF8)
    except TimeoutError:
        raise ToolError(
            f"The search was stopped after {GREP_SECONDS} seconds. Simplify the pattern, or give narrower paths."
        ) from None
    text = await repo.call.run_sync(b"\n".join, (_shown(line, decoder) for line in lines))
    if search.incomplete:
        return page(repo, (text + OVERFLOW).lstrip(b"\n"), offset)
    return page(repo, text or b"No matches found", offset)


class _Search:
    """The files of one call. `judged` are their names, as they were when the concealed ones were left out."""

    def __init__(self, repo: Repo, source: list[str], specs: list[str], judged: set[str]) -> None:
        self._repo = repo
        self._source = source
        self._specs = specs
        self._judged = judged
        self.incomplete = False

    async def matches(self, expression: str, ignore_case: bool, codec: str) -> list[_Line]:
        pattern = expression.encode(errors="surrogateescape")
        flags = ["-i"] if ignore_case else []
        lines, self.incomplete = await self._grep(pattern, *flags, max_line=_MAX_RECORD)
        if codec in ("utf-8", "utf-8-sig"):
            return lines
        encoded, incomplete = await self._encoded_lines()
        self.incomplete |= incomplete
        matching = await self._repo.call.run_sync(self._matching, encoded, expression, ignore_case, codec)
        decided = {(line.path, line.number) for line in encoded}
        return sorted(matching + [line for line in lines if (line.path, line.number) not in decided])

    async def meets_another_encoding(self) -> bool:
        lines, _ = await self._encoded_lines()
        return any(line.text.decode(errors="ignore").encode() != line.text for line in lines)

    async def _encoded_lines(self) -> tuple[list[_Line], bool]:
        return await self._grep(_ENCODED, env={"LC_ALL": "C"})

    def _matching(self, lines: list[_Line], expression: str, ignore_case: bool, codec: str) -> list[_Line]:
        """With RE2, since a pattern that backtracks could not be stopped in this process."""
        options = re2.Options()
        options.case_sensitive = not ignore_case
        options.log_errors = False
        try:
            compiled = re2.compile(expression, options)
        except (re2.error, UnicodeError):
            raise ToolError(
                "Invalid pattern: with `encoding`, it cannot look around, refer back or use other features that RE2 "
                "lacks. Simplify it."
            ) from None
        found = []
        for line in lines:
            self._repo.call.checkpoint()
            if compiled.search(line.text.decode(codec, "replace")):
                found.append(line)
        return found

    async def _grep(
        self, pattern: bytes, *flags: str, env: dict[str, str] | None = None, max_line: int | None = None
    ) -> tuple[list[_Line], bool]:
        """The lines that git finds, and whether there were more."""
        command = ["grep", "--no-recurse-submodules", "--no-column", "--no-textconv", "-P", "-I", "-n", "-z", *flags]
        command += ["-f", "-", *self._source, "--", *self._specs]
        result = await self._repo.git.run(
            command, access=READ, stdin=pattern, ok=(0, 1), env=env, limit=MAX_CAPTURE, max_line=max_line
        )
        return await self._repo.call.run_sync(list, self._allowed(result.stdout)), result.truncated

    def _allowed(self, output: bytes) -> Iterator[_Line]:
        """Judged again, because the index and the work tree may have changed while git ran."""
        skip = len(self._source[0]) + 1 if self._source else 0
        position = 0
        last = b""
        allowed = False
        while found := _RECORD.match(output, position):
            position = found.end()
            path = found[1][skip:]
            if path != last:
                last = path
                allowed = self._is_allowed(os.fsdecode(path))
            if allowed:
                yield _Line(last, int(found[2]), found[3])

    def _is_allowed(self, name: str) -> bool:
        if name not in self._judged or self._repo.concealed(name):
            return False
        return bool(self._source) or not _linked_directories(self._repo, {name})


def _shown(line: _Line, decoder: Decoder) -> bytes:
    cut = len(line.text) > MAX_LINE
    text = decoder.lines(line.text[:MAX_LINE], cut=cut) + (b" [line cut]" if cut else b"")
    return b"%s:%d:%s" % (quote(os.fsdecode(line.path)), line.number, text)


async def _searched(repo: Repo, source: list[str], specs: list[str]) -> set[str]:
    if not source:
        return await listing(repo, "ls-files", "-z", "--", *specs)
    # ls-tree knows no globs, so compare with the empty tree instead.
    empty = await empty_tree(repo)
    return await listing(repo, "diff-tree", "-r", "-z", "--name-only", "--no-renames", empty, *source, "--", *specs)


def _linked_directories(repo: Repo, names: set[str]) -> set[str]:
    """The directories of `names` that now lie behind a symbolic link, which git grep would follow."""
    directories = {posixpath.dirname(name) for name in names} - {""}
    return {name for name in directories if os.path.realpath(path := posixpath.join(repo.root, name)) != path}
