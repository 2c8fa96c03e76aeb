"""Behind the operator's proxy, which here is a mock that connects to nothing."""

import base64
import errno
import socket
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopback
from proxy_harness import client_hello, connect, everything, get, status
from safemcp.core.egress import gate
from safemcp.core.egress.replacer import Replacer
from safemcp.core.policy.hosts import ANY_PUBLIC
from safemcp.core.policy.upstream import find_upstreams

CREDENTIAL = base64.b64encode(b"me:p@ss>>>word?")
OK = b"HTTP/1.1 200 OK\r\n\r\n"


@pytest.fixture
def behind(start, stack):
    """A proxy, and the heads that its upstream received. `reply` makes the upstream's bytes from a head."""

    def make(reply, *patterns, no_proxy=""):
        def converse(stream):
            head = b""
            while not head.endswith(b"\r\n\r\n") and (byte := stream.recv(1)):
                head += byte
            server.seen.append(head)
            stream.sendall(reply(head))
            if head.startswith(b"CONNECT"):
                loopback.echo(stream)

        server = stack.enter_context(loopback.tcp(converse))
        via = find_upstreams(f"me:p%40ss>>>word?@{server.host}", {"no_proxy": no_proxy}, pytest.fail)
        return start(*patterns, via=via), server.seen

    return make


def test_a_tunnel_goes_by_name_with_the_credential_and_keeps_the_servers_first_words(behind):
    proxy, heads = behind(lambda head: b"HTTP/1.1 100 Wait\r\n\r\n" + OK + b"banner ", "a.test:22")
    assert proxy.ask(connect("a.test:22") + "hi").endswith(b"established\r\n\r\nbanner hi")
    stream, code = proxy.dial(*proxy.look_up("a.test"), 22)
    stream.shutdown(socket.SHUT_WR)
    assert (code, everything(stream)) == (0, b"banner ")
    expected = b"CONNECT a.test:22 HTTP/1.1\r\nHost: a.test:22\r\nProxy-Authorization: Basic %s\r\n\r\n" % CREDENTIAL
    assert (heads, proxy.asked, proxy.recorded) == ([expected] * 2, [], ["a.test:22"])


def test_our_rules_come_first(behind):
    proxy, heads = behind(lambda head: OK, "a.test")
    assert [status(proxy.ask(form("b.test:80"))) for form in (get, connect)] == [403, 403]
    assert status(proxy.ask(get("a.test", method="TRACE"))) == 405
    assert heads == []
    assert proxy.ask(connect("a.test:443") + client_hello("b.test").decode("latin-1")).endswith(b"established\r\n\r\n")


def test_loopback_and_exempt_hosts_go_directly(behind, web):
    proxy, heads = behind(lambda head: OK, web.host, f"a.test:{web.port}", no_proxy=".test")
    for host in ("127.0.0.1", "localhost", "a.test"):
        assert proxy.ask(get(f"{host}:{web.port}")).endswith(b"hello")
    assert heads == [] and not any("Proxy-Authorization" in request.headers for request in web.seen)


def test_plain_http_goes_in_absolute_form_however_the_client_connects(behind):
    proxy, heads = behind(lambda head: OK + b"page", "a.test")
    request = "GET /?q HTTP/1.1\r\nHost: b.test\r\n\r\n"
    stream = proxy.dial(*proxy.look_up("a.test"), 80)[0]
    stream.sendall(request.encode())
    stream.shutdown(socket.SHUT_WR)
    absolute = request.replace("/?q", "http://a.test/?q")
    for reply in (everything(stream), proxy.ask(connect("a.test:80") + request), proxy.ask(absolute)):
        assert b"page" in reply
    assert len(heads) == 3
    assert all(head.startswith(b"GET http://a.test/?q HTTP/1.1\r\nHost: a.test\r\n") for head in heads)
    assert b" 400 " in proxy.ask(connect("a.test:80") + connect("a.test:80"))


@pytest.mark.parametrize(
    "reply",
    [
        lambda head: b"HTTP/1.1 407 %s\r\n\r\n%s" % (CREDENTIAL, head),
        lambda head: CREDENTIAL + b"\r\n\r\n",
        lambda head: b"HTTP/1.1 200 OK\r\nX: " + CREDENTIAL * 5000,
    ],
)
def test_an_upstreams_failure_becomes_our_own_502(behind, reply):
    proxy, _ = behind(reply, "a.test")
    for request in (get("a.test"), connect("a.test:443")):
        answer = proxy.ask(request)
        assert status(answer) == 502 and b"upstream proxy" in answer and CREDENTIAL not in answer
    assert proxy.dial(*proxy.look_up("a.test"), 443)[1] == errno.ECONNREFUSED


def test_a_silent_upstream_times_out(behind, monkeypatch):
    monkeypatch.setattr(gate, "CONNECT_TIMEOUT", 0.2)
    assert b"timed out" in behind(lambda head: b"", "a.test")[0].ask(connect("a.test:443"))


def test_an_echo_of_the_request_has_the_credential_blanked(behind):
    def error_page(head):
        chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in head + quote(head, safe="").encode())
        start = b"HTTP/1.1 503 %s\r\nX-Echo: %s\r\nTransfer-Encoding: chunked\r\n\r\n" % (CREDENTIAL, CREDENTIAL)
        return start + chunks + b"0\r\nX-Late: %s\r\n\r\n" % CREDENTIAL

    proxy, heads = behind(error_page, "a.test")
    for version in ("1.0", "1.1"):
        answer = proxy.ask(get("a.test", "Accept-Encoding: gzip\r\n").replace("1.1", version))
        assert status(answer) == 503 and b"*" * len(CREDENTIAL) in answer and CREDENTIAL[:8] not in answer
    assert CREDENTIAL in heads[0] and b"gzip" not in heads[0]


def test_under_public_hosts_a_name_is_resolved_here_first(behind):
    proxy, heads = behind(lambda head: OK, ANY_PUBLIC, "named.test")
    proxy.addresses = {"public.test": ["1.2.3.4"], "mixed.test": ["1.2.3.4", "127.0.0.1"]}
    expected = {"public": 200, "missing": 200, "named": 200, "mixed": 403, "inside": 403}
    assert {name: status(proxy.ask(connect(f"{name}.test:443"))) for name in expected} == expected
    assert len(heads) == 3 and "named.test" not in proxy.asked


few_letters = st.text("ab", max_size=6).map(str.encode)


@given(st.dictionaries(few_letters, few_letters, max_size=3), st.lists(few_letters))
def test_how_a_stream_is_cut_does_not_change_what_is_replaced(replacements, pieces):
    replacer = Replacer(replacements)
    assert b"".join(map(replacer.feed, pieces)) + replacer.finish() == replacer.whole(b"".join(pieces))


def test_only_what_could_start_a_match_is_held_back():
    replacer = Replacer({b"secret": b"-"})
    assert [replacer.feed(piece) for piece in (b"one\n", b"a sec", b"ret", b"se")] == [b"one\n", b"", b"a -", b""]
    assert replacer.finish() == b"se"
