"""What a supervisor tells its command's caller, and the proxy, while the command runs."""

import collections
import errno
import socket
from contextlib import suppress
from dataclasses import replace

from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.messages import AnswerNames, Asking, Denied, Ready, Run, Serve
from safemcp.core.sandbox.runtimes.interface import Target

_MAX_DENIALS = 10_000
_MAX_REMEMBERED = 100_000
_PATIENCE_SECONDS = 120  # the caller may be saving a large file for undo


class CallerLink:
    def __init__(self, run: Run, events: Channel, proxy: Channel) -> None:
        self._run = run
        self._events = events
        self._proxy = proxy
        self._denied: set[Denied] = set()
        self._repeats: collections.Counter[Denied] = collections.Counter()
        self._announced: set[tuple[str, str]] = set()

    def to_proxy(
        self,
        connection: socket.socket,
        target: Target,
        *,
        listening: bool = False,
        answer: Channel | None = None,
        patient: bool = False,
    ) -> None:
        request = Serve(
            stream=Descriptor(connection.fileno()),
            listening=listening,
            target=target,
            hosts=self._run.order.hosts,
            events=self._run.events,
            report=True,
            answer=Descriptor(answer.fileno()) if answer else None,
            patient=patient,
        )
        self._send_to_proxy(request)

    def to_name_stub(self, stream: socket.socket) -> None:
        self._send_to_proxy(AnswerNames(Descriptor(stream.fileno()), self._run.order.hosts, self._run.events))

    def _send_to_proxy(self, request: Serve | AnswerNames) -> None:
        try:
            self._proxy.send(request)
        except OSError as error:
            raise OSError(error.errno, "the egress proxy has ended") from None

    def deny(self, denial: Denied) -> None:
        """The first time is told at once, and the others are counted for `send_repeats`."""
        if denial in self._denied:
            self._repeats[denial] += 1
        elif len(self._denied) < _MAX_DENIALS or denial.kind == "limit":
            self._denied.add(denial)
            self._tell(denial)

    def send_repeats(self) -> None:
        for denial, times in self._repeats.items():
            self._tell(replace(denial, times=times))
        self._repeats.clear()

    def _tell(self, denial: Denied) -> None:
        with suppress(OSError):
            self._events.send(denial)

    def announce(self, effect: str, path: str) -> None:
        """Returns once the caller has recorded the change, if it keeps any record. Raises OSError if it cannot."""
        if not self._run.order.announce or (effect, path) in self._announced:
            return
        answer, far = Channel.pair()
        with answer:
            with far:
                self._events.send(Asking(effect, path, Descriptor(far.fileno())))
            answer.socket.settimeout(_PATIENCE_SECONDS)
            if answer.receive(Ready) is None:
                raise PermissionError(errno.EACCES, "the change could not be recorded")
        if len(self._announced) >= _MAX_REMEMBERED:
            self._announced.clear()
        self._announced.add((effect, path))
