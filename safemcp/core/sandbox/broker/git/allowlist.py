"""Who may touch which file of a git directory. Each function raises AccessDenied.

In a directory named `.git`, a command may write git's data, if it has `git_write` or the sandbox's commands made that
repository. Git also takes any directory of the right shape for a repository, be it a bare one or a local remote. There
a command may write anything but the files that name programs, and cannot complete the shape around such a file.
"""

import os
import re
import stat

from safemcp.core.errors import AccessDenied
from safemcp.core.fs.anchors import open_exactly
from safemcp.core.linux.files import birth_time, closing
from safemcp.core.policy.names import fold
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.git import layout, pointers, repositories
from safemcp.core.sandbox.broker.git.layout import Checked
from safemcp.core.sandbox.broker.git.repositories import denial
from safemcp.core.sandbox.broker.git.vetting import vet
from safemcp.core.text import printable

_ESSENTIAL = ("", "HEAD", "config", "objects", "refs")
_COMMONDIR = re.compile(r".*/worktrees/[^/]+/commondir", re.DOTALL)
# A gitfile that means a `.git` above itself, or one fixed place, wherever it is moved to.
_MOVABLE_POINTER = re.compile(r"(?:\.\./)+\.git/(?!.*\.\.).*|/.*")


def not_through_git(path: str) -> AccessDenied:
    return denial(path, "its content must be judged first", "Write a new file beside it, and rename that into place.")


def _identity(dot_git: str) -> str:
    """With the time of its birth, since a deleted directory's inode number is soon given to another."""
    with closing(open_exactly(dot_git)) as fd:
        status = os.fstat(fd)
        return f"own {status.st_dev} {status.st_ino} {birth_time(fd)}"


def adopt(context: Context, dot_git: str) -> None:
    """A command has just made it."""
    context.ledger.remember(_identity(dot_git))


def _is_own(context: Context, dot_git: str) -> bool:
    try:
        return context.ledger.recalls(_identity(dot_git))
    except OSError:
        return False


def require_open(context: Context, path: str, dot_git: str) -> None:
    if not (context.plan.policy.commands.git_write or _is_own(context, dot_git)):
        remedy = "Git's files are read-only. The operator can let git change them with --allow-git-write."
        raise AccessDenied(
            "protected", f"protected path: {path}", remedy, resource=path, rule="built-in protected name .git"
        )


def may_concern(path: str) -> bool:
    """False is a quick proof that a path which has no `.git` in it is nothing to git."""
    return layout.SENSITIVE.search(fold(path)) is not None


def _by_shape(context: Context, path: str, kind: str) -> Checked | None:
    """By what the path is to each directory above it that has the shape of a repository."""
    if not may_concern(path) or context.rules.is_unprotected(path):
        return None
    names = path.split("/")
    for depth in range(1, len(names)):
        directory, relative = "/".join(names[:depth]), "/".join(names[depth:])
        matters = layout.SENSITIVE.match(fold(f"/{relative}")) and repositories.is_git_directory(directory)
        if matters and (checked := _sensitive(path, relative, kind)):
            return checked
    return None


def _sensitive(path: str, relative: str, kind: str) -> Checked | None:
    checked = layout.checked(relative)
    if layout.is_never_written(relative) or (checked is Checked.COMMONDIR and not _COMMONDIR.fullmatch(path)):
        raise denial(path, "git runs or follows what is in this file")
    if (checked and kind != "file") or (layout.is_on_the_way(relative) and kind != "directory"):
        raise denial(path, f"a {kind} here would stand in for files that git runs or follows")
    return checked


def to_change(context: Context, path: str, kind: str, *, in_git: bool) -> Checked | None:
    """`in_git` says that the rules refuse it for lying in `.git`. `kind` is file, directory, link or special."""
    if not in_git:
        return _by_shape(context, path, kind)
    dot_git, relative = repositories.split(path)
    if not relative and kind == "file":
        _require_open_pointer(context, path)
        return Checked.GITFILE
    require_open(context, path, dot_git)
    _, inner = repositories.innermost(dot_git, relative, is_directory=kind == "directory")
    checked = _sensitive(path, inner, kind) or _by_shape(context, path, kind)
    if kind == "link" and layout.LINK_PROBE.fullmatch(inner):
        return None
    known = checked or layout.is_data(inner) or (not inner and kind == "directory")
    if not known or kind not in ("file", "directory") or ".git" in fold(relative).split("/"):
        raise denial(path, "it is not among the files that git keeps its data in")
    return checked


