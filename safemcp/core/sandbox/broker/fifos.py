"""Opening a FIFO. Its other end may be opened by a later call of the same command, so a thread does the waiting."""

import errno
import os
import signal
import threading
from collections.abc import Callable

from safemcp.core.linux.files import open_until_signalled
from safemcp.core.linux.traps import Trap

_MAX_WAITING = 64
_LOOK_EVERY_SECONDS = 0.01

_waiting = threading.BoundedSemaphore(_MAX_WAITING)


def open_later(trap: Trap, fifo: int, flags: int, hand_over: Callable[[int], None]) -> None:
    """It takes over `fifo`, which is an O_PATH descriptor."""

    def wait() -> None:
        try:
            while (fd := _open_unless_woken(fifo, flags)) is None:
                trap.confirm()
            hand_over(fd)
        except OSError as error:
            trap.fail(error.errno or errno.EIO)
        finally:
            done.set()
            finished.wait()  # a thread that has ended must not be signalled

    def watch() -> None:
        """If the caller is killed, our open must end too, or the next to open the other end would be paired with us."""
        waiter = threading.Thread(target=wait, daemon=True)
        waiter.start()
        while not done.wait(_LOOK_EVERY_SECONDS):
            try:
                trap.confirm()
            except OSError:
                signal.pthread_kill(waiter.ident or 0, signal.SIGCHLD)  # which the supervisor handles
        finished.set()
        os.close(fifo)
        _waiting.release()

    if not _waiting.acquire(blocking=False):
        os.close(fifo)
        raise OSError(errno.ENFILE, os.strerror(errno.ENFILE))
    done, finished = threading.Event(), threading.Event()
    threading.Thread(target=watch, daemon=True).start()


def _open_unless_woken(fifo: int, flags: int) -> int | None:
    """The thread was started with every signal held, and only this may be interrupted."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    try:
        return open_until_signalled(f"/proc/self/fd/{fifo}", flags & ~(os.O_CREAT | os.O_NOFOLLOW))
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
