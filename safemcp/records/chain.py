"""The audit log's format, version 1. No I/O happens here.

A line is a JSON object in ASCII whose last key is `hash`: the SHA-256 of the bytes before `,"hash":`. Those hold
`prev`, the hash of the line before, so changing, removing or moving a line breaks the chain there.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

VERSION = 1
START = "0" * 64
OPENING = b'{"v":'
MAX_LINE = 4 << 20
_HASH_KEY = b',"hash":"'

Entry = dict[str, Any]


class Broken(ValueError):
    pass


def seal(entry: Entry, prev: str) -> tuple[bytes, str]:
    """The line and its hash."""
    body = json.dumps({"v": VERSION, **entry, "prev": prev}, separators=(",", ":")).encode()[:-1]
    digest = hashlib.sha256(body).hexdigest()
    return body + _HASH_KEY + digest.encode() + b'"}\n', digest


def ends_with(tail: bytes, digest: str) -> bool:
    """Whether these bytes finish the line that has this hash."""
    return tail.endswith(b"\n") and tail.rstrip(b"\r\n").endswith(digest.encode() + b'"}')


def unseal(line: bytes) -> Entry:
    """A line's entry, if it matches its own hash. A copy that went through Windows reads the same."""
    line = line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        raise Broken("it is not JSON") from None
    if not isinstance(entry, dict) or "v" not in entry:
        raise Broken("it is not an audit log's line")
    if entry["v"] != VERSION:
        raise Broken(f"it has version {str(entry['v'])[:20]!a}, and this release reads {VERSION}")
    body = line.rpartition(_HASH_KEY)[0]
    if line != body + _HASH_KEY + hashlib.sha256(body).hexdigest().encode() + b'"}':
        raise Broken("it does not match its hash, so it was changed")
    return entry


def follow(lines: Iterable[bytes]) -> Iterator[Entry | Broken]:
    """Each line's entry, or what is wrong with it."""
    prev: str | None = START
    for line in lines:
        try:
            entry = unseal(line)
        except Broken as broken:
            torn = not line.endswith(b"\n") and line.startswith(OPENING[: len(line)]) and len(line) < MAX_LINE
            yield Broken("it was cut short, as by a crash; the next server to write recovers it") if torn else broken
            prev = None
        else:
            linked = prev in (None, entry.get("prev"))
            yield (
                entry if linked else Broken("it does not follow the line before, so lines were removed, added or moved")
            )
            prev = entry["hash"]
