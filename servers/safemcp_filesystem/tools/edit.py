"""edit_file. `Root.update` makes the change atomic, and loses none made at the same time."""

import errno
import os
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from safemcp import Call, ToolError
from safemcp_filesystem import _encoding_notes, _hard_links
from safemcp_filesystem._locating import locate
from safemcp_filesystem._names import shown
from safemcp_filesystem._results import Answer, refusal
from safemcp_filesystem._stale_writes import Expected, require_unchanged
from safemcp_filesystem.text import diff
from safemcp_filesystem.text.document import MAX_BYTES, Document
from safemcp_filesystem.text.encoding import (
    NotText,
    identify_whole,
    look_up,
)

MAX_EDITS = 1000


class Edit(BaseModel):
    model_config = ConfigDict(extra="forbid")

    oldText: str = Field(description="The text to find. It must match in exactly one place, unless replaceAll is set")
    newText: str = Field(description="The text to put in its place")
    replaceAll: bool = Field(default=False, description="Replace every match")


def edit_file(
    call: Call,
    path: str,
    edits: Annotated[list[Edit], Field(max_length=MAX_EDITS)],
    dryRun: Annotated[bool, Field(description="Return the diff without changing the file")] = False,
    expected_sha256: Expected = None,
    encoding: Annotated[
        str | None,
        Field(max_length=40, description="The file's, such as cp1252 or gbk. Guessed if left out and not UTF-8"),
    ] = None,
) -> Answer:
    """Replace pieces of a text file and return a diff. Edits apply in order; if one fails, nothing is written.

    oldText is looked for exactly, then as whole lines with indentation ignored. The file's encoding and line endings
    are kept. Works only inside the allowed directories.
    """
    named = look_up(encoding)
    located = locate(call.files, path)
    real = call.files.resolve(located)
    old = _hard_links.status(call.files, located)
    before = after = ""
    notes: list[str] = []

    def change(data: bytes) -> bytes:
        nonlocal before, after, notes
        require_unchanged(real, data, expected_sha256)
        found = identify_whole(data, named)
        notes = _encoding_notes.guessed(found)
        document = Document(data, found)
        before = document.text
        for edit in edits:
            call.checkpoint()
            document.replace(edit.oldText, edit.newText, everywhere=edit.replaceAll)
        after = document.text
        return document.encode()

    try:
        if dryRun:
            change(_read_editable(call, located))
        else:
            call.files.update(located, change, max_bytes=MAX_BYTES)
    except NotText:
        raise ToolError(
            "This is a binary file, and edit_file changes only text. Nothing was written. "
            "If it is text after all, give encoding."
        ) from None
    except ToolError as error:
        return refusal(call, error, notes)
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        raise ToolError(
            f"EFBIG: file too large, open '{shown(real)}'\n"
            f"edit_file takes files of up to {MAX_BYTES >> 20} MiB. write_file can still append to this one."
        ) from error
    if not dryRun:
        notes += _hard_links.after_write(call.files, located, old)
    elif before != after:
        notes += _hard_links.after_dry_run(old)
    return Answer(diff.report(shown(real), before, after, call.max_output), notes)


def _read_editable(call: Call, path: str) -> bytes:
    with call.files.open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_BYTES:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), path)
        return file.read(size)
