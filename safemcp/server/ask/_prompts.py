"""Speaking to the client: the question for the person, and the news that the tools have changed.

Up to revision 2025-11-25 the question is a request of ours, within the call. From 2026-07-28 the call is sent back with
it, and comes again with the answer.
"""

from contextlib import suppress
from typing import Any

import anyio
from mcp.server import ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp_types import ElicitRequest, ElicitRequestFormParams, ElicitResult
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from safemcp.records.requests import Request

_PATIENCE_SECONDS = 600
_MAX_SESSIONS = 1000
# Some clients accept a form that has no field without showing it. So only a tick in this one counts.
_FORM = {
    "type": "object",
    "properties": {"allow": {"type": "boolean", "title": "Allow it until the server stops", "default": False}},
    "required": ["allow"],
}


def is_modern(context: ServerRequestContext[Any]) -> bool:
    return context.protocol_version in MODERN_PROTOCOL_VERSIONS


def can_ask(context: ServerRequestContext[Any]) -> bool:
    capabilities = context.session.client_capabilities
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)  # naming no mode means forms


def question(request: Request) -> ElicitRequest:
    return ElicitRequest(params=ElicitRequestFormParams(message=str(request), requested_schema=_FORM))


def verdict(answer: object) -> bool | None:
    """None if there is no telling whether a person saw the question."""
    if isinstance(answer, ElicitResult) and answer.action == "accept":
        allow = (answer.content or {}).get("allow")
        return allow if isinstance(allow, bool) else None
    return None


async def ask_within_call(context: ServerRequestContext[Any], request: Request) -> bool | None:
    reply_to = ServerMessageMetadata(related_request_id=context.request_id)
    with suppress(MCPError, ValueError), anyio.move_on_after(_PATIENCE_SECONDS):
        return verdict(await context.session.send_request(question(request), ElicitResult, metadata=reply_to))
    return None


class ToolWatchers:
    """One principal's clients. `listen` serves `subscriptions/listen`, for those that have no session."""

    def __init__(self) -> None:
        self._bus = InMemorySubscriptionBus()
        self._sessions: dict[str | None, ServerSession] = {}
        self.listen = ListenHandler(self._bus)

    def add(self, context: ServerRequestContext[Any]) -> None:
        if not is_modern(context):
            key = context.request.headers.get("mcp-session-id") if context.request else None
            self._sessions.pop(key, None)  # so that the order is that of age
            self._sessions[key] = context.session
            if len(self._sessions) > _MAX_SESSIONS:
                del self._sessions[next(iter(self._sessions))]

    async def tell(self) -> None:
        await self._bus.publish(ToolsListChanged())
        for session in list(self._sessions.values()):
            with suppress(MCPError, anyio.ClosedResourceError, anyio.BrokenResourceError), anyio.move_on_after(1):
                await session.send_tool_list_changed()
