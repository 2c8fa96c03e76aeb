"""inotify: being told of changes in directories."""

import ctypes
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from safemcp.core.linux.constants import FIONREAD
from safemcp.core.linux.files import ioctl
from safemcp.core.linux.syscalls import syscall

IN_MODIFY = 0x2
IN_ATTRIB = 0x4
IN_CLOSE_WRITE = 0x8
IN_MOVED_FROM = 0x40
IN_MOVED_TO = 0x80
IN_CREATE = 0x100
IN_DELETE = 0x200
IN_Q_OVERFLOW = 0x4000
IN_IGNORED = 0x8000
IN_ONLYDIR = 0x01000000
IN_DONT_FOLLOW = 0x02000000
IN_MASK_ADD = 0x20000000
IN_ISDIR = 0x40000000

_HEADER = struct.Struct("=iIII")  # watch, mask, cookie, the name's length


class Event(NamedTuple):
    watch: int
    mask: int
    name: str  # empty if it is about the watched file itself


def start() -> int:
    return syscall("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)


def add_watch(fd: int, path: str, mask: int) -> int:
    return syscall("inotify_add_watch", fd, os.fsencode(path), mask)


def remove_watch(fd: int, watch: int) -> None:
    syscall("inotify_rm_watch", fd, watch)


def queued_events(fd: int) -> Iterator[Event]:
    """Only those queued by now, so that a busy writer cannot keep the reader here for ever."""
    queued = ctypes.c_int()
    ioctl(fd, FIONREAD, ctypes.byref(queued))
    data = os.read(fd, queued.value) if queued.value else b""
    start = 0
    while start < len(data):
        watch, mask, _, length = _HEADER.unpack_from(data, start)
        start += _HEADER.size
        yield Event(watch, mask, os.fsdecode(data[start : start + length].rstrip(b"\0")))
        start += length
