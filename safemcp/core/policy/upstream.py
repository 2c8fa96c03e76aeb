"""The operator's own proxy, and which hosts go through it. Nothing here does I/O.

The text may hold a password, so no error and no repr quotes it.
"""

import base64
import fnmatch
import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from safemcp.core.errors import PolicyError
from safemcp.core.policy.hosts import canonical_host, is_address, is_loopback, split_authority

NO_UPSTREAM = "none"

_SCHEME = re.compile(r"([a-z][a-z0-9+]{0,15})://", re.IGNORECASE)


@dataclass(frozen=True)
class Upstream:
    """`credential` is the user and password as Basic authentication encodes them, or empty."""

    host: str
    port: int
    credential: bytes = field(default=b"", repr=False)

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"Proxy-Authorization", b"Basic " + self.credential)] if self.credential else []


def parse_upstream(text: str) -> Upstream | None:
    """[http://][USER:PASSWORD@]HOST[:PORT], or None for "none". Raises PolicyError."""
    text = text.strip().strip("\"'")  # an env file keeps the quotes
    if text.lower() == NO_UPSTREAM:
        return None
    try:
        if scheme := _SCHEME.match(text):
            if scheme[1].lower() != "http":
                raise ValueError(f"{scheme[1]}:// is not supported, only http://")
            text = text[scheme.end() :]
        login, _, where = text.rpartition("@")
        host, port = split_authority(where.removesuffix("/"))
        user, _, password = (unquote_to_bytes(part) for part in os.fsencode(login).partition(b":"))
        credential = base64.b64encode(user + b":" + password) if login else b""
        return Upstream(canonical_host(host), port or 80, credential)
    except ValueError as error:
        why = "it is not text" if isinstance(error, UnicodeError) else error
        remedy = "Write it like http://proxy.example.com:3128 or http://USER:PASSWORD@HOST:PORT, or give none."
        raise PolicyError("bad-value", f"Cannot use the upstream proxy: {why}.", remedy) from None


@dataclass(frozen=True)
class Upstreams:
    """One for plain HTTP, one for tunnels, and the entries of `no_proxy`."""

    plain: Upstream | None = None
    tunnels: Upstream | None = None
    exempt: tuple[str, ...] = ()

    def choose(self, host: str, port: int, *, plain: bool) -> Upstream | None:
        """For a canonical host. None is to connect directly."""
        upstream = self.plain if plain else self.tunnels
        if upstream is None or is_loopback(host) or any(_exempts(entry, host, port) for entry in self.exempt):
            return None
        return upstream


def find_upstreams(setting: str | None, variables: Mapping[str, str], warn: Callable[[str], None]) -> Upstreams:
    """From the policy's setting, or if it has none, from the operator's variables."""

    def value(name: str) -> str:
        return variables.get(name, "").strip() or variables.get(name.upper(), "").strip()

    def named_by(name: str) -> Upstream | None:
        try:
            return parse_upstream(value(name) or NO_UPSTREAM)
        except PolicyError as error:
            warn(f"{name} is ignored, so connections are direct. {error.reason} --upstream-proxy overrides it.")
            return None

    exempt = tuple(re.findall(r"""[^\s,;"']+""", value("no_proxy").lower()))
    if setting is None:
        return Upstreams(named_by("http_proxy"), named_by("https_proxy"), exempt)
    upstream = parse_upstream(setting)
    return Upstreams(upstream, upstream, exempt)


def _exempts(entry: str, host: str, port: int) -> bool:
    """Whether one entry of `no_proxy` covers a host. One that cannot be read covers nothing."""
    try:
        network = ipaddress.ip_network(entry, strict=False)
    except ValueError:
        pass
    else:
        return is_address(host) and ipaddress.ip_address(host) in network
    try:
        written, only_port = split_authority(entry.rpartition("://")[2].removesuffix("/"))
        if only_port not in (None, port):
            return False
        written = written.removeprefix("*.").removeprefix(".")
        if "*" in written:
            return fnmatch.fnmatchcase(host, written)
        name = canonical_host(written)
    except ValueError:
        return False
    return host == name or host.endswith(f".{name}")
