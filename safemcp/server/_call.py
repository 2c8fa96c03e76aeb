"""What a tool gets for the length of one call."""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable, Generator, Iterable
from concurrent.futures import Executor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import anyio
import httpx2

from safemcp.core.errors import AccessDenied
from safemcp.core.fs.anchors import Anchors
from safemcp.core.fs.resolver import Resolver
from safemcp.core.fs.root import Root, ScopedRoot
from safemcp.core.fs.walk import Entry
from safemcp.core.policy.principals import FILE_EFFECTS
from safemcp.core.sandbox.client import LauncherClient
from safemcp.core.sandbox.sandbox import Sandbox, ScopedSandbox
from safemcp.core.scope import Decision, Lifetime, Scope
from safemcp.server._sieve import RulesOut, sift

if TYPE_CHECKING:
    from safemcp.server._http_client import HttpClients

T = TypeVar("T")

# Called on the event loop with the amount done, the total and a message.
OnProgress = Callable[[float, float | None, str | None], None]
# Takes a log message or a question to the client, and gives the reply.
Relay = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]

_PROGRESS_INTERVAL = 0.04


class Reporter(NamedTuple):
    """A call's way to its client. Only one that takes a `Context` has `relay`."""

    progress: OnProgress
    relay: Relay | None = None


class Cancelled(BaseException):
    """Unwinds a tool's thread. It is no `Exception`, so that a tool's own handlers let it through."""


class ToolResources(NamedTuple):
    """What a server opened for a tool before it confined itself. A call uses them only through its scope."""

    anchors: Anchors
    launcher: LauncherClient | None
    http: "HttpClients | None"
    threads: Executor
    max_output: int


class Call:
    """Annotate a tool's parameter with this type to receive it.

    Attributes:
        files: File access, limited to the tool's declared effects, the policy and the client's roots.
        principal: Who is calling.
        roots: The real paths of the client's roots, if it has any.
        max_output: The bytes of text that one result may hold.
    """

    def __init__(
        self,
        resources: ToolResources,
        scope: Scope,
        principal: str,
        roots: tuple[str, ...],
        record: Callable[[Decision], None] | None,
        report: Reporter | None,
        lifetime: Lifetime | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._resources = resources
        self._scope = scope.for_call(record, self.checkpoint, lifetime)
        self._resolver = Resolver(resources.anchors, self._scope)
        self._report = report
        self._reported = 0.0
        self._cancelled = False
        self.files: Root = ScopedRoot(self._resolver)
        self.principal = principal
        self.roots = roots
        self.max_output = resources.max_output

    @property
    def sandbox(self) -> Sandbox:
        """Runs commands that can reach what `files` can, and the tool's hosts. It must declare "execute"."""
        if self._resources.launcher is None:
            self.require("execute", "commands")  # names the rule, if one is the cause
            raise AccessDenied("undeclared", "this tool may not run commands", "Its author can declare 'execute'.")
        return ScopedSandbox(self._resources.launcher, self._resolver, self.max_output)

    def require(self, effect: str, resource: str, *, follow_symlinks: bool = True) -> None:
        """Decide and record an effect that the tool will bring about by other means. Raises AccessDenied.

        The resource is a path for "read", "write" and "delete", a program for "execute", HOST:PORT for "connect", and
        a name for "secret". Without `follow_symlinks`, a link at the end of the path is itself the resource.
        """
        if effect in FILE_EFFECTS:
            self._resolver.real(self._resolver.absolute(resource), effect, follow=follow_symlinks)
        else:
            self._scope.require(effect, resource)

    def checkpoint(self) -> None:
        """Ends the tool here if the client has cancelled the call. Walks, copies and writes do this by themselves."""
        if self._cancelled:
            raise Cancelled

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Tell the client how far the work is. It is cheap, works from any thread, and is a checkpoint too."""
        self.checkpoint()
        now = time.monotonic()
        if self._report and (now - self._reported > _PROGRESS_INTERVAL or done == total):
            self._reported = now
            self._loop.call_soon_threadsafe(self._report.progress, done, total, message)

    def sift(self, entries: Iterable[Entry], rules_out: RulesOut) -> Generator[Entry, None, None]:
        """The entries of a walk, less the files for which `rules_out(read)` is true. Close it if you stop early.

        A long walk is read ahead, and its files are tested in forks of this process. So `rules_out` must only compute,
        and share no lock with other calls.
        """
        return sift(entries, rules_out, self.checkpoint)

    async def run_sync(self, function: Callable[..., T], /, *args: object) -> T:
        """From an `async` tool, run blocking work in a thread."""
        work = self._loop.run_in_executor(self._resources.threads, contextvars.copy_context().run, function, *args)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            # The call keeps its slot until its thread is free, so that the pool never has a queue to stall in.
            self._cancelled = True
            with anyio.CancelScope(shield=True), suppress(Exception, Cancelled):
                await work
            raise


class RunningCall(Call):
    """The same call, with what only the server uses.

    Attributes:
        returned: Whether the tool ran to its end, which a thread may do after the call was cancelled.
        look_up: For `get_operation`: finds an operation's outcome by its id.
        context: The SDK's `Context`, for a tool that takes one.
    """

    returned = False
    context: object = None
    look_up: Callable[[str], Awaitable[Any]] | None = None
    _clients: tuple[httpx2.Client | httpx2.AsyncClient, ...] = ()

    @property
    def resolver(self) -> Resolver:
        return self._resolver

    @property
    def scope(self) -> Scope:
        return self._scope

    def http_client(self) -> httpx2.Client:
        assert self._resources.http
        client = self._resources.http.blocking(self._scope)
        self._clients += (client,)
        return client

    def async_http_client(self) -> httpx2.AsyncClient:
        assert self._resources.http
        client = self._resources.http.for_asyncio(self._scope)
        self._clients += (client,)
        return client

    async def close_clients(self) -> None:
        for client in self._clients:
            if isinstance(client, httpx2.Client):
                client.close()
            else:
                with anyio.CancelScope(shield=True):
                    await client.aclose()
