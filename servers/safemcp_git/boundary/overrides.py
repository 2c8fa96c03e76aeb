"""The first layer: settings that outrank the repository's, so that git tries to run nothing that it names.

The kernel is the second: see sandboxes.py.
"""

import os
import re
from collections.abc import Iterable, Sequence

from safemcp_git.boundary import locks
from safemcp_git.boundary.access import command_index

# For a program that has no "off": git fails on this, and the path in its complaint tells us why.
UNRUNNABLE = "/dev/null/not-run"

ENVIRONMENT = {
    # Patterns need UTF-8. Loading the rest of a locale would be a noticeable part of a short command.
    "LC_ALL": "",
    "LC_CTYPE": "C.UTF-8",
    **dict.fromkeys(("LC_MESSAGES", "LC_TIME", "LANG", "LANGUAGE"), "C"),
    "GIT_EDITOR": ":",
    "GIT_SEQUENCE_EDITOR": ":",
    "GIT_PAGER": "cat",
    "GIT_ASKPASS": "",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_LAZY_FETCH": "1",
}
_OFF = """
    core.quotepath color.ui color.diff color.status color.branch color.grep color.advice color.push color.remote
    color.transport commit.gpgsign tag.gpgsign tag.forcesignannotated push.gpgsign log.showsignature maintenance.auto
    submodule.recurse status.submodulesummary fetch.writecommitgraph
"""
ALWAYS = {
    **dict.fromkeys(_OFF.split(), "false"),
    **dict.fromkeys(("core.fsmonitor", "credential.helper"), ""),
    **dict.fromkeys(("gpg.program", "gpg.ssh.program", "gpg.x509.program", "core.alternaterefscommand"), UNRUNNABLE),
    **dict.fromkeys(("column.ui", "column.status", "column.branch", "column.tag"), "never"),
    **locks.SETTINGS,
    "gc.auto": "0",
    "diff.submodule": "short",
    "rebase.backend": "merge",
}
NO_HOOKS = {"core.hookspath": os.devnull}
_NAMED = (
    (re.compile(r"(filter\..*)\.(?:clean|smudge|process|required)"), {"clean": "", "smudge": "", "process": ""}),
    (re.compile(r"(filter\..*)\.required"), {"required": "false"}),
    (re.compile(r"(merge\..*)\.driver"), {"driver": UNRUNNABLE}),
    (re.compile(r"(trailer\..*)\.(?:command|cmd)"), {"command": UNRUNNABLE, "cmd": UNRUNNABLE}),
    (re.compile(r"(hook\..*)\.(?:command|event)"), {"enabled": "false"}),
)
_DIFFING = ("diff", "show", "log", "diff-tree", "diff-index", "diff-files", "blame")


def switched_off(keys: Iterable[str]) -> dict[str, str]:
    """Settings against the hooks, and against each program that these keys define under a name of their choosing."""
    settings = dict(NO_HOOKS)
    for key in keys:
        for pattern, off in _NAMED:
            if match := pattern.fullmatch(key):
                settings |= {f"{match[1]}.{name}": value for name, value in off.items()}
    return settings


def without_diff_programs(args: Sequence[str]) -> list[str]:
    """No setting turns off textconv or an external diff, so each command that would use them gets the flags."""
    at = command_index(args)
    if args[at] not in _DIFFING:
        return list(args)
    return [*args[: at + 1], "--no-textconv", "--no-ext-diff", *args[at + 1 :]]


def variables(settings: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Settings that outrank every file, and reach submodules. Unlike `-c`, they are on no command line."""
    env: dict[str, str] = {}
    for at, (key, value) in enumerate(settings):
        env |= {f"GIT_CONFIG_KEY_{at}": key, f"GIT_CONFIG_VALUE_{at}": value, "GIT_CONFIG_COUNT": str(at + 1)}
    return env
