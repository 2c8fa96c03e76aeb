"""Appending to an audit log that other servers append to as well. Each takes the lock, catches up, and then writes."""

import errno
import fcntl
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from safemcp.core.errors import PolicyError
from safemcp.core.fs.replacement import sync_directory
from safemcp.core.linux.constants import FLOCK
from safemcp.records.chain import MAX_LINE, OPENING, START, Broken, Entry, ends_with, seal, unseal

_PATIENCE = 5.0
_TAIL = 80  # enough for a line's hash and its ending


def _sync_name(path: str) -> None:
    """Syncing a new file's lines is no use if a power cut can take its name."""
    directory = os.open(os.path.dirname(os.path.realpath(path)), os.O_PATH)
    try:
        sync_directory(directory)
    finally:
        os.close(directory)


class Log:
    """`replay` hears each entry about an operation that we did not write ourselves. One thread at a time."""

    def __init__(self, path: str, replay: Callable[[Entry], None]) -> None:
        self._replay = replay
        self._end, self._prev = 0, START
        try:
            self.fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
            if not stat.S_ISREG(os.fstat(self.fd).st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            with self.locked():
                if not self._end:
                    _sync_name(path)
        except OSError as error:
            reason = f"Cannot use the audit log {path}: {error.strerror}."
            raise PolicyError("bad-audit-log", reason, "Name another file, or move this one away.") from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise OSError(errno.EBUSY, "another process keeps it locked") from None
                time.sleep(0.0005)
        try:
            status = os.fstat(self.fd)
            if not status.st_nlink:
                raise OSError(errno.ENOENT, "it was deleted")
            # Rotation may have emptied it, and another server may have filled it again since, to any size.
            if self._end and not ends_with(os.pread(self.fd, _TAIL, max(self._end - _TAIL, 0)), self._prev):
                self._end, self._prev = 0, START
            if status.st_size != self._end:
                self._catch_up()
            yield
        finally:
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def _catch_up(self) -> None:
        end, prev = self._end, self._prev
        last = torn = b""
        try:
            with open(self.fd, "rb", closefd=False) as file:
                file.seek(end)
                while line := file.readline(MAX_LINE):
                    if not line.endswith(b"\n"):
                        torn = line
                        break
                    end, last = end + len(line), line
                    # Skipping a damaged record could let its operation run twice.
                    if b'"operation":' in line:
                        self._replay(unseal(line))
            prev = unseal(last)["hash"] if last else prev
            if torn and (len(torn) == MAX_LINE or not (end or torn.startswith(OPENING[: len(torn)]))):
                raise Broken("it is not an audit log's line")
        except Broken as broken:
            raise OSError(errno.EBADMSG, f"a line is broken ({broken}); `safemcp log verify` finds it") from None
        self._end, self._prev = end, prev
        if torn:
            self._recover(torn)

    def _recover(self, torn: bytes) -> None:
        try:
            unseal(torn)
        except Broken:
            # Every line stays JSON, and the fragment is kept inside the one that replaces it.
            os.ftruncate(self.fd, self._end)
            self.append({"event": "recovery", "torn": torn[: MAX_LINE // 8].decode("latin-1")})
        else:
            os.write(self.fd, b"\n")
            self._catch_up()

    def append(self, entry: Entry, *, durable: bool = False) -> None:
        """Call it while locked."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        line, digest = seal({"time": now, **entry}, self._prev)
        if len(line) >= MAX_LINE:
            raise OSError(errno.EFBIG, "the entry is too long")
        try:
            if os.write(self.fd, line) < len(line):
                raise OSError(errno.ENOSPC, "it is full")
            if durable:
                os.fdatasync(self.fd)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self.fd, self._end)
            raise
        self._end, self._prev = self._end + len(line), digest

    def hold(self, name: str, held: bool) -> bool:
        """Tell other servers that we are at work on `name`, by a lock that dies with us. False if one of them is."""
        offset = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        request = FLOCK.pack(fcntl.F_WRLCK if held else fcntl.F_UNLCK, os.SEEK_SET, offset, 1, 0)
        try:
            fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, request)
        except BlockingIOError:
            return False
        return True
