"""`SafeServer`: what an author sees."""

import asyncio
import dataclasses
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, TypeVar, overload

import httpx2
from mcp.server.auth.provider import TokenVerifier
from mcp_types import ToolAnnotations

from safemcp.config.policy import Policy
from safemcp.config.state import guarding_homes
from safemcp.core.errors import PolicyError, SafeMCPError
from safemcp.core.linux.syscalls import keep_freed_memory, require_linux
from safemcp.core.policy.paths import StrPath
from safemcp.records.requests import guarding_requests
from safemcp.records.undo.journal import guarding_journals
from safemcp.server import _undo
from safemcp.server._limits import Limits
from safemcp.server._offers import Prompt, Resource
from safemcp.server._operations import StateReader, get_operation
from safemcp.server._serve_stdio import OverStdio
from safemcp.server._setup import Setup
from safemcp.server._tokens import OAuth
from safemcp.server._tools import Description, Tool
from safemcp.server.ask import _tool as _ask_tool
from safemcp.server.ask._over_stdio import AskingOverStdio

F = TypeVar("F", bound=Callable[..., Any])
Lifespan = Callable[["SafeServer"], AbstractAsyncContextManager[object]]


class SafeServer:
    """An MCP server that confines itself to `policy` before it serves.

    A client's roots narrow the policy's grants. With `client_roots` and a policy that has no grant, they are the
    grants instead: each set of roots gets a freshly confined process.

    `http` is "[HOST:]PORT", to serve Streamable HTTP. On stdio, `principal` says who the client is.

    Set `compact` to list the tools without titles, output schemas and the bounds of arguments, which still apply.

    `lifespan(server)` is entered in each process that runs tools, once it is confined. A tool finds what it yields
    in its `Context`. It can also be set as an attribute.
    """

    def __init__(
        self,
        name: str,
        policy: Policy,
        *,
        version: str = "",
        instructions: str | None = None,
        limits: Limits | None = None,
        client_roots: bool = False,
        principal: str | None = None,
        audit_log: StrPath | None = None,
        http: str | int | None = None,
        lifespan: Lifespan | None = None,
    ) -> None:
        self.name = name
        self.policy = policy
        self.limits = limits or Limits()
        self.compact = False
        self.lifespan = lifespan
        self._version = version
        self._instructions = instructions
        self._client_roots = client_roots
        self._principal = principal
        self._audit_log = None if audit_log is None else os.path.abspath(os.path.expanduser(audit_log))
        self._http = None if http is None else str(http)
        self._oauth: OAuth | None = None
        self._tools: dict[str, Tool] = {}
        self._prepare: Callable[[Policy], Policy] = lambda policy: policy

    def prepare(self, hook: Callable[[Policy], Policy]) -> Callable[[Policy], Policy]:
        """Register the last thing that a process does unconfined. It is confined to the policy that `hook` returns.

        When the client's roots decide, it runs in a new process for each set of them. It also runs once on the empty
        policy: the grants that it returns then serve a client without roots, and a PolicyError turns one away.
        """
        self._prepare = hook
        return hook

    @overload
    def tool(self, function: F) -> F: ...

    @overload
    def tool(
        self,
        *,
        effects: Iterable[str] = (),
        hosts: Iterable[str] | None = None,
        isolated: bool = False,
        sockets: bool | None = None,
        temporary: bool = False,
        operation: bool | StateReader = False,
        narrow: bool = True,
        name: str | None = None,
        title: str | None = None,
        description: Description = None,
        annotations: ToolAnnotations | None = None,
        output_schema: Mapping[str, Any] | None = None,
        structured_output: bool = False,
    ) -> Callable[[F], F]: ...

    def tool(
        self,
        function: F | None = None,
        *,
        effects: Iterable[str] = (),
        hosts: Iterable[str] | None = None,
        isolated: bool = False,
        sockets: bool | None = None,
        temporary: bool = False,
        operation: bool | StateReader = False,
        narrow: bool = True,
        name: str | None = None,
        title: str | None = None,
        description: Description = None,
        annotations: ToolAnnotations | None = None,
        output_schema: Mapping[str, Any] | None = None,
        structured_output: bool = False,
    ) -> F | Callable[[F], F]:
        """Register a function as a tool. Its signature is the schema and its docstring the description.

        A plain function runs in a thread. An `async` one runs on the event loop and must not block. The server supplies
        a parameter annotated `Call`, `Root`, `Sandbox`, `httpx2.Client`, `httpx2.AsyncClient` or the SDK's `Context`,
        limited as follows.

        Args:
            effects: Any of "read", "write", "delete", "execute" and "connect".
            hosts: What it may connect to, if the policy allows that too. "connect" alone means all of the policy's.
            isolated: Run each call in a new process, which the kernel confines to these needs.
            sockets: Let it connect with any library. That is the default if it declares "connect", unless it takes
                an HTTP client or declares "execute". Where sockets cannot be confined, the default gives none and
                warns, and True stops the server.
            temporary: Give its process a private temporary directory.
            operation: Take an `operation_id`, which makes a call safe to repeat. In place of True, give
                `async (call, paths) -> state` to read back something other than files' sizes and hashes.
            narrow: If False, the client's roots are left for the tool to apply.
            structured_output: Make the output schema from any return annotation, as from a pydantic model's.
        """
        if function is not None and not callable(function):
            raise PolicyError("bad-tool", f"tool() was given {function!r}.", "Name it with @server.tool(name=...).")

        def register(function: F) -> F:
            tool = Tool(
                function,
                name=name,
                title=title,
                description=description,
                effects=effects,
                hosts=hosts,
                isolated=isolated,
                sockets=sockets,
                temporary=temporary,
                operation=operation,
                narrow=narrow,
                annotations=annotations,
                output_schema=output_schema,
                structured_output=structured_output,
            )
            self._add(tool)
            return function

        return register if function is None else register(function)

    def resource(
        self,
        uri: str,
        *,
        effects: Iterable[str] = (),
        hosts: Iterable[str] | None = None,
        isolated: bool = False,
        sockets: bool | None = None,
        temporary: bool = False,
        name: str | None = None,
        title: str | None = None,
        description: str | None = None,
        mime_type: str | None = None,
    ) -> Callable[[F], F]:
        """Register a function as a resource. It declares its needs as a tool does, and returns text, bytes or data.

        `uri` may be a template, such as "notes://{name}", whose variables are the function's parameters.
        """
        if not isinstance(uri, str):
            raise PolicyError("bad-tool", "A resource needs a URI.", 'Write @server.resource("notes://{name}").')

        def register(function: F) -> F:
            if any(isinstance(each, Resource) and each.uri == uri for each in self._tools.values()):
                raise PolicyError("bad-tool", f"Two resources are at {uri}.", "Give each its own URI.")
            self._add(
                Resource(
                    function,
                    uri,
                    mime_type,
                    name=name,
                    title=title,
                    description=description,
                    effects=effects,
                    hosts=hosts,
                    isolated=isolated,
                    sockets=sockets,
                    temporary=temporary,
                )
            )
            return function

        return register

    def prompt(
        self,
        *,
        effects: Iterable[str] = (),
        hosts: Iterable[str] | None = None,
        isolated: bool = False,
        sockets: bool | None = None,
        temporary: bool = False,
        name: str | None = None,
        title: str | None = None,
        description: str | None = None,
    ) -> Callable[[F], F]:
        """Register a function as a prompt. It declares its needs as a tool does, and returns text or messages."""

        def register(function: F) -> F:
            self._add(
                Prompt(
                    function,
                    name=name,
                    title=title,
                    description=description,
                    effects=effects,
                    hosts=hosts,
                    isolated=isolated,
                    sockets=sockets,
                    temporary=temporary,
                )
            )
            return function

        return register

    def _add(self, tool: Tool) -> None:
        if self._tools.setdefault(tool.name, tool) is not tool:
            raise PolicyError("bad-tool", f"Two {tool.kind}s are named {tool.name}.", "Give one of them name=...")

    def oauth(
        self,
        verifier: Callable[[httpx2.AsyncClient], TokenVerifier],
        *,
        resource: str,
        issuer: str,
        scopes: Iterable[str] = (),
        hosts: Iterable[str] = (),
    ) -> None:
        """Over HTTP, also accept OAuth tokens that were issued for `resource`, this server's public URL.

        `verifier` is given a client that reaches `hosts`, and returns the SDK's kind of verifier. A token's subject
        must be among a principal's `subjects`.
        """
        self._oauth = OAuth(verifier, resource, issuer, tuple(scopes), tuple(hosts))

    def run(self) -> None:
        """Confine this process, for good, and serve: on stdio until the client leaves, or on HTTP until a signal.

        If the policy is wrong or cannot be enforced, it says why on stderr and exits with status 1.
        """
        if self.policy.undo:
            _undo.register(self.tool)
        if self.policy.ask:
            _ask_tool.register(self.tool)
        if any(tool.state for tool in self._tools.values()):
            self.tool(annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))(get_operation)
        if self.compact:
            for tool in self._tools.values():
                tool.shorten()
        log = self._audit_log
        lifespan = functools.partial(self.lifespan, self) if self.lifespan else None
        setup = Setup(
            self.name, self._version, self._instructions, self._tools, self.limits, self._prepared, log, lifespan
        )
        policy = dataclasses.replace(self.policy, sealed=(*self.policy.sealed, *filter(None, [log])))
        try:
            require_linux()
            _tune_memory()
            if self._http is None:
                over_stdio = AskingOverStdio if policy.ask else OverStdio
                serving = over_stdio(setup, policy, self._principal, client_roots=self._client_roots).serve()
            else:
                from safemcp.server._serve_http import OverHttp  # a web server takes time to import

                if self._client_roots and not (policy.read or policy.write or policy.principals):
                    reason = "Over HTTP, a client's roots cannot decide the grants."
                    raise PolicyError("no-grant", reason, "Name a directory, or give the policy's principals theirs.")
                serving = OverHttp(setup, policy, self._principal, self._http, self._oauth).serve()
            with suppress(KeyboardInterrupt):
                asyncio.run(serving)
        except SafeMCPError as error:
            sys.exit(f"Error: {error}")

    def _prepared(self, policy: Policy) -> Policy:
        """Our state is guarded twice: the hook may start sandboxes of its own, and may change the grants."""
        return _guarding_state(self._prepare(_guarding_state(policy)))


def _guarding_state(policy: Policy) -> Policy:
    return guarding_requests(guarding_homes(guarding_journals(policy)))


def _tune_memory() -> None:
    gc.freeze()  # the SDK's many models never die, and each full collection would visit them all
    # glibc would map and unmap each buffer of a large result, and the page faults cost more than the read.
    keep_freed_memory(per_buffer=8 << 20, in_all=16 << 20)
