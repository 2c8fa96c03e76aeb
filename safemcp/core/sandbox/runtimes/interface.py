"""What a way to run commands must provide. No code outside this folder asks which one is in use."""

import functools
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from safemcp.core.confine.allowlists import Allowlist
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.rules import Rules
from safemcp.core.process import tree
from safemcp.core.process.channel import Channel
from safemcp.core.process.messages import Denied, Order, Stdio
from safemcp.core.sandbox import publish
from safemcp.core.sandbox.guard import Guard
from safemcp.core.sandbox.ledger import Ledger
from safemcp.core.sandbox.plan import Brokering, Confinement, Plan, Shape

# A host and port that a connection is tunnelled to. None is the proxy itself.
Target = tuple[str, int] | None
# Runs a command that has no grant, and gives its exit code, stdout and stderr.
Trial = Callable[[Sequence[str]], tuple[int | None, bytes, bytes]]


class Layers(NamedTuple):
    """What this host gives under the policy. `no_broker` says why there is none, and is empty if there is one."""

    landlock: frozenset[str]
    seccomp: bool
    can_trap: bool
    no_broker: str


class View(NamedTuple):
    """What a command has besides its grants.

    Attributes:
        landlock: The features to bind it with.
        system: Paths, and its Landlock rights there.
        private: The directories that are its own to write.
        supervisor_only: Directories and rights that its supervisor needs. The broker opens nothing there for it.
        rest_is_read_only: Whether all else is mounted read-only. A descriptor from the host need not be.
        own_network: Whether its network is a namespace, and not the host's.
        shared_memory: A private directory that the broker is to put in the place of /dev/shm.
        no_tracing: Why it may not trace its own processes. Empty if it may.
        host_directories: The supervisor's descriptors for the unmounted directories of files that are granted alone.
    """

    landlock: frozenset[str] = frozenset()
    system: Sequence[tuple[str, int]] = ()
    private: Sequence[str] = ()
    supervisor_only: Sequence[tuple[str, int]] = ()
    rest_is_read_only: bool = False
    own_network: bool = False
    shared_memory: str | None = None
    no_tracing: str = ""
    host_directories: Mapping[str, int] = {}


class Prepared(ABC):
    """A command that is set up and confined, and waits to be told what it is. It lives in its supervisor.

    Attributes:
        pid: The command's first process, which leads a session.
        traps: Once it has started, the descriptor that brings its trapped calls, if it has any.
        listeners: If its connections are not trapped, the sockets on which they arrive, for the proxy.
        name_stub: The socket on which its DNS questions arrive, if they are not trapped.
        view: What it has besides its grants.
        reusable_until: The time, by `time.monotonic`, up to which it can start another command afterwards.
    """

    pid = 0
    traps: int | None = None
    listeners: Sequence[tuple[socket.socket, Target]] = ()
    name_stub: socket.socket | None = None
    view = View()
    reusable_until = 0.0

    @abstractmethod
    def start(self, order: Order, stdio: Stdio) -> int | None:
        """None once it runs, or else the exit code for a program that could not be run."""

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def finish(self) -> None:  # noqa: B027 - most have nothing to do
        """Once nothing of the command is left, and before its caller is told so."""

    def count_tasks(self, usage: Sequence[tree.Usage]) -> int:
        """Its processes and threads."""
        return sum(process.threads for process in usage)

    def own_failure(self, exit_code: int) -> str | None:
        """Why the runtime failed, if that and not the command is what this exit code tells of."""
        return None

    def own_denial(self) -> Denied | None:
        """Once it has ended: a limit that the runtime itself held it to."""
        return None


class Runtime(ABC):
    """It is made in the caller's process, and pickled for the launcher.

    Attributes:
        namespaces: Whether commands get their own mounts, network and processes.
        traps_connections: Whether the broker hears of each `connect`. A shared loopback depends on that.
        tools: Programs of its own, whose installations must be readable.
        has_broker: Whether a command's system calls reach the host's kernel, and so can be trapped.
        trial_seconds: How long a command of `try_out` may take.
    """

    namespaces: bool
    traps_connections: bool
    tools: Sequence[str] = ()
    has_broker = True
    trial_seconds = 30

    # In the caller.

    @abstractmethod
    def refuse(self, rules: Rules, layers: Layers) -> None:
        """Raise ConfinementError for what it cannot enforce."""

    def provide(self, rules: Rules) -> None:  # noqa: B027 - most need nothing
        """Make what it needs, once nothing has been refused."""

    @abstractmethod
    def allowlist(self, policy: Policy, layers: Layers) -> Allowlist: ...

    @abstractmethod
    def environment(self, plan: Plan) -> dict[str, str]:
        """HOME, TMPDIR, and any other variable that depends on what a command sees."""

    def warnings(self, policy: Policy, layers: Layers) -> list[str]:
        return []

    def try_out(self, run: Trial) -> list[str]:
        """Once the launcher is up. Raises ConfinementError if commands cannot run, and returns more warnings."""
        return []

    def unusable(self, text: str) -> str | None:
        """Why this cannot be passed in a command or its environment."""
        return None

    # In the launcher.

    @abstractmethod
    def enter(self, plan: Plan, rules: Rules, keeper: Channel, joined: Sequence[int]) -> Guard:
        """Set this process up to fork supervisors. What it raises stops the sandbox from starting.

        `joined` is what `open_namespaces` gave in the sandbox's first launcher, if this is another.
        """

    def open_namespaces(self) -> list[int]:
        """Those that all of the sandbox's commands share."""
        return []

    def brokering(self, shape: Shape, needed: Brokering) -> Brokering:
        """What a command gets of the broker, if the sandbox has one. `needed` is what the name rules take."""
        return needed

    def fork(self) -> int:
        """Fork a supervisor."""
        return os.fork()

    def listening_port(self, ledger: Ledger, port: int) -> int | None:
        """Where this process reaches a command that listens on `port`. None if that is known to be nowhere."""
        return port

    def publish(self, listener: socket.socket, ledger: Ledger, proxy: Channel) -> None:
        """Take one connection to a published port."""
        publish.forward(listener, functools.partial(self.listening_port, ledger), proxy)

    # In a supervisor.

    @abstractmethod
    def prepare(self, confinement: Confinement) -> Prepared:
        """Drop this process's privileges, and get a command ready."""

    def kill_all(self) -> None:
        """Leave nothing of the command, however far `prepare` got."""
        tree.kill_all()
