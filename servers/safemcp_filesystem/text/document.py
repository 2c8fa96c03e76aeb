"""Replace text in a document and leave every other byte alone. No I/O.

A document is held as text with LF endings, which is what edits match against, plus the real ending of each line.
"""

import contextlib
import itertools
import operator
import re
from collections.abc import Iterable, Iterator

from safemcp import ToolError
from safemcp_filesystem.text.accents import equivalent_spans, is_composed, normalized
from safemcp_filesystem.text.encoding import BOM, Encoding, displayable, storable
from safemcp_filesystem.text.nearest_match import nearest
from safemcp_filesystem.text.reindent import common_ends, reindent

MAX_BYTES = 32 << 20
_MAX_SPLICES = 100_000  # matches that need individual care, for their indentation, accents or line endings
_LISTED = 20

_Replacement = tuple[int, int, str]  # text[start:end] becomes this


class Document:
    """A text file being edited. `text` is its content with LF endings, and `encode` gives its bytes."""

    def __init__(self, data: bytes, encoding: Encoding) -> None:
        self._encoding = encoding
        self._spellings: dict[int, str] = {}
        raw = self._decode(data)
        crlf, lf = raw.count("\r\n"), raw.count("\n")
        if not lf and "\r" in raw:  # beside LF endings a lone CR is an ordinary character
            self._ending = "\r"
        elif crlf * 2 > lf:
            self._ending = "\r\n"
        else:
            self._ending = "\n"
        # The ending of each line, in a file that has both kinds.
        self._mixed: list[str] | None = re.findall("\r?\n", raw) if 0 < crlf < lf else None
        self.text = self._flatten(raw)

    def encode(self) -> bytes:
        if self._mixed is None:
            raw = self.text.replace("\n", self._ending)
        else:
            raw = "".join(map(operator.add, self.text.split("\n"), [*self._mixed, ""]))
        return self._to_bytes(raw)

    def replace(self, old_text: str, new_text: str, *, everywhere: bool = False) -> None:
        if not old_text:
            raise ToolError("oldText is empty. Give the text to replace, or use write_file to write or append.")
        old = self._flatten(old_text)
        new = self._flatten(new_text)
        # A read shows the BOM, so it gets copied into oldText. It belongs to the encoding, and is not for replacing.
        if self.text.startswith(BOM) and old.startswith(BOM) and old != BOM:
            new = BOM + new.removeprefix(BOM)
        new = storable(new, self._encoding.codec)
        # An accent may be stored as a character of its own, which the caller can neither see nor easily type.
        if is_composed(self.text):
            replaced = self._replace_exact(normalized("NFC", old), new, everywhere)
        else:
            replaced = self._replace_spans(self._match_equivalents(old, new, everywhere))
        if not replaced:
            replaced = self._replace_spans(self._match_lines(old, new, everywhere))
        if not replaced:
            message = f"Could not find exact match for edit:\n{old_text}{nearest(self.text, old)}"
            raise ToolError(displayable(message))

    def _decode(self, data: bytes) -> str:
        """Text from which `_to_bytes` gives the same bytes again."""
        codec = self._encoding.codec
        with contextlib.suppress(UnicodeError):
            raw = data.decode(codec, self._encoding.lossless)
            if codec == "utf-8" or self._to_bytes(raw) == data:
                return raw
            self._spellings = _second_spellings(data, raw, codec)
            if self._to_bytes(raw) == data:
                return raw
        raise ToolError(
            f"The file is damaged or unusual {codec}, and an edit would change other bytes too. "
            "Nothing was written. Give its real encoding, or read it and write it back with write_file."
        )

    def _to_bytes(self, raw: str) -> bytes:
        if self._spellings:
            raw = raw.translate(self._spellings)
        return raw.encode(self._encoding.codec, self._encoding.lossless)

    def _flatten(self, text: str) -> str:
        text = text.replace("\r\n", "\n")
        return text.replace("\r", "\n") if self._ending == "\r" else text

    def _check_growth(self, growth: int) -> None:
        if growth > 0 and len(self.text) + growth > MAX_BYTES:
            raise ToolError(f"The edit would take the file past edit_file's limit of {MAX_BYTES >> 20} MiB.")

    def _replace_exact(self, old: str, new: str, everywhere: bool) -> bool:
        if old not in self.text:
            return False
        if not everywhere:
            _require_one(self.text, _occurrences(self.text, old, 1))
        count = self.text.count(old)
        self._check_growth(count * (len(new) - len(old)))
        if self._mixed is None or old.count("\n") == new.count("\n"):
            self.text = self.text.replace(old, new)
        elif count > _MAX_SPLICES:
            raise ToolError(f"oldText matches over {_MAX_SPLICES} times in a file with mixed endings. Make it longer.")
        else:
            self._splice((start, start + len(old), new) for start in _occurrences(self.text, old, len(old)))
        return True

    def _replace_spans(self, found: list[_Replacement]) -> bool:
        if found:
            self._check_growth(sum(len(text) - (end - start) for start, end, text in found))
            self._splice(found)
        return bool(found)

    def _match_equivalents(self, old: str, new: str, everywhere: bool) -> list[_Replacement]:
        """The places that equal `old` once accents are composed."""
        most = _MAX_SPLICES if everywhere else _LISTED
        spans = list(itertools.islice(equivalent_spans(self.text, old, overlapping=not everywhere), most + 1))
        if not everywhere:
            _require_one(self.text, (start for start, _ in spans))
        if len(spans) > _MAX_SPLICES:
            raise ToolError(
                f"oldText matches over {_MAX_SPLICES} times in a file with separate accents. Make it longer."
            )
        return [(start, end, new) for start, end in spans]

    def _match_lines(self, old: str, new: str, everywhere: bool) -> list[_Replacement]:
        """Runs of whole lines that equal `old` once every line is trimmed."""
        text_start = 0
        if self.text.startswith(BOM):
            text_start = len(BOM)
            old, new = old.removeprefix(BOM), new.removeprefix(BOM)
        if not old.strip():
            return []
        lines = self.text[text_start:].split("\n")
        haystack = _trimmed(lines)
        # A final line break in `old` ends its last line; it does not ask for a blank line after it.
        terminated = old.endswith("\n")
        old_lines = old.removesuffix("\n").split("\n")
        needle = _trimmed(old_lines)
        if needle not in haystack:
            return []
        if not everywhere:
            _require_one(haystack, _occurrences(haystack, needle, 1))
        new_body = new.removesuffix("\n") if terminated else new
        new_lines = [line.removesuffix("\r") for line in new_body.split("\n")]
        starts = list(itertools.accumulate((len(line) + 1 for line in lines), initial=text_start))
        found: list[_Replacement] = []
        produced = 0
        step = len(needle) - 1  # the break that ends one match may start the next
        for first in _line_indexes(haystack, _occurrences(haystack, needle, step)):
            last = first + len(old_lines)
            text = "\n".join(reindent(lines[first:last], old_lines, new_lines))
            takes_break = terminated and not new.endswith("\n") and last < len(lines)
            end = starts[last] if takes_break else starts[last] - 1
            found.append((starts[first], end, text))
            produced += len(text)
            if len(found) > _MAX_SPLICES or produced > MAX_BYTES:
                raise ToolError("oldText matches too often when indentation is ignored. Give its exact white space.")
        return found

    def _splice(self, replacements: Iterable[_Replacement]) -> None:
        parts: list[str] = []
        endings: list[str] = []
        position = line = 0
        for start, end, new in replacements:
            parts += self.text[position:start], new
            if self._mixed is not None:
                first = line + self.text.count("\n", position, start)
                endings += self._mixed[line:first]
                line = first + self.text.count("\n", start, end)
                local = self._mixed[first] if first < len(self._mixed) else self._ending
                endings += _carry_endings(self.text[start:end], new, self._mixed[first:line], local)
            position = end
        self.text = "".join([*parts, self.text[position:]])
        if self._mixed is not None:
            self._mixed = endings + self._mixed[line:]


