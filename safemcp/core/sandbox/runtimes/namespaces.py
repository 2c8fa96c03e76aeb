"""Commands in namespaces: each has a private root and its own processes, and they share a loopback and IPC.

A connection that leaves is trapped, which tells whose it is. Where calls cannot be trapped, each command has a loopback
of its own instead, on which the proxy listens.
"""

import os
import signal
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

from safemcp.core.confine import allowlists
from safemcp.core.errors import ConfinementError
from safemcp.core.linux import loopback, mounts
from safemcp.core.linux.landlock import DEVICE, READ
from safemcp.core.policy.paths import ancestors, within, within_any
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.rules import Rules
from safemcp.core.process.channel import Channel
from safemcp.core.process.messages import MapIds, Ready
from safemcp.core.sandbox import command
from safemcp.core.sandbox.guard import BrokerGuard, Guard, ScanningGuard, inode_of
from safemcp.core.sandbox.index import Index
from safemcp.core.sandbox.plan import DEVICES, Confinement, Plan, State
from safemcp.core.sandbox.runtimes import private_root
from safemcp.core.sandbox.runtimes.interface import Layers, Prepared, Runtime, Target, View
from safemcp.core.sandbox.runtimes.private_root import HOME, TEMP

_PRIVATE = ("/tmp", "/dev/shm", HOME, TEMP)
_NAME_STUBS = bytes([127, 53])
_DNS_PORT = 53
_ATTEMPTS = 8


class Namespaces(Runtime):
    namespaces = True

    def __init__(self, *, can_trap: bool) -> None:
        self.traps_connections = can_trap
        self._host_directories: dict[str, int] = {}

    def refuse(self, rules: Rules, layers: Layers) -> None:
        """Even without a broker, mounts can enforce every rule, for the names that exist."""
        if rules.policy.commands.publish and not self.traps_connections:
            reason = f"--publish needs a loopback that commands share, and here each has its own ({layers.no_broker})."
            raise ConfinementError("unenforceable-rule", reason, "Drop the ports, or see `safemcp doctor`.")

    def allowlist(self, policy: Policy, layers: Layers) -> allowlists.Allowlist:
        return allowlists.for_command_in_namespaces(can_trap=self.traps_connections)

    def environment(self, plan: Plan) -> dict[str, str]:
        # A grant at /tmp/a/b makes /tmp/a a read-only mount, so programs could not create /tmp/a. Put TMPDIR elsewhere.
        shown = (*plan.readable, *(grant.path for grant in plan.grants))
        return {"HOME": HOME, "TMPDIR": TEMP if any(within(path, "/tmp") for path in shown) else "/tmp"}

    def warnings(self, policy: Policy, layers: Layers) -> list[str]:
        if not (layers.no_broker and policy.write and self.has_broker):
            return []
        lost = "they can create protected paths such as .envrc, and that is only reported"
        return [f"Commands run without the write broker ({layers.no_broker}): {lost}."]

    def enter(self, plan: Plan, rules: Rules, keeper: Channel, joined: Sequence[int]) -> Guard:
        if joined:
            mounts.join_shared_namespaces(joined)
        else:
            _found_namespaces(keeper)
        if plan.broker:
            self._host_directories = private_root.hold_directories(plan)
        private_root.build(plan)
        # A command could connect to a host's socket through a grant, until Landlock learnt to refuse it.
        mask_sockets = "unix" not in plan.landlock
        if plan.broker:
            return BrokerGuard(rules, mask_sockets=mask_sockets)
        return _MountGuard(Index(rules, can_mask=True, mask_sockets=mask_sockets))

    def open_namespaces(self) -> list[int]:
        return mounts.open_shared_namespaces()

    def fork(self) -> int:
        return mounts.fork_into_namespaces(network=not self.traps_connections)

    def prepare(self, confinement: Confinement) -> Prepared:
        private_root.finish(confinement)
        listeners = [] if self.traps_connections else listen_for_proxy(confinement)
        name_stub = _listen_for_questions() if self.traps_connections else None
        places = command.open_places(confinement, HOME)
        command.drop_privileges(confinement.plan)
        view = _view(confinement)._replace(host_directories=self._host_directories)
        command.confine_supervisor(confinement, places, view)
        prepared = self.waiting_process(confinement, places, view)
        prepared.listeners, prepared.name_stub = listeners, name_stub
        return prepared

    def waiting_process(self, confinement: Confinement, places: command.Places, view: View) -> Prepared:
        return _Command(confinement, places, view)

    def kill_all(self) -> None:
        assert os.getpid() == 1
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)  # all in our own PID namespace, in one step that no fork can outrun
        with suppress(ChildProcessError):
            while True:
                os.wait()


def _found_namespaces(keeper: Channel) -> None:
    uid, gid = os.geteuid(), os.getegid()
    mounts.enter_user_namespace()
    if uid == 0:  # root needs other users' ids, to work in their directories, and cannot map those from inside
        keeper.send(MapIds())
    if uid != 0 or not keeper.receive(Ready):
        mounts.map_own_ids(uid, gid)
    mounts.enter_network_and_ipc()
    loopback.raise_loopback()
    loopback.add_second_address()
    loopback.open_low_ports()


def listen_for_proxy(confinement: Confinement) -> list[tuple[socket.socket, Target]]:
    """On the command's own loopback: the proxy's port, and each service of the host that is granted."""
    loopback.raise_loopback()
    if not confinement.shape.network:
        return []
    listeners = []
    for target in (None, *confinement.plan.services):
        address = target or ("127.0.0.1", confinement.plan.proxy_port)
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            listeners.append((socket.create_server(address, family=family), target))
        except OSError:
            if family == socket.AF_INET:  # a host may lack IPv6
                raise
    return listeners


def _listen_for_questions() -> socket.socket:
    """At an address that only this command's resolv.conf has, so that a refused name is told to the right caller."""
    stub = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    for _ in range(_ATTEMPTS):
        address = socket.inet_ntoa(_NAME_STUBS + os.urandom(2))
        with suppress(OSError):  # another command has that one
            stub.bind((address, _DNS_PORT))
            break
    else:
        raise RuntimeError(f"another command holds UDP port {_DNS_PORT} on every address, so stop that one")
    private_root.set_name_server(address)
    return stub


def _view(confinement: Confinement) -> View:
    plan = confinement.plan
    granted = [grant.path for grant in plan.grants]
    return View(
        landlock=plan.landlock - {"tcp", "udp", "abstract-unix"},  # its network is the sandbox's own
        system=[("/", READ | command.execute_right(plan)), *((path, DEVICE) for path in (*DEVICES, "/dev/pts"))],
        private=[path for path in _PRIVATE if not within_any(path, granted)],
        rest_is_read_only=True,
        own_network=True,
    )


class _Command(command.WaitingProcess):
    def _confine(self) -> int | None:
        return command.confine_thread(self._confinement, self._places, self.view, traps=True)


class _MountGuard(ScanningGuard):
    """Each mark becomes a mount, so a supervisor is good only for the marks that it was set up with."""

    def marks(self) -> Mapping[str, State]:
        return self.index.marks

    def version(self) -> object:
        # What a guarded link points to has a mount too, which falls off if the host replaces it.
        links = filter(os.path.islink, self.index.marks)
        return self.index.version, [(os.path.realpath(link), inode_of(link)) for link in links]

    def _out_of_reach(self) -> set[str]:
        marks = self.index.marks
        openings = [path for path, state in marks.items() if state is State.OPEN]
        return marks.keys() - {above for path in openings for above in (path, *ancestors(path))}
