"""What each file in a git directory is to us. No I/O happens here. Paths are relative to that directory."""

import re
from enum import Enum

from safemcp.core.policy.names import fold


class Checked(Enum):
    """The files that can make git run a program or look elsewhere, and that git itself has to write."""

    CONFIG = "configuration"
    TODO = "list of steps"
    STRATEGY = "merge strategy"
    STRATEGY_OPTIONS = "options of a merge strategy"
    OPTIONS = "list of options"
    INDEX = "index"
    GITFILE = "pointer to a repository"
    COMMONDIR = "pointer to the main repository"


# These two tables hold in any git directory, whatever its name. They are matched against the folded path.
_CHECKED = {
    r"config|config\.worktree|sequencer/opts": Checked.CONFIG,
    r"rebase-merge/git-rebase-todo|sequencer/todo": Checked.TODO,
    r"rebase-merge/strategy": Checked.STRATEGY,
    r"rebase-merge/strategy_opts": Checked.STRATEGY_OPTIONS,
    r"rebase-apply/apply-opt|bisect_names": Checked.OPTIONS,
    r"index|sharedindex\.[0-9a-f]+": Checked.INDEX,
    r"commondir": Checked.COMMONDIR,
}
_NEVER = re.compile(
    r"""hooks/ (?! [^/]+ \.sample $ ) .+ | objects/info/ (?: http- )? alternates | (?: remotes | branches ) / .+
    | rebase-merge/gpg_sign_opt""",
    re.VERBOSE | re.DOTALL,
)
# Where a link, or a directory moved into place, would supply those.
_ON_THE_WAY = ("hooks", "rebase-merge", "rebase-apply", "sequencer", "remotes", "branches", "objects", "objects/info")

# In a directory named `.git`, nothing else may be written but git's data.
_DATA = re.compile(
    r"""
    (?: objects | refs | logs | reftable | rr-cache | lfs | lost-found | hooks | rebase-merge | rebase-apply | sequencer
      | NOTES_MERGE_WORKTREE | subtree-cache ) (?: /.+ )?
    | info | info/ (?: exclude | refs (?: _\w+ )? | sparse-checkout ) (?: \.lock )?
    | branches | worktrees | modules | description | gitdir | locked | gc\.pid (?: \.lock )? | gc\.log (?: \.lock )?
    | (?: [A-Z_]* HEAD | MERGE_[A-Z]+ | AUTO_MERGE | [A-Z_]+ MSG | BISECT_[A-Z_]+ | NOTES_MERGE_[A-Z]+
        | EDIT_DESCRIPTION | packed-refs | shallow | config | config\.worktree | index ) (?: \.lock | \.new )*
    | index\.stash\.\d+ (?: \.lock )? | next-index-\d+ (?: \.lock )+ | sharedindex_\w+ | shallow_\w+ | rebased-patches
    | addp-hunk-edit\.diff | ADD_EDIT\.patch | t[A-Za-z0-9]{6}
    """,
    re.VERBOSE | re.DOTALL,
)
# Git makes a link with such a name, to learn whether the filesystem has links.
LINK_PROBE = re.compile(r"t[A-Za-z0-9]{6}")
# What `git init` may write before a directory has a HEAD or a config.
FIRST_FILES = re.compile(r"description|info/exclude|hooks/[^/]+\.sample|(?:HEAD|config)(?:\.lock)?")

_FIRST_NAMES = r"config|config\.worktree|commondir|index|sharedindex\.[0-9a-f]+|bisect_names|" + "|".join(_ON_THE_WAY)
# The slash before a name that matters if the directory above it is a git directory.
SENSITIVE = re.compile(rf"/(?=(?:{_FIRST_NAMES})(?:/|$))")
# With one of these more, a directory may become a git directory.
DEFINING = ("head", "objects", "refs", "commondir", "worktrees")


def checked(relative: str) -> Checked | None:
    return next((kind for pattern, kind in _CHECKED.items() if re.fullmatch(pattern, fold(relative))), None)


def is_never_written(relative: str) -> bool:
    return _NEVER.fullmatch(fold(relative)) is not None


def is_on_the_way(relative: str) -> bool:
    return fold(relative) in _ON_THE_WAY


def is_data(relative: str) -> bool:
    return _DATA.fullmatch(relative) is not None
