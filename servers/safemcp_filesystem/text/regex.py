"""A caller's regular expression, matched in steps that are short enough to cancel between.

RE2 cannot be interrupted, and at worst takes the size of its program times that of the text. So the larger the
program, the less text it is given at a time.
"""

import re
import threading
from collections.abc import Callable
from typing import Any

import re2

from safemcp import ToolError
from safemcp_filesystem.text.accents import normalized

MAX_WINDOW = 256 * 1024
MAX_REACH = 64 * 1024
_MAX_PATTERN = 4096
_MAX_PROGRAM = 10_000
_MAX_WORK = 110_000_000  # instructions times bytes in one step: about half a second at worst

_compiling = threading.Lock()


class Pattern:
    """Matches within the lines of UTF-8 text.

    Attributes:
        window: A line of up to so many bytes is searched whole, and a longer one in pieces.
        reach: The pieces overlap by so many bytes, so only a longer match can be missed.
        searched_in_pieces: Whether that has happened.
    """

    def __init__(self, pattern: str, *, literal: bool, ignore_case: bool, checkpoint: Callable[[], None]) -> None:
        regex = _compile(pattern, literal, ignore_case)
        self._search = regex.search
        self._checkpoint = checkpoint
        # Plain text has no loops, so no more of its instructions are live at once than it has characters.
        cost = len(pattern) if literal else regex.programsize
        self.window = min(_MAX_WORK // cost, MAX_WINDOW)
        self.reach = min(self.window * 5 // 6, MAX_REACH)
        self.searched_in_pieces = False

    def may_occur_in(self, data: bytes) -> bool:
        """False only if it is certain, so not once a line has been searched in pieces."""
        if len(data) <= self.window:  # the usual case, and most of a search's time
            return self._search(data) is not None
        return self.find(data, 0, len(data)) is not None or self.searched_in_pieces

    def find(self, data: bytes, start: int, end: int) -> int | None:
        """Where the first match in this range starts.

        RE2 sees the bytes on both sides of a range, so ^, $ and \\b do not take its edge for a line's.
        """
        while True:
            self._checkpoint()
            stop = min(end, start + self.window)
            if found := self._search(data, start, stop):
                return int(found.start())
            if stop == end:
                return None
            if (line_end := data.rfind(b"\n", start, stop + 1)) >= 0:
                start = line_end + 1
            else:
                start = stop - self.reach
                self.searched_in_pieces = True


def _compile(pattern: str, literal: bool, ignore_case: bool) -> Any:
    if not 0 < len(pattern) <= _MAX_PATTERN:
        raise ToolError(f"The pattern must have 1 to {_MAX_PATTERN} characters. To match every line, use ^.")
    # \C would cross lines, and \A and \z would mean the ends of a block.
    escapes = set() if literal else set(re.findall(r"\\.", pattern))
    if "\n" in pattern or escapes & {r"\A", r"\z", r"\C"}:
        raise ToolError(r"Lines are matched one by one, so a pattern cannot hold a newline, \A, \z or \C. Use ^ and $.")
    options = re2.Options()
    options.case_sensitive = not ignore_case
    options.never_nl = options.never_capture = True
    options.log_errors = False
    source = normalized("NFC", pattern).encode(errors="replace")
    try:
        regex = _unshared(re2.escape(source) if literal else b"(?m)" + source, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").replace("(?m)", "", 1)
        raise ToolError(
            f"Invalid regular expression: {reason}\n"
            "The syntax is RE2's, without lookaround or backreferences. For plain text, set literal=true."
        ) from None
    if regex.programsize > _MAX_PROGRAM and not literal:
        raise ToolError("The regular expression is too complex. Use smaller repeat counts or fewer alternatives.")
    return regex


def _unshared(source: bytes, options: Any) -> Any:
    """Kept out of re2's cache. A regex has locks, and a worker forked while another search holds one would hang."""
    with _compiling:
        regex = re2.compile(source, options)
        re2.purge()
    return regex
