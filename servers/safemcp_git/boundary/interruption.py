"""A command that stopped half-way, and what is known of the work tree from before it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal

from safemcp import CommandResult, ToolError
from safemcp_git.boundary.configuration import identity


class Interrupted(ToolError):
    """A lock or a failed write stopped git, perhaps half-way through the work tree."""

    def __init__(self, cause: str, remedy: str, unwritten: Sequence[str] = ()) -> None:
        super().__init__(f"{cause} {remedy}")
        self.cause = cause
        self.remedy = remedy
        self.unwritten = unwritten


@dataclasses.dataclass
class Watch:
    """What a call is about to change, for the report if git is interrupted."""

    before: dict[str, tuple[int, ...] | None] = dataclasses.field(default_factory=dict)  # each path's identity
    restore: Literal["from HEAD", "from the index", "by repeating"] = "from HEAD"
    edited: set[str] = dataclasses.field(default_factory=set)  # paths with uncommitted edits, which `saved` holds
    saved: str = ""
    abort: bool = False  # whether the call has left an operation at a point from which it cannot safely go on
    last_step: str = "Repeat the call."

    def add(self, root: str, paths: Iterable[str]) -> None:
        self.before |= {path: identity(f"{root}/{path}", follow=False) for path in paths}


def messages(result: CommandResult) -> bytes:
    """Git's stderr, without the progress that a rebase draws over itself at the start of a line."""
    return b"\n".join(line.rpartition(b"\r")[2].removeprefix(b"\x1b[K") for line in result.stderr.split(b"\n"))
