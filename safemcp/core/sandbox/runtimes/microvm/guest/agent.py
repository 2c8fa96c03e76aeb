"""The guest's first process: its end of the link. It starts a leader for each command, and otherwise only copies."""

import functools
import gc
import os
import resource
import signal
import socket
from contextlib import suppress
from typing import NoReturn

from safemcp.core.linux import mounts
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import decode
from safemcp.core.process.helper import start_helper
from safemcp.core.sandbox.runtimes.microvm.guest import leader, limits, network, root
from safemcp.core.sandbox.runtimes.microvm.link import Kind, Link
from safemcp.core.sandbox.runtimes.microvm.protocol import Offer, OpenCommand, OpenConnection

_MAX_FILES = 1 << 16


def main(port: int) -> NoReturn:
    root.build()
    limits.set_up()
    network.set_up()
    resource.setrlimit(resource.RLIMIT_NOFILE, (_MAX_FILES, _MAX_FILES))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the leaders
    gc.freeze()
    Agent(port).serve()


class Agent:
    def __init__(self, port: int) -> None:
        self.link = Link(port, self._hear)
        self._leaders: set[Channel] = set()
        self._offers: dict[str, tuple[Channel, int]] = {}

    def serve(self) -> NoReturn:
        self.link.send(Kind.PING)
        while True:
            self.link.step(None)

    def _hear(self, kind: Kind, number: int, payload: bytes) -> None:
        if kind is Kind.PING:
            return self.link.send(Kind.PING)
        request: object = decode(payload, (), [OpenCommand, OpenConnection])
        if not isinstance(request, OpenConnection):
            return self._start_leader(number)
        if request.key and request.key not in self._offers:  # it was made before the host was asked, but may be unread
            for channel in list(self._leaders):
                self._take_offers(channel)
        fd = self._offers.pop(request.key)[1] if request.key in self._offers else network.connect_to(request.port)
        if fd is not None:
            return self.link.add_socket(number, fd)
        self.link.send(Kind.STOP, number)
        return self.link.send(Kind.END, number)

    def _start_leader(self, number: int) -> None:
        theirs = []
        for offset in (0, 1):
            near, far = socket.socketpair()
            self.link.add_socket(number + offset, near.detach())
            theirs.append(far.detach())
        (far_stdin, stdin), (stdout, far_stdout), (stderr, far_stderr) = os.pipe(), os.pipe(), os.pipe()
        self.link.add(number + 2, sink=stdin)
        self.link.add(number + 3, source=stdout)
        self.link.add(number + 4, source=stderr)
        streams = leader.Streams(theirs[0], theirs[1], (far_stdin, far_stdout, far_stderr))
        with suppress(OSError):  # the bridge then sees its streams end
            fork = functools.partial(mounts.fork_into_namespaces, network=False)
            self.listen_to(start_helper(functools.partial(leader.lead, number, streams), fork=fork).channel)
        for fd in (*theirs, *streams.stdio):
            os.close(fd)

    def listen_to(self, channel: Channel) -> None:
        channel.socket.setblocking(False)
        self._leaders.add(channel)
        self.link.watch(channel.fileno(), lambda: self._take_offers(channel))

    def _take_offers(self, channel: Channel) -> None:
        """All that this leader has sent so far. When it has ended, those that are left are withdrawn."""
        with suppress(BlockingIOError):
            while offer := channel.receive(Offer):
                if offer.connection:
                    self._offers[offer.key] = channel, offer.connection.fd
                elif offer.key in self._offers:
                    os.close(self._offers.pop(offer.key)[1])
            for key in [key for key, (owner, _) in self._offers.items() if owner is channel]:
                os.close(self._offers.pop(key)[1])
            self._leaders.remove(channel)
            self.link.forget(channel.fileno())
            channel.close()
