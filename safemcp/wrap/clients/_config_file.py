"""A configuration as text that encodes back to the very same bytes."""

import codecs
import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safemcp.audit._discovery import documents_in
from safemcp.audit.model._finding import Unreadable
from safemcp.audit.syntax._source import Source, decode, read_bytes

_MARK = "\ufeff"
UNDECODED = "\ufffd"


@dataclass(frozen=True)
class ConfigFile:
    """`path` is as it was given: a link's name tells the client, and its target is what gets replaced."""

    path: Path
    data: bytes
    codec: str
    mark: str
    text: str

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        data = read_bytes(path)
        decode(data)  # It refuses what is too large, or no text.
        codec = json.detect_encoding(data).removesuffix("-sig")
        if codec in ("utf-16", "utf-32"):  # These would write the mark in this machine's byte order.
            codec += "-le" if data.startswith(codecs.BOM_UTF16_LE) else "-be"
        try:
            text = data.decode(codec, "surrogateescape")
            text.encode(codec, "surrogateescape")
        except UnicodeError:
            raise Unreadable(f"not valid {codec.upper()}; save it as UTF-8") from None
        mark = _MARK if text.startswith(_MARK) else ""
        return cls(path, data, codec, mark, text.removeprefix(mark))

    def parse(self, text: str) -> Source:
        """This file's text, or an edit of it. Each character keeps its offset, so spans hold for `text`."""
        plain = re.sub(r"\r(?!\n)", "\n", text).removesuffix("\x1a")
        plain = re.sub("[\udc80-\udcff]", UNDECODED, plain)
        documents = documents_in(self.path.name, plain)
        if len(documents) != 1 or not isinstance(documents[0].value, dict):
            raise Unreadable("not a client configuration; it should be one object")
        return Source(self.path, plain, documents, named=True)

    def replace(self, text: str) -> None:
        """All at once or not at all. Raises OSError."""
        target = Path(os.path.realpath(self.path))
        status = target.stat()
        if not os.access(target, os.W_OK):
            raise Unreadable("it is read-only; make it writable")
        if status.st_nlink > 1:
            raise Unreadable("it has other hard links, which would keep the old text; make them symbolic links")
        fd, draft = tempfile.mkstemp(prefix=".safemcp-", dir=target.parent)
        try:
            with open(fd, "wb") as file:
                file.write((self.mark + text).encode(self.codec, "surrogateescape"))
                file.flush()
                os.fchown(fd, status.st_uid, status.st_gid)
                shutil.copystat(target, draft)
                os.utime(fd)  # Clients notice a change by its time.
                os.fsync(fd)
            if read_bytes(target) != self.data:
                raise Unreadable("it changed meanwhile, so nothing was written; close the client and try again")
            os.replace(draft, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
