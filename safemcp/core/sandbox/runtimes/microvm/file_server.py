"""Answers the guest kernel's 9P requests with ordinary system calls.

It decides nothing. It runs confined, as the command whose files it serves or as the system's reader, so whatever a
hostile guest asks for meets the same Landlock rules, mounts and broker as a native command's own call.

The packaged servers do not fit: qemu's has one set of rights for all commands, and diod neither crosses a mount point,
nor starts as a root without capabilities, nor describes a file that is open and removed.
"""

import errno
import fcntl
import os
import socket
import stat
import struct
import time
from contextlib import suppress
from dataclasses import dataclass

from safemcp.core.linux.files import lock_range, locked_range
from safemcp.core.sandbox.plan import STAGED_FD
from safemcp.core.sandbox.runtimes.microvm import ninep
from safemcp.core.sandbox.runtimes.microvm.tree import Layout, Node, OpenFile, failure

_MAX_FIDS = 1 << 18
_MAX_WALK = 16
_MAX_DATA = ninep.MAX_MESSAGE - ninep.HEADER.size - 4
_FLAGS = os.O_ACCMODE | os.O_EXCL | os.O_TRUNC | os.O_APPEND | os.O_DIRECTORY  # 9P has x86's numbers for these
_LOCKS = (fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK)  # by their numbers in 9P
_FLOCKS = (fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN)
_DEVICE_SHIFT = 48
_TYPE_SHIFT = 12  # from a mode to a directory entry's type
_NANOSECONDS = 10**9


@dataclass
class _Fid:
    """The guest's handle on a name. `entries` is a directory's listing, packed. `locker` is a guest's process."""

    node: Node
    file: OpenFile | None = None
    entries: list[bytes] | None = None
    locker: int | None = None

    @property
    def fd(self) -> int:
        if self.file is None:
            raise failure(errno.EBADF)
        return self.file.fd


def serve(stream: socket.socket, layout: Layout) -> None:
    """One request at a time, until the stream ends or holds something that is no request."""
    server = _Server(layout)
    with stream, stream.makefile("rb") as requests, suppress(OSError, struct.error):
        while True:
            length, kind, tag = ninep.HEADER.unpack(requests.read(ninep.HEADER.size))
            if not ninep.HEADER.size <= length <= ninep.MAX_MESSAGE:
                return
            kind, reply = server.answer(kind, requests.read(length - ninep.HEADER.size))
            stream.sendall(ninep.HEADER.pack(ninep.HEADER.size + len(reply), kind, tag) + reply, socket.MSG_NOSIGNAL)


