"""A running command, as its caller sees it. One thread moves its input and output, so neither can block the other."""

import asyncio
import errno
import os
import select
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from safemcp.core.errors import AccessDenied, ConfinementError
from safemcp.core.policy.principals import SECRET
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import BadMessage
from safemcp.core.process.messages import Asking, Denied, Ended, Exited, Failed, Ready, Signal, Stop
from safemcp.core.sandbox.capture import Capture, take_both
from safemcp.core.scope import Decision, Scope
from safemcp.core.text import printable

_MAX_INPUT = 16 << 20
_MAX_DENIALS = 100
_PROXY_PATIENCE = 3.0
_CHUNK = 1 << 16
_CHUNKS_IN_A_PIPE = 32  # at most


class Pipes(NamedTuple):
    """Our ends of a command's stdio."""

    stdin: int
    stdout: int
    stderr: int


class _Denial(NamedTuple):
    kind: str
    target: str
    message: str


class Denial(_Denial):
    """It unpacks to its first three attributes."""

    rule = ""
    remedy = ""
    times = 1


_MORE_DENIALS = {
    "network": Denied("network", "...", "More connections were refused than are listed here."),
    "file": Denied("file", "...", "More files were refused than are listed here."),
}


@dataclass(frozen=True)
class CommandResult:
    """How a command went.

    Attributes:
        exit_code: 128 + N if signal N ended it, 127 if the program was not found, and None while it runs.
        stdout: Its output. If that was long, the head and the tail, with a line between them that says so.
        stderr: Likewise.
        timed_out: Whether it was stopped for taking too long.
        truncated: Whether output was cut.
        denials: Each has a `kind` ("file", "network", "protected" or "limit"), a `target` and a `message`. A file's
            also has the `rule` that refused it, the `remedy`, and how many `times` it was refused.
    """

    exit_code: int | None
    stdout: bytes
    stderr: bytes
    timed_out: bool
    truncated: bool
    denials: tuple[Denial, ...]


