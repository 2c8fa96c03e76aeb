"""Every message between a server and its workers, apart from the recorder's in records/messages.py."""

from dataclasses import dataclass
from typing import Any

from safemcp.core.policy.grants import Grant
from safemcp.core.process.encoding import Descriptor, message


@message
class StartWorker:
    """To the spawner. `subject` says what for: a principal's name, a tool's, or the client's roots."""

    subject: tuple[str, ...]
    calls: Descriptor
    questions: Descriptor


@message
class Serving:
    """From a worker that has confined itself: its entries for `tools/list`."""

    listing: tuple[dict[str, Any], ...]


@dataclass(frozen=True)
class Client:
    """What a tool's `Context` knows of the request."""

    protocol_version: str
    method: str
    request_id: str
    capabilities: dict[str, Any]


@dataclass(frozen=True)
class Request:
    principal: str
    tool: str
    arguments: dict[str, Any]
    roots: tuple[Grant, ...] = ()
    client: Client | None = None


@message
class CallTool:
    number: int
    request: Request


@message
class CancelCall:
    number: int


@message
class CallProgress:
    number: int
    done: float
    total: float | None
    text: str | None


@message
class ToClient:
    """From a call's `Context`. It replaces any of that call's that is still unanswered."""

    number: int
    turn: int
    said: dict[str, Any]


@message
class FromClient:
    turn: int
    reply: dict[str, Any]


@message
class CallResult:
    number: int
    result: dict[str, Any]
