"""The HTTP side of the proxy: CONNECT, requests for absolute http:// URLs, and requests inside a tunnel.

Each request is decided afresh. It is parsed and written out again by h11, so the server cannot find a second request in
it. Redirects are the client's to follow, which makes them new requests.

A tunnel is read in two cases: its host has a secret, or it is to port 80 through an upstream proxy, many of which
refuse a tunnel there. Of any other we see only the first bytes.
"""

import asyncio
import re
import socket
import ssl
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

import h11

from safemcp.core.egress.exchange import FRAMING, Peer, end_to_end, exchange, without
from safemcp.core.egress.gate import CONNECT_TIMEOUT, Failure, Gate, Route, tls_names
from safemcp.core.egress.streams import abort, read, tunnel, write
from safemcp.core.egress.tls import TlsStream
from safemcp.core.egress.upstream import blanking
from safemcp.core.egress.vault import Headers, Misplaced, Outgoing, Swapped
from safemcp.core.policy.hosts import authority, canonical_host, split_authority
from safemcp.core.policy.secrets import Secret

HTTP_PORT = 80
HEADER_TIMEOUT = 60.0
_HTTPS_PORT = 443
_DRAIN_TIMEOUT = 5.0

_URL = re.compile(r"http://([^/?#]*)([^#]*)(?:#.*)?", re.IGNORECASE)
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class Site(NamedTuple):
    """What a client takes us for."""

    host: str
    port: int
    tls: TlsStream | None = None


async def carry(
    client: socket.socket,
    gate: Gate,
    route: Route,
    names: Collection[str | None],
    connected: Callable[[], Awaitable[None]],
    early: bytes = b"",
) -> None:
    """Serve a tunnel. `connected` tells the client that it has one, and TLS must ask for one of `names`, if any."""
    if route.forwards_http:
        await connected()
        return await serve_http(client, gate, site=Site(route.host, route.port), early=early)
    if not any(host and gate.vault.place_at(host, route.port) for host in (route.host, *names)):
        with await gate.connect(route) as server:
            await connected()
            return await _pass_through(client, server, gate, route, names, early)

    await connected()
    opening = await gate.opening(client, route, names, early)
    host = opening.name if opening.name and opening.name in names else route.host
    place = gate.vault.place_at(host, route.port)
    if place is None:  # another name at the same address
        with await gate.connect(route) as server:
            return await _pass_through(client, server, gate, route, (), opening.data)
    if not opening.is_tls:
        return await serve_http(client, gate, site=Site(host, route.port), early=opening.data)
    assert gate.authority
    tls = TlsStream(client, gate.authority.as_server[place.host], None, opening.data)
    try:
        async with asyncio.timeout(HEADER_TIMEOUT):
            await tls.handshake()
    except ssl.SSLError:
        reason = f"The program did not trust the sandbox's certificate for {route.where}, which has a secret."
        await gate.witness.deny(route.where, f"{reason} Point it at the file in $SSL_CERT_FILE.", "TLS trust")
        raise
    return await serve_http(client, gate, site=Site(host, route.port, tls))


class _HoldsStandIn(Exception):
    pass


async def _pass_through(
    client: socket.socket, server: socket.socket, gate: Gate, route: Route, names: Collection[str | None], early: bytes
) -> None:
    """A stand-in is worth nothing here. If the first request has one, the program is told so, and not by the server."""

    first, is_refused = early, False

    async def first_bytes() -> bytes:
        nonlocal first
        first = (await gate.opening(client, route, names, early)).data if names else early or await read(client)
        if gate.vault.places and _is_request_with_stand_in(first, gate, route):
            raise _HoldsStandIn
        return first

    try:
        await tunnel(client, server, first_bytes)
    except* _HoldsStandIn:
        is_refused = True
    if is_refused:
        await serve_http(client, gate, site=Site(route.host, route.port), early=first)


def _is_request_with_stand_in(data: bytes, gate: Gate, route: Route) -> bool:
    state = h11.Connection(h11.SERVER)
    state.receive_data(data)
    try:
        if isinstance(request := state.next_event(), h11.Request):
            gate.vault.swap(_outgoing(request, route, request.target.decode("latin-1"), is_verified=False))
    except h11.RemoteProtocolError:
        return False
    except Misplaced:
        return True
    return False


