"""Fuzz targets for DNS questions, TLS hellos, and the upstream proxy's settings and replies. See run.py."""

import asyncio
import base64
import re
import sys
import types
from contextlib import suppress
from pathlib import Path

import dns.message
from proxy_targets import Stream, use_streams

from safemcp.core.egress import hello, http, names, service, upstream
from safemcp.core.egress.gate import Route
from safemcp.core.egress.vault import Vault
from safemcp.core.errors import PolicyError
from safemcp.core.policy.hosts import Hosts, canonical_host
from safemcp.core.policy.upstream import Upstream, find_upstreams, parse_upstream


def questions(scratch: Path):
    loop = asyncio.new_event_loop()
    names.socket = types.SimpleNamespace(gethostname=lambda: "machine")

    class Reporter:
        async def deny(self, target: str, message: str, rule: str) -> None:
            assert canonical_host(target) == target and message.isprintable()

    def check(packet: bytes) -> None:
        stub = names.Stub([Hosts(["*.a.test:22"])], names.StandIns(), Reporter())
        if wire := loop.run_until_complete(stub.answer(packet)):
            reply = dns.message.from_wire(wire)
            assert wire[:2] == packet[:2] and len(wire) <= 512
            for records in reply.answer:
                labels = [label.lower() for label in records.name.labels[:-1]]
                is_allowed = len(labels) > 2 and labels[-2:] == [b"a", b"test"]
                assert is_allowed if records[0].address == "198.19.128.1" else labels[-1] == b"localhost"

    asked = [("x.a.test", "A"), ("x.a.test", "AAAA"), ("b.test", "A"), ("localhost", "A"), ("1.in-addr.arpa", "PTR")]
    seeds = [(dns.message.make_query(name, kind, use_edns=True, id=1).to_wire(),) for name, kind in asked]
    return check, seeds, ["\1a", "\4test", "\0\1", "."]


def _hello_for(name: bytes) -> bytes:
    """Written out by hand, since a real client's is random, and a run must be repeatable."""

    def sized(data: bytes, width: int = 2) -> bytes:
        return len(data).to_bytes(width) + data

    extensions = b"\0\0" + sized(sized(b"\0" + sized(name)))
    body = b"\3\3" + bytes(32) + b"\0" + sized(b"\xc0\x2f") + b"\1\0" + sized(extensions)
    return b"\x16\3\1" + sized(b"\1" + sized(body, 3))


def hellos(scratch: Path):
    hello.read = Stream.read
    sys.unraisablehook = service.ignore_bad_tls_names
    loop = asyncio.new_event_loop()

    def passes(raw: bytes, piece: int) -> bool:
        client = Stream(raw, piece)
        with suppress(hello.BadHello):
            assert loop.run_until_complete(hello.checked_opening(client, b"", ["a.test"])).data + client.unread == raw
            return True
        return False

    def check(raw: bytes) -> None:
        passed = passes(raw, 4096)
        assert passed == passes(raw, 3), "how the bytes arrive must not matter"
        if passed and raw.startswith(b"\x16\3"):
            payload = b""
            while raw:
                end = 5 + int.from_bytes(raw[3:5])
                payload, raw = payload + (raw[5:end] if raw[0] == 0x16 else b""), raw[end:]
            assert b"a.test" in payload.lower()

    assert passes(_hello_for(b"a.test"), 3) and not passes(_hello_for(b"b.test"), 3)
    seeds = [_hello_for(b"a.test"), _hello_for(b"b.test"), b"\x15\3\1\0\2\1\x5a" + _hello_for(b"a.test"), b"SSH-2.0"]
    return check, [(seed,) for seed in seeds], ["a.test", "\x16\3\1", "\0\0"]


def replies(scratch: Path):
    use_streams()
    upstream.read, upstream.write = Stream.read, Stream.write
    loop = asyncio.new_event_loop()
    via = Upstream("p.test", 1, base64.b64encode(b"me:hunter2"))
    secret = via.credential.rstrip(b"=")

    def check(raw: bytes) -> None:
        stream = Stream(raw, 1)
        try:
            loop.run_until_complete(upstream.ask_for_tunnel(stream, via, "a.test:443"))
        except upstream.NoTunnel as error:
            assert secret.decode() not in str(error)
        else:
            head = raw.removesuffix(stream.unread)
            assert re.search(rb"HTTP/\d\.\d 2\d\d", head) and re.search(rb"\n\r?\n\Z", head)

        class Gate:
            vault = Vault()

            async def route(self, host: str, port: int, *, plain: bool) -> Route:
                return Route(host, port, plain, via=via)

            async def connect(self, route: Route) -> Stream:
                return Stream(raw, 7, slow=True)

        client = Stream(b"GET http://a.test/ HTTP/1.0\r\n\r\n", 4096)
        loop.run_until_complete(http.serve_http(client, Gate()))
        assert secret not in client.written and not client.written.startswith(b"HTTP/1.1 407")

    seeds = [
        b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.0 200 OK\r\n\r\nbanner",
        b"HTTP/1.1 407 No\r\nContent-Length: 14\r\n\r\n" + secret,
        b"HTTP/1.1 503 %s\r\nX: %s\r\nTransfer-Encoding: chunked\r\n\r\ne\r\n%s\r\n0\r\n\r\n"
        % (secret, secret, secret),
    ]
    return check, [(seed,) for seed in seeds], [secret.decode(), "\r\n", "Content-Length: 3\r\n", "101"]


def upstreams(scratch: Path):
    def check(password: bytes, where: bytes, no_proxy: bytes) -> None:
        text, rest, exempt = (field.decode(errors="surrogateescape") for field in (password, where, no_proxy))
        try:
            found = parse_upstream(f"http://me:hunter2{text}@{rest}")
        except PolicyError as error:
            assert "hunter2" not in str(error)
        else:
            assert canonical_host(found.host) == found.host and base64.b64decode(found.credential).startswith(b"me:")
        chooser = find_upstreams("p.test", {"no_proxy": exempt}, print)
        assert chooser.choose("127.0.0.1", 80, plain=True) is None
        for host in ("a.test", "10.0.0.1", "fd00::1"):
            assert chooser.choose(host, 80, plain=True) or exempt.strip()

    seeds = [("%40", "p.test:3128/", ".test, *.b.test:80"), ("@/", "[::1]", "10.0.0.0/8;fd00::/8 192.168.*")]
    return check, seeds, [*"@:/%*,[]", "://"]
