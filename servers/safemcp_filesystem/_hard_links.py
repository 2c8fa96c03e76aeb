"""Saying when a change broke a hard link. `Root` replaces a file and never writes into it, so its other names stay."""

import os
import stat

from safemcp import Root


def status(files: Root, path: str, *, follow_symlinks: bool = True) -> os.stat_result | None:
    try:
        return files.stat(path, follow_symlinks=follow_symlinks)
    except OSError:
        return None  # if that matters, the change itself will report it


def after_write(files: Root, path: str, old: os.stat_result | None) -> list[str]:
    """The note, if there is one, for a write to a file whose status was `old`."""
    if old is None or old.st_nlink < 2:
        return []
    new = status(files, path)
    if new and os.path.samestat(old, new):  # there was nothing to change
        return []
    return _note(old, "was")


def after_dry_run(old: os.stat_result | None) -> list[str]:
    return _note(old, "would be") if old else []


def after_move(files: Root, target: str, old: os.stat_result | None) -> list[str]:
    """A move to another file system is a copy."""
    new = status(files, target, follow_symlinks=False)
    if old is None or new is None or os.path.samestat(old, new):
        return []
    if stat.S_ISDIR(old.st_mode):
        return ["The directory was moved to another file system by copying, so any hard link in it was broken."]
    return _note(old, "was")


def _note(old: os.stat_result, verb: str) -> list[str]:
    others = old.st_nlink - 1
    if others < 1:
        return []
    keep = "its other name keeps" if others == 1 else f"its {others} other names keep"
    return [f"The file's hard link {verb} broken: {keep} the old content."]
