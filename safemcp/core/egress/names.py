"""The name stub: a command's DNS questions are answered here, and none is passed on.

An allowed name gets an address that stands for it. When the command connects to that, the gate decides the name.
"""

import asyncio
import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdtypes.IN.A  # dnspython would load these two at the first answer
import dns.rdtypes.IN.AAAA
import dns.rrset
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType

from safemcp.core.egress.reports import Reporter
from safemcp.core.policy.hosts import Hosts, canonical_host, is_address, is_loopback

STAND_INS = ipaddress.IPv4Network("198.19.128.0/17")  # set aside for benchmarks, so no real host is there
MAX_NAMES = STAND_INS.num_addresses - 2

_MAX_QUESTION = 512  # what follows is options, which are not read
_TTL = 60
_LOOPBACK = {RdataType.A: "127.0.0.1", RdataType.AAAA: "::1"}
_REVERSE = (".in-addr.arpa", ".ip6.arpa")


class StandIns:
    """An address is never given to a second name, since a program may remember it for as long as it runs."""

    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def address_for(self, name: str) -> str | None:
        """None if there is none left."""
        if name not in self._addresses and len(self._addresses) < MAX_NAMES:
            address = str(STAND_INS[len(self._addresses) + 1])
            self._addresses[name] = address
            self._names[address] = name
        return self._addresses.get(name)

    def name_of(self, address: str) -> str | None:
        return self._names.get(address)


class Stub:
    """For one command. A name must pass every one of `lists`, of which the first is the proxy's own."""

    def __init__(self, lists: Sequence[Hosts], stand_ins: StandIns, reporter: Reporter) -> None:
        self._lists = lists
        self._stand_ins = stand_ins
        self._reporter = reporter

    async def serve(self, stream: socket.socket) -> None:
        """One question at a time, so a flood waits in the kernel's buffer, which is bounded."""
        loop = asyncio.get_running_loop()
        stream.setblocking(False)
        is_paired = stream.type == socket.SOCK_SEQPACKET
        with suppress(OSError):
            while True:
                await asyncio.sleep(0)  # a socket that is always ready would otherwise keep the loop to itself
                packet, sender = await loop.sock_recvfrom(stream, _MAX_QUESTION)
                if is_paired and not packet:
                    return
                if reply := await self.answer(packet):
                    with suppress(OSError):  # a client that does not read loses its answer
                        if is_paired:
                            stream.send(reply, socket.MSG_NOSIGNAL)
                        else:
                            stream.sendto(reply, sender)

    async def answer(self, packet: bytes) -> bytes | None:
        """None drops the packet."""
        try:
            query = dns.message.from_wire(packet, question_only=True)
        except dns.exception.DNSException:
            return None
        if query.flags & dns.flags.QR:
            return None
        reply = dns.message.Message(query.id)
        reply.flags = dns.flags.QR | dns.flags.RA | (query.flags & dns.flags.RD)
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            reply.set_rcode(dns.rcode.FORMERR)
        else:
            reply.question = query.question
            reply.set_rcode(await self._look_up(query.question[0], reply.answer))
        return reply.to_wire()

    async def _look_up(self, question: dns.rrset.RRset, answers: list[dns.rrset.RRset]) -> dns.rcode.Rcode:
        try:
            name = canonical_host(question.name.to_text())
        except ValueError:
            return dns.rcode.NXDOMAIN
        if question.rdclass != RdataClass.IN or is_address(name) or name.endswith(_REVERSE):
            return dns.rcode.NXDOMAIN
        if is_loopback(name):
            address = _LOOPBACK.get(question.rdtype)
        elif not _allow_on_some_port(self._lists, name):
            await self._deny(name)
            return dns.rcode.NXDOMAIN
        elif question.rdtype != RdataType.A:
            address = None
        elif not (address := self._stand_ins.address_for(name)):
            reason = f"A name was not looked up: one sandbox may look up {MAX_NAMES}. Use the proxy in $HTTPS_PROXY."
            self._reporter.note_limit("names", reason)
            return dns.rcode.SERVFAIL
        if address:
            answers.append(dns.rrset.from_text(question.name, _TTL, RdataClass.IN, question.rdtype, address))
        return dns.rcode.NOERROR

    async def _deny(self, name: str) -> None:
        if name == socket.gethostname().lower():  # many programs look it up, and carry on without it
            return
        flag = f"--allow-host {name}"
        remedy = f"The operator can allow it with {flag} (add :PORT for a port other than 80 and 443)."
        if _allow_on_some_port(self._lists[:1], name):
            remedy = "The server may reach it, but this caller or tool is held to fewer hosts."
        message = f"The name {name} was not looked up: that host is not allowed. {remedy}"
        await self._reporter.deny(name, message, "not among the command's hosts")


def _allow_on_some_port(lists: Sequence[Hosts], name: str) -> bool:
    ports = {port for hosts in lists for port in hosts.ports_named_for(name)}
    ports.add(0)  # stands for every port that no pattern names
    return any(all(hosts.match(name, port) for hosts in lists) for port in ports)
