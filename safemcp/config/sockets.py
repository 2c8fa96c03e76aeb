"""Unix sockets among the grants. Connecting changes no file, so one is a read grant, whichever way it is given."""

import os
import stat


def is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False
