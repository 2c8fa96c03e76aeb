"""Cutting a long answer into pages that say how to fetch the next one."""

from collections.abc import Iterable
from itertools import islice
from typing import Annotated

from pydantic import Field

NO_MATCHES = "No matches found"
NOTICE_ROOM = 200  # bytes of every result that are kept free for the closing notices

Offset = Annotated[
    int, Field(ge=0, le=2**53, description="How many results to skip. A result that was cut names the value to use.")
]


def size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def page(items: Iterable[str], offset: int, budget: int, limit: int | None = None) -> str:
    """The items from `offset` on, one a line, within `budget` bytes. Takes at most one more than it shows."""
    room = budget - NOTICE_ROOM
    kept: list[str] = []
    for item in islice(items, offset, None):
        if len(kept) == limit:
            return "\n".join([*kept, cut_notice(f"limit={limit}", offset + limit)])
        cost = size(item) + 1
        if cost > room:
            if not kept:  # every page must make progress
                kept.append(item.encode()[: max(room, 0)].decode(errors="ignore") + "…")
            return "\n".join([*kept, cut_notice(f"{budget} bytes", offset + len(kept))])
        room -= cost
        kept.append(item)
    return "\n".join(kept)


def cut_notice(bound: str, offset: int) -> str:
    return f"[Cut at {bound}. For the rest, repeat the call with offset={offset}.]"
