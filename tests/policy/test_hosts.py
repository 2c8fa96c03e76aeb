"""Host patterns and the address rule, as pure functions. Nothing here resolves or connects."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safemcp import PolicyError
from safemcp.core.policy.hosts import Hosts, canonical_host, is_public


@pytest.mark.parametrize(
    ("canonical", "spellings"),
    [
        ("example.com", ["EXAMPLE.Com", "example.com.", "example\u3002com", "\uff45xample.com"]),
        ("xn--bcher-kva.example", ["bücher.example", "BÜCHER.example.", "bu\u0308cher.example"]),
        ("xn--fa-hia.example", ["faß.example"]),
        ("127.0.0.1", ["127.1", "2130706433", "0x7F000001", "0177.0.0.1", "127.0.0.1.", "\uff11\uff12\uff17.0.0.1"]),
        ("127.0.0.1", ["[::ffff:127.0.0.1]", "::FFFF:7f00:1"]),
        ("::1", ["[::1]", "0:0:0:0:0:0:0:1"]),
    ],
)
def test_spellings_of_one_host(canonical, spellings):
    assert {canonical_host(text) for text in spellings} == {canonical}


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "a..b", "a.b..", "a\0.b", "a.b\n", "a\r.b", "a b", "a/b", "a@b", "a%2eb", "a\\b", "*.a.b", "ü\n.b"),
        *("fe80::1%eth0", "[::1", "[a.b]", "[]", "1.2.3.4.5", "256.0.0.1", "a.1", "127.0.0.1 x", "4294967296"),
        *("a" * 64, "a." * 127 + "a", "ü" * 2000, "\udc80.b"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_malformed_hosts(text):
    with pytest.raises(ValueError):
        canonical_host(text)
    assert Hosts(["a.b", "*.a.b"]).match(text, 80) is None


@given(st.text() | st.text("0127xXfa.:[]ü\u3002", max_size=12) | st.ip_addresses().map(str))
def test_a_canonical_host_stays_as_it_is(text):
    try:
        host = canonical_host(text)
    except ValueError:
        return
    assert host.isascii() and canonical_host(host) == host


@pytest.mark.parametrize(
    ("pattern", "granted", "refused"),
    [
        ("a.test", ["a.test 80", "A.test. 443"], ["a.test 22", "x.a.test 80", "xa.test 80", "a.test.x 80"]),
        ("a.test:22", ["a.test 22"], ["a.test 80", "a.test 443"]),
        ("*.a.test", ["x.a.test 80", "x.y.a.test 443"], ["a.test 80", "xa.test 80", ".a.test 80", "x.a.test 81"]),
        ("127.0.0.1:81", ["127.1 81", "::ffff:127.0.0.1 81", "localhost 81"], ["127.0.0.2 81", "::1 81", "0 81"]),
        ("localhost:81", ["localhost 81", "127.0.0.1 81", "::1 81"], ["127.0.0.2 81", "x.localhost 81"]),
        ("[::1]:80", ["::1 80", "[0::1] 80"], ["::1 443", "127.0.0.1 80"]),
    ],
)
def test_matching(pattern, granted, refused):
    for request in granted + refused:
        host, port = request.split()
        assert Hosts([pattern]).match(host, int(port)) == (pattern if request in granted else None), request
        assert Hosts([]).match(host, int(port)) is None


def test_patterns_are_canonical():
    hosts = Hosts(["A.test.", "a.test", "*.Bücher.test:81", "[0::1]"])
    assert hosts.patterns == ("a.test", "*.xn--bcher-kva.test:81", "[::1]")


@pytest.mark.parametrize(
    "pattern",
    [
        *("", "*", "*:80", "*.com", "*.com.", "a.*.test", "*a.test", "*.*.a.test", "*.10.0.0.1", "*.0.1", ".a.test"),
        *("a.test:", "a.test:0", "a.test:65536", "a.test:*", "::1", "a.test/x", "10.0.0.0/8", "a.test,b.test"),
        *("010.0.0.1", "8080", "0.0.0.0:80", "[::]:80", "a.test\n"),
    ],
)
def test_bad_patterns(pattern):
    with pytest.raises(PolicyError) as caught:
        Hosts([pattern])
    assert caught.value.code == "bad-host" and repr(pattern) in caught.value.reason


def test_a_url_gets_a_remedy_without_its_password():
    with pytest.raises(PolicyError, match=r"--allow-host a\.test:8443\.") as caught:
        Hosts(["https://me:hunter2@a.test:8443/simple/"])
    assert "hunter2" not in str(caught.value)


def test_loopback_services():
    hosts = Hosts(["localhost:81", "127.0.0.1:81", "127.0.0.2", "10.0.0.1:81", "a.test"])
    assert hosts.loopback_services() == [("127.0.0.1", 81), ("::1", 81), ("127.0.0.2", 80), ("127.0.0.2", 443)]


@pytest.mark.parametrize(
    ("address", "public"),
    [
        *((text, False) for text in ("0.0.0.0", "127.9.9.9", "10.0.0.1", "172.31.255.255", "192.168.0.1")),
        *((text, False) for text in ("169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192")),
        *((text, False) for text in ("224.0.0.1", "255.255.255.255")),
        *((text, True) for text in ("1.1.1.1", "172.32.0.1", "100.128.0.1", "223.255.255.254")),
    ],
)
def test_an_ipv4_address_is_judged_the_same_inside_ipv6(address, public):
    packed = "{:02x}{:02x}:{:02x}{:02x}".format(*map(int, address.split(".")))
    for form in (address, f"::ffff:{packed}", f"64:ff9b::{packed}", f"2002:{packed}::1", f"2600::5efe:{packed}"):
        assert is_public(canonical_host(form)) is public, form


def test_ipv6_addresses():
    special = ["::", "::1", "::7f00:1", "::ffff:0:a00:1", "fe80::1", "fec0::1", "fd00:ec2::254", "ff02::1", "2001::1"]
    assert not any(map(is_public, [*special, "64:ff9b:1::1"]))
    assert is_public("2606:4700::1")


def test_a_private_or_own_address_needs_its_own_grant():
    hosts = Hosts(["a.test", "10.0.0.1:443", "1.0.0.1"])
    assert hosts.allows_address("1.1.1.1", 443) and not hosts.allows_address("1.1.1.1", 443, own=True)
    assert hosts.allows_address("1.0.0.1", 443, own=True)
    assert hosts.allows_address("10.0.0.1", 443)
    assert not hosts.allows_address("10.0.0.1", 80) and not hosts.allows_address("10.0.0.2", 443)
