"""Show where a failed edit came closest, with a fixed number of passes over the text."""

import operator
import re
from collections import Counter

_LINES = 30  # of the caller's text, looked for and shown
_WIDTH = 300
_PROBES = 40
_HITS = 50
_CANDIDATES = 50
_LEAST_LIKENESS = 0.4
_LEAD = 3  # lines shown before the first difference, if that is far down


def nearest(text: str, wanted: str) -> str:
    """A paragraph with the numbered lines of `text` most like `wanted`, or nothing if none is much like it."""
    lines = wanted.strip("\n").split("\n")
    sought = lines[:_LINES]
    pairs = _pairs(sought)

    def likeness(start: int) -> float:
        """From 0 to 1: the share of pairs of adjacent characters that the two have in common."""
        theirs = _pairs(_lines_at(text, start, len(sought)))
        return 2 * (pairs & theirs).total() / (pairs.total() + theirs.total() or 1)

    best = max(_candidates(text, sought), key=likeness, default=None)
    if best is None or likeness(best) < _LEAST_LIKENESS:
        return ""
    found = _lines_at(text, best, len(lines))
    differs = _first_difference(found, lines)
    skip = differs - _LEAD if differs >= _LINES else 0
    first = text.count("\n", 0, best) + 1
    shown = (f"{number:6}\t{line[:_WIDTH]}" for number, line in enumerate(found[skip : skip + _LINES], first + skip))
    return f"\n\nThe nearest match starts at line {first} and differs at line {first + differs}:\n" + "\n".join(shown)


def _candidates(text: str, sought: list[str]) -> list[int]:
    """Likely starts. Each piece of the sought lines that is found votes for where they would then begin."""
    votes: Counter[int] = Counter()
    for probe, index in _probes(sought):
        hits: list[int] = []
        hit = -1
        while len(hits) < _HITS and (hit := text.find(probe, hit + 1)) >= 0:
            hits.append(hit)
        for hit in hits:
            votes[_line_start(text, hit, index)] += _HITS // len(hits)  # a rare probe says more
    return [start for start, _ in votes.most_common(_CANDIDATES)]


def _first_difference(found: list[str], wanted: list[str]) -> int:
    for index, (ours, theirs) in enumerate(zip(found, wanted, strict=False)):
        if ours.strip() != theirs.strip():
            return index
    return 0


def _probes(lines: list[str]) -> list[tuple[str, int]]:
    """Pieces to look for, longest first, each with the index of its line."""
    pieces: dict[str, int] = {}
    for index, line in enumerate(line.strip()[:_WIDTH] for line in lines):
        half = len(line) // 2
        for piece in (line, line[:half], line[half:], *re.findall(r"\w{3,}", line)):
            if len(piece) > 1:
                pieces.setdefault(piece, index)
    return sorted(pieces.items(), key=lambda item: -len(item[0]))[:_PROBES]


def _line_start(text: str, position: int, lines_up: int) -> int:
    floor = max(0, position - 100 * _WIDTH)  # a huge line must not be searched again for every hit
    for _ in range(lines_up + 1):
        position = text.rfind("\n", floor, position)
        if position < 0:
            return floor
    return position + 1


def _lines_at(text: str, start: int, count: int) -> list[str]:
    return text[start : start + (count + 10) * _WIDTH].split("\n", count)[:count]


def _pairs(lines: list[str]) -> Counter[str]:
    text = "\n".join(line.strip()[:_WIDTH] for line in lines)
    return Counter(map(operator.add, text, text[1:]))
