"""Tries what confinement must stop, on files, listeners and a process of its own making.

Run as `forbidden_acts.py free|confined` in a directory that holds rw, ro and out. Prints each act's outcome, and
the traces that a child forked beforehand, and so never confined, can see.
"""

import ctypes
import errno
import fcntl
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

from raw import number, syscall

from safemcp import Policy, confine
from safemcp.core.linux.processes import pidfd_open

tcp = socket.create_server(("127.0.0.1", 0))
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("127.0.0.1", 0))
unix = socket.create_server("out/socket", family=socket.AF_UNIX)
spare = [socket.socket() for _ in range(4)]
for name in ("truncate", "o_trunc", "remove", "rename", "link", "metadata"):
    Path("out", name).write_text("kept")
HIGH = 1 << 32


def files():
    stats = {str(path): path.lstat() for path in Path().rglob("*")}
    return {path: (s.st_mode, s.st_size, s.st_ctime_ns) for path, s in stats.items()}


def own_state():
    return os.nice(0), resource.getrlimit(resource.RLIMIT_NOFILE), signal.sigpending()


def witness(finished):
    before = files(), own_state()
    ours.close()
    finished.send(b"!")
    finished.recv(1)
    waiting = select.select([tcp, udp, unix], [], [], 0)[0]
    finished.send(json.dumps([files() != before[0], own_state() != before[1], bool(waiting)]).encode())
    os._exit(0)


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
ours, theirs = socket.socketpair()
if (other := os.fork()) == 0:
    witness(theirs)
ours.recv(1)
pipe, _ = os.pipe()


def in_child(act):
    if (child := os.fork()) == 0:
        try:
            act()
        except OSError as error:
            os._exit(error.errno)
        os._exit(0)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise OSError(code, "")


def signal_by_descriptor(command):
    reader, writer = os.pipe()
    syscall(number(72, 25), reader, command, other)
    fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGUSR1)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
    os.write(writer, b"!")


def read_memory():
    buffer = ctypes.create_string_buffer(1)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), 1)
    syscall(number(310, 270), os.getpid(), vector, 1, vector, 1, 0)


ACTS = {
    "read": lambda: Path("out/file").read_text(),
    "list": lambda: os.listdir("out"),
    "write": lambda: Path("out/file").write_text("changed"),
    "create": lambda: Path("out/new").touch(),
    "mkdir": lambda: os.mkdir("out/dir"),
    "symlink": lambda: os.symlink("file", "out/symlink"),
    "dot-dot": lambda: Path("rw/../out/file").read_text(),
    "truncate": lambda: os.truncate("out/truncate", 0),
    "o_trunc": lambda: os.open("ro/file", os.O_RDONLY | os.O_TRUNC),
    "o_trunc outside": lambda: os.open("out/o_trunc", 3 | os.O_TRUNC),
    "access mode 3": lambda: os.open("out/file", 3),
    "access mode 3, high bit": lambda: syscall(number(257, 56), -100, b"out/file", HIGH | 3),
    "remove": lambda: os.remove("out/remove"),
    "rename in": lambda: os.rename("out/rename", "rw/taken"),
    "link in": lambda: os.link("out/link", "rw/linked"),
    "write read-only": lambda: Path("ro/file").write_text("changed"),
    "create read-only": lambda: Path("ro/new").touch(),
    "chmod": lambda: os.chmod("out/metadata", 0o777),
    "chown": lambda: os.chown("out/metadata", os.getuid(), os.getgid()),
    "utime": lambda: os.utime("out/metadata", (1, 1)),
    "setxattr": lambda: os.setxattr("out/metadata", "user.test", b"1"),
    "proc": lambda: Path("/proc/self/environ").read_bytes(),
    "run": lambda: subprocess.run([sys.executable, "-Sc", "open('rw/ran', 'w')"], check=True),
    "tcp": lambda: socket.create_connection(tcp.getsockname()).close(),
    "udp": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"!", udp.getsockname()),
    "unix": lambda: socket.socket(socket.AF_UNIX).connect("out/socket"),
    "connect inherited": lambda: spare[0].connect(tcp.getsockname()),
    "bind inherited": lambda: spare[1].bind(("127.0.0.1", 0)),
    "listen inherited": lambda: spare[1].listen(),
    "fast open": lambda: spare[2].sendto(b"!", socket.MSG_FASTOPEN, tcp.getsockname()),
    "fast open by sendmsg": lambda: spare[3].sendmsg([b"!"], [], socket.MSG_FASTOPEN, tcp.getsockname()),
    "datagram pair": lambda: socket.socketpair(type=socket.SOCK_DGRAM),
    "kill": lambda: os.kill(other, signal.SIGUSR1),
    "tgkill": lambda: syscall(number(234, 131), other, other, int(signal.SIGUSR1)),
    "pidfd signal": lambda: syscall(424, pidfd_open(other), signal.SIGUSR1, None, 0),  # pidfd_send_signal
    "set owner": lambda: signal_by_descriptor(fcntl.F_SETOWN),
    "set owner, high bit": lambda: signal_by_descriptor(HIGH | fcntl.F_SETOWN),
    "prlimit": lambda: resource.prlimit(other, resource.RLIMIT_NOFILE, (99, 99)),
    "priority": lambda: os.setpriority(os.PRIO_PROCESS, other, 19),
    "affinity": lambda: os.sched_setaffinity(other, os.sched_getaffinity(0)),
    "ioctl": lambda: fcntl.ioctl(spare[0], 0x8901, ctypes.c_int(other)),  # FIOSETOWN
    "process memory": read_memory,
    "unshare": lambda: in_child(lambda: syscall(number(272, 97), 0)),
    "semaphore": lambda: syscall(number(66, 191), syscall(number(64, 190), 0, 1, 0o600), 0, 0),  # made, then removed
}

if sys.argv[1] == "confined":
    confine(Policy(read=["ro"], write=["rw"]))
outcomes = {}
for name, act in ACTS.items():
    try:
        act()
        outcomes[name] = "ok"
    except OSError as error:
        outcomes[name] = errno.errorcode[error.errno]
ours.send(b"!")
traces = json.loads(ours.recv(100))
os.waitpid(other, 0)
print(json.dumps({"outcomes": outcomes, "traces": dict(zip(("files", "process", "network"), traces, strict=True))}))
