"""May a command make this change in a writable grant? The rules are the same as for `Root`, but for git's own files."""

import errno
import os
import stat
from collections.abc import Iterator
from enum import Enum

from safemcp.core.errors import AccessDenied
from safemcp.core.linux.files import closing
from safemcp.core.sandbox.broker.context import Area, Context, Refused
from safemcp.core.sandbox.broker.git import allowlist
from safemcp.core.sandbox.broker.git.layout import Checked
from safemcp.core.sandbox.broker.lookup import Found
from safemcp.core.text import printable

_MAX_DEPTH = 200  # of a directory that is moved; each level holds a descriptor


class Kind(Enum):
    FILE = "file"
    DIRECTORY = "directory"
    LINK = "link"
    SPECIAL = "special"

    @staticmethod
    def of(mode: int) -> "Kind":
        kinds = {stat.S_IFREG: Kind.FILE, stat.S_IFDIR: Kind.DIRECTORY, stat.S_IFLNK: Kind.LINK}
        return kinds.get(stat.S_IFMT(mode), Kind.SPECIAL)


def refused(effect: str, denial: AccessDenied) -> Refused:
    return Refused(errno.EACCES, effect, denial)


def _apply_rules(context: Context, path: str, effect: str) -> bool:
    """Raises unless the rules allow it, or only `.git` stands in the way. Returns whether it does."""
    refusal = context.rules.refusal(path, effect)
    if refusal is None:
        return False
    if other := context.rules_apart_from_git.refusal(path, effect):
        raise refused(effect, other)
    if ".git" not in path.split("/"):  # another spelling of it, or the target of a link in it
        raise refused(effect, refusal)
    return True


def to_create(context: Context, path: str, kind: Kind) -> Checked | None:
    """Or to replace. Raises Refused. For a file that may have only certain content, returns which kind it is."""
    if context.area(path) is not Area.GRANT:
        return None
    in_git = _apply_rules(context, path, "write")
    try:
        if kind is Kind.LINK:
            context.rules.check_new_link(path)
        return allowlist.to_create(context, path, kind.value, in_git=in_git)
    except AccessDenied as denial:
        raise refused("write", denial) from None


def to_change(context: Context, path: str, kind: Kind) -> Checked | None:
    """Its content, mode or times, in place."""
    if context.area(path) is not Area.GRANT:
        return None
    in_git = _apply_rules(context, path, "write")
    try:
        return allowlist.to_change(context, path, kind.value, in_git=in_git)
    except AccessDenied as denial:
        raise refused("write", denial) from None


def to_lock(context: Context, directory: str) -> None:
    """For a change of permissions that may keep a directory from being searched."""
    if context.area(directory) is Area.GRANT and context.rules.aliases.lie_below(directory):
        reason = f"it holds a protected link, which could then not be found: {printable(directory)}"
        remedy = "Leave its owner the rights to list and to enter it."
        raise refused("write", AccessDenied("protected", reason, remedy, resource=directory, rule="protected link"))


def to_delete(context: Context, path: str) -> None:
    if context.area(path) is Area.GRANT and _apply_rules(context, path, "delete"):
        try:
            allowlist.to_delete(context, path)
        except AccessDenied as denial:
            raise refused("delete", denial) from None


def to_move(context: Context, source: Found, target: str, kind: Kind) -> Checked | None:
    """A directory is judged by every name inside it, since moving it changes them all."""
    if context.area(source.path) is not Area.GRANT:
        return None
    _to_leave(context, source.path)
    checked = to_create(context, target, kind)
    if kind is not Kind.DIRECTORY:
        return checked
    try:
        allowlist.to_move_directory(context, source.path, target)
    except AccessDenied as denial:
        raise refused("write", denial) from None
    for below, inner_kind in _contents(source):
        old, new = source.path + below, target + below
        unguarded = context.rules.unguarded(old) and context.rules.unguarded(new) and not allowlist.may_concern(new)
        if inner_kind is Kind.LINK or not unguarded:
            _to_move_along(context, old, new, inner_kind)
    return None


def _to_leave(context: Context, path: str) -> None:
    """Moving makes a file readable under its new name, so it needs the right to read as well."""
    if denial := context.rules.refusal(path, "read"):
        raise refused("delete", denial)
    to_delete(context, path)


def _to_move_along(context: Context, old: str, new: str, kind: Kind) -> None:
    _to_leave(context, old)
    in_git = _apply_rules(context, new, "write")
    try:
        if kind is Kind.LINK:
            context.rules.check_new_link(new)
        allowlist.to_move_along(context, old, new, kind.value, in_git=in_git)
    except AccessDenied as denial:
        raise refused("write", denial) from None


def _contents(top: Found) -> Iterator[tuple[str, Kind]]:
    """Each path below a directory, from its slash on. What cannot be read cannot be judged, so that is an error."""

    def below(directory: int, prefix: str, depth: int) -> Iterator[tuple[str, Kind]]:
        if depth > _MAX_DEPTH:
            raise OSError(errno.EXDEV, "too deep to judge")  # `mv` then copies it, one name at a time
        with os.scandir(directory) as scan:
            entries = [(each.name, _kind(each)) for each in scan]
        for name, kind in entries:
            yield f"{prefix}/{name}", kind
            if kind is Kind.DIRECTORY:
                with closing(os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=directory)) as inner:
                    yield from below(inner, f"{prefix}/{name}", depth + 1)

    with closing(top.open(os.O_RDONLY | os.O_DIRECTORY)) as fd:
        yield from below(fd, "", 0)


def _kind(entry: os.DirEntry[str]) -> Kind:
    if entry.is_dir(follow_symlinks=False):
        return Kind.DIRECTORY
    return Kind.LINK if entry.is_symlink() else Kind.FILE
