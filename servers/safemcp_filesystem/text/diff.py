"""Unified diffs with the hunks that the reference server gives: Myers' greedy algorithm, with bounded effort.

Up to `_EXACT_EDITS` changed lines the diff is minimal. Beyond that the search settles for the path that got furthest
and starts again from its end, and finally reports whatever is left as one block. The diff is correct in every case.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from safemcp_filesystem.text.encoding import displayable

_CONTEXT = 4
_EXACT_EDITS = 1200
_EDITS_PER_ROUND = 50
_ROUNDS = 600
_COMPARISONS_PER_EDIT = 50_000  # repetitive text has long runs of equal lines on every diagonal
_COST_OF_A_RUN = 50  # in comparisons, beside its length
_NOTE_ROOM = 200


class _Change(NamedTuple):
    """old[old_start:old_end] becomes new[new_start:new_end]."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def report(name: str, before: str, after: str, room: int) -> str:
    """The fenced diff of two texts with LF endings, cut to about `room` bytes."""
    parts = [f"Index: {name}\n{'=' * 67}\n--- {name}\toriginal\n+++ {name}\tmodified\n"]
    room -= len(parts[0].encode()) + _NOTE_ROOM
    note = ""
    for line in map(displayable, hunks(before, after)):
        room -= len(line.encode())
        if room < 0:
            note = "[Only the diff is cut to fit the output limit, not the edit. read_text_file shows the file.]"
            break
        parts.append(line)
    diff = "".join(parts)
    longest = max(re.findall("```+", diff), key=len, default="``")
    fence = longest + "`"
    return f"{fence}diff\n{diff}{fence}\n\n{note}"


def hunks(before: str, after: str) -> Iterator[str]:
    """The lines of a unified diff, without its header."""
    old, new = _split(before), _split(after)
    groups: list[list[_Change]] = []
    for change in _changes(old, new):
        if groups and change.old_start - groups[-1][-1].old_end <= 2 * _CONTEXT:
            groups[-1].append(change)
        else:
            groups.append([change])
    for group in groups:
        first, last = group[0], group[-1]
        lead = min(_CONTEXT, first.old_start)
        trail = min(_CONTEXT, len(old) - last.old_end)
        position, end = first.old_start - lead, last.old_end + trail
        yield f"@@ -{_span(position, end)} +{_span(first.new_start - lead, last.new_end + trail)} @@\n"
        for change in group:
            yield from _marked(" ", old[position : change.old_start])
            yield from _marked("-", old[change.old_start : change.old_end])
            yield from _marked("+", new[change.new_start : change.new_end])
            position = change.old_end
        yield from _marked(" ", old[position:end])


def _split(text: str) -> list[str]:
    """Lines without their breaks. An unfinished last line gets one as a mark, so it differs from a finished one."""
    *lines, last = text.split("\n")
    if last:
        lines.append(last + "\n")
    return lines


def _marked(sign: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield f"{sign}{line}\\ No newline at end of file\n" if line.endswith("\n") else f"{sign}{line}\n"


def _span(start: int, end: int) -> str:
    """A range as a hunk's header gives it. An empty one is named by the line before it."""
    first = start + 1 if end > start else start
    return f"{first},{end - start}"


def _changes(old: list[str], new: list[str]) -> list[_Change]:
    changes: list[_Change] = []
    x = y = 0
    for effort in [_EXACT_EDITS] + [_EDITS_PER_ROUND] * _ROUNDS:
        steps, x, y = _search(old, new, x, y, effort)
        for step in steps:
            _add(changes, step)
        if x == len(old) and y == len(new):
            return changes
    shared = _run(old[x:][::-1], new[y:][::-1], 0, 0)
    _add(changes, _Change(x, len(old) - shared, y, len(new) - shared))
    return changes


def _add(changes: list[_Change], change: _Change) -> None:
    if changes and changes[-1].old_end == change.old_start:
        previous = changes.pop()
        change = _Change(previous.old_start, change.old_end, previous.new_start, change.new_end)
    changes.append(change)


def _search(old: list[str], new: list[str], x: int, y: int, effort: int) -> tuple[list[_Change], int, int]:
    """Up to `effort` one-line changes from old[x:] towards new[y:], and the place that they reach."""
    n, m = len(old), len(new)
    shared = _run(old, new, x, y)
    x, y = x + shared, y + shared
    if x == n and y == m:
        return [], n, m
    if x == n or y == m:
        return [_Change(x, n, y, m)], n, m
    # rows[d][i] is the furthest x after d changes of which i are deletions, or -1. Its diagonal gives y.
    origin = x - y
    rows = [[x]]
    compared = 0
    while len(rows) <= effort and compared < effort * _COMPARISONS_PER_EDIT:
        row: list[int] = []
        padded = [-1, *rows[-1], -1]
        diagonal = origin - len(rows)
        rows.append(row)
        for i in range(len(padded) - 1):
            left, above = padded[i], padded[i + 1]
            # Arrive by deleting a line (from the left) or by inserting one (from above), whichever gets further.
            x = left + 1 if 0 <= left < n else -1
            if above > x and above - diagonal <= m:
                x = above
            y = x - diagonal
            if 0 <= x < n and y < m and old[x] == new[y]:
                shared = _run(old, new, x, y)
                x, y = x + shared, y + shared
                compared += shared + _COST_OF_A_RUN
            row.append(x)
            if x == n and y == m:
                return _trace(rows, origin, i, n, m), n, m
            diagonal += 2
    d, row = len(rows) - 1, rows[-1]

    def merit(deletions: int) -> tuple[int, int]:
        """The most equal lines passed; then the best balance of deletions and insertions."""
        return row[deletions] - deletions, -abs(2 * deletions - d)

    best = max((i for i in range(d + 1) if row[i] >= 0), key=merit)
    diagonal = origin - d + 2 * best
    return _trace(rows, origin, best, n, m), row[best], row[best] - diagonal


def _trace(rows: list[list[int]], origin: int, i: int, n: int, m: int) -> list[_Change]:
    """The changes that led to the last row's entry `i`, found by making `_search`'s choices backwards."""
    steps = []
    for d in range(len(rows) - 1, 0, -1):
        diagonal = origin - d + 2 * i
        left = rows[d - 1][i - 1] if i else -1
        above = rows[d - 1][i] if i < d else -1
        if above >= 0 and above - diagonal <= m and (left < above or left == n):
            steps.append(_Change(above, above, above - diagonal - 1, above - diagonal))
        else:
            steps.append(_Change(left, left + 1, left + 1 - diagonal, left + 1 - diagonal))
            i -= 1
    return steps[::-1]


def _run(old: list[str], new: list[str], x: int, y: int) -> int:
    """How many lines are equal from here on. Comparing slices keeps the work out of the interpreter."""
    most = min(len(old) - x, len(new) - y)
    length, step = 0, 1
    while step := min(step, most - length):
        if old[x + length : x + length + step] == new[y + length : y + length + step]:
            length, step = length + step, min(step * 2, 4096)
        else:
            most, step = length + step - 1, step // 2
    return length
