"""Putting judged content in place, and judging a directory that is about to become a repository."""

import os
import stat
from contextlib import closing

from safemcp.core.fs.anchors import open_exactly
from safemcp.core.fs.replacement import Draft
from safemcp.core.linux import files
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.git import contents, repositories
from safemcp.core.sandbox.broker.git.layout import Checked
from safemcp.core.sandbox.broker.git.repositories import denial

# A new repository has no use for these, and each can make git run or follow something.
_UNEXPECTED = (
    *("commondir", "config.worktree", "index", "BISECT_NAMES", "rebase-merge", "rebase-apply", "sequencer"),
    "objects/info/alternates",
)


def require_content(context: Context, kind: Checked, path: str, old: bytes, new: bytes) -> None:
    try:
        contents.judge(context, kind, path, old, new)
    except ValueError as error:
        raise denial(path, str(error)) from None


def put(path: str, content: bytes, like: os.stat_result) -> None:
    """As a new file, to which no command has a descriptor or another name. Git goes by the times of its index."""
    directory, name = os.path.split(path)
    with files.closing(open_exactly(directory)) as parent, closing(Draft(parent, 0o600)) as draft:
        with open(draft.fd, "wb", closefd=False) as file:
            file.write(content)
        os.fchmod(draft.fd, stat.S_IMODE(like.st_mode) & 0o777)
        os.utime(draft.fd, ns=(like.st_atime_ns, like.st_mtime_ns))
        draft.publish(name, replace=True)


def _was_always_judged(directory: str) -> bool:
    """A `.git`, and each linked worktree's directory in a repository that is inside one."""
    dot_git, relative = repositories.split(directory)
    if dot_git and repositories.is_of_a_worktree(directory):
        _, inner = repositories.innermost(dot_git, f"{relative}/commondir", is_directory=False)
        return inner == "commondir"
    return directory == dot_git


def vet(context: Context, directory: str, *, because_of: str) -> None:
    """Until now, its files had ordinary names, and a command could write them as it liked."""
    if _was_always_judged(directory):
        return
    if contents.has_hooks(directory) or any(repositories.exists(f"{directory}/{name}") for name in _UNEXPECTED):
        raise denial(because_of, "it would make a repository of a directory that has files which git runs or follows")
    path = f"{directory}/config"
    if repositories.exists(path) and not stat.S_ISDIR((status := os.lstat(path)).st_mode):
        if not stat.S_ISREG(status.st_mode):
            raise denial(because_of, "it would make a repository of a directory whose `config` is not a plain file")
        content = repositories.read(path)
        require_content(context, Checked.CONFIG, path, b"", content)
        put(path, content, status)
