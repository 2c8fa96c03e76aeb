"""Running tools in this process, which making a ToolRunner confines."""

import asyncio
import dataclasses
import functools
import tempfile
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

from safemcp.config.policy import Policy
from safemcp.core.confine.isolation import drop_writable_modules, without_own_addresses
from safemcp.core.confine.report import Report
from safemcp.core.confine.this_process import confine, confine_with_temporary
from safemcp.core.errors import AccessDenied, SafeMCPError
from safemcp.core.fs.anchors import Anchors
from safemcp.core.fs.resolver import Resolver
from safemcp.core.policy.grants import Grant
from safemcp.core.policy.hosts import ANY_PUBLIC
from safemcp.core.policy.principals import DEFAULT_PRINCIPAL, FILE_EFFECTS
from safemcp.core.sandbox.client import LauncherClient
from safemcp.core.sandbox.commons import Commons
from safemcp.core.sandbox.in_place.temporary import make_temporary, use_temporary
from safemcp.core.sandbox.sandbox import Sandbox, ScopedSandbox
from safemcp.core.scope import Scope
from safemcp.core.text import printable
from safemcp.records.call_record import CallRecord
from safemcp.records.messages import RecorderClient
from safemcp.records.undo.recording import Recording
from safemcp.server import _operations, _sockets, _undo
from safemcp.server._call import Reporter, RunningCall, ToolResources
from safemcp.server._context import make_context
from safemcp.server._isolation import Isolation
from safemcp.server._results import Result, failure, with_note
from safemcp.server._setup import Setup, warn
from safemcp.server._tools import GET_OPERATION, Tool, Validated
from safemcp.server._worker_messages import Request

if TYPE_CHECKING:
    from safemcp.server._http_client import HttpClients

_LIFESPAN = "lifespan"


def distrust_writable_modules(scope: Scope) -> None:
    for directory in drop_writable_modules(scope.rules):
        warn(
            f"Warning: tools can write to {printable(directory)}, which is on Python's path. Nothing more is "
            "imported from it, but a module put there would run at the next start. Start the server from elsewhere."
        )


def offered(setup: Setup, policy: Policy, *, writable: bool) -> dict[str, Tool]:
    """The tools that are listed under a policy."""
    tools = {}
    for name, tool in setup.tools.items():
        try:
            tool.check(policy, writable=writable)
        except AccessDenied:
            continue
        tools[name] = tool
    if not any(tool.state for tool in tools.values()):
        tools.pop(GET_OPERATION, None)
    if policy.undo and not writable:
        tools.pop(_undo.list_changes.__name__, None)
    return tools


