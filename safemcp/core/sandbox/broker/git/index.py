"""The entries of git's index, versions 2 to 4, read as git reads them. No I/O happens here."""

import hashlib
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = struct.Struct("!4sII")  # signature, version, entries
_FLAGS = struct.Struct("!H")
_STAT = struct.Struct("!10I")  # ctime and mtime, each with its nanoseconds; device, inode, mode, uid, gid, size
_MODE_FIELD = 6
_WORD = 1 << 32
_MAX_PATH = 4096
_EXTENDED = 0x4000  # a second word of flags follows
_SKIP_WORKTREE = 0x4000  # in that word
_NAME_LENGTH = 0x0FFF
HASHES = {20: "sha1", 32: "sha256"}


class Entry(NamedTuple):
    path: bytes
    id: bytes
    skipped: bool
    start: int
    end: int


class Mark(NamedTuple):
    """What an entry is to say of its file."""

    skipped: bool
    status: os.stat_result | None


def entries(content: bytes, hash_size: int) -> Iterator[Entry]:
    """Raises ValueError for what is not an index."""
    try:
        signature, version, count = _HEADER.unpack_from(content)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise ValueError("it is not an index")
        start, path = _HEADER.size, b""
        for _ in range(count):
            flags_at = start + _STAT.size + hash_size
            [flags] = _FLAGS.unpack_from(content, flags_at)
            [more_flags] = _FLAGS.unpack_from(content, flags_at + 2) if flags & _EXTENDED else [0]
            at = flags_at + (4 if flags & _EXTENDED else 2)
            kept = b""
            if version == 4:  # each path says how much of the one before it to drop
                dropped, at = _varint(content, at)
                kept = path[: max(len(path) - dropped, 0)]
            nul = content.index(b"\0", at)
            path = kept + content[at:nul]
            # Git goes by the flags, and we by the NUL.
            if len(path) > _MAX_PATH or flags & _NAME_LENGTH != min(len(path), _NAME_LENGTH):
                raise ValueError("a path is too long, or its length is wrong")
            end = nul + 1 if version == 4 else start + (nul - start + 8) // 8 * 8
            yield Entry(path, content[flags_at - hash_size : flags_at], bool(more_flags & _SKIP_WORKTREE), start, end)
            start = end
    except (struct.error, IndexError):
        raise ValueError("it is cut short") from None


def _varint(content: bytes, at: int) -> tuple[int, int]:
    value = content[at] & 0x7F
    while content[at] & 0x80:
        at += 1
        value = (value + 1) << 7 | content[at] & 0x7F
        if value >> 32:
            raise ValueError("a number is too large")
    return value, at + 1


def describes(content: bytes, entry: Entry, status: os.stat_result) -> bool:
    """Whether the file is as git last saw it, to the nanosecond."""
    recorded = content[entry.start : entry.start + _STAT.size]
    return recorded == _packed(status, _STAT.unpack(recorded)[_MODE_FIELD])


def with_marks(content: bytes, hash_size: int, marks: dict[Entry, Mark]) -> bytes:
    """The same index, but for these entries, which are in order."""
    signature, version, count = _HEADER.unpack_from(content)
    changed = bytearray(_HEADER.pack(signature, max(version, 3), count))  # version 2 has no second word of flags
    copied = _HEADER.size
    for entry, mark in marks.items():
        changed += content[copied : entry.start]
        changed += _entry_with(content[entry.start : entry.end], hash_size, mark, padded=version != 4)
        copied = entry.end
    changed += content[copied:-hash_size]
    unhashed = not any(content[-hash_size:])  # as index.skipHash leaves it
    return bytes(changed) + (bytes(hash_size) if unhashed else hashlib.new(HASHES[hash_size], changed).digest())


def _entry_with(entry: bytes, hash_size: int, mark: Mark, *, padded: bool) -> bytes:
    flags_at = _STAT.size + hash_size
    [flags] = _FLAGS.unpack_from(entry, flags_at)
    [more_flags] = _FLAGS.unpack_from(entry, flags_at + 2) if flags & _EXTENDED else [0]
    path = entry[flags_at + (4 if flags & _EXTENDED else 2) :]
    more_flags = more_flags | _SKIP_WORKTREE if mark.skipped else more_flags & ~_SKIP_WORKTREE
    status = _packed(mark.status, _STAT.unpack_from(entry)[_MODE_FIELD])
    head = status + entry[_STAT.size : flags_at] + _FLAGS.pack(flags | _EXTENDED) + _FLAGS.pack(more_flags)
    if not padded:
        return head + path
    unpadded = head + path.rstrip(b"\0")
    return unpadded + bytes(8 - len(unpadded) % 8)


def _packed(status: os.stat_result | None, mode: int) -> bytes:
    if status is None:
        return _STAT.pack(0, 0, 0, 0, 0, 0, mode, 0, 0, 0)
    times = (*divmod(status.st_ctime_ns, 10**9), *divmod(status.st_mtime_ns, 10**9))
    fields = (*times, status.st_dev, status.st_ino, mode, status.st_uid, status.st_gid, status.st_size)
    return _STAT.pack(*(field % _WORD for field in fields))
