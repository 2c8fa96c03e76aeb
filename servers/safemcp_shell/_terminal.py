"""What a command wrote to its terminal, as plain text, read after read.

pyte keeps the screen. Each row remembers what was last told of it, so a read gives what is new: the rest of a line
that has grown, and the whole of one that was redrawn. A full-screen program is shown as its screen, when that changes.
"""

import functools
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

import pyte
from pyte.screens import Char, Margins, StaticDefaultDict
from wcwidth import wcwidth

_COLUMNS, _ROWS = 160, 50  # as the sandbox makes it
_ALTERNATE_SCREEN = {47, 1047, 1049}
_CPU_SECONDS = 0.5  # for the head of a flood, and as much again for its tail
_TAIL = 16 << 10
_SLICE = 512
_CUT = "\r\n[... cut ...]\r\n"

_STRING = r"[\]PX^_][^\a\x1b\n]{0,4096}"  # a title, a link, or the like
_CONTROL = r"\[[0-?]{0,256}[ -/]{0,8}"
_SEQUENCE = re.compile(
    rf"\x1b(?:{_CONTROL}[@-~]?|{_STRING}(?:\a|\x1b\\)?|[ -/]{{0,8}}[0-~]?)|[\x00-\x07\x0e-\x1f\x7f-\x9f]"
)
_UNFINISHED = re.compile(rf"\x1b(?:{_CONTROL}|{_STRING}\x1b?|[ -/]{{0,8}})\Z")
# Only what moves or erases text gets to pyte, which prints parts of the sequences that it does not know, or raises.
_UNDERSTOOD = re.compile(
    r"\x1b(?:[78DMc]|\([0B]|\[(?:\d{0,4}[@A-GLMPSTX`abde]|[012]?[JK]|\d{0,4}(?:;\d{0,4})?[Hfr]|[su]"
    r"|(?:4|\?47|\?104[79])[hl]))",
    re.ASCII,
)
_HOME_AND_ERASE = re.compile(r"\x1b\[(?:1;1)?H\x1b\[0?J")
_CUT_BY_SANDBOX = re.compile(r"\n(\[\.{3} \d+ bytes cut \.{3}\])\n")
_RUNS = re.compile(r"[ -~]{1,160}|.")

_cell = functools.lru_cache(1024)(Char)


class _Row(StaticDefaultDict[int, Char]):
    wrapped = False  # the line goes on in the next row
    told: str | None = None

    def __init__(self) -> None:
        super().__init__(_cell(" "))

    def text(self, at_least: int = 0) -> str:
        """Blanks at its end count only if it is wrapped, or before the column `at_least`."""
        cells = [self[x].data for x in range(max(min(max(self, default=-1) + 1, _COLUMNS), at_least))]
        return "".join(cells) if self.wrapped else "".join(cells[:at_least]) + "".join(cells[at_least:]).rstrip(" ")


def _lines(rows: list[_Row]) -> Iterator[list[_Row]]:
    start = 0
    for end, row in enumerate(rows, 1):
        if not row.wrapped or end == len(rows):
            yield rows[start:end]
            start = end


