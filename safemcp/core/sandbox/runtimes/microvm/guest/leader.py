"""A command's leader: the first process of its namespaces, which sets it up, waits for it and reports how it ended.

The kernel kills all that is left in those namespaces when the leader exits.
"""

import os
import select
import signal
import socket
import time
from contextlib import suppress
from typing import NamedTuple, NoReturn

from safemcp.core.confine.restriction import restrict
from safemcp.core.linux import privileges
from safemcp.core.linux.files import close_all_but
from safemcp.core.process.channel import MAX_MESSAGE, Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.helper import start_helper
from safemcp.core.process.messages import Failed, Signal, Stdio, Trapping
from safemcp.core.sandbox import program
from safemcp.core.sandbox.runtimes.microvm.guest import root
from safemcp.core.sandbox.runtimes.microvm.guest.limits import Group
from safemcp.core.sandbox.runtimes.microvm.guest.network import Network
from safemcp.core.sandbox.runtimes.microvm.protocol import Answer, Connected, Control, Done, Start
from safemcp.core.sandbox.terminal import Terminal

_SIGNALLED = 128


class Streams(NamedTuple):
    control: int
    files: int
    stdio: tuple[int, int, int]


def lead(number: int, streams: Streams, agent: Channel) -> None:
    close_all_but([streams.control, streams.files, *streams.stdio, agent.fileno()])
    control = Control.on(streams.control, MAX_MESSAGE)
    if start := control.receive(Start):
        try:
            _Leader(number, start, control, agent).run(streams)
        except Exception as error:
            with suppress(OSError):
                control.send(Failed(str(error)[:500]))


class _Leader:
    def __init__(self, number: int, start: Start, control: Control, agent: Channel) -> None:
        self._start = start
        self._control = control
        self._network = Network(number, start, control, agent)
        self._group = Group(number, start)
        self._wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def run(self, streams: Streams) -> None:
        start = self._start
        if time.time() < start.now:  # as after the host has slept
            time.clock_settime(time.CLOCK_REALTIME, start.now)
        socket.sethostname(start.hostname)
        try:
            root.finish(streams.files, start.places, self._network.name_stub.getsockname()[0])
            terminal = Terminal() if start.tty else None
            stdio = (terminal.device,) * 3 if terminal else streams.stdio
            for fd in stdio:
                os.fchown(fd, start.uid, start.gid)  # or it could not open /dev/stdout
            pid, channel = start_helper(lambda leader: self._become(stdio, leader))
            if terminal:
                given: Stdio = Descriptor(streams.stdio[0]), Descriptor(streams.stdio[1]), Descriptor(streams.stdio[2])
                terminal.connect(given)
            for fd in streams.stdio:
                os.close(fd)
            code = self._watch(pid, _await_exec(channel))
        finally:
            _kill_all()
            limit = self._group.exceeded()
            self._group.remove()
        if terminal:
            terminal.drain()
        self._control.send(Done(code, limit))

    def _become(self, stdio: tuple[int, ...], leader: Channel) -> NoReturn:
        start = self._start
        try:
            self._group.enter()
            os.setsid()
            for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT):
                signal.signal(number, signal.SIG_DFL)
            for position, fd in enumerate(stdio):
                os.dup2(fd, position)
            if start.tty:
                os.login_tty(0)
            os.umask(start.umask)
            os.setgroups(start.groups)
            os.setresgid(start.gid, start.gid, start.gid)
            os.setresuid(start.uid, start.uid, start.uid)
            os.chdir(start.order.cwd)
            privileges.set_dumpable(True)
            listener = restrict(None, bytes.fromhex(start.seccomp), listen=True)
            assert listener
            leader.send(Trapping(Descriptor(listener)))
            close_all_but([leader.fileno()])
            self._group.apply_to_process()
        except Exception as error:
            leader.send(Failed(str(error)))
            os._exit(1)
        program.execute(start.order)

    def _watch(self, pid: int, traps: int) -> int:
        poller = select.poll()
        for fd in (self._wake, self._control.fileno(), self._network.name_stub.fileno(), traps):
            poller.register(fd, select.POLLIN)
        poller.register(self._group.refusals, select.POLLPRI)
        while True:
            ready = [(self._control.fileno(), select.POLLIN)] if self._control.has_message else poller.poll()
            for fd, condition in ready:
                if fd == self._wake:
                    os.read(fd, 4096)
                    if (code := _reap(pid)) is not None:
                        return code
                elif fd == traps and condition & select.POLLIN:
                    self._network.connect(traps)
                elif fd == traps:
                    poller.unregister(fd)
                elif fd == self._network.name_stub.fileno():
                    self._network.ask()
                elif fd == self._group.refusals or not self._obey(pid):
                    return _SIGNALLED + signal.SIGKILL

    def _obey(self, pid: int) -> bool:
        """False if the bridge has gone."""
        request = self._control.receive(Signal, Connected, Answer)
        if isinstance(request, Signal):
            with suppress(OSError):
                os.killpg(pid, request.number)
        elif isinstance(request, Connected):
            self._network.connected(request)
        elif isinstance(request, Answer):
            self._network.answer(request)
        return request is not None


def _await_exec(channel: Channel) -> int:
    """Gives the descriptor that brings the command's connections."""
    with channel:
        report = channel.receive(Trapping, Failed)
        if isinstance(report, Trapping):
            return report.listener.fd
    raise RuntimeError(report.reason if isinstance(report, Failed) else "it was killed before it started")


def _reap(command: int) -> int | None:
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return None
        if pid == command and not os.WIFSTOPPED(status):
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else _SIGNALLED - code


def _kill_all() -> None:
    """Before the end is reported, so that every file has been written and closed by then."""
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
