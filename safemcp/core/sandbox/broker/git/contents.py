"""Whether a file that git runs or follows may have this content. Each judge raises ValueError, which says why not."""

import collections
import os
import re
import stat
from collections.abc import Callable

from safemcp.core.policy.names import fold
from safemcp.core.sandbox.broker.context import Area, Context
from safemcp.core.sandbox.broker.git import config, index, pointers, repositories
from safemcp.core.sandbox.broker.git.layout import Checked

# Not `exec`, nor its short form.
_STEPS = (
    b"pick p revert reword r edit e squash s fixup f break b drop d label l reset t merge m update-ref u noop".split()
)
# What `git am` and `git bisect` pass on to another command: paths, and options that only say how to read a patch.
_OPTION = re.compile(
    rb"'(?:--|-[Cp]\d+|--(?:whitespace|include|exclude)=[\w./*-]*|--ignore-[a-z-]+|--reject|-q|--quiet|\w[\w./*@+-]*)'"
)
_NETWORK_URL = re.compile(r"(?:https?|ssh|git)://(?!-)[^\x00-\x20]+|\w[\w.@-]*:(?![:-]|//)[^\x00-\x20]+")
_IN_DOT_GIT = re.compile(r".*/\.git/(?:modules|worktrees)/.+", re.DOTALL)

Judge = Callable[[Context, str, bytes, bytes], None]


def judge(context: Context, kind: Checked, path: str, old: bytes, new: bytes) -> None:
    _JUDGES[kind](context, path, old, new)


def _config(context: Context, path: str, old: bytes, new: bytes) -> None:
    before, after = list(config.parse(old)), list(config.parse(new))
    added = collections.Counter(after) - collections.Counter(before)
    removed = collections.Counter(before) - collections.Counter(after)
    # Renaming a branch or a remote moves its settings, which were there already and can do no more than before.
    moved = {entry._replace(subsection="") for entry in removed if entry.section in config.SECTIONS_OF_GIT}
    for entry in added:
        if entry._replace(subsection="") not in moved and not _may_add(context, path, entry):
            raise ValueError(f"{entry} is not among the settings that are known to be harmless, with that value")

    def fixed(entries: list[config.Entry]) -> list[config.Entry]:
        free = (*config.URLS, "core.worktree")
        kept = (each for each in entries if each.section not in config.SECTIONS_OF_GIT and each.name not in free)
        return [each for each in kept if not config.is_harmless(each)]

    # Their order matters too, since the last of two wins.
    if fixed(before) != fixed(after):
        raise ValueError("it removes or reorders settings that are not known to be harmless")


def _may_add(context: Context, path: str, entry: config.Entry) -> bool:
    directory = os.path.dirname(path)
    if entry.name in config.URLS:
        return _is_harmless_url(context, directory, entry.value or "")
    if entry.name == "core.worktree":
        # A submodule's, where commands may write anyway.
        _, relative = repositories.split(directory)
        tree = pointers.pin(context, directory, entry.value or "")
        return relative.startswith(("modules/", "worktrees/")) and not context.rules.refusal(tree, "write")
    return config.is_harmless(entry)


def _is_harmless_url(context: Context, git_directory: str, url: str) -> bool:
    """Any other transport is a program. A directory's own hooks and settings are used by a push or a fetch."""
    if _NETWORK_URL.fullmatch(url):
        return True
    path = url.removeprefix("file://")
    if not path or path.startswith(("-", "~")) or re.search("[:%]", path):
        return False
    for start in (git_directory, repositories.work_tree(git_directory)):
        for ending in ("", ".git"):
            real = pointers.pin(context, start, path + ending)
            in_dot_git = bool(repositories.split(real)[0])
            if context.area(real) is Area.GRANT and not in_dot_git and _has_programs(real):
                return False
    return True


def _has_programs(directory: str) -> bool:
    """Whether a bare repository that was in the workspace already has hooks, or settings that could name a program."""
    if not repositories.is_git_directory(directory):
        return False
    entries = config.parse(repositories.read(f"{directory}/config"))
    if any(not config.is_harmless(entry) and entry.name not in config.URLS for entry in entries):
        return True
    return has_hooks(directory) or repositories.exists(f"{directory}/commondir")


def has_hooks(directory: str) -> bool:
    hooks = f"{directory}/hooks"
    kind = repositories.mode(hooks)
    if stat.S_ISDIR(kind):
        return not all(name.endswith(".sample") for name in os.listdir(hooks))
    return stat.S_ISLNK(kind)


def _todo(context: Context, path: str, old: bytes, new: bytes) -> None:
    kept = set(old.split(b"\n"))  # the user's own `exec` lines, in a rebase that they began
    for line in new.split(b"\n"):
        word = re.match(rb"[ \t\r]*([A-Za-z][^ \t\r]*)?", line)
        if word and word[1] and word[1] not in _STEPS and line not in kept:
            raise ValueError(f"the step {word[1][:20].decode(errors='replace')} would run a program")


def _strategy(context: Context, path: str, old: bytes, new: bytes) -> None:
    if not config.is_strategy(os.fsdecode(new).removesuffix("\n")):
        raise ValueError("a strategy that is not built into git is a program")


def _strategy_options(context: Context, path: str, old: bytes, new: bytes) -> None:
    if not re.fullmatch(config.STRATEGY_OPTIONS, os.fsdecode(new)):
        raise ValueError("it holds more than plain words")


def _options(context: Context, path: str, old: bytes, new: bytes) -> None:
    if not all(map(_OPTION.fullmatch, new.split())):
        raise ValueError("it holds an option that is not known to be harmless")


def _index(context: Context, path: str, old: bytes, new: bytes) -> None:
    """Git trusts the paths in its index, and a checkout writes to them."""
    for entry in index.entries(new, repositories.hash_size(os.path.dirname(path))):
        name = entry.path
        if name.startswith(b"/") or b".." in name or b".g" in name.lower() or not name.isascii():
            names = fold(os.fsdecode(name)).split("/")
            if not names[0] or ".." in names or ".git" in names:
                raise ValueError("it has a path outside the work tree, or inside `.git`")


def _gitfile(context: Context, path: str, old: bytes, new: bytes) -> None:
    target = pointers.pin(context, os.path.dirname(path), repositories.pointer(new))
    if not (_IN_DOT_GIT.fullmatch(target) and context.area(target) is Area.GRANT):
        raise ValueError("it must point to a submodule's or a worktree's directory in a `.git` of the grants")


def _commondir(context: Context, path: str, old: bytes, new: bytes) -> None:
    if new != b"../..\n":
        raise ValueError("it must point to the repository that holds it")


_JUDGES: dict[Checked, Judge] = {
    Checked.CONFIG: _config,
    Checked.TODO: _todo,
    Checked.STRATEGY: _strategy,
    Checked.STRATEGY_OPTIONS: _strategy_options,
    Checked.OPTIONS: _options,
    Checked.INDEX: _index,
    Checked.GITFILE: _gitfile,
    Checked.COMMONDIR: _commondir,
}
