"""The keeper: starts the launcher, and cleans up after it however it ends."""

import functools
import os
import select
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from safemcp.core.errors import SafeMCPError
from safemcp.core.linux import mounts
from safemcp.core.linux.files import closing
from safemcp.core.linux.processes import become_subreaper, pidfd_open
from safemcp.core.policy.rules import Rules
from safemcp.core.process import tree
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.helper import start_helper
from safemcp.core.process.messages import Failed, Founded, MapIds, Ready
from safemcp.core.process.scratch import remove_scratch
from safemcp.core.sandbox.broker import system_v
from safemcp.core.sandbox.commons import Commons
from safemcp.core.sandbox.launcher import Launcher, Links
from safemcp.core.sandbox.plan import Plan
from safemcp.core.sandbox.runtimes.interface import Runtime

_GRACE_SECONDS = 1.5


class Inherited(NamedTuple):
    """The descriptors that the keeper is started with.

    Attributes:
        joined: The namespaces of the sandbox's founder. None if this is the founder.
        published: Listeners on the host.
        proxy: A channel to the egress proxy, if that runs already.
    """

    commons: tuple[int, int, int]
    joined: Sequence[int] | None
    published: Sequence[int]
    proxy: int | None

    @property
    def descriptors(self) -> list[int]:
        return [*self.commons, *(self.joined or ()), *self.published, *([] if self.proxy is None else [self.proxy])]


def keep(plan: Plan, runtime: Runtime, inherited: Inherited, caller: Channel) -> NoReturn:
    become_subreaper()
    commons, joined = Commons(inherited.commons), inherited.joined
    to_proxy, for_proxy = Channel.pair() if inherited.proxy is None else (Channel(inherited.proxy), None)
    links = Links(caller, to_proxy, [socket.socket(fileno=fd) for fd in inherited.published], commons.ledger)
    withheld = [for_proxy.fileno()] if for_proxy else []
    launcher = start_helper(functools.partial(_launch, plan, runtime, links, commons, joined), withhold=withheld)
    for fd in joined or ():
        os.close(fd)
    to_proxy.close()
    for listener in links.published:
        listener.close()
    with launcher.channel as channel, suppress(OSError):
        if channel.receive(MapIds):
            mounts.map_all_ids(launcher.pid)
            channel.send(Ready())
    if for_proxy:
        with for_proxy:
            _start_proxy_when_asked(for_proxy, launcher.pid, withhold=[caller.fileno(), *commons.descriptors])
    launcher.wait()
    _wait_for_supervisors()
    tree.kill_all()
    if joined is None:
        commons.take()
        system_v.remove_all(commons.ledger)
        remove_scratch(plan.state)
    os._exit(0)  # the channel closes only now, which is how `Sandbox.close` knows that all is gone


def _launch(
    plan: Plan, runtime: Runtime, links: Links, commons: Commons, joined: Sequence[int] | None, keeper: Channel
) -> None:
    try:
        rules = Rules(plan.policy, plan.grants, plan.sealed)  # while the host's links, which they may go through, show
        with keeper:
            guard = runtime.enter(plan, rules, keeper, joined or ())
        namespaces = runtime.open_namespaces() if joined is None else joined
        if joined is None:
            commons.found(Founded(plan.state, tuple(map(Descriptor, namespaces))))
        commons.keep_only_ledger()
        for fd in namespaces:
            os.close(fd)
        launcher = Launcher(plan, runtime, guard, links)
        links.caller.send(Ready())
        launcher.serve()
    except SafeMCPError as error:
        links.caller.send(Failed(error.reason, error.remedy, error.code))
    except Exception as error:
        remedy = "See `safemcp doctor` for what this host supports, and for what it can run --without."
        links.caller.send(Failed(f"The sandbox's launcher failed: {error}.", remedy))


def _start_proxy_when_asked(channel: Channel, launcher: int, withhold: Sequence[int]) -> None:
    """With no hosts, a proxy only words refusals and relays published ports, and most sandboxes never need one."""

    def serve(keeper: Channel) -> None:
        from safemcp.core.egress.proxy import run_proxy

        run_proxy((), channel)

    with closing(pidfd_open(launcher)) as ended:
        poller = select.poll()
        poller.register(ended, select.POLLIN)
        poller.register(channel, select.POLLIN)
        if poller.poll() == [(channel.fileno(), select.POLLIN)]:
            with suppress(OSError):  # commands then find that the proxy has ended
                start_helper(serve, withhold=withhold).channel.close()


def _wait_for_supervisors() -> None:
    """They have seen the launcher's channel close, and are giving their commands a moment to tidy up."""
    deadline = time.monotonic() + _GRACE_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            pid, _ = os.waitpid(-1, os.WNOHANG)
            if not pid:
                time.sleep(0.005)
