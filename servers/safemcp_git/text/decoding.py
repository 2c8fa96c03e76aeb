"""Files' content as text. Nothing is guessed: it is UTF-8, or what a byte order mark or the caller says."""

import codecs
from typing import Annotated

from pydantic import Field

from safemcp import ToolError

Encoding = Annotated[
    str | None, Field(max_length=100, description="The files' encoding, such as `cp1252` or `gbk`. Default: UTF-8.")
]

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_FOR_FILES = ("idna", "punycode", "raw-unicode-escape", "unicode-escape")
_PATCH_SAMPLE = "@@ -1 +a-1 @@\n"


def _codec(name: str) -> str:
    try:
        b"text".decode(name, "replace")  # refuses codecs such as base64
        if (codec := codecs.lookup(name).name) not in _NOT_FOR_FILES:
            return codec
    except (LookupError, ValueError):
        pass
    raise ToolError(f"Invalid encoding: {name!r} is not a text encoding. Use a name such as cp1252, gbk or utf-16.")


class Decoder:
    """Gives content in UTF-8. A byte that does not fit appears as \\xNN, and the result gets a note that says so."""

    def __init__(self, notes: list[str], encoding: str | None) -> None:
        self._notes = notes
        self._given = bool(encoding)
        self.codec = _codec(encoding) if encoding else "utf-8"

    def require_lines(self) -> None:
        if _PATCH_SAMPLE.encode().decode(self.codec, "replace") != _PATCH_SAMPLE:
            raise ToolError(
                f"Git cannot find the lines of a file in {self.codec}, so it cannot compare, blame or search one. "
                "Call git_show with `revision:path` to read it whole."
            )

    def whole(self, data: bytes, *, cut: bool) -> bytes:
        marked = next((codec for mark, codec in _MARKS.items() if data.startswith(mark)), None)
        codec = marked if marked and not self._given else self.codec
        if codec in ("utf-16", "utf-32") and not marked:
            codec += "-le"
        return self._recoded(data, codec, cut)

    def lines(self, data: bytes, *, cut: bool = False) -> bytes:
        """`cut` says that the data may end inside a character."""
        return self._recoded(data, self.codec, cut)

    def _recoded(self, data: bytes, codec: str, cut: bool) -> bytes:
        decoder = codecs.getincrementaldecoder(codec)
        try:
            text = decoder().decode(data, final=not cut)
        except UnicodeError:
            text = decoder("backslashreplace").decode(data, final=not cut)
            name = "UTF-8" if codec == "utf-8" else codec
            note = (
                f"Some bytes of the content are not {name}, and appear as \\xNN. "
                "To read them as text, repeat the call with the file's `encoding`, such as cp1252, gbk or shift_jis."
            )
            if note not in self._notes:
                self._notes.append(note)
        return text.encode("utf-8", "backslashreplace")
