"""Commands on the kernel of a virtual machine, which the sandbox's commands share.

    supervisor ── bridge ─┐                        ┌─ leader ── command
    supervisor ── bridge ─┴─ hub ══ monitor ══ agent ┴─ leader ── command

The guest has no disk and no network device, and is trusted with nothing. Each command has a bridge on the host, which
is a native command in every way: the same supervisor, mounts, Landlock rules, broker and proxy. The guest gets the
command's files and connections only from that bridge. So this runtime has no rules of its own, and a guest whose
kernel has fallen has the system's files, and what the commands that are running have anyway.
"""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress

from safemcp.core.confine import allowlists
from safemcp.core.errors import ConfinementError
from safemcp.core.policy.paths import within_any
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.rules import Rules
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.sandbox import command
from safemcp.core.sandbox.guard import Guard
from safemcp.core.sandbox.index import is_socket
from safemcp.core.sandbox.ledger import Ledger
from safemcp.core.sandbox.plan import Brokering, Confinement, Plan, Shape
from safemcp.core.sandbox.runtimes.interface import Layers, Prepared, Runtime, Trial, View
from safemcp.core.sandbox.runtimes.landlock import Landlock
from safemcp.core.sandbox.runtimes.microvm import image, machine, parts
from safemcp.core.sandbox.runtimes.microvm.bridge import Bridge, Guest
from safemcp.core.sandbox.runtimes.microvm.hub import BOOT_SECONDS
from safemcp.core.sandbox.runtimes.microvm.protocol import TEMP, Join
from safemcp.core.sandbox.runtimes.namespaces import Namespaces
from safemcp.core.sandbox.runtimes.private_root import HOME

_EMULATED = (
    "The microVM is emulated, because {}. That is slow, and qemu does not treat emulation as a security boundary: only "
    "the sandbox around qemu is one."
)


def choose(policy: Policy, lacking: str, *, can_trap: bool) -> Runtime:
    """`lacking` says why there are no namespaces, if there are none."""
    runtime = _OnHost(lacking, can_trap=can_trap) if lacking else _InNamespaces(can_trap=can_trap)
    runtime.take(parts.find(policy.commands.kernel, emulate=policy.commands.emulate))
    return runtime


class _MicroVM(Runtime):
    """What it changes in the native runtime that confines its bridges, which is what `super()` reaches."""

    trial_seconds = BOOT_SECONDS + 30

    def take(self, found: parts.Parts) -> None:
        self._parts = found
        self.tools = [found.monitor.program, found.python]

    def refuse(self, rules: Rules, layers: Layers) -> None:
        super().refuse(rules, layers)  # type: ignore[safe-super]
        policy, granted = rules.policy, [grant.path for grant in rules.grants]
        if not (layers.landlock and layers.can_trap):
            reason = "--runtime microvm needs Landlock and seccomp with a listener, to confine its monitor and bridges."
            raise _unenforceable(reason, "Drop --without, or see `safemcp doctor`.")
        if policy.commands.programs:
            reason = "The host cannot limit which programs run in a microVM."
            raise _unenforceable(reason, "Drop `programs`, or use the native runtime.")
        for path in filter(is_socket, granted):
            raise _unenforceable(f"A microVM cannot reach the socket {path}.", "Drop it, or use the native runtime.")
        if policy.ask and policy.commands.publish:
            reason = "After an approval, commands would run in another microVM, which --publish does not reach."
            raise _unenforceable(reason, "Drop --ask or --publish.")
        writable = [grant.path for grant in rules.grants if grant.writable]
        writable += [os.path.realpath(policy.commands.home)] if policy.commands.home else []
        for path in self._parts.files:
            if within_any(path, writable):
                raise _unenforceable(f"A command could replace {path}, which the microVM is made of.", "Move it.")
        if within_any(self._parts.python, granted):
            reason = f"The guest starts {self._parts.python} before it has any grant, and that lies in one."
            raise _unenforceable(reason, "Drop that grant: commands can read the system and toolchains without it.")

    def provide(self, rules: Rules) -> None:
        self._image = image.provide(self._parts, rules)
        self._seccomp = allowlists.for_command_in_guest().compile()

    def environment(self, plan: Plan) -> dict[str, str]:
        return {"HOME": HOME, "TMPDIR": TEMP}

    def warnings(self, policy: Policy, layers: Layers) -> list[str]:
        warnings = super().warnings(policy, layers)
        if any(os.path.isfile(path) for path in policy.write):
            warnings.append("In a microVM, SQLite cannot keep its journal beside a file that is granted alone.")
        if not self._parts.monitor.accelerated:
            warnings.append(_EMULATED.format("--emulate is set" if policy.commands.emulate else parts.why_no_kvm()))
        return warnings

    def try_out(self, run: Trial) -> list[str]:
        """This boots the guest, so that one that cannot work here stops the start, and not each command."""
        exit_code, _, stderr = run(["/bin/sh", "-c", ":"])
        if exit_code:
            cause = stderr[-500:].decode(errors="replace").strip() or f"a trial ended with the code {exit_code}."
            reason = f"The microVM cannot run a command: {cause}"
            raise ConfinementError("sandbox-failed", reason, "See `safemcp doctor`. If KVM is at fault, try --emulate.")
        return []

    def enter(self, plan: Plan, rules: Rules, keeper: Channel, joined: Sequence[int]) -> Guard:
        self._door = machine.start_starter(plan, self._parts.monitor, self._image)
        return super().enter(plan, rules, keeper, joined)  # type: ignore[safe-super]

    def brokering(self, shape: Shape, needed: Brokering) -> Brokering:
        """The broker knows git's reading of its index by flags that do not cross 9P, unless it sees every open."""
        return Brokering.NOTHING if super().brokering(shape, needed) is Brokering.NOTHING else Brokering.READS

    def publish(self, listener: socket.socket, ledger: Ledger, proxy: Channel) -> None:
        with suppress(OSError), listener.accept()[0] as outside:
            self._door.send(Join(Descriptor(outside.fileno()), port=listener.getsockname()[1]), wait=False)

    def waiting_process(self, confinement: Confinement, places: command.Places, view: View) -> Prepared:
        return Bridge(confinement, places, view, Guest(self._door, self._seccomp))


class _InNamespaces(_MicroVM, Namespaces):
    pass


class _OnHost(_MicroVM, Landlock):
    pass


def _unenforceable(reason: str, remedy: str) -> ConfinementError:
    return ConfinementError("unenforceable-rule", reason, remedy)