def _outgoing(request: h11.Request, route: Route, path: str, *, is_verified: bool) -> Outgoing:
    return Outgoing(route.host, route.port, is_verified, request.method, path, end_to_end(request))


async def serve_http(stream: socket.socket, gate: Gate, *, site: Site | None = None, early: bytes = b"") -> None:
    """Answer one client until it, or an error, ends the connection. `early` is what it has sent already."""
    client = Peer(stream, h11.SERVER, site.tls if site else None)
    if early:
        client.state.receive_data(early)
    session = _Session(client, gate, site)
    try:
        try:
            while await session.answer():
                client.state.start_next_cycle()
        except h11.RemoteProtocolError as error:
            await _fail(client, Failure(error.error_status_hint, f"Not a valid HTTP request: {str(error)[:200]}."))
        except Failure as failure:
            await _fail(client, failure)
    except (OSError, h11.ProtocolError):
        abort(stream)
        return
    finally:
        session.hang_up_on_server()
    # Closing with input unread sends a reset, which can overtake the answer.
    with suppress(OSError):
        async with asyncio.timeout(_DRAIN_TIMEOUT):
            if client.tls:
                await client.tls.finish()
            stream.shutdown(socket.SHUT_WR)
            while await read(stream):
                pass


class _Session:
    """One client's connection. In TLS the server's is kept for its next request, since a handshake is slow."""

    def __init__(self, client: Peer, gate: Gate, site: Site | None) -> None:
        self._client = client
        self._gate = gate
        self._site = site
        self._server: Peer | None = None

    async def answer(self) -> bool:
        """Serve one request. True if another may follow."""
        client = self._client
        try:
            async with asyncio.timeout(HEADER_TIMEOUT):
                request = await client.next()
        except TimeoutError:
            return False
        if not isinstance(request, h11.Request):
            return False
        host, port, path = _destination(request, self._site)
        if len(FRAMING.intersection(name for name, _ in request.headers)) > 1:
            raise Failure(HTTPStatus.BAD_REQUEST, "A request cannot have both Content-Length and Transfer-Encoding.")
        if request.method == b"CONNECT":
            await self._tunnel(await self._gate.route(host, port, plain=port == HTTP_PORT))
            return False

        route = await self._gate.route(host, port, plain=client.tls is None)
        swapped = await self._with_secrets(request, route, path)
        removals = swapped.removals | (blanking(route.via) if route.forwards_http else {})
        headers = swapped.headers
        if removals:  # they could not be found in a compressed answer
            headers = [*without(headers, b"accept-encoding"), (b"Accept-Encoding", b"identity")]
        if swapped.used:  # nor in one that is fetched a few bytes at a time
            headers = without(headers, b"range", b"if-range")
        head = _forwarded(request.method, route, path, headers)
        server = await self._connect(route)
        for name in swapped.used:
            await self._gate.witness.use(name)
        await exchange(client, server, head, route, removals)
        if not (server.tls and server.is_done):
            self.hang_up_on_server()
        return client.is_done

    async def _tunnel(self, route: Route) -> None:
        client = self._client
        if not isinstance(client.state.next_event(), h11.EndOfMessage):
            raise Failure(HTTPStatus.BAD_REQUEST, "CONNECT cannot have a body.")
        early, is_established = client.state.trailing_data[0], False

        async def connected() -> None:
            nonlocal is_established
            is_established = True
            await write(client.stream, _ESTABLISHED)

        try:
            await carry(client.stream, self._gate, route, tls_names(route.host), connected, early)
        except Failure:
            if is_established:  # it is too late for an HTTP error
                raise ConnectionAbortedError from None
            raise

    async def _with_secrets(self, request: h11.Request, route: Route, path: str) -> Swapped:
        vault, is_verified = self._gate.vault, self._client.tls is not None
        if self._site and (place := vault.place_at(route.host, route.port)):
            _require_host_header(request, place)
        try:
            return vault.swap(_outgoing(request, route, path, is_verified=is_verified))
        except Misplaced as why:
            await self._gate.witness.deny(f"{why.name} to {route.where}", str(why), "misplaced secret")
            raise Failure(HTTPStatus.FORBIDDEN, str(why)) from None

    async def _connect(self, route: Route) -> Peer:
        if self._server and not self._server.has_spoken():
            self._server.state.start_next_cycle()
            return self._server
        self.hang_up_on_server()
        server = self._server = Peer(await self._gate.connect(route), h11.CLIENT)
        if self._client.tls:
            assert self._gate.authority
            server.tls = TlsStream(server.stream, self._gate.authority.as_client, route.host)
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    await server.tls.handshake()
            except OSError as error:
                cause = getattr(error, "verify_message", None) or getattr(error, "reason", None) or "no answer"
                remedy = "If it has an authority of its own, the operator can name that in $SSL_CERT_FILE."
                raise Failure(HTTPStatus.BAD_GATEWAY, f"TLS to {route.where} failed: {cause}. {remedy}") from None
        return server

    def hang_up_on_server(self) -> None:
        server, self._server = self._server, None
        if server:
            server.stream.close()


