"""Whether one value may come along. No reason that is given here quotes a value that could be a secret."""

import os
import re
import stat
import struct
import urllib.parse

from safemcp.core.policy.paths import within_any
from safemcp.core.policy.rules import Rules
from safemcp.core.sandbox.toolchains import links_on
from safemcp.home.formats import decode

MAX_FILE = 1 << 20
_MAX_STORE = 8 << 20
_SYSTEM_STORES = ("/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust")
_MAX_VALUE = 4096
_PEM = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE|X509 CRL)-----[A-Za-z0-9+/=\s]*-----END \1-----")
_JKS = b"\xfe\xed\xfe\xed\0\0\0\2"
_JKS_CERTIFICATE = 2
# Some registries put the token in the path. A long run of letters with digits, or of both cases, is taken for one.
_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w=+%-]{16,}|(?=(?:.*[A-Z]){4})(?=.*[a-z])[\w=+%-]{16,}")
_WORDS = re.compile(r"[a-z]+\d{0,4}(?:[-_](?:[a-z]+\d{0,4}|\d{1,4}))+")


class Left(Exception):
    """Why a setting or a file stays behind."""


def changeable(path: str, rules: Rules) -> bool:
    """Whether a command could have written this file, or chosen where its path leads."""
    return rules.refusal(os.path.realpath(path), "write") is None or _redirectable(path, rules)


def _redirectable(path: str, rules: Rules) -> bool:
    return any(rules.refusal(link, "write") is None for link, _ in links_on(path))


def read_bytes(path: str, rules: Rules, limit: int = MAX_FILE) -> bytes:
    """Raises Left, or FileNotFoundError."""
    if _redirectable(path, rules):
        raise Left("it is reached through a link that commands can change")
    if rules.conceals(os.path.realpath(path)):
        raise Left("the policy hides it")
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            raw = file.read(limit + 1) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(path) from None
    except OSError as error:
        raise Left(f"it cannot be read: {error.strerror}") from None
    if len(raw) > limit:
        raise Left(f"it is over {limit >> 20} MiB")
    return raw


def read_text(path: str, rules: Rules) -> str:
    return decode(read_bytes(path, rules))


def text(value: str) -> str:
    if len(value) > _MAX_VALUE or re.search(r"://|[\x00-\x1f\ufffd]", value):
        raise Left("it is not one plain line of UTF-8")
    return value


def word(value: str) -> str:
    if len(value) > _MAX_VALUE or not re.fullmatch(r"(?:[\w\s.,:*!^~+/<>=()\[\]\"'-])*", value) or "://" in value:
        raise Left("its value is not of the expected kind")
    return value


def url(value: str) -> tuple[str, str]:
    """The URL without its user and password, and the HOST[:PORT] that it needs."""
    if "$" in value:
        raise Left("it refers to a variable")
    try:
        parts = urllib.parse.urlsplit(value)
        port = parts.port
    except ValueError:
        raise Left("it is not a plain URL") from None
    place = parts.netloc.rpartition("@")[2]
    scheme = parts.scheme.rpartition("+")[2]
    if len(value) > _MAX_VALUE or scheme not in ("http", "https", "git") or not re.fullmatch(r"[\w.:\[\]-]+", place):
        raise Left("it is not an http, https or git URL")
    steps = re.split(r"[/.:~]", parts.path)
    tokens = [step for step in steps if _TOKEN.fullmatch(step) and not _WORDS.fullmatch(step)]
    if parts.query or parts.fragment or tokens or re.search(r"[@;=\s]", parts.path.replace("/@", "/")):
        raise Left("its URL may hold a token")
    host = place.removesuffix(f":{port}") if port in (80, 443) else place
    return parts._replace(netloc=place).geturl(), host.lower()


def certificates(value: str, rules: Rules) -> str:
    """The path of a file or directory, if it holds certificates and nothing else."""
    path = os.path.expanduser(text(value))
    if not os.path.isabs(path):
        raise Left("it is not an absolute path")
    if within_any(os.path.normpath(path), (*rules.directories, *_SYSTEM_STORES)):
        return path  # nothing more becomes readable for it
    if changeable(path, rules):
        raise Left("commands can change the store that it names")
    try:
        files = [entry.path for entry in os.scandir(path)] if os.path.isdir(path) else [path]
        if not all(_only_certificates(read_bytes(file, rules, _MAX_STORE)) for file in files):
            raise Left("the store that it names holds more than certificates, or is neither PEM nor JKS")
    except OSError:
        raise Left("the store that it names cannot be read") from None
    return path


def _only_certificates(raw: bytes) -> bool:
    if raw.startswith(_JKS):
        return _only_certificates_in_jks(raw)
    rest, count = _PEM.subn(b"", raw)
    # Bundles label their certificates, with a comment or with a name and a line under it.
    rest = re.sub(rb"(?m)^(?:#.*|.*\n=+\r?|(?:subject|issuer) ?=.*)$", b"", rest.removeprefix(b"\xef\xbb\xbf"))
    return count > 0 and not rest.strip() and b"PRIVATE KEY" not in raw


def _only_certificates_in_jks(raw: bytes) -> bool:
    """An entry is a tag, an alias, a date, a type and the certificate. A digest of 20 bytes ends the file."""
    try:
        (count,) = struct.unpack_from(">I", raw, len(_JKS))
        at = len(_JKS) + 4
        for _ in range(count):
            tag, alias_size = struct.unpack_from(">IH", raw, at)
            if tag != _JKS_CERTIFICATE:
                return False
            at += 6 + alias_size + 8
            at += 2 + struct.unpack_from(">H", raw, at)[0]
            at += 4 + struct.unpack_from(">I", raw, at)[0]
    except struct.error:
        return False
    return at + 20 == len(raw)
