"""Programs that know of no proxy: their DNS questions, their connections, and published ports."""

import errno
import ipaddress
import socket

import dns.message
import pytest

from proxy_harness import everything
from safemcp.core.egress import direct, gate, names, service
from safemcp.core.policy.hosts import ANY_PUBLIC
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.messages import Relay


def echoes(stream):
    stream.sendall(b"ping")
    return stream.recv(4) == b"ping"


def targets(proxy):
    return [target for _, target, _ in proxy.denials()]


@pytest.fixture
def closed_port(stack):
    deaf = stack.enter_context(socket.socket())
    deaf.bind(("127.0.0.1", 0))
    return deaf.getsockname()[1]


def test_an_allowed_name_gets_a_lasting_stand_in_and_is_not_resolved(start):
    proxy = start("a.test:5432", "*.b.test")
    [first], [second] = proxy.look_up("a.test"), proxy.look_up("x.b.test")
    assert first != second and all(ipaddress.ip_address(each) in names.STAND_INS for each in (first, second))
    assert proxy.look_up("A.Test.") == [first]
    assert [proxy.look_up("a.test", kind) for kind in ("AAAA", "HTTPS", "TXT")] == [[], [], []]
    assert (proxy.asked, proxy.denials()) == ([], [])


def test_a_refused_name_is_one_denial_and_is_not_resolved(start):
    proxy = start("a.test")
    assert [proxy.look_up("secret.test", kind) for kind in ("A", "AAAA", "TXT")] == ["NXDOMAIN"] * 3
    [(kind, target, message)] = proxy.denials()
    assert (kind, target, proxy.asked) == ("network", "secret.test", [])
    assert "--allow-host secret.test " in message and ":PORT" in message


def test_routine_questions_make_no_noise(start):
    proxy = start()
    assert proxy.look_up("localhost") == proxy.look_up("app.localhost") == ["127.0.0.1"]
    assert proxy.look_up("localhost", "AAAA") == ["::1"]
    for name, kind in [("1.0.0.127.in-addr.arpa", "PTR"), (socket.gethostname(), "A"), (r"a\010b.test", "A")]:
        assert proxy.look_up(name, kind) in ("NXDOMAIN", ["127.0.0.1"])  # a machine may be called localhost
    assert proxy.denials() == []


def test_both_lists_must_allow_a_name_on_one_port(start):
    proxy = start("a.test:22", ANY_PUBLIC, "!b.test", "!c.test:443")
    assert proxy.look_up("a.test", hosts=["d.test"]) == proxy.look_up("b.test") == "NXDOMAIN"
    assert "held to fewer hosts" in proxy.denials()[0][2]
    assert all(isinstance(proxy.look_up(name), list) for name in ("a.test", "c.test", "d.test"))
    assert start("a.test:22").look_up("a.test", hosts=["a.test:23"]) == "NXDOMAIN"


def test_questions_over_udp_and_malformed_ones(start, stack):
    server, client = (stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(2))
    server.bind(("127.0.0.1", 0))
    client.connect(server.getsockname())
    client.settimeout(30)
    start("a.test").hand_names(server)
    query = dns.message.make_query("a.test", "A")
    wire = query.to_wire()
    looping = wire[:12] + b"\xc0\x0c\0\1\0\1"
    for dropped in (b"", b"x", wire[:-3], looping, dns.message.make_response(query).to_wire(), b"\xff" * 9000):
        client.send(dropped)
    client.send(bytes(12))
    assert dns.message.from_wire(client.recv(512)).rcode().name == "FORMERR"
    client.send(wire)
    assert dns.message.from_wire(client.recv(512)).answer


def test_a_client_that_never_reads_its_answers_holds_up_nobody(start):
    proxy = start("a.test")
    flood, wire = proxy.names(), dns.message.make_query("a.test", "A").to_wire()
    for _ in range(600):
        flood.send(wire)
    assert len(proxy.look_up("a.test")) == 1


def test_names_and_their_sockets_are_bounded(start, monkeypatch):
    monkeypatch.setattr(names, "MAX_NAMES", 1)
    proxy = start("*.a.test")
    first = proxy.look_up("x.a.test")
    assert (proxy.look_up("y.a.test"), proxy.look_up("x.a.test"), targets(proxy)) == ("SERVFAIL", first, ["names"])
    monkeypatch.setattr(service, "MAX_NAME_STREAMS", 1)
    proxy = start("a.test")
    held, extra = proxy.names(), proxy.names()
    assert (extra.recv(1), targets(proxy)) == (b"", ["lookups"])
    held.shutdown(socket.SHUT_WR)
    assert held.recv(1) == b"" and len(proxy.look_up("a.test")) == 1


