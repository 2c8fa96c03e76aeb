"""Giving this process a supervisor.

Both come of one fork, made under the supervisor's own Landlock rules. The side that carries on then binds itself
further, and hands over the descriptor that brings its trapped calls. If the supervisor dies, those calls fail.

Usually the new process is the supervisor, so the program keeps its process id. But Yama may let only an ancestor read a
process's memory. The old process is then the supervisor, and stands in for the program: it passes signals on, and ends
as the program does.
"""

import functools
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, NoReturn

from safemcp.core.linux import privileges, processes
from safemcp.core.linux.files import close_all_but, closing
from safemcp.core.linux.traps import wake_on_one_processor
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.reach import Reach
from safemcp.core.process import tree
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.helper import blank, fork_detached, fork_in_two, open_descriptors, start_helper
from safemcp.core.process.messages import Order, Run, Trapping
from safemcp.core.process.scratch import remove_scratch
from safemcp.core.sandbox import ownership, publish
from safemcp.core.sandbox.broker import system_v, table
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.caller_link import CallerLink
from safemcp.core.sandbox.in_place import notices
from safemcp.core.sandbox.lending import start_proxy_for
from safemcp.core.sandbox.plan import Confinement
from safemcp.core.sandbox.runtimes.interface import View

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGWINCH")


class _Links(NamedTuple):
    proxy: Channel
    janitor: Channel  # which cleans up when this closes
    published: Sequence[socket.socket]


def supervise_this_process(
    policy: Policy, confinement: Confinement, view: View, bind_both: Callable[[], None], bind: Callable[[], int | None]
) -> None:
    """Returns once `bind` has confined the program. Call it while there is one thread.

    Args:
        policy: Whose hosts the proxy allows. Its secrets' variables give way to stand-ins.
        bind_both: Confines the supervisor, and with it the program.
        bind: Confines the program further, and gives the descriptor for its trapped calls.
    """
    is_ancestor = processes.only_ancestors_may_trace()
    with ExitStack() as supervisors_only:
        supervisors_only.callback(confinement.ledger.close)
        janitor = start_helper(functools.partial(_clean_up_afterwards, confinement), fork=fork_detached)
        supervisors_only.enter_context(janitor.channel)
        published = [supervisors_only.enter_context(publish.listen_on_host(port)) for port in policy.commands.publish]
        environment = {**os.environ, "TMPDIR": f"{confinement.plan.state}/tmp"}
        proxy, variables = start_proxy_for(policy, confinement.plan, environment, fork_detached)
        for name in policy.secret_names:
            processes.erase_variable(name)
        os.environ.update(variables)
        links = _Links(supervisors_only.enter_context(proxy.channel), janitor.channel, published)
        bind_both()
        main = functools.partial(_supervise, Reach(policy).patterns, confinement, view, links)
        to_supervisor = _fork_below(main) if is_ancestor else _fork_beside(main)
    privileges.set_dumpable(True)
    with to_supervisor:
        listener = bind()
        assert listener is not None
        with closing(listener):
            to_supervisor.send(Trapping(Descriptor(listener)))


def _clean_up_afterwards(confinement: Confinement, supervisor: Channel) -> None:
    os.setsid()
    privileges.set_dumpable(False)
    blank([0, 1, 2])
    close_all_but([supervisor.fileno(), confinement.ledger.fd])
    supervisor.receive(Trapping)
    system_v.remove_all(confinement.ledger)
    remove_scratch(confinement.plan.state)


def _fork_beside(supervise: Callable[[int, Channel], None]) -> Channel:
    program, session = os.getpid(), os.getsid(0)

    def main(channel: Channel) -> None:
        os.setsid()  # a Ctrl-C is the program's to handle, and it needs us while it does
        tree.watch_over(program, session)
        supervise(program, channel)

    return start_helper(main, fork=fork_detached).channel


def _fork_below(supervise: Callable[[int, Channel], None]) -> Channel:
    """Returns only in the new process."""
    signals = {signal.Signals[name] for name in _PASSED_ON}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    program, channel = fork_in_two()
    if not program:
        processes.die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return channel
    try:
        tree.watch_over(program, os.getsid(0))
        threading.Thread(target=_pass_on, args=[signals, program], daemon=True).start()
        supervise(program, channel)
        _end_as(os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
    finally:
        os._exit(1)


def _pass_on(signals: set[signal.Signals], program: int) -> None:
    while received := signal.sigwaitinfo(signals):
        if received.si_pid:  # the terminal has sent its own to the program too
            with suppress(ProcessLookupError):
                os.kill(program, received.si_signo)


def _end_as(code: int) -> NoReturn:
    if code < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    os._exit(code)


def _supervise(
    hosts: tuple[str, ...], confinement: Confinement, view: View, links: _Links, program: int, channel: Channel
) -> None:
    """Until the program ends."""
    privileges.set_dumpable(False)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # for broker/fifos.py
    ours = {confinement.ledger.fd, channel.fileno(), links.proxy.fileno(), links.janitor.fileno()}
    published = {listener.fileno(): listener for listener in links.published}
    blank([0, 1, *set(open_descriptors()) - ours - published.keys()])  # so that the program's closing one still tells
    ended = processes.pidfd_open(program)
    trapping = channel.receive(Trapping)
    if trapping is None:
        return
    traps = trapping.listener.fd
    wake_on_one_processor(traps)
    events, heard = Channel.pair()
    threading.Thread(target=notices.print_denials, args=[heard], daemon=True).start()
    unused = Descriptor(0)
    run = Run(Order((), {}, "/", 0, (), hosts, piped=False), (unused, unused, unused), Descriptor(events.fileno()))
    context = Context(confinement, view, CallerLink(run, events, links.proxy))
    unpublished = notices.UnpublishedPorts(context)

    poller = select.poll()
    for fd in (ended, traps, *published):
        poller.register(fd, select.POLLIN)
    while True:
        for fd, condition in poller.poll():
            if fd in published:
                inner_port = functools.partial(ownership.listening_port, confinement.ledger)
                publish.forward(published[fd], inner_port, links.proxy, wait=True)
            elif fd == traps and condition & select.POLLIN:
                table.serve(traps, context)
                unpublished.look()
            else:
                return
