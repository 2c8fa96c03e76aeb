"""The check before git changes the work tree.

Git's sandbox lets it write the whole work tree, so name rules hold only because each tool first works out every path
that git would write and passes it here. A refusal comes before anything has changed. What the guard returns
is the only way to `WorkTree` access.
"""

import os
import shlex
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from safemcp import AccessDenied, Call, Glob, ToolError
from safemcp_git.boundary import announcing, attributes, hook_lookup, precedent, queries
from safemcp_git.boundary.access import Checked
from safemcp_git.boundary.concealment import listed
from safemcp_git.boundary.discovery import within
from safemcp_git.boundary.queries import ABSENT, FILE, LINK, SUBMODULE, Change
from safemcp_git.boundary.repo import Repo
from safemcp_git.text.spelling import shown

# A link named `.config` supplies `.config/git` from wherever it points. One of these lies below each such name.
BELOW_LINKS = ("git", "bin", "keyrings", "config.json", "credentials", "mcp.json", "safemcp")
_SPECS_AT_ONCE = 100


@dataclass
class _Passed(Checked):
    repo: Repo
    unannounced: Sequence[Change]

    def is_for(self, call: Call) -> bool:
        return call is self.repo.call

    async def announce(self) -> None:
        await self.repo.call.run_sync(announcing.announce, self.repo, self.unannounced)
        self.unannounced = ()


async def require_changeable(repo: Repo, changes: Iterable[Change], trees: Iterable[str] = ()) -> Checked:
    """Refuse unless git may make all of `changes`. `trees` are those whose .gitattributes may come into force."""
    changes = list(dict.fromkeys(changes))
    _require_visible(repo, changes)
    protected = [change for change in changes if precedent.only_protected(repo, change)]
    configured = await _configured(repo, changes)
    known = await precedent.among(repo, protected + configured)
    _require_names(repo, changes, exempt=known.intersection(protected))
    _refuse_configured(repo, [change for change in configured if change not in known])
    files = [change.path for change in changes if not {change.old, change.new} <= {ABSENT, LINK, SUBMODULE}]
    if files:
        await attributes.require_no_filter(repo, files)
        if not repo.options.allow_hooks and any(map(_sets_attributes, changes)):
            for tree in dict.fromkeys(trees):
                await attributes.require_no_filter_in(repo, tree, files)
    await _require_room(repo, changes)
    repo.watch.add(repo.root, (change.path for change in changes))
    return _Passed(repo, changes)


async def writable_among(repo: Repo, changes: Sequence[Change]) -> list[Change]:
    """What a first checkout may write of these new files. History vouches for none of them in a new place."""
    files = [change.path for change in changes if change.new not in (LINK, SUBMODULE)]
    refused = {change.path for change in await _configured(repo, changes)} | set(await attributes.filtered(repo, files))

    def allowed(change: Change) -> bool:
        repo.call.checkpoint()
        try:
            for effect in ("read", "write"):
                repo.call.files.check(f"{repo.root}/{change.path}", effect)
            if change.new == LINK:
                _require_link(repo, change.path)
        except (AccessDenied, ToolError):
            return False
        return change.path not in refused

    return await repo.call.run_sync(lambda: list(filter(allowed, changes)))


async def require_room_for_repository(around: Repo, path: str) -> None:
    """A new repository's guard knows nothing of the one around it, so must get no say over what that one obeys."""
    places = [*await _configured_places(around), around.served.layout.common_dir]
    if any(within(place.casefold(), path.casefold()) or within(path.casefold(), place.casefold()) for place in places):
        reason = (
            f"a repository at {shown(path)} would overlap the git directory, hooks or settings of the one around it"
        )
        raise AccessDenied("protected", reason, "Choose another directory.", resource=path, rule="git directory")


def _sets_attributes(change: Change) -> bool:
    return change.path.rpartition("/")[2] == ".gitattributes"


def _require_visible(repo: Repo, changes: Sequence[Change]) -> None:
    try:
        for change in changes:
            repo.check(change.path, "read")
    except AccessDenied as denial:  # the operator's log gets the name, and the caller does not
        raise ToolError(
            "Access denied - this would change a hidden or denied file, so nothing was done.\n"
            "Leave it out with `files` where the tool has that, or ask the user to run git by hand. "
            "The operator can lift --deny, or allow a hidden name with --unprotect."
        ) from denial


def _require_names(repo: Repo, changes: Sequence[Change], exempt: set[Change]) -> None:
    store = repo.served.layout.common_dir
    for change in changes:
        if change not in exempt:
            repo.check(change.path, "write")
        path = f"{repo.root}/{change.path}"
        if within(path, store):
            # Under a name other than .git, neither git nor the name rules keep files out of it.
            reason = f"this would change the git directory, {store}"
            remedy = "Ask the user to run git by hand."
            raise AccessDenied("protected", reason, remedy, resource=path, rule="git directory")
        if change.new == ABSENT and change not in exempt:
            repo.check(change.path, "delete")
        if LINK in (change.old, change.new):
            _require_link(repo, change.path)


async def _configured_places(repo: Repo) -> list[str]:
    """Settings can put hooks, or more settings, under any name in the work tree. The user's own git obeys those."""
    settings = await repo.settings()
    places = [path for path in settings.sources if path and not path.endswith("/.gitmodules")]
    programs = map(hook_lookup.program_of, hook_lookup.configured(settings).values())
    hooks = [program for program in programs if "/" in program]
    if directory := settings.values.get("core.hookspath"):
        hooks.append(directory)
    places += [os.path.join(repo.root, os.path.expanduser(path)) for path in hooks]
    spellings = [*map(os.path.normpath, places), *map(os.path.realpath, places)]
    return [place for place in spellings if within(place, repo.root) and not within(place, repo.git_dir)]


