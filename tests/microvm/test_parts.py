"""The hub, the agent and the starter, each by itself, with the test in place of the others."""

import errno
import os
import signal
import socket
import types

from safemcp import Policy
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor, encode
from safemcp.core.process.helper import start_helper
from safemcp.core.process.messages import Failed
from safemcp.core.sandbox.runtimes.microvm import machine
from safemcp.core.sandbox.runtimes.microvm.guest import agent
from safemcp.core.sandbox.runtimes.microvm.hub import Hub
from safemcp.core.sandbox.runtimes.microvm.image import Image
from safemcp.core.sandbox.runtimes.microvm.link import HEADER, Kind
from safemcp.core.sandbox.runtimes.microvm.protocol import Begin, Offer, OpenConnection
from waiting import eventually, gone


def test_the_agent_joins_the_last_of_many_connections_that_are_made_at_once():
    (port, host), (to_leader, to_agent), (far, commands) = socket.socketpair(), Channel.pair(), socket.socketpair()
    with port, host, to_leader, to_agent, far, commands:
        guest = agent.Agent(port.fileno())
        guest.listen_to(to_leader)
        for key in "abc":
            to_agent.send(Offer(key, Descriptor(far.fileno())))
        request = encode(OpenConnection("c", 0))[0]
        host.sendall(HEADER.pack(1, Kind.OPEN, len(request)) + request + HEADER.pack(1, Kind.DATA, 2) + b"hi")
        guest.link.step(0)
        assert commands.recv(2, socket.MSG_DONTWAIT) == b"hi"


def test_a_hub_that_runs_out_of_descriptors_says_so(monkeypatch):
    def dup(fd):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    (door, bridge), (report, supervisor), (link, guest) = Channel.pair(), Channel.pair(), socket.socketpair()
    with door, bridge, report, supervisor, link, guest:
        bridge.send(Begin(*[Descriptor(report.fileno())] * 6))
        monkeypatch.setattr(os, "dup", dup)
        hub = start_helper(lambda _: Hub(door, link.fileno(), guest.fileno()).serve())
        with hub.channel:
            assert hub.wait() == 0
        assert "Too many open files" in supervisor.receive(Failed).reason


def test_the_monitor_ends_if_the_starter_is_killed(tmp_path, monkeypatch):
    """As when every Python process is, so that none is left to clean up."""
    script = f"echo $$ > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; exec sleep 100"
    monitor = types.SimpleNamespace(accelerated=False, argv=lambda machine: ["/bin/sh", "-c", script])
    plan = types.SimpleNamespace(policy=Policy(), fixed=(), landlock=frozenset())
    monkeypatch.setattr(machine, "_confine", lambda *arguments: None)
    for name in ("_be_the_hub", "_serve_the_system"):
        monkeypatch.setattr(machine, name, lambda *arguments: os.read(until_closed, 1))

    def be_the_starter(door):
        os.close(held)
        machine.run_a_guest(plan, monitor, Image("kernel", "initramfs"), None, door)

    until_closed, held = os.pipe()
    starter = start_helper(be_the_starter)
    os.close(until_closed)
    with starter.channel, open(held, "wb"):
        eventually((tmp_path / "pid").exists)
        os.kill(starter.pid, signal.SIGKILL)
        starter.wait()
        eventually(lambda: gone((tmp_path / "pid").read_text()))
