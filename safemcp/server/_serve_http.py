"""Serving Streamable HTTP at /mcp.

This process has the listener and the log, and holds no grant. Each principal has a worker that the kernel confines to
that principal's grants, and its own SDK server and sessions. So tenants share no files, jobs, sessions or tool state.
"""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import PurePath
from urllib.parse import urlsplit

import uvicorn
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Send
from starlette.types import Scope as Request

from safemcp.config.policy import Policy
from safemcp.core.confine.this_process import confine
from safemcp.core.errors import ConfinementError, PolicyError
from safemcp.core.policy.hosts import authority
from safemcp.core.policy.principals import DEFAULT_PRINCIPAL
from safemcp.core.text import printable
from safemcp.records.recorder import Recorder
from safemcp.server._dispatch import Service
from safemcp.server._jsonrpc import Rejected, parse, too_large
from safemcp.server._setup import Setup, warn
from safemcp.server._spawner import stop_workers
from safemcp.server._stopping import handle_stop_signals
from safemcp.server._tenants import Tenants
from safemcp.server._tokens import INVALID_TOKEN, OAuth, Refused, Tokens
from safemcp.server._worker import Executor
from safemcp.server.ask._asking import Asking, Desk

_METADATA = "/.well-known/oauth-protected-resource"
_MAX_SESSIONS = 1000
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class _Listening(socket.socket):
    def listen(self, backlog: int = 0, /) -> None:
        """It listens already. asyncio asks again, which a confined process may not."""


def _bind(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    try:
        if not (port.isascii() and port.isdigit()):
            raise ValueError("the port is not a number")
        bound = socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, ValueError, OverflowError) as error:
        reason = f"Cannot listen on {address!r}: {getattr(error, 'strerror', None) or error}."
        raise PolicyError("bad-address", reason, "Give --http a free PORT, or HOST:PORT.") from None
    return _Listening(bound.family, socket.SOCK_STREAM, socket.IPPROTO_TCP, bound.detach())


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)


def _warn_of_shared_files(policy: Policy, directories: dict[str, list[str]]) -> None:
    """The policy file and the log cannot be written, but they tell whoever can read them about the other principals."""
    for name, tops in directories.items() if len(directories) > 1 else ():
        for path in policy.sealed:
            if any(PurePath(os.path.realpath(path)).is_relative_to(top) for top in tops):
                warn(f"Warning: {printable(path)} tells of every principal, and is in a directory of {name}. Move it.")


