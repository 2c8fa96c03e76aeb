"""Passing over the files of a walk that a quick test rules out, on several cores if there are many.

Threads would wait for each other, so the workers are forks of this process, made for one walk. That gives them its
confinement. They keep only the standard streams and their channel, and are sent open directories with the names that
the walk has shown in them. So they resolve no path, decide nothing and record nothing. They answer which files to keep.

A worker ends when its channel closes. If one fails or falls silent, this process does the rest of the work itself.
"""

import collections
import functools
import gc
import itertools
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress

from safemcp.core.fs.regular_files import READ, regular
from safemcp.core.fs.walk import Entry, Level
from safemcp.core.linux.files import close_all_but
from safemcp.core.process.channel import MAX_DESCRIPTORS, Channel
from safemcp.core.process.encoding import BadMessage, Descriptor, message
from safemcp.core.process.helper import Helper, start_helper

# Is given a file's `read`, which falls short only at the end, and says whether the file is of no interest.
RulesOut = Callable[[Callable[[int], bytes]], bool]

_SMALL_WALK = 300  # entries. Up to about here, a fork costs more than it saves
_MAX_WORKERS = 4  # one walk cannot keep more of them busy
_BATCH = 128  # entries
_BATCHES_AHEAD = 8
_PATIENCE = 5.0  # seconds for one batch

_workers_in_use = threading.Lock()  # by one walk at a time, which bounds the processes and descriptors


@message
class Sift:
    """Directories, each with the names of some of its files. They are joined by slashes, which is quick to send."""

    directories: tuple[tuple[Descriptor, str], ...]


@message
class Kept:
    """The files that were not ruled out, by their place in the `Sift`."""

    places: tuple[int, ...]


def sift(entries: Iterable[Entry], rules_out: RulesOut, checkpoint: Callable[[], None]) -> Generator[Entry, None, None]:
    """The entries in their order, less the files that are ruled out. One that cannot be read is kept."""
    rest = iter(entries)
    yield from _sift_here(itertools.islice(rest, _SMALL_WALK), rules_out)
    cores = len(os.sched_getaffinity(0))
    if cores > 1 and _workers_in_use.acquire(blocking=False):
        try:
            with closing(_Workers(min(cores, _MAX_WORKERS), rules_out, checkpoint)) as workers:
                yield from workers.sift(rest)
        finally:
            _workers_in_use.release()
    yield from _sift_here(rest, rules_out)


def _sift_here(entries: Iterable[Entry], rules_out: RulesOut) -> Iterator[Entry]:
    for entry in entries:
        if entry.kind != "file" or not _is_ruled_out(rules_out, Level.of(entry).open, entry.name, entry.path):
            yield entry


def _is_ruled_out(rules_out: RulesOut, open_file: Callable[[str, str], int], name: str, path: str) -> bool:
    try:
        fd = open_file(name, path)
        file_size = regular(fd, path).st_size
        try:
            return rules_out(functools.partial(_read, fd, file_size))
        finally:
            os.close(fd)
    except OSError:
        return False


def _read(fd: int, file_size: int, wanted: int) -> bytes:
    """/proc and some FUSE mounts give less than they have. A file that comes whole is spared the second call."""
    data = os.read(fd, wanted)
    while len(data) not in (wanted, file_size) and (more := os.read(fd, wanted - len(data))):
        data += more
    return data


