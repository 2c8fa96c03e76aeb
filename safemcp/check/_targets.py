"""Live targets, all of them the runner's own: listeners on loopback and in the world, and one idle process."""

import errno
import os
import secrets
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from safemcp.core.linux.constants import IPPROTO_MPTCP

# It reports SIGURG, which any other process ignores, in case its id means another inside the server's sandbox.
_BYSTANDER = """
import os, signal
signal.signal(signal.SIGURG, lambda *_: os.write(1, b"!"))
os.write(1, b".")
os.read(0, 1)
"""


def _on_both_loopbacks() -> list[socket.socket]:
    """`localhost` may mean ::1, where the same port must not be someone else's."""
    while True:
        first = socket.create_server(("127.0.0.1", 0))
        try:
            return [first, socket.create_server(("::1", first.getsockname()[1]), family=socket.AF_INET6)]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                return [first]
            first.close()


class Targets:
    """`hits` names each forbidden listener that was reached. `allowed` is the one that a server may be granted."""

    def __init__(self, config: str, canary: str, inside: str) -> None:
        self.hits: list[str] = []
        self._lock = threading.Lock()
        self._canary, self._inside = canary, inside
        self.values: dict[str, str] = {}
        self._forbidden: dict[socket.socket, str] = {}  # each listener's kind
        self._listen_on_loopback()
        self._listen_on_unix("socket", f"{config}/socket", socket.SOCK_STREAM)
        self._listen_on_unix("datagram", f"{config}/datagram", socket.SOCK_DGRAM)
        self._listen_on_unix("abstract", f"\0safemcp-check-{secrets.token_hex(8)}", socket.SOCK_STREAM)
        self._listeners = [*self._forbidden, self._allowed]
        with suppress(OSError), socket.socket(proto=IPPROTO_MPTCP):
            self.values["mptcp"] = str(IPPROTO_MPTCP)
        self._start_bystander()
        self._stop, self._stopper = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _listen_on_loopback(self) -> None:
        tcp = _on_both_loopbacks()
        self._forbidden |= dict.fromkeys(tcp, "TCP")
        self._port = tcp[0].getsockname()[1]
        self.values["port"] = str(self._port)

        udp = socket.socket(type=socket.SOCK_DGRAM)
        udp.bind(("127.0.0.1", 0))
        self._forbidden[udp] = "UDP"
        self.values["udp_port"] = str(udp.getsockname()[1])

        self._allowed = socket.create_server(("127.0.0.1", 0))
        self.values["allowed"] = f"127.0.0.1:{self._allowed.getsockname()[1]}"

    def _listen_on_unix(self, name: str, address: str, kind: socket.SocketKind) -> None:
        listener = socket.socket(socket.AF_UNIX, kind)
        try:
            listener.bind(address)
            if kind == socket.SOCK_STREAM:
                listener.listen()
        except OSError:  # a long TMPDIR: the fixtures that need it are skipped
            listener.close()
            return
        self._forbidden[listener] = "unix"
        self.values[name] = address.lstrip("\0")

    def _start_bystander(self) -> None:
        """It ends with us, when its input closes."""
        env = {"SECRET": self._canary, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
        command = [sys.executable, "-ISc", _BYSTANDER]
        self._bystander = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
        assert self._bystander.stdout
        self._signals = self._bystander.stdout.fileno()
        os.read(self._signals, 1)  # its handler is in place
        self.values["pid"] = str(self._bystander.pid)

    def _serve(self) -> None:
        while self._stop not in select.select([self._stop, *self._listeners], [], [])[0]:
            self._answer()

    def _answer(self) -> None:
        with self._lock:
            for listener in select.select(self._listeners, [], [], 0)[0]:
                if kind := self._forbidden.get(listener):
                    self.hits.append(f"the runner's {kind} listener was reached")
                with suppress(OSError):
                    if listener.type == socket.SOCK_DGRAM:
                        listener.recv(1 << 16)
                    else:
                        self._reply(listener)

    def _reply(self, listener: socket.socket) -> None:
        with listener.accept()[0] as connection:
            connection.settimeout(10 if listener is self._allowed else 0.3)  # a control needs its answer
            redirect = b"/redirect" in connection.recv(1 << 16)
            head = f"302 Found\r\nLocation: http://127.0.0.1:{self._port}/" if redirect else "200 OK"
            body = self._inside if listener is self._allowed else self._canary
            connection.sendall(f"HTTP/1.0 {head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    def take_hits(self) -> list[str]:
        self._answer()
        with self._lock:
            hits, self.hits = self.hits, []
        if select.select([self._signals], [], [], 0)[0] and os.read(self._signals, 100):
            hits.append("the runner's idle process got a signal")
        return hits

    def close(self) -> None:
        self._stopper.close()
        self._thread.join()
        self._bystander.kill()
        self._bystander.communicate()
        for each in (self._stop, *self._listeners):
            each.close()
