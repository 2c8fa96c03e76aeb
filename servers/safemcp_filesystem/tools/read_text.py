"""read_text_file and read_multiple_files."""

import errno
import os
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from safemcp import Call, ToolError
from safemcp_filesystem import _encoding_notes
from safemcp_filesystem._locating import Locator, locate
from safemcp_filesystem._paging import NOTICE_ROOM
from safemcp_filesystem._results import Answer, describe, refusal
from safemcp_filesystem.text.encoding import UTF8, Encoding, Named, displayable, look_up, plain
from safemcp_filesystem.text.line_ranges import WHOLE, Selection, TextFile

MAX_PATHS = 1000
_MAX_INLINE_BYTES = 4 << 20  # however large --max-output is, the event loop reads no more than this
_LEAST_ITEM = 400  # bytes; with less room than this, a file is left for the next call
_SEPARATOR = "\n---\n"


@dataclass(frozen=True)
class _Text:
    """What was read of one file, or the error that came of trying once its encoding was known."""

    text: str | ToolError
    encoding: Encoding = UTF8
    is_damaged: bool = False


async def read_text_file(
    call: Call,
    path: str,
    head: Annotated[int | None, Field(ge=0, description="Return only this many lines from the start")] = None,
    tail: Annotated[int | None, Field(ge=0, description="Return only this many lines from the end")] = None,
    offset: Annotated[int | None, Field(ge=0, description="The first line to return, counted from 1")] = None,
    limit: Annotated[int | None, Field(ge=0, description="The most lines to return, starting at offset")] = None,
    lineNumbers: Annotated[bool, Field(description="Put its number and a tab before each line")] = False,
    skipBytes: Annotated[int, Field(ge=0, description="Resume inside a very long line, as a cut result says")] = 0,
    encoding: Annotated[
        str | None, Field(max_length=40, description="Such as cp1252 or gbk. Guessed if left out and not UTF-8")
    ] = None,
) -> str | Answer:
    """Read a text file, whole or in part: head, tail, or offset and limit.

    A long result is cut, and its last line gives the arguments that fetch the rest. For images, audio and other
    binary files use read_media_file. Works only inside the allowed directories.
    """
    if head and tail:
        raise ToolError("Cannot specify both head and tail parameters simultaneously")
    if (head or tail) and (offset or limit):
        raise ToolError("Cannot combine head or tail with offset or limit. Use offset and limit alone for a range.")
    named = look_up(encoding)
    wanted = WHOLE
    if head or tail or offset or limit or lineNumbers or skipBytes:
        wanted = Selection(
            offset=offset or 0, limit=head or limit or 0, tail=tail or 0, skip_bytes=skipBytes, numbered=lineNumbers
        )
    elif path.isascii() and not named:
        # The usual read is quicker than a change of thread, so it is tried on the event loop. Whatever may list a
        # directory is not: a name with accents, or the suggestion for a missing one.
        try:
            text = _read_plain(call, locate(call.files, path), min(call.max_output, _MAX_INLINE_BYTES))
        except FileNotFoundError:
            text = None
        if text is not None:
            return text
    found = await call.run_sync(_read, call, Locator(call.files), path, wanted, named, call.max_output)
    notes = _encoding_notes.guessed(found.encoding)
    if isinstance(found.text, ToolError):
        return refusal(call, found.text, notes)
    if found.is_damaged:
        notes.append(_encoding_notes.damaged(found.encoding.codec))
    return Answer(found.text, notes)


def read_multiple_files(
    call: Call,
    paths: Annotated[list[str], Field(min_length=1, max_length=MAX_PATHS, description="The files to read")],
    encoding: Annotated[
        str | None, Field(max_length=40, description="The encoding of those that are not UTF-8. Guessed if left out")
    ] = None,
) -> Answer:
    """Read several text files in one call. Each is headed by its path; one that fails does not stop the others.

    The files share one output limit. Works only inside the allowed directories.
    """
    named = look_up(encoding, many_files=True)
    locator = Locator(call.files)
    items: list[str] = []
    guesses: dict[str, str] = {}
    damaged: dict[str, list[str]] = {}
    room = call.max_output - NOTICE_ROOM
    for index, path in enumerate(paths):
        call.checkpoint()
        label = displayable(path)
        if items and room < len(label.encode()) + _LEAST_ITEM:
            items.append(f"[Cut to fit the output limit. For the rest, call again without the first {index} paths.]")
            break
        frame = len(f"{label}:\n\n".encode())
        try:
            found = _read(call, locator, path, WHOLE, named, max(room - frame, 0))
        except (OSError, ToolError) as error:
            found = _Text(ToolError(describe(error)))
        if found.encoding.basis == "guess":
            guesses[label] = found.encoding.codec
        if found.is_damaged:
            damaged.setdefault(found.encoding.codec, []).append(label)
        item = _item(label, found.text)
        items.append(item)
        room -= len(item.encode()) + len(_SEPARATOR)
    notes = _encoding_notes.guessed_for_files(guesses)
    notes += [_encoding_notes.damaged(codec, _encoding_notes.listed(labels)) for codec, labels in damaged.items()]
    return Answer(_SEPARATOR.join(items), notes)


def _item(label: str, text: str | ToolError) -> str:
    if isinstance(text, ToolError):
        return f"{label}: Error - {text}"
    return f"{label}:\n{text}\n"


def _read_plain(call: Call, path: str, room: int) -> str | None:
    """The text of a UTF-8 file that fits. None for any other file."""
    with call.files.open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > room:
            return None
        data = os.read(file.fileno(), size + 1)
    return plain(data) if len(data) == size else None


def _read(call: Call, locator: Locator, given: str, wanted: Selection, named: Named | None, room: int) -> _Text:
    path = locator.locate(given)
    try:
        if wanted is WHOLE and not named and (text := _read_plain(call, path, room)) is not None:
            return _Text(text)
        with call.files.open(path, "rb") as file:
            lines = TextFile(file.fileno(), call.progress, named)
            try:
                return _Text(lines.read(wanted, room), lines.encoding, lines.is_damaged)
            except ToolError as error:
                return _Text(error, lines.encoding)
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise ToolError(describe(error, locator=locator)) from error
        raise
