"""The proxy as an HTTP proxy, and what it holds for a command."""

import http.client
import os
import random
import select
import socket

import pytest

import loopback
from proxy_harness import connect, everything, get, status
from safemcp.core.egress import gate, reports, service, streams
from safemcp.core.egress import http as http_module
from waiting import eventually


def test_the_url_decides_the_host_header_and_hop_by_hop_headers_stop(start, web):
    headers = "Host: other.test\r\nProxy-Authorization: x\r\nConnection: X-Hop, Content-Length\r\nX-Hop: 1\r\n"
    request = f"POST http://me@A.test.:{web.port}?q=1 HTTP/1.1\r\n{headers}X-Kept: 2\r\nContent-Length: 4\r\n\r\nbody"
    proxy = start(f"a.test:{web.port}", web.host)
    assert proxy.ask(request).endswith(b"\r\n\r\nbody")
    (seen,) = web.seen
    assert (seen.path, proxy.asked) == ("/?q=1", ["a.test"])
    expected = {"Host": f"a.test:{web.port}", "X-Kept": "2", "Content-Length": "4", "Connection": "close"}
    assert dict(seen.headers) == expected


def test_each_request_on_a_connection_is_decided_afresh(start, web, echo):
    proxy = start(web.host)
    reply = proxy.ask(get(web.host) + get(web.host, method="HEAD") + get(web.host) + get(echo.host))
    assert (reply.count(b" 200 OK"), reply.count(b"hello"), reply.count(b" 403 ")) == (3, 2, 1)
    ((kind, target, message),) = proxy.denials()
    assert (kind, target, echo.connections) == ("network", echo.host, 0)
    assert f"--allow-host {echo.host}." in message and message.encode() in reply


@pytest.mark.parametrize("form", [get, connect])
def test_a_refused_name_is_never_resolved(start, web, form):
    for proxy in (start(), start(f"*.a.test:{web.port}", web.host)):
        assert status(proxy.ask(form(f"secret.b.test:{web.port}"))) == 403
        assert (proxy.asked, web.connections) == ([], 0)


@pytest.mark.parametrize("name", ["a.test", "wrapped.test"])
def test_a_name_reaches_a_private_address_only_if_that_is_granted_too(start, web, name):
    where = f"{name}:{web.port}"
    proxy = start(where)
    reply = proxy.ask(get(where))
    assert status(reply) == 403 and f"--allow-host {web.host}.".encode() in reply
    assert ([target for _, target, _ in proxy.denials()], web.connections) == ([where], 0)
    assert status(start(where, web.host).ask(get(where))) == 200


def test_localhost_and_numeric_forms_need_no_resolver(start, web):
    proxy = start(web.host)
    for host in ("localhost", "127.1", "0x7f000001", "[::ffff:127.0.0.1]"):
        assert status(proxy.ask(get(f"{host}:{web.port}"))) == 200
    assert proxy.asked == []


def test_a_commands_own_list_only_narrows(start, web, echo):
    name = f"a.test:{web.port}"
    proxy = start(web.host, name)
    for where, hosts in [(web.host, []), (web.host, ["*"]), (name, [name]), (echo.host, [echo.host])]:
        assert status(proxy.ask(get(where), hosts=hosts)) == 403
    assert "held to fewer hosts" in proxy.denials()[0][2]
    assert web.connections == echo.connections == 0
    assert status(proxy.ask(get(web.host), hosts=[web.host])) == 200


def test_an_unreachable_host_is_not_a_denial(start, stack, monkeypatch):
    deaf = stack.enter_context(socket.socket())
    deaf.bind(("127.0.0.1", 0))
    causes = {"127.0.0.1:{1}".format(*deaf.getsockname()): b"refused", "missing.test": b"known", "slow.test": b"timed"}
    proxy = start(*causes)
    for where, cause in causes.items():
        if where == "slow.test":  # on a busy machine, a short limit would overtake the other causes
            monkeypatch.setattr(gate, "CONNECT_TIMEOUT", 0.2)
        assert status(reply := proxy.ask(connect(where))) == 502 and cause in reply
    assert proxy.denials() == []


def test_bad_requests_reach_nothing(start, web):
    proxy = start(web.host)
    for request in (
        f"GET / HTTP/1.1\r\nHost: {web.host}\r\n\r\n",
        f"GET https://{web.host}/ HTTP/1.1\r\nHost: x\r\n\r\n",
        get(web.host, "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n"),
        *map(get, ["", "a..test", "a.test:0", "a.test:99999", "[::1%25lo]", "a\0.test", "\xfc.test"]),
        "\x16\x03\x01 not HTTP",
    ):
        assert status(proxy.ask(request)) == 400, request
    assert status(proxy.ask(get(web.host, f"X: {'x' * 80_000}\r\n"))) == 431
    assert (web.connections, proxy.asked) == (0, [])


def test_a_slow_head_times_out(start, monkeypatch):
    monkeypatch.setattr(http_module, "HEADER_TIMEOUT", 0.05)
    stream = start().connect()
    stream.sendall(b"GET http")
    assert everything(stream) == b""


def test_a_refusal_is_heard_by_a_client_that_is_still_uploading(start, web):
    assert status(start().ask(get(web.host, "Content-Length: 4000000\r\n", "PUT") + "x" * 4_000_000)) == 403


