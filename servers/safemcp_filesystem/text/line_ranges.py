"""Read some lines of a file of any size, in memory that depends only on the size of the answer."""

import codecs
import os
from collections.abc import Callable
from dataclasses import dataclass

from safemcp import ToolError
from safemcp_filesystem.text.encoding import (
    SAMPLE,
    Named,
    displayable,
    identify,
    is_damaged,
    line_break,
    reconsider,
    undecodable,
)

CHUNK = 256 * 1024
_NOTE_ROOM = 200  # kept free for the note on a cut result
_LEAST_ROOM = 32  # so that every result makes progress
_QUIET_SCAN = 4 << 20  # bytes scanned before progress is reported
_CONTINUATIONS = bytes(range(0x80, 0xC0))
_NONZERO = bytes([0] + [255] * 255)  # a table for `translate`


@dataclass(frozen=True)
class Selection:
    """Which lines to read. The default is the whole file, exactly as it is."""

    offset: int = 0  # the first line, from 1
    limit: int = 0
    tail: int = 0
    skip_bytes: int = 0  # of the first line
    numbered: bool = False


WHOLE = Selection()


class TextFile:
    """An open file, seen as lines. `progress(bytes_scanned)` is called during scans and may raise to stop them.

    Attributes:
        encoding: What the file has been taken for, going by the parts that were read.
        is_damaged: Whether the text that was read had bytes that are not valid in it.
    """

    def __init__(self, fd: int, progress: Callable[[int], None], named: Named | None = None) -> None:
        self._fd = fd
        self._progress = progress
        self._named = named
        self._scanned = 0
        self._size = os.fstat(fd).st_size
        start = os.pread(fd, SAMPLE, 0)
        self.encoding = identify(start, named)
        self.is_damaged = False
        self._newline = line_break(start.decode(self.encoding.codec, "replace"))
        # A line break is one code unit of `_width` bytes. Of these, the one at `_lane` is `_mark` and the rest are 0.
        unit = self._newline.encode(self.encoding.codec)
        self._width = len(unit)
        self._mark = unit.strip(b"\0")
        self._lane = unit.index(self._mark)

    def check_encoding(self, most: int | None = None) -> None:
        """Settle `encoding` by the whole file, or by its first `most` bytes."""
        stop = self._size if most is None else min(most, self._size)
        start = 0
        while start < stop and self.encoding.basis == "valid":
            data = self._scan(start, start + CHUNK)
            data += self._rest_of_character(start + len(data))
            self.encoding = reconsider(self.encoding, data, self._named, final=True)
            start += max(len(data), CHUNK)

    def read(self, wanted: Selection, room: int) -> str:
        """The selected text in at most `room` bytes of UTF-8. If that cuts it, a last line says how to go on."""
        start, first, count = self._find_lines(wanted)
        skipped = wanted.skip_bytes - wanted.skip_bytes % self._width
        if skipped:
            position, breaks = self._forward(start, min(start + skipped, self._size), 1)
            if breaks or position >= self._size:
                raise ToolError(f"skipBytes {wanted.skip_bytes} is past the end of the first line. Leave it out.")
            start += skipped

        # Twice the room, because CRLF may shrink to LF: a window that stops short always overfills the result.
        stop = min(self._size, start + (2 * room + 8) * self._width)
        if count:
            stop, _ = self._forward(start, stop, count)
        data = os.pread(self._fd, stop - start, start)
        text = self._decode(data, final=stop == self._size, mid_line=skipped > 0)
        whole = self._render(text, wanted, first)
        if len(whole.encode()) <= room:
            self.is_damaged = is_damaged(text)
            return whole

        kept = self._fitting(text, wanted, first, max(room - _NOTE_ROOM, _LEAST_ROOM))
        self.is_damaged = is_damaged(kept)
        page = self._render(kept, wanted, first)
        if wanted == WHOLE:
            page = page.removesuffix("\n")
        return f"{page}\n{self._cut_notice(kept, wanted, first, count, skipped)}"

    def _find_lines(self, wanted: Selection) -> tuple[int, int, int]:
        """Where the selection starts, the number of its first line, and how many lines it has (0 for all the rest)."""
        if wanted.tail:
            start, count = self._back(wanted.tail)
            if not wanted.numbered:  # then the number is not shown, and not worth a scan of the whole file
                return start, 1, count
            _, passed = self._forward(0, start, lines=start)  # there cannot be more lines than bytes
            return start, passed + 1, count
        first = wanted.offset or 1
        start, passed = self._forward(0, self._size, first - 1)
        if first > 1 and start >= self._size:
            total = passed + 1 if self._ends_mid_line() else passed
            raise ToolError(f"offset {first} is past the end of the file, which has {total} lines.")
        return start, first, wanted.limit

    def _cut_notice(self, kept: str, wanted: Selection, first: int, count: int, skipped: int) -> str:
        lines = kept.count(self._newline)
        if wanted.tail:
            arguments = [f"tail={count - lines}"]
        else:
            arguments = [f"offset={first + lines}"]
            if count:
                arguments.append(f"limit={count - lines}")
        if not lines:
            given = len(kept.encode(self.encoding.codec, self.encoding.lossless))
            arguments.append(f"skipBytes={skipped + given}")
        if self._named and self.encoding.basis == "named":
            arguments.append(f"encoding={self._named.name}")
        where = "after a whole line" if lines else "inside a line"
        return f"[Cut {where} to fit the output limit. For the rest, call read_text_file with {', '.join(arguments)}.]"

    def _decode(self, data: bytes, *, final: bool, mid_line: bool) -> str:
        from_character = data.lstrip(_CONTINUATIONS) if mid_line else data
        self.encoding = reconsider(self.encoding, from_character, self._named, final=final)
        decoder = codecs.getincrementaldecoder(self.encoding.codec)(self.encoding.lossless)
        try:
            return decoder.decode(data, final=final and self._width == 1)
        except UnicodeError:
            raise undecodable(self.encoding) from None

    def _rest_of_character(self, position: int) -> bytes:
        """The UTF-8 continuation bytes here. A character cut in two would look like a legacy one."""
        following = os.pread(self._fd, 3, position)
        return following.removesuffix(following.lstrip(_CONTINUATIONS))

    def _render(self, text: str, wanted: Selection, first: int) -> str:
        text = displayable(text)
        if wanted == WHOLE or not text:
            return text
        text = text.replace("\r\n", "\n").replace(self._newline, "\n").removesuffix("\n")
        if wanted.numbered:
            return "\n".join(f"{number:6}\t{line}" for number, line in enumerate(text.split("\n"), first))
        return text

    def _fitting(self, text: str, wanted: Selection, first: int, room: int) -> str:
        """A start of `text` that fits once rendered: whole lines, unless the first is too long."""
        text = text[:room]
        while (size := len(self._render(text, wanted, first).encode())) > room:
            text = text[: len(text) * room // size]
        return text[: text.rfind(self._newline) + 1] or text

    def _scan(self, start: int, stop: int) -> bytes:
        self._scanned += stop - start
        if self._scanned > _QUIET_SCAN:
            self._progress(self._scanned)
        return os.pread(self._fd, stop - start, start)

    def _marks(self, start: int, stop: int) -> bytes:
        """One byte for each code unit in a range, equal to `_mark` exactly where the unit is a line break."""
        data = self._scan(start, stop)
        if self._width == 1:
            return data
        # A unit's other bytes become 0xFF unless they are 0, and all are ORed together. Doing that on one huge integer
        # for each lane keeps the loop out of the interpreter.
        units = len(data) // self._width
        merged = 0
        for lane in range(self._width):
            column = data[lane :: self._width][:units]
            merged |= int.from_bytes(column if lane == self._lane else column.translate(_NONZERO))
        return merged.to_bytes(units)

    def _ends_mid_line(self) -> bool:
        return self._size >= self._width and self._marks(self._size - self._width, self._size) != self._mark

    def _forward(self, start: int, stop: int, lines: int) -> tuple[int, int]:
        """The position after that many line breaks, or `stop`; and how many were passed."""
        passed = 0
        while passed < lines and start < stop:
            end = min(start + CHUNK, stop)
            marks = self._marks(start, end)
            found = marks.count(self._mark) if self._mark in marks else 0
            if passed + found >= lines:
                after = marks.split(self._mark, lines - passed)[-1]
                return start + (len(marks) - len(after)) * self._width, lines
            passed, start = passed + found, end
        return start, passed

    def _back(self, lines: int) -> tuple[int, int]:
        """Where the last so many lines start, and how many there are."""
        # The last unit belongs to the last line whether or not it is a line break.
        stop = self._size - self._size % self._width - self._width
        passed = 0
        while stop > 0:
            start = max(0, stop - CHUNK)
            marks = self._marks(start, stop)
            found = marks.count(self._mark) if self._mark in marks else 0
            if passed + found >= lines:
                before = marks.rsplit(self._mark, lines - passed)[0]
                return start + (len(before) + 1) * self._width, lines
            passed, stop = passed + found, start
        return 0, passed + 1
