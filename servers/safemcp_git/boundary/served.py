"""One repository for the life of the server: its sandboxes, and its configuration.

The configuration is read by a git in the reader's sandbox. That one does not go through `Git.run`, which needs the
configuration in order to switch its programs off.
"""

import asyncio
import copy
import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Self

from safemcp import AccessDenied, Call, Policy, PolicyError
from safemcp_git.boundary import discovery, installed_git, overrides, user_settings
from safemcp_git.boundary.configuration import Settings, entries, identity, is_true
from safemcp_git.boundary.discovery import Layout
from safemcp_git.boundary.options import Options
from safemcp_git.boundary.sandboxes import Sandboxes

_INCLUDE = re.compile(r"include(if\..*)?\.path")
_MAX_SOURCES = 2000
_SUBMODULE_MODE = b"160000"


@functools.lru_cache(16)
def _variables(settings: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    return overrides.variables((overrides.ALWAYS | dict(settings)).items())


class ServedRepository:
    """Make it before the process confines itself.

    A directory of --create-in is served in the same way, as the holder of the sandboxes for the repositories in it.

    Attributes:
        is_repository: False for such a directory, unless it was the top of a repository at start.
        in_area: Whether this is, or lies in, such a directory.
        at_start: The settings whose remotes may be used, or None if that is whichever it has now.
    """

    def __init__(self, layout: Layout, policy: Policy, options: Options, *, writable: bool) -> None:
        self.layout = layout
        self.lock = asyncio.Lock()
        self._nested: dict[str, Self] = {}
        # What the operator's own rules keep from change, whatever its name.
        self.fixed = [os.path.realpath(path) for path in (*policy.sealed, *filter(layout.holds, policy.read))]
        self.fixed += policy.sealed
        self._reach = [*layout.reach, *options.create_in]
        self.is_repository = discovery.is_top(layout.root)
        self.in_area = layout.root in options.create_in
        concealing = [rule for rule in policy.rules if rule.paths and rule.covers("read")]
        self.has_concealing_rules = bool(policy.deny or concealing)
        self.conceals_by_tool = any(rule.tools for rule in concealing)
        self.sandboxes = Sandboxes(layout, policy, options)

        store = self.sandboxes.store
        self._environment = overrides.ENVIRONMENT | user_settings.environment(store)
        urls = [value for key, value in self._list(layout.pins()) if re.fullmatch(r"remote\..*\.url", key)]
        user_settings.copy_settings(layout, urls, store)
        self.settings = self._read_settings() if self.is_repository else self._read_user_settings()
        self.at_start: Settings | None = self.settings
        self._require_own_work_tree()

        self._tips: dict[str, bytes] = {}
        if writable and self.is_repository:
            self._tips = {each.common_dir: self._read_tips(each) for each in self._with_submodules()}
        if writable:
            self.sandboxes.open_for_writing()

    def _require_own_work_tree(self) -> None:
        layout = self.layout
        tree = self.settings.values.get("core.worktree")
        target = os.path.realpath(os.path.join(layout.git_dir, tree)) if tree else layout.root
        if target != layout.root and layout.git_dir == layout.common_dir:
            raise discovery.unrelated(layout.root, "core.worktree", target)

    def nested(self, root: str) -> Self:
        """A submodule, a worktree or another repository. It gets no more than this one was granted at start."""
        layout = discovery.at(root, self.layout.alternates)
        if root not in self._nested or self._nested[root].layout != layout:  # another may have taken its place
            if not self.layout.holds(layout.common_dir):
                reason = f"The git directory of {root!r} is outside the allowed repository."
                raise PolicyError("missing-grant", reason, "The operator can name it with -r.")
            inner = copy.copy(self)
            inner.layout = layout
            inner.is_repository = True
            if not (self.is_repository and layout.common_dir == self.layout.common_dir):  # a worktree shares remotes
                inner.at_start = None
                if not self.in_area:
                    inner.sandboxes = self.sandboxes.without_network()
            inner.settings = dataclasses.replace(self.settings, sources={"": ()})  # never current
            self._nested[root] = inner
        return self._nested[root]

    def reaches(self, path: str) -> bool:
        return any(discovery.within(os.path.realpath(path), top) for top in self._reach)

    def conceals(self, call: Call, path: str) -> bool:
        """Whether a name from the top of the repository is hidden or denied."""
        try:
            call.files.check(f"{self.layout.root}/{path}")
        except AccessDenied:
            return True
        return False

    async def current_settings(self, call: Call, *, afresh: bool = False) -> Settings:
        if afresh or not self.settings.current:
            self.settings = await call.run_sync(self._read_settings)
        return self.settings

    def environment(self, settings: Mapping[str, str]) -> dict[str, str]:
        return {**self._environment, **_variables(tuple(settings.items()))}

    def _ask(self, place: Mapping[str, str], *args: str) -> bytes:
        env = self.environment(overrides.NO_HOOKS) | dict(place)
        cwd = place.get("GIT_WORK_TREE", self.layout.root)
        argv = [installed_git.program().path, *args]
        done = self.sandboxes.reader.run(argv, cwd=cwd, env=env, max_output=1 << 30, timeout=30)
        if done.exit_code:
            reason = f"Git cannot read the repository at {cwd!r}: {os.fsdecode(done.stderr[:2000]).strip()}"
            remedy = "Mend it with git. Its configuration may include only files that are inside the repository."
            raise PolicyError("bad-value", reason, remedy)
        return done.stdout

    def _list(self, place: Mapping[str, str], *args: str) -> list[tuple[str, str]]:
        listing = entries(self._ask(place, "config", "--list", "-z", "--show-scope", *args))
        return [(key, value) for scope, key, value in listing if args or scope != "command"]  # a --file has it too

    def _read_user_settings(self) -> Settings:
        pairs = self._list(self.layout.pins())
        return Settings(dict(pairs), pairs, overrides.switched_off(key for key, _ in pairs), {}, bare=False)

    def _read_settings(self) -> Settings:
        """It blocks. Each file's identity is taken before the file is read, so a change meanwhile is seen next time."""
        sources: dict[str, tuple[int, ...] | None] = {}
        common_dir = discovery.common_dir_of(self.layout.git_dir)
        if common_dir != self.layout.common_dir:  # git reads refs through it regardless
            raise discovery.unrelated(self.layout.root, "commondir", common_dir)
        pairs = self._read_one(self.layout, sources)
        keys = [key for key, _ in pairs]
        for inner in self._with_submodules()[1:]:  # `git status` runs itself in each, under that one's configuration
            keys += [key for key, _ in self._read_one(inner, sources)]
        return Settings(dict(pairs), pairs, overrides.switched_off(keys), sources, self._is_bare(pairs))

    def _with_submodules(self) -> list[Layout]:
        layouts = [self.layout]
        for outer in layouts:
            for root in self._submodule_roots(outer):
                if os.path.lexists(f"{root}/.git") and all(root != known.root for known in layouts):
                    inner = discovery.at(root, self._reach)
                    if not self.reaches(inner.common_dir):
                        raise discovery.unrelated(root, ".git", inner.git_dir)
                    layouts.append(inner)
        return layouts

    def _submodule_roots(self, layout: Layout) -> Iterator[str]:
        for entry in self._ask(layout.pins(), "ls-files", "--stage", "-z").split(b"\0"):
            if entry.startswith(_SUBMODULE_MODE):
                path = os.fsdecode(entry.partition(b"\t")[2])
                yield os.path.realpath(os.path.join(layout.root, path))

    def _read_tips(self, layout: Layout) -> bytes:
        refs = ("--branches", "--tags", "--remotes", "HEAD")
        try:
            return self._ask(layout.pins(), "rev-list", "--no-walk", "--ignore-missing", *refs, "--")
        except PolicyError:  # a broken ref must not stop the server; no history is trusted then
            return b""

    @property
    def tips_at_start(self) -> bytes:
        """The commits that HEAD, branches and tags named when the server started, one to a line."""
        return self._tips.get(self.layout.common_dir, b"")

    def _is_bare(self, pairs: list[tuple[str, str]]) -> bool:
        """Whether core.bare applies depends on the file that sets it and on the kind of worktree, so git is asked."""
        if not any(key == "core.bare" and is_true(value) for key, value in pairs):
            return False
        return self._ask({"GIT_DIR": self.layout.git_dir}, "rev-parse", "--is-bare-repository") == b"true\n"

    def _read_one(self, layout: Layout, sources: dict[str, tuple[int, ...] | None]) -> list[tuple[str, str]]:
        files = [f"{layout.common_dir}/config", f"{layout.git_dir}/config.worktree"]
        for path in (*files, f"{layout.git_dir}/commondir", f"{layout.root}/.gitmodules"):
            sources[path] = identity(path)
        pairs = self._list(layout.pins())
        if not any(_INCLUDE.fullmatch(key) for key, _ in pairs):
            return pairs
        for name in ("HEAD", "reftable/tables.list"):  # one of them changes with the branch, for includeIf onbranch
            sources[f"{layout.git_dir}/{name}"] = identity(f"{layout.git_dir}/{name}")
        for file in files:  # which grows as includes are found
            for value in self._includes(layout, file):
                path = os.path.join(os.path.dirname(file), value)
                if path in files:
                    continue
                if value.startswith(("~", "%(")) or not self.reaches(path) or len(files) > _MAX_SOURCES:
                    reason = f"{file!r} includes {value!r}, which is outside the repository."
                    raise PolicyError("conflict", reason, "Include it from your global configuration instead.")
                files.append(path)
                sources[path] = identity(path)
        return self._list(layout.pins())

    def _includes(self, layout: Layout, file: str) -> list[str]:
        if not os.path.isfile(file):
            return []
        return [value for key, value in self._list(layout.pins(), "--file", file) if _INCLUDE.fullmatch(key)]
