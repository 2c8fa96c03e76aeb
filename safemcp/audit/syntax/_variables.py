"""`${NAME:-default}`, as Compose files and Dockerfiles write it, and unrendered templates."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from safemcp.audit.model._finding import Unreadable
from safemcp.audit.syntax._node import Node
from safemcp.audit.syntax._source import MAX_BYTES

TEMPLATE = "an unrendered template; render it first, as in `helm template CHART | safemcp audit -`"

_PIECE = re.compile(r"\$\$|\$\{(?P<opened>\w++)(?P<operator>:?[-+?])?|\$(?P<bare>\w++)|\}|[^$}]++|\$")


class _Open(NamedTuple):
    """A `${NAME:-` whose closing brace is still to come."""

    name: str
    operator: str
    parts: list[str]


@dataclass
class Variables:
    values: dict[str, str] = field(default_factory=dict)
    spent: int = 0

    def expand(self, text: str, line: int) -> str:
        """Substitute what is known. A variable with no value and no default stays, as `${NAME}`."""
        if "$" not in text:
            return text
        outermost = _Open("", "", [])
        stack = [outermost]
        for match in _PIECE.finditer(text):
            if match["opened"]:
                stack.append(_Open(match["opened"], match["operator"] or "", []))
                continue
            if match[0] == "}" and len(stack) > 1:
                closed = stack.pop()
                piece = self._value(closed.name, closed.operator, "".join(closed.parts))
            elif match["bare"]:
                piece = self._value(match["bare"], "", "")
            else:
                piece = match[0]
            self.spent += len(piece)
            if self.spent > MAX_BYTES:
                raise Unreadable(f"its variables expand to more than {MAX_BYTES >> 20} MiB; shorten them", line)
            stack[-1].parts.append(piece)
        if len(stack) > 1:  # A brace was never closed.
            return text
        return "".join(outermost.parts)

    def _value(self, name: str, operator: str, word: str) -> str:
        value = self.values.get(name, "${HOME}" if name == "HOME" else None)  # A default for HOME never applies.
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+"):
            return word if is_set else ""
        if operator.endswith("-") and not is_set:
            return word
        return f"${{{name}}}" if value is None else value


def placeholders(node: Node, keys: Collection[str], marks: tuple[str, ...], inside: bool = False) -> Iterator[int]:
    """The lines at which one of the keys, or anything under it, still holds one of the marks."""
    if inside and any(mark in node.text for mark in marks):
        yield node.line
    for key, child in node.mapping.items():
        yield from placeholders(child, keys, marks, inside or key in keys)
    if isinstance(node.value, list):
        for child in node.value:
            yield from placeholders(child, keys, marks, inside)
