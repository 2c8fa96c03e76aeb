"""Other people's text, in our messages."""

import difflib
import re
from collections.abc import Iterable

# Controls (C0 and C1), line separators, marks that reorder what a terminal shows, and the bytes of a bad name.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """A caller's text, made unable to forge a line of a message, drive a terminal or break the encoding."""
    return _UNPRINTABLE.sub(_escape, text)


def _escape(found: re.Match[str]) -> str:
    code = ord(found.group())
    if code < 0x80:
        return f"\\x{code:02x}"
    if 0xDC80 <= code <= 0xDCFF:  # how Python holds a byte that is not UTF-8
        return f"\\x{code - 0xDC00:02x}"
    return f"\\u{code:04x}"


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests what `word` should have been."""
    plain = {_bare(choice): choice for choice in choices}
    if close := difflib.get_close_matches(_bare(word[:100]), plain, n=1):
        return f"Did you mean {plain[close[0]]!r}?"
    return f"Choose from: {', '.join(plain.values())}." if plain else "There is none to choose from."


def _bare(word: str) -> str:
    return word.replace("_", "").replace("-", "").lower()
