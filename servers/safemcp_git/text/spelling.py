"""The spellings of one name or pattern: as git stores it, as a result prints it, and composed or decomposed."""

import os
import re
import unicodedata

_RAW_BYTE = re.compile("[\udc80-\udcff]")  # as os.fsdecode gives one that is not UTF-8
_PRINTED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])", re.IGNORECASE)
_REGEX_TOKEN = re.compile(r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?>(?:\[:\w+:\]|\\.|[^\]\\])*)\]|.", re.DOTALL)
_ESCAPE = re.compile(rb'\\([0-3][0-7]{2}|[abtnvfr"\\])')
_UNESCAPED = {bytes([letter]): bytes([byte]) for letter, byte in zip(b'abtnvfr"\\', b'\a\b\t\n\v\f\r"\\', strict=True)}
_ESCAPED = {byte: b"\\" + letter for letter, byte in _UNESCAPED.items()}


def decode(data: bytes) -> str:
    """A byte that is not UTF-8 appears as \\xNN."""
    return data.decode("utf-8", "backslashreplace")


def unquote(name: bytes) -> str:
    """The path that git wrote, in C quotes if it saw fit."""
    if len(name) > 1 and name.startswith(b'"') and name.endswith(b'"'):
        name = _ESCAPE.sub(lambda found: _UNESCAPED.get(found[1]) or bytes([int(found[1], 8)]), name[1:-1])
    return os.fsdecode(name)


def quote(path: str) -> bytes:
    """A path that stays on its line, spelt as git would."""
    name = os.fsencode(path)
    escaped = re.sub(rb'[\x00-\x1f\x7f"\\]', lambda found: _ESCAPED.get(found[0], b"\\%03o" % found[0][0]), name)
    return name if escaped == name else b'"%s"' % escaped


def escaped(text: str) -> str:
    """With each byte that is not UTF-8 as \\xNN."""
    return _RAW_BYTE.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", text)


def unescaped(text: str) -> str:
    return _PRINTED_BYTE.sub(lambda found: chr(0xDC00 + int(found[1], 16)), text)


def shown(path: str) -> str:
    """A name for a message. One that could forge or hide a line is in C quotes, as git would write it."""
    if escaped(path).isprintable():
        return escaped(path)
    inner = escaped(os.fsdecode(quote(f"\t{path}")))[len('"\\t') : -1]
    return '"' + "".join(c if c.isprintable() else "".join(f"\\{byte:03o}" for byte in c.encode()) for c in inner) + '"'


def key(name: str) -> str:
    """The same for all names that a reader cannot tell apart."""
    return unicodedata.normalize("NFC", escaped(name))


def is_unambiguous(text: str) -> bool:
    return text.isascii() and "\\" not in text and '"' not in text


def unquoted(text: str) -> str:
    """The name that `text` stands for, if a result printed it in quotes."""
    try:
        return unquote(os.fsencode(text))
    except UnicodeError:
        return text


def forms(text: str) -> list[str]:
    """What may be stored where `text` was typed, starting with `text` itself."""
    plain = unescaped(unquoted(text))
    return list(dict.fromkeys([text, plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain)]))


def either_form(pattern: str, *, literal: bool) -> str:
    """A regular expression in which each accented letter matches its composed and its decomposed form."""
    if literal:
        tokens = [f"\\{c}" if c.isascii() and c.isprintable() and not c.isalnum() else c for c in pattern]
    elif "(?<=" in pattern or "(?<!" in pattern:  # what looks behind must have one length
        return pattern
    else:
        tokens = _REGEX_TOKEN.findall(pattern)
    letters: list[str] = []
    for token in tokens:
        if letters and letters[-1][0].isalpha() and _joins_the_last(token):
            letters[-1] += token
        else:
            letters.append(token)
    return "".join(map(_alternatives, letters))


def _joins_the_last(token: str) -> bool:
    is_hangul_vowel_or_final = "\u1160" <= token <= "\u11ff"
    return len(token) == 1 and (is_hangul_vowel_or_final or unicodedata.category(token).startswith("M"))


def _alternatives(token: str) -> str:
    composed = unicodedata.normalize("NFC", token)
    if token.isascii() or token.startswith("\\"):
        return token
    if token.startswith("[^"):
        return composed
    if token.startswith("["):
        choices = [*(unicodedata.normalize("NFD", c) for c in composed if c.isalpha() and not c.isascii()), composed]
    else:
        choices = [token, composed, unicodedata.normalize("NFD", token)]
    choices = list(dict.fromkeys(choices))
    return f"(?:{'|'.join(choices)})" if len(choices) > 1 else token
