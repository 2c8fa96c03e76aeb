"""Where a secret may be sent. Nothing here holds a value, or does I/O."""

import re
import unicodedata
from typing import NamedTuple
from urllib.parse import unquote

from safemcp.core.errors import PolicyError
from safemcp.core.policy.hosts import LOCALHOST, Hosts, authority, split_authority

_HTTPS_PORT = 443
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,99}")
_PATH = re.compile(r"(?:/[!$%&'()+,\-.0-9:=@A-Z_a-z~]+)*")
_IIS_ESCAPE = re.compile(r"%u[0-9a-f]{4}", re.IGNORECASE)
_MAX_DECODINGS = 3
_EXAMPLE = "Write it like GH_TOKEN=api.github.com or TOKEN=git.example.org:8443/team. The value stays in the variable."


class Secret(NamedTuple):
    """One place for one variable's value. `path` is empty for all of the host."""

    name: str
    host: str
    port: int
    path: str

    def __str__(self) -> str:
        return f"{self.name}={self.place}"

    @property
    def place(self) -> str:
        return authority(self.host, None if self.port == _HTTPS_PORT else self.port) + self.path

    @property
    def pattern(self) -> str:
        return authority(self.host, self.port)

    def is_for(self, host: str, port: int) -> bool:
        """For a canonical host."""
        pair = {host, self.host}
        return port == self.port and (len(pair) == 1 or ("localhost" in pair and not pair.isdisjoint(LOCALHOST)))

    def covers(self, target: str) -> bool:
        """Whether a request's path lies within ours, however the server reads it."""
        if not self.path:
            return True
        path = target.partition("?")[0]
        return f"{path}/".startswith(f"{self.path}/") and not _may_climb(path)


def _may_climb(path: str) -> bool:
    """Servers differ in how they decode, in whether a backslash is a slash, and in what ends a segment."""
    for _ in range(_MAX_DECODINGS):
        path = unicodedata.normalize("NFKC", unquote(path, errors="replace"))  # which makes a wide dot a dot
    if _IIS_ESCAPE.search(path):
        return True
    if not path.isprintable() or "\N{REPLACEMENT CHARACTER}" in path or unquote(path) != path:
        return True
    segments = (re.split(r"[;?#]", segment)[0] for segment in re.split(r"[/\\]", path))
    return any(".." in segment and not segment.strip(". ") for segment in segments)


def require_variable_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise PolicyError("bad-secret", "A secret must start with the name of a variable.", _EXAMPLE)


def parse_secret(text: str) -> Secret:
    """NAME=HOST[:PORT][/PATH]. No error repeats the text, which may be a value that was given by mistake."""
    name, is_placed, place = text.partition("=")
    if not is_placed:
        raise PolicyError("bad-secret", "A secret needs a host after the name of its variable.", _EXAMPLE)
    require_variable_name(name)
    if "://" in place:
        raise PolicyError("bad-secret", f"The place for the secret {name} is a URL. Leave out https://.", _EXAMPLE)
    where, slash, path = place.partition("/")
    path = (slash + path).rstrip("/")
    try:
        [pattern] = Hosts([where]).allowed
        port = split_authority(where)[1] or _HTTPS_PORT
    except (PolicyError, ValueError):
        raise PolicyError("bad-secret", f"What follows {name}= is not a host.", _EXAMPLE) from None
    if pattern.host != "localhost" and not re.fullmatch(r"[\w-]+(?:\.[\w-]+)+|[0-9a-f:]*:[0-9a-f:]*", pattern.host):
        reason = f"The secret {name} needs one host's whole name: no wildcard, and no single word."
        raise PolicyError("bad-secret", reason, _EXAMPLE)
    if not _PATH.fullmatch(path) or _may_climb(path):
        reason = f"The path for the secret {name} must be a plain prefix, with no `..`, wildcard, space or query."
        raise PolicyError("bad-secret", reason, _EXAMPLE)
    return Secret(name, pattern.host, port, path)
