"""One principal's requests, from `request_access` to a grant.

Every request waits for the terminal, and is also put to the client if that can ask. The first answer decides.
"""

import asyncio
import os
import secrets
from dataclasses import dataclass
from typing import Any

from mcp.server import ServerRequestContext
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import CallToolRequestParams, InputRequiredResult

from safemcp.core.errors import AccessDenied, PolicyError, SafeMCPError
from safemcp.core.policy.paths import within
from safemcp.core.policy.principals import FILE_EFFECTS
from safemcp.core.text import printable
from safemcp.records import requests
from safemcp.records.call_record import unrecorded
from safemcp.records.messages import Line, Record
from safemcp.records.recorder import Recorder
from safemcp.server._jsonrpc import APPROVAL_KEY
from safemcp.server._results import Result, success
from safemcp.server._setup import Setup, warn
from safemcp.server._tenants import Tenants
from safemcp.server.ask import _prompts
from safemcp.server.ask._access import Access
from safemcp.server.ask._judge import Judge, allows
from safemcp.server.ask._tool import REQUEST_ACCESS
from safemcp.server.ask._workers import Workers

MAX_WAITING = 16
_MAX_REASON = 300
_MAX_PROMPTS = 64
_POLL_SECONDS = 0.1
_UNANSWERED = "The client declined, or did not show the question"
_REFUSED = "The user refused it. Do without it, and do not ask again."
_CROWDED_OUT = f"It gave way to newer requests: at most {MAX_WAITING} may wait."


@dataclass(frozen=True)
class _Waiting:
    """`verdict` is whether it is allowed, and who said so. `outcome` is None for a grant, or says why there is none."""

    access: Access
    request: requests.Request
    id: str
    verdict: asyncio.Future[tuple[bool, str]]
    outcome: asyncio.Task[str | None]

    def decide(self, allowed: bool, by: str) -> None:
        if not self.verdict.done():
            self.verdict.set_result((allowed, by))


class Desk:
    """What every principal's requests share. Make it before confining, and before any worker starts.

    Attributes:
        directory: Where requests wait. It is all that the process that faces the client may write to.
    """

    def __init__(self) -> None:
        self.directory = requests.make_directory()
        self.judge = Judge()


