import time
from contextlib import suppress

import psutil


def eventually(condition, seconds=30):
    """Wait for something that must happen. The bound only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def started_with(argument):
    """Our descendants that have this argument, each parent before its children."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # a spare helper may end at any moment
            if argument in process.cmdline():
                found.append(process)
    return found
