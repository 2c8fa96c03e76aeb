"""Where the repository stands: its branch, an unfinished operation, and what the caller should do next."""

import os
import re
import stat
from collections.abc import Mapping

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.access import READ
from safemcp_git.boundary.arguments import revision
from safemcp_git.boundary.concealment import listed
from safemcp_git.boundary.repo import Repo
from safemcp_git.text.spelling import decode

_MAX_STATE = 1 << 20
_MARKERS = {"MERGE_HEAD": "merge", "REVERT_HEAD": "revert", "CHERRY_PICK_HEAD": "cherry-pick"}


async def operation(repo: Repo) -> str:
    """The unfinished operation, or "". The todo lists are files however refs are stored, and no command shows them."""
    if repo.has("rebase-merge") or repo.has("rebase-apply"):
        return "rebase"
    if marker := await stopped_at(repo):
        return _MARKERS[marker]
    if repo.has("sequencer"):
        return "revert" if read(repo, "sequencer/todo").startswith("revert") else "cherry-pick"
    return ""


async def stopped_at(repo: Repo) -> str:
    """The ref that marks a commit as waiting to be concluded, such as MERGE_HEAD, or ""."""
    answers = await repo.git.run(["cat-file", "--batch-check"], access=READ, stdin="\n".join(_MARKERS).encode())
    for marker, answer in zip(_MARKERS, answers.stdout.splitlines(), strict=True):
        if not answer.endswith(b" missing"):
            # A branch or a tag can have such a name too.
            full_name = await repo.git.text(
                "-c", "core.warnAmbiguousRefs=false", "rev-parse", "--symbolic-full-name", marker
            )
            if full_name == marker:
                return marker
    return ""


def way_out(name: str) -> str:
    if name == "revert":
        return "Call git_commit to finish it, or ask the user to run `git revert --abort`."
    skip = "" if name == "merge" else ", 'skip' to drop this commit,"
    return f"Call git_{name.replace('-', '_')} with action 'continue' to go on{skip} or 'abort' to go back."


async def require_idle(repo: Repo) -> None:
    if name := await operation(repo):
        raise ToolError(f"A {name} is in progress. {way_out(name)}")


async def conflicts(repo: Repo) -> str:
    """What is in conflict and what to call next, or "" if nothing is."""
    if not (paths := await queries.unmerged(repo)):
        return ""
    name = await operation(repo)
    after = way_out(name) if name else "To give up instead, call git_restore with source 'HEAD' and staged true."
    return f"Unresolved conflicts in:{listed(repo, paths)}\nEdit each file, then stage it with git_add. {after}"


async def require_resolved(repo: Repo) -> None:
    if text := await conflicts(repo):
        raise ToolError(text)


async def require_unedited(repo: Repo, changes: list[queries.Change]) -> None:
    """Git refuses this too, but may by then have picked some commits, or rewritten every edited file to recover."""
    touched = {change.path for change in changes}
    if paths := [change.path for change in await queries.unstaged(repo) if change.path in touched]:
        raise ToolError(
            f"Your local changes to these files would be overwritten:{listed(repo, paths)}\n"
            "Nothing was done. Call git_commit or git_stash first."
        )


async def require_head(repo: Repo) -> str:
    if found := await queries.lookup(repo, "HEAD"):
        return found
    raise ToolError("The current branch has no commits yet. Make the first with git_add and git_commit.")


async def commit_of(repo: Repo, value: str, what: str) -> str:
    """Only a commit will do: a tree or blob such as `HEAD:.ssh` would bring concealed content under another name."""
    if value == "HEAD":
        return await require_head(repo)
    if found := await queries.lookup(repo, f"{await revision(repo, value, what)}^{{commit}}"):
        return found
    raise ToolError(f"Invalid {what}: '{value}' is not a commit. Name a branch, a tag or a commit id.")


async def branch(repo: Repo) -> str:
    """The current branch, or "" with a detached HEAD."""
    result = await repo.git.run(["symbolic-ref", "--quiet", "HEAD"], access=READ, ok=(0, 1))
    return os.fsdecode(result.stdout).rstrip("\n").removeprefix("refs/heads/")


async def position(repo: Repo) -> dict[str, str | None]:
    """The state that an operation's outcome holds."""
    both = await repo.git.run(["rev-parse", "HEAD", "--symbolic-full-name", "HEAD", "--"], access=READ, ok=(0, 128))
    commit, _, rest = decode(both.stdout).partition("\n")
    ref = rest.partition("\n")[0]
    if both.exit_code or not (ref == "HEAD" or ref.startswith("refs/heads/")):  # no commit yet, or a tag named HEAD
        commit = await queries.lookup(repo, "HEAD")
        ref = decode(os.fsencode(await branch(repo)))
    return {
        "repository": decode(os.fsencode(repo.root)),
        "commit": commit or None,
        "branch": None if ref in ("", "HEAD") else ref.removeprefix("refs/heads/"),
        "in_progress": await operation(repo) or None,
    }


def detached_note(position: Mapping[str, str | None]) -> str:
    if position["in_progress"] == "rebase" or position["branch"]:
        return ""
    return "HEAD is detached. Call git_create_branch to keep this commit on a branch."


def read(repo: Repo, name: str) -> str:
    """One of git's state files, or "" if it is absent."""
    try:
        # A link or a FIFO is nothing that git wrote, and must neither lead elsewhere nor block the server.
        with open(os.open(f"{repo.git_dir}/{name}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            content = file.read(_MAX_STATE + 1) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else None
    except FileNotFoundError:
        return ""
    if content is None or len(content) > _MAX_STATE:
        raise ToolError(f"Git's state file {name} is not an ordinary one. Ask the user to end the operation by hand.")
    return decode(content).strip()


async def picks(repo: Repo, todo: str) -> list[str]:
    """The commits of a todo list. Anything but plain picks could run a program, or do what was not rehearsed."""
    commits = []
    for line in read(repo, todo).split("\n"):
        if found := re.fullmatch(r"pick ([0-9a-f]{4,64})(?: .*)?", line):
            commits.append(await commit_of(repo, found[1], "commit in the todo list"))
        elif line.strip() not in ("", "noop") and not line.startswith("#"):
            raise foreign("its todo list has steps other than pick, such as exec")
    return commits


def foreign(why: str) -> ToolError:
    return ToolError(f"This was started outside the server: {why}. Ask the user to finish it, or use action 'abort'.")


def lines(*parts: str) -> str:
    return "\n".join(part.strip("\n") for part in parts if part)
