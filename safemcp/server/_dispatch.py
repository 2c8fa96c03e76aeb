"""One principal's server: takes each call through the limits and the client's roots to the process that runs it."""

import dataclasses
import functools
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeVar

from mcp.server import Server, ServerRequestContext
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError
from mcp_types import (
    INVALID_PARAMS,
    CallToolRequestParams,
    GetPromptRequestParams,
    GetPromptResult,
    InputRequiredResult,
    InputResponseRequestParams,
    NotificationParams,
    PaginatedRequestParams,
    PromptsCapability,
    ReadResourceRequestParams,
    ReadResourceResult,
    ResourcesCapability,
    ServerCapabilities,
    SetLevelRequestParams,
    SubscriptionsListenRequestParams,
    ToolsCapability,
)

from safemcp.config.policy import Policy
from safemcp.core.errors import AccessDenied
from safemcp.core.policy.grants import Grant
from safemcp.core.policy.principals import FILE_EFFECTS
from safemcp.core.scope import Decision
from safemcp.core.text import nearest, printable
from safemcp.records.call_record import CallRecord
from safemcp.records.messages import RecorderClient
from safemcp.server._call import Reporter
from safemcp.server._conversation import Conversations
from safemcp.server._limits import Gate
from safemcp.server._offers import Prompt, Resource
from safemcp.server._progress import progress_for
from safemcp.server._results import Result, failure
from safemcp.server._roots import ClientRoots, ask_for_roots
from safemcp.server._setup import Setup
from safemcp.server._tools import GET_OPERATION, Tool
from safemcp.server._worker import Executor
from safemcp.server._worker_messages import Client, Request
from safemcp.server.ask._asking import Asking
from safemcp.server.ask._tool import REQUEST_ACCESS, with_advice

# Chooses the process for a call. It is given the client's roots if the tool has any use for files, and None otherwise.
Choose = Callable[[tuple[Grant, ...] | None], Awaitable[Executor]]

T = TypeVar("T", bound=Tool)


class _Server(Server[Any]):
    """Some clients ask for every list without looking at the capabilities, and take an error for a broken server.

    So all are answered, and only those in `kinds` are announced.
    """

    tools_change = False
    kinds: frozenset[str] = frozenset()

    def get_capabilities(self, *args: Any, **kwargs: Any) -> ServerCapabilities:
        capabilities = super().get_capabilities(*args, **kwargs)
        capabilities.resources = ResourcesCapability() if Resource.kind in self.kinds else None
        capabilities.prompts = PromptsCapability() if Prompt.kind in self.kinds else None
        if self.tools_change:
            capabilities.tools = ToolsCapability(list_changed=True)
        return capabilities


