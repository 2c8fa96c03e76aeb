"""git_add, which changes only the index."""

from safemcp import ToolError
from safemcp_git.boundary import attributes, queries
from safemcp_git.boundary.access import FILTERS, INDEX, READ
from safemcp_git.boundary.concealment import exclusions
from safemcp_git.boundary.queries import ABSENT
from safemcp_git.boundary.repo import Repo
from safemcp_git.inputs.files_argument import Files, named
from safemcp_git.steps import state


async def git_add(repo: Repo, files: Files) -> str:
    """Stage new, changed and deleted files for the next commit, or mark conflicts as resolved."""
    specs = await named(repo, files, "stage")
    changes = await queries.unstaged(repo, specs)
    deleted = {change.path for change in changes if change.new == ABSENT}
    paths = [change.path for change in changes] + [path.rstrip("/") for path in await queries.untracked(repo, specs)]
    concealed = {path for path in paths if repo.concealed(path)}
    # Staging a file where a directory was would stage the deletion of all that it held.
    left_out = concealed | {parent for path in concealed for parent in queries.parents(path)}
    paths = [path for path in paths if path not in left_out]
    present = [path for path in paths if path not in deleted]
    if present:
        await attributes.require_no_filter(repo, present)
    # Git judges the pathspecs, but stages only the names checked above, whatever has appeared since.
    # Filters stay off for that, since they would be handed the concealed files too.
    argv = ["add", "--dry-run", "--", *specs]
    trial = await repo.git.run(argv, access=READ, ok=None)
    if trial.exit_code and concealed:  # One that git cannot read must not keep the others from being staged.
        trial = await repo.git.run(argv + exclusions(repo, concealed), access=READ, ok=None)
    if trial.exit_code:
        raise ToolError(repo.git.words(trial))
    before = await queries.fields(repo, "ls-files", "-z", "--stage", "-t", "--", *specs)
    if present:
        argv = ["update-index", "--add", "--replace", "-z", "--stdin"]
        added = await repo.git.run(argv, access=INDEX, programs=FILTERS, ok=None, stdin=queries.joined(present))
        if added.exit_code:
            raise ToolError(repo.git.words(added))
    if gone := [path for path in paths if path in deleted]:
        await repo.git.run(
            ["update-index", "--force-remove", "-z", "--stdin"], access=INDEX, stdin=queries.joined(gone)
        )
    after = await queries.fields(repo, "ls-files", "-z", "--stage", "-t", "--", *specs)
    text = "Files staged successfully"
    if before == after:
        text = (
            "No changes were staged: the given paths had nothing new to stage. "
            "git_status shows what is modified or untracked."
        )
    return state.lines(text, f"Left out {len(concealed)} hidden or denied file(s)." if concealed else "")
