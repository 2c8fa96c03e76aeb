"""The only place where the proxy connects to anything.

The name is decided first, since a DNS query can itself carry data out. It is then resolved once, each address is
decided, and the socket is connected to an address that passed, never to the name. An upstream proxy is given the name
instead, since behind one there is often no DNS for the outside.
"""

import asyncio
import errno
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import NamedTuple, Protocol

from safemcp.core.egress.hello import BadHello, Opening, checked_opening
from safemcp.core.egress.narrowing import Narrowing
from safemcp.core.egress.streams import prepare
from safemcp.core.egress.tls import Authority
from safemcp.core.egress.upstream import NoTunnel, ask_for_tunnel
from safemcp.core.egress.vault import Vault
from safemcp.core.linux.routes import is_own
from safemcp.core.policy.hosts import (
    ANY_PUBLIC,
    LOCALHOST,
    WEB_PORTS,
    Hosts,
    authority,
    canonical_host,
    is_address,
    is_loopback,
    unwrapped,
)
from safemcp.core.policy.upstream import Upstream, Upstreams

CONNECT_TIMEOUT = 30.0
_ADDRESS_TIMEOUT = 10.0
_LOOKUP_BEFORE_UPSTREAM = 5.0

Resolver = Callable[[str], Awaitable[list[str]]]


class Failure(Exception):
    """Why a request gets no further, with the HTTP status and the errno that say so."""

    def __init__(self, status: int, message: str, code: int = errno.ECONNREFUSED) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


async def system_resolver(name: str) -> list[str]:
    # As bytes, so that Python's own IDNA codec has no second say.
    found = await asyncio.get_running_loop().getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


class Witness(Protocol):
    """Hears of each decision before the client can learn of it."""

    async def deny(self, target: str, message: str, rule: str) -> None: ...

    async def allow(self, where: str) -> None:
        """Raises Failure if the connection cannot be recorded."""

    async def use(self, secret: str) -> None:
        """Raises Failure if the command may not use it, or that cannot be recorded."""


class Route(NamedTuple):
    """A connection that has been allowed and recorded. It goes to one of `addresses`, or else through `via`."""

    host: str
    port: int
    plain: bool  # whether it is for plain HTTP
    addresses: Sequence[str] = ()
    via: Upstream | None = None

    @property
    def where(self) -> str:
        return authority(self.host, self.port)

    @property
    def forwards_http(self) -> bool:
        """Whether the other end will be the upstream, which expects requests for absolute URLs."""
        return self.plain and self.via is not None


def tls_names(host: str) -> Collection[str]:
    """What a hello may ask for in a tunnel to a canonical host. Empty if there is no name to match."""
    return () if is_address(host) or host == "localhost" else (host,)