class _Screen(pyte.Screen):
    """A screen that loses nothing by scrolling or by being cleared."""

    buffer: dict[int, _Row]  # type: ignore[assignment]

    def __init__(self) -> None:
        self._news: list[str] = []
        self._scrolled: list[_Row] = []
        self._open: _Row | None = None  # where the text that was told ends, if not with a newline
        self._main: dict[int, _Row] | None = None  # while a full-screen program has the alternate screen
        self._frame = ""
        self._saved = self._main_cursor = (0, 0)
        self._last = " "
        super().__init__(_COLUMNS, _ROWS)
        self.buffer = defaultdict(_Row)

    def take(self) -> str:
        self._tell()
        news, self._news = self._news, []
        return "".join(news)

    def _tell(self) -> None:
        if self._main is not None:
            frame = "\n".join(self.buffer[y].text().rstrip() for y in range(_ROWS)).strip("\n")
            if frame and frame != self._frame:
                self._end_line()
                self._news.append(frame + "\n")
            self._frame = frame
            return
        bottom = max([self.cursor.y, *(y for y, row in self.buffer.items() if row.text())])
        lines = list(_lines([*self._scrolled, *(self.buffer[y] for y in range(bottom + 1))]))
        self._scrolled.clear()
        for line in lines:
            self._tell_line(line, is_last=line is lines[-1])

    def _tell_line(self, line: list[_Row], *, is_last: bool) -> None:
        current = self.buffer[self.cursor.y]
        texts = [row.text(self.cursor.x if row is current else 0) for row in line]
        text, told = "".join(texts), "".join(row.told or "" for row in line)
        unfinished = is_last and any(row is current for row in line)
        is_new = line[0].told is None
        if unfinished and is_new and not text:
            return
        for row, own in zip(line, texts, strict=True):
            row.told = own

        if any(row is self._open for row in line) and text.ljust(len(told)).startswith(told):
            self._news.append(text[len(told) :])
            line[-1].told = told[sum(map(len, texts[:-1])) :] if len(told) > len(text) else texts[-1]
        elif is_new or (text.strip() and text.rstrip() != told.rstrip()):
            self._end_line()
            self._news.append(text)
        else:
            return
        self._open = line[-1]
        if not unfinished:
            self._end_line()

    def _end_line(self) -> None:
        if self._open is not None:
            self._news.append("\n")
        self._open = None

    def draw(self, data: str) -> None:
        """pyte's own does not note where a line wraps, drops what follows a joiner, and takes a character at a time."""
        for run in _RUNS.findall(data.translate(self.g0_charset)):
            width = wcwidth(run[0])
            if width == 1:
                self._last = run[-1]
                fits = _COLUMNS - self.cursor.x
                self._put(list(run[:fits]))
                self._put(list(run[fits:]))
            elif width == 2:
                self._put([run, ""])
            elif width == 0:
                row, x = self.buffer[self.cursor.y], max(self.cursor.x - 1, 0)
                row[x] = _cell((row[x].data + run)[:32])

    def _put(self, cells: list[str]) -> None:
        if self.cursor.x + len(cells) > _COLUMNS:
            self.buffer[self.cursor.y].wrapped = True
            self.carriage_return()
            self.index()
        if cells and pyte.modes.IRM in self.mode:
            self.insert_characters(len(cells))
        self.buffer[self.cursor.y].update(enumerate(map(_cell, cells), self.cursor.x))
        self.cursor.x += len(cells)

    def repeat(self, count: int) -> None:
        self.draw(self._last * min(count or 1, _COLUMNS))

    def tab(self) -> None:
        if self.cursor.x < _COLUMNS - 1:
            super().tab()
        else:  # the next character would take the place of the last
            self.draw(" ")

    @property
    def _region(self) -> Margins:
        return self.margins or Margins(0, _ROWS - 1)

    def index(self) -> None:
        if self.cursor.y == self._region.bottom and self._main is None:
            self._scrolled.append(self.buffer[self._region.top])
        super().index()

    def scroll_up(self, count: int) -> None:
        y, self.cursor.y = self.cursor.y, self._region.bottom
        for _ in range(min(count or 1, _ROWS)):
            self.index()
        self.cursor.y = y

    def scroll_down(self, count: int) -> None:
        y, self.cursor.y = self.cursor.y, self._region.top
        for _ in range(min(count or 1, _ROWS)):
            self.reverse_index()
        self.cursor.y = y

    def delete_lines(self, count: int | None = None) -> None:
        for y in range(_ROWS):  # pyte does not move up a row that was never used
            self.buffer.setdefault(y, _Row())
        super().delete_lines(count)

    def erase_in_line(self, how: int = 0, private: bool = False) -> None:
        super().erase_in_line(how)
        if how != 1:
            self.buffer[self.cursor.y].wrapped = False

    def erase_in_display(self, how: int = 0, *args: Any, **kwargs: Any) -> None:
        if how == 2:
            self._clear()
            return
        super().erase_in_display(how)
        for y in range(self.cursor.y + 1, _ROWS) if how == 0 else range(self.cursor.y):
            self.buffer[y].wrapped = False

    def _clear(self) -> None:
        if self._main is None and (self._scrolled or any(self.buffer.values())):
            self._tell()
            self._end_line()
        self.buffer.clear()

    def reset(self) -> None:
        self._clear()
        super().reset()

    def save_cursor(self, *unused: int) -> None:
        self._saved = self.cursor.x, self.cursor.y

    def restore_cursor(self, *unused: int) -> None:
        self.cursor.x, self.cursor.y = self._saved

    def set_mode(self, *modes: int, **kwargs: Any) -> None:
        if _ALTERNATE_SCREEN.isdisjoint(modes):
            super().set_mode(*modes)
        elif self._main is None:
            self._tell()
            self._main, self.buffer = self.buffer, defaultdict(_Row)
            self._main_cursor, self._frame = (self.cursor.x, self.cursor.y), ""

    def reset_mode(self, *modes: int, **kwargs: Any) -> None:
        if _ALTERNATE_SCREEN.isdisjoint(modes):
            super().reset_mode(*modes)
        elif self._main is not None:
            self._tell()
            self.buffer, self._main = self._main, None
            self.cursor.x, self.cursor.y = self._main_cursor


class _Parser(pyte.Stream):
    csi: ClassVar[dict[str, str]] = pyte.Stream.csi | {  # type: ignore[misc]
        "S": "scroll_up",
        "T": "scroll_down",
        "`": "cursor_to_column",
        "b": "repeat",
        "s": "save_cursor",
        "u": "restore_cursor",
    }


def _understood(text: str) -> str:
    text = _CUT_BY_SANDBOX.sub(r"\r\n\1\r\n", text)
    text = _SEQUENCE.sub(lambda found: found[0] if _UNDERSTOOD.fullmatch(found[0]) else "", text)
    return _HOME_AND_ERASE.sub("\x1b[2J\x1b[H", text)  # the other way to clear the screen


class Terminal:
    """`cut` says whether the last `render` left out part of a flood."""

    def __init__(self) -> None:
        self.cut = False
        self._screen = _Screen()
        self._parser = _Parser(self._screen)
        self._parser.use_utf8 = False  # or it would not switch to the characters that draw boxes
        self._unfinished = ""

    def render(self, output: str) -> str:
        """What is new on the screen after this output. A sequence that is still arriving waits for the next."""
        output = self._unfinished + output
        found = _UNFINISHED.search(output)
        end = found.start() if found else len(output)
        output, self._unfinished = _understood(output[:end]), output[end:]

        self.cut = False
        rest = self._feed(output)
        rest = self._feed(self._end_of(rest, _TAIL))
        self._parser.feed(self._end_of(rest, _SLICE))  # the last lines matter most, however slow the machine is
        return self._screen.take()

    def _end_of(self, output: str, size: int) -> str:
        if len(output) <= size:
            return output
        self.cut = True
        # The cut may break a sequence at either side: CAN ends the one, and a fresh line avoids the other.
        tail = output[-size:]
        return "\x18" + _CUT + tail[tail.find("\n") + 1 :]

    def _feed(self, output: str) -> str:
        """Returns what there was no time for. Other calls wait meanwhile."""
        deadline = time.thread_time() + _CPU_SECONDS
        for at in range(0, len(output), _SLICE):
            if time.thread_time() > deadline:
                return output[at:]
            self._parser.feed(output[at : at + _SLICE])
        return ""
