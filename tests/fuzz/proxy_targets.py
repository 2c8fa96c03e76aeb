"""The fuzz target for the proxy's requests. Both peers and the gate are stand-ins in memory. See run.py."""

import asyncio
import re
from pathlib import Path
from urllib.parse import urlsplit

from safemcp.core.egress import exchange, http
from safemcp.core.egress.gate import Failure, Route
from safemcp.core.egress.hello import Opening
from safemcp.core.egress.vault import Vault
from safemcp.core.policy.hosts import canonical_host

# Stricter than h11, and independent of it.
_HEAD = re.compile(rb"[!-~]+ (/[!-~]*) HTTP/1\.1\r\n((?:[!-9;-~]+: [^\r\n\0]*\r\n)*)\r\n")
_NOT_FORWARDED = {b"keep-alive", b"te", b"upgrade", b"proxy-authorization", b"proxy-connection"}


class Stream:
    def __init__(self, unread: bytes, piece: int, *, slow: bool = False) -> None:
        self.unread, self.piece, self.slow = unread, piece, slow
        self.written = b""
        self.tunnelled = self.answered = False

    async def read(self, size: int = 4096) -> bytes:
        if self.slow:
            await asyncio.sleep(0)  # the client's side never waits, so the upload ends first
        self.answered = True
        data, self.unread = self.unread[: self.piece], self.unread[self.piece :]
        return data

    async def write(self, data: bytes) -> None:
        self.written += data

    def shutdown(self, how: int = 0) -> None:
        self.unread = b""

    def close(self) -> None:
        pass

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *details: object) -> None:
        pass


async def _tunnel(client: Stream, server: Stream, first_bytes) -> None:
    server.tunnelled, server.written = True, await first_bytes() + client.unread


def use_streams() -> None:
    """In place of sockets."""
    http.abort, http.tunnel = Stream.shutdown, _tunnel
    for module in (http, exchange):
        module.read, module.write = Stream.read, Stream.write


class _Gate:
    vault = Vault()

    def __init__(self) -> None:
        self.opened: list[tuple[str, int, Stream]] = []

    async def route(self, written: str, port: int, *, plain: bool) -> Route:
        try:
            host = canonical_host(written)
        except ValueError:
            raise Failure(400, "not a host") from None
        if port == 25:
            raise Failure(403, "not allowed")
        return Route(host, port, plain)

    async def connect(self, route: Route) -> Stream:
        self.opened.append((route.host, route.port, Stream(b"HTTP/1.1 204 No Content\r\n\r\n", 4096, slow=True)))
        return self.opened[-1][2]

    async def opening(self, client: Stream, route: Route, names: object, early: bytes) -> Opening:
        return Opening(early)


def _named(raw: bytes) -> set[tuple[str, int]]:
    """The destinations in an input's request lines, as urllib reads them."""
    found = set()
    for method, target in re.findall(r"(?=(CONNECT)? ([!-~]+) HTTP/)", raw.decode("latin-1")):
        # urllib refuses brackets in the user's name, which is dropped anyway.
        target = re.sub(r"^(\w+://)[^/?#]*@", r"\1", target)
        try:
            url = urlsplit("//" + target if method else target)
            found.add((canonical_host(url.hostname or ""), url.port or (443 if method else 80)))
        except ValueError:
            continue
    return found


def _check_forwarded(host: str, port: int, upstream: Stream, raw: bytes) -> None:
    """The server gets one request, for the site that was decided, and nothing after its end."""
    head = _HEAD.match(upstream.written)
    assert head and b"#" not in head[1]
    headers = [line.split(b": ", 1) for line in head[2].lower().split(b"\r\n")[:-1]]

    def values(name: bytes) -> list[bytes]:
        return [value for key, value in headers if key == name]

    (site,) = (urlsplit(b"//" + value) for value in values(b"host"))
    assert (site.hostname.decode(), site.port or 80) == (host, port)
    assert values(b"connection") == [b"close"] and not any(map(values, _NOT_FORWARDED))
    body, lengths, codings = upstream.written[head.end() :], values(b"content-length"), values(b"transfer-encoding")
    assert len(lengths + codings) <= 1
    if not codings:
        assert len(body) <= int(lengths[0] if lengths else 0) and body in raw
        return
    assert codings == [b"chunked"]
    while body and body != b"0\r\n\r\n":
        size, _, body = body.partition(b"\r\n")
        assert int(size, 16) and body[int(size, 16) :].startswith(b"\r\n")
        body = body[int(size, 16) + 2 :]


def proxy(scratch: Path):
    use_streams()
    loop = asyncio.new_event_loop()

    def converse(raw: bytes, piece: int) -> list[tuple[str, int]]:
        client, gate = Stream(raw, piece), _Gate()
        loop.run_until_complete(http.serve_http(client, gate))
        assert not raw.strip() or re.match(rb"HTTP/1\.1 \d{3} ", client.written), "every request gets an answer"
        for host, port, upstream in gate.opened:
            assert (host, port) in _named(raw)
            if upstream.tunnelled:
                assert re.search(rb"\n\r?\n\Z", raw.removesuffix(upstream.written)), "a tunnel starts after the head"
            elif upstream.written:
                _check_forwarded(host, port, upstream, raw)
        return [(host, port) for host, port, _ in gate.opened]

    def check(raw: bytes) -> None:
        assert converse(raw, 4096) == converse(raw, 23), "how the bytes arrive must not matter"

    head = " HTTP/1.1\r\nHost: x\r\n"
    seeds = [
        f"GET http://u@A.test:81/p?q#f{head}Connection: x, te\r\nX: 1\r\n\r\nHEAD http://[::1]{head}\r\n",
        f"POST http://a.test?q{head}Content-Length: 4\r\nProxy-Authorization: p\r\n\r\nbodyGET /{head}\r\n",
        f"PUT http://127.1/{head}Transfer-Encoding: chunked\r\n\r\n2;e\r\nab\r\n0\r\nHost: y\r\n\r\n",
        f"PUT http://a.test/{head}Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
        f"CONNECT a.test:443{head}\r\nearly",
        "GET http://a.test:25/ HTTP/1.0\n\n",
    ]
    headers = ["Content-Length: 1", "Transfer-Encoding: chunked", "Connection: content-length", "Upgrade: h2c"]
    headers += ["Expect: 100-continue", "Host: y", " folded"]
    return check, [(seed,) for seed in seeds], [*(f"{line}\r\n" for line in headers), "\r\n", *"@#?\\:[]%"]
