"""Putting changes in one order.

Within a process, whoever changes a name claims its real path, and with it everything below. Claims that overlap take
turns in order of arrival. No caller's code runs under a claim and no thread holds two, so they cannot deadlock.

Between processes there is only a lock on one directory, held for a comparison and one system call.
"""

import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from safemcp.core.fs.resolver import DIRECTORY, Place, Resolver
from safemcp.core.policy.paths import within

_CHECKPOINT_SECONDS = 0.1
_LOCK_RETRIES = 1000
_LOCK_PAUSE_SECONDS = 0.001


@dataclass(eq=False)
class _Claim:
    paths: list[str]
    done: threading.Event = field(default_factory=threading.Event)

    def overlaps(self, other: "_Claim") -> bool:
        return any(within(ours, theirs) or within(theirs, ours) for ours in self.paths for theirs in other.paths)


_claims: list[_Claim] = []
_queues: weakref.WeakValueDictionary[str, threading.Semaphore] = weakref.WeakValueDictionary()
_guard = threading.Lock()


@contextmanager
def claim(resolver: Resolver, *places: Place) -> Iterator[None]:
    """No other thread changes these places, or a name above or below them, until the block ends."""
    ours = _Claim([place.path for place in places])
    with _guard:
        earlier = [other for other in _claims if ours.overlaps(other)]
        _claims.append(ours)
    try:
        for other in earlier:
            while not other.done.wait(_CHECKPOINT_SECONDS):
                resolver.checkpoint()
        # A directory above may have been moved since the place was opened, to where other rules and claims apply.
        for place in places:
            resolver.require_unmoved(place)
        yield
    finally:
        with _guard:
            _claims.remove(ours)
        ours.done.set()


@contextmanager
def queue_writes(path: str, checkpoint: Callable[[], None]) -> Iterator[None]:
    """Queues this process's updates of one file, which would otherwise keep making each other start again."""
    with _guard:
        queue = _queues.setdefault(path, threading.Semaphore())
    while not queue.acquire(timeout=_CHECKPOINT_SECONDS):
        checkpoint()
    try:
        yield
    finally:
        queue.release()


@contextmanager
def lock_directory(directory: int, *, wait: bool = True) -> Iterator[bool]:
    """Makes the block one step for other safemcp processes, and says whether it is.

    Any program can hold this lock, so after a second the block runs without it.
    """
    try:
        fd = os.open(".", DIRECTORY, dir_fd=directory)
    except PermissionError:
        yield False
        return
    try:
        yield _lock(fd, _LOCK_RETRIES if wait else 0)
    finally:
        os.close(fd)


def _lock(fd: int, retries: int) -> bool:
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if retries == 0:
                return False
            retries -= 1
            time.sleep(_LOCK_PAUSE_SECONDS)
        except OSError:
            return False  # NFS cannot lock a directory
        else:
            return True