class OverHttp:
    """Making one confines this process."""

    def __init__(self, setup: Setup, policy: Policy, principal: str | None, address: str, oauth: OAuth | None) -> None:
        self._setup, self._oauth = setup, oauth
        everyone = [each.name for each in policy.principals] or [principal or DEFAULT_PRINCIPAL]
        if len(everyone) > 1 and setup.would_publish(policy):
            reason = "Ports cannot be published with several principals: each has a sandbox, and a port leads to one."
            raise PolicyError("conflict", reason, "Drop --publish, or start a server for each principal.")
        self._desk = Desk() if policy.ask else None
        # First, so that no worker holds the listener, the log or a token.
        self._tenants = Tenants(setup, {name: policy.for_principal(name) for name in everyone})
        _warn_of_shared_files(policy, self._tenants.directories)
        self._tokens = Tokens(policy, principal, oauth)
        if not any(each.tokens for each in policy.principals) and not oauth:
            policy.for_principal(principal)  # says so if one must be named
        self._listener = _bind(address)
        host, self._port = self._listener.getsockname()[:2]
        self._url = f"http://{authority(host, self._port)}/mcp"
        local = [*_LOOPBACK, host, address.rpartition(":")[0].strip("[]") or host]
        names = [
            authority(name, port)
            for name in local
            for port in ({self._port, None} if self._port == 80 else [self._port])
        ]
        self._origins = {*(f"http://{name}".lower() for name in names), *map(str.lower, policy.http_origins)}
        self._names = {name.lower() for name in (*names, *policy.http_names)}
        if oauth:
            self._names.add(urlsplit(oauth.resource).netloc.lower())
        if not ipaddress.ip_address(host).is_loopback:
            warn("Warning: this is plain HTTP, and not on loopback. Put TLS in front, or tokens travel in the clear.")
        self._across_origins = CORSMiddleware(
            self._route,
            allow_origins=list(self._origins),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Mcp-Session-Id", "WWW-Authenticate"],
        )
        self._recorder = Recorder(setup.name, setup.audit_log)
        self._managers: dict[str, StreamableHTTPSessionManager] = {}
        writable = [self._desk.directory] if self._desk else []
        for line in confine(Policy(write=writable, without=policy.without)).warnings:
            warn(f"Warning: {line}")

    async def _service(self, name: str) -> Service:
        asking = None
        if self._desk:
            asking = Asking(self._setup, self._desk, self._tenants, name, self._recorder)
            await asking.workers.ready()
        worker = asking.workers.current if asking else self._tenants.spawn(name, self._recorder.client(name))
        await worker.ready.wait()
        if worker.failure:
            raise ConfinementError("worker-failed", f"Cannot serve the principal {name}.", worker.failure)
        first_listing = worker.listing

        def listing() -> list[dict[str, object]]:
            return asking.workers.listing if asking else first_listing

        async def choose(roots: object) -> Executor:
            nonlocal worker
            if asking:
                return asking.workers
            if worker.failure:
                worker = self._tenants.spawn(name, self._recorder.client(name))
            return worker

        policy = self._tenants.policies[name]
        return Service(self._setup, policy, name, self._recorder.client(name), listing, choose, asking)

    async def serve(self) -> None:
        services = {name: await self._service(name) for name in self._tokens.principals}
        async with AsyncExitStack() as stack:
            for name, service in services.items():
                self._managers[name] = StreamableHTTPSessionManager(
                    service.sdk,
                    # Host and Origin are checked before anything reaches it.
                    security_settings=TransportSecuritySettings(enable_dns_rebinding_protection=False),
                    max_request_body_size=self._setup.limits.max_message,
                    max_sessions=_MAX_SESSIONS,
                )
                await stack.enter_async_context(self._managers[name].run())
            config = uvicorn.Config(
                self._handle,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=2,
            )
            web = uvicorn.Server(config)
            # uvicorn stops on a signal and then raises it again, which would end us before the sessions are closed.
            handle_stop_signals(web.handle_exit)
            self._tokens.announce()
            warn(f"Listening on {self._url}")
            await web.serve([self._listener])
        await stop_workers()

    async def _handle(self, scope: Request, receive: Receive, send: Send) -> None:
        with suppress(asyncio.CancelledError):  # how uvicorn ends a request at shutdown; it would log a traceback
            await (self._screen(Headers(scope=scope)) or self._across_origins)(scope, receive, send)

    def _screen(self, headers: Headers) -> Response | None:
        """A web page can make a browser call a local server. These two headers give it away."""
        if len(hosts := headers.getlist("host")) != 1 or hosts[0].lower() not in self._names:
            return _refusal(421, "That Host is not this server's. The operator can add it to `names` under [http].")
        if any(origin.lower() not in self._origins for origin in headers.getlist("origin")):
            return _refusal(403, "That Origin is not allowed. The operator can add it to `origins` under [http].")
        return None

    async def _route(self, scope: Request, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            response = self._public(scope["path"])
            if response is None:
                manager = self._managers[await self._tokens.principal(_bearer(headers.getlist("authorization")))]
                if scope["method"] == "POST":
                    receive = await self._within_limits(receive, int(headers.get("content-length", 0)))
                return await manager.handle_request(scope, receive, send)
        except Refused as refused:
            response = self._challenge(*refused.args)
        except Rejected as rejected:
            status = 413 if rejected.oversized else 400
            response = JSONResponse(rejected.reply.model_dump(mode="json", exclude_unset=True), status)
        return await response(scope, receive, send)

    def _public(self, path: str) -> Response | None:
        """The answer for any path but the endpoint. It needs no token."""
        if (oauth := self._oauth) and path in (_METADATA, _METADATA + urlsplit(oauth.resource).path):
            about = {"resource": oauth.resource, "authorization_servers": [oauth.issuer]}
            return JSONResponse(about | ({"scopes_supported": list(oauth.scopes)} if oauth.scopes else {}))
        return None if path.rstrip("/") == "/mcp" else _refusal(404, "The endpoint is /mcp.")

    def _challenge(self, status: int, error: str, remedy: str) -> Response:
        challenge = f'Bearer error="{error}"'
        if oauth := self._oauth:
            url = urlsplit(oauth.resource)
            challenge += f', resource_metadata="{url.scheme}://{url.netloc}{_METADATA}{url.path}"'
            challenge += f', scope="{" ".join(oauth.scopes)}"' if oauth.scopes else ""
        headers = {"WWW-Authenticate": challenge} if status < 500 else None
        return JSONResponse({"error": error, "error_description": remedy}, status, headers)

    async def _within_limits(self, receive: Receive, declared: int) -> Receive:
        body, more = bytearray(), True
        while more:
            message = await receive()
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if max(len(body), declared) > self._setup.limits.max_message:
                raise too_large(bytes(body[:1024]), self._setup.limits)
        mended = parse(bytes(body), self._setup.limits).model_dump_json(by_alias=True, exclude_unset=True)
        pending = [{"type": "http.request", "body": mended.encode(), "more_body": False}]

        async def again() -> Message:
            return pending.pop() if pending else await receive()

        return again


def _bearer(values: Sequence[str]) -> str:
    scheme, _, token = values[0].partition(" ") if len(values) == 1 else ("", "", "")
    if scheme.lower() != "bearer" or not token.strip():
        raise Refused(*INVALID_TOKEN)
    return token.strip()
