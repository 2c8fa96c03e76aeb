"""One change on disk: the only module that knows the journal's format."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safemcp.core.errors import SafeMCPError
from safemcp.records.undo.states import State, TooLarge, chunks, digest

VERSION = 1
MAX_BYTES = 512 << 20

_LOG = "log.jsonl"
_CONTENTS = "contents"
_END = "end.json"
_UNDOING = "undoing"
_UNDONE = "undone"


class Header(NamedTuple):
    """`time` is in seconds. `path` is the first that was to change, and `undoes` the change that this takes back."""

    tool: str
    time: float
    path: str
    undoes: int | None


@dataclass
class Log:
    """What was known before the changes were made.

    Attributes:
        before: The state of each path before its first change.
        trees: Paths that are known whole: a name below one that `before` lacks did not exist.
        git: Each `.git` in which something was to change.
        unrecorded: Why this change cannot be undone, if the recording was given up.
    """

    before: dict[str, State] = field(default_factory=dict)
    trees: set[str] = field(default_factory=set)
    git: set[str] = field(default_factory=set)
    unrecorded: str | None = None


def _fields(state: State) -> dict[str, Any]:
    return {name: value for name, value in state._asdict().items() if value}


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class _Appender:
    """A new file. An addition that fails is overwritten by the next."""

    def __init__(self, path: Path) -> None:
        self.fd = _private(str(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self.size = 0

    def add(self, data: bytes) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self.fd, data[done:], self.size + done)
        self.size += done

    def cut(self, size: int) -> None:
        os.ftruncate(self.fd, size)
        self.size = size


class Writer:
    """Fills a new change's directory. Each addition is in the kernel's hands, and in `log`, once it returns."""

    def __init__(self, directory: Path, header: Header) -> None:
        self.log = Log()
        with ExitStack() as stack:
            self._lines = _Appender(directory / _LOG)
            stack.callback(os.close, self._lines.fd)
            fcntl.flock(self._lines.fd, fcntl.LOCK_EX)  # says that the change is running, until this process ends
            self._contents = _Appender(directory / _CONTENTS)
            stack.callback(os.close, self._contents.fd)
            self._line({"version": VERSION, **header._asdict()})
            self._header_size = self._lines.size
            self.close = stack.pop_all().close

    def _line(self, entry: Mapping[str, Any]) -> None:
        self._lines.add(json.dumps(entry, separators=(",", ":")).encode() + b"\n")

    def _require_room(self, size: int) -> None:
        if self._lines.size + self._contents.size + size > MAX_BYTES:
            raise TooLarge

    def copy(self, fd: int, state: State) -> State:
        """Save an open file's content. Returns the state that finds it again."""
        self._require_room(state.size)
        start = self._contents.size

        def copied() -> Iterator[bytes]:
            for chunk in chunks(fd, 0, state.size):
                self._contents.add(chunk)
                yield chunk

        try:
            content = digest(copied())
        except OSError:
            self._contents.cut(start)
            raise
        return state._replace(content=content, offset=start, size=self._contents.size - start)

    def before(self, path: str, state: State) -> None:
        self._require_room(0)
        self._line({"before": path, "state": _fields(state)})
        self.log.before[path] = state

    def tree(self, path: str) -> None:
        self._line({"tree": path})
        self.log.trees.add(path)

    def git(self, path: str) -> None:
        self._require_room(0)
        self._line({"git": path})
        self.log.git.add(path)

    def give_up(self, reason: str) -> None:
        """Half a change is of no use, so what was saved is freed."""
        self.log = Log(unrecorded=reason)
        self._lines.cut(self._header_size)
        self._contents.cut(0)
        self._line({"unrecorded": reason})

    def beat(self) -> None:
        """By the kernel's clock for files, which ctimes are compared with."""
        os.utime(self._lines.fd)


class Change:
    """A change's directory, which another process may be writing or removing."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.id = int(directory.name)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self.damaged() from None

    def damaged(self) -> SafeMCPError:
        reason = f"The record of change {self.id} is damaged, so it cannot be undone."
        return SafeMCPError("undo-damaged", reason, f"Remove {self.directory} to forget it.")

    def header(self) -> Header | None:
        """None if it is not written yet, or the change is gone."""
        try:
            with open(self.directory / _LOG, "rb") as file:
                line = file.readline()
        except FileNotFoundError:
            return None
        if not line.endswith(b"\n"):
            return None
        with self._reading():
            entry = json.loads(line)
            if entry["version"] != VERSION:
                reason = f"Change {self.id} is in version {entry['version']} of the journal, and this reads {VERSION}."
                raise SafeMCPError("undo-version", reason, "Upgrade safemcp.")
            return Header(entry["tool"], entry["time"], entry["path"], entry["undoes"])

    def log(self) -> Log:
        log = Log()
        # What follows the last line end was cut off, so its effect never happened.
        lines = (self.directory / _LOG).read_bytes().split(b"\n")[1:-1]
        with self._reading():
            for entry in map(json.loads, lines):
                if "before" in entry:
                    log.before[entry["before"]] = State(**entry["state"])
                elif "tree" in entry:
                    log.trees.add(entry["tree"])
                elif "git" in entry:
                    log.git.add(entry["git"])
                else:
                    log.unrecorded = entry["unrecorded"]
        return log

    def after(self) -> dict[str, State] | None:
        """The states that it left, or None if they were never taken."""
        try:
            text = (self.directory / _END).read_bytes()
        except FileNotFoundError:
            return None
        with self._reading():
            return {path: State(**state) for path, state in json.loads(text).items()}

    def set_after(self, after: Mapping[str, State]) -> None:
        draft = self.directory / f"{_END}.new"
        try:
            with open(draft, "w", opener=_private) as file:
                file.write(json.dumps({path: _fields(state) for path, state in after.items()}))
            draft.rename(self.directory / _END)
        finally:
            draft.unlink(missing_ok=True)

    def open_contents(self) -> int:
        return os.open(self.directory / _CONTENTS, os.O_RDONLY)

    def running(self) -> bool:
        with suppress(FileNotFoundError), open(self.directory / _LOG, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def last_heartbeat(self) -> int:
        return (self.directory / _LOG).stat().st_mtime_ns

    def time_and_size(self) -> tuple[float, int]:
        """When it was last written, and its bytes."""
        with os.scandir(self.directory) as entries:
            statuses = [entry.stat() for entry in entries] or [self.directory.stat()]
        return max(each.st_mtime for each in statuses), sum(each.st_size for each in statuses)

    @property
    def finished(self) -> bool:
        return (self.directory / _END).exists()

    @property
    def undone(self) -> bool:
        return (self.directory / _UNDONE).exists()

    @property
    def partly_undone(self) -> bool:
        return (self.directory / _UNDOING).exists()

    def mark_undoing(self) -> None:
        (self.directory / _UNDOING).touch(0o600)

    def mark_undone(self) -> None:
        """By renaming the first mark, which a full disk still allows."""
        (self.directory / _UNDOING).rename(self.directory / _UNDONE)

    def unmark(self) -> None:
        (self.directory / _UNDONE).unlink(missing_ok=True)
