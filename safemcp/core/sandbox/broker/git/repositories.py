"""Looking at the repositories on disk. Callers hold the sandbox's lock, so no command moves anything meanwhile."""

import os
import re
import shlex
import stat

from safemcp.core.errors import AccessDenied
from safemcp.core.fs.anchors import open_exactly
from safemcp.core.linux.files import closing
from safemcp.core.sandbox.broker.git import config, layout
from safemcp.core.text import printable

MAX_BYTES = 256 << 20
_GITFILE = re.compile(rb"gitdir: ([^\0\r\n]+)\n?")
_OBJECT_FORMATS = {"sha1": 20, "sha256": 32}


def denial(path: str, why: str, remedy: str = "") -> AccessDenied:
    remedy = (
        remedy
        or f"Do it outside the sandbox, or the operator can allow it with --unprotect {shlex.quote(printable(path))}."
    )
    return AccessDenied("git", f"{printable(path)}: {why}", remedy, resource=path, rule="git allowlist")


def split(path: str) -> tuple[str, str]:
    """The outermost `.git` in a path, and what follows it. Both are empty if there is none."""
    above, found, below = f"{path}/".partition("/.git/")
    return (f"{above}/.git", below.rstrip("/")) if found else ("", "")


def mode(path: str) -> int:
    """0 if nothing is there. Unlike `os.path`, it raises if it cannot tell: a command can lock a directory above."""
    try:
        return os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def exists(path: str) -> bool:
    return mode(path) != 0


def innermost(dot_git: str, relative: str, *, is_directory: bool) -> tuple[str, str]:
    """Split off the way to a submodule's or a linked worktree's own git directory, which lies inside the main one.

    A submodule's name may have slashes, and ends at the directory that has a HEAD or a config. Until one has, it
    ends before one of the files that git makes first.
    """
    names = relative.split("/")
    start = 0
    while len(names) - start > 1 and names[start] in ("modules", "worktrees"):
        is_module = names[start] == "modules"
        start += 2
        while is_module and start < len(names) and not _has_begun("/".join([dot_git, *names[:start]])):
            if not is_directory and layout.FIRST_FILES.fullmatch("/".join(names[start:])):
                break
            start += 1
    return "/".join(names[:start]), "/".join(names[start:])


def _has_begun(directory: str) -> bool:
    return any(stat.S_ISREG(mode(f"{directory}/{name}")) for name in ("HEAD", "config"))


def is_git_directory(directory: str, *, adding: str = "") -> bool:
    """Whether git could take it for a repository or for a linked worktree's, once the name `adding` is in it."""

    def has(name: str) -> bool:
        return name.lower() == adding or exists(f"{directory}/{name}")

    if has("HEAD") and has("commondir"):
        return True
    # The main directory of linked worktrees needs no HEAD of its own.
    return has("objects") and has("refs") and (has("HEAD") or has("worktrees"))


def read_descriptor(fd: int) -> bytes:
    """The content of a regular file, given any descriptor for it."""
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
        raise PermissionError("not a regular file, or too large to judge")
    with open(f"/proc/self/fd/{fd}", "rb") as file:
        return file.read(MAX_BYTES)


def read(path: str) -> bytes:
    """Of a real path. A file that is not there is empty."""
    try:
        with closing(open_exactly(path)) as fd:
            return read_descriptor(fd)
    except FileNotFoundError:
        return b""


def pointer(content: bytes) -> str:
    """The path in a gitfile, or "" if this is none."""
    found = _GITFILE.fullmatch(content)
    return os.fsdecode(found[1]) if found else ""


def pointed_to(gitfile: str, content: bytes) -> str | None:
    """Where a gitfile with this content leads, if it is a plain path with no link on the way."""
    if not pointer(content):
        return None
    given = os.path.join(os.path.dirname(gitfile), pointer(content))
    return os.path.normpath(given) if os.path.realpath(given) == os.path.normpath(given) else None


def _setting(git_directory: str, name: str) -> str | None:
    for file in ("config.worktree", "config"):
        values = [entry.value for entry in config.parse(read(f"{git_directory}/{file}")) if entry.name == name]
        if values:
            return values[-1]
    return None


def hash_size(git_directory: str) -> int:
    """The bytes in the id of an object."""
    if exists(f"{git_directory}/commondir"):
        git_directory = os.path.realpath(
            os.path.join(git_directory, os.fsdecode(read(f"{git_directory}/commondir").strip()))
        )
    return _OBJECT_FORMATS.get(_setting(git_directory, "extensions.objectformat") or "sha1", 20)


def is_of_a_worktree(git_directory: str) -> bool:
    return os.path.dirname(git_directory).endswith("/worktrees")


def work_tree(git_directory: str) -> str:
    if is_of_a_worktree(git_directory) and (gitfile := read(f"{git_directory}/gitdir").strip()):
        return os.path.dirname(os.path.normpath(os.path.join(git_directory, os.fsdecode(gitfile))))
    return os.path.normpath(os.path.join(git_directory, _setting(git_directory, "core.worktree") or ".."))


def around(path: str) -> str | None:
    """The work tree that holds a path, if its `.git` is a directory."""
    while (path := os.path.dirname(path)) != "/":
        if kind := mode(f"{path}/.git"):
            return path if stat.S_ISDIR(kind) else None
    return None
