"""The pin file: what a server told the model when it was first used, and what it has said differently since.

A definition is compared whole, so a field that a later revision adds is pinned too.
"""

import difflib
import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from safemcp.core.errors import PolicyError

VERSION = 1
MAX_BYTES = 32 << 20
# Each kind, as the protocol names it, and what a person calls one.
KINDS = {"tools": "tool", "prompts": "prompt", "resourceTemplates": "resource template", "instructions": "text"}

Definitions = dict[str, dict[str, Any]]  # by kind and name


def _canonical(definition: object) -> str:
    """Text, because Python holds that true equals 1."""
    return json.dumps(definition, sort_keys=True)


def _visible(line: str) -> str:
    """A model reads characters that a terminal does not show."""
    selectors = (range(0xFE00, 0xFE10), range(0xE0100, 0xE01F0))  # these count as printable, and have no shape

    def shows(character: str) -> bool:
        return character.isprintable() and not any(ord(character) in block for block in selectors)

    return "".join(character if shows(character) else ascii(character)[1:-1] for character in line)


def _lines(definition: object) -> list[str]:
    return json.dumps(definition, indent=2, sort_keys=True, ensure_ascii=False).split("\n")


@dataclass
class Pins:
    """A kind that is missing from `accepted` has not been listed yet."""

    accepted: Definitions = field(default_factory=dict)
    waiting: Definitions = field(default_factory=dict)

    def judge(self, kind: str, name: str, definition: object) -> bool:
        """Whether it is as accepted. If not, it waits."""
        accepted = self.accepted.get(kind, {})
        if name in accepted and _canonical(accepted[name]) == _canonical(definition):
            self.waiting.get(kind, {}).pop(name, None)
            return True
        self.waiting.setdefault(kind, {})[name] = definition
        return False

    def accept(self) -> None:
        for kind, definitions in self.waiting.items():
            self.accepted.setdefault(kind, {}).update(definitions)
        self.waiting = {}

    @property
    def code(self) -> str:
        """Names what waits, so that a person can accept just what they saw."""
        return hashlib.sha256(_canonical(_without_empty(self.waiting)).encode()).hexdigest()[:16]

    def difference(self) -> Iterator[str]:
        for kind, definitions in self.waiting.items():
            accepted = self.accepted.get(kind, {})
            for name, definition in definitions.items():
                yield _visible(f"{'changed' if name in accepted else 'new'} {KINDS[kind]}: {name}")
                old = _lines(accepted[name]) if name in accepted else []
                _, _, *changes = difflib.unified_diff(old, _lines(definition), lineterm="")
                yield from (f"  {_visible(line)}" for line in changes)


def _without_empty(definitions: Definitions) -> Definitions:
    return {kind: named for kind, named in definitions.items() if named}


def _are_definitions(value: object) -> bool:
    return isinstance(value, Mapping) and all(kind in KINDS and type(named) is dict for kind, named in value.items())


class PinFile:
    """Several relays may share one. `draft` is where it is written before it is renamed: seal that too."""

    def __init__(self, path: str) -> None:
        self.spelling = os.path.abspath(os.path.expanduser(path))
        self.path = os.path.realpath(self.spelling)
        self.draft = f"{self.path}.new"

    def read(self) -> Pins:
        """Raises PolicyError. Only a file that is missing or empty counts as a first use."""
        try:
            with open(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise self._unusable("it is not a regular file", "Name another file.")
                data = file.read(MAX_BYTES + 1)
        except FileNotFoundError:
            return Pins()
        except OSError as error:
            raise self._unusable(str(error.strerror), "Name another file.") from None
        if not data:
            return Pins()
        remedy = "Restore it. Or delete it, and the server's tools are trusted as they are at its next start."
        if len(data) > MAX_BYTES:
            raise self._unusable(f"it is larger than {MAX_BYTES >> 20} MiB", remedy)
        try:
            stored = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise self._unusable(f"it is not JSON ({error})", remedy) from None
        if type(stored) is not dict or type(stored.get("version")) is not int:
            raise self._unusable("it is not a pin file", "Name another file.")
        if stored["version"] != VERSION:
            raise self._unusable(f"it has version {stored['version']}, not {VERSION}", "Upgrade safemcp.")
        if not (_are_definitions(stored.get("accepted")) and _are_definitions(stored.get("waiting"))):
            raise self._unusable("its `accepted` or `waiting` is damaged", remedy)
        return Pins(stored["accepted"], stored["waiting"])

    @contextmanager
    def changing(self) -> Iterator[Pins]:
        """The pins, locked, and saved afterwards if they changed. Raises PolicyError."""
        import fcntl  # not every platform has it

        try:
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            directory = os.open(os.path.dirname(self.path), os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(directory, fcntl.LOCK_EX)
                pins = self.read()
                before = _encode(pins)
                yield pins
                if (after := _encode(pins)) != before or not os.path.exists(self.path):
                    self._write(after)
            finally:
                os.close(directory)
        except OSError as error:
            raise self._unusable(str(error.strerror), "Name a file in a directory that you can write.") from None

    def _write(self, data: bytes) -> None:
        if len(data) > MAX_BYTES:
            raise self._unusable(f"it would be larger than {MAX_BYTES >> 20} MiB", "The server lists too much to pin.")
        with suppress(FileNotFoundError):
            os.unlink(self.draft)
        with open(os.open(self.draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(self.draft, self.path)

    def _unusable(self, why: str, remedy: str) -> PolicyError:
        return PolicyError("bad-pin-file", f"Cannot use the pin file {self.spelling}: {why}.", remedy)


def _encode(pins: Pins) -> bytes:
    stored = {"version": VERSION, "accepted": pins.accepted, "waiting": _without_empty(pins.waiting)}
    return json.dumps(stored, indent=2).encode() + b"\n"
