"""The launcher: holds each order to the plan, and forks a supervisor for it."""

import functools
import gc
import os
import select
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from safemcp.core.errors import ConfinementError
from safemcp.core.linux.processes import become_subreaper
from safemcp.core.process import tree
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import BadMessage
from safemcp.core.process.helper import start_helper
from safemcp.core.process.messages import Ended, Failed, Finished, Run
from safemcp.core.sandbox import publish
from safemcp.core.sandbox.broker.debuggers import names_a_debugger
from safemcp.core.sandbox.guard import Guard, Watch, inode_of
from safemcp.core.sandbox.index import is_socket
from safemcp.core.sandbox.ledger import Ledger
from safemcp.core.sandbox.plan import Confinement, Plan, Shape
from safemcp.core.sandbox.runtimes.interface import Runtime
from safemcp.core.sandbox.supervisor import supervise, wake_on_child_exit

# A build makes inotify events by the thousand. They are taken in batches, and always before they matter.
_BATCH_SECONDS = 0.05


class Links(NamedTuple):
    """What the launcher is given by the keeper. `published` listen on the host."""

    caller: Channel
    proxy: Channel
    published: Sequence[socket.socket]
    ledger: Ledger


class _Supervisor(NamedTuple):
    pid: int
    channel: Channel
    key: object  # what it was set up for


class _Running(NamedTuple):
    supervisor: _Supervisor
    events: Channel
    watch: Watch


