"""Ending a process that has calls in flight.

A call that is cut off leaves its temporary files behind, and one that is cancelled removes them as it unwinds. So a
process that is told to end cancels its calls and waits for them, but not for ever: a thread can ignore cancellation.
"""

import asyncio
import os
import signal
import threading
from collections.abc import Callable

UNWIND_SECONDS = 5.0


def exit_after_unwinding() -> None:
    """Set the deadline. It is kept by a thread, since a tool may be blocking the event loop."""
    deadline = threading.Timer(UNWIND_SECONDS, os._exit, [0])
    deadline.daemon = True
    deadline.start()


def handle_stop_signals(handler: Callable[..., object]) -> None:
    """A signal that is ignored, as SIGHUP is under nohup, stays ignored. Only the main thread can handle any."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)


def stop_on_signal(stop: Callable[[], object]) -> None:
    """`stop` will run on this event loop, and is to cancel the calls in flight."""
    loop = asyncio.get_running_loop()

    def handler(*details: object) -> None:
        handle_stop_signals(lambda *_: None)
        exit_after_unwinding()
        if not loop.is_closed():
            loop.call_soon_threadsafe(stop)

    handle_stop_signals(handler)
