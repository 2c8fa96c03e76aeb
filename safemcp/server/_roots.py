"""The client's roots.

Up to revision 2025-11-25 we ask once, and again whenever the client says that they changed. From 2026-07-28 there is
no session to keep them in, so each call is sent back for them.

A call never runs on a guess: until a client that has roots lists them, its calls are sent back or refused.
"""

import asyncio
import os
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
from mcp.server import ServerRequestContext
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.session import ServerSession
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp_types import (
    METHOD_NOT_FOUND,
    InputRequiredResult,
    InputResponseRequestParams,
    ListRootsRequest,
    ListRootsResult,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from safemcp.core.policy.grants import Grant
from safemcp.core.text import printable
from safemcp.server._jsonrpc import ROOTS_KEY
from safemcp.server._setup import warn

_PATIENCE = 10.0
_MAX_ROOTS = 256
_MAX_SESSIONS = 2000


def _directories(answer: ListRootsResult) -> tuple[Grant, ...]:
    grants = []
    for root in answer.roots[:_MAX_ROOTS]:
        uri = urlsplit(str(root.uri))
        path = "/" + os.path.normpath(unquote(uri.path, errors="surrogateescape")).lstrip("/")
        if uri.netloc in ("", "localhost") and os.path.isdir(path):
            grants.append(Grant(os.path.realpath(path), path, True))
        else:
            warn(f"Warning: the client's root {printable(str(root.uri))} is not a directory here, skipping")
    return tuple(dict.fromkeys(grants))


def offers_roots(session: ServerSession) -> bool:
    return session.client_capabilities is not None and session.client_capabilities.roots is not None


def _given(params: InputResponseRequestParams) -> ListRootsResult | None:
    answer = (params.input_responses or {}).get(ROOTS_KEY)
    return answer if isinstance(answer, ListRootsResult) else None


def ask_for_roots(context: ServerRequestContext[Any], params: InputResponseRequestParams) -> InputRequiredResult | None:
    """The reply that sends a call back, if it should have come with the client's roots."""
    modern = context.protocol_version in MODERN_PROTOCOL_VERSIONS
    if modern and offers_roots(context.session) and _given(params) is None:
        return InputRequiredResult(input_requests={ROOTS_KEY: ListRootsRequest()})
    return None


def _required(roots: tuple[Grant, ...] | None) -> tuple[Grant, ...]:
    if roots is None:
        raise ToolError(
            "Access denied - the client declares roots but did not list them, so what it allows is not known.\n"
            "Call again, and the server will ask again. The client must answer roots/list, or not declare roots."
        )
    return roots


def session_id(context: ServerRequestContext[Any]) -> str | None:
    return context.request.headers.get("mcp-session-id") if context.request else None


class ClientRoots:
    def __init__(self) -> None:
        # By session; stdio has one. An answer is None if the client failed to give it.
        self._answers: dict[str | None, asyncio.Task[tuple[Grant, ...] | None]] = {}
        self._ever_listed: set[str | None] = set()
        self._stale: set[str | None] = set()

    async def changed(self, context: ServerRequestContext[Any], params: object) -> None:
        if context.protocol_version not in MODERN_PROTOCOL_VERSIONS and offers_roots(context.session):
            if context.request is None:
                self._refresh(context)
            elif session_id(context) in self._answers:  # over HTTP we can ask only in the reply to a call
                self._stale.add(session_id(context))

    def _refresh(self, context: ServerRequestContext[Any]) -> None:
        key = session_id(context)
        self._stale.discard(key)
        self._answers.pop(key, None)  # so that the order is that of age
        self._answers[key] = asyncio.create_task(self._ask(context))
        if len(self._answers) > _MAX_SESSIONS:
            oldest = next(iter(self._answers))
            self._stale.discard(oldest)
            self._ever_listed.discard(oldest)
            del self._answers[oldest]

    async def _ask(self, context: ServerRequestContext[Any]) -> tuple[Grant, ...] | None:
        key = session_id(context)
        reply_to = ServerMessageMetadata(related_request_id=context.request_id) if context.request else None
        try:
            with anyio.fail_after(_PATIENCE):
                answer = await context.session.send_request(ListRootsRequest(), ListRootsResult, metadata=reply_to)
            self._ever_listed.add(key)
            return _directories(answer)
        except (MCPError, ValueError, TimeoutError) as error:
            warn(f"Warning: the client did not list its roots ({printable(str(error)[:200]) or 'no answer'})")
            # This code is the specification's way to say "I have no roots", whatever the client declared.
            has_none = isinstance(error, MCPError) and error.code == METHOD_NOT_FOUND and key not in self._ever_listed
            return () if has_none else None

    async def for_call(
        self, context: ServerRequestContext[Any], params: InputResponseRequestParams
    ) -> tuple[Grant, ...]:
        if not offers_roots(context.session):
            return ()
        if context.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return _required(_directories(given) if (given := _given(params)) else None)
        key = session_id(context)
        last = self._answers.get(key)
        if last is None or key in self._stale or (last.done() and last.result() is None):
            self._refresh(context)
        answer = self._answers[key]
        try:
            # A call waits for the newest answer, so that it never runs under roots that the client has withdrawn.
            while not (answer := self._answers.get(key, answer)).done():
                await asyncio.shield(answer)
        except asyncio.CancelledError:
            if key in self._answers and context.request:  # the question may be lost with this call's stream
                self._stale.add(key)
            raise
        return _required(answer.result())
