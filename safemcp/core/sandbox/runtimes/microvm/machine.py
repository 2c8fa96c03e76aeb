"""The starter: boots a guest whenever a command wants one and there is none, and leaves nothing of it afterwards.

It reads nothing that a guest sends. The three processes that do are its children, each confined to the least that it
needs: the monitor, the server of the system's files, and the hub. None has a grant, a host or a way to make a socket.
"""

import functools
import os
import select
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

from safemcp.core.confine import allowlists
from safemcp.core.confine.restriction import lower_limit, restrict
from safemcp.core.linux import privileges
from safemcp.core.linux.files import close_all_but
from safemcp.core.linux.landlock import DEVICE, EXECUTE, READ, Ruleset
from safemcp.core.linux.processes import become_subreaper, die_with_parent
from safemcp.core.process import tree
from safemcp.core.process.channel import Channel
from safemcp.core.process.helper import blank, fork_detached, open_descriptors, start_helper
from safemcp.core.sandbox import command
from safemcp.core.sandbox.plan import Plan
from safemcp.core.sandbox.runtimes.microvm import file_server
from safemcp.core.sandbox.runtimes.microvm.hub import Hub
from safemcp.core.sandbox.runtimes.microvm.image import Image
from safemcp.core.sandbox.runtimes.microvm.monitor import Machine, Monitor
from safemcp.core.sandbox.runtimes.microvm.parts import KVM
from safemcp.core.sandbox.runtimes.microvm.system import System, open_system

_KERNEL_ARGUMENTS = (
    "loglevel=3 panic=-1 oops=panic cryptomgr.notests rcupdate.rcu_expedited=1 random.trust_cpu=on audit=0"
)
_REPORTING_SECONDS = 5


def start_starter(plan: Plan, monitor: Monitor, image: Image) -> Channel:
    """Gives the channel to the hub, which outlasts each guest. When the last copy of it closes, all of this ends."""
    main = functools.partial(_keep_a_guest, plan, monitor, image, open_descriptors())
    return start_helper(main, fork=fork_detached).channel


def allow_many_files() -> None:
    """One process holds those of all the guest's."""
    import resource  # Windows lacks it, and importing must work there

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _keep_a_guest(plan: Plan, monitor: Monitor, image: Image, launchers: list[int], door: Channel) -> None:
    blank(launchers)
    become_subreaper()
    allow_many_files()
    system = open_system(plan)  # before any command has run
    poller = select.poll()
    poller.register(door, select.POLLIN)
    while poller.poll() == [(door.fileno(), select.POLLIN)]:
        try:
            run_a_guest(plan, monitor, image, system, door)
        finally:
            tree.kill_all()


def run_a_guest(plan: Plan, monitor: Monitor, image: Image, system: System, door: Channel) -> None:
    files, guests_files = (end.detach() for end in socket.socketpair())
    link, guests_link = (end.detach() for end in socket.socketpair())
    console, guests_console = os.pipe()
    memory = plan.policy.commands.guest_memory
    machine = Machine(image.kernel, image.initramfs, _KERNEL_ARGUMENTS, memory, [guests_files, guests_link])
    hub = start_helper(functools.partial(_be_the_hub, plan, door, link, console))
    others = [
        start_helper(functools.partial(_serve_the_system, plan, system, files)),
        start_helper(functools.partial(_become_the_monitor, plan, monitor, machine, guests_console)),
    ]
    for fd in (files, guests_files, link, guests_link, console, guests_console):
        os.close(fd)
    for helper in (hub, *others):
        helper.channel.close()
    if os.wait()[0] != hub.pid:
        tree.kill_all(spare=[hub.pid])
        hub.wait(_REPORTING_SECONDS)


def _confine(plan: Plan, rights: Iterable[tuple[str | int, int]], program: bytes) -> None:
    import resource  # Windows lacks it, and importing must work there

    lower_limit(resource.RLIMIT_CORE, 0)
    with Ruleset(plan.landlock) as ruleset:
        for target, allowed in rights:
            with suppress(FileNotFoundError, PermissionError):
                ruleset.allow(target, allowed)
        restrict(ruleset, program)


def _be_the_hub(plan: Plan, door: Channel, link: int, console: int, starter: Channel) -> None:
    close_all_but([door.fileno(), link, console])
    _confine(plan, (), allowlists.for_process(plan.landlock, pid=os.getpid(), writes=False, openat2=False).compile())
    privileges.set_dumpable(False)
    Hub(door, link, console).serve()


def _serve_the_system(plan: Plan, system: System, stream: int, starter: Channel) -> None:
    close_all_but([stream, *system.descriptors])
    # Compiling imports, and root's Python may be closed to the grant's owner.
    program = allowlists.for_process(plan.landlock, pid=os.getpid(), writes=False, openat2=False).compile()
    command.become_owner(plan)
    _confine(plan, [(fd, READ) for fd in system.trees], program)
    privileges.set_dumpable(False)
    file_server.serve(socket.socket(fileno=stream), system.layout)


def _become_the_monitor(plan: Plan, monitor: Monitor, machine: Machine, console: int, starter: Channel) -> NoReturn:
    die_with_parent()  # the other two end when their streams close, but a monitor runs on
    blank([0], inheritable=True)
    os.dup2(console, 1)
    os.dup2(console, 2)
    close_all_but(list(machine.streams))
    for fd in machine.streams:
        os.set_inheritable(fd, True)
    argv = monitor.argv(machine)
    rights = [(path, READ | EXECUTE) for path in plan.fixed]
    rights += [(machine.kernel, READ), (machine.initramfs, READ), ("/dev/null", DEVICE), ("/dev/urandom", READ)]
    if monitor.accelerated:
        rights.append((KVM, DEVICE))
    _confine(plan, rights, allowlists.for_monitor(plan.landlock, pid=os.getpid(), kvm=monitor.accelerated).compile())
    os.execve(argv[0], argv, {})
