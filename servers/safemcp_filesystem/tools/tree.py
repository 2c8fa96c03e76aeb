"""directory_tree. Its JSON is written without recursion and made shallower until it fits."""

import sys
from collections import Counter
from json.encoder import encode_basestring
from typing import Literal

from safemcp import Call, Entry
from safemcp_filesystem._locating import locate
from safemcp_filesystem._names import shown
from safemcp_filesystem._paging import NOTICE_ROOM, Offset, cut_notice, size
from safemcp_filesystem._walking import Depth, Excludes, UseGitignore, walk

# An entry's depth, its name as JSON, and its kind. A directory is "closed" if the walk did not enter it.
_Row = tuple[int, str, Literal["file", "entered", "closed"]]

# The most that _render writes for an entry beside its name: fixed text, and so much indentation for each level.
_FILE_BYTES, _FILE_BYTES_PER_LEVEL = 26, 16
_DIRECTORY_BYTES, _DIRECTORY_BYTES_PER_LEVEL = 72, 24


def directory_tree(
    call: Call,
    path: str,
    excludePatterns: Excludes = [],  # noqa: B006 - the schema's default, never changed
    depth: Depth = None,
    gitignore: UseGitignore = True,
    offset: Offset = 0,
) -> str:
    """Show everything below a directory as JSON: each entry has a name and a type, and a directory has children.

    A directory that was not entered is marked "truncated". Links count as files. What .gitignore excludes is left
    out unless gitignore is false. A tree too large for one result loses its deepest levels.
    """
    start = call.files.resolve(locate(call.files, path))
    return _tree(call, start, excludePatterns, gitignore, depth, offset)


def _tree(call: Call, start: str, exclude: list[str], gitignore: bool, depth: int | None, offset: int) -> str:
    rows: list[_Row] = []
    costs: Counter[int] = Counter()  # bytes of output at each depth
    room = call.max_output - NOTICE_ROOM
    deepest = depth or sys.maxsize
    top_entries = 0
    notice = ""

    def unreadable(entry: Entry, _: OSError) -> None:
        name = encode_basestring(shown(entry.name))
        if rows and rows[-1] == (entry.depth, name, "entered"):
            rows[-1] = (entry.depth, name, "closed")

    for entry in walk(call, start, exclude=exclude, gitignore=gitignore, on_error=unreadable):
        level = entry.depth
        if level == 1:
            top_entries += 1
        if top_entries <= offset or level > deepest:
            entry.prune()
            continue
        name = encode_basestring(shown(entry.name))
        if entry.kind == "directory":
            rows.append((level, name, "closed" if entry.name == ".git" else "entered"))
            cost = size(name) + _DIRECTORY_BYTES + _DIRECTORY_BYTES_PER_LEVEL * level
        else:
            rows.append((level, name, "file"))
            cost = size(name) + _FILE_BYTES + _FILE_BYTES_PER_LEVEL * level
        costs[level] += cost
        room -= cost
        while room < 0 and len(costs) > 1:
            deepest = len(costs) - 1
            room += costs.pop(deepest + 1)
            rows = [row for row in rows if row[0] <= deepest]
            notice = (
                f"\n[Cut to depth {deepest} to fit {call.max_output} bytes. "
                'For the rest, repeat the call with a "truncated" directory as path.]'
            )
        if room < 0 and len(rows) > 1:
            rows.pop()
            deepest = 1
            notice = "\n" + cut_notice(f"depth 1 and {call.max_output} bytes", top_entries - 1)
            break
        if level >= deepest:
            entry.prune()
    return _render(rows, deepest) + notice


def _render(rows: list[_Row], deepest: int) -> str:
    """The text of `json.dumps(tree, indent=2)`, which recurses, and is slow when it indents."""
    if not rows:
        return "[]"
    parts = ["["]
    following = [row[0] for row in rows[1:]] + [1]
    for (level, name, kind), next_level in zip(rows, following, strict=True):
        line = _line(level)
        if kind == "file":
            parts.append(f'{line}{{{line}  "name": {name},{line}  "type": "file"{line}}}')
        else:
            parts.append(f'{line}{{{line}  "name": {name},{line}  "type": "directory",{line}  "children": [')
            if next_level > level:
                continue
            if kind == "closed" or level >= deepest:
                parts.append(f'],{line}  "truncated": true{line}}}')
            else:
                parts.append(f"]{line}}}")
        for finished in range(level - 1, next_level - 1, -1):
            parts.append(f"{_line(finished)}  ]{_line(finished)}}}")
        parts.append(",")
    parts[-1] = "\n]"  # in place of the last comma
    return "".join(parts)


def _line(level: int) -> str:
    return "\n" + " " * (4 * level - 2)
