"""What the proxy's process does: it takes sockets from its channel, and keeps each command's apart.

A socket comes with the events channel of its command. We close our end of that once the command has ended and all that
it asked for has been decided.
"""

import asyncio
import errno
import functools
import os
import select
import socket
import sys
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from safemcp.core.egress.direct import Caller, serve_direct
from safemcp.core.egress.gate import Failure, Gate, Resolver, system_resolver
from safemcp.core.egress.http import serve_http
from safemcp.core.egress.names import StandIns, Stub
from safemcp.core.egress.narrowing import Narrowing
from safemcp.core.egress.reports import Reporter
from safemcp.core.egress.streams import abort, prepare, tunnel
from safemcp.core.egress.tls import Authority
from safemcp.core.egress.vault import Vault
from safemcp.core.errors import PolicyError
from safemcp.core.policy.hosts import Hosts
from safemcp.core.policy.upstream import Upstreams
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import BadMessage
from safemcp.core.process.messages import AnswerNames, Narrow, NotConnected, Ready, Relay, Serve

MAX_CONNECTIONS = 256
MAX_NAME_STREAMS = 256
MAX_RELAYS = 512
_LINGER = 1.0
_RESOLVER_THREADS = 32

Target = tuple[str, int] | None


class Setup(NamedTuple):
    """What the proxy holds to, whatever it is sent later."""

    hosts: Hosts
    upstreams: Upstreams = Upstreams()
    vault: Vault = Vault()
    authority: Authority | None = None


def serve_and_exit(channel: Channel, setup: Setup) -> None:
    async def run() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_RESOLVER_THREADS))
        await serve(channel, setup, system_resolver)
        os._exit(0)  # without waiting for a thread that is stuck on DNS

    sys.unraisablehook = ignore_bad_tls_names
    asyncio.run(run())


def ignore_bad_tls_names(unraisable: "sys.UnraisableHookArgs") -> None:
    """The ssl module prints a hello's name if it is not ASCII, so a command could write to the operator's log."""
    if unraisable.exc_type is not UnicodeDecodeError:
        sys.__unraisablehook__(unraisable)


async def serve(channel: Channel, setup: Setup, resolve: Resolver) -> None:
    """Serve until the channel closes."""
    loop = asyncio.get_running_loop()
    commands: dict[int, _Command] = {}  # by the inode of the events channel
    ending: set[asyncio.Task[None]] = set()
    relays = _Tasks()
    stand_ins = StandIns()
    hosts, upstreams, vault, authority = setup
    for_now = Narrowing(hosts.patterns)
    changes = _Tasks()
    closed = asyncio.Event()

    def take_message() -> None:
        try:
            request: object = channel.receive(Serve, AnswerNames, Relay, Narrow)
        except BadMessage:  # we had no room for its descriptors, so the connection has been closed
            return
        if isinstance(request, Serve):
            take_connection(request)
        elif isinstance(request, AnswerNames):
            command = command_for(Channel(request.events.fd), report=True)
            command.answer_names(socket.socket(fileno=request.stream.fd), [hosts, _narrower(request.hosts), for_now])
        elif isinstance(request, Relay):
            _start_relay(relays, socket.socket(fileno=request.outside.fd), socket.socket(fileno=request.inside.fd))
        elif isinstance(request, Narrow):
            changes.start(narrow(request))
        else:
            closed.set()

    async def narrow(request: Narrow) -> None:
        with Channel(request.answer.fd) as answer, suppress(OSError):
            for command in commands.values():
                command.reporter.forget()
            await for_now.change(request.hosts)
            answer.send(Ready(), wait=False)

    def take_connection(request: Serve) -> None:
        stream = socket.socket(fileno=request.stream.fd)
        command = command_for(Channel(request.events.fd), report=request.report)
        gate = Gate([hosts, _narrower(request.hosts), for_now], resolve, command, upstreams, vault, authority)
        if request.listening:
            command.listen(stream, gate, request.target)
        else:
            answer = Channel(request.answer.fd) if request.answer else None
            command.serve(stream, gate, request.target, Caller(answer, patient=request.patient))

    def command_for(events: Channel, *, report: bool) -> _Command:
        key = os.fstat(events.fileno()).st_ino
        if key in commands:
            events.close()
        else:
            commands[key] = _Command(Reporter(events, silent=not report), stand_ins)
            hangups.register(events, select.EPOLLRDHUP)
        return commands[key]

    def end(key: int) -> None:
        command = commands.pop(key)
        hangups.unregister(command.reporter.events)
        task = loop.create_task(command.end())
        ending.add(task)
        task.add_done_callback(ending.discard)

    def take_hangups() -> None:
        for fd, _ in hangups.poll(0):
            end(os.fstat(fd).st_ino)

    # An epoll of our own, since asyncio cannot watch for a hang-up without watching for input.
    with select.epoll() as hangups:
        loop.add_reader(channel, take_message)
        loop.add_reader(hangups, take_hangups)
        await closed.wait()
        loop.remove_reader(channel)
        loop.remove_reader(hangups)
        for key in list(commands):
            end(key)
    await asyncio.gather(*ending, relays.cancel())


