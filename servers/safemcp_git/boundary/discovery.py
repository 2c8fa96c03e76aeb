"""Where a repository's parts are. It is worked out without git, and decides what the kernel will let git reach.

Whoever can write to a work tree can aim its gitfile, `commondir` or alternates anywhere. So a git directory outside
counts only if it points back, which takes write access to it. Alternates never point back: the operator names them.
"""

import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass

from safemcp import PolicyError

_WORKTREE = re.compile(r'^\[core\](?:(?!^\s*\[).)*?^\s*worktree\s*=\s*"?([^\n]*?)"?\s*$', re.I | re.M | re.S)


@dataclass(frozen=True)
class Layout:
    """Real paths. In a bare repository that no `.git` leads to, the first three are the same."""

    root: str
    git_dir: str
    common_dir: str
    alternates: tuple[str, ...]

    @property
    def own(self) -> list[str]:
        """The directories that writing tools change."""
        if within(self.common_dir, self.root):
            return [self.root]
        return [self.root, self.common_dir]

    @property
    def reach(self) -> list[str]:
        """The directories that git reads."""
        return [*self.own, *self.alternates]

    def holds(self, path: str) -> bool:
        return any(within(os.path.realpath(path), top) for top in self.own)

    def pins(self, *, bare: bool = False) -> dict[str, str]:
        """With these, git does no discovery of its own. It also ignores core.bare, which `bare` stands in for."""
        tree = {"GIT_IMPLICIT_WORK_TREE": "0"} if bare or self.root == self.git_dir else {"GIT_WORK_TREE": self.root}
        return {"GIT_DIR": self.git_dir, "GIT_COMMON_DIR": self.common_dir, **tree}


def within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def read_small(path: str) -> str:
    """The start of a regular file, or nothing."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return os.fsdecode(file.read(1 << 20)).replace("\0", "").rstrip("\r\n")
    except OSError:
        return ""


def _follow(base: str, path: str) -> str:
    return os.path.realpath(os.path.join(base, path))


def common_dir_of(git_dir: str) -> str:
    return _follow(git_dir, read_small(f"{git_dir}/commondir"))


def _is_store(directory: str) -> bool:
    return all(os.path.lexists(f"{directory}/{name}") for name in ("HEAD", "objects", "refs"))


def is_bare_top(directory: str) -> bool:
    return _is_store(directory) and os.path.basename(directory) != ".git"


def unrelated(root: str, pointer: str, target: str) -> PolicyError:
    reason = f"The {pointer} of {root!r} points at {target!r}, which does not belong to it."
    remedy = "If you moved a worktree, run `git worktree repair`. Otherwise set core.worktree to the work tree's path."
    return PolicyError("conflict", reason, remedy)


def _alternates(objects: str, own: Sequence[str], allowed: Sequence[str]) -> tuple[str, ...]:
    found = [objects]
    for store in found:
        for line in read_small(f"{store}/info/alternates").splitlines():
            if line and not line.startswith("#") and (path := _follow(store, line)) not in found:
                if not any(within(path, top) for top in (*own, *allowed)):
                    reason = f"{own[0]!r} borrows objects from {path!r}, whose history would become readable."
                    raise PolicyError("conflict", reason, "If that is intended, name it with --allow-alternate DIR.")
                found.append(path)
    return tuple(path for path in found[1:] if os.path.isdir(path) and not any(within(path, top) for top in own))


def at(root: str, alternates: Sequence[str]) -> Layout:
    """The repository whose top is this real path."""
    entry = f"{root}/.git"
    git_dir = os.path.realpath(entry) if os.path.lexists(entry) else root
    if os.path.isfile(entry):
        git_dir = _follow(root, read_small(entry).removeprefix("gitdir: "))
    common = common_dir_of(git_dir)
    if not _is_store(common):
        raise PolicyError("missing-grant", f"{root} is not a valid Git repository", "Its git directory is incomplete.")
    if common != git_dir:
        if os.path.dirname(git_dir) != f"{common}/worktrees" or within(git_dir, root) != within(common, root):
            raise unrelated(root, "commondir", common)
        if _follow(git_dir, read_small(f"{git_dir}/gitdir")) != entry:
            raise unrelated(root, ".git", git_dir)
    elif not within(git_dir, root):
        back = _WORKTREE.search(read_small(f"{git_dir}/config"))
        if not back or _follow(git_dir, back[1]) != root:
            raise unrelated(root, ".git", git_dir)
    return Layout(root, git_dir, common, _alternates(f"{common}/objects", [root, common], alternates))


def is_top(directory: str) -> bool:
    return os.path.lexists(f"{directory}/.git") or is_bare_top(directory)


def of_area(directory: str) -> Layout:
    """For a directory that is no repository itself: the layout that it would have as one."""
    return Layout(directory, f"{directory}/.git", f"{directory}/.git", ())


def top_of(path: str) -> str | None:
    """The top of the work tree around a real path, or of the bare repository around it."""
    top = path
    while not is_top(top):
        top = os.path.dirname(top)
        # A home directory kept in git must not be granted just because some directory in it was named.
        if top in ("/", os.path.realpath(os.path.expanduser("~"))):
            return None
    return top


def find(given: str, alternates: Sequence[str]) -> Layout:
    path = os.path.realpath(os.path.expanduser(given))
    if not given or not os.path.exists(path):
        raise PolicyError("missing-grant", f"{given or repr(given)} does not exist", "Correct the path after -r.")
    if (top := top_of(path)) is None:
        remedy = "Name one with -r REPO, or a directory in which to make some with --create-in DIR."
        raise PolicyError("missing-grant", f"{given} is not a valid Git repository", remedy)
    return at(top, alternates)
