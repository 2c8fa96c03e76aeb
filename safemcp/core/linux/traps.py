"""seccomp user notification: answering system calls on behalf of a confined process."""

import ctypes
import errno
import os
import struct
from contextlib import suppress

from safemcp.core.linux.files import closing, ioctl
from safemcp.core.linux.processes import pidfd_getfd, pidfd_open
from safemcp.core.linux.syscalls import NAME_OF, syscall

SECCOMP_IOCTL_NOTIF_RECV = 0xC0502100
SECCOMP_IOCTL_NOTIF_SEND = 0xC0182101
SECCOMP_IOCTL_NOTIF_ID_VALID = 0x40082102
SECCOMP_IOCTL_NOTIF_ADDFD = 0x40182103
SECCOMP_IOCTL_NOTIF_SET_FLAGS = 0x40082104
SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP = 1
SECCOMP_USER_NOTIF_FLAG_CONTINUE = 1
SECCOMP_ADDFD_FLAG_SETFD = 1
SECCOMP_ADDFD_FLAG_SEND = 2
PATH_MAX = 4096

_USUAL_PATH = 256
_NOTIFICATION = struct.Struct("=QI4xi4x8x6Q")  # id, thread, the call's number, its arguments
_RESPONSE = struct.Struct("=QqiI")  # id, value, minus the errno, flags
_IOVEC = struct.Struct("=QQ")  # address, length
_ADD_FD = struct.Struct("=QIIII")  # id, flags, our descriptor, the number that it is to have, its flags


def wake_on_one_processor(listener: int) -> None:
    """The caller and the supervisor take turns, so waking each other in place is quicker. It needs Linux 6.6."""
    with suppress(OSError):
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)


class Trap:
    """One trapped call. Its thread sleeps until we answer, but other threads can change its memory meanwhile.

    Answer it with our own signals held. One that interrupts the answer can lose it, and one that interrupts the handing
    over of a descriptor fails the call, or on some kernels makes it return 0.

    Attributes:
        pid: The thread that made it.
        name: The call's name, or "" for one that we have no number for.
        args: Its six registers.
    """

    def __init__(self, listener: int) -> None:
        self._listener = listener
        buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
        ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, buffer)
        self._id, self.pid, number, *self.args = _NOTIFICATION.unpack(buffer.raw)
        self.name = NAME_OF.get(number, "")

    def int_arg(self, position: int) -> int:
        return ctypes.c_int(self.args[position]).value

    def long_arg(self, position: int) -> int:
        return ctypes.c_long(self.args[position]).value

    def confirm(self) -> None:
        """Raises unless the thread still waits, and so `pid` still meant it when we last used it."""
        ioctl(self._listener, SECCOMP_IOCTL_NOTIF_ID_VALID, struct.pack("=Q", self._id))

    def read(self, address: int, size: int) -> bytes:
        """Up to `size` bytes of its memory; fewer where the mapping ends."""
        with closing(os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)) as memory:
            try:
                return os.pread(memory, size, address)
            except (OSError, OverflowError):
                raise OSError(errno.EFAULT, "bad address") from None

    def write(self, address: int, data: bytes) -> None:
        buffer = ctypes.create_string_buffer(data, len(data))
        ours, theirs = _IOVEC.pack(ctypes.addressof(buffer), len(data)), _IOVEC.pack(address, len(data))
        self.confirm()
        syscall("process_vm_writev", self.pid, ours, 1, theirs, 1, 0)

    def read_path(self, address: int) -> str:
        data = self.read(address, _USUAL_PATH)
        if b"\0" not in data:
            data = self.read(address, PATH_MAX)
        path, terminated, _ = data.partition(b"\0")
        if not terminated:
            code = errno.ENAMETOOLONG if len(data) == PATH_MAX else errno.EFAULT
            raise OSError(code, os.strerror(code))
        return os.fsdecode(path)

    def descriptor_flags(self, fd: int) -> int:
        """Those of one of its descriptors, O_CLOEXEC included."""
        try:
            return int(self._proc_field(f"fdinfo/{fd}", b"\nflags:"), 8)
        except FileNotFoundError:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF)) from None

    def inode(self, fd: int) -> int:
        """That of one of its descriptors."""
        try:
            return os.stat(f"/proc/{self.pid}/fd/{fd}").st_ino
        except FileNotFoundError:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF)) from None

    def socket_protocol(self, fd: int) -> str:
        """The kernel's name for it, such as TCP or UNIX-STREAM."""
        try:
            return os.getxattr(f"/proc/{self.pid}/fd/{fd}", "system.sockprotoname").rstrip(b"\0").decode()
        except OSError as error:
            code = errno.EBADF if error.errno == errno.ENOENT else errno.ENOTSOCK
            raise OSError(code, os.strerror(code)) from None

    def umask(self) -> int:
        return int(self._proc_field("status", b"\nUmask:"), 8)

    def process_id(self) -> int:
        return int(self._proc_field("status", b"\nTgid:"))

    def program_name(self) -> str:
        return os.fsdecode(self._proc_field("status", b"Name:"))

    def terminal(self) -> int:
        """The device of its controlling terminal, or 0. psutil would give a name, from the host's /dev."""
        with closing(os.open(f"/proc/{self.pid}/stat", os.O_RDONLY)) as fd:
            _state, _parent, _group, _session, device, *_ = os.read(fd, 512).rpartition(b")")[2].split()
        return int(device)

    def take(self, fd: int) -> int:
        """A copy of one of its descriptors."""
        with closing(pidfd_open(self.process_id())) as pidfd:
            self.confirm()
            return pidfd_getfd(pidfd, fd)

    def _proc_field(self, file: str, name: bytes) -> bytes:
        """Read directly: psutil has none of these for a thread, and this is on the path of a command's every write."""
        with closing(os.open(f"/proc/{self.pid}/{file}", os.O_RDONLY)) as fd:
            _, found, rest = os.read(fd, 512).partition(name)
        if not found:  # the thread is ending
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        return rest.partition(b"\n")[0].strip()

    def give(self, fd: int, *, replacing: int | None = None, cloexec: bool = True) -> int:
        """Put a copy of our descriptor into the process, and return the number that it has there."""
        flags = 0 if replacing is None else SECCOMP_ADDFD_FLAG_SETFD
        request = _ADD_FD.pack(self._id, flags, fd, replacing or 0, os.O_CLOEXEC if cloexec else 0)
        return ioctl(self._listener, SECCOMP_IOCTL_NOTIF_ADDFD, request)

    def succeed_with(self, fd: int, *, cloexec: bool) -> None:
        """Give it a descriptor as the call's result. From Linux 5.14 that is one step, which no signal can split."""
        request = _ADD_FD.pack(self._id, SECCOMP_ADDFD_FLAG_SEND, fd, 0, os.O_CLOEXEC if cloexec else 0)
        try:
            ioctl(self._listener, SECCOMP_IOCTL_NOTIF_ADDFD, request)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.succeed(self.give(fd, cloexec=cloexec))

    def succeed(self, value: int = 0) -> None:
        self._respond(value, 0, 0)

    def fail(self, code: int) -> None:
        self._respond(0, -code, 0)

    def resume(self) -> None:
        """Let the kernel run the call. Never on the strength of its memory, which may have changed since we read it."""
        self._respond(0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE)

    def _respond(self, value: int, error: int, flags: int) -> None:
        with suppress(OSError):  # it was interrupted or killed
            ioctl(self._listener, SECCOMP_IOCTL_NOTIF_SEND, _RESPONSE.pack(self._id, value, error, flags))
