"""A file's SHA-256, and writes that happen only while the file still has the one that the caller saw."""

import errno
import hashlib
import os
from typing import Annotated

from pydantic import AfterValidator, Field

from safemcp import Call, ToolError
from safemcp_filesystem._names import shown
from safemcp_filesystem.text.document import MAX_BYTES

Expected = Annotated[
    Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)] | None,
    Field(description="Refuse unless the file still has this SHA-256, as from sha256sum or get_file_info"),
]


def sha256_of(call: Call, path: str) -> str:
    digest = hashlib.sha256()
    with call.files.open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while chunk := file.read(1 << 20):
            digest.update(chunk)
            call.progress(file.tell(), size)
    return digest.hexdigest()


def require_unchanged(path: str, data: bytes, expected: str | None) -> None:
    if expected:
        _compare(path, hashlib.sha256(data).hexdigest(), expected)


def _compare(path: str, current: str, expected: str) -> None:
    if current != expected:
        raise ToolError(
            f"Stale write refused: '{shown(path)}' has sha256 {current}, not {expected}. Nothing was written.\n"
            "Read the file again, and base the change on what it holds now."
        )


def write_if_unchanged(call: Call, path: str, data: bytes, expected: str, *, append: bool) -> None:
    def change(old: bytes) -> bytes:
        require_unchanged(path, old, expected)
        return old + data if append else data

    try:
        call.files.update(path, change, max_bytes=MAX_BYTES)
    except FileNotFoundError as error:
        raise ToolError(
            f"Stale write refused: '{shown(path)}' does not exist. Nothing was written.\n"
            "To create it, leave out expected_sha256."
        ) from error
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        _write_large(call, path, data, expected, append=append)


def _write_large(call: Call, path: str, data: bytes, expected: str, *, append: bool) -> None:
    """`update` would hold the file in memory. An append makes the same last check: that nothing changed meanwhile."""
    try:
        with call.files.open(path, "ab") as draft:
            _compare(path, sha256_of(call, path), expected)
            if not append:
                draft.seek(0)
                draft.truncate()
            draft.write(data)
    except OSError as error:
        if error.errno == errno.EBUSY:
            _compare(path, sha256_of(call, path), expected)
        raise
