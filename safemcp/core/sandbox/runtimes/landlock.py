"""Commands under Landlock and seccomp alone, for a host that has no namespaces to give.

They share the host's mounts, network and processes. What Landlock cannot judge of those is trapped for the broker.
"""

import os
import stat
from collections.abc import Sequence

from safemcp.core.confine import allowlists
from safemcp.core.errors import ConfinementError
from safemcp.core.linux.landlock import DEVICE, READ
from safemcp.core.policy.grants import nested_read_only
from safemcp.core.policy.paths import ancestors, within_any
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.rules import Rules
from safemcp.core.process import tree
from safemcp.core.process.channel import Channel
from safemcp.core.sandbox import command, ownership
from safemcp.core.sandbox.guard import MAX_SHOWN, BrokerGuard, Guard, ScanningGuard
from safemcp.core.sandbox.index import Index, too_deep
from safemcp.core.sandbox.ledger import Ledger
from safemcp.core.sandbox.plan import DEVICES, Brokering, Confinement, Plan, Shape, State
from safemcp.core.sandbox.runtimes.interface import Layers, Prepared, Runtime, View
from safemcp.core.text import printable

_SEE_DOCTOR = "See `safemcp doctor` for what this host lacks."
# The rest of /proc stays closed: it shows every process's command line.
_PROC = ("cpuinfo", "meminfo", "stat", "loadavg", "uptime", "version", "filesystems", "sys/vm/overcommit_memory")


class Landlock(Runtime):
    """`lacking` says why there are no namespaces."""

    namespaces = False

    def __init__(self, lacking: str, *, can_trap: bool) -> None:
        self.traps_connections = can_trap
        self._lacking = lacking
        self._other_tasks = 0

    def refuse(self, rules: Rules, layers: Layers) -> None:
        policy = rules.policy
        if (policy.host_patterns or policy.commands.publish) and not layers.can_trap:
            reason = "Without namespaces, --allow-host and --publish need seccomp and a listener for its trapped calls."
            raise ConfinementError("unenforceable-rule", reason, f"Drop the hosts and ports. {_SEE_DOCTOR}")
        if not layers.no_broker:
            return
        for path in map(os.path.realpath, policy.sealed):
            if (around := rules.grant_for(path)) and around.writable:
                reason = f"With neither namespaces nor the broker, commands could change {path}, which is sealed."
                raise ConfinementError("unenforceable-rule", reason, f"Move it out of the grant. {_SEE_DOCTOR}")
        if policy.deny:
            raise _unenforceable(f"--deny {' '.join(policy.deny)}")
        if nested := nested_read_only(rules.grants):
            raise _unenforceable(f"--read-only {' '.join(nested)}, inside a writable directory,")
        for rule in policy.rules:
            if rule.in_force and rule.paths:
                raise _unenforceable(f"the rule {rule.name}")

    def allowlist(self, policy: Policy, layers: Layers) -> allowlists.Allowlist:
        return allowlists.for_command_on_host(
            layers.landlock, can_trap=layers.can_trap, may_trace=not self._why_no_tracing(layers.landlock)
        )

    def _why_no_tracing(self, landlock: frozenset[str]) -> str:
        return "" if landlock else "with neither namespaces nor Landlock, it would reach the user's other programs"

    def environment(self, plan: Plan) -> dict[str, str]:
        # With a search domain, libc would ask the name stub about names that nobody meant.
        return {"HOME": plan.home, "TMPDIR": f"{plan.state}/tmp", "LOCALDOMAIN": "."}

    def warnings(self, policy: Policy, layers: Layers) -> list[str]:
        if not (layers.no_broker and policy.write):
            return []
        lacking = f"without namespaces ({self._lacking}) and without the write broker ({layers.no_broker})"
        lost = ".git and the other protected paths are writable, and a change to one is only reported"
        return [f"Commands run {lacking}: {lost}. {_SEE_DOCTOR}"]

    def enter(self, plan: Plan, rules: Rules, keeper: Channel, joined: Sequence[int]) -> Guard:
        uid = plan.owner[0] if plan.owner else os.getuid()
        if uid != 0:  # the kernel's limit exempts root
            self._other_tasks = tree.tasks_of_user(uid)
        if plan.broker:
            return BrokerGuard(rules, mask_sockets=False)
        guard = _RefusingGuard(Index(rules, can_mask=False))
        guard.admit()
        return guard

    def brokering(self, shape: Shape, needed: Brokering) -> Brokering:
        """Here the broker also stands in for /dev/shm, and for a /proc of the command's own."""
        return Brokering.READS if shape.debugs or needed is Brokering.READS else Brokering.WRITES

    def listening_port(self, ledger: Ledger, port: int) -> int | None:
        return ownership.listening_port(ledger, port)

    def prepare(self, confinement: Confinement) -> Prepared:
        places = command.open_places(confinement, confinement.plan.home)
        command.drop_privileges(confinement.plan)
        view = self._view(confinement.plan)
        command.confine_supervisor(confinement, places, view)
        return self.waiting_process(confinement, places, view)

    def waiting_process(self, confinement: Confinement, places: command.Places, view: View) -> Prepared:
        return _Command(confinement, places, view, self._other_tasks)

    def _view(self, plan: Plan) -> View:
        return host_view(plan)._replace(no_tracing=self._why_no_tracing(plan.landlock))


