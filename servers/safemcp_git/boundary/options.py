"""What the operator chose, beyond the policy."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    read_only: bool = False
    allow_hooks: bool = False
    allow_unsigned: bool = False
    alternates: tuple[str, ...] = ()
    create_in: tuple[str, ...] = ()  # real paths; each counts only where the policy also grants it for writing
    unprotect: tuple[str, ...] = ()
    remotes: bool = False
    undo: bool = False
    timeout: float | None = 600
    token_host: str = ""
    token: str = field(default="", repr=False)
