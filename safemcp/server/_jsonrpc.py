"""From a client's bytes to a JSON-RPC message, within the limits, and back. No I/O happens here."""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import pydantic_core
from mcp_types import (
    INVALID_REQUEST,
    PARSE_ERROR,
    ElicitResult,
    ErrorData,
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    JSONRPCResponse,
)

from safemcp.server._limits import Limits

ROOTS_KEY = "roots"
APPROVAL_KEY = "approval"
ANSWER_KEY = "answer"

# At one level of a message. Arguments are checked on the event loop, and each bad one costs an error.
_MAX_MEMBERS = 50_000
# In a whole message. Parsed, a value of three bytes can take two hundred.
_MAX_VALUES = 250_000
_SCAN = 1 << 16
_LONG_TEXT = 1 << 15
_PIECE = 1 << 17

# SDKs put the id before the parameters or after them.
_ID = rb'"id"\s*:\s*(-?\d{1,18}|"[ !#-\[\]-~]{0,200}")'
_ID_FIRST = re.compile(rb"\s*\{[^{\[]*?" + _ID)
_ID_LAST = re.compile(_ID + rb"[^{}\[\]]*\}\s*$")
# A quote, unless exactly one backslash comes before it.
_MAYBE_CLOSING = re.compile(rb'"(?<![^\\]\\")')


class Rejected(Exception):
    """Carries the answer to a message that cannot be served, under its id if that can be found."""

    oversized = False

    def __init__(self, raw: bytes, code: int, reason: str) -> None:
        found = _ID_FIRST.match(raw[:1024]) or _ID_LAST.search(raw[-1024:])
        request_id = None
        with suppress(ValueError):
            request_id = json.loads(found[1]) if found else None
        self.reply = JSONRPCError(jsonrpc="2.0", id=request_id, error=ErrorData(code=code, message=reason))


def too_large(raw: bytes, limits: Limits) -> Rejected:
    reason = f"The message is over {limits.max_message} bytes. Send it in smaller parts."
    rejection = Rejected(raw, INVALID_REQUEST, reason)
    rejection.oversized = True
    return rejection


