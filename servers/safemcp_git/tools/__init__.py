"""Every tool of the server.

Each is an `async` function that takes a `Repo`, or the `Site` of a new one, and returns text.
The rest of its signature is its schema, to which the registry adds `repo_path`. Its docstring is its description.
"""

from safemcp_git._registry import Registry
from safemcp_git.tools.blame import git_blame
from safemcp_git.tools.branches import git_checkout, git_create_branch, git_delete_branch
from safemcp_git.tools.cherry_pick import git_cherry_pick
from safemcp_git.tools.commit import git_commit
from safemcp_git.tools.create import git_clone, git_init
from safemcp_git.tools.diff import git_diff, git_diff_staged, git_diff_unstaged
from safemcp_git.tools.grep import git_grep
from safemcp_git.tools.list_refs import git_branch, git_stash_list, git_tag_list
from safemcp_git.tools.log import git_log
from safemcp_git.tools.merge import git_merge
from safemcp_git.tools.rebase import git_rebase
from safemcp_git.tools.remotes import git_fetch, git_pull, git_push
from safemcp_git.tools.reset import git_reset
from safemcp_git.tools.restore import git_restore
from safemcp_git.tools.show import git_show
from safemcp_git.tools.stage import git_add
from safemcp_git.tools.stash import git_stash
from safemcp_git.tools.status import git_status
from safemcp_git.tools.tags import git_tag
from safemcp_git.tools.worktrees import git_worktree


def register(tools: Registry) -> None:
    tools.reader(git_status, "Show status")
    tools.reader(git_diff_unstaged, "Show unstaged changes")
    tools.reader(git_diff_staged, "Show staged changes")
    tools.reader(git_diff, "Compare revisions")
    tools.reader(git_show, "Show a commit or file")
    tools.reader(git_branch, "List branches")
    tools.reader(git_stash_list, "List stashes")
    tools.reader(git_tag_list, "List tags")
    tools.reader(git_log, "Show history")
    tools.reader(git_blame, "Show who changed each line")
    tools.reader(git_grep, "Search tracked files")

    tools.writer(git_add, "Stage files", idempotent=True)
    tools.writer(git_commit, "Commit", destructive=True)
    tools.writer(git_reset, "Unstage, or reset to a revision", destructive=True)
    tools.writer(git_restore, "Restore files", destructive=True, idempotent=True)
    tools.writer(git_stash, "Stash changes", destructive=True)
    tools.writer(git_create_branch, "Create a branch")
    tools.writer(git_checkout, "Switch branch")
    tools.writer(git_delete_branch, "Delete a branch", destructive=True)
    tools.writer(git_tag, "Create or delete a tag", destructive=True)
    tools.writer(git_merge, "Merge", destructive=True)
    tools.writer(git_rebase, "Rebase", destructive=True)
    tools.writer(git_cherry_pick, "Cherry-pick", destructive=True)
    tools.writer(git_worktree, "List, add or remove worktrees", destructive=True)
    tools.writer(git_init, "Create a repository", idempotent=True)
    tools.writer(git_clone, "Clone", open_world=tools.options.remotes)

    if tools.options.remotes:
        tools.writer(git_fetch, "Fetch", destructive=True, idempotent=True, open_world=True)
        tools.writer(git_pull, "Pull", destructive=True, open_world=True)
        tools.writer(git_push, "Push", idempotent=True, open_world=True)