def test_a_stand_in_means_its_name(start, echo, web):
    proxy = start(f"a.test:{echo.port}", echo.host, web.host)
    [address] = proxy.look_up("a.test")
    for written in (address, f"::ffff:{address}"):
        stream, code = proxy.dial(written, echo.port)
        assert code == 0 and echoes(stream)
    assert proxy.recorded == [f"a.test:{echo.port}"]
    assert proxy.dial(address, web.port)[1] == errno.ECONNREFUSED
    [(_, target, message)] = proxy.denials()
    assert (target, web.connections) == (f"a.test:{web.port}", 0) and f"--allow-host {target}." in message


def test_an_address_from_the_hosts_file_means_its_name(start, echo, hosts_file):
    proxy = start(f"a.test:{echo.port}", echo.host)
    assert proxy.dial("127.0.0.2", echo.port)[1] == errno.ECONNREFUSED
    hosts_file.write_bytes(b"# caf\xe9\r\n127.0.0.2\tother.test A.test # c.test\r\nnonsense\n127.0.0.3 b.test\n")
    stream, code = proxy.dial("127.0.0.2", echo.port)
    assert code == 0 and echoes(stream) and proxy.recorded == [f"a.test:{echo.port}"]
    assert proxy.dial("127.0.0.3", echo.port)[1] == errno.ECONNREFUSED
    assert targets(proxy) == [f"127.0.0.2:{echo.port}", f"b.test:{echo.port}"]


def test_a_refused_loopback_port_is_a_denial_only_if_the_host_listens_there(start, echo, closed_port):
    proxy = start()
    assert [proxy.dial("127.0.0.1", port)[1] for port in (closed_port, echo.port)] == [errno.ECONNREFUSED] * 2
    assert (targets(proxy), echo.connections) == ([echo.host], 0)


def test_a_failed_dial_gives_its_errno_and_no_denial(start, closed_port, monkeypatch):
    monkeypatch.setattr(direct, "HEAD_START", 0)
    proxy = start(f"127.0.0.1:{closed_port}", "missing.test", "slow.test")
    assert proxy.dial("127.0.0.1", closed_port, patient=False)[1] == errno.ECONNREFUSED
    assert proxy.dial(*proxy.look_up("missing.test"), 443)[1] == errno.EHOSTUNREACH
    monkeypatch.setattr(gate, "CONNECT_TIMEOUT", 0.2)  # on a busy machine, it would overtake the errors above
    assert proxy.dial(*proxy.look_up("slow.test"), 443)[1] == errno.ETIMEDOUT
    stream, code = proxy.dial(*proxy.look_up("slow.test"), 443, patient=False)
    assert (code, everything(stream), proxy.denials()) == (0, b"", [])


def test_public_hosts_lead_to_no_private_address(start, echo):
    proxy = start(ANY_PUBLIC)
    for address in (*proxy.look_up("a.test"), "127.0.0.1"):
        assert proxy.dial(address, echo.port)[1] == errno.ECONNREFUSED
    assert (targets(proxy), echo.connections) == ([f"a.test:{echo.port}", echo.host], 0)
    proxy = start(ANY_PUBLIC, echo.host)
    assert echoes(proxy.dial(*proxy.look_up("a.test"), echo.port)[0])


def test_relays_are_pumped_and_bounded(start, stack, monkeypatch):
    monkeypatch.setattr(service, "MAX_RELAYS", 1)
    proxy = start()

    def relay():
        (browser, outside), (server, inside) = socket.socketpair(), socket.socketpair()
        with outside, inside:
            proxy.channel.send(Relay(Descriptor(outside.fileno()), Descriptor(inside.fileno())))
        return stack.enter_context(browser), stack.enter_context(server)

    browser, server = relay()
    assert everything(relay()[0]) == b""
    browser.sendall(b"request")
    browser.shutdown(socket.SHUT_WR)
    assert everything(server) == b"request"
    server.sendall(b"reply")
    server.close()
    assert everything(browser) == b"reply"