def _second_spellings(data: bytes, text: str, codec: str) -> dict[int, str]:
    """Shift JIS and Big5 have two codes for some characters, and Python writes only one of them.

    For each character that the file has under its other code, this gives a stand-in that encodes to those bytes.
    """
    characters = set(text)
    spellings = {}
    for pair in map(bytes, itertools.product(range(0x80, 0x100), range(0x100))):
        with contextlib.suppress(UnicodeError):
            character = pair.decode(codec)
            if character in characters and character.encode(codec) != pair and pair in data:
                spellings[ord(character)] = pair.decode("ascii", "surrogateescape")
    return spellings


def _carry_endings(old: str, new: str, endings: list[str], local: str) -> list[str]:
    """Endings for the lines of `new`: a line that stays or is rewritten keeps its own, an added one gets `local`."""
    old_lines, new_lines = old.split("\n")[:-1], new.split("\n")[:-1]
    _, same_end = common_ends(old_lines, new_lines)
    old_count, new_count = len(endings) - same_end, len(new_lines) - same_end
    rewritten = endings[: min(old_count, new_count)]
    added = [local] * (new_count - len(rewritten))
    return rewritten + added + endings[old_count:]


def _trimmed(lines: list[str]) -> str:
    """Each line between two breaks, so that a substring search matches only whole lines."""
    return "\n" + normalized("NFC", "\n".join(map(str.strip, lines))) + "\n"


def _occurrences(text: str, part: str, step: int) -> Iterator[int]:
    position = text.find(part)
    while position >= 0:
        yield position
        position = text.find(part, position + step)


def _line_indexes(text: str, positions: Iterable[int]) -> Iterator[int]:
    line = previous = 0
    for position in positions:
        line += text.count("\n", previous, position)
        previous = position
        yield line


def _require_one(text: str, positions: Iterator[int]) -> None:
    first = list(itertools.islice(positions, _LISTED + 1))
    if len(first) > 1:
        count = f"more than {_LISTED}" if len(first) > _LISTED else len(first)
        lines = ", ".join(str(index + 1) for index in _line_indexes(text, first[:_LISTED]))
        raise ToolError(
            f"oldText matches in {count} places, at lines {lines}. Nothing was written. "
            "Add surrounding text to single one out, or set replaceAll to change them all."
        )