class Gate(NamedTuple):
    """A request must pass every one of `lists`, of which the first is the proxy's own."""

    lists: Sequence[Hosts]
    resolve: Resolver
    witness: Witness
    upstreams: Upstreams = Upstreams()
    vault: Vault = Vault()
    authority: Authority | None = None

    def without_upstream(self) -> "Gate":
        return self._replace(upstreams=Upstreams())

    def allows(self, host: str, port: int) -> bool:
        return all(hosts.match(host, port) for hosts in self.lists)

    async def admit(self, written: str, port: int) -> str:
        """Decide the name alone, and give it in its canonical form. Raises Failure."""
        try:
            host = canonical_host(written)
        except ValueError as error:
            raise Failure(HTTPStatus.BAD_REQUEST, f"{written[:100]!a} is not a host: {error}.") from None
        if not self.allows(host, port):
            why, rule = "that host is not allowed", "not among the command's hosts"
            raise await self._refusal(authority(host, port), why, rule, host, port, self.lists[0].match(host, port))
        return host

    async def route(self, written: str, port: int, *, plain: bool = False) -> Route:
        """Decide the name and its addresses, and have it recorded. Raises Failure."""
        host = await self.admit(written, port)
        where = authority(host, port)
        via = self.upstreams.choose(host, port, plain=plain)
        async with _reaching(where):
            addresses = await (self._addresses_behind_upstream(host, port) if via else self._addresses(host))
            allowed = [address for address in addresses if self._allows(address, port)]
            refused = [address for address in addresses if address not in allowed]
            if refused and (via or not allowed):  # an upstream could pick any of them
                why = f"it leads to {refused[0]}, and a private address, or this machine's, needs a grant of its own"
                own_grant = self.lists[0].named(refused[0], port)
                raise await self._refusal(where, why, "private address", refused[0], port, own_grant)
            await self._hold_to_changes(host, port, allowed)
            await self.witness.allow(where)
        return Route(host, port, plain, allowed, via)

    async def connect(self, route: Route) -> socket.socket:
        """A non-blocking socket. Raises Failure."""
        if route.via is None:
            async with _reaching(route.where):
                return await _dial(route.addresses, route.port)
        async with _reaching(route.where, f" through the upstream proxy {authority(route.via.host, route.via.port)}"):
            stream = await _dial(await self._addresses(route.via.host), route.via.port)
            try:
                if not route.plain:
                    await ask_for_tunnel(stream, route.via, route.where)
            except BaseException:
                stream.close()
                raise
        return stream

    async def opening(
        self, client: socket.socket, route: Route, names: Collection[str | None], early: bytes
    ) -> Opening:
        """Raises OSError if it is TLS for a name that is not among `names`. `early` was sent already."""
        try:
            return await checked_opening(client, early, names)
        except BadHello as why:
            remedy = f"TLS must ask for {route.host}. Another host needs its own connection and --allow-host."
            message = f"The connection to {route.where} was refused: {why}. {remedy}"
            await self.witness.deny(route.where, message, "TLS name")
            raise ConnectionAbortedError from None

    async def _hold_to_changes(self, host: str, port: int, addresses: Sequence[str]) -> None:
        def is_allowed() -> bool:
            return self.allows(host, port) and all(self._allows(address, port) for address in addresses)

        for hosts in self.lists:
            if isinstance(hosts, Narrowing):
                await self.admit(host, port)  # again, since it may have changed during the lookup
                hosts.watch(is_allowed)

    async def _addresses_behind_upstream(self, host: str, port: int) -> list[str]:
        """Those that must be decided. A name that the operator chose is left to the upstream, but not just any name."""
        if is_address(host):
            return [host]
        if all(hosts.named(host, port) for hosts in self.lists):
            return []
        with suppress(OSError):
            async with asyncio.timeout(_LOOKUP_BEFORE_UPSTREAM):
                return await self._addresses(host)
        return []

    async def _addresses(self, host: str) -> list[str]:
        if is_address(host):
            return [host]
        if is_loopback(host):
            return list(LOCALHOST)
        found = dict.fromkeys(canonical_host(address.partition("%")[0]) for address in await self.resolve(host))
        if not found:
            raise socket.gaierror(socket.EAI_NONAME, "The name has no address")
        # IPv4 first: where it is missing it fails at once, while broken IPv6 tends to hang.
        return sorted(found, key=lambda address: ":" in address)

    def _allows(self, address: str, port: int) -> bool:
        def passes(own: bool) -> bool:
            return all(hosts.allows_address(address, port, own=own) for hosts in self.lists)

        # The kernel is asked only when its answer matters.
        return passes(own=True) or (passes(own=False) and not any(map(is_own, unwrapped(address))))

    async def _refusal(self, where: str, why: str, rule: str, host: str, port: int, own_grant: str | None) -> Failure:
        """Report it, before the client can learn of it and exit. `host` is what would have to be granted."""
        reason = f"The connection to {where} was refused: {why}."
        flag = f"--allow-host {authority(host, None if port in WEB_PORTS else port)}"
        message = f"{reason} The operator can allow it with {flag}."
        if own_grant:
            flag = "--allow-public-hosts" if own_grant == ANY_PUBLIC else flag
            message = f"{reason} The server has {flag}, but this caller or tool is held to fewer hosts."
        await self.witness.deny(where, message, rule)
        return Failure(HTTPStatus.FORBIDDEN, message)


@asynccontextmanager
async def _reaching(where: str, how: str = "") -> AsyncIterator[None]:
    """Gives one step its time, and makes a Failure of what goes wrong."""
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            yield
    except OSError as error:
        if isinstance(error, NoTunnel):
            code, cause = errno.ECONNREFUSED, str(error)
        elif isinstance(error, socket.gaierror):
            code, cause = errno.EHOSTUNREACH, str(error.strerror)
        elif error.errno:
            code, cause = error.errno, os.strerror(error.errno)
        else:
            code, cause = errno.ETIMEDOUT, "timed out"
        message = f"{where} is allowed, but could not be reached{how}: {cause}."
        raise Failure(HTTPStatus.BAD_GATEWAY, message, code) from None


async def _dial(addresses: Sequence[str], port: int) -> socket.socket:
    for address in addresses[:-1]:
        with suppress(OSError):
            async with asyncio.timeout(_ADDRESS_TIMEOUT):
                return await _open(address, port)
    return await _open(addresses[-1], port)


async def _open(address: str, port: int) -> socket.socket:
    stream = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        prepare(stream)
        await asyncio.get_running_loop().sock_connect(stream, (address, port))
    except BaseException:
        stream.close()
        raise
    return stream
