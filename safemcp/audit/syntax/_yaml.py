"""YAML, with anchors and merge keys.

The parser's own messages quote the input, which may be a secret, so only their line numbers are passed on.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import yaml

from safemcp.audit.model._finding import Unreadable
from safemcp.audit.syntax._node import Node, Span
from safemcp.audit.syntax._source import Budget


class _Anchor(NamedTuple):
    """A node, and what each alias of it costs."""

    node: Node
    height: int
    values: int
    characters: int


class _Yaml:
    """Builds nodes from parser events, so that nothing is constructed and limits apply while reading."""

    def __init__(self, text: str) -> None:
        self.events: Iterator[yaml.Event] = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self.anchors: dict[str, _Anchor] = {}
        self.budget = Budget()
        self.deepest = 0
        self.open_anchors = 0
        self.taken_to = 0

    def documents(self) -> list[Node]:
        documents = []
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                documents.append(self.node(next(self.events), 0))
        return [document for document in documents if document]

    def node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise Unreadable("an alias has no complete anchor before it; define the anchor first", line)
            node, height, values, characters = self.anchors[event.anchor]
            self.budget.spend(depth + height, line, values, characters)
            self.deepest = max(self.deepest, depth + height)
            return node
        before = replace(self.budget)
        deepest_outside = self.deepest
        self.deepest = depth
        self.budget.spend(depth, line, characters=len(getattr(event, "value", "")))
        if event.anchor:
            self.open_anchors += 1
        value = self.value(event, depth)
        span = None if self.open_anchors else Span(event.start_mark.index, self.taken_to)
        node = Node(value, line, getattr(event, "tag", None) or "", span)
        if event.anchor:
            self.open_anchors -= 1
            values = self.budget.values - before.values
            characters = self.budget.characters - before.characters
            self.anchors[event.anchor] = _Anchor(node, self.deepest - depth, values, characters)
        self.deepest = max(deepest_outside, self.deepest)
        return node

    def note_end(self, event: yaml.Event) -> None:
        assert event.end_mark
        self.taken_to = event.end_mark.index

    def value(self, event: yaml.Event, depth: int) -> dict[str, Node] | list[Node] | str | None:
        if isinstance(event, yaml.ScalarEvent):
            self.note_end(event)
            is_null = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            return None if is_null else event.value
        children = []
        while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
            children.append(self.node(child, depth + 1))
        self.note_end(child)
        if isinstance(event, yaml.SequenceStartEvent):
            return children
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if isinstance(key.value, dict):  # How YAML reads `{{ name }}`.
                raise Unreadable("a mapping is used as a key; quote it", key.line)
            if key.text == "<<":
                for parent in reversed(list(value)):
                    merged |= parent.mapping
            else:
                own[key.text] = replace(value, line=key.line) if value.line > key.line else value
        return merged | own


def load_yaml(text: str) -> list[Node]:
    try:
        return _Yaml(text).documents()
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise Unreadable("not valid YAML; check indentation and quotes", mark.line + 1 if mark else 0) from None
