"""What is refused, and what the host's parts make of a guest's bytes."""

import errno
import os
import socket
import struct
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safemcp import Commands, ConfinementError, Policy, PolicyError, Sandbox
from safemcp.core.process.encoding import BadMessage
from safemcp.core.sandbox.runtimes.microvm import file_server, ninep
from safemcp.core.sandbox.runtimes.microvm.link import HEADER, MAX_PAYLOAD, WINDOW, Broken, Kind, Link
from safemcp.core.sandbox.runtimes.microvm.protocol import Control, Done
from safemcp.core.sandbox.runtimes.microvm.tree import Layout, OpenFile

KINDS = {name: kind for kind, (name, _) in ninep.REQUESTS.items()}


@pytest.mark.microvm
@pytest.mark.parametrize(
    ("policy", "commands", "message"),
    [
        ({}, {"programs": ["/bin/true"]}, "cannot limit which programs"),
        ({"without": ["seccomp"]}, {}, "needs Landlock and seccomp"),
        ({"without": ["landlock"]}, {}, "needs Landlock and seccomp"),
        ({"ask": True}, {"publish": [8123]}, "Drop --ask or --publish"),
        ({}, {"kernel": "/bin/true"}, "is not a Linux kernel"),
        ({}, {"kernel": "/absent/vmlinuz"}, "Cannot read the guest's kernel"),
    ],
)
def test_what_it_cannot_do_is_refused(tmp_path, policy, commands, message):
    with pytest.raises(ConfinementError, match=message):
        Sandbox(Policy(write=[tmp_path], commands=Commands(runtime="microvm", **commands), **policy))


@pytest.mark.microvm
def test_a_socket_or_the_image_cannot_be_granted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as service:
        service.bind("s")
        with pytest.raises(ConfinementError, match="cannot reach the socket"):
            Sandbox(Policy(read=[tmp_path / "s"], commands=Commands(runtime="microvm")))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with pytest.raises(ConfinementError, match="would let a command change it"):
        Sandbox(Policy(write=[tmp_path], commands=Commands(runtime="microvm")))


@pytest.mark.slow
def test_missing_packages_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfinementError, match="apt install qemu-system-x86"):
        Sandbox(Policy(commands=Commands(runtime="microvm")))


def test_the_policy_file_has_the_settings(tmp_path):
    (tmp_path / "p.toml").write_text('version = 1\n[commands]\nruntime = "microvm"\nkernel = "k"\nguest_memory = "1G"')
    commands = Policy.load(tmp_path / "p.toml").commands
    assert (commands.runtime, commands.kernel, commands.guest_memory) == ("microvm", str(tmp_path / "k"), 1 << 30)
    with pytest.raises(PolicyError, match="256M or more"):
        Commands(guest_memory=1000)


@pytest.fixture
def link():
    near, far = socket.socketpair()
    with near, far:
        yield Link(near.fileno(), lambda *frame: None), far


@pytest.mark.parametrize("frame", [HEADER.pack(1, Kind.DATA, MAX_PAYLOAD + 1), HEADER.pack(1, 99, 0)])
def test_what_is_no_frame_breaks_the_link(link, frame):
    link, guest = link
    guest.sendall(frame)
    with pytest.raises(Broken, match="no frame"):
        link.step(0)


