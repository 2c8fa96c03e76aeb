"""What one git command may change, and whether it may run the repository's programs.

| access            | may change                                                            |
| READ              | nothing but unreferenced objects and the timestamps in the index      |
| INDEX             | the git directory: the index, refs and settings; or make a new one    |
| WorkTree(checked) | the work tree too                                                     |
| NETWORK           | the git directory, with what an allowed host sends; and that host     |

The kernel cannot tell the first three apart inside a writing tool, since they share a sandbox. So each has a list of
commands here, and a command that is on no list needs `WorkTree`, which needs the guard.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final

from safemcp import Call


class Checked(ABC):
    """Proof that the guard has passed the paths that a command will write. Only guard.py implements it."""

    @abstractmethod
    def is_for(self, call: Call) -> bool:
        """A check says nothing about a later call, which may meet other files."""

    @abstractmethod
    async def announce(self) -> None:
        """Tell the call of those paths, for undo."""


@dataclass(frozen=True)
class WorkTree:
    checked: Checked


class Unguarded(Enum):
    """The kinds of access that leave the work tree alone."""

    READ = auto()
    INDEX = auto()
    NETWORK = auto()


READ: Final = Unguarded.READ
INDEX: Final = Unguarded.INDEX
NETWORK: Final = Unguarded.NETWORK
Access = Unguarded | WorkTree

# A command with any arguments, or with the first argument shown. This holds our own code to what it declares.
# It does not judge a caller's text, which arguments.py keeps from becoming an option.
_QUERIES = {
    "cat-file",
    "check-attr",
    "check-ref-format",
    "diff-index",
    "diff-tree",
    "for-each-ref",
    "ls-files",
    "ls-tree",
    "merge-base",
    "rev-list",
    "rev-parse",
    "show-ref",
    "symbolic-ref --quiet",
}
_READING = _QUERIES | {
    "add --dry-run",
    "blame",
    "branch --no-column",
    "bundle create",  # to stdout
    "commit-tree",
    "diff",
    "diff-files",
    "grep",
    "hash-object",
    "log",
    "merge-tree",
    "read-tree",  # into a scratch index
    "remote",  # to list them
    "stash create",
    "stash list",
    "status",
    "tag --list",
    "update-index --unmerged",  # how the index is refreshed
    "worktree list",
    "write-tree",
}
_COMMANDS = {
    READ: _READING,
    INDEX: {
        "branch",
        "cherry-pick --quit",
        "clone --no-checkout",
        "commit",
        "config",
        "init",
        "merge --quit",
        "reset --quiet",
        "stash drop",
        "tag",
        "update-index",
        "update-ref",
        "worktree add",  # with --no-checkout
    },
    NETWORK: {"clone --no-checkout", "fetch", "push"},
}


def require_declared(argv: Sequence[str], access: Access, call: Call) -> None:
    """Raise unless `access` covers the command. That would be a mistake in a tool, and not the caller's."""
    command = argv[command_index(argv)]
    if isinstance(access, WorkTree):
        if not access.checked.is_for(call):
            raise RuntimeError(f"git {command} was checked for another call")
    elif not _is_among(argv, _COMMANDS[access]):
        raise RuntimeError(f"git {command} is not among the commands of {access.name}")


def is_query(argv: Sequence[str]) -> bool:
    """Whether it writes nothing at all, not even an object or a timestamp."""
    return _is_among(argv, _QUERIES)


def _is_among(argv: Sequence[str], commands: Collection[str]) -> bool:
    command, *arguments = argv[command_index(argv) :]
    return command in commands or " ".join([command, *arguments[:1]]) in commands


def command_index(argv: Sequence[str]) -> int:
    """Where the command is, after git's own options."""
    at = 0
    while argv[at].startswith("-"):
        at += 2 if argv[at] == "-c" else 1
    return at


@dataclass(frozen=True)
class Programs:
    """When a command goes to the hooks' sandbox, which exists only with --allow-hooks.

    That sandbox masks concealed files, which git then takes for changed, and cannot write the configuration. So a
    command goes there only if the repository has a filter, a merge driver or one of `hooks`, unless `always` is set.
    """

    hooks: Collection[str] = ()
    always: bool = False


FILTERS = Programs()
ANY_PROGRAM = Programs(always=True)