async def _configured(repo: Repo, changes: Sequence[Change]) -> list[Change]:
    """The changes to a configured place, to a link on the way to one, or to a file directly in one."""
    places = await _configured_places(repo)
    if not places:
        return []
    found = []
    for change in changes:
        path = f"{repo.root}/{change.path}"
        touches = any(within(place, path) or os.path.dirname(path) == place for place in places)
        if touches and not _is_unprotected(repo, change.path):
            found.append(change)
    return found


def _is_unprotected(repo: Repo, path: str) -> bool:
    names = (path, *queries.parents(path))
    return any(Glob(glob.rstrip("/")).match(name) for glob in repo.options.unprotect for name in names)


def _refuse_configured(repo: Repo, changes: Sequence[Change]) -> None:
    if changes:
        path = changes[0].path
        raise AccessDenied(
            "protected",
            f"protected path:{listed(repo, [path])}",
            "Git's settings name it as a hook or an include, which git obeys outside any sandbox. "
            f"The operator can allow it with --unprotect {shlex.quote(path)}.",
            resource=f"{repo.root}/{path}",
            rule="core.hooksPath or include.path",
        )


def _require_link(repo: Repo, path: str) -> None:
    for name in BELOW_LINKS:
        try:
            repo.call.files.check(os.path.join(repo.root, path, name), "write")
        except AccessDenied as refusal:
            if refusal.code in ("protected", "hidden"):
                raise ToolError(
                    f"Access denied - this link would stand in for protected files:{listed(repo, [path])}\n"
                    "Ask the user to run git by hand. The operator can allow it with --unprotect."
                ) from refusal


def _mode(repo: Repo, path: str) -> int:
    try:
        return os.lstat(os.path.join(repo.root, path)).st_mode
    except OSError:
        return 0


def mode_of(repo: Repo, path: str) -> str:
    """An untracked file's mode, as far as the guard cares."""
    return LINK if stat.S_ISLNK(_mode(repo, path)) else FILE


def _is_in_the_way(mode: int, change: Change) -> bool:
    """Whether what is now at the path, with this mode, may be or hold something that git does not track."""
    if not mode:
        return False
    if stat.S_ISDIR(mode):
        return change.new != SUBMODULE
    return change.old == ABSENT


async def _require_room(repo: Repo, changes: Sequence[Change]) -> None:
    """Git deletes ignored files that are in its way, and a forced update deletes untracked ones, hidden or not."""
    arriving = [change for change in changes if change.new != ABSENT]
    suspects = {change.path for change in arriving if _is_in_the_way(_mode(repo, change.path), change)}
    for parent in {parent for change in arriving for parent in queries.parents(change.path)}:
        mode = _mode(repo, parent)
        if mode and not stat.S_ISDIR(mode):
            suspects.add(parent)
    specs = queries.literal(sorted(suspects))
    for start in range(0, len(specs), _SPECS_AT_ONCE):
        batch = specs[start : start + _SPECS_AT_ONCE]
        if found := await queries.fields(repo, "ls-files", "-z", "--others", "--", *batch):
            raise ToolError(
                f"These untracked or ignored files would be overwritten:{listed(repo, found)}\n"
                "Nothing was done. Move or remove them first."
            )


def require_no_submodule_replaced(repo: Repo, changes: Sequence[Change]) -> None:
    """A hard reset writes over a submodule's files, and git does not count those as untracked."""
    arriving = [change.path for change in changes if change.new not in (ABSENT, SUBMODULE)]
    needed = {name for path in arriving for name in (path, *queries.parents(path))}
    replaced = {change.path for change in changes if change.old == SUBMODULE and change.path in needed}
    if found := sorted(path for path in replaced if os.path.lexists(f"{repo.root}/{path}/.git")):
        raise ToolError(
            f"These submodules would be overwritten, with any work in them:{listed(repo, found)}\n"
            "Nothing was done. Move or remove them first."
        )


async def require_unmasked(repo: Repo) -> None:
    """Where concealed files are masked, a stash would record their masks as edits."""
    sandbox = repo.served.sandboxes.hooks
    masks = sandbox and sandbox.namespaces and not sandbox.broker and await repo.git.needs_programs()
    if masks and any(map(repo.concealed, await queries.fields(repo, "ls-files", "-z"))):
        raise ToolError(
            "This repository tracks a hidden or denied file, which git cannot see while filters or hooks may run. "
            "Name what to stash in `files`, or ask the user to run git by hand."
        )


async def require_no_unseen_edits(repo: Repo) -> None:
    """A hard reset overwrites a file marked assume-unchanged, whose edits no diff shows and no stash saves."""
    edited = []
    for entry in await queries.fields(repo, "ls-files", "-z", "-v", "--stage"):
        if entry.startswith("h "):
            meta, _, path = entry.partition("\t")
            _, _, staged_id, _ = meta.split()
            if stat.S_ISREG(_mode(repo, path)) and await repo.git.text("hash-object", "--", path) != staged_id:
                edited.append(path)
    if edited:
        raise ToolError(
            f"Edits to these files, which are marked assume-unchanged, would be lost:{listed(repo, edited)}\n"
            "Nothing was done. Ask the user to run `git update-index --no-assume-unchanged` on them."
        )
