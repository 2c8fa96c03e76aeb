"""Which hosts a command may reach. Nothing here does I/O.

A host is made canonical once, and that text is what is matched, resolved and reported. A name is decided before it is
resolved. Each address that it resolves to is then decided too, since whoever runs its DNS chooses them.
"""

import ipaddress
import itertools
import re
import socket
import struct
from collections.abc import Iterable
from typing import NamedTuple

from safemcp.core.errors import PolicyError

WEB_PORTS = (80, 443)
LOCALHOST = ("127.0.0.1", "::1")
ANY_PUBLIC = "<public>"  # the pattern for `public_hosts`. The operator cannot write it as a host

_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"(\[[^\[\]]*\]|[^:\[\]]*)(?::([0-9]{1,5}))?")

# Our own tables: `ipaddress.is_global` differs between patch releases of Python. 168.63.129.16 is Azure's host agent.
_SPECIAL = """
    0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24
    192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3
    ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 3fff::/20
"""
_NOT_PUBLIC = tuple(map(ipaddress.ip_network, _SPECIAL.split()))
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_ISATAP = (b"\0\0\x5e\xfe", b"\2\0\x5e\xfe")
_MAX_WRITTEN = 1024  # characters of a host, before IDNA shortens or lengthens it
_MAX_NAME = 253


def canonical_host(text: str) -> str:
    """A lower-case ASCII name with no final dot, or an address in its shortest form. Raises ValueError."""
    if len(text) > _MAX_WRITTEN:
        raise ValueError("it is too long")
    if ":" in text or text.startswith("["):
        if "%" in text:
            raise ValueError("an address cannot have a zone")
        try:
            address = ipaddress.IPv6Address(text[1:-1] if text[0] + text[-1] == "[]" else text)
        except ValueError:
            raise ValueError("it is not an IPv6 address") from None
        return str(address.ipv4_mapped or address)
    if not text.isascii():
        import idna  # Its tables take longer to load than the rest of the policy.

        try:
            text = idna.encode(text, uts46=True).decode()
        except UnicodeError:
            raise ValueError("it is not a valid international name") from None
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    if len(name) > _MAX_NAME or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("a name is letters, digits, hyphens and underscores, up to 63 between dots and 253 in all")
    if not _NUMBER.fullmatch(labels[-1]):
        return name
    try:
        return socket.inet_ntoa(socket.inet_aton(name))  # 127.1, 0x7f000001 and the like, as the resolver reads them
    except OSError:
        raise ValueError("it ends in a number but is not an IPv4 address") from None


def split_authority(text: str) -> tuple[str, int | None]:
    """HOST[:PORT] as a host, not yet canonical, and a port. Raises ValueError."""
    if not (found := _AUTHORITY.fullmatch(text)):
        raise ValueError("it is not HOST or HOST:PORT, with an IPv6 address in brackets")
    if found[2] and not 0 < int(found[2]) < 65536:
        raise ValueError("a port is from 1 to 65535")
    return found[1], int(found[2]) if found[2] else None


def authority(host: str, port: int | None) -> str:
    """A canonical host and a port, as a URL or a pattern writes them."""
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def is_address(host: str) -> bool:
    """Whether a canonical host is an address rather than a name."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def is_loopback(host: str) -> bool:
    """Whether a canonical host means this machine's loopback, whatever DNS says."""
    if is_address(host):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


def unwrapped(address: str) -> list[str]:
    """Where packets for a canonical address end up: there, or at an IPv4 address that it wraps."""
    parsed = ipaddress.ip_address(address)
    if parsed.version == 4:
        return [address]
    marker, embedded = struct.unpack("8x4s4s", parsed.packed)  # the two halves of its interface identifier
    last = socket.inet_ntoa(embedded)
    if parsed in _NAT64:
        return [last]
    found = [address, str(parsed.sixtofour)] if parsed.sixtofour else [address]
    return [*found, last] if marker in _ISATAP else found


def is_public(address: str) -> bool:
    """Whether a canonical address is on the internet: not loopback, private, link-local, multicast or reserved."""
    return not any(ipaddress.ip_address(each) in network for each in unwrapped(address) for network in _NOT_PUBLIC)


def _may_be_public(host: str) -> bool:
    return is_public(host) if is_address(host) else not is_loopback(host)


class _Pattern(NamedTuple):
    host: str  # canonical, or "*." and a canonical name
    port: int | None

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else WEB_PORTS

    @property
    def addresses(self) -> tuple[str, ...]:
        if self.host == "localhost":
            return LOCALHOST
        return (self.host,) if is_address(self.host) else ()

    def covers(self, host: str) -> bool:
        if self.host.startswith("*."):
            return host.endswith(self.host[1:])
        if host == "localhost":
            return any(address in LOCALHOST for address in self.addresses)
        return host == self.host or host in self.addresses