class Launcher:
    def __init__(self, plan: Plan, runtime: Runtime, guard: Guard, links: Links) -> None:
        self._plan = plan
        self._runtime = runtime
        self._guard = guard
        self._caller = links.caller
        self._proxy = links.proxy
        self._published = {listener.fileno(): listener for listener in links.published}
        self._ledger = links.ledger
        self._sockets = {grant.path for grant in plan.grants if is_socket(grant.path)}  # services make theirs anew
        self._identities = {grant.path: os.stat(grant.path) for grant in plan.grants}
        self._running: dict[int, _Running] = {}  # by the descriptor of the supervisor's channel
        self._children: set[int] = set()
        self._spare: _Supervisor | None = None
        grants = tuple(dict.fromkeys((grant.path, grant.writable) for grant in plan.grants))
        self._last_shape = Shape(grants, network=bool(plan.policy.host_patterns), piped=True)
        self._wake, self._waker = wake_on_child_exit()

    def serve(self) -> None:
        """Until the caller hangs up."""
        become_subreaper()
        with suppress(ConfinementError):  # the first command will be told
            self._guard.admit()
        gc.freeze()  # a collection in a child would copy every page that it visits
        self._get_ready()
        rest_until = 0.0
        while True:
            fd = self._next_ready(resting=time.monotonic() < rest_until)
            if fd in self._running:
                self._finish(fd)
            elif fd == self._wake:
                os.read(self._wake, 4096)
                self._reap()
            elif fd == self._caller.fileno():
                if not self._take_order():
                    return
            elif fd in self._published:
                self._runtime.publish(self._published[fd], self._ledger, self._proxy)
            elif fd is not None:
                self._guard.refresh()
                rest_until = time.monotonic() + _BATCH_SECONDS

    def _next_ready(self, *, resting: bool) -> int | None:
        """One at a time, since handling it may close a descriptor and reuse its number."""
        poller = select.poll()
        for fd in (*self._running, self._wake, self._caller.fileno()):
            poller.register(fd, select.POLLIN)
        if self._published and not publish.has_room(self._proxy):  # new connections wait in their queue meanwhile
            resting = True
        else:
            for fd in self._published:
                poller.register(fd, select.POLLIN)
        if not resting and self._guard.index.fd >= 0:
            poller.register(self._guard.index.fd, select.POLLIN)
        return next((fd for fd, _ in poller.poll(_BATCH_SECONDS * 1000 if resting else None)), None)

    def _take_order(self) -> bool:
        """False once the caller has hung up."""
        try:
            run = self._caller.receive(Run)
        except BadMessage:  # we had no room for its descriptors, and their closing tells the caller
            return True
        if run is None:
            return False
        events = Channel(run.events.fd)
        try:
            self._start(run, events)
        except (OSError, RuntimeError) as error:
            with events, suppress(OSError):
                events.send(Failed(str(error)))
                events.send(Ended())
        finally:
            for given in run.stdio:
                os.close(given.fd)
        return True

    def _start(self, run: Run, events: Channel) -> None:
        self._guard.admit()
        order = run.order
        debugs = order.tty or names_a_debugger(order.argv)
        grants = tuple(grant for grant in order.grants if grant[0] not in self._sockets or is_socket(grant[0]))
        shape = Shape(grants, network=bool(order.hosts), piped=order.piped, tty=order.tty, debugs=debugs)
        self._require_within_plan(shape)
        shape = self._with_brokering(shape)
        stdio = [given.fd for given in run.stdio]
        if self._plan.owner:
            for fd in stdio:
                if os.fstat(fd).st_dev == os.fstat(self._wake).st_dev:
                    os.fchown(fd, *self._plan.owner)  # a pipe: the command could not otherwise open /dev/stdout
        supervisor = self._supervisor_for(shape, events, stdio)
        try:
            supervisor.channel.send(run)
        except OSError:
            supervisor.channel.close()
            raise
        self._last_shape = shape._replace(tty=False, debugs=False)
        self._running[supervisor.channel.fileno()] = _Running(supervisor, events, self._guard.begin(shape))

    def _with_brokering(self, shape: Shape) -> Shape:
        needed = self._guard.brokering(writes=bool(shape.writable))
        return shape._replace(brokering=self._runtime.brokering(shape, needed) if self._plan.broker else needed)

    def _require_within_plan(self, shape: Shape) -> None:
        """The caller is not trusted to stay within the policy."""
        for path, writable in shape.grants:
            grant = self._guard.index.rules.grant_for(path)
            if grant is None or (writable and not grant.writable) or os.path.normpath(path) != path:
                raise RuntimeError(f"{path} is beyond the sandbox's policy")
            is_same = os.path.samestat(os.stat(grant.path), self._identities[grant.path])
            if not (is_same or (path in self._sockets and is_socket(path))):
                raise RuntimeError(f"{grant.path} was replaced after the sandbox started, so restart it")

    def _key(self, shape: Shape) -> object:
        """A supervisor that was set up under an equal key is as good as a new one."""
        # Landlock's rules name inodes, and an upgrade replaces a program's.
        grants = [(os.path.realpath(path), inode_of(path)) for path, _ in shape.grants]
        programs = [inode_of(path) for path in self._plan.programs]
        return shape, grants, programs, self._guard.version()

    def _supervisor_for(self, shape: Shape, events: Channel, stdio: list[int]) -> _Supervisor:
        key = self._key(shape)
        spare, self._spare = self._spare, None
        if spare and spare.key == key and spare.pid in self._children:
            return spare
        if spare:
            spare.channel.close()
        if shape.piped:
            return self._fork(shape, key, [events.fileno(), *stdio])
        return self._fork(shape, key, [events.fileno()], stdio)

    def _fork(self, shape: Shape, key: object, in_hand: list[int], stdio: Sequence[int] = ()) -> _Supervisor:
        """`in_hand` are descriptors that it will be sent, and so must not inherit. It needs `stdio` for Landlock."""
        ours = [self._caller.fileno(), self._wake, self._waker, *self._published, *in_hand]
        for running in self._running.values():
            ours += [running.events.fileno(), running.supervisor.channel.fileno()]
        if self._guard.index.fd >= 0:
            ours.append(self._guard.index.fd)
        confinement = Confinement(self._plan, shape, self._guard.index.rules, self._guard.marks(), self._ledger, stdio)
        main = functools.partial(supervise, self._runtime, confinement, self._proxy)
        pid, channel = start_helper(main, withhold=ours, fork=self._runtime.fork)
        self._children.add(pid)
        return _Supervisor(pid, channel, key)

    def _get_ready(self) -> None:
        """Set up for another command like the last, while the caller is busy with the result."""
        if self._spare is None and self._last_shape.piped and not self._running:
            with suppress(OSError, RuntimeError):
                self._require_within_plan(self._last_shape)
                shape = self._with_brokering(self._last_shape)
                self._spare = self._fork(shape, self._key(shape), [])

    def _finish(self, fd: int) -> None:
        supervisor, events, watch = self._running.pop(fd)
        finished = supervisor.channel.receive(Finished)
        if finished is None:  # it was killed, and its command has fallen to us
            self._children.discard(supervisor.pid)
            tree.kill_all(spare=self._children)
        if finished and finished.can_run_another and self._spare is None:
            self._spare = supervisor
        else:
            supervisor.channel.close()
        denials = self._guard.end(watch)
        with events, suppress(OSError):
            events.send(Ended(denials))
        self._get_ready()

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                self._children.discard(pid)
