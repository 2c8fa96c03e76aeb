"""Putting the carried files in a HOME that hostile commands have had to themselves, and may be using now.

Every step is by descriptor and follows no link, and a file is replaced and never written in place. The record of what
was carried last time tells our settings from the commands' own. They can forge it, which affects only their own HOME.
"""

import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from safemcp.core.fs.anchors import open_exactly
from safemcp.core.linux.files import closing
from safemcp.core.text import printable
from safemcp.home import formats
from safemcp.home.carried import File
from safemcp.home.formats import Tree
from safemcp.home.table import SOURCES

RECORD = ".safemcp-carried.json"
_VERSION = 1
_MAX_BYTES = 8 << 20
_MAX_FILES = 200


def install(home: str, files: Mapping[str, File]) -> list[str]:
    """Returns warnings."""
    warnings = []
    with closing(open_exactly(home)) as top:
        last = _last_carried(top)
        known = {source.target: source.format for source in SOURCES}
        gone = {name: File("", known.get(name)) for name in last}
        for name, file in (gone | dict(files)).items():
            try:
                _refresh(top, name, last.get(name, ""), file)
                last[name] = file.text
            except (OSError, *formats.MALFORMED):
                what = f"~/{printable(name)} in the commands' HOME is not refreshed"
                warnings.append(f"{what}: a command has put something else there. Remove it from {printable(home)}.")
        with suppress(OSError):
            # Git writes to this file if it exists, and otherwise to the one that we refresh.
            if ".config/git/config" in files and _read(top, ".gitconfig") is None:
                _write(top, ".gitconfig", "")
        with suppress(OSError):
            record = {"version": _VERSION, "files": {name: text for name, text in last.items() if text}}
            _write(top, RECORD, json.dumps(record))
    return warnings


def _last_carried(top: int) -> dict[str, str]:
    with suppress(OSError, ValueError, RecursionError):
        match json.loads(_read(top, RECORD) or ""):
            case {"version": 1, "files": dict(files)} if len(files) <= _MAX_FILES:
                plain = {name: text for name, text in files.items() if {"", ".", ".."}.isdisjoint(name.split("/"))}
                return {name: text for name, text in plain.items() if isinstance(text, str)}
    return {}


def _refresh(top: int, name: str, last: str, file: File) -> None:
    with _parent(top, name) as directory:
        base = os.path.basename(name)
        current = _read(directory, base)
        if current == file.text or (current is not None and last == file.text):
            return
        if current in (None, last):
            text = file.text
        elif file.format:
            before, theirs, ours = (file.format.read(each) if each else {} for each in (last, current, file.text))
            text = file.format.write(_merged(before, theirs, ours))
        else:
            raise FileExistsError(name)
        if text:
            _write(directory, base, text)
        elif current is not None:
            os.unlink(base, dir_fd=directory)


def _merged(before: Tree, theirs: Tree, ours: Tree) -> Tree:
    """What the commands set or removed since `before` stays so. The rest follows `ours`."""
    tree = {}
    for key in ours | theirs:
        sides = [side.get(key, {}) for side in (before, theirs, ours)]
        if all(isinstance(side, dict) for side in sides):
            value = _merged(*sides)
        else:
            value = ours.get(key, {}) if theirs.get(key) == before.get(key) else theirs.get(key, {})
        if value != {}:
            tree[key] = value
    return tree


@contextmanager
def _parent(top: int, name: str) -> Iterator[int]:
    with ExitStack() as stack:
        directory = top
        for step in name.split("/")[:-1]:
            with suppress(FileExistsError):
                os.mkdir(step, 0o700, dir_fd=directory)
            below = os.open(step, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=directory)
            stack.callback(os.close, below)
            _hand_over(below, top)
            directory = below
        yield directory


def _hand_over(fd: int, like: int) -> None:
    """Root's commands may run as another user."""
    if os.geteuid() == 0:
        status = os.fstat(like)
        os.fchown(fd, status.st_uid, status.st_gid)


def _read(directory: int, name: str) -> str | None:
    try:
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
    except FileNotFoundError:
        return None
    with closing(fd):
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
            raise FileExistsError(name)
        return os.read(fd, _MAX_BYTES).decode(errors="surrogateescape")


def _write(directory: int, name: str, text: str) -> None:
    data = text.encode(errors="surrogateescape")
    temporary = f".{os.urandom(8).hex()}"
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory), "wb") as file:
        try:
            _hand_over(file.fileno(), directory)
            file.write(data)
            file.flush()
            os.rename(temporary, name, src_dir_fd=directory, dst_dir_fd=directory)
        except OSError:
            os.unlink(temporary, dir_fd=directory)
            raise
