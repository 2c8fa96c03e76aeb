"""Text that looks the same is the same: "é" may be stored as one character (NFC), or as "e" and an accent (NFD)."""

import unicodedata
from collections.abc import Iterator
from typing import Literal

# Ordering a run of accents takes quadratic time, during which no other thread can run. So text is normalised in pieces.
_PIECE = 256
_MAX_ACCENTS = 32  # on one letter, in any real text
_MAX_PARTS = 4  # that one character decomposes into


def is_composed(text: str) -> bool:
    return text.isascii() or unicodedata.is_normalized("NFC", text)


def normalized(form: Literal["NFC", "NFD"], text: str) -> str:
    if text.isascii() or unicodedata.is_normalized(form, text):
        return text
    pieces = []
    start = 0
    while start < len(text):
        end = start + _PIECE
        latest = min(end + _MAX_ACCENTS, len(text))
        while end < latest and _is_inside_letter(text, end):
            end += 1
        pieces.append(unicodedata.normalize(form, text[start:end]))
        start = end
    return "".join(pieces)


def equivalent_spans(text: str, part: str, *, overlapping: bool) -> Iterator[tuple[int, int]]:
    """Where `text` holds `part`, however either spells its accents. No span ends between a letter and its accent."""
    # Decomposed, each character takes the same room whatever its neighbours are, so positions can be traced back.
    haystack, needle = normalized("NFD", text), normalized("NFD", part)
    starts, ends = _Tracer(text), _Tracer(text)
    position = haystack.find(needle)
    while position >= 0:
        start, end = starts.original(position), ends.original(position + len(needle))
        step = 1
        if start is not None and end is not None and not _composes_across(text, end):
            yield start, end
            if not overlapping:
                step = len(needle)
        position = haystack.find(needle, position + step)


class _Tracer:
    """Turns ascending positions in a text's decomposed form into positions in the text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._original = 0
        self._decomposed = 0

    def original(self, position: int) -> int | None:
        """None if the position lies inside one of the text's characters."""
        while self._decomposed < position:
            step = max(1, min((position - self._decomposed) // _MAX_PARTS, _PIECE))
            piece = self._text[self._original : self._original + step]
            self._original += step
            self._decomposed += len(unicodedata.normalize("NFD", piece))
        return self._original if self._decomposed == position else None


def _is_inside_letter(text: str, position: int) -> bool:
    return unicodedata.combining(text[position]) != 0 or _composes_across(text, position)


def _composes_across(text: str, position: int) -> bool:
    before = text[max(position - _MAX_PARTS, 0) : position]
    after = text[position : position + _MAX_PARTS]
    apart = unicodedata.normalize("NFC", before) + unicodedata.normalize("NFC", after)
    return unicodedata.normalize("NFC", before + after) != apart