class ToolRunner:
    """Serves one principal. With `isolated`, it is the process of an isolated tool, whose parent keeps the records.

    With `commons`, which it closes, its commands join those of the principal's other workers.
    """

    def __init__(
        self,
        setup: Setup,
        policy: Policy,
        recorder: RecorderClient,
        *,
        principal: str = DEFAULT_PRINCIPAL,
        isolated: bool = False,
        commons: Commons | None = None,
    ) -> None:
        self._setup = setup
        self._policy = policy
        self._recorder = recorder
        self._isolated = isolated
        self._scope = Scope.of(policy)
        self._anchors = Anchors(self._scope.rules)
        self._scope_for = functools.lru_cache(1024)(self._narrow)
        self._tools = dict(setup.tools) if isolated else offered(setup, policy, writable=bool(policy.write))

        self._undo = _undo.Undo(principal, self._anchors) if policy.undo and policy.write and not isolated else None

        here = [tool for tool in self._tools.values() if isolated or not tool.isolated]
        self._isolation = None
        if len(here) < len(self._tools):
            make_runner = functools.partial(ToolRunner, isolated=True)
            self._isolation = Isolation(setup, policy, self._tools.values(), make_runner)
        self._launchers = self._start_commands([tool for tool in here if "execute" in tool.effects], principal, commons)
        if commons:
            commons.close()
        self._http = self._start_http([tool for tool in here if tool.fetches])
        self.listing = [tool.describe(self._sandbox_to_describe(tool)) for tool in self._tools.values()]

        distrust_writable_modules(self._scope)
        self._connecting = [tool for tool in here if tool.sockets]
        self.temporary: str | None = None
        self.report = self._confine(self._undo.granting_journal(policy) if self._undo else policy, here)
        self._threads = ThreadPoolExecutor(2 * setup.limits.max_in_flight, "tool")
        self._lifespan_context: object = None

    def _confine(self, policy: Policy, tools: Sequence[Tool]) -> Report:
        if self._connecting:
            try:
                return self._confine_with_sockets(policy)
            except SafeMCPError as error:
                if error.code == "confinement-failed" or any(tool.needs_sockets for tool in self._connecting):
                    raise
                # Such a tool may only decide with `call.require`, and a process without sockets is the stricter one.
                names = ", ".join(tool.name for tool in self._connecting)
                warn(f"Warning: no socket can be made by {names}. {error} If none is needed, declare sockets=False.")
                self._connecting = []
        policy = policy.offline()  # its launchers and clients have the hosts
        if not any(tool.temporary for tool in tools):
            return confine(policy, rules_via_root=True)
        self.temporary = make_temporary()
        report = confine_with_temporary(policy, self.temporary)
        use_temporary(self.temporary)
        return report

    def _confine_with_sockets(self, policy: Policy) -> Report:
        """With the hosts of the tools that make sockets, and no other's."""
        from safemcp.core.sandbox.in_place.network import confine_with_hosts  # other servers are spared the broker

        allowed = without_own_addresses(self._allowed_hosts(self._connecting), policy)
        hosts = tuple(dict.fromkeys(pattern for pattern in allowed if pattern != ANY_PUBLIC))
        policy = dataclasses.replace(policy.offline(), hosts=hosts, public_hosts=ANY_PUBLIC in allowed)
        report = confine_with_hosts(policy)
        self.temporary = tempfile.gettempdir()
        _sockets.watch_sockets()
        return report

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Calls run within this, which is the author's lifespan. Raises SafeMCPError if that cannot start."""
        if self._connecting:
            _sockets.follow_into_threads()
        if self._isolated or self._setup.lifespan is None:
            yield
            return
        record = CallRecord(self._recorder, _LIFESPAN, audited=bool(self._setup.audit_log))
        hosts = self._allowed_hosts(self._connecting)
        scope = self._scope.narrow(tool=_LIFESPAN, hosts=hosts).for_call(record.add)
        lifespan = AsyncExitStack()
        try:
            with _sockets.connecting_as(scope, sockets=True):
                self._lifespan_context = await lifespan.enter_async_context(self._setup.lifespan())
        except Exception as error:
            why = failure(_LIFESPAN, error, self._setup.limits.max_output)["content"][0]["text"]
            remedy = "It runs confined, with the policy's files and its tools' hosts."
            raise SafeMCPError("lifespan-failed", f"The server's lifespan did not start. {why}", remedy) from None
        try:
            yield
        finally:
            with _sockets.connecting_as(scope, sockets=True):
                await lifespan.aclose()

    def _narrow(self, tool: Tool, effects: frozenset[str], roots: tuple[Grant, ...]) -> Scope:
        scope = self._scope.narrow(tool=tool.name, effects=effects, hosts=tool.hosts)
        if not roots:
            return scope
        if scope.narrow(roots=roots).rules.grants:
            # A person who allows a path means it, although the client does not have it open.
            approved = [grant for grant in scope.rules.grants if grant.spelling in self._policy.approved]
            return scope.narrow(roots=(*roots, *approved))
        warn("Warning: no client root overlaps the server's own directories, so those stay in force.")
        return scope

    def _allowed_hosts(self, tools: Sequence[Tool]) -> list[str]:
        return [host for tool in tools for host in self._scope_for(tool, tool.effects, ()).reach.allowed]

    def _start_commands(
        self, tools: Sequence[Tool], principal: str, commons: Commons | None
    ) -> dict[str, LauncherClient]:
        """Their launchers, with the principal's HOME. An isolated tool has narrower rights, and shares no HOME."""
        commands = self._policy.commands
        if self._isolated or not (tools and (commands.home or commands.keep_home or commands.carry_settings)):
            plain = dataclasses.replace(commands, home=None, carry_settings=False)
            self._policy = dataclasses.replace(self._policy, commands=plain)
            return self._start_launchers(tools, commons)
        from safemcp.home.prepare import Home  # it reads many formats, which other servers need not import

        home = Home(self._policy, principal)
        self._policy = home.policy
        launchers = self._start_launchers(tools, commons)
        for directory in {launcher.home for launcher in launchers.values()}:
            home.furnish(directory)
        for line in home.warnings:
            warn(f"Warning: {line}")
        return launchers

    def _start_launchers(self, tools: Sequence[Tool], commons: Commons | None) -> dict[str, LauncherClient]:
        """By tool. They share one unless different rules apply to them, and then the first has the published ports."""
        policy = self._policy
        if not self._allowed_hosts(tools):
            policy = policy.offline()
        unpublished = dataclasses.replace(policy.commands, publish=())
        started: dict[Policy, LauncherClient] = {}
        launchers = {}
        for tool in tools:
            if self._isolated and not self._scope_for(tool, tool.effects, ()).rules.permits("execute"):
                continue  # its code could skip our check, so it must have no launcher to ask
            own = policy.for_tool(tool.name)
            if own not in started:
                commands = unpublished if started else own.commands
                scope = Scope.of(dataclasses.replace(own, commands=commands))
                started[own] = LauncherClient(scope, commons=None if started else commons)
            launchers[tool.name] = started[own]
        if policy.commands.publish and len(started) > 1:
            first = next(iter(started.values()))
            names = ", ".join(name for name, launcher in launchers.items() if launcher is first)
            warn(f"Warning: rules give the tools separate sandboxes, and --publish reaches only that of {names}.")
        for line in dict.fromkeys(line for launcher in started.values() for line in launcher.warnings):
            warn(f"Warning: {line}")
        return launchers

    def _start_http(self, tools: Sequence[Tool]) -> "HttpClients | None":
        if not tools:
            return None
        from safemcp.server._http_client import HttpClients  # most servers fetch nothing, and are spared its memory

        allowed = without_own_addresses(self._allowed_hosts(tools), self._policy)
        return HttpClients([*allowed, *self._scope.reach.excluded], self._policy.upstream_proxy)

    def _sandbox_to_describe(self, tool: Tool) -> Sandbox | None:
        if launcher := self._launchers.get(tool.name):
            resolver = Resolver(self._anchors, self._scope_for(tool, tool.effects, ()))
            return ScopedSandbox(launcher, resolver, self._setup.limits.max_output)
        return None

    def _call(
        self,
        tool: Tool,
        effects: frozenset[str],
        request: Request,
        record: CallRecord | None,
        report: Reporter | None,
        recording: Recording | None = None,
    ) -> RunningCall:
        launcher, max_output = self._launchers.get(tool.name), self._setup.limits.max_output
        resources = ToolResources(self._anchors, launcher, self._http, self._threads, max_output)
        scope = self._call_scope(tool, effects, request)
        roots = tuple(root.path for root in request.roots)
        return RunningCall(
            resources, scope, request.principal, roots, record.add if record else None, report, recording
        )

    def _call_scope(self, tool: Tool, effects: frozenset[str], request: Request) -> Scope:
        return self._scope_for(tool, effects, request.roots if tool.narrow else ())

    def _recording(self, tool: Tool, request: Request) -> Recording | None:
        if self._undo is None or not _undo.concerns(tool):
            return None
        # Saving a file reads it, and a command that may write may delete.
        return self._undo.recording(tool, self._call_scope(tool, tool.effects | FILE_EFFECTS, request))

    def _state_reader(self, request: Request, name: str | None) -> _operations.ReadState:
        async def read(changes: Sequence[tuple[str, str]]) -> Any:
            tool = self._tools.get(name or "")
            if tool is None or tool.state is None:
                return None
            paths = list(dict.fromkeys(path for effect, path in changes if effect in ("write", "delete")))
            try:
                return await tool.state(self._call(tool, tool.effects | {"read"}, request, None, None), paths)
            except Exception as error:  # what was done is done, and must still be reported and recorded
                return {"unreadable": type(error).__name__}

        return read

    async def run(self, request: Request, report: Reporter | None) -> Result:
        tool = self._setup.tools[request.tool]
        audited = self._isolated or bool(self._setup.audit_log)
        recording = self._recording(tool, request)
        watched = audited or recording or tool.state or tool.isolated or tool.name == GET_OPERATION
        save = recording.hear if recording else None
        record = CallRecord(self._recorder, tool.name, audited=audited, save=save) if watched else None
        note = None
        try:
            if tool.name not in self._tools:
                tool.check(self._policy, writable=bool(self._policy.write))
            validated = tool.validate(request.arguments)
            note = validated.note
            result = await self._run(tool, validated, request, record, report, recording)
        except Exception as error:
            result = self._failure(tool, record, error)
        except BaseException:
            if record:
                record.close("cancelled")
            raise
        if record:
            record.close("error" if result.get("isError") else "ok")
        if recording and recording.warning:
            result = with_note(result, f"Note: {recording.warning}")
        # Last, so that the note is no part of the result that an operation keeps for its repeats.
        return with_note(result, note) if note and not self._isolated else result

    def _failure(self, tool: Tool, record: CallRecord | None, error: Exception) -> Result:
        if record:
            record.failed(error)
        return tool.failure(error, self._setup.limits.max_output)

    async def _run(
        self,
        tool: Tool,
        validated: Validated,
        request: Request,
        record: CallRecord | None,
        report: Reporter | None,
        recording: Recording | None,
    ) -> Result:
        call = self._call(tool, tool.effects, request, record, report, recording)
        if tool.name == GET_OPERATION:
            state_reader = functools.partial(self._state_reader, request)
            call.look_up = functools.partial(_operations.look_up, self._recorder, state_reader)
        if request.client and report and report.relay:
            call.context = make_context(call, request.client, report.relay, self._lifespan_context)
        if self._isolation and tool.isolated and record:
            invoke = functools.partial(self._isolation.run, request, record, report)
        elif self._connecting:
            invoke = functools.partial(_invoke_with_sockets, tool, call, validated.arguments)
        else:
            invoke = functools.partial(_invoke, tool, call, validated.arguments)
        if self._undo and recording:
            invoke = functools.partial(self._undo.run, tool, recording, invoke)
        if not record or not tool.state or self._isolated:
            return await invoke()

        operation = _operations.Operation(record, validated.operation_id, self._state_reader(request, tool.name))
        if repeat := await operation.begin(tool.canonical(validated.arguments), tool.text_key):
            return repeat
        try:
            result = await invoke()
        except asyncio.CancelledError:
            await operation.end(None, returned=call.returned)
            raise
        except Exception as error:
            return await operation.end(self._failure(tool, record, error), returned=call.returned)
        return await operation.end(result, returned=not result.get("isError"))


async def _invoke(tool: Tool, call: RunningCall, given: dict[str, Any]) -> Result:
    def in_thread() -> object:
        value = tool.function(**arguments)
        call.returned = True
        return value

    try:
        arguments = tool.supply(given, call)
        value = await (tool.function(**arguments) if tool.is_async else call.run_sync(in_thread))
        call.returned = True
    finally:
        await call.close_clients()
    return tool.success(value, call)


async def _invoke_with_sockets(tool: Tool, call: RunningCall, given: dict[str, Any]) -> Result:
    with _sockets.connecting_as(call.scope, sockets=tool.sockets):
        return await _invoke(tool, call, given)
