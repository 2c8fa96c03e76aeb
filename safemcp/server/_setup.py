"""What the parts of a running server share."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from safemcp.config.policy import Policy
from safemcp.server._limits import Limits
from safemcp.server._tools import Tool


@dataclass(frozen=True)
class Setup:
    """All that the author and the operator chose, apart from the policy."""

    name: str
    version: str
    instructions: str | None
    tools: Mapping[str, Tool]
    limits: Limits
    prepare: Callable[[Policy], Policy]
    audit_log: str | None
    lifespan: Callable[[], AbstractAsyncContextManager[object]] | None = None

    def would_publish(self, policy: Policy) -> bool:
        """One policy file may serve several servers, and its ports mean nothing to one that runs no commands."""
        runs_commands = any("execute" in tool.effects and not tool.isolated for tool in self.tools.values())
        return runs_commands and bool(policy.commands.publish)


def warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
