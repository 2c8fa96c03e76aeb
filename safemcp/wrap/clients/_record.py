"""What is kept for each wrapped server: a folder with its pin, and a record of how its entry was spelled.

A wrapped entry still holds its whole command, so unwrap works without the record, which only makes the bytes the same.
It holds no argument and no variable.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from safemcp.config.state import cache_directory, state_directory
from safemcp.core.errors import SafeMCPError

VERSION = 1
_PIN, _RECORD = "pin.json", "entry.json"


@dataclass(frozen=True)
class Record:
    """Attributes:
    command: The program, unless it shared a string with its arguments.
    spelling: That program as it was written, with its quotes.
    added_args: The entry had no list of arguments.
    one_line: The command and its arguments were one string.
    """

    command: str = ""
    spelling: str = ""
    added_args: bool = False
    one_line: bool = False


@dataclass(frozen=True)
class Folder:
    path: Path

    @classmethod
    def named(cls, name: str, identity: list[str]) -> "Folder":
        top = state_directory("wrapped")
        if top is None:
            raise SafeMCPError("no-home", "There is no directory to keep pins in.", "Set HOME or XDG_STATE_HOME.")
        digest = hashlib.sha256(json.dumps([name, *identity]).encode()).hexdigest()[:12]
        plain = re.sub(r"\W", "_", name, flags=re.ASCII)[:32]
        return cls(Path(top, f"{plain}-{digest}"))

    @classmethod
    def of_pin(cls, pin: str) -> "Folder | None":
        """None for a pin that wrap did not choose."""
        return cls(Path(pin).parent) if Path(pin).match(f"wrapped/*/{_PIN}") else None

    @property
    def pin(self) -> str:
        return str(self.path / _PIN)

    @property
    def home(self) -> str:
        """Among the homes of `safemcp run`, which no grant reaches."""
        return os.path.realpath(f"{cache_directory()}/safemcp/run/wrapped-{self.path.name}")

    def save(self, record: Record) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        (self.path / _RECORD).write_text(json.dumps({"version": VERSION, **asdict(record)}, indent=2) + "\n")

    def load(self) -> Record | None:
        """None if it is missing, damaged or of a later version."""
        with suppress(OSError, ValueError):
            match json.loads((self.path / _RECORD).read_bytes()):
                case {"version": 1, "command": str(command), "spelling": str(spelling)} as fields:
                    return Record(command, spelling, fields.get("added_args") is True, fields.get("one_line") is True)
        return None