def _narrower(one: _Pattern, other: _Pattern) -> _Pattern | None:
    """The pattern whose hosts the other covers too, if there is one."""
    if one.host == "localhost":  # it has two addresses, so an address is the narrower
        one, other = other, one
    if other.covers(one.host):
        return one
    return other if one.covers(other.host) else None


def _parse(text: str) -> _Pattern:
    remedy = "Write it like example.org, '*.example.com', 127.0.0.1:8080 or '[::1]:8080'."
    try:
        if url := re.match(r"[A-Za-z][\w+.-]*://(?:[^/]*@)?([^/?#]+)", text):
            text = url[0].partition("://")[0] + "://" + url[1]  # a password in it must not reach a log
            remedy = f"Give only the host: --allow-host {url[1]}. All of its paths are then allowed."
            raise ValueError("it is a URL")
        written, port = split_authority(text)
        name = written.removeprefix("*.")
        if "*" in name:
            raise ValueError("a * stands only for the subdomains of a name")
        host = canonical_host(name)
        if name != written and (is_address(host) or "." not in host):
            raise ValueError("a wildcard needs a name of two labels or more after it")
        if host in ("0.0.0.0", "::"):
            raise ValueError("servers listen on that address, but are reached on another, such as 127.0.0.1")
        if is_address(host) and name != host and not name.startswith("["):
            raise ValueError(f"it would mean {host}; write an address as four plain numbers")
    except ValueError as error:
        raise PolicyError("bad-host", f"Cannot allow the host {text[:300]!r}: {error}.", remedy) from None
    return _Pattern(host if name == written else f"*.{host}", port)


class Hosts:
    """An allowlist; an empty one allows nothing. Raises PolicyError for a bad pattern.

    HOST means ports 80 and 443. `*.example.com` means subdomains at any depth, but not example.com itself.
    `!HOST` takes a host away again, on every port unless it names one. ANY_PUBLIC means every name and every public
    address, on every port.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        texts = list(patterns)
        self.public = ANY_PUBLIC in texts
        texts = [text for text in texts if text != ANY_PUBLIC]
        self._excluded = [_parse(text[1:]) for text in texts if text.startswith("!")]
        self.allowed = tuple(dict.fromkeys(_parse(text) for text in texts if not text.startswith("!")))
        self.patterns = tuple(authority(*pattern) for pattern in self.allowed)
        self.patterns += (ANY_PUBLIC,) if self.public else ()
        self.patterns += tuple(f"!{authority(*pattern)}" for pattern in self._excluded)

    def excludes(self, host: str, port: int) -> bool:
        try:
            host = canonical_host(host)
        except ValueError:
            return True
        return any(each.port in (None, port) and each.covers(host) for each in self._excluded)

    def shared_with(self, other: "Hosts") -> tuple[str, ...]:
        """Patterns for what both allow."""
        shared = []
        for ours, theirs in itertools.product(self.allowed, other.allowed):
            if narrow := _narrower(ours, theirs):
                ports = [port for port in ours.ports if port in theirs.ports]
                if len(ports) == len(WEB_PORTS):
                    shared.append(authority(narrow.host, None))
                else:
                    shared += [authority(narrow.host, port) for port in ports]
        for wide, narrower in ((self, other), (other, self)):
            if wide.public:
                shared += [authority(*each) for each in narrower.allowed if _may_be_public(each.host)]
        if self.public and other.public:
            shared.append(ANY_PUBLIC)
        return tuple(dict.fromkeys(shared))

    def match(self, host: str, port: int) -> str | None:
        """The pattern that grants this host and port. None grants a malformed host."""
        if pattern := self.named(host, port):
            return pattern
        if self.public and not self.excludes(host, port) and _may_be_public(canonical_host(host)):
            return ANY_PUBLIC
        return None

    def named(self, host: str, port: int) -> str | None:
        """The same, leaving ANY_PUBLIC aside."""
        try:
            host = canonical_host(host)
        except ValueError:
            return None
        if self._excluded and self.excludes(host, port):
            return None
        return next((authority(*each) for each in self.allowed if port in each.ports and each.covers(host)), None)

    def ports_named_for(self, host: str) -> list[int]:
        """The ports of the patterns that cover a canonical host."""
        return [port for each in self.allowed if each.covers(host) for port in each.ports]

    def allows_address(self, address: str, port: int, *, own: bool = False) -> bool:
        """Whether a granted name may lead to this canonical address. `own` says that it is one of this machine's."""
        if self._excluded and self.excludes(address, port):
            return False
        return (is_public(address) and not own) or self.named(address, port) is not None

    def loopback_services(self) -> list[tuple[str, int]]:
        """The loopback addresses and ports that are granted literally."""
        services = ((address, port) for each in self.allowed for address in each.addresses for port in each.ports)
        return [service for service in dict.fromkeys(services) if ipaddress.ip_address(service[0]).is_loopback]
