"""What an interrupted command left in the work tree, and the way back."""

import os

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.concealment import listed
from safemcp_git.boundary.configuration import identity
from safemcp_git.boundary.interruption import Interrupted
from safemcp_git.boundary.repo import Repo
from safemcp_git.steps import state

_FROM_HEAD = "Call git_restore with source 'HEAD' and staged true for these files:"


async def report(repo: Repo, error: Interrupted) -> ToolError:
    """Git's complaints name only the files that failed, so the others are found by what the guard saw beforehand."""
    watch = repo.watch
    touched = {path for path, was in watch.before.items() if identity(f"{repo.root}/{path}", follow=False) != was}
    touched.update(error.unwritten)
    operation = await state.operation(repo) if watch.abort else ""
    if not touched and not operation:
        return ToolError(f"{error.cause} No file in the work tree was changed.\n{error.remedy} Then try again.")
    head = await queries.head(repo)
    known = set(await queries.fields(repo, "ls-files", "-z", f"--with-tree={head}"))
    edited = touched & watch.edited
    tracked = sorted((touched & known) - edited)
    strays = sorted(path for path in touched - known if os.path.lexists(f"{repo.root}/{path}"))

    steps = [error.remedy]
    if strays:
        steps.append(f"Delete these files, which git had begun to add:{listed(repo, strays)}")
    if tracked and watch.restore != "by repeating":
        how = _FROM_HEAD if watch.restore == "from HEAD" else "Call git_restore for these files:"
        steps.append(f"{how}{listed(repo, tracked)}")
    if operation:
        steps.append(f"Call git_{operation.replace('-', '_')} with action 'abort'. Going on could drop a commit.")
    if edited:
        steps.append(f"Call git_restore with source '{watch.saved}' for your edits to:{listed(repo, sorted(edited))}")
    steps.append(f"Start the {operation} again." if operation else watch.last_step)
    damaged = ""
    if unwritten := sorted(set(error.unwritten)):
        damaged = f"These files are damaged (cut short, missing or out of date):{listed(repo, unwritten)}"
    return ToolError(
        state.lines(
            f"{error.cause} Git stopped half-way, with HEAD at {await state.branch(repo) or head}.",
            damaged,
            "The way back:",
            *(f"{number}. {step}" for number, step in enumerate(steps, 1)),
        )
    )
