"""write_file. `Root` makes the change atomic and decides whether it is allowed."""

from typing import Annotated

from pydantic import Field

from safemcp import Call, ToolError
from safemcp_filesystem import _encoding_notes, _hard_links
from safemcp_filesystem._locating import Locator
from safemcp_filesystem._names import echoed
from safemcp_filesystem._results import Answer, describe, refusal
from safemcp_filesystem._stale_writes import Expected, write_if_unchanged
from safemcp_filesystem.text.document import MAX_BYTES
from safemcp_filesystem.text.encoding import (
    UTF8,
    Encoding,
    Named,
    NotText,
    encode,
    encode_file,
    look_up,
)
from safemcp_filesystem.text.line_ranges import TextFile


def write_file(
    call: Call,
    path: str,
    content: str,
    append: Annotated[bool, Field(description="Add to the end of the file, in the encoding that it has")] = False,
    expected_sha256: Expected = None,
    encoding: Annotated[
        str | None,
        Field(max_length=40, description="Such as cp1252 or utf-16. By default UTF-8, or for append the file's own"),
    ] = None,
) -> Answer:
    """Create a file, or replace one without warning; or append to one.

    The parent directory must exist. To change part of a file use edit_file. Works only inside the allowed directories.
    """
    named = look_up(encoding)
    target = Locator(call.files).locate_with_ending(path)
    call.require("write", target)  # before the old file is looked at, so that a denial is about the write
    old = _hard_links.status(call.files, target)
    is_empty = old is None or old.st_size == 0
    if append and not is_empty:
        existing = _encoding_to_append_in(call, target, named)
        notes = _encoding_notes.guessed(existing)
        try:
            data = encode(content, existing.codec)
        except ToolError as error:
            return refusal(call, error, notes)
    else:
        existing = UTF8 if is_empty else _encoding_to_replace(call, target)
        data = encode_file(content, named, existing)
        notes = [] if named else _encoding_notes.converted(existing, data)
    if expected_sha256:
        write_if_unchanged(call, target, data, expected_sha256, append=append)
    else:
        try:
            call.files.write_bytes(target, data, append=append)
        except FileNotFoundError as error:
            raise ToolError(f"{describe(error)}\nIts directory is missing: make it with create_directory.") from error
    notes += _hard_links.after_write(call.files, target, old)
    verb = "appended" if append else "wrote"
    return Answer(f"Successfully {verb} to {echoed(path)}", notes)


def _encoding_to_append_in(call: Call, path: str, named: Named | None) -> Encoding:
    with call.files.open(path, "rb") as file:
        try:
            text = TextFile(file.fileno(), call.progress, named)
        except NotText:
            raise ToolError(
                "This is a binary file, and text appended to it would damage it. Nothing was written. "
                "If it is text after all, give encoding."
            ) from None
        text.check_encoding()
    return text.encoding


def _encoding_to_replace(call: Call, path: str) -> Encoding:
    """UTF-8 for a file that is binary or unreadable, of which there is nothing to keep or to report."""
    try:
        with call.files.open(path, "rb") as file:
            text = TextFile(file.fileno(), call.progress)
            text.check_encoding(MAX_BYTES)  # no message can bring more than that back
    except (OSError, NotText):
        return UTF8
    return text.encoding
