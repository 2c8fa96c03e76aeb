"""TOML, with the line of each key and the span of each value.

The parser's own messages quote the input, which may be a secret, so only their line numbers are passed on.
"""

import re
import tomllib

from safemcp.audit.model._finding import Unreadable
from safemcp.audit.syntax._node import Node, Span
from safemcp.audit.syntax._source import MAX_DEPTH, Budget

_MAX_CHARACTERS = 1024 * 1024
_KEY_PART = r"""[\w-]++|"[^"\n]*+"|'[^'\n]*+'"""
_GAP = re.compile(r"(?>(?:[\s,]++|#[^\n]*+)*)")
_KEY = re.compile(r"""(?>(?:"(?>(?:[^"\\]++|\\.)*)"|'[^']*+'|[\w. \t-]++)+)""")
_SCALAR = re.compile(
    r'"""(?>(?:[^"\\]++|\\.|"(?!""))*)"{3,5}'
    r"|'''.*?'{3,5}"
    r'|"(?>(?:[^"\\]++|\\.)*)"'
    r"|'[^']*+'"
    r"|[\w:.+-]++(?: \d[\w:.+-]*+)?",  # A date may have a space before its time.
    re.DOTALL,
)
_Keys = tuple[str | int, ...]


class _Places:
    """What tomllib does not tell of a text that it has accepted: the line of each key, and the span of each value."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.line = 1
        self.lines: dict[_Keys, int] = {}
        self.spans: dict[_Keys, Span] = {}
        self.latest: dict[_Keys, int] = {}  # The current index in each array of tables.
        table: _Keys = ()
        while self.peek():
            if self.peek() == "[":
                table = self.header()
            else:
                self.pair(table)

    def take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.at)
        assert match
        self.at = match.end()
        self.line += match[0].count("\n")
        return match[0]

    def peek(self) -> str:
        self.take(_GAP)
        return self.text[self.at : self.at + 1]

    def key(self, keys: _Keys, *, adds_table: bool = False) -> _Keys:
        level = tomllib.loads(self.take(_KEY) + "= {}")  # It knows the quotes and escapes.
        while level:
            name, level = level.popitem()
            keys = (*keys, name)
            self.lines.setdefault(keys, self.line)
            if adds_table and not level:
                self.latest[keys] = self.latest.get(keys, -1) + 1
            if keys in self.latest:
                keys = (*keys, self.latest[keys])
                self.lines.setdefault(keys, self.line)
        return keys

    def header(self) -> _Keys:
        brackets = 2 if self.text.startswith("[[", self.at) else 1
        self.at += brackets
        keys = self.key((), adds_table=brackets == 2)
        self.at += brackets
        return keys

    def pair(self, table: _Keys) -> None:
        keys = self.key(table)
        self.at += len("=")
        self.value(keys)

    def value(self, keys: _Keys) -> None:
        opener = self.peek()
        start = self.at
        if opener in "[{":
            self.at += 1
            index = 0
            while self.peek() not in "]}":
                if opener == "[":
                    self.value((*keys, index))
                else:
                    self.pair(keys)
                index += 1
            self.at += 1
        else:
            self.take(_SCALAR)
        self.spans[keys] = Span(start, self.at)


def load_toml(text: str) -> list[Node]:
    # tomllib cannot be stopped part-way, and takes quadratic time over a dotted key.
    if len(text) > _MAX_CHARACTERS:
        raise Unreadable(f"TOML larger than {_MAX_CHARACTERS >> 20} MiB; split it")
    if re.search(rf"(?:\.\s*+(?:{_KEY_PART})\s*+){{{MAX_DEPTH}}}", text):
        raise Unreadable(f"nested more than {MAX_DEPTH} deep; flatten it")
    budget = Budget()

    def node(value: object, keys: _Keys, line: int) -> Node:
        line, span = places.lines.get(keys, line), places.spans.get(keys)
        budget.spend(len(keys), line)
        if isinstance(value, dict):
            return Node({key: node(item, (*keys, key), line) for key, item in value.items()}, line, span=span)
        if isinstance(value, list):
            return Node([node(item, (*keys, index), line) for index, item in enumerate(value)], line, span=span)
        return Node(str(value).lower() if isinstance(value, bool) else str(value), line, span=span)

    try:
        document = tomllib.loads(text)
        places = _Places(text)
        return [node(document, (), 1)]
    except RecursionError:
        raise Unreadable(f"nested more than {MAX_DEPTH} deep; flatten it") from None
    except ValueError as error:
        place = re.search(r"at line (\d+), column \d+\)$", str(error))
        raise Unreadable("not valid TOML; check quotes and repeated keys", int(place[1]) if place else 0) from None