def test_large_bodies_both_ways(start, web):
    data = random.Random(0).randbytes(5 << 20)
    client = http.client.HTTPConnection("unused")
    client.sock, client.auto_open = start(web.host).connect(), False
    for body in (data, iter([data[:7], data[7:]])):  # with a length, then chunked
        client.request("POST", web.url, body)
        assert client.getresponse().read() == data


def test_continue_comes_before_the_body(start, web):
    stream = start(web.host).connect()
    stream.sendall(get(web.host, "Expect: 100-continue\r\nContent-Length: 2\r\nConnection: close\r\n", "PUT").encode())
    assert status(stream.recv(100)) == 100
    stream.sendall(b"ok")
    assert everything(stream).endswith(b"\r\n\r\nok")


@pytest.mark.parametrize(
    ("response", "ending"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nto the end", b"a\r\nto the end\r\n0\r\n\r\n"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\ncut\r\n", b"3\r\ncut\r\n"),
        (b"nonsense\r\n\r\n", b"').\n"),
        (b"", b".\n"),
    ],
)
def test_odd_servers(start, stack, response, ending):
    server = stack.enter_context(loopback.tcp(lambda stream: (stream.recv(4096), stream.sendall(response))))
    reply = start(server.host).ask(get(server.host))
    assert reply.endswith(ending) and status(reply) == (200 if b"200" in response else 502)


def test_tunnels_keep_early_bytes_and_half_close(start, stack):
    server = stack.enter_context(loopback.tcp(lambda stream: stream.sendall(everything(stream).upper())))
    proxy = start(server.host)
    assert proxy.ask(connect(server.host) + "early") == b"HTTP/1.1 200 Connection established\r\n\r\nEARLY"
    assert proxy.ask("raw", target=["127.0.0.1", server.port]) == b"RAW"


def test_a_target_is_decided_like_any_request(start, echo):
    proxy = start()
    assert everything(proxy.connect(target=["127.0.0.1", echo.port])) == b""
    assert ([target for _, target, _ in proxy.denials()], echo.connections) == ([echo.host], 0)


def test_a_reset_is_passed_on(start, stack):
    server = stack.enter_context(loopback.tcp(lambda stream: (stream.recv(1), streams.abort(stream), stream.close())))
    listener = socket.create_server(("127.0.0.1", 0))
    with socket.create_connection(listener.getsockname()) as stream:
        start(server.host).hand(listener, listening=True, target=["127.0.0.1", server.port])
        stream.sendall(b"x")
        with pytest.raises(ConnectionResetError):
            stream.recv(1)


def test_a_client_that_does_not_read_is_held_back_and_holds_up_nobody(start, echo):
    proxy = start(echo.host)
    stream, sent = proxy.connect(target=["127.0.0.1", echo.port]), 0
    while select.select([], [stream], [], 0.3)[1]:
        sent += stream.send(bytes(1 << 16))
        assert sent < 256 << 20
    assert proxy.ask("other", target=["127.0.0.1", echo.port]) == b"other"
    stream.shutdown(socket.SHUT_WR)
    assert len(everything(stream)) == sent


def test_denials_are_bounded_and_the_events_channel_is_left_alone(start, web, monkeypatch):
    monkeypatch.setattr(reports, "MAX_TARGETS", 40)
    proxy = start()
    proxy.events.socket.send(b"for the supervisor")
    for number in range(100):
        assert status(proxy.ask(get(f"n{number // 2}.test:{web.port}"))) == 403
    targets = [target for _, target, _ in proxy.denials()]
    assert targets == [f"n{number}.test:{web.port}" for number in range(40)] + ["refusals"]
    assert os.get_blocking(proxy.far_events.fileno()) and proxy.far_events.socket.recv(99) == b"for the supervisor"


def test_connections_are_bounded(start, web, monkeypatch):
    monkeypatch.setattr(service, "MAX_CONNECTIONS", 3)
    proxy = start(web.host)
    *held, extra = (proxy.connect() for _ in range(4))
    assert everything(extra) == b"" and proxy.denials()[0][:2] == ["limit", "connections"]
    held[0].sendall(get(web.host).encode())
    assert status(held[0].recv(100)) == 200


def test_what_a_command_wrote_just_before_it_ended_arrives(start, stack):
    heard = []
    server = stack.enter_context(loopback.tcp(lambda stream: heard.append(everything(stream))))
    proxy, listener = start(server.host), socket.create_server(("127.0.0.1", 0))
    with socket.create_connection(listener.getsockname()) as stream:
        stream.sendall(b"last words")
    proxy.events.stop_sending()
    proxy.hand(listener, listening=True, target=["127.0.0.1", server.port])
    assert eventually(lambda: heard) == [b"last words"]


def test_a_connection_that_is_not_recorded_is_not_made(start, web):
    proxy = start(web.host)
    proxy.recording = False
    assert b"could not be recorded" in proxy.ask(get(web.host))
    assert web.connections == 0
    proxy.recording = True
    assert [status(proxy.ask(get(web.host))) for _ in range(2)] == [200, 200]
    assert proxy.recorded == [web.host]


def test_past_the_hosts_that_can_be_remembered_a_connection_is_refused(start, web, echo, monkeypatch):
    monkeypatch.setattr(reports, "MAX_TARGETS", 1)
    proxy = start(web.host, echo.host)
    assert [status(proxy.ask(get(where))) for where in (web.host, echo.host, web.host)] == [200, 403, 200]
    assert ([denial[:2] for denial in proxy.denials()], echo.connections) == ([["limit", "hosts"]], 0)
