"""What is carried, built up one setting at a time, with an account of what was left and why."""

import fnmatch
import functools
import os
import re
from typing import Any, NamedTuple

from safemcp.core.policy.globs import expand_braces
from safemcp.core.policy.paths import within_any
from safemcp.core.policy.rules import Rules
from safemcp.core.text import printable
from safemcp.home import values
from safemcp.home.formats import Format
from safemcp.home.table import JAVA_OPTION, Keys, Kind
from safemcp.home.values import Left

UNKNOWN = "it is not known to be harmless"
STEERED = "it names a file, and commands can change the setting"
_SECRET_NAME = re.compile(r"token|password|secret|credential|api-?key")
_SHARED_DATA = ("/usr/share", "/usr/local/share")  # every command reads these; Debian has a Maven repository there
_TRUST_STORE = "-Djavax.net.ssl.trustStore="


class Origin(NamedTuple):
    """`place` is a file or "environment". `changeable` says that a command could have written it."""

    tool: str
    place: str
    changeable: bool = False


class Entry(NamedTuple):
    """`reason` says why it was left, or what was taken out of it."""

    tool: str
    place: str
    name: str
    carried: bool
    reason: str = ""


class File(NamedTuple):
    text: str
    format: Format | None = None


@functools.cache
def _matcher(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(one) for each in patterns.split() for one in expand_braces(each)))


def kind_of(name: str, keys: Keys) -> Kind | None:
    plain = name.strip("\"'").lower().replace("_", "-")
    if _SECRET_NAME.search(plain.rpartition(".")[2]):  # whatever a pattern's * would let through
        return None
    return next((kind for kind, patterns in keys.items() if _matcher(patterns).match(plain)), None)


def _shown(name: str) -> str:
    """A key can hold a URL, and a stray line that is read as a key can be a token."""
    name = re.sub(r"//.*(?=[.:][^.:/]*$)", "//...", name[:1000])
    if not re.fullmatch(r"[\w@:./\[\]\"-]{1,120}", name) or re.search(r"(?=[^\W_]*\d)[^\W_]{12}|[^\W_]{28}", name):
        return "(a name that may hold a secret)"
    return name


class Carried:
    """For the commands under `rules`.

    Attributes:
        files: By their names in HOME.
        readable: Files of the user's that commands are to read where they are.
        hosts: For each HOST[:PORT] that a registry needs, the tools that use it.
    """

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.files: dict[str, File] = {}
        self.variables: dict[str, str] = {}
        self.readable: list[str] = []
        self.hosts: dict[str, set[str]] = {}
        self.entries: list[Entry] = []

    def note(self, origin: Origin, name: str, *, carried: bool, reason: str = "") -> None:
        """An empty `name` stands for the whole file."""
        self.entries.append(Entry(origin.tool, printable(origin.place), name and _shown(name), carried, reason))

    def take(self, origin: Origin, name: str, value: Any, kind: Kind | None) -> Any:
        """The value to carry, or None."""
        if value == "" and kind is not Kind.WORD:
            return None
        try:
            if kind is None or not isinstance(value, str | int | float):
                raise Left(UNKNOWN)
            kept, remark = self._checked(origin, value, kind) if isinstance(value, str) else (value, "")
        except Left as why:
            self.note(origin, name, carried=False, reason=str(why))
            return None
        self.note(origin, name, carried=True, reason=remark)
        return kept

    def _checked(self, origin: Origin, value: str, kind: Kind) -> tuple[str, str]:
        if kind is Kind.WORD:
            return values.word(value), ""
        if kind is Kind.TEXT:
            return values.text(value), ""
        if kind is Kind.JAVA_OPTIONS:
            return self._java_options(origin, value)
        bare = value.strip().strip("\"'")
        kept, remark = self._registries(origin, bare) if kind is Kind.REGISTRY else (self._store(origin, bare), "")
        return value.replace(bare, kept), remark

    def _store(self, origin: Origin, value: str) -> str:
        if origin.changeable:
            raise Left(STEERED)
        path = values.certificates(value, self.rules)
        if not within_any(os.path.normpath(path), self.rules.directories):
            self.readable.append(path)
        return path

    def _registries(self, origin: Origin, value: str) -> tuple[str, str]:
        """Lists are separated by spaces, and Go's by commas or bars. uv may put a name and = before a URL."""
        pieces = re.split(r"(\s+|[,|](?=https?://|direct\b|off\b))", value)
        hosts = []
        for at in range(0, len(pieces), 2):
            piece = pieces[at]
            path = piece.removeprefix("file://")
            if os.path.isabs(path):
                real = os.path.realpath(path)
                if not (self.rules.grant_for(real) or within_any(real, _SHARED_DATA)):
                    raise Left("it names a directory outside the grants, which --read-only can add")
            elif piece not in ("direct", "off"):
                label = found[0] if (found := re.match(r"[\w-]+=", piece)) else ""
                clean, host = values.url(piece.removeprefix(label))
                pieces[at] = label + clean
                hosts.append(host)
        for host in set(hosts) - {"0.0.0.0"}:  # Maven's own settings block plain http with a mirror there
            self.hosts.setdefault(host, set()).add(origin.tool)
        kept = "".join(pieces)
        return kept, "without the user and password in its URL" if kept.count("@") < value.count("@") else ""

    def _java_options(self, origin: Origin, value: str) -> tuple[str, str]:
        kept, remark = [], ""
        for option in value.split():
            try:
                if option.startswith(_TRUST_STORE):
                    kept.append(_TRUST_STORE + self._store(origin, option.removeprefix(_TRUST_STORE)))
                elif re.fullmatch(JAVA_OPTION, option):
                    kept.append(option)
                else:
                    raise Left(UNKNOWN)
            except Left as why:
                remark = f"without an option, since {why}"
        if not kept:
            raise Left(UNKNOWN)
        return " ".join(kept), remark
