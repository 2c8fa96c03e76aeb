"""Tools in another process, confined to a policy that is chosen after the server has confined itself.

Landlock can only tighten. So before the server confines itself it starts a spawner, which runs no tool and reads
nothing from the client. Each worker is a fork of that, and confines itself before it reads a call. All of them end when
their channel to the server closes.

A worker has two channels. Calls come in on one. On the other it puts questions to the recorder, from any thread, and
waits for each answer. It runs tools, so nothing that it says is trusted.
"""

import asyncio
import functools
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress

from mcp.server.mcpserver.exceptions import ToolError

from safemcp.core.process.channel import MAX_MESSAGE, Channel
from safemcp.core.process.encoding import BadMessage, Descriptor
from safemcp.core.process.helper import start_helper
from safemcp.core.process.loop_channel import LoopChannel
from safemcp.core.process.messages import Failed
from safemcp.records.messages import Begin, End, Leave, LookUp, Record, RecorderClient
from safemcp.server._call import Relay, Reporter
from safemcp.server._results import Result
from safemcp.server._stopping import UNWIND_SECONDS, handle_stop_signals
from safemcp.server._worker_messages import (
    CallProgress,
    CallResult,
    CallTool,
    CancelCall,
    FromClient,
    Request,
    Serving,
    StartWorker,
    ToClient,
)

# A worker's whole life. It is given its subject, and its channels for calls and for questions.
WorkerMain = Callable[[tuple[str, ...], Channel, Channel], None]

_MAX_QUESTION = 2 << 20
_NEWS = (CallResult, CallProgress, ToClient)
_ENDED = "The confined worker ended during the call, which may have taken effect. Check, then call again."

# The workers that this process has started, each with the thread that answers its questions until it has ended.
_started: dict["Worker", threading.Thread] = {}


class Spawner:
    """Make it before confining. No worker gets the descriptors in `withhold`."""

    def __init__(self, main: WorkerMain, withhold: Iterable[int] = ()) -> None:
        self._channel = start_helper(functools.partial(_spawn_workers, main), withhold=withhold).channel

    def spawn(self, subject: Iterable[str], recorder: RecorderClient, max_message: int = MAX_MESSAGE) -> "Worker":
        calls, far_calls = Channel.pair()
        questions, far_questions = Channel.pair()
        with far_calls, far_questions:
            try:
                order = StartWorker(tuple(subject), Descriptor(far_calls.fileno()), Descriptor(far_questions.fileno()))
                self._channel.send(order)
            except OSError as error:
                calls.close()
                questions.close()
                raise ToolError(f"Cannot start a confined worker ({error.strerror}). Restart the server.") from None
        worker = Worker(calls, max_message)
        _forget_ended()
        _started[worker] = threading.Thread(target=_answer, args=(questions, recorder), name="questions", daemon=True)
        _started[worker].start()
        return worker


def _spawn_workers(main: WorkerMain, server: Channel) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A signal to the whole process group must not kill an isolated tool's guard, which is forked from here.
    handle_stop_signals(lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    while True:
        try:
            order = server.receive(StartWorker)
        except BadMessage:  # we had no room for its channels, and their closing tells the server
            continue
        if order is None:
            return
        start_helper(functools.partial(_be_worker, main, order), withhold=[server.fileno()]).channel.close()
        os.close(order.calls.fd)
        os.close(order.questions.fd)


def _be_worker(main: WorkerMain, order: StartWorker, spawner: Channel) -> None:
    spawner.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    main(order.subject, Channel(order.calls.fd), Channel(order.questions.fd))


def _answer(questions: Channel, recorder: RecorderClient) -> None:
    with questions, suppress(OSError, BadMessage):
        while question := questions.receive(Record, Begin, End, LookUp, limit=_MAX_QUESTION):
            assert isinstance(question, Record | Begin | End | LookUp)
            questions.send(recorder(question))
    recorder(Leave())


def _forget_ended() -> None:
    for worker, thread in list(_started.items()):
        if not thread.is_alive():
            del _started[worker]


async def stop_workers() -> None:
    """Hang up on every worker, and wait while it unwinds. Whoever stopped us may kill what is left once we exit."""
    for worker in _started:
        worker.hang_up()
    with suppress(TimeoutError):
        async with asyncio.timeout(UNWIND_SECONDS):
            while _started:
                await asyncio.sleep(0.005)
                _forget_ended()


class Worker:
    """The server's end. Once `ready`, it stands in for the ToolRunner at the other."""

    def __init__(self, channel: Channel, max_message: int) -> None:
        self._channel = LoopChannel(channel)
        self._max_message = max_message
        self._numbers = itertools.count()
        self._calls: dict[int, tuple[asyncio.Future[Result], Reporter | None]] = {}
        self._relaying: dict[int, asyncio.Task[None]] = {}
        self._retired = False
        self._listener = asyncio.create_task(self._listen())
        self.ready = asyncio.Event()
        self.listing: list[dict[str, object]] = []
        self.failure: str | None = None

    async def _listen(self) -> None:
        reason = _ENDED
        try:
            with closing(self._channel), suppress(OSError, BadMessage):
                hello = await self._channel.receive(Serving, Failed, limit=self._max_message)
                if isinstance(hello, Failed):
                    reason = f"{hello.reason}\n{hello.remedy}"
                elif isinstance(hello, Serving):
                    self.listing = list(hello.listing)
                    self.ready.set()
                    while news := await self._channel.receive(*_NEWS, limit=self._max_message):
                        assert isinstance(news, _NEWS)
                        self._hear(news)
        finally:
            self.failure = reason
            self.ready.set()
            for future, _ in self._calls.values():
                if not future.done():
                    future.set_exception(ToolError(reason))

    def _hear(self, news: CallResult | CallProgress | ToClient) -> None:
        future, report = self._calls.get(news.number, (None, None))
        if isinstance(news, CallResult) and future and not future.done():
            future.set_result(news.result)
        elif isinstance(news, CallProgress) and report:
            report.progress(news.done, news.total, news.text)
        elif isinstance(news, ToClient) and report and report.relay:
            self._stop_relaying(news.number)
            self._relaying[news.number] = asyncio.create_task(self._relay(report.relay, news))

    async def _relay(self, relay: Relay, news: ToClient) -> None:
        self._channel.send(FromClient(news.turn, await relay(news.said)))

    def _stop_relaying(self, number: int) -> None:
        if task := self._relaying.pop(number, None):
            task.cancel()

    async def run(self, request: Request, report: Reporter | None) -> Result:
        if self.failure:
            raise ToolError(self.failure)
        number, future = next(self._numbers), asyncio.get_running_loop().create_future()
        self._calls[number] = future, report
        try:
            self._channel.send(CallTool(number, request))
            result: Result = await future
            return result
        except asyncio.CancelledError:
            self._channel.send(CancelCall(number))
            raise
        finally:
            del self._calls[number]
            self._stop_relaying(number)
            if self._retired:
                self.retire()

    def retire(self) -> None:
        """End the process, once the calls in flight are answered."""
        self._retired = True
        if not self._calls:
            self.hang_up()

    def hang_up(self) -> None:
        """End the process, which cancels the calls in flight."""
        self._channel.hang_up()
