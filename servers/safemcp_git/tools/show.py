"""git_show."""

import os
import re
from typing import Annotated

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary.access import READ
from safemcp_git.boundary.arguments import not_option
from safemcp_git.boundary.concealment import require_visible
from safemcp_git.boundary.queries import lookup
from safemcp_git.boundary.repo import Repo
from safemcp_git.inputs import name_lookup
from safemcp_git.results.viewing import Offset, Paths, capture, commit, selection
from safemcp_git.text.decoding import Decoder, Encoding
from safemcp_git.text.paging import page
from safemcp_git.text.spelling import quote
from safemcp_git.tools.diff import Stat, compare

_REVISION_AND_PATH = re.compile(r"((?:[^:{]|\{[^}]*\})*):(.*)", re.DOTALL)  # a colon in braces is part of a date


async def git_show(
    repo: Repo,
    revision: Annotated[str, Field(description="A commit, tag or stash; `revision:path`; `:path` for the index.")],
    paths: Paths = None,
    stat: Stat = False,
    encoding: Encoding = None,
    offset: Offset = 0,
) -> str:
    """Show a commit with its changes, or a file or directory as it was at some revision."""
    not_option(revision, "revision")
    if revision.endswith("^{tree}") and not _REVISION_AND_PATH.fullmatch(revision):
        revision = revision.removesuffix("^{tree}") + ":"
    parts = None if revision.startswith(":/") else _REVISION_AND_PATH.fullmatch(revision)
    if not parts:
        return page(repo, await _show_commit(repo, revision, paths, stat, encoding), offset)
    if paths or stat:
        raise ToolError("paths and stat apply to a commit, not to a file or directory. Leave them out.")
    return page(repo, await _show_path(repo, parts[1], parts[2], Decoder(repo.notes, encoding)), offset)


async def _show_commit(repo: Repo, revision: str, paths: list[str] | None, stat: bool, encoding: str | None) -> bytes:
    id = await commit(repo, revision, "revision")
    layout = "--format=%P%x00commit %H%nAuthor: %an <%ae>%nDate:   %ai%n%n%x00%B"
    output, overflow = await capture(repo, "log", "-1", "--no-show-signature", "--encoding=UTF-8", layout, id, "--")
    parents, _, rest = output.partition(b"\0")
    header, _, message = rest.partition(b"\0")
    compared = [*parents.decode().split()[:1], id]
    command = ["diff-tree", "-r", "-M", "--root", "--no-commit-id", *compared]
    diff = await compare(repo, command, 3, await selection(repo, paths, compared), stat, encoding, brief=True)
    return await _tag(repo, revision, id) + header + _indented(message) + overflow + diff


async def _tag(repo: Repo, revision: str, commit_id: str) -> bytes:
    """What an annotated tag says, to go above its commit."""
    id = await lookup(repo, revision)
    if id in ("", commit_id):
        return b""
    output, overflow = await capture(repo, "cat-file", "tag", id)
    header, _, message = output.partition(b"\n\n")
    name = b"".join(re.findall(rb"^tag .*\n?", header, re.MULTILINE))
    tagger = b"".join(b"Tagger: %s\n" % who for who in re.findall(rb"^tagger (.*>)", header, re.MULTILINE))
    return name.rstrip(b"\n") + b"\n" + tagger + b"\n" + _indented(message) + overflow + b"\n"


def _indented(message: bytes) -> bytes:
    return b"    " + message.rstrip(b"\n").replace(b"\n", b"\n    ") + b"\n"


async def _show_path(repo: Repo, revision: str, path: str, decoder: Decoder) -> bytes:
    stage = re.match("[0-3]:", path) if not revision else None
    name = require_visible(repo, (path[2:] if stage else path) or ".")
    source = await commit(repo, revision, "revision") if revision else ""
    name = await name_lookup.path(repo, name, source)
    top = f"{source}:" if source else f":{stage[0] if stage else '0:'}"
    # Rebuilt from what was judged, so that git cannot read the caller's spelling in another way.
    id = await lookup(repo, top + ("" if name == "." else name))
    if not id:
        hint = " A file in conflict is :1:path (base), :2:path (ours) and :3:path (theirs)." if not revision else ""
        raise ToolError(f"Ref '{revision}:{path}' did not resolve to an object: there is no such path.{hint}")
    kind = await repo.git.run(["cat-file", "-t", id], access=READ, ok=(0, 128))
    if kind.stdout == b"blob\n":
        content, overflow = await capture(repo, "cat-file", "blob", id)
        return decoder.whole(content, cut=bool(overflow)) + overflow
    if kind.stdout != b"tree\n":
        raise ToolError(f"'{name}' is {id}, which is not a file or directory in this repository. Is it a submodule?")
    output, overflow = await capture(repo, "ls-tree", "-z", id)
    prefix = "" if name == "." else f"{name}/"
    rows = []
    for entry in re.finditer(rb"\d+ (?P<kind>\w+) \w+\t(?P<name>[^\0]*)\0", output):
        child = os.fsdecode(entry["name"])
        if not repo.concealed(prefix + child):
            rows.append(quote(child) + (b"/" if entry["kind"] == b"tree" else b""))
    return b"\n".join(rows) + overflow
