"""Isolated tools: each call gets a new process, confined to what that one tool declares.

That process may be running a caller's code, so nothing it says is trusted, and nothing relies on it to end. A guard,
its unconfined parent, kills it and all that it started as soon as the server hangs up. Only a tool that may write
is first given a moment to unwind, since it would otherwise leave half a copy behind.
"""

import asyncio
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

import pydantic_core
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import CallToolResult
from pydantic import FiniteFloat, TypeAdapter

from safemcp.config.policy import Policy
from safemcp.core.confine.isolation import apply_command_limits, policy_for_isolated
from safemcp.core.errors import AccessDenied
from safemcp.core.policy.principals import EFFECTS
from safemcp.core.process.channel import Channel
from safemcp.core.process.helper import blank, open_descriptors
from safemcp.core.sandbox.in_place.temporary import use_temporary
from safemcp.core.scope import Decision
from safemcp.records.call_record import CallRecord
from safemcp.records.messages import Answer, Question, Record, RecorderClient
from safemcp.server._call import Reporter
from safemcp.server._results import Result
from safemcp.server._setup import Setup
from safemcp.server._spawner import Spawner
from safemcp.server._tools import Tool
from safemcp.server._worker import Runner, work
from safemcp.server._worker_messages import Request

_MAX_DECISIONS = 50_000
_MAX_RESOURCE = 4096
_UNWIND_SECONDS = 2
_PROGRESS = TypeAdapter(tuple[FiniteFloat, FiniteFloat | None, str | None])

# Confines this process to a policy, and gives what runs the tools in it.
MakeRunner = Callable[[Setup, Policy, RecorderClient], Runner]


class Isolation:
    """Runs those of `tools` that are isolated. Make it before confining."""

    def __init__(self, setup: Setup, policy: Policy, tools: Iterable[Tool], make_runner: MakeRunner) -> None:
        self._setup = setup
        self._make_runner = make_runner
        self._timeout = policy.commands.timeout
        self._max_message = 8 * setup.limits.max_output + (1 << 16)
        self._policies = {
            tool.name: policy_for_isolated(policy, tool.name, tool.effects, tool.hosts)
            for tool in tools
            if tool.isolated
        }
        self._spawner = Spawner(self._guard, withhold=open_descriptors())

    def _guard(self, subject: tuple[str, ...], calls: Channel, questions: Channel) -> None:
        from safemcp.core.process.hostile_child import run_guarded  # a server with no isolated tool is spared psutil

        tool = self._setup.tools[subject[0]]
        worker = functools.partial(work, functools.partial(self._confine, tool), calls, questions)
        grace = _UNWIND_SECONDS if "write" in tool.effects else 0
        run_guarded(worker, calls, grace=grace, scratch="execute" in tool.effects or tool.sockets or tool.temporary)

    def _confine(self, tool: Tool, recorder: RecorderClient) -> Runner:
        # Over HTTP, stdin and stdout are still the operator's terminal.
        blank([0], inheritable=True)
        os.dup2(2, 1)
        policy = self._policies[tool.name]
        runner = self._make_runner(dataclasses.replace(self._setup, tools={tool.name: tool}), policy, recorder)
        apply_command_limits(policy.commands)
        if runner.temporary:
            use_temporary(runner.temporary)
        return runner

    async def run(self, request: Request, record: CallRecord, report: Reporter | None) -> Result:
        def progress(*values: object) -> None:
            with suppress(ValueError):
                if report:
                    report.progress(*_PROGRESS.validate_json(pydantic_core.to_json(values)))

        # Its code can act without telling us, so the process itself counts as an effect.
        record.add(Decision("execute", request.tool, True, "isolated tool"))
        worker = self._spawner.spawn([request.tool], _relay(record), self._max_message)
        checked = Reporter(progress, report.relay if report else None)
        try:
            async with asyncio.timeout(self._timeout):
                return _well_formed(await worker.run(request, checked), request.tool)
        except TimeoutError:
            raise ToolError(f"Stopped after {self._timeout:g} seconds. The operator can raise the timeout.") from None
        finally:
            worker.retire()


def _relay(record: CallRecord) -> RecorderClient:
    """All that the process can ask is to add decisions to its own call, and only so many."""
    allowance = iter(range(_MAX_DECISIONS))

    def relay(question: Question) -> Answer:
        if not isinstance(question, Record) or question.line.effect not in EFFECTS:
            return Answer()
        if next(allowance, None) is None:
            return Answer(error=f"an isolated call may record {_MAX_DECISIONS} decisions")
        line = question.line
        allowed = line.decision == "allow"
        try:
            record.add(Decision(str(line.effect), str(line.resource)[:_MAX_RESOURCE], allowed, str(line.rule)))
        except AccessDenied as denial:
            return Answer(error=denial.reason)
        record.denied |= not allowed
        return Answer()

    return relay


def _well_formed(result: object, tool: str) -> Result:
    try:
        # Through JSON text, so that what cannot be sent fails here and not in the transport.
        checked = CallToolResult.model_validate_json(pydantic_core.to_json(result))
    except ValueError:
        raise ToolError(f"The isolated tool {tool} sent something that is not a result.") from None
    return checked.model_dump(by_alias=True, mode="json", exclude_none=True) | {"resultType": "complete"}
