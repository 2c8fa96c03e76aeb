"""Asking the routing table, over netlink. No packet is sent."""

import errno
import ipaddress
import os
import socket
import struct

RTM_NEWROUTE = 24
RTM_GETROUTE = 26
NLM_F_REQUEST = 1
RTA_DST = 1
RTN_UNICAST = 1

_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_ROUTE = struct.Struct("=BB10x")  # rtmsg: family, the destination's length in bits
_ATTRIBUTE = struct.Struct("=HH")  # rtattr: length, type
_REPLY = struct.Struct("=4xH10xi3xB")  # the message's type; then an error's code, or a route's type


def is_own(address: str) -> bool:
    """Whether packets for this address would be delivered to this machine."""
    packed = ipaddress.ip_address(address).packed
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    query = _ROUTE.pack(family, 8 * len(packed)) + _ATTRIBUTE.pack(_ATTRIBUTE.size + len(packed), RTA_DST) + packed
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(query), RTM_GETROUTE, NLM_F_REQUEST) + query)
        kind, error, route_type = _REPLY.unpack_from(kernel.recv(4096))
    if kind == RTM_NEWROUTE:
        return bool(route_type != RTN_UNICAST)
    if -error in (errno.ENETUNREACH, errno.EHOSTUNREACH):
        return False
    raise OSError(-error, os.strerror(-error))