@functools.lru_cache(64)
def _narrower(patterns: tuple[str, ...]) -> Hosts:
    try:
        return Hosts(patterns)
    except PolicyError:
        return Hosts(())


class _Tasks:
    """Each has sockets, which are closed when it ends, even if it never got to start."""

    def __init__(self) -> None:
        self.running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[object, object, None], *streams: socket.socket) -> asyncio.Task[None]:
        def finish(task: asyncio.Task[None]) -> None:
            self.running.discard(task)
            for stream in streams:
                stream.close()

        task = asyncio.create_task(work)
        self.running.add(task)
        task.add_done_callback(finish)
        return task

    async def cancel(self) -> None:
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)


def _start_relay(relays: _Tasks, outside: socket.socket, inside: socket.socket) -> None:
    if len(relays.running) >= MAX_RELAYS:
        with outside, inside:
            abort(outside)
        return
    prepare(outside)
    prepare(inside)
    relays.start(tunnel(outside, inside), outside, inside)


class _Command:
    """All that the proxy holds for one command."""

    def __init__(self, reporter: Reporter, stand_ins: StandIns) -> None:
        self.reporter = reporter
        self._stand_ins = stand_ins
        self._loop = asyncio.get_running_loop()
        self._listeners: dict[socket.socket, tuple[Gate, Target]] = {}
        self._connections = _Tasks()
        self._name_streams = _Tasks()
        self._undecided: set[object] = set()  # the connections whose first request has not been reported yet
        self._all_decided = asyncio.Event()

    async def deny(self, target: str, message: str, rule: str) -> None:
        await self.reporter.deny(target, message, rule)
        self._decided(asyncio.current_task())

    async def allow(self, where: str) -> None:
        await self.reporter.allow(where)
        self._decided(asyncio.current_task())

    async def use(self, secret: str) -> None:
        await self.reporter.use(secret)

    def _decided(self, connection: object) -> None:
        self._undecided.discard(connection)
        if not self._undecided:
            self._all_decided.set()

    def answer_names(self, stream: socket.socket, lists: list[Hosts]) -> None:
        if len(self._name_streams.running) >= MAX_NAME_STREAMS:
            reason = f"A name was not looked up: the command has {MAX_NAME_STREAMS} DNS sockets open already."
            self.reporter.note_limit("lookups", f"{reason} Use fewer at once.")
            stream.close()
            return
        self._name_streams.start(Stub(lists, self._stand_ins, self.reporter).serve(stream), stream)

    def listen(self, listener: socket.socket, gate: Gate, target: Target) -> None:
        listener.setblocking(False)
        self._listeners[listener] = gate, target
        self._watch(listener)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            for _ in range(MAX_CONNECTIONS):
                self.serve(listener.accept()[0], *self._listeners[listener], Caller(None, patient=True))
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ECONNABORTED):  # out of descriptors, say: do not spin
                self._loop.remove_reader(listener)
                self._loop.call_later(1, self._watch, listener)

    def serve(self, stream: socket.socket, gate: Gate, target: Target, caller: Caller) -> None:
        if len(self._connections.running) >= MAX_CONNECTIONS:
            reason = f"A connection was refused: the command has {MAX_CONNECTIONS} open already. Use fewer at once."
            self.reporter.note_limit("connections", reason)
            caller.tell(NotConnected(errno.ECONNREFUSED))
            with stream:
                abort(stream)
            return

        def finish(task: asyncio.Task[None]) -> None:
            self._decided(task)
            caller.tell(NotConnected(errno.ECONNREFUSED))  # unless it has had its answer

        task = self._connections.start(self._converse(stream, gate, target, caller), stream)
        self._undecided.add(task)
        self._all_decided.clear()
        task.add_done_callback(finish)

    async def _converse(self, stream: socket.socket, gate: Gate, target: Target, caller: Caller) -> None:
        try:
            prepare(stream)
            if target is None:
                await serve_http(stream, gate)
            else:
                await serve_direct(stream, target, caller, gate, self._stand_ins)
        except Failure as failure:
            caller.tell(NotConnected(failure.code))
            abort(stream)
        except OSError:
            abort(stream)
        except asyncio.CancelledError:
            abort(stream)
            raise

    async def end(self) -> None:
        """A command may write and exit at once, so what it has written gets a moment to arrive."""
        for listener in self._listeners:
            self._accept(listener)
            self._loop.remove_reader(listener)
            listener.close()
        self._listeners.clear()
        await self._name_streams.cancel()
        with self.reporter.events, suppress(TimeoutError):
            if self._undecided:
                await asyncio.wait_for(self._all_decided.wait(), _LINGER)
        if self._connections.running:
            await asyncio.wait(self._connections.running, timeout=_LINGER)
            await self._connections.cancel()
