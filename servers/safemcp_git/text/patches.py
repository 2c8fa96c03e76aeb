"""Taking git's patches apart by file, so that each name can be judged before its content is shown.

Every line of content in a patch starts with a marker, and git quotes a name that holds a line break. So no file can
forge the start of a section. The names are read from the very output that is shown, so there is nothing to race.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from safemcp_git.text.spelling import quote, unquote

# Pins the format that this module reads, whatever the repository's settings ask for.
FORMAT = (
    "--no-color",
    "--no-ext-diff",
    "--no-textconv",
    "--no-relative",
    "--src-prefix=a/",
    "--dst-prefix=b/",
    "--submodule=short",
    "-O/dev/null",
)

_START = re.compile(rb"^(?:diff --git|diff --cc|diff --combined|\* Unmerged path) ", re.MULTILINE)
_BODY = re.compile(rb"^(?:@@|Binary files )", re.MULTILINE)
_MOVED = re.compile(rb"^(?:rename|copy) (?:from|to) (.*)", re.MULTILINE)
_NOTABLE = re.compile(rb"^(?:old mode|new mode|rename from|rename to|copy from|copy to) .*\n", re.MULTILINE)


@dataclass(frozen=True)
class Section:
    """One file's part of a patch. `names` is old then new, and empty if they could not be made out."""

    names: tuple[str, ...]
    header: bytes
    body: bytes

    def brief(self) -> bytes:
        """The form that git_show uses: only those header lines that say something."""
        old = b"/dev/null" if b"\nnew file mode " in self.header else quote(f"a/{self.names[0]}")
        new = b"/dev/null" if b"\ndeleted file mode " in self.header else quote(f"b/{self.names[-1]}")
        return b"\n%s--- %s\n+++ %s\n%s" % (b"".join(_NOTABLE.findall(self.header)), old, new, self.body)


def sections(patch: bytes) -> Iterator[Section]:
    start = _START.search(patch)
    while start:
        following = _START.search(patch, start.end())
        end = following.start() if following else len(patch)
        body = _BODY.search(patch, start.end(), end)
        middle = body.start() if body else end
        header = patch[start.start() : middle]
        yield Section(_names(start[0], header), header, patch[middle:end])
        start = following


def _names(opening: bytes, header: bytes) -> tuple[str, ...]:
    if opening.startswith(b"*"):  # the one name that git does not quote; no content follows it
        return (os.fsdecode(header[len(opening) :].removesuffix(b"\n")),)
    rest = header[len(opening) :].partition(b"\n")[0]
    if opening != b"diff --git ":
        return (unquote(rest),)
    if moved := _MOVED.findall(header):
        return tuple(map(unquote, moved)) if len(moved) == 2 else ()
    # The same name twice, which is the only way to tell where one with spaces ends.
    old, new = rest[: len(rest) // 2], rest[len(rest) // 2 + 1 :]
    return (unquote(old)[2:],) if old.replace(b"a/", b"b/", 1) == new else ()


@dataclass(frozen=True)
class Count:
    """One file's line in a summary. A binary file has no counts."""

    names: tuple[str, ...]
    lines: tuple[int, int] | None


def counts(numstat: bytes) -> Iterator[Count]:
    """Reads `--numstat -z`. A record that was cut short is dropped."""
    for found in re.finditer(rb"(\d+|-)\t(\d+|-)\t(?:([^\0]+)\0|\0([^\0]+)\0([^\0]+)\0)", numstat):
        names = tuple(os.fsdecode(name) for name in found.groups()[2:] if name)
        yield Count(names, None if found[1] == b"-" else (int(found[1]), int(found[2])))


def summary(files: list[Count]) -> bytes:
    if not files:
        return b""
    rows = [
        b" %s | %s\n" % (b" => ".join(map(quote, file.names)), b"+%d -%d" % file.lines if file.lines else b"binary")
        for file in files
    ]
    counted = [file.lines for file in files if file.lines]
    added = sum(plus for plus, _ in counted)
    removed = sum(minus for _, minus in counted)
    changed = len({file.names for file in files})
    noun = "file" if changed == 1 else "files"
    total = f" {changed} {noun} changed, +{added} -{removed}\n"
    return b"".join(rows) + total.encode()
