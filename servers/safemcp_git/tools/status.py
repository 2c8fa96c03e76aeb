"""git_status."""

import itertools
import re

from safemcp_git.boundary.concealment import visible
from safemcp_git.boundary.repo import Repo
from safemcp_git.results.viewing import Offset, capture, filter_note, filtered, left_out
from safemcp_git.text.paging import page
from safemcp_git.text.spelling import unquote

_STATUS = ("-c", "status.displayCommentPrefix=false", "-c", "status.submoduleSummary=false", "status", "--long")
_LABEL = re.compile(rb"[a-z ]+: +")
_SUBMODULE = re.compile(rb" \((?:new commits|modified content|untracked content|, )+\)$")


async def git_status(repo: Repo, offset: Offset = 0) -> str:
    """Show the current branch, and which files are staged, modified, untracked or in conflict."""
    return page(repo, b"Repository status:\n" + await _status(repo), offset)


async def _status(repo: Repo) -> bytes:
    output, overflow = await capture(repo, *_STATUS, "--no-column")
    lines = output.removesuffix(b"\n").split(b"\n")
    if overflow:
        lines.pop()  # it was cut short
    shown: list[bytes] = []
    modified: list[str] = []
    heading = b""
    for entries, group in itertools.groupby(lines, lambda line: line.startswith(b"\t")):
        block = list(group)
        if not entries:
            heading = next((line for line in reversed(block) if not line.startswith(b" ")), b"")
            shown += block
            continue
        labelled = not heading.startswith((b"Untracked", b"Ignored"))
        kept = [line for line in block if visible(repo, _status_names(line[1:], labelled))]
        shown += kept
        if len(kept) < len(block):
            shown.append(b"\t(%s)" % left_out(len(block) - len(kept)))
        if heading.startswith(b"Changes not staged"):
            modified += [_status_names(line[1:], True)[0] for line in kept if line.startswith(b"\tmodified:")]
    return b"\n".join(shown) + filter_note(await filtered(repo, modified), b"may be unchanged") + overflow


def _status_names(entry: bytes, labelled: bool) -> list[str]:
    """Every name that a line of the long status could stand for: it was made for people, and is ambiguous."""
    if not labelled:
        return [unquote(entry).removesuffix("/")]
    label = _LABEL.match(entry)
    if not label:
        return []
    text = entry[label.end() :]
    readings = [text, _SUBMODULE.sub(b"", text)]
    if entry.startswith((b"renamed:", b"copied:")):
        arrows = [(name, arrow.start()) for name in readings for arrow in re.finditer(rb"(?= -> )", name)]
        readings = [side for name, at in arrows for side in (name[:at], name[at + len(" -> ") :])]
    elif entry.startswith((b"modified:", b"new file:", b"deleted:", b"typechange:")):
        readings[0] = entry[len("typechange: ") :]  # the column is fixed, and a name may begin with a space
    return [unquote(name) for name in dict.fromkeys(readings)]
