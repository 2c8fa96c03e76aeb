"""Telling the call of each path that git is about to change, so that undo can save it first.

Git runs in sandboxes of this server's own, which record nothing.
"""

import os
import stat
from collections.abc import Iterator, Sequence

from safemcp import AccessDenied
from safemcp_git.boundary import queries
from safemcp_git.boundary.concealment import listed
from safemcp_git.boundary.queries import ABSENT, Change
from safemcp_git.boundary.repo import Repo


def announce(repo: Repo, changes: Sequence[Change]) -> None:
    """It blocks. Raises AccessDenied if the journal cannot be written."""
    unsaved = []
    for path, effect in dict(pair for change in changes for pair in _effects(repo, change)).items():
        repo.call.checkpoint()
        whole = f"{repo.root}/{path}"
        try:
            repo.call.files.check(whole, effect)
        except AccessDenied:  # the guard lets git put back a protected file that history vouches for
            unsaved.append(path)
        else:
            repo.call.require(effect, whole, follow_symlinks=False)
    if unsaved:
        repo.notes.append(f"Undo does not restore these protected paths:{listed(repo, unsaved)}")


async def announce_empty_directories(repo: Repo, specs: Sequence[str]) -> None:
    """Stashing untracked files also removes the untracked directories that hold none, and no change names those."""
    if repo.options.undo:
        argv = ["ls-files", "-z", "--others", "--directory", "--exclude-standard", "--", *specs]
        tops = [path for path in await queries.fields(repo, *argv) if path.endswith("/")]
        await repo.call.run_sync(_announce_empty, repo, tops)


def _announce_empty(repo: Repo, tops: Sequence[str]) -> None:
    for top in tops:
        for directory, directories, files in os.walk(f"{repo.root}/{top.rstrip('/')}"):
            repo.call.checkpoint()
            if ".git" in directories or not _may_write(repo, directory):
                directories.clear()
            elif not files:
                repo.call.require("write", directory, follow_symlinks=False)


def _may_write(repo: Repo, path: str) -> bool:
    try:
        repo.call.files.check(path, "write")
    except AccessDenied:
        return False
    return True


def _effects(repo: Repo, change: Change) -> Iterator[tuple[str, str]]:
    """Git also removes the directories that it empties, and replaces a file or link that is where it needs one."""
    for parent in sorted(queries.parents(change.path), key=len):
        is_directory = _is_directory(repo, parent)
        if change.new == ABSENT or not is_directory:
            yield parent, "write"
        if not is_directory:
            return
    deletes = change.new == ABSENT and not _is_directory(repo, change.path)
    yield change.path, "delete" if deletes else "write"


def _is_directory(repo: Repo, path: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(f"{repo.root}/{path}").st_mode)
    except OSError:
        return False
