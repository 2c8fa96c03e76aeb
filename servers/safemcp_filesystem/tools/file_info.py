"""get_file_info."""

import stat
import time
from typing import Annotated

from pydantic import Field

from safemcp import Call
from safemcp_filesystem._locating import locate
from safemcp_filesystem._stale_writes import sha256_of


def get_file_info(
    call: Call,
    path: str,
    sha256: Annotated[bool, Field(description="Also give a file's SHA-256, for expected_sha256")] = False,
) -> str:
    """Give the size, times, type and permissions of a file or directory. A link is followed."""
    files = call.files
    path = locate(files, path)
    status = files.stat(path)
    facts = {
        "size": status.st_size,
        "created": _date(files.birthtime(path)),
        "modified": _date(status.st_mtime),
        "accessed": _date(status.st_atime),
        "isDirectory": str(stat.S_ISDIR(status.st_mode)).lower(),
        "isFile": str(stat.S_ISREG(status.st_mode)).lower(),
        "permissions": f"{status.st_mode & 0o777:03o}",
    }
    if sha256 and stat.S_ISREG(status.st_mode):
        facts["sha256"] = sha256_of(call, path)
    return "\n".join(f"{key}: {value}" for key, value in facts.items())


def _date(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    try:
        local = time.localtime(round(seconds, 3))
    except (OverflowError, OSError):
        return f"{seconds:.0f} seconds from 1970"
    zone = "Coordinated Universal Time" if local.tm_zone == "UTC" else local.tm_zone
    return f"{time.strftime('%a %b %d %Y %H:%M:%S GMT%z', local)} ({zone})"
