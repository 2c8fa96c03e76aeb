"""Tracked files that git may not read, or was refused when it checked them out.

Git dies at the first kind if its times have changed, and would stage the second as an edit or a deletion. So a command
is shown an index in which both are up to date and marked "skip worktree". That is undone when git writes the index.
"""

import hashlib
import os
from contextlib import suppress

from safemcp.core.linux.files import closing, memfd_create
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.git import index, repositories
from safemcp.core.sandbox.broker.lookup import Found
from safemcp.core.sandbox.plan import Brokering

_ANY_STALE = "stale"


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _staleness(path: str) -> str:
    """It lapses when the user changes the file."""
    status = _status(path)
    return f"stale {status and (status.st_ino, status.st_ctime_ns)} {path}"


def note_stale(context: Context, path: str) -> None:
    with context.alone():
        context.ledger.remember(_ANY_STALE)
        context.ledger.remember(_staleness(path))


def may_mark(context: Context) -> bool:
    return context.brokering is Brokering.READS or context.ledger.recalls(_ANY_STALE)


def _to_mark(context: Context, git_directory: str, content: bytes) -> dict[index.Entry, str]:
    """Those entries, with their paths."""
    tree, any_stale = repositories.work_tree(git_directory), context.ledger.recalls(_ANY_STALE)
    found = {}
    for entry in index.entries(content, repositories.hash_size(git_directory)):
        path = f"{tree}/{os.fsdecode(entry.path)}"
        may_be_stale = any_stale and not context.rules.unguarded(path) and context.rules.name_refusal(path, "write")
        if context.rules.conceals(path) or (may_be_stale and context.ledger.recalls(_staleness(path))):
            found[entry] = path
    return found


def marked_index(context: Context, found: Found) -> int | None:
    """A copy to read in place of a file named `index`, if that is git's and has such entries."""
    with suppress(OSError, ValueError), closing(found.open(os.O_PATH)) as fd:
        if not repositories.is_git_directory(found.parent):
            return None
        status, content = os.fstat(fd), repositories.read_descriptor(fd)
        if entries := _to_mark(context, found.parent, content):
            marks = {entry: index.Mark(True, _status(path)) for entry, path in entries.items()}
            return _in_memory(index.with_marks(content, repositories.hash_size(found.parent), marks), status)
    return None


def unmarked_index(context: Context, path: str, old: bytes, new: bytes) -> bytes:
    """`new`, with those entries marked, and up to date, only if they were in `old`."""
    git_directory, name = os.path.split(path)
    entries = _to_mark(context, git_directory, new) if name == "index" and may_mark(context) else {}
    if not entries:
        return new
    before = {}
    with suppress(ValueError):
        before = {entry.path: entry for entry in index.entries(old, repositories.hash_size(git_directory))}
    marks = {}
    for entry, file in entries.items():
        earlier, status = before.get(entry.path), _status(file)
        if earlier is None or earlier.id != entry.id:
            context.ledger.remember(f"indexed {file}")
            status = None
        elif status and not index.describes(old, earlier, status):
            status = None  # so the user's git looks at the file again
        marks[entry] = index.Mark(bool(earlier and earlier.skipped), status)
    return index.with_marks(new, repositories.hash_size(git_directory), marks)


def open_if_tracked(context: Context, found: Found) -> int | None:
    """A copy of a hidden file whose content is what the index names. That is no secret: `git show` gives it.

    Not if a command put that entry there, for it could then try guesses at the content.
    """
    with suppress(OSError, ValueError):
        tree = repositories.around(found.path)
        if tree is None or context.ledger.recalls(f"indexed {found.path}"):
            return None
        size, wanted = repositories.hash_size(f"{tree}/.git"), os.fsencode(found.path.removeprefix(f"{tree}/"))
        entries = index.entries(repositories.read(f"{tree}/.git/index"), size)
        tracked = next((entry.id for entry in entries if entry.path == wanted), None)
        if tracked is None:
            return None
        with closing(found.open(os.O_PATH)) as fd:
            status, content = os.fstat(fd), repositories.read_descriptor(fd)
        if hashlib.new(index.HASHES[size], b"blob %d\0%s" % (len(content), content)).digest() == tracked:
            return _in_memory(content, status)  # the file itself could be given a real secret while it is open
    return None


def _in_memory(content: bytes, like: os.stat_result) -> int:
    """A read-only descriptor."""
    with closing(memfd_create("copy")) as copy:
        os.pwrite(copy, content, 0)
        os.fchmod(copy, like.st_mode & 0o777)
        os.utime(copy, ns=(like.st_atime_ns, like.st_mtime_ns))
        return os.open(f"/proc/self/fd/{copy}", os.O_RDONLY)
