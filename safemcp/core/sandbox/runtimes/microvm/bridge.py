"""A command's stand-in on the host: a process that is confined exactly as the command would be natively.

It opens files and connections when the guest asks, so the broker and the proxy judge and record them as that command's.
All that it reads from the guest is hostile, and none of it can get more than the command's own policy gives.
"""

import errno
import functools
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, NoReturn

from safemcp.core.confine.restriction import lower_limit
from safemcp.core.linux import privileges
from safemcp.core.policy.paths import outermost
from safemcp.core.process import tree
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import BadMessage, Descriptor
from safemcp.core.process.messages import Denied, Failed, Order, Signal, Stdio
from safemcp.core.sandbox import census, command
from safemcp.core.sandbox.plan import Confinement
from safemcp.core.sandbox.runtimes.interface import View
from safemcp.core.sandbox.runtimes.microvm import file_server
from safemcp.core.sandbox.runtimes.microvm.machine import allow_many_files
from safemcp.core.sandbox.runtimes.microvm.protocol import (
    RESOLVER,
    Answer,
    Begin,
    Connect,
    Connected,
    Control,
    Done,
    Join,
    Question,
    Start,
)
from safemcp.core.sandbox.runtimes.microvm.tree import Layout
from safemcp.core.sandbox.runtimes.private_root import HOME
from safemcp.core.text import printable

_FAILED = 125
_MAX_FROM_GUEST = 1 << 12
_MAX_PENDING = 64  # connections and questions
_ANSWER_SECONDS = 5
_DNS_PORT = 53
_CHUNK = 1 << 16


class Guest(NamedTuple):
    """The channel to the hub, and the filter that commands get in the guest."""

    door: Channel
    seccomp: bytes


class Bridge(command.WaitingProcess):
    """The supervisor's handle on it. Signals go to it, and reports come back, on a channel."""

    def __init__(self, confinement: Confinement, places: command.Places, view: View, guest: Guest) -> None:
        self._guest = guest
        self._tty = confinement.shape.tty  # the terminal is made in the guest
        self._to_bridge, self._to_supervisor = Channel.pair()
        self._host_home = HOME if HOME in places else confinement.plan.home
        if self._host_home in places:
            places = {**places, HOME: places[self._host_home]}
        self.kept_descriptors = [guest.door.fileno(), self._to_supervisor.fileno()]
        super().__init__(confinement._replace(shape=confinement.shape._replace(tty=False)), places, view)
        self._to_supervisor.close()
        self._to_bridge.socket.setblocking(False)

    # In the supervisor.

    def start(self, order: Order, stdio: Stdio) -> None:
        super().start(replace(order, tty=False), stdio)

    def signal(self, number: int) -> None:
        if number == signal.SIGKILL:  # the guest then ends the command, which meanwhile has no files or connections
            return super().signal(number)
        with suppress(OSError):
            self._to_bridge.send(Signal(number), wait=False)
        return None

    def count_tasks(self, usage: Sequence[tree.Usage]) -> int:
        return len(usage)  # the guest counts the command's own

    @functools.cached_property
    def _report(self) -> Failed | Denied | None:
        with suppress(OSError, BadMessage):
            report = self._to_bridge.receive(Failed, Denied)
            return report if isinstance(report, Failed | Denied) else None
        return None

    def own_failure(self, exit_code: int) -> str | None:
        return self._report.reason if exit_code == _FAILED and isinstance(self._report, Failed) else None

    def own_denial(self) -> Denied | None:
        return self._report if isinstance(self._report, Denied) else None

    # In the bridge.

    def _confine(self) -> int | None:
        privileges.set_dumpable(True)  # as an exec would. The broker must read our memory
        return command.confine_thread(self._confinement, self._places, self.view, traps=True)

    def _execute(self, order: Order, supervisor: Channel) -> NoReturn:
        import resource  # Windows lacks it, and importing must work there

        code = _FAILED
        try:
            supervisor.close()
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_IGN)
            lower_limit(resource.RLIMIT_FSIZE, self._confinement.plan.policy.commands.max_file_size)
            lower_limit(resource.RLIMIT_CORE, 0)
            allow_many_files()
            code = self._run(order)
        except BadMessage as error:
            self._to_supervisor.send(Failed(f"the microVM sent a message that is {error}."))
        except BaseException:
            self._to_supervisor.send(Failed(f"its bridge to the microVM failed: {traceback.format_exc(-1)}"))
        finally:
            os._exit(code)

    def _run(self, order: Order) -> int:
        plan = self._confinement.plan
        shown = {path: path for path in outermost(path for path, _ in self._confinement.shape.grants)}
        shown[HOME] = self._host_home
        start = self._start(order, tuple(shown), umask=os.umask(0))  # the guest applies it
        try:
            control, files, output = self._open_streams()
        except ConnectionError:
            self._to_supervisor.send(Failed("the process that boots the microVM has ended, so restart the server."))
            return _FAILED
        layout = Layout({f"/{position}": path for position, path in enumerate(shown.values())})
        _in_background(file_server.serve, files, layout)
        with suppress(OSError):  # the guest has failed, and the hub has said how
            control.send(start)
        _in_background(self._pass_signals_on, control)

        network = _Network(control, self._guest.door, own_network=self.view.own_network)
        while isinstance(event := control.receive(Connect, Question, Done, Failed), Connect | Question):
            network.begin(event)
        if not isinstance(event, Done):
            cause = printable(event.reason) if isinstance(event, Failed) else "it gave no exit code"
            self._to_supervisor.send(Failed(f"the command failed in the microVM: {cause}."))
            return _FAILED
        for thread in output:
            thread.join()
        if denial := census.killed_for(event.limit, plan.policy.commands):
            self._to_supervisor.send(denial)
        return event.code % 256

    def _start(self, order: Order, places: tuple[str, ...], umask: int) -> Start:
        plan = self._confinement.plan
        limits = plan.policy.commands
        return Start(
            order=order,
            tty=self._tty,
            places=places,
            uid=os.getuid(),
            gid=os.getgid(),
            groups=tuple(os.getgroups()),
            umask=umask,
            hostname=os.uname().nodename,
            now=time.time(),
            seccomp=self._guest.seccomp.hex(),
            max_memory=limits.max_memory,
            max_processes=limits.max_processes,
            max_file_size=limits.max_file_size,
            services=(*plan.services, ("127.0.0.1", plan.proxy_port)) if plan.policy.host_patterns else (),
            published=tuple(limits.publish),
        )

    def _open_streams(self) -> tuple[Control, socket.socket, list[threading.Thread]]:
        """The hub gets pipes, and not our stdio, which may be the operator's terminal and must stay blocking."""
        control, far_control = socket.socketpair()
        files, far_files = socket.socketpair()
        (far_stdin, stdin), (stdout, far_stdout), (stderr, far_stderr) = os.pipe(), os.pipe(), os.pipe()
        far = [far_control.detach(), far_files.detach(), far_stdin, far_stdout, far_stderr]
        self._guest.door.send(Begin(*map(Descriptor, [*far, self._to_supervisor.fileno()])))
        for fd in far:
            os.close(fd)
        _in_background(_copy, 0, stdin)
        output = [_in_background(_copy, stdout, 1), _in_background(_copy, stderr, 2)]
        return Control(control, _MAX_FROM_GUEST), files, output

    def _pass_signals_on(self, control: Control) -> None:
        with suppress(OSError):
            while request := self._to_supervisor.receive(Signal):
                control.send(request)