def to_create(context: Context, path: str, kind: str, *, in_git: bool) -> Checked | None:
    directory, name = os.path.split(path)
    if kind == "link":
        pointers.to_make_link(context, path)
    if in_git and not repositories.split(path)[1] and not repositories.exists(path):
        if kind not in ("file", "directory"):
            raise denial(path, f"a {kind} here would stand in for a repository")
        return Checked.GITFILE if kind == "file" else None
    checked = to_change(context, path, kind, in_git=in_git)
    if in_git and kind == "directory" and repositories.is_of_a_worktree(path) and not repositories.exists(path):
        context.ledger.remember(f"worktree {path}")
    completes = fold(name) in layout.DEFINING and repositories.is_git_directory(directory, adding=fold(name))
    if completes and not repositories.is_git_directory(directory) and not context.rules.is_unprotected(path):
        vet(context, directory, because_of=path)
        return _sensitive(path, name, kind) or checked
    return checked


def _require_open_pointer(context: Context, gitfile: str) -> None:
    """A gitfile is as open as the repository that it points to. One that points to nothing guards nothing."""
    target = repositories.pointed_to(gitfile, repositories.read(gitfile))
    if target is None or repositories.exists(target) or not context.is_writable(target):
        require_open(context, gitfile, repositories.split(target)[0] if target else gitfile)


def to_delete(context: Context, path: str) -> None:
    """For a path in `.git`."""
    dot_git, relative = repositories.split(path)
    if not relative and stat.S_ISREG(repositories.mode(path)):
        _require_open_pointer(context, path)
        return
    if _is_own(context, dot_git):
        return
    require_open(context, path, dot_git)
    nested, inner = repositories.innermost(dot_git, relative, is_directory=stat.S_ISDIR(repositories.mode(path)))
    if nested.startswith("worktrees/"):
        if not inner.endswith(".lock"):
            _require_writable_worktree(context, path, f"{dot_git}/{nested}")
        return
    known = layout.checked(inner) or layout.is_data(inner) or not inner
    if relative in _ESSENTIAL or layout.is_never_written(inner) or not known:
        raise denial(path, "the repository is the user's, and git does not remove this")


def _require_writable_worktree(context: Context, path: str, git_directory: str) -> None:
    """Git takes a worktree that it cannot see for a deleted one, and would prune its index and its HEAD."""
    if context.ledger.recalls(f"worktree {git_directory}"):  # a command added it
        return
    if repositories.is_of_a_worktree(git_directory) and repositories.read(f"{git_directory}/gitdir"):
        tree = repositories.work_tree(git_directory)
        if not context.is_writable(tree) or context.is_private(tree):  # the user's /tmp is not the commands'
            why = f"its worktree, {printable(tree)}, is outside the writable directories and may be in use"
            raise denial(path, why, "Do it outside the sandbox, or the operator can add that worktree with --write.")


def to_move_directory(context: Context, source: str, target: str) -> None:
    for path in (source, target):
        if ".git" in path.split("/") and not context.rules.is_unprotected(path):
            raise denial(path, "a directory is never moved into, out of or within `.git`")


def to_move_along(context: Context, old: str, new: str, kind: str, *, in_git: bool) -> None:
    """For what lies in a directory that is moved. It may leave its old place, and nobody has judged its content."""
    if kind == "link":
        pointers.to_make_link(context, new)
    if in_git:
        _to_move_part_of_git(context, old, new, kind)
    elif _by_shape(context, new, kind):
        raise not_through_git(new)
    # These matter if the directory that is moved is about to complete a repository.
    folded = fold(new)
    is_followed = folded.endswith("/commondir") and not _COMMONDIR.fullmatch(new)
    lends_objects = folded.endswith("/objects/info/alternates") or (folded.endswith("/objects/info") and kind == "link")
    if is_followed or lends_objects:
        raise denial(new, "git follows what is in this file")


def _to_move_part_of_git(context: Context, old: str, new: str, kind: str) -> None:
    dot_git, relative = repositories.split(old)
    if relative and not _is_own(context, dot_git):
        raise denial(old, "the repository is the user's")
    if not dot_git or context.rules.is_unprotected(old):
        raise denial(new, "it was never judged, and would become part of a repository")
    if not relative and kind == "file":
        if not _MOVABLE_POINTER.fullmatch(repositories.pointer(repositories.read(old))):
            raise denial(old, "it would point somewhere else from there")
        pointers.keep_links_from(context, os.path.dirname(old))  # its repository may still name that as its work tree
