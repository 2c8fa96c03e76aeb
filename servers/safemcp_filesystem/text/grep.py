"""Finding lines in a file of any size and encoding, in linear time and constant memory.

A file becomes a stream of UTF-8 blocks. RE2 is given whole blocks, so Python works only on the lines that are shown.
"""

import codecs
from collections import deque
from collections.abc import Callable, Iterator
from typing import BinaryIO

from safemcp_filesystem.text.accents import is_composed, normalized
from safemcp_filesystem.text.encoding import BOM, SAMPLE, Decoder, Named, line_break, plain
from safemcp_filesystem.text.regex import MAX_REACH, MAX_WINDOW, Pattern

BLOCK = SAMPLE
_NUL, _CR = b"\0\r"  # as numbers, which `in` finds faster
_DOTS = "…".encode()
_WIDTH = 500  # bytes shown of one line
_LEAD = 100  # of which so many come before the match, if the line is shortened


class _Printer:
    """Numbers the lines of one file after another, and writes matches and their context as grep does.

    Attributes:
        group: The lines written since the last `take`.
        owed: How many lines of context are still due after the last match.
    """

    def __init__(self, context: int) -> None:
        self._context = context
        self._separator = ""  # none before the first line of a search
        self.begin("")

    def begin(self, name: str) -> None:
        self._name = name
        self._passed = 0
        self._next_in_order: int | None = None  # a line other than this one needs the separator
        self._before: deque[tuple[int, bytes]] = deque(maxlen=self._context)
        self.group: list[str] = []
        self.owed = 0

    def match(self, excerpt: bytes) -> None:
        for number, line in self._before:
            self._write(number, "-", _excerpt(line))
        self._before.clear()
        self._passed += 1
        self._write(self._passed, ":", excerpt)
        self.owed = self._context

    def pass_over(self, lines: bytes) -> None:
        """Whole lines that do not match. The first may be context for the last match, and the last for the next."""
        count = lines.count(b"\n")
        after = min(self.owed, count)
        if after:
            first_lines = lines.split(b"\n", after)[:after]
            for number, line in enumerate(first_lines, self._passed + 1):
                self._write(number, "-", _excerpt(line))
            self.owed -= after
        self._passed += count
        if kept := min(self._context, count - after):
            last_lines = lines.removesuffix(b"\n").rsplit(b"\n", kept)[-kept:]
            self._before.extend(enumerate(last_lines, self._passed - kept + 1))

    def take(self) -> str:
        text = "\n".join(self.group)
        self.group.clear()
        return text

    def _write(self, number: int, mark: str, line: bytes) -> None:
        separator = "" if number == self._next_in_order else self._separator
        self.group.append(f"{separator}{self._name}{mark}{number}{mark}{line.decode(errors='ignore')}")
        self._next_in_order = number + 1
        if self._context:
            self._separator = "--\n"


