"""Requests for access that wait for `safemcp approve`. Format version 1.

Each is one file of JSON lines in the user's state directory. The server writes the request, the terminal appends its
approval, and the server appends its answer and removes the file. The server holds a lock on it throughout, so a file
that nobody has locked is a dead server's. What is granted comes from the server's memory, never from the file.

Whoever can write to the file can approve. So its directory has a built-in hidden name, wherever the state directory is,
and `guarding_requests` denies it outright.
"""

import dataclasses
import fcntl
import json
import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import platformdirs

from safemcp.config.state import P, guarding
from safemcp.core.errors import PolicyError, SafeMCPError
from safemcp.core.policy.names import APPROVAL

VERSION = 1

_ID = re.compile("[0-9a-f]{8}")
_APPROVED = b'{"approved":true}\n'
_PATIENCE_SECONDS = 60
_MOVE_IT = "Set XDG_STATE_HOME to a writable directory, or go without --ask."


@dataclasses.dataclass(frozen=True)
class Request:
    """What the terminal needs in order to show a request, and to save it.

    Attributes:
        effect: "read", "write" or "connect".
        resource: A real path, or a canonical host pattern.
        reason: The model's words.
        source: The policy file, if there is one.
        held: What the principal had at the start, under the policy file's keys.
    """

    server: str
    principal: str
    effect: str
    resource: str
    cautions: list[str]
    reason: str
    source: str | None
    held: dict[str, list[str] | bool]

    def __str__(self) -> str:
        """For a person. `repr` quotes a text, and escapes all that could forge a line, hide or drive a terminal."""
        verb = {"read": "read", "write": "read and WRITE", "connect": "connect to"}[self.effect]
        lines = [
            f"The model asks to {verb} {self.resource!r}",
            f"Server {self.server!r}, principal {self.principal!r}.",
            *(f"Caution: {caution}" for caution in self.cautions),
            f"Its reason (untrusted text, written by the model): {self.reason!r}",
        ]
        return "\n".join(lines)


def directories() -> list[str]:
    """Ours first. A client may start its servers without XDG_STATE_HOME, so the usual place counts too."""
    try:
        tops = [platformdirs.user_state_path("safemcp"), Path.home() / ".local/state/safemcp"]
    except RuntimeError:  # a user who has no home, as in many containers
        return []
    return list(dict.fromkeys(os.path.realpath(top / APPROVAL) for top in tops))


def guarding_requests(policy: P) -> P:
    """The policy, denying and sealing the waiting requests if a grant holds them. Those of other servers count too."""
    for top in filter(os.path.isdir, directories()):
        policy = guarding(policy, top, "the directory where requests for access wait", even_if_hidden=policy.ask)
    return policy


def make_directory() -> str:
    """Do this before confining. Raises PolicyError."""
    if not (tops := directories()):
        raise PolicyError("no-state", "There is no home directory for requests to wait in.", _MOVE_IT)
    try:
        os.makedirs(tops[0], 0o700, exist_ok=True)
        waiting()  # which clears away the dead
    except OSError as error:
        raise PolicyError("no-state", f"Cannot make {tops[0]}: {error.strerror}.", _MOVE_IT) from None
    return tops[0]


class Posted:
    """The server's end. Raises OSError."""

    def __init__(self, directory: str, request: Request) -> None:
        self.id = secrets.token_hex(4)
        self._path = Path(directory, self.id)
        draft = self._path.with_suffix(".new")  # so that it is never seen unlocked, or half written
        self._fd = os.open(draft, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX)
            self._end = self._append({"version": VERSION, **vars(request)})
            draft.rename(self._path)
        except OSError:
            os.close(self._fd)
            draft.unlink(missing_ok=True)
            raise

    def _append(self, line: dict[str, object]) -> int:
        with open(self._fd, "ab", closefd=False) as file:
            return file.write(json.dumps(line).encode() + b"\n")

    @property
    def approved(self) -> bool:
        return os.pread(self._fd, len(_APPROVED), self._end) == _APPROVED

    def close(self, refusal: str | None) -> None:
        """`refusal` says why it was not granted, if it was not."""
        with suppress(OSError):
            self._append({"refusal": refusal})
        with suppress(OSError):
            self._path.unlink()
        os.close(self._fd)


def _is_locked(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _files() -> list[Path]:
    return [path for top in directories() for path in sorted(Path(top).glob("*")) if _ID.fullmatch(path.name)]


def _parse(line: bytes) -> Request | None:
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        fields = json.loads(line)
        if fields.pop("version") == VERSION:
            return Request(**fields)
    return None


def waiting() -> dict[str, Request | None]:
    """By id. None stands for one in a format that this release does not read."""
    found = {}
    for path in _files():
        with suppress(FileNotFoundError), path.open("rb") as file:
            if _is_locked(file):
                found[path.name] = _parse(file.readline())
            else:
                path.unlink()
    return found


def approve(id: str) -> None:
    """Return once the grant is in force. Raises SafeMCPError if it is not."""
    refusal = "The server has stopped, or has answered it already."
    for path in (path for path in _files() if path.name == id):
        with suppress(FileNotFoundError), open(os.open(path, os.O_RDWR | os.O_APPEND), "r+b", buffering=0) as file:
            file.write(_APPROVED)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while _is_locked(file):
                if time.monotonic() > deadline:
                    reason = f"The server has not answered in {_PATIENCE_SECONDS} seconds."
                    raise SafeMCPError(
                        "no-answer", reason, "The approval stands, and applies if the server carries on."
                    )
                time.sleep(0.02)
            file.seek(0)
            for line in file.readlines()[1:]:
                refusal = json.loads(line).get("refusal", refusal)
    if refusal is not None:
        raise SafeMCPError("not-granted", f"Request {id} was not granted.", refusal)
