"""Keeping out of a suggested entry whatever might be a secret."""

import re
from collections.abc import Iterator

from safemcp.audit.readers.clients._entry import Entry, is_path, with_defaults
from safemcp.audit.rules._secrets import named_arguments, secret_in
from safemcp.audit.rules._versions import upgraded

_SUSPECT = re.compile(
    r"key|secret|token|pass|auth|cred|dsn|hook|cookie|session|salt|(?<![a-z])(?:pwd?|pin|sig)\b|_(?:pwd?|pin)$", re.I
)
# A URL with a user or password, or a suspect name with a value, as in a query, a script or JSON.
_SUSPECT_INSIDE = re.compile(
    rf"://[^\s@]{{1,300}}+@|:[^\s@]{{1,300}}+@tcp|(?:{_SUSPECT.pattern})[\w-]{{0,30}}+[\"']?[=: ]", re.I
)
_WORD = re.compile(r"[A-Za-z0-9+=]{16,}|[0-9a-fA-F-]{32,}")


def is_opaque(text: str) -> bool:
    """Whether this has a part that looks generated, and so may be a secret whatever it is called."""
    return any(re.search(r"\d", word) and re.search("[A-Za-z]", word) for word in _WORD.findall(text))


def is_withheld(name: str, value: str) -> bool:
    """Far more suspicious than a finding is: a wrong guess here costs only a value to copy back."""
    value = with_defaults(value)
    bare = re.sub(r"\$\{\{[^{}]*+\}\}|\$\{[^{}]*+\}|\$\w++", "", value)
    if re.fullmatch(r"(?i)(?:[\w-]++:)?\s*+(?:bearer|basic)?\s*+", bare) and bare != value:
        return False  # Nothing but a reference.
    if secret_in(name, value):
        return True
    if is_path(value) or re.fullmatch(r"(?i)|true|false|=[\d.]++", value):  # The last is of `package==1.2`.
        return False
    return bool(_SUSPECT.search(name) or _SUSPECT_INSIDE.search(bare) or is_opaque(value))


def shown_arguments(entry: Entry, argv: list[str]) -> Iterator[str]:
    for word, (name, value) in zip(argv, named_arguments(argv), strict=True):
        if is_withheld(name, value) or re.match(
            r"[\w.-]++:[^\s@/][^\s@]*+@", word
        ):  # The second is user:password@host.
            variable = re.sub(r"\W", "_", name.lstrip("-")).upper() or "SECRET"
            yield word.removesuffix(value) + entry.reference(variable)
        else:
            yield upgraded(word)


def shown_environment(entry: Entry) -> tuple[dict[str, str], list[str]]:
    """The `env` table, and the names whose values were withheld."""
    shown = {}
    withheld = []
    for name, node in entry.node["env"].mapping.items():
        if not is_withheld(name, node.text):
            shown[name] = node.text
            continue
        withheld.append(name)
        if not entry.client.passed_on:
            shown[name] = entry.reference(name)
    return shown, withheld
