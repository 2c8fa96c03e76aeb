"""Which encoding a file has, and text to and from it. No I/O.

A BOM, valid UTF-8 or the caller's word settles the encoding. Anything else is chardet's guess, which a result must own
up to. Codecs are named with their byte order, so a BOM decodes to U+FEFF and encodes back like any other character.
"""

import codecs
import re
from dataclasses import dataclass
from typing import Literal

from safemcp import ToolError
from safemcp_filesystem.text.accents import normalized

SAMPLE = 64 * 1024  # how much of a file a guess is made from
BOM = "\ufeff"

_MARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # UTF-32's BOM starts with UTF-16's
_BOMS = {codec: BOM.encode(codec) for codec in _MARKED}
# These names ask for a BOM, and leave the byte order to the file. This is what they mean where it has no BOM yet.
_WITH_BOM = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
# Python counts these as text encodings, but no file is saved in them, and some take quadratic time.
_NOT_FOR_FILES = ("charmap", "idna", "punycode", "raw-unicode-escape", "unicode-escape")
_SEVEN_BIT = ("iso2022", "hz", "utf-7")  # any text in these is valid UTF-8 too
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Encoding:
    """A codec, and the reason to think that a file is in it. "valid" holds only for the bytes seen so far."""

    codec: str
    basis: Literal["valid", "bom", "named", "guess"]

    @property
    def is_wide(self) -> bool:
        """Whether ASCII takes more than one byte a character."""
        return self.codec.startswith(("utf-16", "utf-32"))

    @property
    def lossless(self) -> str:
        """The error handler that carries damaged parts through decoding and encoding unchanged."""
        return "surrogatepass" if self.is_wide else "surrogateescape"


UTF8 = Encoding("utf-8", "valid")


@dataclass(frozen=True)
class Named:
    """The encoding that a caller asked for.

    A call over many files sets `replaces_guesses_only`, since the files of one tree are seldom all in one encoding.
    """

    name: str
    replaces_guesses_only: bool = False

    @property
    def codec(self) -> str:
        return _WITH_BOM.get(self.name, self.name)

    def fits(self, codec: str) -> bool:
        """Whether this name can mean that codec: "utf-16" fits either byte order."""
        return codec == self.codec or codec in (f"{self.name}-le", f"{self.name}-be")


class NotText(ToolError):
    """The file is binary."""

    def __init__(self) -> None:
        super().__init__(
            "This is a binary file, not text. Use read_media_file to fetch it. If it is text after all, give encoding."
        )


def look_up(name: str | None, *, many_files: bool = False) -> Named | None:
    """A tool's `encoding` argument, checked."""
    if not name:
        return None
    try:
        "a".encode(name)  # unlike a look-up, this refuses codecs such as base64 and zlib
        canonical = codecs.lookup(name).name
    except (LookupError, ValueError):
        canonical = None
    if canonical is None or canonical in _NOT_FOR_FILES:
        raise ToolError(
            f"Unknown text encoding {name!r}. "
            "Give one such as utf-8, utf-16, cp1252, iso-8859-2, gbk or shift_jis, or leave encoding out."
        )
    return Named(canonical, replaces_guesses_only=many_files and not canonical.startswith(_SEVEN_BIT))


def plain(data: bytes) -> str | None:
    """The text, if this is plainly UTF-8. The quick answer for nearly every file."""
    if data.find(0, 0, SAMPLE) >= 0:
        return None
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def marked_codec(start: bytes) -> str | None:
    """The codec whose BOM a file starts with."""
    return next((codec for codec, bom in _BOMS.items() if start.startswith(bom)), None)


def identify(start: bytes, named: Named | None = None) -> Encoding:
    """A file's encoding, from its first SAMPLE bytes. Raises NotText. What follows them is for `reconsider`."""
    binding = named if named and not named.replaces_guesses_only else None
    if marked := marked_codec(start):
        if binding and not binding.fits(marked):
            raise ToolError(
                f"The file starts with the BOM of {marked}, so it is not {binding.name}. Leave encoding out."
            )
        return Encoding(marked, "bom")
    if binding:
        # With no BOM to give the byte order that "utf-16" leaves open, only a guess can.
        if binding.name in ("utf-16", "utf-32") and (guess := _guess(start)) and binding.fits(guess.codec):
            return guess
        return Encoding(binding.codec, "named")
    is_valid = _first_invalid(start, final=len(start) < SAMPLE) is None
    if is_valid and 0 not in start:  # ASCII in UTF-16 is valid UTF-8 as well, and so is many a binary file
        return UTF8
    guess = _guess(start)
    if guess is None:
        raise NotText
    if is_valid and not guess.is_wide:
        return UTF8
    return Encoding(named.codec, "named") if named else guess


