"""Asking git which paths differ, in forms that no setting alters and no file name can confuse."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from safemcp import ToolError
from safemcp_git.boundary.access import FILTERS, READ, Programs
from safemcp_git.boundary.repo import Repo

# Git's modes.
ABSENT = "000000"
FILE = "100644"
LINK = "120000"
SUBMODULE = "160000"

_RAW = ("--raw", "-z", "--no-renames", "--ignore-submodules=dirty")
_MAX_LISTING = 64 << 20


@dataclass(frozen=True)
class Change:
    """A path that goes from one mode to another, or keeps its mode and changes its content.

    An id is empty or all zeros where no object holds that side, as for a file in the work tree.
    """

    path: str
    old: str
    new: str
    old_id: str = ""
    new_id: str = ""

    def reversed(self) -> "Change":
        return Change(self.path, self.new, self.old, self.new_id, self.old_id)


def joined(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def literal(paths: Iterable[str]) -> list[str]:
    return [f":(literal){path}" for path in paths]


def parents(path: str) -> list[str]:
    return [path[:at] for at, character in enumerate(path) if character == "/"]


async def fields(
    repo: Repo, *args: str, stdin: bytes = b"", env: dict[str, str] | None = None, programs: Programs | None = None
) -> list[str]:
    """NUL-separated output, all of it: a guard that saw only a part would pass the rest unchecked."""
    result = await repo.git.run(args, access=READ, programs=programs, stdin=stdin, env=env, limit=_MAX_LISTING)
    if result.truncated:
        raise ToolError("Too many paths to check (over 64 MiB of names). Name fewer files, or run git by hand.")
    return os.fsdecode(result.stdout).split("\0")[:-1]


async def _raw(repo: Repo, command: str, *args: str, stdin: bytes = b"") -> list[Change]:
    found = await fields(repo, command, *_RAW, *args, stdin=stdin)
    changes = []
    for meta, path in zip(found[::2], found[1::2], strict=True):
        old, new, old_id, new_id, status = meta.removeprefix(":").split()
        changes.append(Change(path, old, new) if status == "U" else Change(path, old, new, old_id, new_id))
    return changes


async def made_by(repo: Repo, commits: bytes, specs: Sequence[str]) -> list[Change]:
    """What each of these commits, one to a line, changed from each of its parents."""
    return await _raw(repo, "diff-tree", "--stdin", "-r", "-m", "--root", "--no-commit-id", "--", *specs, stdin=commits)


async def between(repo: Repo, old: str, new: str) -> list[Change]:
    return [] if old == new else await _raw(repo, "diff-tree", "-r", old, new, "--")


async def staged(repo: Repo, tree: str, specs: Sequence[str] = ()) -> list[Change]:
    """From `tree` to the index, unmerged paths included."""
    return await _raw(repo, "diff-index", "--cached", tree, "--", *specs)


async def unstaged(repo: Repo, specs: Sequence[str] = ()) -> list[Change]:
    """From the index to the work tree. Refreshing first keeps out files that were merely touched."""
    # With -q, git would not say that it met a lock.
    refresh = ["update-index", "--unmerged", "--ignore-submodules", "--refresh"]
    result = await repo.git.run(refresh, access=READ, programs=FILTERS, ok=None)
    if result.exit_code not in (0, 1):
        raise ToolError(repo.git.words(result))
    # An unmerged path is listed twice, and the second entry describes the file.
    return list({change.path: change for change in await _raw(repo, "diff-files", "--", *specs)}.values())


async def untracked(repo: Repo, specs: Sequence[str] = ()) -> list[str]:
    """Ignored files are left out. A nested repository ends in a slash."""
    return await fields(repo, "ls-files", "-z", "--others", "--exclude-standard", "--", *specs)


async def unmerged(repo: Repo, specs: Sequence[str] = ()) -> list[str]:
    entries = await fields(repo, "ls-files", "-z", "--unmerged", "--", *specs)
    return list(dict.fromkeys(entry.partition("\t")[2] for entry in entries))


async def lookup(repo: Repo, name: str) -> str:
    """The object id of a name that we chose, or "" if there is none."""
    return (
        (await repo.git.run(["rev-parse", "--quiet", "--verify", name], access=READ, ok=(0, 1))).stdout.decode().strip()
    )


async def empty_tree(repo: Repo) -> str:
    return await repo.git.text("hash-object", "-t", "tree", "--stdin")


async def head(repo: Repo) -> str:
    """HEAD's commit, or the empty tree before the first one."""
    return await lookup(repo, "HEAD") or await empty_tree(repo)


async def is_ancestor(repo: Repo, older: str, newer: str) -> bool:
    return (await repo.git.run(["merge-base", "--is-ancestor", older, newer], access=READ, ok=(0, 1))).exit_code == 0


async def exact_ref(repo: Repo, ref: str) -> str:
    """What exactly this ref holds, or "". Unlike a revision, `main~1` or `@{-1}` names nothing here."""
    if (await repo.git.run(["show-ref", "--verify", "--quiet", ref], access=READ, ok=(0, 1))).exit_code:
        return ""
    return await repo.git.text("show-ref", "--verify", "--hash", ref)