class Asking:
    def __init__(self, setup: Setup, desk: Desk, tenants: Tenants, principal: str, recorder: Recorder) -> None:
        self._setup = setup
        self._desk = desk
        self._tenants = tenants
        self._principal = principal
        self._recorder = recorder.client(principal)
        self._waiting: dict[Access, _Waiting] = {}
        # By `requestState`, which is only a random key to this table, and is taken out when it is used.
        self._prompts: dict[str, tuple[dict[str, Any], _Waiting]] = {}
        self.workers = Workers(tenants, principal, recorder)
        self._is_one_of_several = len(tenants.directories) > 1  # a tenant must not be able to widen its own policy
        self.watchers = _prompts.ToolWatchers()

    async def call(
        self, context: ServerRequestContext[Any], params: CallToolRequestParams
    ) -> Result | InputRequiredResult:
        """Answer `request_access`. Raises ToolError and AccessDenied."""
        arguments = self._setup.tools[REQUEST_ACCESS].validate(params.arguments or {}).arguments
        self.watchers.add(context)
        if params.request_state is not None:
            waiting = self._resume(params.request_state, arguments)
            answer = _prompts.verdict((params.input_responses or {}).get(APPROVAL_KEY))
            return await self._result(waiting, answer)

        access = self._resolve(arguments["host"], arguments["path"], arguments["write"])
        if allows(self.workers.policy, access):
            text = f"{printable(access.resource)} is allowed already. If a call was refused, its message has the cause."
            return success(text, self._setup.limits.max_output)
        waiting = self._waiting.get(access) or self._post(access, arguments["reason"])
        if self._is_one_of_several:
            return await self._result(waiting, None, "Only the server's operator can allow this")
        if not _prompts.can_ask(context):
            return await self._result(waiting, None, "This client cannot ask the user")
        if _prompts.is_modern(context):
            return self._send_back(waiting, arguments)
        answer = await _first_answer(context, waiting)
        return await self._result(waiting, answer)

    def _resolve(self, host: str | None, path: str | None, write: bool) -> Access:
        if bool(host) == bool(path) or (host and write):
            raise ToolError("Give either a host or a path. `write` goes only with a path.")
        effect = "connect" if host else "write" if write else "read"
        needed = {"connect"} if host else FILE_EFFECTS
        if not any(tool.effects & needed for tool in self._setup.tools.values()):
            raise ToolError(f"No tool of this server uses {'the network' if host else 'files'}, so a grant is no use.")
        judge, policy = self._desk.judge, self.workers.policy
        try:
            return judge.host(policy, host) if host else judge.path(policy, path or "", write=write)
        except AccessDenied as denial:
            self._record("refusal", os.urandom(6).hex(), Access(effect, denial.resource), denial.rule)
            raise
        except (PolicyError, OSError) as error:  # as when one of the operator's own directories has gone
            raise ToolError(printable(str(error))) from None

    def _record(self, event: str, call: str, access: Access, rule: str | None = None) -> None:
        """Raises AccessDenied if a step towards a grant cannot be recorded."""
        decision = {"grant": "allow", "refusal": "deny"}.get(event)
        line = Line(event, call, REQUEST_ACCESS, None, access.effect, access.resource, decision, rule)
        error = self._recorder(Record(line)).error
        if error and event != "refusal":
            raise unrecorded(error)

    def _describe(self, access: Access, reason: str) -> requests.Request:
        policy = self._tenants.policies[self._principal]
        cautions = self._desk.judge.cautions(access)
        others = (top for name, tops in self._tenants.directories.items() if name != self._principal for top in tops)
        path = access.resource
        if access.effect != "connect" and any(within(path, top) or within(top, path) for top in others):
            cautions.append("It overlaps a directory of another principal.")
        return requests.Request(
            server=self._setup.name,
            principal=self._principal,
            effect=access.effect,
            resource=access.resource,
            cautions=cautions,
            reason=reason if len(reason) <= _MAX_REASON else f"{reason[:_MAX_REASON]}...",
            source=policy.source,
            held={
                "read": list(policy.read),
                "write": list(policy.write),
                "hosts": list(policy.hosts),
                "public_hosts": policy.public_hosts,
            },
        )

    def _post(self, access: Access, reason: str) -> _Waiting:
        request, call = self._describe(access, reason), os.urandom(6).hex()
        self._record("request", call, access)
        try:
            posted = requests.Posted(self._desk.directory, request)
        except OSError as error:
            raise ToolError(
                f"Cannot store the request: {error.strerror}. The operator can restart the server."
            ) from None
        undecided = [each for each in self._waiting.values() if not each.verdict.done()]
        if len(undecided) >= MAX_WAITING:
            undecided[0].decide(False, "newer requests")
        verdict = asyncio.get_running_loop().create_future()
        outcome = asyncio.create_task(self._settle(access, call, posted, verdict))
        self._waiting[access] = _Waiting(access, request, posted.id, verdict, outcome)
        warn(f"Request {posted.id} waits for `safemcp approve`: {access.effect} {access.resource!r}")
        return self._waiting[access]

    async def _settle(
        self, access: Access, call: str, posted: requests.Posted, verdict: asyncio.Future[tuple[bool, str]]
    ) -> str | None:
        """A request's whole life. It is a task of its own, so that it outlasts the call."""
        refusal: str | None = "The server has stopped."
        try:
            while not verdict.done():
                if posted.approved:
                    verdict.set_result((True, "terminal"))
                await asyncio.wait([verdict], timeout=_POLL_SECONDS)
            allowed, by = verdict.result()
            if allowed:
                refusal = await self._grant(access, call, by)
            else:
                refusal = _REFUSED if by == "client" else _CROWDED_OUT
                self._record("refusal", call, access, by)
            return refusal
        finally:
            del self._waiting[access]
            posted.close(refusal)

    async def _grant(self, access: Access, call: str, by: str) -> str | None:
        listing = self.workers.listing
        try:
            await self.workers.grant(access, lambda: self._record("grant", call, access, by))
        except (ToolError, SafeMCPError) as error:
            self._record("refusal", call, access, "could not be applied")
            return str(error)
        if self.workers.listing != listing:
            await self.watchers.tell()
        return None

    def _send_back(self, waiting: _Waiting, arguments: dict[str, Any]) -> InputRequiredResult:
        state = secrets.token_urlsafe(24)
        self._prompts[state] = arguments, waiting
        if len(self._prompts) > _MAX_PROMPTS:
            del self._prompts[next(iter(self._prompts))]
        question = _prompts.question(waiting.request)
        return InputRequiredResult(input_requests={APPROVAL_KEY: question}, request_state=state)

    def _resume(self, state: str, arguments: dict[str, Any]) -> _Waiting:
        asked, waiting = self._prompts.pop(state, (None, None))
        if waiting is None or asked != arguments:
            raise ToolError("Not granted: that requestState is unknown, used, or for other arguments. Call without it.")
        return waiting

    async def _result(self, waiting: _Waiting, answer: bool | None, why_waiting: str = _UNANSWERED) -> Result:
        if answer is not None:
            waiting.decide(answer, "client")
        if not waiting.verdict.done():
            raise ToolError(
                f"Not granted yet. {why_waiting}, so the request is waiting. Tell the user that they can allow it by "
                f"running `safemcp approve {waiting.id}` in a terminal of their own. Then repeat the denied call."
            )
        if refusal := await asyncio.shield(waiting.outcome):
            raise ToolError(f"Not granted. {refusal}")
        effect, resource = waiting.access.effect, waiting.access.resource
        text = f"Granted until the server stops: {effect} {printable(resource)}. Repeat the call that was denied."
        return success(text, self._setup.limits.max_output)


async def _first_answer(context: ServerRequestContext[Any], waiting: _Waiting) -> bool | None:
    """The client's, unless the terminal is quicker."""
    asking = asyncio.create_task(_prompts.ask_within_call(context, waiting.request))
    try:
        either: list[asyncio.Future[Any]] = [asking, waiting.verdict]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return asking.result() if asking.done() else None
    finally:
        asking.cancel()