class Job:
    """A command that `Sandbox.start` began. Its methods work from any thread."""

    def __init__(
        self,
        events: Channel,
        pipes: Pipes | None,
        stdin: bytes | None,
        max_output: int,
        scope: Scope,
        *,
        has_network: bool,
    ) -> None:
        self._events = events
        self._scope = scope
        self._has_network = has_network
        self._limit = max_output
        self._lock = threading.Lock()
        self._out, self._err = Capture(max_output), Capture(max_output)
        self._captures: dict[int, Capture] = {}
        self._stdin = -1
        self._input = bytearray(stdin or b"")
        self._closing = stdin is not None
        self._denials: dict[Denial, Denial] = {}
        self._outcome: Exited | Failed | None = None
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._poller = select.epoll()
        self._poller.register(events, select.EPOLLIN)
        if pipes:
            self._take(pipes)
        if scope.lifetime:
            scope.lifetime.hold()
        threading.Thread(target=self._pump, name="job", daemon=True).start()

    def _take(self, pipes: Pipes) -> None:
        self._stdin = pipes.stdin
        self._captures = {pipes.stdout: self._out, pipes.stderr: self._err}
        for fd in pipes:
            os.set_blocking(fd, False)
            self._poller.register(fd, select.EPOLLIN if fd in self._captures else 0)
        self._feed()

    @property
    def running(self) -> bool:
        return not self._ended.done()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended, along with everything that it started."""
        with suppress(TimeoutError):
            self._ended.result(timeout)
        return self._ended.done()

    async def await_end(self, timeout: float | None = None) -> bool:
        """`wait`, for asyncio."""
        if self.running:
            await asyncio.wait([asyncio.wrap_future(self._ended)], timeout=timeout)
        return self._ended.done()

    def read(self) -> CommandResult:
        """The output and denials since the last read. Raises ConfinementError if the sandbox failed."""
        with self._lock:
            outcome = None if self.running else self._outcome
            if isinstance(outcome, Failed):
                raise ConfinementError(outcome.code, outcome.reason, outcome.remedy)
            out, err, truncated = take_both(self._out, self._err, self._limit)
            denials, self._denials = tuple(self._denials), {}
        if outcome is None:
            return CommandResult(None, out, err, False, truncated, denials)
        return CommandResult(outcome.code, out, err, outcome.timed_out, truncated, denials)

    def send(self, data: bytes, *, close: bool = False) -> None:
        """Queue input. It never blocks."""
        with self._lock:
            if self._stdin < 0 or self._closing:
                raise BrokenPipeError(errno.EPIPE, "The command's input is closed")
            if len(self._input) + len(data) > _MAX_INPUT:
                raise BlockingIOError(errno.EAGAIN, f"Over {_MAX_INPUT >> 20} MiB of input would be waiting")
            self._input += data
            self._closing = close
            self._feed()

    def signal(self, number: int) -> None:
        """Signal its process group."""
        self._tell(Signal(int(number)))

    def stop(self) -> None:
        """Send SIGTERM, and half a second later kill whatever is left. It does not wait."""
        self._tell(Stop())

    def _tell(self, message: Signal | Stop) -> None:
        with self._lock, suppress(OSError):  # it has ended already
            self._events.send(message, wait=False)

    def _feed(self) -> None:
        try:
            while self._input:
                written = os.write(self._stdin, self._input[:_CHUNK])
                del self._input[:written]
        except BlockingIOError:
            pass
        except OSError:
            self._close_stdin()
            return
        if self._closing and not self._input:
            self._close_stdin()
        else:
            self._poller.modify(self._stdin, select.EPOLLOUT if self._input else 0)

    def _close_stdin(self) -> None:
        if self._stdin >= 0:
            self._poller.unregister(self._stdin)
            os.close(self._stdin)
        self._stdin = -1
        self._input.clear()

    def _drain(self, fd: int) -> bool:
        try:
            data = os.read(fd, _CHUNK)
        except BlockingIOError:
            return False
        self._captures[fd].add(data)
        if not data:
            self._poller.unregister(fd)
            del self._captures[fd]
            os.close(fd)
        return bool(data)

    def _hear(self) -> object:
        """Take one event, and return it. None means that every sender has gone."""
        try:
            event = self._events.receive(Asking, Denied, Exited, Failed, Ended)
        except BadMessage as error:  # we had no room for a question's descriptor, so the asker takes it for a no
            return error
        match event:
            case Asking():
                self._answer(event)
            case Denied():
                self._note(event)
            case Exited():
                self._outcome = event
            case Failed():
                self._outcome = Failed(f"The command did not run, or was stopped: {event.reason}")
            case Ended():
                self._outcome = self._outcome or Failed("The command's supervisor was killed, and the command with it.")
                for denial in event.denials:
                    self._note(denial)
            case None:
                unheard = Failed("The sandbox's launcher has ended. The command may have run in part.")
                self._outcome = self._outcome or unheard
        return event

    def _answer(self, question: Asking) -> None:
        """The effect goes ahead only once the scope has recorded it."""
        is_from_proxy = question.effect in ("connect", SECRET)
        with Channel(question.answer.fd) as answer, suppress(OSError):
            try:
                if is_from_proxy:
                    self._scope.require(question.effect, question.resource)
                else:  # the broker has decided, by rules that also let git write
                    self._scope.note(Decision(question.effect, question.resource, True, "changed by a command"))
            except AccessDenied as denial:
                kind = "network" if is_from_proxy else "file"
                message = f"It was refused: {denial.reason}. {denial.remedy}"
                self._keep(Denied(kind, printable(question.resource), message, denial.rule, denial.remedy))
            else:
                answer.send(Ready())

    def _note(self, denied: Denied) -> None:
        self._keep(denied)
        with suppress(AccessDenied):  # it has happened already, so a log that cannot be written cannot stop it
            if denied.effect:
                self._scope.note(Decision(denied.effect, denied.target, False, denied.rule))
            elif denied.kind == "protected":
                rule = "not prevented: a protected path changed while a command ran"
                self._scope.note(Decision("write", denied.target, True, rule))

    def _keep(self, denied: Denied) -> None:
        """For the next `read`. Repeats are folded into a count."""
        denial = Denial(denied.kind, denied.target, denied.message)
        denial.rule, denial.remedy, denial.times = denied.rule, denied.remedy, denied.times
        with self._lock:
            if denial in self._denials:
                self._denials[denial].times += denied.times
                return
            more = _MORE_DENIALS.get(denied.kind)
            if len(self._denials) < _MAX_DENIALS or more is None or denied.target == more.target:
                self._denials[denial] = denial
                return
        self._keep(replace(more, times=denied.times))

    def _pump(self) -> None:
        try:
            while self._pump_once():
                pass
            if self._has_network:
                self._hear_proxy_out()
        finally:
            with self._lock:
                self._close()
            self._finish()

    def _finish(self) -> None:
        try:
            if self._scope.lifetime and (warning := self._scope.lifetime.release()):
                self._keep(Denied("limit", "undo", warning))
        finally:
            self._ended.set_result(None)

    def _pump_once(self) -> bool:
        """False once the command has ended."""
        running = True
        for fd, condition in self._poller.poll():
            if fd == self._events.fileno():  # without the lock: recording may take a while
                running = not isinstance(self._hear(), Ended | None)
                continue
            with self._lock:
                if fd in self._captures:
                    self._drain(fd)
                elif fd == self._stdin and condition & select.EPOLLERR:
                    self._close_stdin()
                elif fd == self._stdin:
                    self._feed()
        return running

    def _hear_proxy_out(self) -> None:
        """A command may connect, write and exit before the proxy has seen it. Those decisions are still to come."""
        self._events.stop_sending()
        deadline, poller = time.monotonic() + _PROXY_PATIENCE, select.poll()
        poller.register(self._events, select.POLLIN)
        while poller.poll(max(deadline - time.monotonic(), 0) * 1000):
            if self._hear() is None:
                return

    def _close(self) -> None:
        for fd in list(self._captures):
            for _ in range(_CHUNKS_IN_A_PIPE):
                if not self._drain(fd):
                    break
        self._close_stdin()
        for fd in self._captures:
            os.close(fd)
        self._poller.close()
        self._events.close()
