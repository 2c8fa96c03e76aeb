"""The listener and its connections are TCP sockets in a confined process. Neither may be turned into a way out."""

import socket
import subprocess
import sys

import pytest

import loopback
from waiting import eventually

pytestmark = pytest.mark.slow

# Stands where a server does when it starts to serve, or with "free" just holds the same sockets.
PROGRAM = """
import ctypes, errno, socket, sys
from safemcp import Limits, Policy
from safemcp.server._serve_http import OverHttp, _bind
from safemcp.server._setup import Setup

target, state = ("127.0.0.1", int(sys.argv[1])), sys.argv[2]
libc = ctypes.CDLL(None)
if state == "free":
    listener = _bind("0")
else:
    setup = Setup("toy", "", None, {}, Limits(), lambda policy: policy, None)
    listener = OverHttp(setup, Policy(without=sys.argv[3:]), None, "0", None)._listener
print(listener.getsockname()[1], flush=True)
accepted = [listener.accept()[0] for _ in range(2)]

def released(held):
    libc.connect(held.fileno(), bytes(16), 16)  # AF_UNSPEC ends a connection and keeps the socket
    return held

def by_the_listener():
    listener.shutdown(socket.SHUT_RDWR)
    listener.connect(target)

for act in (
    lambda: socket.create_connection(target).close(),
    lambda: released(accepted[0]).connect(target),
    lambda: released(accepted[1]).sendto(b"x", socket.MSG_FASTOPEN, target),
    by_the_listener,
):
    try:
        act()
        print("connected")
    except OSError as error:
        print(errno.errorcode[error.errno])
"""


def attempts(target, *state):
    command = [sys.executable, "-c", PROGRAM, str(target.port), *state]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        address = "127.0.0.1", int(process.stdout.readline())
        with socket.create_connection(address), socket.create_connection(address):
            return process.stdout.read().split()


def test_unconfined_the_sockets_can_be_aimed_elsewhere():
    with loopback.tcp(loopback.echo) as target:
        outcomes = attempts(target, "free")
        assert outcomes[:3] == ["connected"] * 3
        assert outcomes[3] in ("connected", "EINVAL")  # a kernel may refuse this of any socket that has listened
        eventually(lambda: target.connections == outcomes.count("connected"))


@pytest.mark.parametrize("without", [[], ["landlock"]])
def test_in_a_server_none_can(without):
    with loopback.tcp(loopback.echo) as target:
        assert attempts(target, "confined", *without) == ["EPERM"] * 4
        with socket.create_connection(("127.0.0.1", target.port)) as last:  # any other would be counted before it
            last.sendall(b"x")
            assert last.recv(1) == b"x"
        assert target.connections == 1
