"""From what a caller typed to the names that the repository holds.

To git, `app/[slug]/page.tsx` is a glob that also matches `app/u/page.tsx`. Here a name that exists means only itself.
One that does not may be another spelling of one that does (see spelling.py). Only after that is it a glob.
"""

import fnmatch
import os
import posixpath
import re
from collections.abc import Iterable, Sequence

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.access import READ
from safemcp_git.boundary.repo import Repo
from safemcp_git.text import spelling
from safemcp_git.text.spelling import is_unambiguous

_WILDCARD = re.compile(r"[*?\[\\]")
# The magic that leaves the meaning of the name after it alone.
_PREFIX = re.compile(r"(?P<exclude>:/?[!^]/?|:\((?:top,)?exclude(?:,top)?\))|:/|:\(top\)")
_REF_IN_REVISION = re.compile(r"(?!\.)(?:(?!\.\.|@\{)[^~^])+")


class _Known:
    """Some of the repository's paths, with the directories above them."""

    def __init__(self, repo: Repo, paths: Iterable[str]) -> None:
        self._repo = repo
        files = {path.removesuffix("/") for path in paths}
        self._paths = files | {parent for path in files for parent in queries.parents(path)}
        self._by_key: dict[str, list[str]] = {}
        for path in self._paths:
            self._by_key.setdefault(spelling.key(path), []).append(path)

    def find(self, name: str) -> str | None:
        if name in self._paths:
            return name
        alike = self._by_key.get(spelling.key(spelling.unescaped(spelling.unquoted(name))), [])
        alike = [path for path in alike if not self._repo.concealed(path)]
        if len(alike) > 1:
            raise ToolError(f"Several names read as '{name}', and none is spelt just so. Copy one from a result.")
        return alike[0] if alike else None

    def globs(self, pattern: str) -> list[str]:
        """The spellings of a glob that match something. A directory that exists is no part of the pattern."""
        directory = ""
        for parent in reversed(queries.parents(pattern)):
            if found := self.find(parent):
                directory = _WILDCARD.sub(lambda c: "[\\\\]" if c[0] == "\\" else f"[{c[0]}]", found)
                pattern = pattern[len(parent) :]
                break
        typed, *others = (directory + form for form in spelling.forms(pattern))
        matching = [glob for glob in (typed, *others) if others and self._matches(glob)]
        return matching or [typed]

    def _matches(self, glob: str) -> bool:
        return any(not self._repo.concealed(path) for path in fnmatch.filter(self._paths, glob))


def _is_plain(name: str) -> bool:
    return is_unambiguous(name) and not _WILDCARD.search(name) and not name.startswith(":")


def _scope(name: str) -> str:
    """A literal path below which every reading of `name` lies, except as a glob."""
    parts = []
    for part in name.split("/"):
        if not is_unambiguous(part):
            break
        parts.append(part)
        if not _is_plain(part):
            break
    scope = "/".join(parts)
    return "." if not scope or scope.split("/")[0] == ".." else scope


def _in_work_tree(repo: Repo, name: str) -> bool:
    path = os.path.normpath(f"{repo.root}/{name}")
    try:
        return os.path.realpath(os.path.dirname(path)) == os.path.dirname(path) and os.path.lexists(path)
    except ValueError:
        return False


async def _listed(repo: Repo, names: Sequence[str], commits: Iterable[str], *, current: bool) -> list[str]:
    """The paths that `names` could mean, in `commits` and with `current` in the index and the work tree."""
    scopes = queries.literal(sorted({_scope(name) for name in names}))
    paths = []
    if current and repo.root != repo.git_dir and not (await repo.settings()).bare:
        paths += await queries.fields(
            repo, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *scopes
        )
        paths += [name for name in names if _in_work_tree(repo, name)]  # ignored, or an empty directory
    for commit in dict.fromkeys(commits):
        paths += await queries.fields(repo, "ls-tree", "-r", "-z", "--name-only", commit, "--", *scopes)
    return paths


async def _in_history(repo: Repo, names: Iterable[str], span: str) -> list[str]:
    """Names of files that are gone. This can walk all of history, so what is most likely a glob is not looked for."""
    forms = [form for name in names if not re.search(r"[*?]|^:|^\.\./", name) for form in spelling.forms(name)]
    return [form for form in forms if await repo.git.text("rev-list", "-1", span, "--", *queries.literal([form]))]


async def resolve(repo: Repo, specs: Sequence[str], commits: Sequence[str] = (), history: str = "") -> list[str]:
    """Pathspecs for git. Names are looked for in the work tree, the index, HEAD, `commits` and the range `history`."""
    unusual = [spec for spec in specs if not _is_plain(spec)]
    if not unusual:
        return list(specs)
    names = [posixpath.normpath(spec) for spec in unusual]
    names += [posixpath.normpath(spec[prefix.end() :]) for spec in unusual if (prefix := _PREFIX.match(spec))]
    paths = await _listed(repo, names, [await queries.head(repo), *commits], current=True)
    known = await repo.call.run_sync(_Known, repo, paths)
    if history and (gone := await _in_history(repo, [name for name in names if not known.find(name)], history)):
        known = await repo.call.run_sync(_Known, repo, paths + gone)
    return await repo.call.run_sync(lambda: [each for spec in specs for each in _resolved(known, spec)])


def _resolved(known: _Known, spec: str) -> list[str]:
    if _is_plain(spec):
        return [spec]
    if found := known.find(posixpath.normpath(spec)):
        return queries.literal([found])
    prefix = _PREFIX.match(spec)
    name = spec[prefix.end() :] if prefix else spec
    if _is_plain(name) or name.startswith(":"):
        return [spec]
    exclude = bool(prefix and prefix["exclude"])
    if found := known.find(posixpath.normpath(name)):
        return [f":(exclude,literal){found}" if exclude else f":(literal){found}"]
    return [f":(exclude){glob}" if exclude else glob for glob in known.globs(name.removeprefix("./"))]


async def path(repo: Repo, name: str, commit: str = "") -> str:
    """One path, never a glob, as `commit` spells it, or else the index or the work tree."""
    if is_unambiguous(name):
        return name
    paths = await _listed(repo, [name], [commit] if commit else [], current=not commit)
    return (await repo.call.run_sync(_Known, repo, paths)).find(name) or name


async def ref(repo: Repo, revision: str) -> str:
    """`revision`, with each ref in it as the repository spells it. No ref has a backslash or a colon in its name."""
    refs, colon, rest = revision.partition(":")
    refs = spelling.unescaped(refs)
    if refs.isascii():
        return revision
    listed = os.fsdecode((await repo.git.run(["for-each-ref", "--format=%(refname)"], access=READ)).stdout).split("\n")
    # A ref may be named without `refs/`, `refs/heads/` or `refs/remotes/origin/`.
    names = {full.split("/", cut)[-1] for full in listed if not full.isascii() for cut in range(4)}
    by_key = {spelling.key(name): name for name in sorted(names)}

    def stored(found: re.Match[str]) -> str:
        return found[0] if found[0] in names else by_key.get(spelling.key(found[0]), found[0])

    return _REF_IN_REVISION.sub(stored, refs) + colon + rest