def _page(key: str, items: list[dict[str, Any]], params: PaginatedRequestParams) -> Result:
    if params.cursor:  # some clients ask for the first page with an empty one
        raise MCPError(INVALID_PARAMS, "Invalid cursor: this list has only one page. Ask without a cursor.")
    return {key: items, "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


def _client(context: ServerRequestContext[Any]) -> Client:
    declared = context.session.client_capabilities
    capabilities = declared.model_dump(by_alias=True, mode="json", exclude_none=True) if declared else {}
    return Client(context.protocol_version, context.method, str(context.request_id), capabilities)


class Service:
    """`sdk` is the SDK's server, ready for a transport. What `listing` gives changes only with `asking`."""

    def __init__(
        self,
        setup: Setup,
        policy: Policy,
        principal: str,
        recorder: RecorderClient,
        listing: Callable[[], list[dict[str, Any]]],
        choose: Choose,
        asking: Asking | None = None,
    ) -> None:
        self._setup = setup
        self._policy = policy
        self._principal = principal
        self._recorder = recorder
        self._choose = choose
        self._listing = listing
        self._asking = asking
        self._use_roots = {
            name for name, tool in setup.tools.items() if tool.effects & FILE_EFFECTS or name == GET_OPERATION
        }
        self._gate = Gate(dataclasses.replace(setup.limits, max_rate=policy.max_rate or setup.limits.max_rate))
        self.roots = ClientRoots()
        self._conversations = Conversations(setup.limits.max_output)
        self.sdk = _Server(setup.name, version=setup.version, instructions=setup.instructions)
        self.sdk.kinds = frozenset(tool.kind for tool in setup.tools.values())
        self.sdk.middleware.clear()  # tracing, which has no network to export over
        self.sdk.add_request_handler("tools/list", PaginatedRequestParams, self._list_tools)
        self.sdk.add_request_handler("resources/list", PaginatedRequestParams, self._list_resources)
        self.sdk.add_request_handler("resources/templates/list", PaginatedRequestParams, self._list_templates)
        self.sdk.add_request_handler("prompts/list", PaginatedRequestParams, self._list_prompts)
        self.sdk.add_request_handler("tools/call", CallToolRequestParams, self._call_tool)
        if Resource.kind in self.sdk.kinds:
            self.sdk.add_request_handler("resources/read", ReadResourceRequestParams, self._read_resource)
        if Prompt.kind in self.sdk.kinds:
            self.sdk.add_request_handler("prompts/get", GetPromptRequestParams, self._get_prompt)
        if any(tool.takes_context for tool in setup.tools.values()):
            self.sdk.add_request_handler("logging/setLevel", SetLevelRequestParams, self._conversations.set_level)
        self.sdk.add_notification_handler("notifications/roots/list_changed", NotificationParams, self.roots.changed)
        if asking:
            self.sdk.tools_change = True
            self.sdk.add_request_handler(
                "subscriptions/listen", SubscriptionsListenRequestParams, asking.watchers.listen
            )

    async def _list_tools(self, context: ServerRequestContext[Any], params: PaginatedRequestParams) -> Result:
        if self._asking:
            self._asking.watchers.add(context)
        return _page("tools", [entry for entry in self._listing() if self._is(Tool, entry["name"])], params)

    async def _list_resources(self, context: object, params: PaginatedRequestParams) -> Result:
        return _page("resources", [each.entry for each in self._offered(Resource) if not each.is_template], params)

    async def _list_templates(self, context: object, params: PaginatedRequestParams) -> Result:
        return _page("resourceTemplates", [each.entry for each in self._offered(Resource) if each.is_template], params)

    async def _list_prompts(self, context: object, params: PaginatedRequestParams) -> Result:
        return _page("prompts", [each.entry for each in self._offered(Prompt)], params)

    def _is(self, kind: type[Tool], name: str) -> bool:
        return type(self._setup.tools.get(name)) is kind

    def _offered(self, kind: type[T]) -> list[T]:
        return [each for each in self._setup.tools.values() if type(each) is kind and self._offers(each.name)]

    def _offers(self, name: str) -> bool:
        return any(entry["name"] == name for entry in self._listing())

    async def _call_tool(
        self, context: ServerRequestContext[Any], params: CallToolRequestParams
    ) -> Result | InputRequiredResult:
        try:
            if not self._is(Tool, params.name):
                async with self._gate:
                    self._refuse(Tool, params.name)
            if self._asking and params.name == REQUEST_ACCESS and self._offers(REQUEST_ACCESS):
                return await self._request_access(self._asking, context, params)
        except (ToolError, AccessDenied) as error:
            result = failure(params.name, error, self._setup.limits.max_output)
            return result if params.name == REQUEST_ACCESS else self._advised(result)
        outcome = await self._call(context, params, self._setup.tools[params.name], params.arguments or {})
        return outcome if isinstance(outcome, InputRequiredResult) else self._advised(outcome)

    async def _request_access(
        self, asking: Asking, context: ServerRequestContext[Any], params: CallToolRequestParams
    ) -> Result | InputRequiredResult:
        progress = progress_for(context)
        try:
            async with self._gate:
                return await asking.call(context, params)
        finally:
            if progress:
                progress.stop()

    async def _read_resource(
        self, context: ServerRequestContext[Any], params: ReadResourceRequestParams
    ) -> ReadResourceResult | InputRequiredResult:
        # A hidden one is matched too, or a wider template would serve what the operator took away.
        resources = [each for each in self._setup.tools.values() if isinstance(each, Resource)]
        for resource in sorted(resources, key=lambda each: each.is_template):
            if (arguments := resource.template.match(params.uri)) is not None:
                result = await self._call(context, params, resource, dict(arguments))
                return result if isinstance(result, InputRequiredResult) else resource.answer(result, params.uri)
        reason = f"Unknown resource: {printable(params.uri[:300])}. See resources/list and resources/templates/list."
        raise MCPError(INVALID_PARAMS, reason, {"uri": params.uri[:300]})

    async def _get_prompt(
        self, context: ServerRequestContext[Any], params: GetPromptRequestParams
    ) -> GetPromptResult | InputRequiredResult:
        prompt = self._setup.tools.get(f"{Prompt.kind}:{params.name}")
        if not isinstance(prompt, Prompt):
            hint = nearest(params.name, [each.entry["name"] for each in self._offered(Prompt)])
            raise MCPError(INVALID_PARAMS, f"Unknown prompt: {printable(params.name[:100])}. {hint}")
        result = await self._call(context, params, prompt, dict(params.arguments or {}))
        return result if isinstance(result, InputRequiredResult) else prompt.answer(result)

    async def _call(
        self,
        context: ServerRequestContext[Any],
        params: InputResponseRequestParams,
        tool: Tool,
        arguments: dict[str, Any],
    ) -> Result | InputRequiredResult:
        """The one way to a tool, a resource or a prompt."""
        run = functools.partial(self._run, context, params, tool, arguments)
        try:
            if tool.takes_context and params.request_state is not None:
                return await self._conversations.resume(context, (tool.name, arguments), params)
            # Before the gate, or the two legs of one call would both count against the rate.
            question = ask_for_roots(context, params) if tool.name in self._use_roots else None
            if question and self._offers(tool.name):
                return question
            if tool.takes_context:
                return await self._conversations.begin(context, (tool.name, arguments), run)
            if (progress := progress_for(context)) is None:
                return await run(None)
            try:
                result = await run(Reporter(progress.report))
                await progress.close()
                return result
            finally:
                progress.stop()
        except (ToolError, AccessDenied) as error:
            return tool.failure(error, self._setup.limits.max_output)

    async def _run(
        self,
        context: ServerRequestContext[Any],
        params: InputResponseRequestParams,
        tool: Tool,
        arguments: dict[str, Any],
        reporter: Reporter | None,
    ) -> Result:
        async with self._gate:
            if not self._offers(tool.name):
                self._refuse(type(tool), tool.name)
            roots = await self.roots.for_call(context, params) if tool.name in self._use_roots else None
            client = _client(context) if tool.takes_context else None
            executor = await self._choose(roots)
            return await executor.run(Request(self._principal, tool.name, arguments, roots or (), client), reporter)

    def _advised(self, result: Result) -> Result:
        return with_advice(result) if self._asking and self._offers(REQUEST_ACCESS) else result

    def _refuse(self, kind: type[Tool], name: str) -> NoReturn:
        """For what is not offered."""
        if self._is(kind, name):
            try:
                self._setup.tools[name].check(self._policy, writable=False)
            except AccessDenied as denial:
                record = CallRecord(self._recorder, name, audited=bool(self._setup.audit_log))
                record.add(Decision("call", name, False, denial.rule))
                record.close("denied")
                raise
        offered = [each.name for each in self._offered(kind)]
        raise MCPError(INVALID_PARAMS, f"Unknown {kind.kind}: {printable(name[:100])}. {nearest(name, offered)}")
