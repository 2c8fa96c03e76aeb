"""One call's decisions and outcome, on their way to the recorder."""

import os
import stat
from collections.abc import Callable
from typing import Any

from safemcp.core.errors import AccessDenied
from safemcp.core.policy.principals import SECRET
from safemcp.core.scope import Decision
from safemcp.records.messages import Line, Record, RecorderClient

_MAX_TEXT = 5000


def unrecorded(error: str) -> AccessDenied:
    reason = f"the audit log cannot be written ({error}), so nothing may be changed"
    return AccessDenied(
        "audit-log", reason, "The operator can make room for it, or restart with another.", rule="audit log"
    )


def _version(path: str) -> tuple[int, ...] | None:
    """What tells whether a file has changed. None if nothing does: a directory's changes may lie deep inside."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        # A call may make some of the missing parents and then fail.
        while path and not os.path.lexists(path):
            path = os.path.dirname(path)
        return (len(path),)
    except (OSError, ValueError):
        return None
    return None if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_size, status.st_ctime_ns)


class CallRecord:
    """`add` is what a call's scope records with.

    Args:
        save: Hears each decision first, to keep what undo needs. It may raise AccessDenied.

    Attributes:
        operation: The id of the operation that this call carries out, once it has claimed one.
        changes: The effects and resources that it was allowed, other than reading, each with the file's version then.
        denied: Whether it failed for a refusal.
    """

    def __init__(
        self, recorder: RecorderClient, tool: str, *, audited: bool, save: Callable[[Decision], None] | None = None
    ) -> None:
        self.recorder = recorder
        self.tool = tool
        self.operation: str | None = None
        self.changes: dict[tuple[str, str], tuple[int, ...] | None] = {}
        self.denied = False
        self._audited = audited
        self._save = save
        self._call = os.urandom(6).hex()
        self._seen: set[tuple[str, str, bool]] = set()

    def line(self, event: str, **fields: Any) -> Line:
        return Line(event, self._call, self.tool, **{"operation": self.operation, **fields})

    def add(self, decision: Decision) -> None:
        """Record a decision before its effect. If that fails, only reading goes ahead."""
        effect, resource, allowed, rule = decision
        if self._save:
            self._save(decision)
        if (effect, resource, allowed) in self._seen and effect != SECRET:  # each use of one gets a line
            return
        changes = allowed and effect != "read"
        if self._audited or (changes and self.operation):
            verdict = "allow" if allowed else "deny"
            line = self.line(
                "decision", effect=effect, resource=resource[:_MAX_TEXT], decision=verdict, rule=rule[:_MAX_TEXT]
            )
            error = self.recorder(Record(line)).error
            if error and changes:
                raise unrecorded(error)
        self._seen.add((effect, resource, allowed))
        if changes:
            self.changes[effect, resource] = _version(resource) if effect in ("write", "delete") else None

    def failed(self, error: BaseException | None) -> None:
        """A denial that came from deep in a tree, or from the file's type, has not been recorded yet."""
        while error and not isinstance(error, AccessDenied):
            error = error.__cause__
        if not isinstance(error, AccessDenied):
            return
        self.denied = True
        refused = {resource for _, resource, allowed in self._seen if not allowed}
        if error.resource and error.resource not in refused:
            last_effect = next((effect for effect, _ in reversed(self.changes)), "read")
            self.add(Decision(last_effect, error.resource, False, error.rule))

    def changed_nothing(self) -> bool:
        """True only where that is certain."""
        return all(before is not None and before == _version(path) for (_, path), before in self.changes.items())

    def close(self, status: str) -> None:
        """An operation's outcome is recorded by the operation."""
        if self._audited and not self.operation:
            self.recorder(
                Record(self.line("outcome", status="denied" if status == "error" and self.denied else status))
            )
