"""Ending TLS in the proxy, which is done only for the hosts that have a secret."""

import asyncio
import datetime
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from safemcp.core.egress import streams
from safemcp.core.egress.loan import Loan
from safemcp.core.errors import PolicyError
from safemcp.core.linux.files import closing, memfd_create
from safemcp.core.policy.hosts import LOCALHOST, is_address

T = TypeVar("T")

_VALIDITY = datetime.timedelta(days=390)
_CLOCK_SLACK = datetime.timedelta(days=1)


class Authority:
    """One sandbox's. It signs for the secrets' hosts as it is made, and its key is then gone.

    Attributes:
        certificate: As PEM, for commands to trust.
        as_server: By host.
        as_client: It trusts the operator's roots alone.
    """

    def __init__(self, loan: Loan) -> None:
        self.certificate, chains = _issue({place.host for place in loan.places})
        self.as_server = {host: _server_context(chain) for host, chain in chains.items()}
        self.as_client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for path, roots in loan.roots.items():
            try:
                self.as_client.load_verify_locations(cadata=roots)
            except (ssl.SSLError, TypeError):  # the latter for a character that is not ASCII
                reason = f"The trust store {path} holds a damaged certificate."
                raise PolicyError("trust-store", reason, "Replace that file, or remove the certificate.") from None


def _issue(hosts: set[str]) -> tuple[str, dict[str, bytes]]:
    """The authority's certificate, and each host's with its key."""
    # Here, so that a proxy with no secret is spared the time and the memory.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.x509.oid import ExtendedKeyUsageOID

    def name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    pem, now = serialization.Encoding.PEM, datetime.datetime.now(datetime.UTC)
    signer, issuer = ec.generate_private_key(ec.SECP256R1()), name(f"safemcp sandbox {os.urandom(4).hex()}")

    def sign(subject: x509.Name, key: ec.EllipticCurvePublicKey, *extensions: x509.ExtensionType) -> bytes:
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer, subject, key, serial, now - _CLOCK_SLACK, now + _VALIDITY)
        own_id = x509.SubjectKeyIdentifier.from_public_key(key)
        signers_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
        for extension in (*extensions, own_id, signers_id):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(signer, hashes.SHA256()).public_bytes(pem)

    chains = {}
    for host in hosts:
        aliases = ("localhost", *LOCALHOST) if host in ("localhost", *LOCALHOST) else (host,)
        names = [
            x509.IPAddress(ipaddress.ip_address(each)) if is_address(each) else x509.DNSName(each) for each in aliases
        ]
        key = ec.generate_private_key(ec.SECP256R1())
        for_servers = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        chains[host] = sign(name("safemcp proxy"), key.public_key(), x509.SubjectAlternativeName(names), for_servers)
        chains[host] += key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    return sign(issuer, signer.public_key(), x509.BasicConstraints(True, 0), signs_certificates).decode(), chains


def _server_context(chain: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    with closing(memfd_create("chain")) as fd:  # OpenSSL reads a key only from a file
        os.write(fd, chain)
        context.load_cert_chain(f"/proc/self/fd/{fd}")
    return context


class TlsStream:
    """TLS over a socket that it does not own. One task may read while another writes.

    With a `host` it is the client. `early` is what the other side has sent already.
    """

    def __init__(self, stream: socket.socket, context: ssl.SSLContext, host: str | None, early: bytes = b"") -> None:
        self._stream = stream
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._incoming.write(early)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=host is None, server_hostname=host)
        self._sending = asyncio.Lock()

    async def handshake(self) -> None:
        await self._repeat(self._tls.do_handshake)
        await self._flush()

    async def read(self, size: int) -> bytes:
        pieces = []
        with suppress(ssl.SSLEOFError):  # many servers just close, and HTTP's framing tells if that cut an answer short
            pieces.append(await self._repeat(lambda: self._tls.read(size)))
        with suppress(ssl.SSLError):  # a read gives one record, and a large answer is quicker in larger pieces
            while pieces and pieces[-1] and (size := size - len(pieces[-1])) > 0:
                pieces.append(self._tls.read(size))
        return b"".join(pieces)

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def finish(self) -> None:
        """Say that nothing more will be written."""
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()

    async def _repeat(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                await self._flush()
                if data := await streams.read(self._stream):
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()

    async def _flush(self) -> None:
        if self._outgoing.pending:
            async with self._sending:
                await streams.write(self._stream, self._outgoing.read())
