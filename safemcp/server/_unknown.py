"""Arguments that a tool does not have.

Clients and models add arguments of their own, and a server that refuses those cannot be used. So one is ignored, and
the result says so. But a note comes too late if the caller counted on the argument, so two kinds are refused: a near
miss of a real argument, and, where the tool changes things, one whose name says that it limits or aims the change.
"""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from safemcp.core.text import printable
from safemcp.server._schemas import Schema

MAX_UNKNOWN = 50
_MAX_NAME = 100
_MAX_LISTED = 10
_LIKENESS = 0.75  # one wrong letter in four

# What clients and models say about a call. None is a slip, however much `context` looks like `content`.
_REMARKS = """
    explanation reason reasoning rationale justification purpose intent thought thoughts thinking description comment
    note notes summary context random_string dummy task_progress tool_action tool_summary wait_for_previous
"""
# An argument with one of these words in its name would have...
_STEERING = {
    "held the change back": """
        dry dryrun preview simulate simulation pretend noop whatif check validate verify confirm interactive readonly
        expected if unless operation idempotency
    """,
    "kept what is there": """
        append prepend insert mode overwrite clobber exclusive backup keep preserve trash permanent soft cached staged
        worktree encoding
    """,
    "chosen what is changed": """
        path paths pathspec file files filename filepath pattern patterns glob filter include exclude except only
        line lines start end offset position range count limit occurrence depth index stash
    """,
    "chosen where or how": """
        cwd dir directory folder workdir repo repository branch remote ref refspec revision commit source target
        destination onto args argv flags options env environment
    """,
}


class Unknown(NamedTuple):
    """`where` leads to it from the top of the arguments. `known` are the real arguments beside it."""

    name: str
    where: str
    known: tuple[str, ...]


def find(schema: Schema, locations: Iterable[Sequence[str | int]]) -> list[Unknown]:
    """From the locations that pydantic gives. A name that each item of a list has counts once."""
    found: dict[tuple[str, ...], Unknown] = {}
    for location in locations:
        key = tuple(step for step in location if isinstance(step, str))
        if key in found:
            continue
        *steps, name = location
        path, known = _follow(schema, steps)
        if name not in known:  # otherwise it belongs to another member of a union
            where = printable(".".join(str(step)[:_MAX_NAME] for step in (*path, name)))
            found[key] = Unknown(str(name)[:_MAX_NAME], where, known)
        if len(found) > MAX_UNKNOWN:
            break
    return list({unknown.where: unknown for unknown in found.values()}.values())


def _follow(schema: Schema, steps: Sequence[str | int]) -> tuple[list[str | int], tuple[str, ...]]:
    """The steps without those that only name a member of a union, and the names that are known where they lead."""

    def branches(node: Any) -> Iterator[Schema]:
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            yield from branches(schema["$defs"][node["$ref"].rpartition("/")[2]])
        yield node
        for branch in node.get("anyOf", ()):
            yield from branches(branch)

    def child(node: Schema, step: str | int) -> Any:
        if isinstance(step, int):
            return node.get("items")
        return node.get("properties", {}).get(step, node.get("additionalProperties"))

    path, nodes = [], [schema]
    for step in steps:
        if children := [branch for node in nodes for branch in branches(child(node, step))]:
            path.append(step)
            nodes = children
    return path, tuple(dict.fromkeys(name for node in nodes for name in node.get("properties", ())))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"([a-z0-9])([A-Z])", r"\1_\2", name).lower())


def _letters(name: str) -> str:
    return "".join(_words(name))


def _is_remark(name: str) -> bool:
    return _letters(name) in _REMARKS.replace("_", "").split()


def near_miss(name: str, known: Iterable[str]) -> str | None:
    """The real argument that `name` was meant to be, if any."""
    real = {_letters(each): each for each in known}
    letters, words = _letters(name), set(_words(name))
    for spelling in (letters, letters + "s", letters.removesuffix("s")):
        if spelling in real:
            return real[spelling]
    if _is_remark(name) or not words:
        return None
    if close := difflib.get_close_matches(letters, real, n=1, cutoff=_LIKENESS):
        return real[close[0]]
    for spelling, each in real.items():
        shuffled = sorted(letters) == sorted(spelling)
        # As `exclude` for `excludePatterns`, or `timeout_ms` for `timeout`.
        shortened_or_extended = words < set(_words(each)) or words > set(_words(each))
        if shuffled or shortened_or_extended:
            return each
    return None


def objection(unknown: Unknown, *, changes: bool) -> str | None:
    """Why it cannot be ignored, or None if it can. `changes` says that the tool is not read-only."""
    if meant := near_miss(unknown.name, unknown.known):
        return f"Unknown argument '{unknown.where}'. Did you mean {meant!r}?"
    if changes and not _is_remark(unknown.name):
        for purpose, words in _STEERING.items():
            if set(_words(unknown.name)) & set(words.split()):
                return (
                    f"Unknown argument '{unknown.where}'. It might have {purpose}, so nothing was done. "
                    f"Leave it out to go ahead without it. The arguments are: {', '.join(unknown.known) or 'none'}."
                )
    return None


def listed(unknowns: Sequence[Unknown]) -> str:
    names = ", ".join(f"'{unknown.where}'" for unknown in unknowns[:_MAX_LISTED])
    return names + (f" and {len(unknowns) - _MAX_LISTED} more" if len(unknowns) > _MAX_LISTED else "")
