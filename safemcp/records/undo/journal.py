"""Where one principal's changes are kept, out of the tools' reach, and for how long."""

import fcntl
import functools
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safemcp.config.state import P, guarding, state_directory
from safemcp.core.errors import PolicyError
from safemcp.core.linux.files import closing
from safemcp.core.policy.principals import directory_name
from safemcp.records.undo.change import Change, Header, Writer

MAX_DAYS = 14
MAX_CHANGES = 1000
MAX_TOTAL_BYTES = 2 << 30

_DAY = 24 * 60 * 60
_MOVE_IT = "Set XDG_STATE_HOME to a writable directory outside the grants, or go without --undo."


def guarding_journals(policy: P) -> P:
    """The policy, denying and sealing the journals if a grant holds them. Those of other servers count too."""
    top = state_directory("undo")
    if top is None or not (policy.undo or os.path.isdir(top)):
        return policy
    return guarding(policy, top, "the undo journal")


class Journal:
    """Any number of processes may share one."""

    def __init__(self, principal: str) -> None:
        top = state_directory("undo")
        if top is None:
            raise PolicyError("undo-journal", "There is no home directory for the undo journal.", _MOVE_IT)
        self.directory = Path(top, directory_name(principal))
        self._measure_once = functools.lru_cache(2 * MAX_CHANGES)(self._measure_if_finished)

    def create(self) -> None:
        """Do this before confining. Raises PolicyError."""
        try:
            os.makedirs(self.directory.parent, 0o700, exist_ok=True)
            self.directory.mkdir(0o700, exist_ok=True)
        except OSError as error:
            reason = f"Cannot make the undo journal {self.directory}: {error.strerror}."
            raise PolicyError("undo-journal", reason, _MOVE_IT) from None
        self.prune()

    def _ids(self) -> list[int]:
        try:
            names = os.listdir(self.directory)
        except FileNotFoundError:
            return []
        return sorted((int(name) for name in names if name.isascii() and name.isdigit()), reverse=True)

    def change(self, id: int) -> Change:
        return Change(self.directory / str(id))

    def changes(self) -> Iterator[Change]:
        """The newest first."""
        return map(self.change, self._ids())

    def begin(self, header: Header) -> tuple[Change, Writer]:
        for id in itertools.count(max(self._ids(), default=0) + 1):
            change = self.change(id)
            with suppress(FileExistsError):
                change.directory.mkdir(0o700)
                break
        try:
            return change, Writer(change.directory, header)
        except OSError:
            self.remove(change)
            raise

    def remove(self, change: Change) -> None:
        shutil.rmtree(change.directory, ignore_errors=True)

    def prune(self) -> None:
        """Remove the oldest changes until the bounds hold."""
        total, oldest = 0, time.time() - MAX_DAYS * _DAY
        for count, id in enumerate(self._ids(), 1):
            with suppress(OSError):  # another process is at it too
                version = os.stat(f"{self.directory}/{id}").st_mtime_ns
                written, size = self._measure_once(id, version) or self.change(id).time_and_size()
                total += size
                is_beyond = written < oldest or count > MAX_CHANGES or total > MAX_TOTAL_BYTES
                if is_beyond and not (change := self.change(id)).running():
                    self.remove(change)

    def _measure_if_finished(self, id: int, version: int) -> tuple[float, int] | None:
        """A finished change only gains and loses marks, and that gives its directory a new mtime, its `version`."""
        change = self.change(id)
        return change.time_and_size() if change.finished else None

    @contextmanager
    def one_undo_at_a_time(self) -> Iterator[None]:
        with closing(os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)) as fd:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
