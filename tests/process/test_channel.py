"""Messages between processes: whole, typed, and with their descriptors."""

import os
import threading

import pytest

from safemcp.core.process.channel import PACKET, Channel
from safemcp.core.process.encoding import BadMessage, Descriptor
from safemcp.core.process.helper import start_helper
from safemcp.core.process.messages import Denied, Ended, Exited, Failed, Serve, Signal, Trapping


@pytest.fixture
def pair():
    one, other = Channel.pair()
    with one, other:
        yield one, other


@pytest.mark.parametrize("size", [0, PACKET - 80, PACKET, 5 * PACKET])
def test_a_message_of_any_length_arrives_whole(pair, size):
    sent = Ended((Denied("a", "\udcff", "x" * size),))
    sender = threading.Thread(target=pair[0].send, args=[sent])
    sender.start()
    assert pair[1].receive(Ended) == sent
    sender.join()


def test_descriptors_go_along(pair, tmp_path):
    with open(tmp_path / "file", "w") as file:
        pair[0].send(Trapping(Descriptor(file.fileno())))
        received = pair[1].receive(Trapping).listener.fd
        assert received != file.fileno() and os.path.sameopenfile(received, file.fileno())
        assert not os.get_inheritable(received)
        os.close(received)


@pytest.mark.parametrize(
    "data",
    [
        b".garbage",
        b'.["Stop", {}]',
        b'.["Signal", {}]',
        b'.["Signal", {"number": "9"}]',
        b'.["Signal", {"number": true}]',
        b'.["Signal", [9]]',
        b'.["Exited", {"code": 0, "timed_out": 0}]',
        b'.["Trapping", {"listener": 0}]',
        b'.["Ended", {"denials": [{"kind": "a"}]}]',
        b"." + b"[" * 100_000,
    ],
    ids=lambda data: data[:40],
)
def test_anything_else_is_refused(pair, data):
    pair[0].socket.send(data)
    with pytest.raises(BadMessage):
        pair[1].receive(Signal, Exited, Trapping, Ended, Serve)


def test_a_refused_message_leaves_no_descriptor_open(pair):
    pair[0].send(Trapping(Descriptor(0)))
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(BadMessage):
        pair[1].receive(Signal)
    assert len(os.listdir("/proc/self/fd")) == before


def test_a_message_over_the_limit_is_refused(pair):
    pair[0].send(Failed("x" * 2000))
    with pytest.raises(BadMessage):
        pair[1].receive(Failed, limit=1000)


def test_a_helper_does_not_get_what_is_withheld(tmp_path):
    with open(tmp_path / "secret", "w") as secret:

        def report(channel):
            channel.send(Failed(os.readlink(f"/proc/self/fd/{secret.fileno()}")))

        helper = start_helper(report, withhold=[secret.fileno()])
        with helper.channel as channel:
            assert channel.receive(Failed).reason == os.devnull
            assert channel.receive(Failed) is None
        assert helper.wait() == 0