class _Server:
    """Each `do_` method answers one of `ninep.REQUESTS`."""

    def __init__(self, layout: Layout) -> None:
        self._root = Node(layout)
        self._fids: dict[int, _Fid] = {}
        self._devices: dict[int, int] = {}

    def answer(self, kind: int, body: bytes) -> tuple[int, bytes]:
        if kind not in ninep.REQUESTS:
            return ninep.ERROR, ninep.number(errno.EOPNOTSUPP)
        name, fields = ninep.REQUESTS[kind]
        try:
            return kind + 1, getattr(self, f"do_{name}")(*ninep.unpack(fields, body)) or b""
        except OSError as error:
            return ninep.ERROR, ninep.number(error.errno or errno.EIO)
        except (ValueError, OverflowError, LookupError, struct.error):
            return ninep.ERROR, ninep.number(errno.EINVAL)

    def _hold(self, fid: int, node: Node) -> None:
        if len(self._fids) >= _MAX_FIDS:
            raise failure(errno.ENFILE)
        self._fids[fid] = _Fid(node)

    def _child(self, fid: int, name: str) -> Node:
        return self._fids[fid].node.child(name)

    def _qid(self, mode: int, device: int, inode: int) -> bytes:
        """The guest sees one device, so the inodes of several must not collide."""
        kind = {stat.S_IFDIR: ninep.QID_DIRECTORY, stat.S_IFLNK: ninep.QID_LINK}.get(stat.S_IFMT(mode), 0)
        return ninep.QID.pack(kind, inode ^ self._devices.setdefault(device, len(self._devices)) << _DEVICE_SHIFT)

    def _qid_of(self, status: os.stat_result) -> bytes:
        return self._qid(status.st_mode, status.st_dev, status.st_ino)

    def do_version(self, size: int, version: str) -> bytes:
        return ninep.number(min(size, ninep.MAX_MESSAGE)) + ninep.text(ninep.VERSION)

    def do_attach(self, fid: int) -> bytes:
        self._hold(fid, self._root)
        return self._qid_of(self._root.status())

    def do_flush(self) -> None:
        """The request that it would cancel has been answered already."""

    def do_walk(self, fid: int, new_fid: int, count: int, names: bytes) -> bytes:
        if count > _MAX_WALK:
            raise failure(errno.EINVAL)
        node, qids = self._fids[fid].node, b""
        status = node.status() if count else None
        for name in ninep.unpack("s" * count, names):
            if not (status and stat.S_ISDIR(status.st_mode)):  # links are for the guest to follow
                raise failure(errno.ENOTDIR)
            node = node.child(name)
            status = node.status()
            qids += self._qid_of(status)
        self._hold(new_fid, node)
        return ninep.number(count, "H") + qids

    def do_clunk(self, fid: int) -> None:
        del self._fids[fid]

    def do_open(self, fid: int, flags: int) -> bytes:
        held = self._fids[fid]
        if flags & os.O_ACCMODE == os.O_RDONLY and held.node.place().host is None:  # a directory that is made up
            return self._qid_of(held.node.status()) + ninep.number(0)
        return self._opened(held, self._open(held.node, flags & _FLAGS))

    def _open(self, node: Node, flags: int) -> OpenFile:
        """The guest opens a file twice to write it. The second may fail where the first did not, and then shares it."""
        created = next((file for file in node.open_files if file.created), None)
        if created and created.fd == STAGED_FD:  # it has no name until it is closed
            return created
        try:
            no_link = 0 if node.place().follow else os.O_NOFOLLOW
            return OpenFile(os.open(node.on_host(), flags | no_link | os.O_NONBLOCK | os.O_NOCTTY))
        except (PermissionError, FileNotFoundError):  # it was created read-only, or has been removed
            if created:
                return created
            raise

    def do_create(self, fid: int, name: str, flags: int, mode: int, group: int) -> bytes:
        node = self._child(fid, name)
        flags = flags & _FLAGS & ~os.O_ACCMODE | os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        file = OpenFile(os.open(node.on_host(), flags, stat.S_IMODE(mode)), created=True)
        self._fids[fid] = _Fid(node)
        return self._opened(self._fids[fid], file)

    def _opened(self, held: _Fid, file: OpenFile) -> bytes:
        held.file = file
        held.node.open_files.add(file)
        return self._qid_of(os.fstat(file.fd)) + ninep.number(0)

    def do_read(self, fid: int, offset: int, count: int) -> bytes:
        return ninep.counted(os.pread(self._fids[fid].fd, min(count, _MAX_DATA), offset))

    def do_write(self, fid: int, offset: int, count: int, data: bytes) -> bytes:
        return ninep.number(os.pwrite(self._fids[fid].fd, data[:count], offset))

    def do_fsync(self, fid: int) -> None:
        os.fsync(self._fids[fid].fd)

    def do_readdir(self, fid: int, offset: int, count: int) -> bytes:
        held = self._fids[fid]
        if held.entries is None or offset == 0:
            held.entries = [
                self._qid(mode, device, inode)
                + ninep.number(following, "Q")
                + ninep.number(stat.S_IFMT(mode) >> _TYPE_SHIFT, "B")
                + ninep.text(name)
                for following, (name, mode, device, inode) in enumerate(_listing(held), 1)
            ]
        reply = bytearray()
        for index in range(offset, len(held.entries)):
            if len(reply) + len(held.entries[index]) > min(count, _MAX_DATA):
                break
            reply += held.entries[index]
        return ninep.counted(bytes(reply))

    def do_getattr(self, fid: int, wanted: int) -> bytes:
        held = self._fids[fid]
        s = os.fstat(held.fd) if held.file else held.node.status()
        times = (part for time_ns in (s.st_atime_ns, s.st_mtime_ns, s.st_ctime_ns) for part in divmod(time_ns, 10**9))
        numbers = (s.st_mode, s.st_uid, s.st_gid, s.st_nlink, s.st_rdev, s.st_size, s.st_blksize, s.st_blocks)
        return ninep.ATTRIBUTES.pack(ninep.BASIC_ATTRIBUTES, self._qid_of(s), *numbers, *times)

    def do_setattr(self, fid: int, which: int, mode: int, uid: int, gid: int, size: int, *times: int) -> None:
        held = self._fids[fid]
        target, follow = _target(held)
        if which & (ninep.SET_UID | ninep.SET_GID):
            owner = uid if which & ninep.SET_UID else -1, gid if which & ninep.SET_GID else -1
            os.chown(target, *owner, follow_symlinks=follow)
        if which & ninep.SET_MODE:
            os.chmod(target, stat.S_IMODE(mode))
        if which & ninep.SET_SIZE:
            os.truncate(target, size)  # which sets the times too
        elif which & (ninep.ATIME_GIVEN | ninep.MTIME_GIVEN) or not _has_both_times(which):
            if which & (ninep.SET_ATIME | ninep.SET_MTIME):
                os.utime(target, ns=_times(held.node.status(), which, times), follow_symlinks=follow)
        else:
            os.utime(target, follow_symlinks=follow)  # unlike the other form, this needs no ownership

    def do_readlink(self, fid: int) -> bytes:
        return ninep.text(self._fids[fid].node.link_text())

    def do_statfs(self, fid: int) -> bytes:
        s = os.statvfs(self._fids[fid].node.place().host or "/")
        counts = (s.f_blocks, s.f_bfree, s.f_bavail, s.f_files, s.f_ffree)
        return ninep.STATFS.pack(ninep.MAGIC, s.f_frsize, *counts, s.f_namemax)

    def do_mkdir(self, fid: int, name: str, mode: int, group: int) -> bytes:
        node = self._child(fid, name)
        os.mkdir(node.on_host(), stat.S_IMODE(mode))
        return self._qid_of(node.status())

    def do_symlink(self, fid: int, name: str, text: str, group: int) -> bytes:
        node = self._child(fid, name)
        os.symlink(text, node.on_host())
        return self._qid_of(node.status())

    def do_mknod(self, fid: int, name: str, mode: int, major: int, minor: int, group: int) -> bytes:
        node = self._child(fid, name)
        os.mknod(node.on_host(), mode)
        return self._qid_of(node.status())

    def do_link(self, fid: int, existing: int, name: str) -> None:
        os.link(self._fids[existing].node.on_host(), self._child(fid, name).on_host(), follow_symlinks=False)

    def do_renameat(self, fid: int, name: str, new_fid: int, new_name: str) -> None:
        old, new = self._child(fid, name), self._child(new_fid, new_name)
        if new.place().path.startswith(f"{old.place().path}/"):  # through a link, the host would allow it
            raise failure(errno.EINVAL)
        os.rename(old.on_host(), new.on_host())
        old.move_onto(new)

    def do_unlinkat(self, fid: int, name: str, flags: int) -> None:
        node = self._child(fid, name)
        remove = os.rmdir if flags else os.unlink
        remove(node.on_host())
        node.remove()

    def do_lock(self, fid: int, kind: int, flags: int, start: int, length: int, process: int) -> bytes:
        """It never waits: the guest asks again.

        9P does not tell `flock` from a POSIX lock on the whole file, so that takes both.
        """
        held, whole = self._fids[fid], start == length == 0
        fd = held.fd
        if _LOCKS[kind] != fcntl.F_UNLCK:
            held.locker = process
        elif whole and process != held.locker and not flags & ninep.LOCK_WAITS:
            return ninep.LOCK_TAKEN  # a child has closed its copy of the descriptor, which must not free the lock
        try:
            if whole:
                fcntl.flock(fd, _FLOCKS[kind] | fcntl.LOCK_NB)
            lock_range(fd, _LOCKS[kind], start, length)
        except BlockingIOError:
            if whole:
                fcntl.flock(fd, fcntl.LOCK_UN)
            return ninep.LOCK_BLOCKED
        except OSError as error:
            if not (whole and error.errno == errno.EBADF):  # only `flock` takes a file that is open in any mode
                raise
        return ninep.LOCK_TAKEN

    def do_getlock(self, fid: int, kind: int, start: int, length: int) -> bytes:
        held, start, length = locked_range(self._fids[fid].fd, _LOCKS[kind], start, length)
        return struct.pack("<BQQI", _LOCKS.index(held), start, length, 0) + ninep.text("")


