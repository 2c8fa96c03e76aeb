"""Noticing that git could not write. It often gives no reason, and can even exit with 0."""

import os
import re

from safemcp import CommandResult
from safemcp_git.boundary.discovery import Layout
from safemcp_git.boundary.interruption import Interrupted, messages

_NEARLY_FULL = 64 << 10  # bytes
_UNWRITTEN = re.compile(
    rb"^(?:error|fatal): (?:unable to write file (.+)|unable to create (?:file|symlink) (.+): .*"
    rb"|(?:cannot create directory at|unable to unlink old) '(.+)': .*)$",
    re.M,
)
_REASON = re.compile(
    rb"^(?:error|fatal): .*(No space left on device|Out of diskspace|Disk quota exceeded|File too large)", re.M
)
_UNEXPLAINED = re.compile(
    rb"^(?:error|fatal): .*(?:(?:unable to|could not|couldn't|failed to) write|stash failed)", re.M | re.I
)
_OTHER_REASON = re.compile(rb": (Permission denied|Read-only file system|File name too long|Input/output error)$", re.M)


def require_written(layout: Layout, command: str, result: CommandResult) -> None:
    """Raise if a writing command shows that a write failed."""
    said = messages(result)
    unwritten = [os.fsdecode(b"".join(names)) for names in _UNWRITTEN.findall(said)]
    reason = _REASON.search(said)
    silent = command == "stash" and result.exit_code and not result.stdout and not result.stderr
    if reason and reason[1] in (b"Disk quota exceeded", b"File too large"):
        raise Interrupted(f"Git could not write: {reason[1].decode()}.", "Free space, or raise the limit.", unwritten)
    if reason or ((unwritten or silent or _UNEXPLAINED.search(said)) and _is_full(layout)):
        raise Interrupted("The disk is full (No space left on device).", "Free some space.", unwritten)
    if unwritten:
        if other := _OTHER_REASON.search(said):
            raise Interrupted(f"Git could not write: {other[1].decode()}.", "Remove that cause.", unwritten)
        # A merge takes back some of its work, which frees the space again.
        cause = "The disk is full, or a quota or a limit on file size was reached: git does not say which."
        raise Interrupted(cause, "Free some space.", unwritten)


def _is_full(layout: Layout) -> bool:
    for path in (layout.root, layout.common_dir):
        try:
            disk = os.statvfs(path)
        except OSError:
            continue
        if (disk.f_blocks and disk.f_bavail * disk.f_frsize < _NEARLY_FULL) or (disk.f_files and not disk.f_favail):
            return True
    return False
