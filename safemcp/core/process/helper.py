"""The one way to start a helper process: `start_helper`, which forks and gives both sides a channel."""

import importlib.util
import os
import pickle
import select
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from safemcp.core.linux.files import close_all_but, closing, memfd_create
from safemcp.core.linux.processes import pidfd_open
from safemcp.core.process.channel import Channel

Main = Callable[[Channel], object]

_PACKAGES = ("safemcp", "re2", "bracex", "pyseccomp", "h11", "dns", "idna", "psutil", "cryptography", "_cffi_backend")
_VARIABLES = ("LD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE")

# With -I -S and a path of our own making, since the working directory may be a hostile workspace with a module in it.
_BOOT = """
import pickle, sys
sys.path += pickle.load(sys.stdin.buffer)
from safemcp.core.process.channel import Channel
pickle.load(sys.stdin.buffer)(Channel(int(sys.argv[1])))
"""


class Helper(NamedTuple):
    pid: int
    channel: Channel

    def wait(self, timeout: float | None = None) -> int | None:
        """Its exit code. None if it runs on, or if the program has reaped it."""
        with suppress(ProcessLookupError, ChildProcessError):
            if timeout is None or _ends_within(self.pid, timeout):
                return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return None


def start_helper(main: Main, *, withhold: Iterable[int] = (), fork: Callable[[], int] | None = None) -> Helper:
    """Run `main(channel)` in a child, which ends when that returns. It should return when the channel closes.

    Args:
        main: What the child does. Wrap it in `in_new_interpreter` if it must not be a copy of this process.
        withhold: Our descriptors that the child must not have.
        fork: In place of `os.fork`.
    """
    pid, channel = fork_in_two(fork)
    if pid == 0:
        _run_child(main, channel, withhold)
    return Helper(pid, channel)


def fork_in_two(fork: Callable[[], int] | None = None) -> tuple[int, Channel]:
    """Returns in both processes: what the fork gave, and a channel to the other."""
    parents, childs = Channel.pair()
    try:
        # The warning is about locks that other threads hold. A child of a threaded process takes none.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = (fork or os.fork)()
    except BaseException:
        parents.close()
        childs.close()
        raise
    ours, theirs = (parents, childs) if pid else (childs, parents)
    theirs.close()
    return pid, ours


def fork_detached() -> int:
    """The new process is no child of ours, so a program that waits for its own never meets it. Its id is not known."""
    if pid := os.fork():
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
    elif os.fork():
        os._exit(0)
    return pid


def _run_child(main: Main, channel: Channel, withheld: Iterable[int]) -> NoReturn:
    status = 1
    try:
        blank(withheld)
        main(channel)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def blank(fds: Iterable[int], *, inheritable: bool = False) -> None:
    """Put /dev/null in their place. If we closed them, an object that holds the number could close its next owner."""
    with closing(os.open(os.devnull, os.O_RDWR)) as null:
        for fd in fds:
            os.dup2(null, fd, inheritable=inheritable)


def open_descriptors() -> list[int]:
    """Those above stderr."""
    listed = map(int, os.listdir("/proc/self/fd"))
    return [fd for fd in listed if fd > 2 and os.path.lexists(f"/proc/self/fd/{fd}")]  # not the listing's own


def in_new_interpreter(main: Main, keep: Sequence[int] = ()) -> Main:
    """Makes a helper run `main`, which is pickled, in a new Python. Only the descriptors in `keep` go along.

    That has one thread, little memory to copy when it forks, and none of this process's environment. It is in a session
    of its own, so that it outlives a Ctrl-C for long enough to clean up.
    """
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    homes = [os.path.dirname((spec.submodule_search_locations or [spec.origin or ""])[0]) for spec in specs]
    orders = pickle.dumps(list(dict.fromkeys(homes))) + pickle.dumps(main)
    environment = {name: os.environ[name] for name in _VARIABLES if name in os.environ}

    def replace_process(channel: Channel) -> NoReturn:
        os.setsid()
        os.chdir("/")
        text = memfd_create("orders")
        os.pwrite(text, orders, 0)
        os.dup2(text, 0)
        blank([1], inheritable=True)
        kept = [channel.fileno(), *keep]
        close_all_but(kept)
        for fd in (0, *kept):
            os.set_inheritable(fd, True)
        flags = ["-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}"]
        os.execve(sys.executable, [sys.executable, *flags, "-c", _BOOT, str(channel.fileno())], environment)

    return replace_process


def _ends_within(pid: int, seconds: float) -> bool:
    with closing(pidfd_open(pid)) as pidfd:
        poller = select.poll()
        poller.register(pidfd, select.POLLIN)
        return bool(poller.poll(seconds * 1000))
