"""What host and guest say to each other, and where things are in the guest."""

import socket
import threading
from typing import Self

from safemcp.core.process.encoding import BadMessage, Descriptor, M, decode, encode, message
from safemcp.core.process.messages import Order

# Empty directories of the guest's root.
TEMP = "/run/safemcp/tmp"
STAGING = "/run/safemcp/staging"
RESOLVER = "/etc/resolv.conf"

# A command has this many streams, with consecutive numbers: control, files, stdin, stdout and stderr.
STREAMS_OF_A_COMMAND = 5

_CHUNK = 1 << 16


# To the hub, from a bridge or the launcher.


@message
class Begin:
    """A command's streams. If the guest fails, `Failed` is sent on the channel `report`."""

    control: Descriptor
    files: Descriptor
    stdin: Descriptor
    stdout: Descriptor
    stderr: Descriptor
    report: Descriptor


@message
class Join:
    """A connection, to be joined to one in the guest: that which was offered under `key`, or else one to `port`."""

    connection: Descriptor
    key: str = ""
    port: int = 0


# From the hub to the agent, to open streams. The guest can open none.


@message
class OpenCommand:
    pass


@message
class OpenConnection:
    key: str
    port: int


# On a command's control stream, to the guest. `Signal` goes there too.


@message
class Start:
    """The file server's root has one entry for each of `places`, named by its position."""

    order: Order
    tty: bool
    places: tuple[str, ...]
    uid: int
    gid: int
    groups: tuple[int, ...]
    umask: int
    hostname: str
    now: float
    seccomp: str  # in hexadecimal
    max_memory: int | None
    max_processes: int | None
    max_file_size: int | None
    services: tuple[tuple[str, int], ...]  # loopback addresses that lead to the host
    published: tuple[int, ...]


@message
class Connected:
    """`code` is the errno for the command's `connect`, or 0."""

    key: str
    code: int


@message
class Answer:
    key: str
    packet: str  # in hexadecimal


# On a command's control stream, from the guest. Any of it may be a lie.


@message
class Connect:
    key: str
    host: str
    port: int
    patient: bool  # whether the command waits until the connection is made


@message
class Question:
    key: str
    packet: str  # DNS, in hexadecimal


@message
class Done:
    """`limit` names the one that it was killed for, if any."""

    code: int
    limit: str = ""


# Within the guest, from a command's leader to the agent.


@message
class Offer:
    """The other end of a connection that the command is making. None withdraws it."""

    key: str
    connection: Descriptor | None


class Control:
    """One end of a control stream, which carries a message on each line. Any thread may send."""

    def __init__(self, stream: socket.socket, limit: int) -> None:
        self._stream = stream
        self._limit = limit
        self._unread = bytearray()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._stream.fileno()

    def send(self, value: object) -> None:
        with self._sending:
            self._stream.sendall(encode(value)[0] + b"\n", socket.MSG_NOSIGNAL)

    @property
    def has_message(self) -> bool:
        """Whether one has been read already, so that `poll` would not tell of it."""
        return b"\n" in self._unread

    def receive(self, *kinds: type[M]) -> M | None:
        """None at the end. Raises BadMessage for one that is too long or of another kind."""
        while not self.has_message and len(self._unread) <= self._limit:
            try:
                data = self._stream.recv(_CHUNK)
            except ConnectionResetError:
                return None
            if not data:
                return None
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        if len(line) > self._limit:
            raise BadMessage(f"over {self._limit} bytes")
        return decode(bytes(line), (), kinds)

    @classmethod
    def on(cls, fd: int, limit: int) -> Self:
        return cls(socket.socket(fileno=fd), limit)
