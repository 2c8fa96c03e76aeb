"""Which entries of a walk the .gitignore files exclude.

pathspec translates the patterns and RE2 matches them, since a repository may be hostile. pathspec's own matchers
judge a path together with its parents, which goes wrong once rules come from several files. Git asks about each
directory on the way down instead, and so does this module: a marker after the last name keeps a rule from reaching
anything below the entry that it names.
"""

import codecs
import contextlib
import os
import re
import stat
from typing import NamedTuple

import re2

from safemcp import Entry, Root, ToolError
from safemcp_filesystem._names import shown

_NAME = ".gitignore"
_LOCAL_EXCLUDES = ".git/info/exclude"
_MAX_BYTES = 256 * 1024
_MAX_LINE = 4096
_MAX_NESTED = 32  # RE2 may take megabytes for each file in force
_DIRECTORY, _FILE, _EITHER = "\0d", "\0f", "\0?"
# pathspec does not know the POSIX character classes.
_CLASSES = {"alnum": "0-9A-Za-z", "alpha": "A-Za-z", "digit": "0-9", "lower": "a-z", "upper": "A-Z"}


class _Rules(NamedTuple):
    """One .gitignore file, linked to the next one further up."""

    patterns: re2.Set
    ignores: list[bool]  # for each pattern: False if it starts with "!"
    base: int  # where, in an absolute path, the part below the file's directory begins
    outer: "_Rules | None"
    nested: int


class Gitignore:
    """Ask `excludes` about every entry of one walk, in the walk's order."""

    with_local_excludes = False  # whether a repository's .git/info/exclude counts too

    def __init__(self, files: Root, start: str) -> None:
        self._files = files
        rules = None
        for directory in reversed(self._parents(start)):
            rules = self._load(directory, rules)
        self._levels = [rules]  # at index n, the rules for the entries at depth n of the directories being walked

    def excludes(self, entry: Entry) -> bool:
        levels, depth = self._levels, entry.depth
        if len(levels) <= depth:
            levels.append(self._enter(entry, levels[-1]))
        is_directory = entry.kind == "directory"
        if is_directory:
            del levels[depth + 1 :]
        if entry.name == ".git":
            return True
        rules = levels[depth]
        if rules is not None:
            path = os.fsencode(entry.path + (_DIRECTORY if is_directory else _FILE))
            while rules is not None:
                if found := rules.patterns.Match(path[rules.base :]):
                    return bool(rules.ignores[max(found)])  # the last rule that matches decides
                rules = rules.outer
        return False

    def _enter(self, first: Entry, outer: _Rules | None) -> _Rules | None:
        """The rules of the directory whose first entry this is. Walks are sorted, so that entry often spares a look."""
        if first.name > _NAME:
            return outer
        if first.name == _NAME:  # read through the walk, which needs no path and so works at any depth
            with contextlib.suppress(OSError):
                if first.kind == "file":
                    return _rules(first.path, first.read_bytes(_MAX_BYTES + 1), outer)
            return outer
        return self._load(os.path.dirname(first.path), outer)

    def _parents(self, directory: str) -> list[str]:
        """The directories above, nearest first, up to the top of the repository or of what may be read."""
        parents = []
        while directory != "/" and os.path.basename(directory) != ".git" and not self._is_repository(directory):
            directory = os.path.dirname(directory)
            if not self._files.is_dir(directory):
                break
            parents.append(directory)
        return parents

    def _is_repository(self, directory: str) -> bool:
        with contextlib.suppress(OSError):
            return self._files.exists(os.path.join(directory, ".git"))
        return False

    def _load(self, directory: str, outer: _Rules | None) -> _Rules | None:
        if self._is_repository(directory):
            outer = self._read(directory, _LOCAL_EXCLUDES, None) if self.with_local_excludes else None
        return self._read(directory, _NAME, outer)

    def _read(self, directory: str, name: str, outer: _Rules | None) -> _Rules | None:
        path = os.path.join(directory, name)
        try:
            if not stat.S_ISREG(self._files.stat(path, follow_symlinks=False).st_mode):
                return outer  # git follows no link here either
            with self._files.open(path, "rb") as file:
                data = file.read(_MAX_BYTES + 1)
        except OSError:
            return outer
        return _rules(path, data, outer, name)


def _rules(path: str, data: bytes, outer: _Rules | None, name: str = _NAME) -> _Rules:
    nested = outer.nested + 1 if outer else 1
    if len(data) <= _MAX_BYTES and nested <= _MAX_NESTED:
        with contextlib.suppress(re2.error):
            patterns, ignores = _compile(data)
            base = len(os.fsencode(path)) - len(name)
            return _Rules(patterns, ignores, base, outer, nested)
    raise ToolError(f"{shown(path)} is too large or too deeply nested to apply. Repeat the call with gitignore=false.")


def _compile(data: bytes) -> tuple[re2.Set, list[bool]]:
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern  # slow to import, and many calls never need it

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # git compares bytes
    options.dot_nl = options.never_capture = True
    options.log_errors = False
    patterns = re2.Set.FullMatchSet(options)
    ignores = []
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # what `echo >` writes in Windows PowerShell
        data = data.decode("utf-16", errors="replace").encode()
    for line in data.removeprefix(codecs.BOM_UTF8).decode("latin-1").split("\n"):
        with contextlib.suppress(ValueError, re2.error):  # git too passes over a malformed line
            regex, ignore = GitIgnoreSpecPattern.pattern_to_regex(_marked(line.removesuffix("\r")))
            if regex is not None:
                patterns.Add(regex.encode("latin-1"))
                ignores.append(bool(ignore))
    patterns.Compile()
    return patterns, ignores


def _marked(line: str) -> str:
    """The line with a marker in place of its final slash, or "" if it holds no pattern."""
    bare = line.rstrip(" ")
    backslashes = len(bare) - len(bare.rstrip("\\"))
    if backslashes % 2:
        if bare == line:
            return ""
        bare += " "  # that space was escaped
    pattern = bare.removesuffix("/")
    if not pattern or len(pattern) > _MAX_LINE:
        return ""
    if pattern.endswith("/**"):
        pattern += "/*"
    pattern = re.sub(r"\[:([a-z]{5}):\]", lambda found: _CLASSES.get(found[1], found[0]), pattern)
    return pattern + (_DIRECTORY if bare.endswith("/") else _EITHER)
