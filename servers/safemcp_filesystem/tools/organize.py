"""The tools that change names and not content: create_directory, move_file, copy_file and delete_path."""

import errno
import os
from typing import Annotated

from pydantic import Field

from safemcp import Call, ToolError
from safemcp_filesystem import _hard_links
from safemcp_filesystem._locating import Locator, locate
from safemcp_filesystem._names import echoed, shown, unshown
from safemcp_filesystem._results import Answer


def create_directory(call: Call, path: str) -> str:
    """Create a directory and any missing parents. It is no error if it exists.

    Works only inside the allowed directories.
    """
    call.files.mkdir(locate(call.files, path), parents=True, exist_ok=True)
    return f"Successfully created directory {echoed(path)}"


def move_file(call: Call, source: str, destination: str) -> Answer:
    """Move or rename a file, directory or symbolic link. Fails if the destination exists.

    The destination is the full new path, and its parent must exist. Works only inside the allowed directories.
    """
    locator = Locator(call.files)
    origin, target = locator.locate_with_ending(source), locator.locate_with_ending(destination)
    if origin.rstrip("/") == target.rstrip("/"):  # perhaps a rename from one Unicode form of the name to another
        name_as_typed = os.path.basename(unshown(destination.rstrip("/")))
        target = os.path.join(os.path.dirname(target.rstrip("/")), name_as_typed)
    old = _hard_links.status(call.files, origin, follow_symlinks=False)
    try:
        call.files.rename(origin, target)
    except FileExistsError as error:
        raise _occupied(error, target) from error
    notes = _hard_links.after_move(call.files, target, old)
    return Answer(f"Successfully moved {echoed(source)} to {echoed(destination)}", notes)


def copy_file(call: Call, source: str, destination: str) -> str:
    """Copy a file, or a directory with everything in it. Fails if the destination exists.

    The destination is the full new path, and its parent must exist. Works only inside the allowed directories.
    """
    locator = Locator(call.files)
    origin, target = locator.locate_with_ending(source), locator.locate_with_ending(destination)
    try:
        call.files.copy(origin, target)
    except FileExistsError as error:
        raise _occupied(error, target) from error
    return f"Successfully copied {echoed(source)} to {echoed(destination)}"


def delete_path(
    call: Call,
    path: str,
    recursive: Annotated[bool, Field(description="Also delete a directory that is not empty")] = False,
) -> str:
    """Delete a file, a symbolic link (not its target) or a directory, for good.

    Works only inside the allowed directories.
    """
    located = Locator(call.files).locate_with_ending(path)
    try:
        call.files.remove(located, recursive=recursive)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY or recursive:
            raise
        raise ToolError(
            f"ENOTEMPTY: directory not empty, rmdir '{shown(located)}'\nSet recursive to delete it with its contents."
        ) from error
    return f"Successfully deleted {echoed(path)}"


def _occupied(error: FileExistsError, target: str) -> ToolError:
    return ToolError(f"Destination already exists: {shown(error.filename or target)}")
