"""Ordinary httpx clients whose connections are tunnels through the proxy.

httpx has no argument for where connections come from, and httpcore has. So this is httpcore's pool as an httpx
transport, and a socket as an httpcore stream, each once for blocking code and once for asyncio. A redirect to another
host is a new connection, and is decided afresh.
"""

import asyncio
import select
import socket
import ssl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import anyio.abc
import httpcore2
import httpx2
from anyio.streams.tls import TLSStream

from safemcp.core.egress.tunnels import Tunnels, Unreachable
from safemcp.core.errors import AccessDenied
from safemcp.core.scope import Scope

_TIMEOUT = 30.0
_POOL_ERRORS = (
    httpcore2.TimeoutException,
    httpcore2.NetworkError,
    httpcore2.ProtocolError,
    httpcore2.UnsupportedProtocol,
)


class HttpClients:
    """Make it before confining. No client of it can reach more than `patterns`."""

    def __init__(self, patterns: Sequence[str], upstream_proxy: str | None) -> None:
        self._tunnels = Tunnels(patterns, upstream_proxy)
        self._tls = ssl.create_default_context()  # reads the certificates while it still can

    def blocking(self, scope: Scope) -> httpx2.Client:
        pool = httpcore2.ConnectionPool(self._tls, network_backend=_Backend(self._tunnels, scope))
        return httpx2.Client(transport=_Transport(pool), trust_env=False, timeout=_TIMEOUT)

    def for_asyncio(self, scope: Scope) -> httpx2.AsyncClient:
        pool = httpcore2.AsyncConnectionPool(self._tls, network_backend=_AsyncBackend(self._tunnels, scope))
        return httpx2.AsyncClient(transport=_AsyncTransport(pool), trust_env=False, timeout=_TIMEOUT)


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    """The two libraries give their errors the same names."""
    try:
        yield
    except _POOL_ERRORS as error:
        raise getattr(httpx2, type(error).__name__, httpx2.TransportError)(str(error)) from error


@contextmanager
def _as_pool_errors(timed_out: type[Exception], failed: type[Exception]) -> Iterator[None]:
    try:
        yield
    except AccessDenied:
        raise
    except TimeoutError as error:
        raise timed_out(error) from error
    except (OSError, Unreachable, anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream) as error:
        raise failed(error) from error


def _pool_request(request: httpx2.Request) -> httpcore2.Request:
    url = request.url
    target = httpcore2.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)
    return httpcore2.Request(
        request.method, target, headers=request.headers.raw, content=request.stream, extensions=request.extensions
    )


def _is_readable(stream: socket.socket) -> bool:
    """The pool asks this of an idle connection, to learn that the server has closed it."""
    if stream.fileno() < 0:
        return True
    poller = select.poll()
    poller.register(stream, select.POLLIN)
    return bool(poller.poll(0))


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, response: httpcore2.Response) -> None:
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        with _as_httpx_errors():
            yield from self._response.iter_stream()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            async for chunk in self._response.aiter_stream():
                yield chunk

    def close(self) -> None:
        self._response.close()

    async def aclose(self) -> None:
        await self._response.aclose()


def _httpx_response(response: httpcore2.Response) -> httpx2.Response:
    return httpx2.Response(
        response.status, headers=response.headers, stream=_Body(response), extensions=response.extensions
    )


class _Transport(httpx2.BaseTransport):
    def __init__(self, pool: httpcore2.ConnectionPool) -> None:
        self._pool = pool

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        with _as_httpx_errors():
            return _httpx_response(self._pool.handle_request(_pool_request(request)))

    def close(self) -> None:
        self._pool.close()


class _AsyncTransport(httpx2.AsyncBaseTransport):
    def __init__(self, pool: httpcore2.AsyncConnectionPool) -> None:
        self._pool = pool

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        with _as_httpx_errors():
            return _httpx_response(await self._pool.handle_async_request(_pool_request(request)))

    async def aclose(self) -> None:
        await self._pool.aclose()


class _Backend(httpcore2.NetworkBackend):
    def __init__(self, tunnels: Tunnels, scope: Scope) -> None:
        self._tunnels = tunnels
        self._scope = scope

    def connect_tcp(self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any) -> "_Stream":
        with _as_pool_errors(httpcore2.ConnectTimeout, httpcore2.ConnectError):
            return _Stream(self._tunnels.open(self._scope, host, port, timeout))


class _AsyncBackend(httpcore2.AsyncNetworkBackend):
    def __init__(self, tunnels: Tunnels, scope: Scope) -> None:
        self._tunnels = tunnels
        self._scope = scope

    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any
    ) -> "_AsyncStream":
        with _as_pool_errors(httpcore2.ConnectTimeout, httpcore2.ConnectError):
            tunnel = await asyncio.to_thread(self._tunnels.open, self._scope, host, port, timeout)
            return _AsyncStream(await anyio.abc.UNIXSocketStream.from_socket(tunnel), tunnel)


class _Stream(httpcore2.NetworkStream):
    def __init__(self, stream: socket.socket) -> None:
        self._socket = stream

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        with _as_pool_errors(httpcore2.ReadTimeout, httpcore2.ReadError):
            self._socket.settimeout(timeout)
            return self._socket.recv(max_bytes)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        with _as_pool_errors(httpcore2.WriteTimeout, httpcore2.WriteError):
            self._socket.settimeout(timeout)
            unsent = memoryview(buffer)
            while unsent:  # not sendall, whose timeout is for the whole of a large body
                unsent = unsent[self._socket.send(unsent) :]

    def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> "_Stream":
        with _as_pool_errors(httpcore2.ConnectTimeout, httpcore2.ConnectError), self._socket as plain:
            plain.settimeout(timeout)
            return _Stream(ssl_context.wrap_socket(plain, server_hostname=server_hostname))  # it takes the descriptor

    def get_extra_info(self, info: str) -> Any:
        return _is_readable(self._socket) if info == "is_readable" else None

    def close(self) -> None:
        self._socket.close()


class _AsyncStream(httpcore2.AsyncNetworkStream):
    def __init__(self, stream: anyio.abc.ByteStream, underlying: socket.socket) -> None:
        self._stream = stream
        self._socket = underlying

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        with _as_pool_errors(httpcore2.ReadTimeout, httpcore2.ReadError), anyio.fail_after(timeout):
            try:
                return await self._stream.receive(max_bytes)
            except anyio.EndOfStream:
                return b""

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        with _as_pool_errors(httpcore2.WriteTimeout, httpcore2.WriteError), anyio.fail_after(timeout):
            if buffer:
                await self._stream.send(buffer)

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> "_AsyncStream":
        try:
            with _as_pool_errors(httpcore2.ConnectTimeout, httpcore2.ConnectError), anyio.fail_after(timeout):
                secured = await TLSStream.wrap(
                    self._stream, ssl_context=ssl_context, hostname=server_hostname, standard_compatible=False
                )
        except BaseException:
            await anyio.aclose_forcefully(self._stream)
            raise
        return _AsyncStream(secured, self._socket)

    def get_extra_info(self, info: str) -> Any:
        return _is_readable(self._socket) if info == "is_readable" else None

    async def aclose(self) -> None:
        await self._stream.aclose()
