"""The tools that list one directory, or the allowed ones."""

import stat
import unicodedata
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from safemcp import Call, Entry, Root
from safemcp_filesystem._locating import locate
from safemcp_filesystem._names import shown
from safemcp_filesystem._paging import Offset, page

_UNITS = ("KB", "MB", "GB", "TB")
# Unicode's default collation puts punctuation in this order, before digits and letters.
_PUNCTUATION = {ord(mark): rank for rank, mark in enumerate(" _-,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$")}


class _Sized(NamedTuple):
    name: str
    is_directory: bool
    size: int


def list_directory(call: Call, path: str, offset: Offset = 0) -> str:
    """List one directory, an entry a line, each marked [DIR] or [FILE]. A link to a directory counts as [DIR]."""
    files = call.files
    entries = files.scandir(locate(files, path))
    rows = (f"{_tag(_is_directory(files, entry))} {shown(entry.name)}" for entry in entries)
    return page(rows, offset, call.max_output)


def list_directory_with_sizes(
    call: Call,
    path: str,
    sortBy: Annotated[Literal["name", "size"], Field(description="By name, or largest first.")] = "name",
    offset: Offset = 0,
) -> str:
    """List one directory with the size of each file, then the totals. Subdirectories are not measured."""
    entries = [_measure(call, entry) for entry in call.files.scandir(locate(call.files, path))]
    if sortBy == "size":
        entries.sort(key=lambda entry: entry.size, reverse=True)
    else:
        entries.sort(key=lambda entry: _collation(entry.name))
    directories = sum(entry.is_directory for entry in entries)
    totals = (
        f"\nTotal: {len(entries) - directories} files, {directories} directories"
        f"\nCombined size: {_readable(sum(entry.size for entry in entries))}"
    )
    rows = page(map(_row, entries), offset, call.max_output)  # the room for notices holds the totals too
    return f"{rows}\n{totals}" if rows else totals


async def list_allowed_directories(files: Root) -> str:
    """List the directories that this server can reach. A relative path starts from the first."""
    return "Allowed directories:\n" + "\n".join(map(shown, files.directories))


def _tag(is_directory: bool) -> str:
    return "[DIR]" if is_directory else "[FILE]"


def _is_directory(files: Root, entry: Entry) -> bool:
    return entry.kind == "directory" or (entry.kind == "symlink" and files.is_dir(entry.path))


def _measure(call: Call, entry: Entry) -> _Sized:
    call.checkpoint()
    if entry.kind == "directory":
        return _Sized(entry.name, True, 0)
    try:
        status = call.files.stat(entry.path)
    except OSError:
        # A link to something out of reach looks just like a link to nothing.
        return _Sized(entry.name, False, 0)
    is_directory = stat.S_ISDIR(status.st_mode)
    return _Sized(entry.name, is_directory, 0 if is_directory else status.st_size)


def _row(entry: _Sized) -> str:
    name = shown(entry.name)
    padding = " " * (30 - len(name.encode("utf-16-le")) // 2)  # JavaScript's idea of length
    size = "" if entry.is_directory else _readable(entry.size).rjust(10)
    return f"{_tag(entry.is_directory)} {name}{padding} {size}"


def _collation(name: str) -> tuple[str, str, str]:
    """Dictionary order, whatever the locale: letters decide first, then accents, then case."""
    decomposed = unicodedata.normalize("NFD", name)
    folded = decomposed.casefold().translate(_PUNCTUATION)
    letters = folded if folded.isascii() else "".join(c for c in folded if not unicodedata.combining(c))
    return letters, folded, decomposed.swapcase()


def _readable(size: int) -> str:
    if size < 1024:
        return f"{size} B"
    power = min((size.bit_length() - 1) // 10, len(_UNITS))
    hundredths = (size * 200 // 1024**power + 1) // 2  # halves round up, which format() would not do
    return f"{hundredths // 100}.{hundredths % 100:02} {_UNITS[power - 1]}"