def test_a_stream_that_nobody_reads_stalls_no_other_and_holds_only_a_window(link):
    link, guest = link
    (stuck, stuck_sink), (other, other_sink) = os.pipe(), os.pipe()
    link.add(1, sink=stuck_sink)
    link.add(2, sink=other_sink)

    def send(number, size):
        for _ in range(size // 4096):
            guest.sendall(HEADER.pack(number, Kind.DATA, 4096) + bytes(4096))
            link.step(0)

    send(1, WINDOW)
    send(2, 4096)
    assert os.read(other, 8192) == bytes(4096)
    with pytest.raises(Broken, match="more than there was room for"):
        send(1, WINDOW)
    for fd in (stuck, stuck_sink, other, other_sink):
        os.close(fd)


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(b"x" * 5000, id="endless"),
        pytest.param(b'["Done", {"code": 0, "limit": "%s"}]\n' % (b"x" * 5000), id="long"),
        b'["Done", {"code": "0", "limit": ""}]\n',
        b'["Start", {}]\n',
        b"\xff\n",
    ],
)
def test_a_bad_control_message_is_refused(line):
    near, far = socket.socketpair()
    with near, far:
        far.sendall(line)
        with pytest.raises(BadMessage):
            Control(near, 4096).receive(Done)


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Asks a file server that is not confined. Fid 0 is its root, which shows `shown` without `shown/grant`."""
    top = tmp_path_factory.mktemp("files")
    (top / "shown/grant").mkdir(parents=True)
    (top / "shown/grant/file").touch()
    (top / "secret").touch()
    (top / "shown/up").symlink_to(top)
    (top / "shown/out").symlink_to(top / "secret")
    near, far = socket.socketpair()
    layout = Layout({"/shown": str(top / "shown")}, empty=["/shown/grant"])
    threading.Thread(target=file_server.serve, args=[far, layout], daemon=True).start()
    with near, near.makefile("rb") as replies:

        def ask(kind, body):
            """The errno, or 0."""
            near.sendall(ninep.HEADER.pack(ninep.HEADER.size + len(body), kind, 1) + body)
            length, kind, _ = ninep.HEADER.unpack(replies.read(ninep.HEADER.size))
            reply = replies.read(length - ninep.HEADER.size)
            return int.from_bytes(reply, "little") if kind == ninep.ERROR else 0

        assert ask(KINDS["attach"], bytes(4)) == 0
        yield ask


def walk(ask, *names, fid=1):
    return ask(KINDS["walk"], struct.pack("<IIH", 0, fid, len(names)) + b"".join(map(ninep.text, names)))


def test_no_name_leads_out_of_what_is_shown(ask):
    assert walk(ask, "shown", "..", "secret") == walk(ask, "shown", "../secret") == errno.EINVAL
    assert walk(ask, "shown", "up", "secret") == errno.ENOTDIR
    assert walk(ask, "shown", "grant", "file") == walk(ask, "etc") == errno.ENOENT
    assert walk(ask, "shown", "out") == 0
    assert ask(KINDS["open"], struct.pack("<II", 1, os.O_RDONLY)) == errno.ELOOP


def test_a_made_up_directory_opens_for_reading_as_any_other(ask):
    assert walk(ask) == 0
    assert ask(KINDS["open"], struct.pack("<II", 1, os.O_WRONLY)) == errno.EROFS
    assert ask(KINDS["open"], struct.pack("<II", 1, os.O_RDONLY)) == 0
    assert ask(KINDS["readdir"], struct.pack("<IQI", 1, 0, 4096)) == 0


def test_a_directory_cannot_become_its_own_parent(ask):
    """The host would follow the link and rename it, and finding its path would then never end."""
    assert walk(ask, "shown") == 0
    assert ask(KINDS["mkdir"], ninep.number(1) + ninep.text("a") + struct.pack("<II", 0o755, 0)) == 0
    assert walk(ask, "shown", "a", fid=2) == 0
    assert ask(KINDS["symlink"], ninep.number(2) + ninep.text("up") + ninep.text("..") + bytes(4)) == 0
    assert walk(ask, "shown", "a", "up", fid=2) == 0
    assert ask(KINDS["renameat"], ninep.number(1) + ninep.text("a") + ninep.number(2) + ninep.text("b")) == errno.EINVAL


def test_a_close_that_fails_puts_no_traceback_in_the_commands_stderr(monkeypatch):
    printed = []
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    OpenFile(-1)
    assert not printed


@given(st.sampled_from([*ninep.REQUESTS, 0, 255]), st.binary(max_size=80))
def test_any_request_is_answered(ask, kind, rest):
    """It goes to the root, which is made up, so nothing on the host can change."""
    ask(kind, bytes(4) + rest)
    assert ask(KINDS["attach"], bytes(4)) == 0
