"""What the reading tools share: their arguments, their bounds, and the commits that they are asked about."""

import os
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import attributes
from safemcp_git.boundary.access import READ
from safemcp_git.boundary.arguments import not_option, pathspecs, revision
from safemcp_git.boundary.concealment import require_visible
from safemcp_git.boundary.queries import lookup
from safemcp_git.boundary.repo import Repo
from safemcp_git.inputs import name_lookup
from safemcp_git.text.spelling import quote

MAX_COUNT = 1_000_000_000  # git counts in an int
MAX_CAPTURE = 16 << 20  # of git's output, for one call
OVERFLOW = b"\n[Git's output passed %d MiB, and the rest was dropped. Ask for less at a time.]" % (MAX_CAPTURE >> 20)

Offset = Annotated[int, Field(ge=0, description="Where to go on from, as a cut result says.")]
Paths = Annotated[
    list[str] | None, Field(max_length=1000, description="Only these files, directories or globs, from the top.")
]


async def capture(repo: Repo, *args: str, stdin: bytes = b"", ok: tuple[int, ...] = (0,)) -> tuple[bytes, bytes]:
    """The start of git's output, and a line to append if there was more."""
    result = await repo.git.run(args, access=READ, stdin=stdin, ok=ok, limit=MAX_CAPTURE)
    return result.stdout, OVERFLOW if result.truncated else b""


async def listing(repo: Repo, *args: str) -> set[str]:
    """Every name that git lists. A part of the list would leave the rest unjudged."""
    output, overflow = await capture(repo, *args)
    if overflow:
        raise ToolError("Too many files to check against the hidden and denied names. Give narrower paths.")
    return {os.fsdecode(name) for name in output.split(b"\0") if name}


async def selection(repo: Repo, paths: list[str] | None, commits: Sequence[str] = (), history: str = "") -> list[str]:
    """Pathspecs for git. Naming a concealed path is an error, so that an empty answer is not taken for the truth."""
    specs = pathspecs(repo, paths or [])
    for spec in specs:
        if not spec.startswith(":"):
            require_visible(repo, spec)
    return await name_lookup.resolve(repo, specs, commits, history)


def left_out(count: int) -> bytes:
    paths = "path" if count == 1 else "paths"
    return f"{count} hidden or denied {paths} left out".encode()


async def filtered(repo: Repo, names: list[str]) -> list[str]:
    """The files that the user's own git would put through a filter. With none configured, git need not be asked."""
    return list(await attributes.filtered(repo, names)) if (await repo.settings()).filters else []


async def unborn(repo: Repo) -> bool:
    """Whether HEAD is on a branch that has no commit yet."""
    branch = await repo.git.run(["symbolic-ref", "--quiet", "HEAD"], access=READ, ok=(0, 1))
    return branch.exit_code == 0 and not await lookup(repo, "HEAD")


async def commit(repo: Repo, name: str, what: str) -> str:
    """The id of a commit. Only from a commit's tree are paths known, and so open to judgement."""
    try:
        found = await revision(repo, name, what)
    except ToolError as error:
        if name.startswith("HEAD") and await unborn(repo):
            raise ToolError(f"{error}: the branch has no commits yet") from None
        raise
    peeled = await repo.git.run(
        ["rev-parse", "--verify", "--quiet", f"{found}^{{commit}}"], access=READ, ok=(0, 1, 128)
    )
    if peeled.exit_code:
        raise ToolError(
            f"Invalid {what}: '{name}' is not a commit. A file or tree has no path without one, so the hidden and "
            "denied names cannot be checked. Name a commit, and the path apart from it."
        )
    return peeled.stdout.decode().strip()


async def span(repo: Repo, value: str, what: str) -> str:
    """One commit, or a range `a..b` or `a...b`, spelt with ids."""
    not_option(value, what)
    dots = "..." if "..." in value else ".."
    if dots not in value or value.startswith(":/"):
        return await commit(repo, value, what)
    return dots.join([await commit(repo, end or "HEAD", what) for end in value.split(dots, 1)])


async def ends(repo: Repo, ids: str) -> list[str]:
    """The commits that a span compares: its ends, and for `a...b` the one where they parted."""
    return [id.removeprefix("^") for id in (await repo.git.text("rev-parse", ids)).split()] if ".." in ids else [ids]


def filter_note(names: list[str], consequence: bytes) -> bytes:
    if not names:
        return b""
    note = (
        b"\n[These need a filter, such as Git LFS, that was not run, so they %s: %s. Ask the user to check with git.]"
    )
    return note % (consequence, b", ".join(map(quote, names)))