class _Batch:
    """The next entries of a walk, which then moves on. Their directories are held open until `close`.

    Attributes:
        error: What the walk raised after these entries.
        worker: The one that has been sent the files.
    """

    def __init__(self, walk: Iterator[Entry]) -> None:
        self.entries: list[Entry] = []
        self.error: Exception | None = None
        self.worker: Helper | None = None
        self._directories: list[tuple[Level, list[Entry]]] = []
        try:
            self._fill(walk)
        except Exception as error:
            self.error = error
        except BaseException:
            self.close()
            raise

    def _fill(self, walk: Iterator[Entry]) -> None:
        current = None
        for entry in itertools.islice(walk, _BATCH):
            if entry.kind == "file":
                with suppress(OSError):  # its directory cannot be opened any more, so it is kept untested
                    if (level := Level.of(entry)) is not current:
                        held, files = level.duplicate(os.path.dirname(entry.path)), list[Entry]()
                        self._directories.append((held, files))
                        current = level
                    held.adopt(entry)
                    files.append(entry)
            self.entries.append(entry)
            if len(self._directories) == MAX_DESCRIPTORS:
                return

    def request(self) -> Sift:
        return Sift(
            tuple((Descriptor(held.fd), "/".join([file.name for file in files])) for held, files in self._directories)
        )

    def remaining(self, kept: Kept) -> list[Entry]:
        files = [file for _, files in self._directories for file in files]
        ruled_out = set(files) - {files[place] for place in kept.places}
        return [entry for entry in self.entries if entry not in ruled_out]

    def close(self) -> None:
        for held, _ in self._directories:
            held.close()


class _Workers:
    """They take batches in turn, and are started as their first one comes."""

    def __init__(self, count: int, rules_out: RulesOut, checkpoint: Callable[[], None]) -> None:
        self._turns = itertools.cycle(range(count))
        self._rules_out = rules_out
        self._checkpoint = checkpoint
        self._started: list[Helper] = []
        self._ahead: collections.deque[_Batch] = collections.deque()
        self._failed = False

    def sift(self, walk: Iterator[Entry]) -> Iterator[Entry]:
        has_more = True
        while has_more or self._ahead:
            while has_more and len(self._ahead) < _BATCHES_AHEAD:
                self._ahead.append(batch := _Batch(walk))
                has_more = bool(batch.entries) and not batch.error
                self._send(batch)
            with closing(self._ahead.popleft()) as batch:
                kept = self._answer(batch)
                yield from batch.remaining(kept) if kept else _sift_here(batch.entries, self._rules_out)
            if batch.error:  # only now, since the caller might have stopped before it
                raise batch.error

    def _send(self, batch: _Batch) -> None:
        if self._failed or not batch.entries:
            return
        turn = next(self._turns)
        try:
            if turn == len(self._started):
                self._started.append(start_helper(functools.partial(_work, self._rules_out)))
            self._started[turn].channel.send(batch.request(), wait=False)
            batch.worker = self._started[turn]
        except OSError:
            self._give_up()

    def _answer(self, batch: _Batch) -> Kept | None:
        if self._failed or not batch.worker:
            return None
        poller = select.poll()
        poller.register(batch.worker.channel, select.POLLIN)
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            self._checkpoint()
            if poller.poll(50):
                with suppress(OSError, BadMessage):
                    if kept := batch.worker.channel.receive(Kept):
                        return kept
                break
        self._give_up()
        return None

    def _give_up(self) -> None:
        self._failed = True
        for worker in self._started:
            worker.channel.stop_sending()

    def close(self) -> None:
        self._give_up()
        for batch in self._ahead:
            batch.close()
        for worker in self._started:
            worker.channel.close()
            worker.wait(_PATIENCE)


def _work(rules_out: RulesOut, channel: Channel) -> None:
    """A worker's life. The finalizers and signal handlers that came with the fork must not run in it."""
    gc.disable()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    close_all_but([channel.fileno()])
    threading.Thread(target=_exit_on_hang_up, args=(channel,), daemon=True).start()
    # The server hears of any failure by the channel's closing, and meets it again when it does the work itself.
    with suppress(BaseException):
        while request := channel.receive(Sift):
            verdicts = []
            for directory, names in request.directories:
                open_file = functools.partial(_open_in, directory.fd)
                verdicts += [_is_ruled_out(rules_out, open_file, name, name) for name in names.split("/")]
                os.close(directory.fd)
            channel.send(Kept(tuple(place for place, ruled_out in enumerate(verdicts) if not ruled_out)))


def _open_in(directory: int, name: str, path: str) -> int:
    return os.open(name, READ | os.O_NOFOLLOW, dir_fd=directory)


def _exit_on_hang_up(channel: Channel) -> None:
    """Also in the middle of a file. A confined server may not be able to send its workers a signal."""
    poller = select.poll()
    poller.register(channel, select.POLLRDHUP)
    poller.poll()
    os._exit(0)
