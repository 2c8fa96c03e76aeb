"""A tunnel to a name carries TLS only for that name."""

import contextlib
import socket
import ssl
import sys

import pytest

import loopback
from proxy_harness import client_hello, connect, everything
from safemcp.core.egress import hello, service
from waiting import eventually

ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
GOOD, OTHER = client_hello("a.test"), client_hello("b.test")


def in_records(data, size):
    body = data[5:]
    pieces = (body[start : start + size] for start in range(0, len(body), size))
    return b"".join(data[:3] + len(piece).to_bytes(2) + piece for piece in pieces)


@pytest.fixture
def sink(stack):
    """`seen` gets all that each connection delivered."""

    def listen(stream):
        heard = b""
        with contextlib.suppress(OSError):
            while data := stream.recv(1 << 16):
                heard += data
        server.seen.append(heard)

    server = stack.enter_context(loopback.tcp(listen))
    return server


@pytest.fixture(params=["CONNECT", "direct"])
def tunnel(request, start):
    def open_to(server):
        proxy = start(f"a.test:{server.port}", server.host)
        if request.param == "direct":
            return proxy, proxy.dial(*proxy.look_up("a.test"), server.port)[0]
        stream = proxy.connect()
        stream.sendall(connect(f"a.test:{server.port}").encode())
        assert stream.recv(len(ESTABLISHED)) == ESTABLISHED
        return proxy, stream

    return open_to


def delivered(sink, stream, data, piece=1 << 20):
    with contextlib.suppress(OSError):
        for start in range(0, len(data), piece):
            stream.sendall(data[start : start + piece])
        stream.shutdown(socket.SHUT_WR)
        everything(stream)
    eventually(lambda: sink.seen)
    return sink.seen.pop()


def test_what_asks_for_the_name_or_is_not_tls_arrives_whole(tunnel, sink):
    for data, piece in [
        (GOOD + b"early data", 1 << 20),
        (GOOD, 1),
        (in_records(GOOD, 7), 50),
        (client_hello("A.Test.", ssl.TLSVersion.TLSv1_2), 1 << 20),
        (b"SSH-2.0-client\r\n", 1),
        (b"\x16\x01\x00\x01\x85\xa6 a MySQL login of 278 bytes starts like this", 1),
    ]:
        proxy, stream = tunnel(sink)
        assert (delivered(sink, stream, data, piece), proxy.denials()) == (data, [])


def test_any_other_hello_is_a_denial_and_nothing_arrives(tunnel, sink, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", service.ignore_bad_tls_names)
    huge = in_records(GOOD[:5] + b"\1" + (100_000).to_bytes(3) + bytes(100_000), 1 << 14)
    for data, clue in [
        (OTHER, "asks for b.test"),
        (in_records(OTHER, 7), "asks for b.test"),
        (b"\x16\0\0" + OTHER[3:], "hello"),
        (client_hello(None), "names no host"),
        (GOOD.replace(b"a.test", b"a\ntest"), "malformed"),
        (GOOD.replace(b"a.test", b"\xff.test"), "malformed"),
        (GOOD[:-1], "malformed"),
        (b"\x16\3\1\0\5\1\0\0\1x", "malformed"),
        (b"\x15\3\1\0\2\1\x5a" + GOOD, "does not start"),
        (b"\x14\3\3\0\1\1" + GOOD, "does not start"),
        (b"\x80\x2e\1\3\1" + bytes(43), "does not start"),
        (huge, "over 64 KiB"),
    ]:
        proxy, stream = tunnel(sink)
        assert delivered(sink, stream, data) == b""
        [(kind, target, message)] = proxy.denials()
        assert (kind, target) == ("network", f"a.test:{sink.port}") and clue in message


def test_a_slow_hello_is_refused_but_a_silent_client_may_wait_for_the_server(tunnel, stack, monkeypatch):
    monkeypatch.setattr(hello, "HELLO_TIMEOUT", 0.01)
    server = stack.enter_context(loopback.tcp(lambda stream: (stream.sendall(b"banner"), loopback.echo(stream))))
    (_, silent), (proxy, slow) = tunnel(server), tunnel(server)
    assert silent.recv(6) == slow.recv(6) == b"banner"
    slow.sendall(GOOD[:9])
    assert everything(slow) == b"" and "took over" in proxy.denials()[0][2]
    silent.sendall(b"reply")
    assert silent.recv(5) == b"reply"


def test_a_hello_sent_along_with_connect_is_checked_too(start, echo):
    proxy = start(f"a.test:{echo.port}", echo.host)
    for data, echoed in ((GOOD, GOOD), (OTHER, b"")):
        assert proxy.ask(connect(f"a.test:{echo.port}") + data.decode("latin-1")) == ESTABLISHED + echoed


def test_an_address_and_localhost_have_no_name_to_match(start, echo):
    proxy = start(echo.host)
    for host in ("127.0.0.1", "localhost"):
        assert proxy.ask(connect(f"{host}:{echo.port}") + OTHER.decode("latin-1")) == ESTABLISHED + OTHER


def test_an_address_from_the_hosts_file_admits_its_allowed_names(start, sink, hosts_file):
    hosts_file.write_text("127.0.0.2 a.test b.test c.test\n")
    proxy = start(f"a.test:{sink.port}", f"b.test:{sink.port}", sink.host)
    for data, passes in ((GOOD, True), (OTHER, True), (client_hello("c.test"), False), (client_hello(None), False)):
        assert delivered(sink, proxy.dial("127.0.0.2", sink.port)[0], data) == (data if passes else b"")
