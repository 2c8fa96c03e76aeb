"""The proxy's secrets: putting a real value into a request, and taking it out of what comes back. No I/O happens here.

A stand-in is swapped only in a header, only for its host, port and path, and only on a connection that is TLS to a
verified server or stays on this machine. A request that holds one anywhere else that we can see is refused.
"""

import base64
import binascii
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from safemcp.core.egress.loan import Pair
from safemcp.core.policy.hosts import authority, is_loopback
from safemcp.core.policy.secrets import Secret

Headers = list[tuple[bytes, bytes]]

_BASIC = re.compile(rb"(basic +)([A-Za-z0-9+/]+)=*", re.IGNORECASE)
# Servers store these or show them to others, and none carries a credential.
_NO_PLACE_FOR_ONE = re.compile(
    rb"accept.*|cache-control|content-.*|from|if-.*|origin|range|referer|user-agent|x-.*-meta-.*"
)
# With these, a request would not mean the path that it names.
_OVERRIDING_THE_PATH = {b"x-original-url", b"x-rewrite-url"}


class Misplaced(Exception):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class Outgoing(NamedTuple):
    """A request, for a canonical host. `is_verified` says that it will travel in TLS."""

    host: str
    port: int
    is_verified: bool
    method: bytes
    target: str
    headers: Headers


class Swapped(NamedTuple):
    """`removals` maps each form of a value to what takes its place in the answer."""

    headers: Headers
    used: Sequence[str]
    removals: dict[bytes, bytes]


class Vault:
    def __init__(self, places: Sequence[Secret] = (), pairs: Mapping[str, Pair] | None = None) -> None:
        self.places = places
        self._values = pairs or {}
        self._removals = {form: other for pair in self._values.values() for form, other in _forms(*pair)}

    def place_at(self, host: str, port: int) -> Secret | None:
        return next((place for place in self.places if place.is_for(host, port)), None)

    def swap(self, request: Outgoing) -> Swapped:
        """Raises Misplaced."""
        if names := self._names_in(request.target.encode()):
            raise self._misplaced(names[0], "in a URL")
        swapped = Swapped([], [], dict(self._removals) if self.place_at(request.host, request.port) else {})
        used: dict[str, None] = {}
        for header, value in request.headers:
            # In `Basic $TOKEN` the secret is the encoded login itself.
            basic = None if self._names_in(value) else _BASIC.fullmatch(value)
            text = _decoded(basic[2]) if basic else value
            names = self._names_in(text)
            for name in names:
                self._require_at_home(name, _canonical(header), request)
                text = text.replace(*self._values[name])
                used[name] = None
            if names and basic:
                encoded = base64.b64encode(text)
                swapped.removals[encoded.rstrip(b"=")] = basic[2]
                text = basic[1] + encoded
            swapped.headers.append((header, text if names else value))
        return swapped._replace(used=list(used))

    def _names_in(self, text: bytes) -> list[str]:
        return [name for name, (stand_in, _) in self._values.items() if stand_in in text]

    def _require_at_home(self, name: str, header: bytes, request: Outgoing) -> None:
        where = authority(request.host, request.port)
        places = [each for each in self.places if each.name == name and each.is_for(request.host, request.port)]
        if not places:
            raise self._misplaced(name, f"to {where}")
        if not (request.is_verified or is_loopback(request.host)):
            raise self._misplaced(name, "over plain HTTP")
        if not any(place.covers(request.target) for place in places):
            raise self._misplaced(name, f"to {where}{request.target.partition('?')[0][:200]}")
        overrides_the_path = any(_canonical(each) in _OVERRIDING_THE_PATH for each, _ in request.headers)
        if overrides_the_path and all(place.path for place in places):
            raise self._misplaced(name, "with a header that overrides the path")
        if _NO_PLACE_FOR_ONE.fullmatch(header):
            raise self._misplaced(name, f"in the header {header.decode()[:100]}")
        if request.method.upper() in (b"TRACE", b"TRACK"):
            raise self._misplaced(name, "in a request that is to be echoed")

    def _misplaced(self, name: str, how: str) -> Misplaced:
        places = ", ".join(place.place for place in self.places if place.name == name)
        return Misplaced(
            name,
            f"The secret {name} was not sent {how}. It goes only in a header such as Authorization, over HTTPS, to "
            f"{places}. The operator can add a place with --secret {name}=HOST[:PORT][/PATH].",
        )


def _canonical(header: bytes) -> bytes:
    """CGI, and the servers that follow it, read `User_Agent` as `User-Agent`."""
    return header.lower().replace(b"_", b"-")


def _decoded(text: bytes) -> bytes:
    try:
        return base64.b64decode(text + b"==")
    except binascii.Error:
        return text


def _forms(stand_in: bytes, value: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The value as a server is likely to echo it, each with a replacement of the same length."""
    as_json = json.dumps(value.decode())[1:-1].encode()
    escaped = [as_json, as_json.replace(b"/", rb"\/"), quote(value).encode(), quote(value, safe="").encode()]
    for form in (*escaped, value):
        yield form, stand_in.ljust(len(form), b"_")
    for start in range(3):  # inside a longer text in base64, wherever it falls among the groups of three bytes
        end = len(value) - (len(value) - start) % 3
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(value[start:end]), encode(stand_in[start:end])