def _listing(held: _Fid) -> list[tuple[str, int, int, int]]:
    """Each entry's name, mode, device and inode. A mode of 0 leaves the guest to ask."""
    own = held.node.status()
    found = [(name, own.st_mode, own.st_dev, own.st_ino) for name in (".", "..")]
    if held.file is None:
        return found + [(name, 0, own.st_dev, own.st_ino) for name in held.node.made_up_names()]
    with os.scandir(held.fd) as entries:
        return found + [(entry.name, _type_of(entry), own.st_dev, entry.inode()) for entry in entries]


def _type_of(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return stat.S_IFLNK
    if entry.is_dir():
        return stat.S_IFDIR
    return stat.S_IFREG if entry.is_file() else 0


def _target(held: _Fid) -> tuple[int | str, bool]:
    """What to change, and whether to follow it. A file that has no name can still be changed while it is open."""
    if held.file:
        return held.fd, True
    with suppress(FileNotFoundError):
        if os.path.lexists(host := held.node.on_host()):
            return host, False
    if file := held.node.open_file():
        return file.fd, True
    raise failure(errno.ENOENT)


def _has_both_times(which: int) -> bool:
    return bool(which & ninep.SET_ATIME and which & ninep.SET_MTIME)


def _times(old: os.stat_result, which: int, given: tuple[int, ...]) -> tuple[int, int]:
    def one(is_set: int, is_given: int, seconds: int, nanoseconds: int, kept: int) -> int:
        if not which & is_set:
            return kept
        return seconds * _NANOSECONDS + nanoseconds if which & is_given else time.time_ns()

    return (
        one(ninep.SET_ATIME, ninep.ATIME_GIVEN, given[0], given[1], old.st_atime_ns),
        one(ninep.SET_MTIME, ninep.MTIME_GIVEN, given[2], given[3], old.st_mtime_ns),
    )
