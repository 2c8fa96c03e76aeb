"""Lines of JSON-RPC, read so that the other side cannot find in one something that we did not.

Parsers disagree about a repeated key, bad UTF-8 and whether a carriage return ends a line. Such a line is passed on as
we understood it, written out again. Every other line is passed on byte for byte.
"""

import collections
import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

MAX_LINE = 64 << 20

Json = dict[str, Any]
Id = int | float | str

_CHUNK = 1 << 16
_EDGE = 512  # of a line that cannot be read, this much of each end is searched for its id
_ID = rb'"id"\s*:\s*(-?(?:0|[1-9]\d{0,17})|"[\w .:/-]*")'
_ID_FIRST = re.compile(rb'\s*\{\s*(?:"(?:jsonrpc|method)"\s*:\s*"[^"]*"\s*,\s*)*' + _ID + rb"\s*,")
_ID_LAST = re.compile(rb",\s*" + _ID + rb'\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*\Z')
_METHOD = re.compile(r"[!-~]+")
# The keys that decisions rest on. Go's parser, for one, takes "NAME" for "name".
_DECISIVE = {
    key.upper(): key
    for key in ("id", "method", "params", "result", "name", "tools", "prompts", "resourceTemplates", "instructions")
}


class Line(NamedTuple):
    value: Any
    data: bytes  # what to pass on


class Unreadable(NamedTuple):
    why: str
    start: bytes
    id: Id | None  # a guess, good only for telling someone who waits that no answer will come
    is_request: bool


class _RepeatedKey(Exception):
    pass


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise _RepeatedKey
    return value


_strictly = json.JSONDecoder(object_pairs_hook=_without_repeats).decode


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def read_lines(fd: int) -> Iterator[Line | Unreadable]:
    with open(fd, "rb", _CHUNK) as stream:
        while data := stream.readline(MAX_LINE):
            if len(data) == MAX_LINE and not data.endswith(b"\n"):
                end = data[-_EDGE:]
                while not end.endswith(b"\n") and (more := stream.readline(_CHUNK)):
                    end = end[-_EDGE:] + more
                yield _unreadable(f"it is longer than {MAX_LINE >> 20} MiB", data, end)
            elif not data.isspace():
                yield parse(data)


def parse(data: bytes) -> Line | Unreadable:
    try:
        try:
            if data.endswith(b"\n") and data.find(b"\r", 0, -2) < 0:
                return Line(_strictly(data.decode()), data)
        except (_RepeatedKey, ValueError):
            pass
        value = json.loads(data.decode("utf-8-sig", "replace"))
        return Line(value, encode(value))
    except (ValueError, RecursionError):
        return _unreadable("it is not JSON, or is nested too deeply", data, data)


def _unreadable(why: str, start: bytes, end: bytes) -> Unreadable:
    start, end = start[:_EDGE], end[-_EDGE:]
    found = _ID_FIRST.match(start) or _ID_LAST.search(end)
    return Unreadable(why, start, json.loads(found[1]) if found else None, b'"method"' in start)


def flaw(message: Any) -> str | None:
    """Why two programs might not agree on what this message is."""
    if type(message) is not dict:
        return "it is not an object"
    if not isinstance(message.get("id"), Id | None):
        return "its id is neither text nor a number"
    if "method" in message:
        method, body = message["method"], message.get("params")
        if type(method) is not str or not _METHOD.fullmatch(method):
            return "its method is not a plain name"
        if "result" in message:
            return "it is both a request and a response"
    else:
        body = message.get("result")
    for key in (*message, *body) if type(body) is dict else message:
        if "\0" in key or _DECISIVE.get(key.upper(), key) != key:
            return f"its key {key[:40]!a} could be taken for another"
    return None


class Outlet:
    """Where lines go. `put` fixes their order and never blocks, so that `flush` can wait with no other lock held."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._queue: collections.deque[bytes | None] = collections.deque()
        self._writing = threading.Lock()

    @property
    def has_lines(self) -> bool:
        return bool(self._queue)

    def put(self, data: bytes | None) -> None:
        """None closes it."""
        self._queue.append(data)

    def flush(self) -> None:
        if not self._queue:
            return
        with self._writing:
            while self._queue:
                data = self._queue.popleft()
                if self._fd >= 0 and (data is None or not self._write(data)):
                    os.close(self._fd)
                    self._fd = -1

    def _write(self, data: bytes) -> bool:
        with suppress(OSError):  # the reader has gone
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self._fd, rest) :]
            return True
        return False