class _Network:
    """Makes the command's connections and asks its DNS questions, as the command itself would natively."""

    def __init__(self, control: Control, door: Channel, *, own_network: bool) -> None:
        self._control = control
        self._door = door
        self._own_network = own_network
        self._room = threading.Semaphore(_MAX_PENDING)

    def begin(self, request: Connect | Question) -> None:
        self._room.acquire()
        _in_background(self._answer, request)

    def _answer(self, request: Connect | Question) -> None:
        try:
            with suppress(OSError, ValueError):  # an unanswered question is asked again
                self._control.send(self._connect(request) if isinstance(request, Connect) else self._ask(request))
        finally:
            self._room.release()

    def _connect(self, request: Connect) -> Connected:
        family = socket.AF_INET6 if ":" in request.host else socket.AF_INET
        try:
            socket.inet_pton(family, request.host)  # so that nothing is looked up
            with socket.socket(family) as stream:
                stream.setblocking(request.patient)
                with suppress(BlockingIOError):
                    stream.connect((request.host, request.port))
                self._door.send(Join(Descriptor(stream.fileno()), key=request.key))
        except (OSError, ValueError, OverflowError) as error:
            return Connected(request.key, getattr(error, "errno", None) or errno.EINVAL)
        return Connected(request.key, 0)

    def _ask(self, request: Question) -> Answer:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as stub:
            stub.connect((self._name_server(), _DNS_PORT))
            stub.settimeout(_ANSWER_SECONDS)
            stub.send(bytes.fromhex(request.packet))
            return Answer(request.key, stub.recv(_MAX_FROM_GUEST).hex())

    def _name_server(self) -> str:
        if not self._own_network:
            return "127.0.0.1"  # the broker leads any address with that port to the name stub
        with open(RESOLVER) as file:
            return file.read().split()[1]


def _in_background(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _copy(source: int, sink: int) -> None:
    """Closing both afterwards passes on an end of input, and a broken pipe."""
    with suppress(OSError):
        while data := os.read(source, _CHUNK):
            while data:
                data = data[os.write(sink, data) :]
    os.close(source)
    os.close(sink)
