"""A descriptor that one thread may close while others use it.

The kernel gives a closed descriptor's number to whatever is opened next, so a thread that still held the number would
work in some other directory. Each use is therefore counted, and whoever leaves last closes it, as in Go's `os.Root`.

There is no lock, since this is on the path of every call and a finalizer may close at any point. A user first counts
itself and then looks at `_closing`; `close` first sets `_closing` and then looks at the count. So at least one of the
two sees the other. The counts are lists because `append` and `pop` are atomic, and `+=` is not.
"""

import os


class SharedDescriptor:
    __slots__ = ("_closing", "_fd", "_unclosed", "_uses")

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._uses: list[None] = []
        self._closing = False
        self._unclosed = [fd]

    def acquire(self) -> int | None:
        """The number, which stays valid until `release`. After `close` it is None, and there is nothing to release."""
        self._uses.append(None)
        if self._closing:
            self.release()
            return None
        return self._fd

    def release(self) -> None:
        self._uses.pop()
        if self._closing:
            self._close_if_unused()

    def close(self) -> None:
        self._closing = True
        self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self._uses:
            return
        try:
            fd = self._unclosed.pop()
        except IndexError:
            return  # another thread has closed it
        os.close(fd)
