"""What the supervisor of a running program tells its operator. There is no caller to hear it, so it goes to stderr."""

import os
from contextlib import suppress

from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import BadMessage
from safemcp.core.process.messages import Asking, Denied, Ready
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.sockets.addresses import Internet
from safemcp.core.text import printable


def say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"safemcp: {printable(text)}\n".encode(errors="backslashreplace"))


def print_denials(events: Channel) -> None:
    while True:
        with suppress(OSError, BadMessage):
            match events.receive(Asking, Denied):
                case Denied() as denied:
                    say(f"{denied.kind}: {denied.target}: {denied.message}")
                case Asking() as asking:  # the proxy has decided, and there is no log to wait for
                    with Channel(asking.answer.fd) as answer:
                        answer.send(Ready())
                case None:
                    return


class UnpublishedPorts:
    """A server that listens would otherwise say that it is up, and nobody could reach it."""

    def __init__(self, context: Context) -> None:
        self._names = context.sockets.names
        self._seen = 0
        self._told = set(context.plan.policy.commands.publish)

    def look(self) -> None:
        if len(self._names) == self._seen:
            return
        self._seen = len(self._names)
        newest = next(reversed(self._names.values()))
        if isinstance(newest, Internet) and newest.port not in self._told:
            self._told.add(newest.port)
            remedy = f"To open it at 127.0.0.1, give the policy commands=Commands(publish=[{newest.port}])."
            say(f"port {newest.port} is reachable only by this program and those that it starts. {remedy}")
