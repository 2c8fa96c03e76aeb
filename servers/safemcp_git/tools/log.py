"""git_log."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary.arguments import not_option
from safemcp_git.boundary.concealment import exclusions
from safemcp_git.boundary.repo import Repo
from safemcp_git.inputs.dates import timestamp
from safemcp_git.results.viewing import MAX_COUNT, Offset, Paths, capture, listing, selection, span, unborn
from safemcp_git.text.paging import page
from safemcp_git.text.spelling import forms

_DATE = "such as `2024-01-15T14:30:25`, `Jan 15 2024`, `2 weeks ago` or `yesterday`."
_LOG = ("-c", "log.follow=false", "log", "--no-show-signature", "--no-mailmap", "--encoding=UTF-8", "-z")


async def git_log(
    repo: Repo,
    max_count: Annotated[int, Field(ge=-1, le=MAX_COUNT, description="The most commits; -1 for all.")] = 10,
    start_timestamp: Annotated[str | None, Field(description=f"Only commits since then, {_DATE}")] = None,
    end_timestamp: Annotated[str | None, Field(description=f"Only commits until then, {_DATE}")] = None,
    revision: Annotated[str | None, Field(description="Where to start (HEAD), or a range like `a..b`.")] = None,
    paths: Paths = None,
    author: Annotated[str | None, Field(description="Part of the author's name or e-mail, in any case.")] = None,
    skip: Annotated[int, Field(ge=0, le=MAX_COUNT, description="Commits to pass over, for the next page.")] = 0,
    offset: Offset = 0,
) -> str:
    """List commits, newest first."""
    query = []
    if start_timestamp:
        query.append(f"--since={timestamp(start_timestamp, 'start_timestamp')}")
    if end_timestamp:
        query.append(f"--until={timestamp(end_timestamp, 'end_timestamp')}")
    if author:
        not_option(author, "author")
        query += ["--fixed-strings", "--regexp-ignore-case", *(f"--author={form}" for form in forms(author))]
    ids = await span(repo, revision, "revision") if revision else "HEAD"
    try:
        query += [ids, "--", *await selection(repo, paths, history=ids)]
        if paths:
            query += await _concealed_in_history(repo, query, -1 if max_count < 0 else skip + max_count)
        window = [f"--max-count={max_count}", f"--skip={skip}"]
        output, overflow = await capture(repo, *_LOG, "--format=%H%x00%an%x00%ai%x00%B", *window, *query)
    except ToolError:
        if not revision and await unborn(repo):
            return "Commit history:\nNo commits yet"
        raise
    return page(repo, b"Commit history:\n" + b"\n".join(_entries(output)) + overflow, offset)


def _entries(output: bytes) -> Iterator[bytes]:
    """Each commit is four fields. One that was cut short of them is dropped."""
    fields = output.split(b"\0")
    for id, name, date, message in zip(fields[0::4], fields[1::4], fields[2::4], fields[3::4], strict=False):
        with_colon_in_zone = re.sub(rb" ([+-]\d+)(\d\d)$", rb"\1:\2", date)
        yield b"Commit: %s\nAuthor: %s\nDate: %s\nMessage: %s\n" % (id, name, with_colon_in_zone, message)


async def _concealed_in_history(repo: Repo, query: list[str], count: int) -> list[str]:
    """Pathspecs that keep a commit from being listed on account of a concealed name that a glob or directory covers."""
    command = [*_LOG, "--format=", "--name-only", "--no-renames", "--root", "-c", "-O/dev/null"]
    if not exclusions(repo, await listing(repo, *command, f"--max-count={count}", *query)):
        return []
    # Leaving those commits out brings older ones into view, so all must be looked at.
    return await repo.call.run_sync(exclusions, repo, await listing(repo, *command, *query))
