"""JSON, with comments and trailing commas."""

import json
import re
from collections.abc import Iterator

from safemcp.audit.model._finding import Unreadable
from safemcp.audit.syntax._node import Node, Span
from safemcp.audit.syntax._source import Budget

_GAP = re.compile(r"(?>(?:\s++|//[^\n]*+|/\*.*?\*/)*)", re.DOTALL)
_TOKEN = re.compile(r'"(?>(?:[^"\\\n]++|\\.)*)"|[][{}:,]|true|false|null|-?\d[\d.eE+-]*+')


class _Json:
    """The standard parser has neither line numbers, comments nor trailing commas. It still decodes the strings."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.token = ""  # The next one to take; empty at the end of the text.
        self.start = 0
        self.end = 0
        self.taken_to = 0
        self.line = 1
        self.budget = Budget()
        self.take()

    def invalid(self) -> Unreadable:
        return Unreadable("not valid JSON; check commas, brackets, quotes and backslashes", self.line)

    def take(self, expected: str | None = None) -> str:
        taken = self.token
        if expected not in (None, taken):
            raise self.invalid()
        self.taken_to = self.end
        gap = _GAP.match(self.text, self.end)
        assert gap
        self.line += self.text.count("\n", self.start, gap.end())
        self.start = gap.end()
        match = _TOKEN.match(self.text, self.start)
        if not match and self.start < len(self.text):
            raise self.invalid()
        self.token = match[0] if match else ""
        self.end = self.start + len(self.token)
        return taken

    def string(self) -> str:
        if not self.token.startswith('"'):
            raise self.invalid()
        try:
            value: str = json.loads(self.token, strict=False)
        except ValueError:
            raise self.invalid() from None
        self.take()
        return value

    def members(self, closer: str) -> Iterator[int]:
        self.take()
        while self.token != closer:
            yield self.line
            if self.token != closer:
                self.take(",")
        self.take()

    def node(self, depth: int, line: int) -> Node:
        self.budget.spend(depth, line)
        start = self.start
        value = self.value(depth)
        return Node(value, line, span=Span(start, self.taken_to))

    def value(self, depth: int) -> dict[str, Node] | list[Node] | str | None:
        if self.token == "[":
            return [self.node(depth + 1, at) for at in self.members("]")]
        if self.token == "{":
            mapping = {}
            for at in self.members("}"):
                key = self.string()
                self.take(":")
                mapping[key] = self.node(depth + 1, at)
            return mapping
        if self.token in ("", "]", "}", ":", ","):
            raise self.invalid()
        if self.token.startswith('"'):
            return self.string()
        word = self.take()
        return None if word == "null" else word


def load_json(text: str) -> list[Node]:
    """Every value in the text: `docker inspect --format json` and `jq` write several."""
    parser = _Json(text)
    documents = []
    while parser.token:
        documents.append(parser.node(0, parser.line))
    return documents
