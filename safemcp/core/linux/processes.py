"""Descriptors for processes, and children that cannot slip away."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from safemcp.core.linux.constants import PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG
from safemcp.core.linux.privileges import prctl
from safemcp.core.linux.syscalls import libc, syscall

_WALL = 0x40000000  # __WALL: also a child that asked for no SIGCHLD
_EVERY_SIGNAL = b"\xff" * 128  # a sigset_t


def pidfd_open(pid: int) -> int:
    return syscall("pidfd_open", pid, 0)


def pidfd_getfd(pidfd: int, fd: int) -> int:
    return syscall("pidfd_getfd", pidfd, fd, 0)


def become_subreaper() -> None:
    """Orphans below this process become its children, and not init's."""
    prctl(PR_SET_CHILD_SUBREAPER, 1)


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WALL)
    except ChildProcessError:
        return False
    return True


def die_with_parent() -> None:
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def signals_held() -> Iterator[None]:
    """No signal interrupts this thread meanwhile, nor ever a thread that it starts meanwhile.

    `signal.pthread_sigmask` makes an object of each signal in a mask, which takes as long as a whole trapped call.
    """
    before = ctypes.create_string_buffer(len(_EVERY_SIGNAL))
    libc().sigprocmask(signal.SIG_BLOCK, _EVERY_SIGNAL, before)
    try:
        yield
    finally:
        libc().sigprocmask(signal.SIG_SETMASK, before, None)


def only_ancestors_may_trace() -> bool:
    """Whether Yama says so, as on Ubuntu. That also covers reading a process's memory."""
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope") as setting:
            return int(setting.read()) > 0
    except FileNotFoundError:
        return False


def erase_variable(name: str) -> None:
    """Unset it. The process was started with it in a block that /proc shows, so it is overwritten there first."""
    getenv = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
    if address := getenv(os.fsencode(name)):
        ctypes.memset(address, ord("*"), len(ctypes.string_at(address)))
    os.environ.pop(name, None)
