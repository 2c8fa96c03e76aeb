"""Confines itself, then does what programs do. Prints the Landlock version if all of it worked."""

import os
import socket

from raw import number, syscall

from safemcp import Policy, confine
from safemcp.core.linux.files import memfd_create
from safemcp.core.linux.processes import pidfd_open

listener = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(listener.getsockname())
report = confine(Policy(read=["ro"], write=["rw"]))


def files():
    import fcntl
    import shutil
    import sqlite3
    from pathlib import Path

    assert Path("ro/file").read_text() == "ro"
    os.makedirs("rw/a/b")
    shutil.copyfile("ro/file", "rw/copy")
    Path("rw/copy").write_text("new")
    os.symlink("copy", "rw/link")
    syscall(number(316, 276), -100, b"rw/copy", -100, b"rw/moved", 1)  # renameat2, NOREPLACE
    if report.landlock_abi >= 2:
        os.rename("rw/link", "rw/a/b/link")
    shutil.rmtree("rw/a")

    fd = os.open("rw", os.O_TMPFILE | os.O_RDWR)
    assert syscall(number(326, 285), os.open("rw/moved", os.O_RDONLY), None, fd, None, 3, 0) == 3  # copy_file_range
    os.ftruncate(fd, 2)
    os.fchmod(fd, 0o640)
    os.fchown(fd, os.getuid(), os.getgid())
    os.setxattr(fd, "user.test", b"1")
    os.utime(fd, (1, 1))
    os.fsync(fd)
    fcntl.flock(fd, fcntl.LOCK_EX)
    os.link(f"/proc/self/fd/{fd}", "named", dst_dir_fd=os.open("rw", os.O_PATH), follow_symlinks=True)
    assert (Path("rw/named").read_text(), os.stat("rw/named").st_mtime) == ("ne", 1)
    assert os.access("rw/named", os.R_OK, effective_ids=True)
    assert os.sendfile(memfd_create("m"), fd, 0, 2) == 2

    watcher = syscall(number(294, 26), 0)
    syscall(number(254, 27), watcher, b"rw", 0x100)
    database = sqlite3.connect("rw/db")
    database.executescript("pragma journal_mode=wal; create table t(a); insert into t values (7)")
    assert database.execute("select a from t").fetchall() == [(7,)]
    assert b"db" in os.read(watcher, 4096)
    Path(os.devnull).write_text("discarded")


def libraries():
    import asyncio
    import mimetypes
    import ssl

    import re2

    assert ssl.create_default_context().check_hostname
    assert mimetypes.guess_type("a.png")[0] == "image/png"
    assert re2.search("b+", "abbc").group() == "bb"
    assert asyncio.run(asyncio.to_thread(sum, [1, 2])) == 3


def sockets():
    client.send(b"hello")
    assert listener.accept()[0].recv(5) == b"hello"
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        left, right = socket.socketpair(type=kind)
        socket.send_fds(left, [b"!"], [os.open("ro/file", os.O_RDONLY)])
        assert os.read(socket.recv_fds(right, 1, 1)[1][0], 2) == b"ro"


def processes():
    import resource
    import signal

    if (child := os.fork()) == 0:
        os._exit(7)
    assert os.waitid(3, pidfd_open(child), os.WEXITED).si_status == 7  # P_PIDFD
    seen = []
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
    signal.raise_signal(signal.SIGUSR1)
    os.kill(os.getpid(), signal.SIGUSR1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(1)
    assert seen == [1, 1]


for work in (processes, files, sockets, libraries):
    work()
print(report.landlock_abi)
