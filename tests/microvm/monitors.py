from contextlib import suppress

import psutil


def monitors(pid=None):
    """The qemu processes below that process, or below this one."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith("qemu"):
                found.append(process)
    return found
