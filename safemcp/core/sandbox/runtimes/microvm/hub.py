"""The host's end of the link. It joins the streams of each bridge to the guest, and watches that the guest answers.

It passes bytes on without reading them. The guest can open no stream, so it reaches only what a bridge has handed in.
"""

import os
import time
from contextlib import suppress

from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import BadMessage, encode
from safemcp.core.process.messages import Failed
from safemcp.core.sandbox.runtimes.microvm.link import Broken, Kind, Link
from safemcp.core.sandbox.runtimes.microvm.protocol import (
    STREAMS_OF_A_COMMAND,
    Begin,
    Join,
    OpenCommand,
    OpenConnection,
)
from safemcp.core.text import printable

BOOT_SECONDS = 180
_ANSWER_SECONDS = 30
_PING_SECONDS = 2
_CONSOLE_KEPT = 1 << 13
_CONSOLE_SHOWN = 600


class _Closed(Exception):
    """The sandbox has been."""


class Hub:
    def __init__(self, door: Channel, link: int, console: int) -> None:
        self._door = door
        self._link = Link(link, self._hear)
        self._console = console
        self._last_words = b""
        self._reports: dict[int, Channel] = {}  # by the number of the command's control stream
        self._next = 1
        self._booted = False
        self._asked: float | None = time.monotonic()  # when a ping was sent that has no answer yet
        self._answered = 0.0
        os.set_blocking(console, False)

    def serve(self) -> None:
        """Until the guest fails or the sandbox is closed."""
        self._link.watch(self._door.fileno(), self._admit)
        self._link.watch(self._console, self._read_console)
        try:
            self._admit()  # the one that a guest was started for: it must hear of a failure to boot
            while True:
                self._link.step(_PING_SECONDS if self._reports or self._asked else None, sending=self._booted)
                self._check()
        except Broken as broken:
            self._fail(str(broken))
        except OSError as error:  # as when no descriptor is left for another connection
            self._fail(f"the host cannot serve it ({error.strerror})")
        except _Closed:
            return

    def _admit(self) -> None:
        try:
            request = self._door.receive(Begin, Join)
        except BadMessage:
            raise Broken("too many of its streams are open") from None
        number = self._next
        if isinstance(request, Begin):
            self._next += STREAMS_OF_A_COMMAND
            self._reports[number] = Channel(request.report.fd)
            self._link.send(Kind.OPEN, number, encode(OpenCommand())[0])
            self._link.add_socket(number, request.control.fd)
            self._link.add_socket(number + 1, request.files.fd)
            self._link.add(number + 2, source=request.stdin.fd)
            self._link.add(number + 3, sink=request.stdout.fd)
            self._link.add(number + 4, sink=request.stderr.fd)
        elif isinstance(request, Join):
            self._next += 1
            self._link.send(Kind.OPEN, number, encode(OpenConnection(request.key, request.port))[0])
            self._link.add_socket(number, request.connection.fd)
        else:
            raise _Closed

    def _hear(self, kind: Kind, number: int, payload: bytes) -> None:
        if kind is not Kind.PING:
            raise Broken("it tried to open a stream")
        self._booted, self._asked, self._answered = True, None, time.monotonic()

    def _check(self) -> None:
        now = time.monotonic()
        patience = _ANSWER_SECONDS if self._booted else BOOT_SECONDS
        if self._asked and now - self._asked > patience:
            raise Broken(f"it has not answered for {patience} seconds")
        for number in [number for number in self._reports if number not in self._link]:
            self._reports.pop(number).close()
        if self._reports and not self._asked and now - self._answered >= _PING_SECONDS:
            self._link.send(Kind.PING)
            self._asked = now

    def _read_console(self) -> None:
        with suppress(BlockingIOError):
            if data := os.read(self._console, 1 << 16):
                self._last_words = (self._last_words + data)[-_CONSOLE_KEPT:]
            else:
                self._link.forget(self._console)

    def _fail(self, cause: str) -> None:
        self._read_console()
        # What follows a panic's first line is a dump of the stack.
        before, panic, after = self._last_words.decode(errors="replace").partition("Kernel panic")
        said = " ".join((before + panic + after.partition("\n")[0]).split())[-_CONSOLE_SHOWN:]
        reason = f"the microVM {'failed' if self._booted else 'did not boot'}: {cause}"
        reason += f". Its console said: {printable(said)}" if said else ""
        for report in self._reports.values():
            with suppress(OSError):
                report.send(Failed(f"{reason}. The next command gets a new one, with an empty /tmp."), wait=False)
