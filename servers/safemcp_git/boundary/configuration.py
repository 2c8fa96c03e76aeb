"""A repository's configuration, and how to tell that it has changed."""

import os
import re
from dataclasses import dataclass


def is_true(value: str | None) -> bool:
    return (value or "").lower() not in ("", "false", "no", "off", "0")


def identity(path: str, *, follow: bool = True) -> tuple[int, ...] | None:
    try:
        status = os.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


@dataclass(frozen=True)
class Settings:
    """A repository's configuration as it is written, good until one of the files that it came from changes."""

    values: dict[str, str]
    pairs: list[tuple[str, str]]
    off: dict[str, str]
    sources: dict[str, tuple[int, ...] | None]
    bare: bool

    @property
    def current(self) -> bool:
        return all(identity(path) == was for path, was in self.sources.items())

    @property
    def names_merge_driver(self) -> bool:
        """Whether there is any `merge.NAME.KEY`."""
        return any(key.startswith("merge.") and key.count(".") > 1 for key in self.values)

    @property
    def filters(self) -> set[str]:
        keys = (key for key, value in self.values.items() if value)
        return {match[1] for key in keys if (match := re.fullmatch(r"filter\.(.*)\.(?:clean|smudge|process)", key))}


def entries(listing: bytes) -> list[tuple[str, str, str]]:
    """The scope, key and value of each entry of `git config --list -z --show-scope`."""
    fields = os.fsdecode(listing).split("\0")
    found = []
    for scope, entry in zip(fields[::2], fields[1::2], strict=False):
        key, has_value, value = entry.partition("\n")
        found.append((scope, key, value if has_value else "true"))
    return found
