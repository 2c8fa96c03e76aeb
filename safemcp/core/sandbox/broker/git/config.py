"""Git's configuration files, and which settings a command may change. No I/O happens here.

The parser takes no more than git's does, and raises ValueError for anything that the two might read differently.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple


class Entry(NamedTuple):
    section: str
    subsection: str | None
    key: str
    value: str | None  # None for a key that stands alone, which means true

    @property
    def name(self) -> str:
        """With a `*` for any subsection."""
        return f"{self.section}.{self.key}" if self.subsection is None else f"{self.section}.*.{self.key}"

    def __str__(self) -> str:
        return ".".join(part for part in (self.section, self.subsection, self.key) if part is not None)


_SKIPPED = re.compile(r"(?:[ \t\n]|[#;][^\n]*)*")
_HEADER = re.compile(r'\[([A-Za-z0-9-]+)(?:\.([A-Za-z0-9.-]+)|[ \t]+"((?:[^"\\\n]|\\[^\n])*)")?\]')
_KEY = re.compile(r"([A-Za-z][A-Za-z0-9-]*)[ \t]*(=|(?=\n))")
_VALUE = re.compile(r'((?:[^"\\#;\n]|\\[\\"ntb\n]|"(?:[^"\\\n]|\\[\\"ntb\n])*")*)(?:[#;][^\n]*)?\n')
_ESCAPES = {"\\\\": "\\", '\\"': '"', "\\n": "\n", "\\t": "\t", "\\b": "\b", "\\\n": "", '"': ""}
_MAX_BYTES = 1 << 20


def parse(content: bytes) -> Iterator[Entry]:
    text = os.fsdecode(content.removeprefix(b"\xef\xbb\xbf")).replace("\r\n", "\n") + "\n"
    if len(content) > _MAX_BYTES or re.search("[\0\r\v\f]", text):
        raise ValueError("it is too long, or holds a control character")
    section, subsection, at = "", None, 0
    while (at := _end(_SKIPPED, text, at)) < len(text):
        if header := _HEADER.match(text, at):
            section, at = header[1].lower(), header.end()
            subsection = header[2].lower() if header[2] else header[3] and re.sub(r"\\(.)", r"\1", header[3])
            continue
        key = _KEY.match(text, at)
        value = _VALUE.match(text, key.end()) if key else None
        if not (key and value):
            raise ValueError(f"its line {text.count(chr(10), 0, at) + 1} is not a setting")
        unquoted = re.sub(r'\\.|"', lambda found: _ESCAPES[found[0]], value[1].strip(" \t"), flags=re.DOTALL)
        yield Entry(section, subsection, key[1].lower(), unquoted if key[2] else None)
        at = value.end()


def _end(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


_ANY = r".*"
_FALSE = r"(?i:false|no|off|0)"
_STRATEGY = r"ort|recursive|ours|subtree"  # the other two are shell scripts, which evaluate their arguments
STRATEGY_OPTIONS = r"""[\w\s=./'"-]*"""

# The settings that name no program and no other configuration, each with the values for which that holds.
_HARMLESS = {
    _ANY: """
        core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.ignorecase core.symlinks
        core.precomposeunicode core.autocrlf core.eol core.safecrlf core.quotepath core.whitespace core.abbrev
        core.sparsecheckout core.sparsecheckoutcone index.sparse core.untrackedcache core.longpaths
        diff.algorithm diff.renames diff.colormoved log.date status.showuntrackedfiles user.useconfigonly
        rebase.updaterefs branch.autosetuprebase branch.autosetupmerge submodule.recurse
        user.name user.email init.defaultbranch color.ui advice.detachedhead rerere.enabled gc.auto maintenance.auto
        extensions.objectformat extensions.worktreeconfig extensions.relativeworktrees lfs.repositoryformatversion
        fetch.prune pull.ff pull.rebase push.default push.autosetupremote merge.ff merge.conflictstyle
        rebase.autostash rebase.autosquash branch.*.merge branch.*.rebase branch.*.description
        remote.*.fetch remote.*.push remote.*.tagopt remote.*.prune remote.*.mirror
        remote.*.promisor remote.*.partialclonefilter
        submodule.active submodule.*.active submodule.*.branch submodule.*.ignore
        options.mainline options.signoff options.edit options.no-commit options.record-origin options.allow-ff
        options.allow-empty options.allow-empty-message options.keep-redundant-commits options.drop-redundant-commits
        options.allow-rerere-auto options.default-msg-cleanup
    """,
    _FALSE: "commit.gpgsign tag.gpgsign",
    r"files|reftable": "extensions.refstorage",
    r"checkout|rebase|merge|none": "submodule.*.update",
    _STRATEGY: "options.strategy",
    STRATEGY_OPTIONS: "options.strategy-option",
}
_VALUES = {name: re.compile(values, re.DOTALL) for values, names in _HARMLESS.items() for name in names.split()}

# The value of each of these is a URL, or may be one. What makes that harmless depends on where the file is.
URLS = (
    "remote.*.url",
    "remote.*.pushurl",
    "submodule.*.url",
    "branch.*.remote",
    "branch.*.pushremote",
    "remote.pushdefault",
)
# Git removes and renames these sections whole, with whatever other programs have put in them.
SECTIONS_OF_GIT = ("remote", "branch", "submodule")


def is_harmless(entry: Entry) -> bool:
    values = _VALUES.get(entry.name)
    return values is not None and values.fullmatch(entry.value or "") is not None


def is_strategy(text: str) -> bool:
    """One that is built into git. Any other name is that of a program."""
    return re.fullmatch(_STRATEGY, text) is not None
