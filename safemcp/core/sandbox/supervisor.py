"""One command's supervisor: it sets the command up, holds it to its limits, and leaves nothing of it running.

Setting up takes several times as long as a short command does, and needs only the command's shape. So it happens first,
often before the command has been asked for, and then the supervisor and the confined process wait.
"""

import math
import os
import select
import signal
import time
from contextlib import suppress
from typing import NoReturn

from safemcp.core.linux.traps import wake_on_one_processor
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import BadMessage
from safemcp.core.process.messages import (
    Denied,
    Ended,
    Exited,
    Failed,
    Finished,
    Order,
    Run,
    Signal,
    Stdio,
    Stop,
)
from safemcp.core.sandbox.broker import table
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.git import install
from safemcp.core.sandbox.caller_link import CallerLink
from safemcp.core.sandbox.census import Census
from safemcp.core.sandbox.plan import Confinement
from safemcp.core.sandbox.runtimes.interface import Prepared, Runtime

_GRACE_SECONDS = 0.5
_SIGNALLED = 128  # a shell's exit code for a process that signal N ended is this plus N


def wake_on_child_exit() -> tuple[int, int]:
    """The ends of a pipe that becomes readable when a child exits, so that one `poll` can wait for everything."""
    wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return wake, waker


def _milliseconds_until(moment: float) -> int:
    return math.ceil(max(0, moment - time.monotonic()) * 1000)


def supervise(runtime: Runtime, confinement: Confinement, proxy: Channel, launcher: Channel) -> None:
    """`launcher` brings the orders, and closes when the launcher is gone or no longer wants us."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
    wake, _ = wake_on_child_exit()
    prepared: Prepared
    try:
        prepared = runtime.prepare(confinement)
    except Exception as error:
        prepared = _Unprepared(error)
    for fd in confinement.stdio:
        os.close(fd)

    while run := launcher.receive(Run):
        with Channel(run.events.fd) as events:
            outcome = _Command(confinement, prepared, run, events, proxy).run(wake, launcher)
            runtime.kill_all()
            prepared.finish()
            with suppress(OSError):
                events.send(outcome)
                # Only the launcher's scan could have more to say, so with nothing to find it need not be awaited.
                if confinement.plan.broker or not confinement.shape.writable:
                    events.send(Ended())
        again = isinstance(outcome, Exited) and time.monotonic() < prepared.reusable_until
        with suppress(OSError):
            launcher.send(Finished(again))  # sooner than our exit, which takes the namespaces down
        if not again:
            return
    runtime.kill_all()


class _Unprepared(Prepared):
    """Keeps the failure until there is a caller to tell."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def start(self, order: Order, stdio: Stdio) -> NoReturn:
        raise self._error


class _Command:
    def __init__(self, confinement: Confinement, prepared: Prepared, run: Run, events: Channel, proxy: Channel) -> None:
        self._confinement = confinement
        self._plan = confinement.plan
        self._prepared = prepared
        self._run = run
        self._events = events
        self._caller = CallerLink(run, events, proxy)

    def run(self, wake: int, launcher: Channel) -> Exited | Failed:
        try:
            for listening, target in self._prepared.listeners:
                with listening:
                    self._caller.to_proxy(listening, target, listening=True)
            try:
                failed = self._prepared.start(self._run.order, self._run.stdio)
            finally:
                for given in self._run.stdio:
                    os.close(given.fd)
            if failed:
                return Exited(failed, timed_out=False)
            broker = Context(self._confinement, self._prepared.view, self._caller)  # while the program loads
            try:
                return self._watch(broker, wake, launcher)
            finally:
                install.close_the_rest(broker)
        except Exception as error:
            return Failed(str(error))
        finally:
            self._caller.send_repeats()

    def _watch(self, broker: Context, wake: int, launcher: Channel) -> Exited | Failed:
        prepared, traps = self._prepared, self._prepared.traps
        poller = select.poll()
        questions = prepared.name_stub.fileno() if prepared.name_stub else None
        for fd in (wake, self._events.fileno(), launcher.fileno(), traps, questions):
            if fd is not None:
                poller.register(fd, select.POLLIN)
        if traps is not None:
            wake_on_one_processor(traps)
        census = Census(self._plan.policy.commands, prepared)
        deadline = time.monotonic() + self._run.order.timeout
        stopping = killed = timed_out = False

        while True:
            must_stop = False
            for fd, condition in poller.poll(_milliseconds_until(min(deadline, census.due))):
                if fd == wake:
                    os.read(wake, 4096)
                    if (code := self._reap()) is not None:
                        return self._outcome(code, stopping=stopping, timed_out=timed_out)
                elif fd == traps and condition & select.POLLIN:
                    table.serve(fd, broker)
                elif fd == traps:  # no process is left to make a call
                    poller.unregister(fd)
                elif fd == questions and prepared.name_stub:  # only now, since it may have to start the proxy
                    poller.unregister(fd)
                    with suppress(OSError):
                        self._caller.to_name_stub(prepared.name_stub)
                elif fd == launcher.fileno() or not self._forward_signal():
                    poller.unregister(fd)
                    must_stop = True

            now = time.monotonic()
            if killed and now >= deadline:  # a tracer of its own is keeping its exit from us
                return Exited(_SIGNALLED + signal.SIGKILL, timed_out)
            if stopping and now >= deadline:
                prepared.signal(signal.SIGKILL)
                killed = True
                deadline = now + _GRACE_SECONDS
            elif not stopping and (must_stop or now >= deadline):
                prepared.signal(signal.SIGTERM)  # first a chance to tidy up: git removes its lock files on this
                stopping, timed_out = True, not must_stop
                deadline = now + _GRACE_SECONDS
            if now >= census.due:
                self._caller.send_repeats()
                if excess := census.take():
                    self._caller.deny(excess)
                    prepared.signal(signal.SIGKILL)
                    if not killed:
                        stopping = killed = True
                        deadline = now + _GRACE_SECONDS

    def _forward_signal(self) -> bool:
        """False if the caller asks us to stop instead, or is gone."""
        with suppress(BadMessage):
            request = self._events.receive(Signal, Stop)
            if isinstance(request, Signal):
                self._prepared.signal(request.number)
                return True
        return False

    def _reap(self) -> int | None:
        """The command's exit code, if it is among the children that have ended."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return None
            if pid == self._prepared.pid and not os.WIFSTOPPED(status):  # it may have asked us to trace it
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else _SIGNALLED - code

    def _outcome(self, code: int, *, stopping: bool, timed_out: bool) -> Exited | Failed:
        if not stopping and (reason := self._prepared.own_failure(code)):
            return Failed(reason)
        if denial := self._prepared.own_denial():
            self._caller.deny(denial)
        if code == _SIGNALLED + signal.SIGXFSZ:
            size = self._plan.policy.commands.max_file_size
            message = f"A file reached {size} bytes. The operator can raise --max-file-size."
            self._caller.deny(Denied("limit", "file-size", message))
        return Exited(code, timed_out)
