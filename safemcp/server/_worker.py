"""A worker's own side: it confines itself, and then runs the calls that the server sends."""

import asyncio
import errno
import functools
import itertools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, NoReturn, Protocol

from mcp.server.mcpserver.exceptions import ToolError

from safemcp.core.errors import SafeMCPError
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import BadMessage
from safemcp.core.process.loop_channel import LoopChannel
from safemcp.core.process.messages import Failed
from safemcp.core.text import printable
from safemcp.records.messages import Answer, Question, RecorderClient
from safemcp.server._call import Reporter
from safemcp.server._results import Result, failure
from safemcp.server._spawner import stop_workers
from safemcp.server._stopping import exit_after_unwinding, stop_on_signal
from safemcp.server._worker_messages import (
    CallProgress,
    CallResult,
    CallTool,
    CancelCall,
    FromClient,
    Request,
    Serving,
    ToClient,
)


class Executor(Protocol):
    """What runs calls: a ToolRunner in this process, or a Worker that stands in for one."""

    listing: list[dict[str, Any]]

    async def run(self, request: Request, report: Reporter | None) -> Result: ...


class Runner(Executor, Protocol):
    """A ToolRunner."""

    temporary: str | None

    def serving(self) -> AbstractAsyncContextManager[None]: ...


def work(confine: Callable[[RecorderClient], Runner], calls: Channel, questions: Channel) -> None:
    try:
        asyncio.run(_live(calls, confine(_remote_recorder(questions))))
    except SafeMCPError as error:
        reason = "\n".join(map(printable, error.reason.split("\n")))
        calls.send(Failed(reason, error.remedy, error.code))


async def _live(calls: Channel, runner: Runner) -> NoReturn:
    async with runner.serving():
        calls.send(Serving(tuple(runner.listing)))
        await _serve(calls, runner)
    await stop_workers()
    os._exit(0)


def _remote_recorder(questions: Channel) -> RecorderClient:
    lock = threading.Lock()

    def ask(question: Question) -> Answer:
        with lock, suppress(OSError):
            questions.send(question)
            if answer := questions.receive(Answer):
                return answer
        return Answer(error=os.strerror(errno.EPIPE))

    return ask


async def _serve(calls: Channel, runner: Executor) -> None:
    channel = LoopChannel(calls)
    running: dict[int, asyncio.Task[None]] = {}
    replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
    turns = itertools.count()

    def report(number: int, done: float, total: float | None, text: str | None) -> None:
        channel.send(CallProgress(number, float(done), total and float(total), text and str(text)))

    async def relay(number: int, said: dict[str, Any]) -> dict[str, Any]:
        turn = next(turns)
        replies[turn] = asyncio.Future()
        try:
            channel.send(ToClient(number, turn, said))
            return await replies[turn]
        finally:
            del replies[turn]

    async def answer(call: CallTool) -> None:
        tool = call.request.tool
        reporter = Reporter(functools.partial(report, call.number), functools.partial(relay, call.number))
        try:
            result = await runner.run(call.request, reporter)
        except BaseException as error:  # a tool can raise anything, and the server would wait for ever
            result = failure(tool, ToolError(f"Tool {tool} ended with {type(error).__name__}."), 1024)
        channel.send(CallResult(call.number, result))

    def start(call: CallTool) -> None:
        running[call.number] = asyncio.create_task(answer(call))
        running[call.number].add_done_callback(lambda _: running.pop(call.number))

    def cancel(task: asyncio.Task[None]) -> None:
        if not task.cancelling():  # a second cancellation would end its wait for the thread that is unwinding
            task.cancel()

    stop_on_signal(channel.hang_up)
    with suppress(OSError, BadMessage):
        while order := await channel.receive(CallTool, CancelCall, FromClient):
            if isinstance(order, CallTool):
                start(order)
            elif isinstance(order, CancelCall) and order.number in running:
                cancel(running[order.number])
            elif isinstance(order, FromClient) and order.turn in replies and not replies[order.turn].done():
                replies[order.turn].set_result(order.reply)
    exit_after_unwinding()  # the lifespan's end may hang too
    if running:
        for task in running.values():
            cancel(task)
        await asyncio.wait(running.values())
