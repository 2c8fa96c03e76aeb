"""Comparing the states before and after a change. There is no I/O here."""

from collections.abc import Mapping

from safemcp.core.policy.paths import ancestors
from safemcp.records.undo.states import ABSENT, State

States = Mapping[str, State]


def differs(before: State, after: State) -> bool:
    if not before.matches(after):
        return True
    if before.kind != "file":
        return False
    relinked = before.identity != after.identity and max(before.links, after.links) > 1
    return relinked or before.mtime != after.mtime


def changed_paths(before: States, after: States) -> list[str]:
    """Each directory comes before what is in it."""
    # Whoever took `after` may see into more than whoever took `before`, and must not take that for new.
    concealed = {path for path, state in before.items() if state.kind == "concealed"}
    changed = [path for path, state in after.items() if differs(before.get(path, ABSENT), state)]
    if concealed:
        changed = [path for path in changed if concealed.isdisjoint(ancestors(path))]
    return sorted(changed, key=lambda path: path.split("/"))


def worth_keeping(before: States, after: States) -> dict[str, State]:
    """The part of `after` that changed, and the files that were or are hard links to that."""
    kept = {path: after[path] for path in changed_paths(before, after)}

    def linked(path: str) -> set[tuple[int, int]]:
        states = before.get(path, ABSENT), after[path]
        return {state.identity for state in states if state.kind == "file" and state.links > 1}

    shared = {identity for path in kept for identity in linked(path)}
    if shared:
        kept |= {path: after[path] for path in after if linked(path) & shared}
    return kept


def never_saved(before: States, after: States) -> list[str]:
    """What changed, and could not be read beforehand."""
    return [path for path in changed_paths(before, after) if before.get(path, ABSENT).unread]
