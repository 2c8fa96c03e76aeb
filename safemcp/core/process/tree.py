"""The processes below this one. We are their subreaper, so none can leave by detaching or by losing its parent."""

import os
import signal
import time
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

import psutil

from safemcp.core.linux.processes import has_children

_PAUSE_SECONDS = 0.001
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


class Usage(NamedTuple):
    pid: int
    threads: int
    resident: int  # bytes
    seconds: float  # of processor time, its reaped children's included


class _Watched(NamedTuple):
    program: int
    session: int


_watched: _Watched | None = None


def children_of(pid: int) -> list[int]:
    """Read directly: psutil finds children by reading every process of the host, and this is on each command's path."""
    if not _KERNEL_LISTS_CHILDREN:
        with suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children()]
        return []
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as listing:
                children += map(int, listing.readall().split())
    return children


def watch_over(program: int, session: int) -> None:
    """From now on, that process and those below it count as our descendants. Its session holds strangers too."""
    global _watched
    _watched = _Watched(program, session)


def descendants() -> list[int]:
    found = [_watched.program] if _watched else children_of(os.getpid())
    for pid in found:
        found += children_of(pid)
    return list(dict.fromkeys(found))


def is_descendant(pid: int) -> bool:
    """Of a process or of a thread."""
    top = _watched.program if _watched else os.getpid()
    if _watched and os.path.exists(f"/proc/{top}/task/{pid}"):
        return True
    with suppress(psutil.Error, ValueError):
        while pid := psutil.Process(pid).ppid():
            if pid == top:
                return True
    return False


def is_own_group(group: int) -> bool:
    """A group lies within one session, and a session that a descendant made holds no stranger."""
    for pid in descendants():
        with suppress(ProcessLookupError):
            if os.getpgid(pid) == group:
                among_strangers = _watched and os.getsid(pid) == _watched.session
                return not among_strangers or is_descendant(group)
    return False


def usage() -> list[Usage]:
    """Of each descendant."""
    found = []
    for pid in descendants():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            with process.oneshot():
                times = process.cpu_times()
                seconds = times.user + times.system + times.children_user + times.children_system
                found.append(Usage(pid, process.num_threads(), process.memory_info().rss, seconds))
    return found


def proportional_size(process: Usage) -> int:
    """Its share of memory, counting pages that it shares with others only in part. This is slow to read."""
    with suppress(psutil.Error):
        return int(psutil.Process(process.pid).memory_full_info().pss)
    return process.resident


def tasks_of_user(uid: int) -> int:
    """Processes and threads, on the whole host."""
    everyone = (process.info for process in psutil.process_iter(["uids", "num_threads"]))
    return sum(each["num_threads"] or 0 for each in everyone if each["uids"] and each["uids"].real == uid)


def kill_all(spare: Container[int] = ()) -> None:
    """Kill and reap every child, and so every orphan that falls to us. An unreaped child's id cannot be reused."""
    while has_children() and (children := [pid for pid in children_of(os.getpid()) if pid not in spare]):
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        # Without blocking: a child that is being traced cannot be reaped until its tracer has been killed too.
        if not [pid for pid in children if os.waitpid(pid, os.WNOHANG)[0]]:
            time.sleep(_PAUSE_SECONDS)
