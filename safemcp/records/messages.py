"""What a process that runs tools may ask of the recorder, and the answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safemcp.core.process.encoding import message


@dataclass(frozen=True)
class Line:
    """A call's part of one line of the log. docs/records.md says what the fields mean."""

    event: str
    call: str
    tool: str
    operation: str | None = None
    effect: str | None = None
    resource: str | None = None
    decision: str | None = None
    rule: str | None = None
    digest: str | None = None
    status: str | None = None
    state: Any = None


@message
class Record:
    line: Line


@message
class Begin:
    """Claim the operation that this `start` line names, unless it is on record."""

    line: Line


@message
class End:
    """Record an operation's `outcome` line, keep its result for repeats, and give up the claim."""

    line: Line
    result: Any


@message
class LookUp:
    operation: str


@message
class Leave:
    """Give up every claim. It is said for a worker that has ended."""


@dataclass(frozen=True)
class OperationRecord:
    """`status` is None if it was cut off. `changes` are the effects and resources that it was allowed."""

    tool: str | None = None
    digest: str | None = None
    status: str | None = None
    state: Any = None
    changes: tuple[tuple[str, str], ...] = ()


@message
class Answer:
    """To any question.

    Attributes:
        error: Why the log could not be written.
        record: For `Begin` and `LookUp`, what is known of the operation. `Begin` gets none if the claim is granted.
        result: Its first result, if that is still kept.
        durable: Whether operations outlive the server.
    """

    error: str | None = None
    record: OperationRecord | None = None
    result: Any = None
    durable: bool = False


Question = Record | Begin | End | LookUp | Leave

# It is bound to one principal, and may be at the far end of a channel; so a worker cannot speak for another.
RecorderClient = Callable[[Question], Answer]
