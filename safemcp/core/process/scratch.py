"""Removing a directory that a hostile process has had to itself, at any depth and with any modes."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from safemcp.core.fs.anchors import open_exactly
from safemcp.core.linux.files import closing


def remove_scratch(path: str) -> None:
    """`path` is real. It may lie in a grant, so if a command has put a link on the way, nothing is removed."""
    above, own_name = os.path.split(path)
    with suppress(OSError), closing(open_exactly(above)) as parent, _unlocked(own_name, parent) as top:
        # Each directory is moved to the top before it is emptied, so no depth needs a stack or a long path.
        pending = ["."]
        while pending:
            name = pending.pop()
            with suppress(OSError), _unlocked(name, top) as directory:
                for child in os.listdir(directory):
                    with suppress(OSError):
                        pending += _unlink_or_lift(child, directory, top)
                os.rmdir(name, dir_fd=top)
        os.rmdir(own_name, dir_fd=parent)


def _unlink_or_lift(name: str, directory: int, top: int) -> list[str]:
    """Returns the name that a directory now has in `top`."""
    try:
        os.unlink(name, dir_fd=directory)
    except IsADirectoryError:
        lifted = os.urandom(8).hex()
        with _unlocked(name, directory):
            os.rename(name, lifted, src_dir_fd=directory, dst_dir_fd=top)
        return [lifted]
    return []


@contextmanager
def _unlocked(name: str, parent: int) -> Iterator[int]:
    """Open a directory, never a link, whatever its mode. Go's module cache, for one, is read-only."""
    with closing(os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)) as handle:
        if os.fstat(handle).st_mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(f"/proc/self/fd/{handle}", stat.S_IRWXU)
        with closing(os.open(".", os.O_RDONLY, dir_fd=handle)) as fd:
            yield fd
