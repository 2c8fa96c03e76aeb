"""The wire format of 9P2000.L, in which the guest's kernel asks for files. No I/O happens here."""

import os
import struct
from typing import Any

MAX_MESSAGE = 1 << 17
HEADER = struct.Struct("<IBH")  # the length with this header, the type, a tag that the reply repeats
VERSION = "9P2000.L"
ERROR = 7  # any other reply has its request's type, plus one

# Each request: its name, and its fields as `struct` has them. `s` is a text, and `d` the data at the end.
REQUESTS = {
    8: ("statfs", "I"),
    12: ("open", "II"),
    14: ("create", "IsIII"),
    16: ("symlink", "IssI"),
    18: ("mknod", "IsIIII"),
    22: ("readlink", "I"),
    24: ("getattr", "IQ"),
    26: ("setattr", "IIIIIQqQqQ"),
    40: ("readdir", "IQI"),
    50: ("fsync", "I"),
    52: ("lock", "IBIQQI"),
    54: ("getlock", "IBQQ"),
    70: ("link", "IIs"),
    72: ("mkdir", "IsII"),
    74: ("renameat", "IsIs"),
    76: ("unlinkat", "IsI"),
    100: ("version", "Is"),
    104: ("attach", "I"),
    108: ("flush", ""),
    110: ("walk", "IIHd"),
    116: ("read", "IQI"),
    118: ("write", "IQId"),
    120: ("clunk", "I"),
}

QID = struct.Struct("<B4xQ")  # the file's type, and a number that only it has
QID_DIRECTORY, QID_LINK = 0x80, 0x02
ATTRIBUTES = struct.Struct("<Q13sIIIQQQQQqQqQqQ32x")
BASIC_ATTRIBUTES = 0x7FF
STATFS = struct.Struct("<IIQQQQQ8xI")
MAGIC = 0x01021997
SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME = 0x1, 0x2, 0x4, 0x8, 0x10, 0x20
ATIME_GIVEN, MTIME_GIVEN = 0x80, 0x100
LOCK_WAITS = 0x1
LOCK_TAKEN, LOCK_BLOCKED = b"\0", b"\1"

_LENGTH = struct.Struct("<H")
_NUMBERS = {code: struct.Struct(f"<{code}") for code in "BHIQq"}


def unpack(fields: str, body: bytes) -> list[Any]:
    """Raises struct.error if `body` is too short."""
    values: list[Any] = []
    at = 0
    for code in fields:
        if code == "d":
            values.append(body[at:])
        elif code == "s":
            [length] = _LENGTH.unpack_from(body, at)
            values.append(os.fsdecode(struct.unpack_from(f"{length}s", body, at + _LENGTH.size)[0]))
            at += _LENGTH.size + length
        else:
            values += _NUMBERS[code].unpack_from(body, at)
            at += _NUMBERS[code].size
    return values


def text(value: str) -> bytes:
    data = os.fsencode(value)
    return _LENGTH.pack(len(data)) + data


def number(value: int, code: str = "I") -> bytes:
    return _NUMBERS[code].pack(value)


def counted(data: bytes) -> bytes:
    return number(len(data)) + data
