"""What the processes of one sandbox must all remember, in a file that has no name and that no command can reach."""

import fcntl
import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from safemcp.core.linux.files import memfd_create

_KEY_SIZE = 24
_ENTRY = struct.Struct(f"={_KEY_SIZE}sq")
_FORGOTTEN = b"forgotten".ljust(_KEY_SIZE, b".")


class Ledger:
    """Facts, each with a number. Forked processes share it. Change it only while `alone`."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = memfd_create("ledger") if fd is None else fd

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """No other process of the sandbox is in such a block meanwhile."""
        fcntl.lockf(self.fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)

    def number(self, fact: str) -> int | None:
        entries = self._entries()
        position = entries.find(_key(fact))
        return None if position < 0 else int(_ENTRY.unpack_from(entries, position)[1])

    def recalls(self, fact: str) -> bool:
        return self.number(fact) is not None

    def remember(self, fact: str, number: int = 0) -> None:
        entries, key = self._entries(), _key(fact)
        position = next((found for found in map(entries.find, (key, _FORGOTTEN)) if found >= 0), len(entries))
        os.pwrite(self.fd, _ENTRY.pack(key, number), position)

    def forget(self, fact: str) -> None:
        if (position := self._entries().find(_key(fact))) >= 0:
            os.pwrite(self.fd, _FORGOTTEN, position)

    def _entries(self) -> bytes:
        return os.pread(self.fd, os.fstat(self.fd).st_size, 0)


def _key(fact: str) -> bytes:
    """A hash, so that a path in one fact cannot spell out another."""
    return hashlib.sha256(os.fsencode(fact)).digest()[:_KEY_SIZE]
