"""git_blame."""

import posixpath
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary.arguments import not_option
from safemcp_git.boundary.concealment import require_visible
from safemcp_git.boundary.repo import Repo
from safemcp_git.inputs import name_lookup
from safemcp_git.results.viewing import MAX_CAPTURE, MAX_COUNT, Offset, capture, commit, filtered
from safemcp_git.text.decoding import Decoder, Encoding
from safemcp_git.text.paging import page
from safemcp_git.text.spelling import quote, unquote

# A setting could name a denied file here, and git quotes such files in its complaints.
_BLAME = ("-c", "mailmap.file=", "-c", "mailmap.blob=", "blame", "--no-ignore-revs-file", "--no-textconv")
_BLAMED = re.compile(rb"([0-9a-f]{40,}) \d+ (\d+).*\n((?:[^\t\n].*\n)*)\t(.*)\n")

Line = Annotated[int | None, Field(ge=1, le=MAX_COUNT, description="A line number, counted from 1.")]


async def git_blame(
    repo: Repo,
    path: Annotated[str, Field(description="A tracked file, from the top of the repository.")],
    revision: Annotated[str | None, Field(description="The file as of this commit, not the work tree.")] = None,
    start_line: Line = None,
    end_line: Line = None,
    encoding: Encoding = None,
    offset: Offset = 0,
) -> str:
    """Show the commit, author and date that last changed each line of a file, following renames."""
    not_option(path, "path")
    name = require_visible(repo, path)
    decoder = Decoder(repo.notes, encoding)
    decoder.require_lines()
    if start_line and end_line and end_line < start_line:
        raise ToolError(f"end_line {end_line} comes before start_line {start_line}")
    window = [f"-L{start_line or 1},{end_line or ''}"] if start_line or end_line else []
    source = await commit(repo, revision or "HEAD", "revision")
    content = b""
    name = await name_lookup.path(repo, name, source if revision else "")
    if not revision:
        if await filtered(repo, [name]):
            raise ToolError(f"'{name}' needs a filter, such as Git LFS, that is not run. Give a revision.")
        source = "--contents=-"
        content = await repo.call.run_sync(_work_tree_file, repo, name)
    output, overflow = await capture(repo, *_BLAME, "--porcelain", *window, source, "--", name, stdin=content)
    text = await repo.call.run_sync(b"\n".join, _blamed(repo, name, output, decoder))
    return page(repo, text + overflow, offset)


def _work_tree_file(repo: Repo, name: str) -> bytes:
    """Read here, since git would follow a directory that has been swapped for a link."""
    path = posixpath.join(repo.root, name)
    if repo.call.files.resolve(path) != path:
        raise ToolError(f"'{name}' is reached through a symbolic link. Name the file itself, or give a revision.")
    with repo.call.files.open(path, "rb") as file:
        content = file.read(MAX_CAPTURE + 1)
    if len(content) > MAX_CAPTURE:
        raise ToolError(f"'{name}' is over {MAX_CAPTURE >> 20} MiB. Give a revision and a range of lines.")
    return content


def _blamed(repo: Repo, name: str, porcelain: bytes, decoder: Decoder) -> Iterator[bytes]:
    commits: dict[bytes, dict[bytes, bytes]] = {}  # git describes each only once
    position = 0
    while found := _BLAMED.match(porcelain, position):
        position = found.end()
        id, number, details, text = found.groups()
        facts = commits.setdefault(id, {})
        for line in details.split(b"\n"):
            key, _, value = line.partition(b" ")
            facts[key] = value
        origin = unquote(facts[b"filename"])
        was = b"" if origin == name or repo.concealed(origin) else b" " + quote(origin)
        who = b"%s %s" % (facts[b"author"], _day(facts)) if id.strip(b"0") else b"Not committed yet"
        yield b"%s%s (%s %s) %s" % (id[:8], was, who, number, decoder.lines(text))


def _day(facts: dict[bytes, bytes]) -> bytes:
    try:
        zone = facts[b"author-tz"]
        shift = timedelta(hours=int(zone[:-2]), minutes=int(zone[:1] + zone[-2:]))
        return (datetime.fromtimestamp(int(facts[b"author-time"]), UTC) + shift).date().isoformat().encode()
    except (KeyError, ValueError, OverflowError, OSError):  # a commit can claim any date
        return b"(no date)"
