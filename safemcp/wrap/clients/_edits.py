"""The edits that put words before an entry's command, and those that take them away again.

A JSON string is also a TOML string and a YAML one, and a list in brackets is written alike in all three. So the
syntaxes differ only in how a key is added, and in YAML's lists of dashes.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from safemcp.audit.syntax._node import Node, Span
from safemcp.wrap.clients._record import Record
from safemcp.wrap.clients._server import Skipped

_COMMAND_KEY = re.compile(r"""(["']?)(?:command|cmd|path)\1(\s*[:=]\s*)$""")
_IN_BRACES = re.compile(r"(?>(?:\s|//[^\r\n]*|/\*.*?\*/)*)[,}]", re.DOTALL)
_REST_OF_LINE = re.compile(r"[^\r\n\x1a]*")
# What `_added_args` puts between the command and the list, in braces and on a line of its own.
_ARGS_KEY = re.compile(r"""(,\s*["']?args["']?\s*[:=]\s*)|[^\r\n]*([\r\n]+[^\r\n#]*args["']?\s*[:=]\s*)""")


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def applied(text: str, edits: Iterable[Edit]) -> str:
    pieces, at = [], 0
    for edit in sorted(edits):
        pieces += [text[at : edit.start], edit.text]
        at = edit.end
    return "".join([*pieces, text[at:]])


def _quoted(word: str) -> str:
    return json.dumps(word, ensure_ascii=False)


def _span(node: Node) -> Span:
    if node.span is None:
        raise Skipped("its command may be shared through a YAML anchor. Write it out in this entry.")
    return node.span


def _line_before(text: str, at: int) -> str:
    return text[max(text.rfind("\n", 0, at), text.rfind("\r", 0, at)) + 1 : at]


def _newline(text: str, at: int) -> str:
    """The line ending before the line that holds this offset, or else the file's first."""
    start = at - len(_line_before(text, at))
    found = re.search(r"(?:\r\n|\r|\n)\Z", text[max(start - 2, 0) : start]) or re.search(r"\r\n|\r|\n", text)
    return found[0] if found else "\n"


def _has_dashes(text: str, items: Node) -> bool:
    return text[_span(items).start] != "["


def wrapping(text: str, node: Node, groups: Sequence[Sequence[str]], words: list[str]) -> tuple[list[Edit], Record]:
    """Put `groups`, of which the first is the new command alone, before the entry's `words`. Raises Skipped."""
    command, args = node["command"], node["args"]
    if isinstance(command.value, list):
        return [_prepended(text, command, groups)], Record()
    if "args" in node and not isinstance(args.value, list):
        raise Skipped("its args is not a list. Make it one, or remove it.")
    span = _span(command)
    spelling = text[span.start : span.end]
    if re.search(r"[\r\n]", spelling):
        raise Skipped("its command spans several lines. Write it on one.")
    if words[0] == command.text:
        record, moved = Record(command.text, spelling, added_args=not args), words[:1]
    elif spelling == _quoted(" ".join(words)):
        record, moved = Record(added_args=not args, one_line=True), words
    else:
        raise Skipped("its command is a line with quotes or extra spaces. Move the arguments to args.")
    (program,), *rest = groups
    rest.append(moved)
    inserted = _prepended(text, args, rest) if args else _added_args(text, span, rest)
    return [Edit(*span, _quoted(program)), inserted], record


def _joined(groups: Iterable[Sequence[str]], separator: str = ", ") -> str:
    return separator.join(", ".join(map(_quoted, group)) for group in groups)


def _prepended(text: str, items: Node, groups: Sequence[Sequence[str]]) -> Edit:
    first = next(iter(items), None)
    if first is None:
        inside = _span(items).start + len("[")
        return Edit(inside, inside, _joined(groups))
    at = _span(first).start
    before = _line_before(text, at)
    if _has_dashes(text, items):
        if before.strip() != "-":
            raise Skipped("its first argument is not on the line of its dash. Put it there.")
        separator = _newline(text, at) + before
        groups = [[word] for group in groups for word in group]
    else:
        separator = ", " if before.strip() else f",{_newline(text, at)}{before}"
    return Edit(at, at, _joined(groups, separator) + separator)


def _added_args(text: str, command: Span, groups: Sequence[Sequence[str]]) -> Edit:
    """A key beside the command's, and spelled like it."""
    before = _line_before(text, command.start)
    key = _COMMAND_KEY.search(before)
    if not key:
        raise Skipped("its command is not on the line of its key. Put it there.")
    lead = before[: key.start()]
    pair = f"{key[1]}args{key[1]}{key[2]}[{_joined(groups)}]"
    newline = _newline(text, command.start)
    if _IN_BRACES.match(text, command.end):
        return Edit(command.end, command.end, f", {pair}" if lead.strip() else f",{newline}{lead}{pair}")
    rest = _REST_OF_LINE.match(text, command.end)
    assert rest
    # The lead is an indent, perhaps with a list's dash, or the start of TOML's dotted key.
    return Edit(rest.end(), rest.end(), newline + re.sub(r"-(?=\s+$)", " ", lead) + pair)


def unwrapping(text: str, node: Node, count: int, record: Record) -> list[Edit]:
    """Take away the first `count` words of the entry, and keep whatever the others have become. Raises Skipped."""
    command, args = node["command"], node["args"]
    if isinstance(command.value, list):
        return [_without_first(text, command, count)]
    words = [item.text for item in args][count - 1 :]
    if record.one_line and not any(re.search(r"""[\s"']|^$""", word) for word in words):
        spelling, kept = _quoted(" ".join(words)), 0
    else:
        spelling, kept = record.spelling if words[0] == record.command else _quoted(words[0]), len(words) - 1
    span = _span(command)
    restored = Edit(*span, spelling)
    key = _ARGS_KEY.fullmatch(text, span.end, _span(args).start)
    if record.added_args and not kept and key and not _has_dashes(text, args):
        return [restored, Edit(key.start(key.lastindex or 0), _span(args).end, "")]
    return [restored, _without_first(text, args, len(list(args)) - kept)]


def _without_first(text: str, items: Node, count: int) -> Edit:
    nodes = list(items)
    start, end = _span(nodes[0]).start, _span(nodes[count - 1]).end
    if not _has_dashes(text, items):
        comma = re.compile(r"\s*,\s*|").match(text, end)  # A comment after it is the person's.
        assert comma
        return Edit(start, comma.end(), "")
    if count < len(nodes):
        return Edit(start, _span(nodes[count]).start, "")
    return Edit(text.rindex(":", 0, _span(items).start) + 1, end, " []")
