"""Who is calling, and the operator's rules against some callers, tools, effects and resources."""

import fnmatch
import os
import urllib.parse
from collections.abc import Iterable
from dataclasses import dataclass

from safemcp.core.errors import AccessDenied
from safemcp.core.text import printable

EFFECTS = ("read", "write", "delete", "execute", "connect")
SECRET = "secret"  # the effect of using one, in rules and in the log. A tool that may connect need not declare it
FILE_EFFECTS = frozenset({"read", "write", "delete"})
DEFAULT_PRINCIPAL = "default"


def directory_name(principal: str) -> str:
    """One that no other principal has, and that is never "." or ".."."""
    return urllib.parse.quote(os.fsencode(principal), safe="").replace(".", "%2E")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True)
class Principal:
    """A field that is None follows the policy's. If it names any directory, it has only its own."""

    name: str
    tokens: tuple[str, ...] = ()  # SHA-256, in hex
    subjects: tuple[str, ...] = ()
    read: tuple[str, ...] | None = None
    write: tuple[str, ...] | None = None
    deny: tuple[str, ...] = ()
    hosts: tuple[str, ...] | None = None
    tools: tuple[str, ...] | None = None
    max_rate: int | None = None
    public_hosts: bool | None = None  # None follows the policy's only if `hosts` does
    secrets: tuple[str, ...] | None = None  # likewise


@dataclass(frozen=True)
class Rule:
    """Denies `effects`. Each other field that is not empty narrows where it applies."""

    name: str
    effects: tuple[str, ...]
    principals: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()

    @property
    def has_exceptions(self) -> bool:
        return any(pattern.startswith("!") for pattern in self.tools)

    def is_for_tool(self, name: str) -> bool:
        """A pattern that starts with ! makes an exception."""
        excepted = [pattern[1:] for pattern in self.tools if pattern.startswith("!")]
        named = [pattern for pattern in self.tools if not pattern.startswith("!")]
        return matches(name, named or ["*"]) and not matches(name, excepted)

    @property
    def in_force(self) -> bool:
        """False while it waits to learn the principal or the tool."""
        return not self.principals and not self.tools

    def covers(self, effect: str) -> bool:
        # What may not be changed may not be removed either.
        return effect in self.effects or (effect == "delete" and "write" in self.effects)

    def denial(self, effect: str, resource: str) -> AccessDenied:
        reason = f"may not {'use the secret' if effect == SECRET else effect}: {printable(resource)}"
        remedy = f"The operator forbids it, by the rule {self.name}."
        return AccessDenied("rule", reason, remedy, resource=resource, rule=f"rule {self.name}")
