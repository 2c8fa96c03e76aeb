"""Opening regular files only. Being inside a grant does not make a FIFO or a device safe to read."""

import errno
import io
import os
import stat

from safemcp.core.errors import AccessDenied
from safemcp.core.fs.anchors import failure
from safemcp.core.text import printable

# Without O_NONBLOCK, opening a FIFO waits for a writer. It has no effect on a regular file.
READ = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOCTTY", 0)


def special(path: str) -> AccessDenied:
    reason = f"not a regular file: {printable(path)}"
    return AccessDenied(
        "special-file",
        reason,
        "Pipes, sockets and devices are never read or written.",
        resource=path,
        rule="special file",
    )


def require_regular(status: os.stat_result, path: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise failure(errno.EISDIR, path)
    if not stat.S_ISREG(status.st_mode):
        raise special(path)


def regular(fd: int, path: str) -> os.stat_result:
    """The status of a regular file. Anything else is closed and refused."""
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            require_regular(status, path)
    except OSError:
        os.close(fd)
        raise
    return status


def reader(fd: int, path: str) -> io.BufferedReader:
    regular(fd, path)
    return io.BufferedReader(io.FileIO(fd))
