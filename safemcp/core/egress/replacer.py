"""Replacing printable words in a stream, however it is cut into pieces."""

import re
from collections.abc import Mapping

_PRINTABLE = bytes(range(0x20, 0x7F))


class Replacer:
    """It holds back the end of an unfinished line, so a stream of lines or events is not delayed.

    How much it holds depends on the length of the words, never on their letters. Otherwise a reader could learn a
    secret letter by letter, from where the answers to its guesses are cut.
    """

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._replacements = {old: new for old, new in replacements.items() if old}
        longest_first = sorted(self._replacements, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)))
        self._longest = max(map(len, longest_first), default=0)
        self._held = b""

    def __bool__(self) -> bool:
        return bool(self._replacements)

    def whole(self, data: bytes) -> bytes:
        """For data that is complete in itself. It leaves the stream alone."""
        if not self._occurs_in(data):
            return data
        return self._pattern.sub(lambda found: self._replacements[found[0]], data)

    def feed(self, piece: bytes) -> bytes:
        """What can be passed on now."""
        if not self._replacements:
            return piece
        data = self._held + piece
        ending = data[max(len(data) - self._longest + 1, 0) :]
        decided = len(data) - len(ending) + len(ending.rstrip(_PRINTABLE))  # a word that starts before here is complete
        parts = []
        done = 0
        for found in self._pattern.finditer(data) if self._occurs_in(data) else ():
            if found.start() >= decided:
                break
            parts += [data[done : found.start()], self._replacements[found[0]]]
            done = found.end()
        self._held = data[max(done, decided) :]
        return b"".join([*parts, data[done:decided]])

    def finish(self) -> bytes:
        """What was held back, now that the stream has ended."""
        rest, self._held = self._held, b""
        return self.whole(rest)

    def _occurs_in(self, data: bytes) -> bool:
        """Many times quicker than the pattern."""
        return any(old in data for old in self._replacements)