class Grep:
    """One search, over any number of files.

    Attributes:
        guesses: The codec of each file whose encoding had to be guessed.
        matched: Those of them that had a match.
    """

    def __init__(self, pattern: Pattern, *, context: int, named: Named | None, checkpoint: Callable[[], None]) -> None:
        self._find = pattern.find
        self._may_occur_in = pattern.may_occur_in
        self._printer = _Printer(context)
        self._named = named
        self._utf8_is_itself = named is None or named.replaces_guesses_only
        self._checkpoint = checkpoint
        self.guesses: dict[str, str] = {}
        self.matched: set[str] = set()

    def rules_out(self, read: Callable[[int], bytes]) -> bool:
        """Whether `search` would find nothing in a file, and have nothing to note. It settles most files."""
        if not self._utf8_is_itself:
            return False
        unfinished = b""
        while len(block := read(BLOCK)) == BLOCK:
            self._checkpoint()
            end = block.rfind(b"\n") + 1
            if not end or not self._rules_out_lines(unfinished + block[:end]):
                return False
            unfinished = block[end:]
        return self._rules_out_lines(unfinished + block)

    def _rules_out_lines(self, data: bytes) -> bool:
        """Only lines that `search` would match just as they are here: in UTF-8, composed, and without a BOM or CR."""
        if _NUL in data:
            return False
        if _CR in data:
            data = data.replace(b"\r\n", b"\n")
            if _CR in data:
                return False
        if not data.isascii():
            text = plain(data)
            if text is None or not is_composed(text) or text.startswith(BOM):
                return False
        return not self._may_occur_in(data)

    def search(self, name: str, head: bytes, rest: BinaryIO | None = None) -> Iterator[str]:
        """One text for each matching line, holding the context lines that no earlier text did. Raises NotText."""
        printer = self._printer
        printer.begin(name)
        for is_match, data in self._runs(self._blocks(name, head, rest)):
            if is_match:
                if name in self.guesses:
                    self.matched.add(name)
                if printer.group:
                    yield printer.take()
                printer.match(data)
            else:
                printer.pass_over(data)
            if printer.group and not printer.owed:
                yield printer.take()
        if printer.group:
            yield printer.take()

    def _blocks(self, name: str, block: bytes, rest: BinaryIO | None) -> Iterator[bytes]:
        """The file as UTF-8 without a BOM or CR endings, ending in a newline unless it is empty."""
        decoder = Decoder(block, self._named)
        newline = "\n"
        is_first = True
        line_is_open = False
        while block:
            self._checkpoint()
            following = rest.read(BLOCK) if rest else b""
            text = decoder.decode(block, final=not following)
            if decoder.encoding.basis == "guess":
                self.guesses[name] = decoder.encoding.codec
            if is_first:
                newline = line_break(text)
            data = text.replace(newline, "\n").encode(errors="replace")
            if data:
                line_is_open = not data.endswith(b"\n")
            yield data.removeprefix(codecs.BOM_UTF8) if is_first else data
            block = following
            is_first = False
        if line_is_open:
            yield b"\n"

    def _runs(self, blocks: Iterator[bytes]) -> Iterator[tuple[bool, bytes]]:
        """The lines in order: (True, what to show of one that matches), or (False, some whole lines that do not)."""
        data = b""
        for block in blocks:
            data = _joined(data, block)
            if len(data) > MAX_WINDOW and b"\n" not in data:
                verdict, data = self._long_line(data, blocks)
                yield verdict
            at, end = 0, data.rfind(b"\n") + 1
            for where in self._matches(data, end):
                first = data.rfind(b"\n", 0, where) + 1
                last = data.index(b"\n", where)
                if first > at:
                    yield False, data[at:first]
                yield True, _excerpt(data[first:last], where - first)
                at = last + 1
            if at < end:
                yield False, data[at:end]
            data = data[end:]

    def _matches(self, data: bytes, end: int) -> Iterator[int]:
        """Where each matching line before `end` matches, as it is stored or with its accents composed."""
        composed = _composed(data)
        if composed is data:
            at = 0
            while at < end and (where := self._find(data, at, end - 1)) is not None:
                yield where
                at = data.index(b"\n", where) + 1
            return
        at = 0
        for line, twin in zip(data.split(b"\n")[:-1], composed.split(b"\n"), strict=False):
            if (where := self._find_in_either(line, twin, 0, 0)) is not None:
                yield at + where
            at += len(line) + 1

    def _find_in_either(self, line: bytes, composed: bytes, start: int, margin: int) -> int | None:
        """Where a line matches, from `start` to `margin` bytes before its end, in either of its spellings."""
        where = self._find(line, start, len(line) - margin)
        if where is not None or composed == line:
            return where
        where = self._find(composed, start, len(composed) - margin)
        if where is None:
            return None
        # The place only decides which part of a long line is shown.
        passed = normalized("NFD", composed[:where].decode(errors="ignore"))
        return min(len(passed.encode()), len(line))

    def _long_line(self, data: bytes, blocks: Iterator[bytes]) -> tuple[tuple[bool, bytes], bytes]:
        """Read on to the end of the line that `data` starts. Gives its run, and what was read beyond it."""
        beginning = data[: _WIDTH + 1] + b"\n"  # all that is needed of the line as context
        excerpt = None
        start = 0
        while True:
            end = data.find(b"\n")
            if excerpt is None:
                # The margins keep ^, $ and \b from taking the edge of this part for the line's.
                part, margin = (data[:end], 0) if end >= 0 else (data, _WIDTH)
                if (where := self._find_in_either(part, _composed(part), start, margin)) is not None:
                    excerpt = _excerpt(part, where)
            if end >= 0:
                run = (False, beginning) if excerpt is None else (True, excerpt)
                return run, data[end + 1 :]
            data = data[-MAX_REACH - 2 * _WIDTH :]
            start = _WIDTH
            while len(data) < MAX_WINDOW and b"\n" not in data:
                data = _joined(data, next(blocks))


def _joined(start: bytes, block: bytes) -> bytes:
    data = start + block
    return data.replace(b"\r\n", b"\n") if _CR in data else data


def _composed(data: bytes) -> bytes:
    """UTF-8 with its accents composed. The same object, if they are already."""
    if data.isascii():
        return data
    text = data.decode(errors="ignore")  # a part of a long line may start inside a character
    composed = normalized("NFC", text)
    return data if composed == text else composed.encode()


def _excerpt(line: bytes, match: int = 0) -> bytes:
    if len(line) <= _WIDTH:
        return line
    first = max(0, min(match - _LEAD, len(line) - _WIDTH))
    excerpt = line[first : first + _WIDTH]
    if first > 0:
        excerpt = _DOTS + excerpt
    if first + _WIDTH < len(line):
        excerpt += _DOTS
    return excerpt
