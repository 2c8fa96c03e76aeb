"""Socket addresses, as a command writes them."""

import errno
import ipaddress
import os
import socket
from typing import NamedTuple

from safemcp.core.linux.constants import SOCKADDR_FAMILY, SOCKADDR_IN, SOCKADDR_IN6, SOCKADDR_STORAGE_SIZE
from safemcp.core.linux.traps import Trap
from safemcp.core.sandbox.broker.writes import failure

_LAYOUTS = {socket.AF_INET: SOCKADDR_IN, socket.AF_INET6: SOCKADDR_IN6}


class Internet(NamedTuple):
    """`written` is the address for a socket of the command's family, which may wrap an IPv4 one."""

    written: str
    port: int

    @property
    def host(self) -> str:
        """In canonical form."""
        address = ipaddress.ip_address(self.written)
        return str(getattr(address, "ipv4_mapped", None) or address)

    @property
    def is_local(self) -> bool:
        """Loopback, or the address that stands for every one."""
        address = ipaddress.ip_address(self.host)
        return address.is_loopback or address.is_unspecified

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.written else socket.AF_INET

    def packed(self) -> bytes:
        address = socket.inet_pton(self.family, self.written)
        return SOCKADDR_FAMILY.pack(self.family) + _LAYOUTS[self.family].pack(self.port, address)


class Unix(NamedTuple):
    """A path, an abstract name if it starts with NUL, or nothing."""

    name: bytes

    @property
    def path(self) -> str:
        """Empty unless it is one."""
        return os.fsdecode(self.name.partition(b"\0")[0])

    def packed(self) -> bytes:
        return SOCKADDR_FAMILY.pack(socket.AF_UNIX) + (os.fsencode(self.path) + b"\0" if self.path else self.name)


class Other(NamedTuple):
    family: int


def read(trap: Trap, address: int, length: int) -> Internet | Unix | Other:
    if not SOCKADDR_FAMILY.size <= length <= SOCKADDR_STORAGE_SIZE:
        raise failure(errno.EINVAL)
    raw = trap.read(address, length)
    if len(raw) < length:
        raise failure(errno.EFAULT)
    [family], rest = SOCKADDR_FAMILY.unpack_from(raw), raw[SOCKADDR_FAMILY.size :]
    if family == socket.AF_UNIX:
        return Unix(rest)
    layout = _LAYOUTS.get(family)
    if layout is None:
        return Other(family)
    if len(rest) < layout.size:
        raise failure(errno.EINVAL)
    port, packed = layout.unpack_from(rest)
    return Internet(socket.inet_ntop(family, packed), port)
