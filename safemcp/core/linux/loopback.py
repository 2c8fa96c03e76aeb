"""Setting up the loopback device of a new network namespace, and undoing a connection."""

import socket
import struct
from contextlib import suppress

from safemcp.core.linux.constants import SIOCSIFADDR, SIOCSIFFLAGS, SOCKADDR_FAMILY
from safemcp.core.linux.files import ioctl
from safemcp.core.linux.syscalls import syscall

IFF_UP = 1

_FLAGS_REQUEST = struct.Struct("=16sH22x")  # ifreq: name, flags
_ADDRESS_REQUEST = struct.Struct("=16sH2x4s16x")  # ifreq: name, family, address


def raise_loopback() -> None:
    with socket.socket() as any_socket:
        ioctl(any_socket.fileno(), SIOCSIFFLAGS, _FLAGS_REQUEST.pack(b"lo", IFF_UP))


def add_second_address() -> None:
    """With only 127.0.0.1, libc takes it that there is no IPv4, and `AI_ADDRCONFIG` then finds no such address."""
    request = _ADDRESS_REQUEST.pack(b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
    with socket.socket() as any_socket:
        ioctl(any_socket.fileno(), SIOCSIFADDR, request)


def open_low_ports() -> None:
    """Let them be bound without a capability. In a container, /proc/sys may be read-only."""
    with suppress(OSError), open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w") as setting:
        setting.write("0")


def disconnect(fd: int) -> None:
    syscall("connect", fd, SOCKADDR_FAMILY.pack(socket.AF_UNSPEC), SOCKADDR_FAMILY.size)
