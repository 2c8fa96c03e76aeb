"""One tree for YAML, JSON and TOML, in which every value knows its line."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_TRUE = {"true", "yes", "on", "y", "1"}
_FALSE = {"false", "no", "off", "n", "0"}


class Span(NamedTuple):
    """Where a value is written, as offsets into the text."""

    start: int
    end: int


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """A mapping, a list, a scalar kept as text ("true", "8080"), or None for null and for a missing key.

    No lookup fails, so `node["a"]["b"].text` is safe on any input. A missing key has its parent's line.
    """

    value: "dict[str, Node] | list[Node] | str | None"
    line: int
    tag: str = ""
    span: Span | None = None  # None if the value has no one place that is its alone, as with a YAML anchor.

    def __bool__(self) -> bool:
        """Whether there is a value at all. For the truth of a value, see `flag`."""
        return self.value is not None

    def __getitem__(self, key: str) -> "Node":
        return self.mapping.get(key, Node(None, self.line))

    def __contains__(self, key: str) -> bool:
        return key in self.mapping

    def __iter__(self) -> "Iterator[Node]":
        """The items of a list. A lone scalar or mapping counts as a list of one."""
        if isinstance(self.value, list):
            return iter(self.value)
        return iter([self] if self else [])

    def any_case(self, key: str) -> "Node":
        """Look up as Go's JSON decoder does: in any letter case, the last match winning."""
        matches = [node for name, node in self.mapping.items() if name.lower() == key.lower()]
        return matches[-1] if matches else Node(None, self.line)

    @property
    def mapping(self) -> "dict[str, Node]":
        return self.value if isinstance(self.value, dict) else {}

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else ""

    @property
    def texts(self) -> list[str]:
        return [item.value for item in self if isinstance(item.value, str)]

    @property
    def flag(self) -> bool | None:
        word = self.text.strip().lower()
        if word in _TRUE:
            return True
        if word in _FALSE:
            return False
        return None