def _unenforceable(rule: str) -> ConfinementError:
    reason = f"With neither namespaces nor the broker, {rule} cannot be enforced on commands."
    return ConfinementError("unenforceable-rule", reason, f"Drop the rule or narrow the grant. {_SEE_DOCTOR}")


def host_view(plan: Plan) -> View:
    system = [(path, READ | command.execute_right(plan)) for path in plan.fixed]
    system += [(f"/proc/{name}", READ) for name in _PROC]
    system += [(path, DEVICE) for path in (*DEVICES, "/dev/ptmx")]
    supervisor_only = [("/proc", READ), ("/dev/pts", DEVICE)]
    private = [f"{plan.state}/tmp", plan.home]
    if not plan.broker or within_any("/dev/shm", (grant.path for grant in plan.grants)):
        return View(plan.landlock, system, private, supervisor_only)
    shared_memory = f"{plan.state}/shm"
    return View(plan.landlock, system, [*private, shared_memory], supervisor_only, shared_memory=shared_memory)


class _Command(command.WaitingProcess):
    def _confine(self) -> int | None:
        view = self.view._replace(system=[*self.view.system, ("/proc/self", READ)])  # only here is that the command's
        return command.confine_thread(self._confinement, self._places, view, traps=True)


class _RefusingGuard(ScanningGuard):
    """Nothing can be masked, so no command starts while something needs to be."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self._made_by_commands: set[str] = set()

    def _changed(self, path: str, *, during_a_command: bool) -> None:
        if not during_a_command:  # the host did this, so what is there may now be a real secret
            self._made_by_commands.difference_update([path, *ancestors(path)])
        elif self.index.marks.get(path) is State.MASKED:
            self._made_by_commands.add(path)

    def admit(self) -> None:
        super().admit()
        for path, state in self.index.marks.items():
            if state is State.MASKED and (obstacle := self._obstacle(path)):
                what, remedy = obstacle
                shown = printable(path if len(path) <= MAX_SHOWN else f"{path[:MAX_SHOWN]}...")
                raise ConfinementError("unenforceable-rule", f"{shown} {what}.", f"{remedy}, or see `safemcp doctor`.")

    def _obstacle(self, path: str) -> tuple[str, str] | None:
        """What is wrong with a path that would be masked, and the remedy. None if it is harmless as it is."""
        unguarded = "and without the broker the protected and hidden names in it cannot be guarded"
        if too_deep(path):
            return f"lies too deep to be searched, {unguarded}", "Remove it, grant a narrower directory"
        if self.index.rules.conceals(path):
            if path in self._made_by_commands:
                return None
            what = "holds credentials, and with neither namespaces nor the broker it cannot be hidden from commands"
            return what, "Grant a narrower directory, lift the rule with --unprotect"
        # It is a directory that we cannot list. Its owner can, after a chmod; anyone else is kept out.
        try:
            status = os.lstat(path)
        except OSError:
            return None
        locked_by_a_command = path in self._made_by_commands and not status.st_mode & stat.S_IXUSR
        if status.st_uid != os.geteuid() or locked_by_a_command:
            return None
        return f"cannot be listed, {unguarded}", "Give it `chmod u+rx`, grant a narrower directory"
