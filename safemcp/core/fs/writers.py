"""The file objects that `Root.open` gives for writing."""

import codecs
import io
import threading
from collections.abc import Callable
from contextlib import suppress


def continuing(encoding: str, start: bytes) -> str:
    """The encoding for text added to a file that begins with `start`: its byte order, and no second mark."""
    name = codecs.lookup(encoding).name
    if not start:
        return encoding
    if name in ("utf-16", "utf-32"):
        big_endian = start.startswith("\ufeff".encode(f"{name}-be"))
        return f"{name}-be" if big_endian else f"{name}-le"
    if name == "utf-8-sig":
        return "utf-8"
    return encoding


class AtomicWriter(io.BufferedWriter):
    """`close` publishes the file. An exception in its `with` block, a failed write or dropping it unclosed does not."""

    def __init__(self, fd: int, commit: Callable[[], None], release: Callable[[], None]) -> None:
        super().__init__(io.FileIO(fd, "w", closefd=False))
        self._closing = threading.Lock()
        self._commit = commit
        self._release = release
        self.abandoned = False

    def write(self, data: bytes, /) -> int:  # type: ignore[override]
        try:
            return super().write(data)
        except OSError:
            self.abandoned = True
            raise

    def close(self) -> None:
        # Or a second thread could release the descriptors while the first still publishes through them.
        with self._closing:
            if self.closed:
                return
            try:
                super().close()
                if not self.abandoned:
                    self._commit()
            finally:
                self._release()

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is not None:
            self.abandoned = True
        self.close()

    def __del__(self) -> None:
        self.abandoned = True
        super().__del__()


class AtomicTextWriter(io.TextIOWrapper):
    buffer: AtomicWriter

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is not None:
            self.buffer.abandoned = True
        self.close()

    def __del__(self) -> None:
        with suppress(ValueError, AttributeError):  # it never got its buffer
            self.buffer.abandoned = True
        super().__del__()
