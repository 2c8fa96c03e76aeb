"""git_diff_unstaged, git_diff_staged and git_diff."""

import dataclasses
from typing import Annotated

from pydantic import Field

from safemcp_git.boundary.concealment import visible
from safemcp_git.boundary.repo import Repo
from safemcp_git.results.viewing import Offset, Paths, capture, ends, filter_note, filtered, left_out, selection, span
from safemcp_git.text import patches
from safemcp_git.text.decoding import Decoder, Encoding
from safemcp_git.text.paging import page

Context = Annotated[int, Field(ge=0, le=1_000_000, description="Unchanged lines to show around each change.")]
Stat = Annotated[bool, Field(description="Give only each file's count of added and removed lines.")]


async def git_diff_unstaged(
    repo: Repo,
    context_lines: Context = 3,
    paths: Paths = None,
    stat: Stat = False,
    encoding: Encoding = None,
    offset: Offset = 0,
) -> str:
    """Show the changes in the work tree that are not staged. Untracked files are not included."""
    diff = await compare(repo, ["diff"], context_lines, await selection(repo, paths), stat, encoding, work_tree=True)
    return page(repo, b"Unstaged changes:\n" + diff, offset)


async def git_diff_staged(
    repo: Repo,
    context_lines: Context = 3,
    paths: Paths = None,
    stat: Stat = False,
    encoding: Encoding = None,
    offset: Offset = 0,
) -> str:
    """Show the changes that the next commit would record."""
    diff = await compare(repo, ["diff", "--cached"], context_lines, await selection(repo, paths), stat, encoding)
    return page(repo, b"Staged changes:\n" + diff, offset)


async def git_diff(
    repo: Repo,
    target: Annotated[str, Field(description="A revision, `a..b`, or `a...b` for what b did since it left a.")],
    context_lines: Context = 3,
    paths: Paths = None,
    stat: Stat = False,
    encoding: Encoding = None,
    offset: Offset = 0,
) -> str:
    """Compare a revision with the work tree, or the two ends of a range with each other."""
    ids = await span(repo, target, "target")
    specs = await selection(repo, paths, await ends(repo, ids)) if paths else []
    diff = await compare(repo, ["diff", ids], context_lines, specs, stat, encoding, work_tree=".." not in ids)
    return page(repo, f"Diff with {target}:\n".encode(errors="surrogateescape") + diff, offset)


async def compare(
    repo: Repo,
    command: list[str],
    context: int,
    specs: list[str],
    stat: bool,
    encoding: str | None,
    *,
    work_tree: bool = False,
    brief: bool = False,
) -> bytes:
    decoder = Decoder(repo.notes, encoding)
    decoder.require_lines()
    mode = ["--numstat", "-z"] if stat else ["--patch", f"--unified={context}"]
    output, overflow = await capture(repo, *command, *patches.FORMAT, *mode, "--", *specs)

    def judge() -> tuple[list[patches.Count | patches.Section], int]:
        files: list[patches.Count | patches.Section] = [*(patches.counts if stat else patches.sections)(output)]
        kept = [file for file in files if visible(repo, file.names)]
        return kept, len({file.names for file in files} - {file.names for file in kept})

    files, concealed = await repo.call.run_sync(judge)
    unsure = set(await filtered(repo, [file.names[-1] for file in files]) if work_tree else [])
    files = [file for file in files if file.names[-1] not in unsure]
    sections = [file for file in files if isinstance(file, patches.Section)]
    for at, section in enumerate(sections):
        if section.body.startswith(b"@@"):  # the line about a binary file holds names, not content
            sections[at] = dataclasses.replace(section, body=decoder.lines(section.body, cut=bool(overflow)))
    text = patches.summary([file for file in files if isinstance(file, patches.Count)])
    text += b"".join(section.brief() if brief else section.header + section.body for section in sections)
    notes = filter_note(sorted(unsure), b"were not compared") + overflow
    if concealed and not specs:  # with paths, the count would let globs spell out a name
        notes += b"\n[%s]" % left_out(concealed)
    if brief:
        return (b"\n" + text if stat and text else text) + notes
    return (text.removesuffix(b"\n") + notes).removeprefix(b"\n")
