"""What git may touch. The tools decide what to ask of git; this package decides what it gets to do.

Tool arguments are hostile, and so is everything in a repository, its configuration included. The argument for safety:

1. Git stays in the repository. Its directories are found at start, without git, and a pointer that leads outside counts
   only if its target points back. Git reads its configuration and files only in a sandbox with just those directories.
2. Git runs nothing that the repository names. Settings that outrank the repository's switch each program off, and if
   one is missed the kernel lets git execute only itself. With --allow-hooks, programs get a sandbox of their own.
3. A reading tool cannot write, because its sandbox cannot.
4. A writing tool changes no protected, hidden or denied file. The kernel does not hold this one, since git must see
   such files to compare them. Instead a command that writes the work tree needs `WorkTree(checked)`, and `checked`
   comes only from the guard, which is first given the paths that git will write. The type shows that the guard was
   asked in this call. That the list was complete is up to the tool, and for a merge is learnt by rehearsing it.
   One write goes beyond the list: after a merge that failed, uncommitted edits are put back as they were.
5. No result shows a hidden or denied file. This too is up to the tools, which judge each name in git's output.
6. Only fetch, push and clone have a network: to allowed hosts, and outside the directories of --create-in only at the
   URL that the remote had at start.
7. A new repository or worktree lies where git could write already, and runs in sandboxes that were made at start. Git
   makes it with no files, and its first checkout goes through the guard like any other.

Read in this order:

    access.py, git.py             what a command may change; the one way in which a tool runs git
    discovery.py, grants.py       which directories make up a repository; which repositories are served
    sandboxes.py                  the policies that the kernel enforces
    overrides.py                  the settings that switch programs off
    served.py, repo.py            a repository for the life of the server; and as one call sees it
    guard.py, forecast.py         the check before the work tree changes; rehearsing a merge for it
    precedent.py                  the guard's one exception, for versions that history already held
    attributes.py                 files that would need a filter or a merge driver
    repo_path.py, arguments.py    a caller's text on its way in
    sites.py                      where a new repository or worktree may go
    concealment.py                names on their way out
    connection.py                 remotes and the token

The rest supports these: what is known at start (options, installed_git, user_settings), what a repository holds
(configuration, hook_lookup, queries), and how a command ended (collecting, locks, failed_writes, interruption).
"""
