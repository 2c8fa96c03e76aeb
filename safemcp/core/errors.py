"""Errors, split by who is to blame: the operator, the caller or the host."""

import errno
from typing import Any

from safemcp.core.text import printable


class SafeMCPError(Exception):
    """Base of our errors. `code` is stable; `reason` and `remedy` are for people and may be reworded."""

    def __init__(self, code: str, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.code = code
        self.reason = reason
        self.remedy = remedy

    def __str__(self) -> str:
        # Either part may quote a path, a key or another program's output.
        return "\n".join(map(printable, f"{self.reason}\n{self.remedy}".split("\n")))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.reason, self.remedy), vars(self)


class PolicyError(SafeMCPError, ValueError):
    """The operator's policy is wrong."""


class ConfinementError(SafeMCPError, RuntimeError):
    """This host cannot enforce the policy."""


class AccessDenied(SafeMCPError, PermissionError):
    """The policy refuses this request. `resource` is the resolved path or host, and `rule` what decided."""

    def __init__(self, code: str, reason: str, remedy: str, *, resource: str = "", rule: str = "default deny") -> None:
        super().__init__(code, reason, remedy)
        self.resource = resource
        self.rule = rule
        self.errno = errno.EACCES

    def __str__(self) -> str:
        # These two list the allowed directories already, and clients match the reference server's exact text.
        if self.code in ("outside", "symlink-outside"):
            return f"Access denied - {printable(self.reason)}"
        return f"Access denied - {super().__str__()}"
