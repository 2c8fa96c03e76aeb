"""One HTTP request and its answer, between a client and a server that have both been decided on."""

import asyncio
import select
import socket
import sys
import zlib
from collections.abc import Iterator
from http import HTTPStatus
from typing import cast

import h11

from safemcp.core.egress.gate import Failure, Route
from safemcp.core.egress.replacer import Replacer
from safemcp.core.egress.streams import CHUNK, copy, read, write
from safemcp.core.egress.tls import TlsStream
from safemcp.core.egress.upstream import refusal
from safemcp.core.egress.vault import Headers

FRAMING = {b"content-length", b"transfer-encoding"}

_MAX_HEAD = 1 << 16
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"upgrade", b"host"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
}
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Peer:
    """One side's socket and protocol state."""

    def __init__(
        self, stream: socket.socket, role: type[h11.CLIENT] | type[h11.SERVER], tls: TlsStream | None = None
    ) -> None:
        self.stream = stream
        self.tls = tls
        self.state = h11.Connection(role, max_incomplete_event_size=_MAX_HEAD)

    async def next(self) -> object:
        while (event := self.state.next_event()) is h11.NEED_DATA:
            # h11 measures only a head that is still incomplete, so heads are read in small pieces.
            size = CHUNK if self.state.their_state is h11.SEND_BODY else 4096
            self.state.receive_data(await (self.tls.read(size) if self.tls else read(self.stream, size)))
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.state.send(event):
            await (self.tls.write(data) if self.tls else write(self.stream, data))

    @property
    def is_done(self) -> bool:
        return self.state.our_state is h11.DONE and self.state.their_state is h11.DONE

    def has_spoken(self) -> bool:
        """Between requests, that means that it has hung up."""
        poller = select.poll()
        poller.register(self.stream, select.POLLIN)
        return bool(self.state.trailing_data[0] or poller.poll(0))


def end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    listed = b",".join(value for name, value in message.headers if name == b"connection").lower().split(b",")
    dropped = (_HOP_BY_HOP | {name.strip() for name in listed}) - FRAMING  # h11 frames the body by these
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


def without(headers: Headers, *names: bytes) -> Headers:
    return [header for header in headers if header[0].lower() not in names]


async def exchange(client: Peer, server: Peer, head: h11.Request, route: Route, removals: dict[bytes, bytes]) -> None:
    """`removals` is what must not reach the client, with what takes its place."""
    try:
        async with asyncio.TaskGroup() as group:
            # Both at once: a server may answer before, or while, it reads the body.
            upload = group.create_task(_upload(client, server, head))
            await _download(server, client, route, Replacer(removals))
            upload.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _upload(client: Peer, server: Peer, event: h11.Event) -> None:
    while True:
        try:
            await server.send(event)
        except OSError:
            return  # the server has stopped reading, and may have said why
        if isinstance(event, h11.EndOfMessage):
            return
        part = await client.next()
        event = part if isinstance(part, h11.Data) else h11.EndOfMessage()  # without trailers, which could name a Host


async def _download(server: Peer, client: Peer, route: Route, blanks: Replacer) -> None:
    is_old_client = client.state.their_http_version == b"1.0"
    inflater = None
    unread = 0  # of a body that may be passed on unseen
    while True:
        event = await _next_from(server, route, may_quote=not blanks)
        if isinstance(event, h11.Response | h11.InformationalResponse):
            if route.forwards_http and event.status_code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
                raise Failure(HTTPStatus.BAD_GATEWAY, f"{route.where} is allowed, but {refusal(event.status_code)}.")
            headers = end_to_end(event)
            unread = 0 if blanks or server.tls or client.tls else _declared_length(event)
            if blanks and (inflater := _inflater_for(event)):
                headers = without(headers, b"content-encoding", b"content-length")
            if event.status_code >= 200 or not is_old_client:
                reason, headers = blanks.whole(event.reason), _blanked(headers, blanks)
                await client.send(type(event)(status_code=event.status_code, reason=reason, headers=headers))
        elif isinstance(event, h11.Data):
            for piece in inflater.feed(event.data) if inflater else [event.data]:
                if data := blanks.feed(piece):
                    await client.send(h11.Data(data))
                if inflater:
                    await asyncio.sleep(0)  # a small piece can hold a great deal
            unread -= len(event.data)
            if unread > CHUNK:
                return await _pass_rest(server, client, unread)
        elif isinstance(event, h11.EndOfMessage):
            if inflater:
                inflater.require_complete()
            if data := blanks.finish():
                await client.send(h11.Data(data))
            trailers = [] if is_old_client else _blanked(event.headers.raw_items(), blanks)
            await client.send(h11.EndOfMessage(headers=trailers))
            return None
        else:
            raise Failure(HTTPStatus.BAD_GATEWAY, "The server closed the connection without a response.")


def _declared_length(response: h11.Response | h11.InformationalResponse) -> int:
    """0 unless Content-Length alone frames the body, with a length that `len` can give. h11 has checked its form."""
    framing = {name: value for name, value in response.headers if name in FRAMING}
    length = int(framing[b"content-length"]) if framing.keys() == {b"content-length"} else 0
    return length if length <= sys.maxsize else 0


async def _pass_rest(server: Peer, client: Peer, length: int) -> None:
    """The rest of a body, of which h11 holds nothing. The server's side is left unfinished, so it is not used again."""
    client.state.send_with_data_passthrough(h11.Data(cast(bytes, range(length))))  # h11 only takes its length
    if not await copy(server.stream, client.stream, length):
        raise ConnectionAbortedError
    await client.send(h11.EndOfMessage())


async def _next_from(server: Peer, route: Route, *, may_quote: bool) -> object:
    try:
        return await server.next()
    except (OSError, h11.RemoteProtocolError) as error:
        who = "upstream proxy" if route.forwards_http else "server"
        detail = f": {str(error)[:200]}" if may_quote and not route.forwards_http else ""  # it may echo the request
        raise Failure(HTTPStatus.BAD_GATEWAY, f"The {who} did not give a valid HTTP response{detail}.") from None


def _blanked(headers: Headers, blanks: Replacer) -> Headers:
    return [(blanks.whole(name), blanks.whole(value)) for name, value in headers]


class _Inflater:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._is_empty = True

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._is_empty = False
        piece = b""
        while data or len(piece) == CHUNK:
            if self._member.eof:  # gzip may hold several, one after another
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = self._member.decompress(data, CHUNK)
            except zlib.error:
                raise Failure(HTTPStatus.BAD_GATEWAY, "The server's answer is not compressed as it says.") from None
            yield piece
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            if self._member.eof:
                piece = b""

    def require_complete(self) -> None:
        if not (self._is_empty or self._member.eof):
            raise Failure(HTTPStatus.BAD_GATEWAY, "The server's answer is cut short.")


def _inflater_for(response: h11.Response | h11.InformationalResponse) -> _Inflater | None:
    """We ask for no compression, but a server may not listen. What we cannot read is not passed on."""
    listed = b",".join(value for name, value in response.headers if name == b"content-encoding").lower().split(b",")
    codings = [coding for each in listed if (coding := each.strip()) not in (b"", b"identity")]
    if codings and codings not in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
        reason = "The server compressed its answer, unasked, in a way that cannot be searched for secrets."
        raise Failure(HTTPStatus.BAD_GATEWAY, reason)
    return _Inflater() if codings else None
