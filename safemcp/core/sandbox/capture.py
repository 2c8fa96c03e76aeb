"""Bounded capture. The start of long output says what ran and the end says how it went, so both are kept."""

_MARK = b"\n[... %d bytes cut ...]\n"


class Capture:
    def __init__(self, limit: int) -> None:
        self._half = limit // 2 + 1
        self._head = bytearray()
        self._tail = bytearray()
        self.size = 0

    def add(self, data: bytes) -> None:
        self.size += len(data)
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[max(room, len(data) - self._half) :]
        del self._tail[: -self._half]

    def take(self, limit: int) -> bytes:
        """All that was added since the last time, in at most `limit` bytes."""
        kept, size = bytes(self._head + self._tail), self.size
        self._head, self._tail, self.size = bytearray(), bytearray(), 0
        if size <= limit:
            return kept
        half = max(limit - len(_MARK % size), 0) // 2
        return kept[:half] + _MARK % (size - 2 * half) + kept[len(kept) - half :]


def take_both(out: Capture, err: Capture, limit: int) -> tuple[bytes, bytes, bool]:
    """Each stream gets half of the limit, and whatever the other leaves."""
    cut = out.size + err.size > limit
    for_err = min(err.size, max(limit // 2, limit - out.size))
    return out.take(limit - for_err), err.take(for_err), cut
