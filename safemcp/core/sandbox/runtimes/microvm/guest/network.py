"""The guest has only a loopback. A command's other connections, and its DNS questions, are passed to its bridge."""

import errno
import itertools
import os
import socket
import struct
from contextlib import suppress

from safemcp.core.linux import loopback
from safemcp.core.linux.listeners import listeners_on
from safemcp.core.linux.processes import signals_held
from safemcp.core.linux.traps import Trap
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.sandbox.runtimes.microvm.protocol import Answer, Connect, Connected, Control, Offer, Question, Start

_DNS_PORT = 53
_MAX_QUESTION = 512
_FIRST_STUB, _STUBS = 0x7F400000, 1 << 21  # from 127.64.0.0
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_MAPPED = "::ffff:"
_ADDRESSES = {socket.AF_INET: struct.Struct("!2xH4s"), socket.AF_INET6: struct.Struct("!2xH4x16s")}  # port, address
_FAMILIES = {"TCP": socket.AF_INET, "TCPv6": socket.AF_INET6}


def set_up() -> None:
    loopback.raise_loopback()
    loopback.add_second_address()
    loopback.open_low_ports()


def connect_to(port: int) -> int | None:
    """A connection to the command that listens on a published port."""
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with socket.socket(family) as inside:
            inside.setblocking(False)
            started = inside.connect_ex((address, port)) in (0, errno.EINPROGRESS)
            if started and not inside.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                return inside.detach()
    return None


class Network:
    """One command's. `name_stub` is at an address that only its resolv.conf has."""

    def __init__(self, number: int, start: Start, control: Control, agent: Channel) -> None:
        self._start = start
        self._control = control
        self._agent = agent
        self._keys = (f"{number}.{count}" for count in itertools.count())
        self._connecting: dict[str, tuple[Trap, socket.socket]] = {}
        self.name_stub = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.name_stub.bind((socket.inet_ntoa((_FIRST_STUB + number % _STUBS).to_bytes(4, "big")), _DNS_PORT))

    def ask(self) -> None:
        packet, (host, port) = self.name_stub.recvfrom(_MAX_QUESTION)
        self._control.send(Question(f"{host} {port}", packet.hex()))

    def answer(self, answer: Answer) -> None:
        host, port = answer.key.split()
        with suppress(OSError):
            self.name_stub.sendto(bytes.fromhex(answer.packet), (host, int(port)))

    @signals_held()
    def connect(self, traps: int) -> None:
        """Take a trapped `connect`."""
        try:
            trap = Trap(traps)
        except OSError:
            return  # it was killed while it waited
        try:
            target = _target_of(trap)
            if target and self._leaves_the_guest(*target):
                self._pass_on(trap, *target)
            else:
                trap.resume()
        except OSError as error:
            trap.fail(error.errno or errno.EIO)

    def _leaves_the_guest(self, host: str, port: int) -> bool:
        """A port on which nothing listens here goes to the bridge too, so that the refusal is explained."""
        if (host, port) in self._start.services or not (host.startswith("127.") or host == "::1"):
            return True
        return port not in self._start.published and not listeners_on(port)

    def _pass_on(self, trap: Trap, host: str, port: int) -> None:
        """The command's socket is connected to one of ours, which the agent joins to the bridge's."""
        stream = socket.socket(fileno=trap.take(trap.int_arg(0)))
        patient = os.get_blocking(stream.fileno())
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            listener.listen()
            ours = (
                "127.0.0.1" if stream.family == socket.AF_INET else f"{_MAPPED}127.0.0.1",
                listener.getsockname()[1],
            )
            if (code := stream.connect_ex(ours)) not in (0, errno.EINPROGRESS):
                stream.close()
                return trap.fail(code)
            key = next(self._keys)
            with listener.accept()[0] as far:
                self._agent.send(Offer(key, Descriptor(far.fileno())))
        self._connecting[key] = trap, stream
        return self._control.send(Connect(key, host, port, patient))

    @signals_held()
    def connected(self, result: Connected) -> None:
        trap, stream = self._connecting.pop(result.key)
        with stream:
            stream.connect_ex(stream.getsockname())  # which only completes a connection that did not block
            if not result.code:
                return trap.succeed()
            loopback.disconnect(stream.fileno())
            stream.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        self._agent.send(Offer(result.key, None))
        return trap.fail(result.code)


def _target_of(trap: Trap) -> tuple[str, int] | None:
    """None unless it is a well-formed TCP connection."""
    family = _FAMILIES.get(trap.socket_protocol(trap.int_arg(0)))
    if family is None or trap.int_arg(2) < _ADDRESSES[family].size:
        return None
    packed = trap.read(trap.args[1], _ADDRESSES[family].size)
    if len(packed) < _ADDRESSES[family].size or packed[0] != family:
        return None
    port, address = _ADDRESSES[family].unpack(packed)
    host = socket.inet_ntop(family, address)
    host = host.removeprefix(_MAPPED) if "." in host else host
    return _LOOPBACK_FOR.get(host, host), port