def _require_host_header(request: h11.Request, place: Secret) -> None:
    for name, value in request.headers:
        with suppress(ValueError):
            if name != b"host":
                continue
            host, port = split_authority(value.decode("latin-1"))
            if place.is_for(canonical_host(host), port or place.port):
                continue
        reason = f"This connection is to {place.pattern}, which has a secret, and the Host header names another site."
        raise Failure(HTTPStatus.FORBIDDEN, reason)


def _forwarded(method: bytes, route: Route, path: str, headers: Headers) -> h11.Request:
    # What was decided replaces the Host header, which could pick another site on that server.
    usual_port = HTTP_PORT if route.plain else _HTTPS_PORT
    site = authority(route.host, None if route.port == usual_port else route.port)
    headers = [(b"Host", site.encode()), *headers, *([(b"Connection", b"close")] if route.plain else [])]
    if route.via is None or not route.plain:
        return h11.Request(method=method, target=path, headers=headers)
    if method.upper() in (b"TRACE", b"TRACK", b"CONNECT"):
        raise Failure(HTTPStatus.METHOD_NOT_ALLOWED, "That method is not passed on to an upstream proxy.")
    return h11.Request(method=method, target=f"http://{site}{path}", headers=headers + route.via.headers)


def _destination(request: h11.Request, site: Site | None) -> tuple[str, int, str]:
    target = request.target.decode("latin-1")
    if site:
        if request.method == b"CONNECT" or not target.startswith("/"):
            raise Failure(HTTPStatus.BAD_REQUEST, "This connection takes only HTTP/1 requests for a path.")
        return site.host, site.port, target.partition("#")[0]
    if request.method == b"CONNECT":
        where, path, default_port = target, "", _HTTPS_PORT
    elif url := _URL.fullmatch(target):
        where, path, default_port = url[1].rpartition("@")[2], "/" + url[2].removeprefix("/"), HTTP_PORT
    else:
        raise Failure(
            HTTPStatus.BAD_REQUEST,
            "This is a proxy. Ask it for an absolute http:// URL, or use CONNECT, as for https://.",
        )
    try:
        host, port = split_authority(where)
    except ValueError as error:
        raise Failure(HTTPStatus.BAD_REQUEST, f"Cannot connect to {where[:100]!a}: {error}.") from None
    return host, port or default_port, path


async def _fail(client: Peer, failure: Failure) -> None:
    if client.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        raise ConnectionAbortedError  # part of a response is out already
    body = f"safemcp: {failure}\n".encode()
    headers = [
        ("Content-Type", "text/plain; charset=utf-8"),
        ("Content-Length", str(len(body))),
        ("Connection", "close"),
    ]
    await client.send(
        h11.Response(status_code=failure.status, reason=HTTPStatus(failure.status).phrase, headers=headers)
    )
    with suppress(h11.LocalProtocolError):  # a response to HEAD has no body
        await client.send(h11.Data(body))
