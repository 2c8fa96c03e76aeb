"""System calls by number, for those that safemcp itself never makes."""

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.syscall.restype = ctypes.c_long


def number(x86_64, aarch64):
    return x86_64 if os.uname().machine == "x86_64" else aarch64


def syscall(*args):
    result = _LIBC.syscall(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