def _too_deep(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        members = (item for box in level for item in (box.values() if type(box) is dict else box))
        if sum(map(len, level)) > _MAX_MEMBERS:
            return True
        level = [item for item in members if type(item) is dict or type(item) is list]
        if not level:
            return False
    return True


def has_too_many_values(raw: bytes) -> bool:
    """Judged without parsing: every value but the outermost follows a comma or an opening bracket outside a string.

    This agrees with the parser about where strings are up to the first syntax error, and the parser stops there.
    """
    if len(raw) <= _MAX_VALUES:
        return False
    count, in_string, pending = 0, False, b""
    for start in range(0, len(raw), _SCAN):
        piece = pending + raw[start : start + _SCAN]
        # An odd run of backslashes at the end escapes the first byte of the next piece.
        pending = b"\\" * ((len(piece) - len(piece.rstrip(b"\\"))) % 2)
        if in_string and (b'"' not in piece or not _MAYBE_CLOSING.search(piece)):
            continue
        parts = piece.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
        outside = b"".join(parts[1::2] if in_string else parts[0::2])
        count += outside.count(b",") + outside.count(b"[") + outside.count(b"{")
        if count > _MAX_VALUES:
            return True
        if len(parts) % 2 == 0:
            in_string = not in_string
    return False


def parse(raw: bytes, limits: Limits) -> JSONRPCMessage:
    if len(raw) > limits.max_message:
        raise too_large(raw, limits)
    if has_too_many_values(raw):
        reason = f"The message has over {_MAX_VALUES} values. Send it in smaller parts."
        raise Rejected(raw, INVALID_REQUEST, reason)
    try:
        data = pydantic_core.from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        if "recursion limit" not in str(error):
            raise Rejected(raw, PARSE_ERROR, f"Parse error: {error}. Send one line of valid UTF-8 JSON.") from None
        raise _nested(raw, limits) from None
    if type(data) is not dict:
        raise Rejected(b"", INVALID_REQUEST, "A message must be one JSON object. Send a batch's members one by one.")
    if _too_deep(data, limits.max_nesting):
        raise _nested(raw, limits)
    try:
        if "method" not in data:
            if roots := _mended_roots(data.get("result")):
                data["result"] = roots
            return JSONRPCError.model_validate(data) if "error" in data else JSONRPCResponse.model_validate(data)
        if data.get("id") is None and str(data["method"]).startswith("notifications/"):
            return JSONRPCNotification.model_validate(data)
        if type(params := data.get("params")) is dict and "inputResponses" in params:
            params["inputResponses"] = _only_what_we_ask(params["inputResponses"])
        return JSONRPCRequest.model_validate(data) if "id" in data else JSONRPCNotification.model_validate(data)
    except ValueError:
        reason = 'Not a JSON-RPC 2.0 message. Give "jsonrpc", "method", a string or integer "id", and object "params".'
        raise Rejected(raw if "method" in data else b"", INVALID_REQUEST, reason) from None


def _nested(raw: bytes, limits: Limits) -> Rejected:
    reason = f"The message nests over {limits.max_nesting} levels deep, or has over {_MAX_MEMBERS} values at one level."
    reason += " Send it in smaller parts."
    return Rejected(raw, INVALID_REQUEST, reason)


def _mended_roots(result: Any) -> dict[str, Any] | None:
    """The answer without the roots that cannot be used, or None if it is not a list of roots.

    Some clients send a plain path or a remote URI as a root, for which the SDK would refuse the whole answer.
    """
    if type(result) is not dict or type(roots := result.get("roots")) is not list:
        return None
    given = [root["uri"] for root in roots if type(root) is dict and type(root.get("uri")) is str]
    if roots and not given:
        return None
    uris = [f"file://{quote(uri)}" if uri.startswith("/") else uri for uri in given]
    return {"roots": [{"uri": uri} for uri in uris if uri.startswith("file:/")]}


def _only_what_we_ask(responses: Any) -> dict[str, Any]:
    """That is roots, a person's yes or no, and their answer to a tool. Whatever else is there counts as no answer."""
    if type(responses) is not dict:
        return {}
    kept = {}
    if roots := _mended_roots(responses.get(ROOTS_KEY)):
        kept[ROOTS_KEY] = roots
    match responses.get(APPROVAL_KEY):
        case {"action": "accept", "content": {"allow": bool(allow)}}:
            kept[APPROVAL_KEY] = {"action": "accept", "content": {"allow": allow}}
    if ANSWER_KEY in responses:
        with suppress(ValueError):
            kept[ANSWER_KEY] = ElicitResult.model_validate(responses[ANSWER_KEY]).model_dump(exclude_none=True)
    return kept


def encode(message: JSONRPCMessage) -> Iterator[bytes | memoryview]:
    """The message's line, in pieces, so that the client can read one while the next is being encoded.

    A long text that a result holds twice is encoded once, and never copied.
    """
    if type(message) is not JSONRPCResponse:
        yield message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"
        return

    def line(result: object) -> bytes:
        return pydantic_core.to_json({"jsonrpc": "2.0", "id": message.id, "result": result}) + b"\n"

    match result := message.result:
        case {"content": [{"text": str(text)} as block], "structuredContent": {"content": again} as data} if (
            len(text) > _LONG_TEXT and text == again
        ):
            mark = secrets.token_hex(16)
            marked = result | {"content": [block | {"text": mark}], "structuredContent": data | {"content": mark}}
            head, middle, tail = line(marked).split(mark.encode())
            # Only ASCII is sure to encode. Other text goes in one piece, so that a failure leaves no half line.
            step = _PIECE if text.isascii() else len(text)
            pieces: list[memoryview] = []
            for start in range(0, len(text), step):
                pieces.append(memoryview(pydantic_core.to_json(text[start : start + step]))[1:-1])
                if not start:
                    yield head
                yield pieces[-1]
            yield middle
            yield from pieces
            yield tail
        case _:
            yield line(result)
