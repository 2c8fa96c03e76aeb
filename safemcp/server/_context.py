"""The SDK's `Context`, for a tool that may be in another process than the client's session.

It is the SDK's own class, over a stand-in for the session. What that says goes to _conversation.py.
"""

import asyncio
from typing import Any, NoReturn, cast

import pydantic_core
from mcp.server import ServerRequestContext
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ClientCapabilities, ElicitResult

from safemcp.server._call import Call, Relay
from safemcp.server._worker_messages import Client


class _Absent:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ToolError(f"A SafeServer's Context has no {name}. It has progress, logging and elicitation.")


class _Session(_Absent):
    def __init__(self, call: Call, client: Client, relay: Relay) -> None:
        self._call = call
        self._relay = relay
        self._turn = asyncio.Lock()  # a call says one thing at a time
        self.client_capabilities = ClientCapabilities.model_validate(client.capabilities)

    async def report_progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        self._call.progress(progress, total, message)
        await asyncio.sleep(0)  # lets it go out ahead of what the tool says next

    async def send_log_message(self, level: str, data: Any, logger: str | None = None, **_: object) -> None:
        await self._say({"log": {"level": level, "data": data, "logger": logger}})

    async def elicit_form(self, message: str, requested_schema: dict[str, Any], **_: object) -> ElicitResult:
        params = {"mode": "form", "message": message, "requestedSchema": requested_schema}
        return ElicitResult.model_validate(await self._say({"elicit": params}))

    async def elicit_url(self, message: str, url: str, elicitation_id: str, **_: object) -> ElicitResult:
        params = {"mode": "url", "message": message, "url": url, "elicitationId": elicitation_id}
        return ElicitResult.model_validate(await self._say({"elicit": params}))

    async def _say(self, message: dict[str, Any]) -> dict[str, Any]:
        async with self._turn:
            reply = await self._relay(pydantic_core.to_jsonable_python(message, fallback=str))
        if "error" in reply:
            raise ToolError(reply["error"])
        return reply


def make_context(call: Call, client: Client, relay: Relay, lifespan_context: object) -> Context[Any, Any]:
    request: ServerRequestContext[Any] = ServerRequestContext(
        session=cast(Any, _Session(call, client, relay)),
        lifespan_context=lifespan_context,
        protocol_version=client.protocol_version,
        method=client.method,
        request_id=client.request_id,
    )
    absent = cast(Any, _Absent())
    return Context(request_context=request, mcp_server=absent, subscriptions=absent)