def identify_whole(data: bytes, named: Named | None = None) -> Encoding:
    """The encoding of a file that is all in memory. Raises NotText."""
    return reconsider(identify(data[:SAMPLE], named), data, named, final=True)


def reconsider(encoding: Encoding, data: bytes, named: Named | None = None, *, final: bool) -> Encoding:
    """The encoding in the light of more of the file: a legacy file may have its first accent far down.

    `data` starts at a character. Unless it is `final`, it may end inside one.
    """
    if encoding.basis != "valid" or (invalid := _first_invalid(data, final=final)) is None:
        return encoding
    if named:
        return Encoding(named.codec, "named")
    start = max(data.rfind(b"\n", 0, invalid) + 1, invalid - SAMPLE // 2)
    # Each tool sees a different stretch of the ASCII around the accents. Without it, they give chardet the same lines.
    lines = data[start : start + SAMPLE].splitlines(keepends=True)
    guess = _guess(b"".join(line for line in lines if not line.isascii()))
    if guess is None or guess.is_wide:  # the file's start has ruled both out
        return Encoding("utf-8", "guess")
    return guess


class Decoder:
    """Decodes a file block by block, for display. `encoding` is what it has been taken for so far."""

    def __init__(self, start: bytes, named: Named | None) -> None:
        self.encoding = identify(start, named)
        self._named = named
        self._decoder = self._make_decoder()

    def decode(self, block: bytes, *, final: bool) -> str:
        try:
            return self._decoder.decode(block, final)
        except UnicodeError:
            if self.encoding.basis != "valid":
                raise undecodable(self.encoding) from None
        data = self._decoder.getstate()[0] + block
        self.encoding = reconsider(self.encoding, data, self._named, final=final)
        self._decoder = self._make_decoder()
        return self.decode(data, final=final)

    def _make_decoder(self) -> codecs.IncrementalDecoder:
        errors = "strict" if self.encoding.basis == "valid" else "replace"
        return codecs.getincrementaldecoder(self.encoding.codec)(errors)


def line_break(start: str) -> str:
    """What ends the lines of a file that starts so. Beside LF, a lone CR is an ordinary character."""
    return "\r" if "\r" in start[:-1] and "\n" not in start else "\n"


def undecodable(encoding: Encoding) -> ToolError:
    return ToolError(f"The file is not valid {encoding.codec}. If it is in another encoding, give that as encoding.")


def displayable(text: str) -> str:
    """Losslessly decoded text, with U+FFFD for its damaged parts."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def is_damaged(text: str) -> bool:
    """Whether losslessly decoded text holds bytes that are not valid in its encoding."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def storable(text: str, codec: str) -> str:
    """A caller's text in a form that the codec can hold, or an error that says what to do instead."""
    try:
        text.encode(codec)
    except UnicodeEncodeError as error:
        composed = normalized("NFC", text)
        if composed != text:  # legacy encodings have accented letters, and no accents on their own
            return storable(composed, codec)
        code = ord(text[error.start])
        if _SURROGATE.match(chr(code)):
            raise ToolError(f"The text holds half a surrogate pair (U+{code:04X}). Send whole characters.") from None
        raise ToolError(
            f"The file's encoding is {codec}, which cannot hold '{chr(code)}' (U+{code:04X}). Nothing was written. "
            "Use another character, or write the whole file as UTF-8 with write_file."
        ) from None
    return text


def encode(text: str, codec: str) -> bytes:
    """A caller's text as bytes."""
    try:
        return text.encode(codec)
    except UnicodeEncodeError:
        return storable(text, codec).encode(codec)


def encode_file(text: str, named: Named | None, old: Encoding) -> bytes:
    """A whole file's bytes. It keeps the BOM and byte order of the `old` one, if the name allows."""
    if named is None or named.name == "utf-8":
        return encode(text, "utf-8")
    bare = text.removeprefix(BOM)  # a read shows the BOM, so it may come back in the text
    codec = old.codec if named.fits(old.codec) else named.codec
    if named.name in _WITH_BOM or old == Encoding(codec, "bom"):
        return encode(BOM + bare, codec)
    return encode(text if codec in _MARKED else bare, codec)


def _first_invalid(data: bytes, *, final: bool) -> int | None:
    """Where the data stops being UTF-8."""
    try:
        codecs.utf_8_decode(data, "strict", final)
    except UnicodeDecodeError as error:
        return error.start
    return None


def _guess(sample: bytes) -> Encoding | None:
    """None means binary."""
    import chardet  # slow to import and seldom needed

    found = chardet.detect(
        sample, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True, compat_names=False
    )
    name = found["encoding"]
    return Encoding(_WITH_BOM.get(name, name), "guess") if name else None
