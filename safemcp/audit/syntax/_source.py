"""One input file: its text, and the limits that every syntax shares."""

import json
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

from safemcp.audit.model._finding import Unreadable
from safemcp.audit.syntax._node import Node

MAX_BYTES = 8 * 1024 * 1024
MAX_DEPTH = 100
MAX_VALUES = 300_000  # In one file, counting an alias as all that it stands for.


@dataclass(frozen=True)
class Source:
    """One file. `documents` is empty for a file that is not YAML, JSON or TOML, such as a Dockerfile."""

    path: Path
    text: str
    documents: list[Node] = field(default_factory=list)
    named: bool = False  # It was asked for, and did not just turn up in a search.
    included: set[str] = field(default_factory=set)  # Its reader adds the real path of each file that it includes.

    @property
    def root(self) -> Node:
        return self.documents[0] if self.documents else Node(None, 1)


def read_text(path: Path) -> str:
    """The text of a regular file, with newlines as LF."""
    return decode(read_bytes(path))


def read_bytes(path: Path) -> bytes:
    """A regular file, or as much as shows it to be too large."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise Unreadable("not a regular file; save the content to one, or pipe it to `safemcp audit -`")
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Unreadable(f"{error.strerror}; check the path and its permissions") from None


def decode(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise Unreadable(f"larger than {MAX_BYTES >> 20} MiB; split it")
    # Every key that matters is ASCII, so a legacy code page costs only the spelling of a name or comment. Guessing
    # one could make us read a file otherwise than the program that it is for.
    text = data.decode(json.detect_encoding(data), "replace")
    if "\0" in text:
        raise Unreadable("not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


@dataclass
class Budget:
    values: int = 0
    characters: int = 0

    def spend(self, depth: int, line: int, values: int = 1, characters: int = 0) -> None:
        self.values += values
        self.characters += characters
        if depth > MAX_DEPTH:
            raise Unreadable(f"nested more than {MAX_DEPTH} deep; flatten it", line)
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            limits = f"{MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB"
            raise Unreadable(f"more than {limits}, with any aliases expanded; split it", line)
