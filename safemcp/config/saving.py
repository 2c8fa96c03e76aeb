"""Adding one grant to a policy file, and leaving the rest of it as it was written."""

import codecs
import json
import os
import stat
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit

from safemcp.config.policy import Policy
from safemcp.core.errors import PolicyError
from safemcp.core.fs.replacement import sync_directory
from safemcp.core.linux.files import closing
from safemcp.core.policy.names import APPROVAL

Held = Mapping[str, list[str] | bool]

_KEYS = {"read": "read", "write": "write", "connect": "hosts"}
# Each of these codecs keeps the mark, as a character. That of UTF-32 starts like that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_BY_HAND = "Edit the file by hand, and approve without --save."


@contextmanager
def saving(source: str, principal: str, effect: str, resource: str, held: Held) -> Iterator[None]:
    """Draft the change, and put it in place if the block succeeds. Raises PolicyError and OSError.

    `held` is what the principal had when its server started. The draft has a built-in hidden name, since the file may
    lie where commands can write. While it exists, nobody else can save.
    """
    target = Path(os.path.realpath(source))
    draft = target.with_name(APPROVAL)
    try:
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise PolicyError("busy", f"{draft} is in the way.", "If no other save is under way, remove it.") from None
    try:
        with open(fd, "wb") as file:
            Policy.load(source)  # which explains whatever is wrong with it
            before, status = target.read_bytes(), target.stat()
            file.write(_edited(before, os.path.dirname(source), principal, _KEYS[effect], resource, held))
            file.flush()
            os.fchown(fd, status.st_uid, status.st_gid)
            os.fchmod(fd, stat.S_IMODE(status.st_mode))
            os.fsync(fd)
        yield
        if target.read_bytes() != before:
            raise PolicyError("busy", f"{source} was changed meanwhile, so nothing is saved.", "Add the grant by hand.")
        draft.replace(target)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    with closing(os.open(target.parent, os.O_PATH)) as directory:
        sync_directory(directory)


def _edited(raw: bytes, beside: str, principal: str, key: str, resource: str, held: Held) -> bytes:
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), json.detect_encoding(raw))
    text = raw.decode(encoding)
    mark = "\ufeff" if text.startswith("\ufeff") else ""
    ending = _line_ending(text)
    text = text.removeprefix(mark).replace(ending, "\n")
    try:
        document, expected = tomlkit.parse(text), tomllib.loads(text)
        for each in (document, expected):
            _add(each, beside, principal, key, resource, held)
        text = document.as_string()
        if tomllib.loads(text) != expected:
            raise ValueError("its layout is too unusual")
        return (mark + text.replace("\n", ending)).encode(encoding)
    except PolicyError:
        raise
    except ValueError as error:  # a name that is not UTF-8, for one
        raise PolicyError("bad-policy-file", f"Cannot add it to the policy file: {error}.", _BY_HAND) from None


def _line_ending(text: str) -> str:
    """The one that all lines have. Mixed ones are left as they are."""
    if "\n" not in text and "\r" in text:
        return "\r"
    return "\r\n" if text.count("\r\n") == text.count("\n") > 0 else "\n"


def _add(document: Any, beside: str, principal: str, key: str, resource: str, held: Held) -> None:
    table = document
    if principals := document.get("principals"):
        if principal not in principals:
            raise PolicyError("unknown-principal", f"The policy file has no principal {principal!r}.", _BY_HAND)
        table = principals[principal]
        _spell_out(table, key, held)

    def names_it(entry: str) -> bool:
        if key == "hosts":
            return entry == resource
        return os.path.realpath(os.path.join(beside, os.path.expanduser(entry))) == resource

    if key == "write":  # a directory may be in only one of the two lists
        read_only = [entry for entry in table.get("read", []) if names_it(entry)]
        for entry in read_only:
            table["read"].remove(entry)
        at_start = held["read"]
        if not read_only and isinstance(at_start, list) and any(map(names_it, at_start)):
            reason = f"{resource} is given as read-only elsewhere, as by --read-only, and the two would conflict."
            raise PolicyError("conflict", reason, "Make that --write, and approve without --save.")
    if key not in table:
        table[key] = [resource]
    elif not any(map(names_it, table[key])):
        table[key].append(resource)


def _spell_out(principal: Any, key: str, held: Held) -> None:
    """A principal that names a directory, or a host, no longer inherits any. So write down what it would lose."""
    lists = ("hosts",) if key == "hosts" else ("read", "write")
    if not any(name in principal for name in lists):
        for name in (*lists, "public_hosts") if key == "hosts" else lists:
            if (value := held[name]) and name not in principal:
                principal[name] = list(value) if isinstance(value, list) else value
