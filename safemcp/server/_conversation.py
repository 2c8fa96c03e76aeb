"""What a call with a `Context` says to the client before its result: log messages, and questions for the person.

Up to revision 2025-11-25 a question is a request of ours, within the call. From 2026-07-28 the call is sent back with
it, and comes again with the answer. The tool waits meanwhile and is not run again, so nothing is done twice.
`requestState` is only a random key to the waiting call, and works once.

The tool may be isolated and hostile, so what it says is checked here.
"""

import asyncio
import secrets
import typing
from collections.abc import Callable, Coroutine
from typing import Any

import anyio
from mcp.server import ServerRequestContext
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp_types import (
    ElicitRequest,
    ElicitResult,
    EmptyResult,
    InputRequiredResult,
    InputResponseRequestParams,
    LoggingLevel,
    LoggingMessageNotificationParams,
    SetLevelRequestParams,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic_core import to_json

from safemcp.core.text import printable
from safemcp.server._call import Reporter
from safemcp.server._jsonrpc import ANSWER_KEY
from safemcp.server._progress import Progress, progress_for
from safemcp.server._results import Result
from safemcp.server._roots import session_id

_PATIENCE_SECONDS = 600
_MAX_SESSIONS = 2000
_LEVELS = typing.get_args(LoggingLevel)  # from the least severe

RequestContext = ServerRequestContext[Any]


class Conversations:
    """One principal's."""

    def __init__(self, max_output: int) -> None:
        self._max_output = max_output
        self._waiting: dict[str, _Conversation] = {}  # no more of them than there may be calls in flight
        self._levels: dict[str | None, LoggingLevel] = {}

    async def set_level(self, context: RequestContext, params: SetLevelRequestParams) -> EmptyResult:
        self._levels[session_id(context)] = params.level
        if len(self._levels) > _MAX_SESSIONS:
            del self._levels[next(iter(self._levels))]
        return EmptyResult()

    async def begin(
        self, context: RequestContext, subject: object, run: Callable[[Reporter], Coroutine[Any, Any, Result]]
    ) -> Result | InputRequiredResult:
        """`subject` is what the call must repeat when it comes again."""
        level = self._levels.get(session_id(context), "debug")
        conversation = _Conversation(context, subject, level, self._max_output, run)
        conversation.task.add_done_callback(lambda _: self._waiting.pop(conversation.state, None))
        return await self._carry_on(conversation, context)

    async def resume(
        self, context: RequestContext, subject: object, params: InputResponseRequestParams
    ) -> Result | InputRequiredResult:
        conversation = self._waiting.get(params.request_state or "")
        if conversation is None or conversation.subject != subject:
            raise ToolError("That requestState is unknown, used, expired, or for other arguments. Call without it.")
        del self._waiting[conversation.state]
        conversation.hear((params.input_responses or {}).get(ANSWER_KEY))
        return await self._carry_on(conversation, context)

    async def _carry_on(self, conversation: "_Conversation", context: RequestContext) -> Result | InputRequiredResult:
        question = await conversation.next_question(context)
        if question is None:
            return conversation.task.result()
        conversation.state = secrets.token_urlsafe(24)
        self._waiting[conversation.state] = conversation
        return InputRequiredResult(input_requests={ANSWER_KEY: question}, request_state=conversation.state)


class _Conversation:
    def __init__(
        self,
        context: RequestContext,
        subject: object,
        level: LoggingLevel,
        max_output: int,
        run: Callable[[Reporter], Coroutine[Any, Any, Result]],
    ) -> None:
        self.subject = subject
        self.state = ""
        self._context = context  # of the request that is open, or was last
        self._level = level
        self._max_output = max_output
        self._progress: Progress | None = None
        self._question: asyncio.Future[ElicitRequest] = asyncio.Future()
        self._answer: asyncio.Future[object] = asyncio.Future()
        self.task = asyncio.create_task(run(Reporter(self._report, self._relay)))

    async def next_question(self, context: RequestContext) -> ElicitRequest | None:
        """Serve one request, until the call must be sent back. None if it has ended."""
        self._context, self._progress = context, progress_for(context)
        try:
            either: list[asyncio.Future[Any]] = [self.task, self._question]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if self._progress:
                await self._progress.close()
        except asyncio.CancelledError:
            self.task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self.task])
            raise
        finally:
            if self._progress:
                self._progress.stop()
        return None if self.task.done() else self._question.result()

    def hear(self, answer: object) -> None:
        self._question = asyncio.Future()
        if not self._answer.done():
            self._answer.set_result(answer)

    def _report(self, done: float, total: float | None, message: str | None) -> None:
        if self._progress:
            self._progress.report(done, total, message)

    async def _relay(self, message: dict[str, Any]) -> dict[str, Any]:
        try:
            if len(to_json(message)) > self._max_output:
                raise ToolError(f"A message to the client may have {self._max_output} bytes. Send less.")
            if "log" in message:
                await self._log(LoggingMessageNotificationParams.model_validate(message["log"]))
                return {}
            async with asyncio.timeout(_PATIENCE_SECONDS):
                answer = await self._elicit(ElicitRequest.model_validate({"params": message.get("elicit")}))
            return answer.model_dump(by_alias=True, mode="json", exclude_none=True)
        except TimeoutError:
            return {"error": f"The user did not answer within {_PATIENCE_SECONDS} seconds."}
        except ToolError as error:
            return {"error": str(error)}
        except (MCPError, ValueError) as error:
            return {"error": f"The exchange with the client failed: {printable(str(error)[:300])}"}

    async def _log(self, entry: LoggingMessageNotificationParams) -> None:
        if _LEVELS.index(entry.level) >= _LEVELS.index(self._level):
            context = self._context
            await context.session.send_log_message(entry.level, entry.data, entry.logger, context.request_id)

    async def _elicit(self, question: ElicitRequest) -> ElicitResult:
        context = self._context
        if not _can_ask(context, question.params.mode):
            raise ToolError("This needs an answer from the user, and the client does not offer to ask (elicitation).")
        if context.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            reply_to = ServerMessageMetadata(related_request_id=context.request_id)
            return await context.session.send_request(question, ElicitResult, metadata=reply_to)
        if self._question.done():  # its answer must not be taken for this one's
            raise ToolError("The client still has an earlier question of this call.")
        self._answer = asyncio.Future()
        self._question.set_result(question)
        if not isinstance(answer := await self._answer, ElicitResult):
            raise ToolError("The call came again without an answer to its question.")
        return answer


def _can_ask(context: RequestContext, mode: str) -> bool:
    capabilities = context.session.client_capabilities
    modes = capabilities.elicitation if capabilities else None
    if modes is None:
        return False
    if mode == "url":
        return modes.url is not None
    return modes.form is not None or modes.url is None  # naming no mode means forms
