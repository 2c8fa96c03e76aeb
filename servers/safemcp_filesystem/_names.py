"""How a name is written in a result, so that it can be passed back."""

import re

# Only the bytes that `shown` can produce count as escapes, so that systemd's `dev\x2dsda` stays an ordinary name.
_CODE = r"x(?:0[1-9a-f]|[189a-f][0-9a-f]|5c|7f)"
_ESCAPES = re.compile(rf"(?:\\{_CODE})+")
_AWKWARD = re.compile(rf"[\x01-\x1f\x7f-\x9f\u2028\u2029\udc80-\udcff]|\\(?={_CODE})")


def shown(name: str) -> str:
    r"""A name or path on one line of valid Unicode: undecodable bytes and control characters become \xNN."""
    if name.isprintable() and "\\" not in name:
        return name
    return _AWKWARD.sub(_escape, name)


def unshown(text: str) -> str:
    """The inverse of `shown`."""
    if "\\" not in text:
        return text
    return _ESCAPES.sub(_unescape, text)


def echoed(given: str) -> str:
    """A caller's own spelling of a path, unless that would break the line."""
    return given if given.isprintable() else shown(given)


def _escape(found: re.Match[str]) -> str:
    return "".join(f"\\x{byte:02x}" for byte in found[0].encode(errors="surrogateescape"))


def _unescape(found: re.Match[str]) -> str:
    return bytes.fromhex(found[0].replace("\\x", "")).decode(errors="surrogateescape")
