"""The caller's end of the launcher: it starts the sandbox's processes, hands them orders, and ends them."""

import functools
import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from safemcp.core.confine.this_process import hosts_of_sandboxes
from safemcp.core.errors import ConfinementError, SafeMCPError
from safemcp.core.linux.files import closing
from safemcp.core.policy.grants import own_code
from safemcp.core.policy.paths import within
from safemcp.core.policy.reach import Reach
from safemcp.core.policy.rules import Rules
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.helper import Helper, in_new_interpreter, start_helper
from safemcp.core.process.messages import Failed, Narrow, Order, Ready, Run
from safemcp.core.process.scratch import remove_scratch
from safemcp.core.sandbox.commons import Commons
from safemcp.core.sandbox.job import Job, Pipes
from safemcp.core.sandbox.publish import listen_on_host
from safemcp.core.scope import Scope

_PATIENCE_SECONDS = 10


class LauncherClient:
    """Make it before confining. The launcher keeps the scope's policy, and holds every later order to it.

    With `narrowing`, it keeps a channel to the proxy for `narrow_hosts`.
    """

    def __init__(
        self,
        scope: Scope,
        *,
        home: str | None = None,
        tools: Iterable[str] = (),
        commons: Commons | None = None,
        narrowing: bool = False,
    ) -> None:
        # Imported here, so that a server that runs no commands is spared the time and the memory.
        from safemcp.core.sandbox.keeper import Inherited, keep
        from safemcp.core.sandbox.lending import start_proxy_for
        from safemcp.core.sandbox.preflight import preflight

        self.policy = scope.rules.policy
        self._proxy: Channel | None = None
        helpers = []
        with ExitStack() as stack:
            commons = commons or stack.enter_context(Commons())
            founded = commons.look_up()
            joined = [stack.enter_context(closing(each.fd)) for each in founded.namespaces] if founded else None
            state = founded.state if founded else None
            self.runtime, plan, self.environment, warnings = preflight(scope.rules, home, tools, state)
            self.has_broker = bool(plan.broker)
            self.home = plan.home
            try:
                ports = () if founded else self.policy.commands.publish
                published = [stack.enter_context(listen_on_host(port)).fileno() for port in ports]
                proxy = None
                if self.policy.host_patterns or _commands_can_change_our_code(scope.rules):
                    helper, variables = start_proxy_for(self.policy, plan, self.environment)
                    helpers.append(helper)
                    self.environment |= variables
                    proxy = stack.enter_context(helper.channel).fileno()
                    if narrowing:
                        self._proxy = Channel(os.dup(proxy))
            except SafeMCPError:
                if not founded:
                    remove_scratch(plan.state)
                raise
            inherited = Inherited(commons.descriptors, joined, published, proxy)
            main = functools.partial(keep, plan, self.runtime, inherited)
            keeper = start_helper(in_new_interpreter(main, keep=inherited.descriptors))
        self._channel = keeper.channel
        self.close = weakref.finalize(self, _shut_down, keeper.channel, self._proxy, [keeper, *helpers], os.getpid())
        try:
            self._await_ready()
            hosts_of_sandboxes.update(Reach(self.policy).allowed)
            self.warnings = (*warnings, *self.runtime.try_out(functools.partial(self._try, scope)))
        except ConfinementError:
            self.close()
            raise

    def _await_ready(self) -> None:
        answer = self._channel.receive(Ready, Failed)
        if answer is None:
            answer = Failed("The sandbox's launcher did not start.", "Its error is on stderr.")
        if isinstance(answer, Failed):
            raise ConfinementError(answer.code, answer.reason, answer.remedy)

    def _try(self, scope: Scope, argv: Sequence[str]) -> tuple[int | None, bytes, bytes]:
        home = self.environment["HOME"]
        order = Order(tuple(argv), self.environment, home, self.runtime.trial_seconds, grants=(), hosts=(), piped=True)
        job = self.start(order, scope, stdin=b"", stdio=None, max_output=1 << 16)
        job.wait()
        result = job.read()
        return result.exit_code, result.stdout, result.stderr

    def narrow_hosts(self, patterns: Sequence[str]) -> None:
        """Hold every command to these hosts too, in place of the last that were given, and close other connections.

        The commands' scopes are then asked afresh about each host. Raises OSError if the proxy does not confirm it.
        """
        assert self._proxy
        answer, far = Channel.pair()
        with answer:
            with far:
                self._proxy.send(Narrow(tuple(patterns), Descriptor(far.fileno())))
            answer.socket.settimeout(_PATIENCE_SECONDS)
            if answer.receive(Ready) is None:
                raise ConnectionError("the egress proxy did not change its hosts")

    def start(
        self, order: Order, scope: Scope, *, stdin: bytes | None, stdio: tuple[int, int, int] | None, max_output: int
    ) -> Job:
        """`scope` hears what the command does. With `stdio`, nothing is captured."""
        with ExitStack() as until_sent, ExitStack() as on_failure:
            events, far_events = Channel.pair()
            on_failure.enter_context(events)
            until_sent.enter_context(far_events)
            pipes = None
            if stdio is None:
                pipes, stdio = _pipes(on_failure, until_sent)
            given = Descriptor(stdio[0]), Descriptor(stdio[1]), Descriptor(stdio[2])
            try:
                self._channel.send(Run(order, given, Descriptor(far_events.fileno())))
            except OSError as error:
                reason = (
                    f"The sandbox is closed, or its launcher has ended ({error.strerror}). The command did not run."
                )
                raise ConfinementError("sandbox-failed", reason, "Start the server or the Sandbox again.") from None
            job = Job(events, pipes, stdin, max_output, scope, has_network=bool(order.hosts))
            on_failure.pop_all()
        return job


def _commands_can_change_our_code(rules: Rules) -> bool:
    """The keeper must then not start the proxy later, since that imports more of it."""
    writable = [grant.path for grant in rules.grants if grant.writable]
    code = own_code() if writable else ()
    return any(within(place, grant) or within(grant, place) for place in code for grant in writable)


def _pipes(ours: ExitStack, theirs: ExitStack) -> tuple[Pipes, tuple[int, int, int]]:
    """Our ends and the command's. Each stack closes its own."""

    def pipe(reading: ExitStack, writing: ExitStack) -> tuple[int, int]:
        reader, writer = os.pipe()
        reading.callback(os.close, reader)
        writing.callback(os.close, writer)
        return reader, writer

    their_stdin, stdin = pipe(theirs, ours)
    stdout, their_stdout = pipe(ours, theirs)
    stderr, their_stderr = pipe(ours, theirs)
    return Pipes(stdin, stdout, stderr), (their_stdin, their_stdout, their_stderr)


def _shut_down(channel: Channel, proxy: Channel | None, helpers: list[Helper], owner: int) -> None:
    if proxy:
        proxy.close()
    with channel, suppress(OSError):
        if os.getpid() == owner:  # and not a fork of it, which has no say over the sandbox
            channel.stop_sending()
            for helper in helpers:
                helper.wait(_PATIENCE_SECONDS)
