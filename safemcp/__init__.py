"""MCP servers that are safe by default. The names in `__all__` are the whole public API."""

import importlib
from typing import TYPE_CHECKING

from safemcp.core.errors import AccessDenied, ConfinementError, PolicyError, SafeMCPError

if TYPE_CHECKING:
    from mcp.server.mcpserver.exceptions import ToolError

    from safemcp.config.policy import Policy
    from safemcp.core.confine.report import Report
    from safemcp.core.confine.this_process import confine
    from safemcp.core.fs.resolve_within import resolve_within
    from safemcp.core.fs.root import Root
    from safemcp.core.fs.walk import Entry
    from safemcp.core.policy.globs import Glob
    from safemcp.core.policy.policy import Commands
    from safemcp.core.sandbox.in_place.harden import harden
    from safemcp.core.sandbox.job import CommandResult, Job
    from safemcp.core.sandbox.sandbox import Sandbox
    from safemcp.server._call import Call
    from safemcp.server._command_line import CommandLine
    from safemcp.server._limits import Limits
    from safemcp.server._server import SafeServer

__version__ = "0.1.0"

__all__ = [
    "AccessDenied",
    "Call",
    "CommandLine",
    "CommandResult",
    "Commands",
    "ConfinementError",
    "Entry",
    "Glob",
    "Job",
    "Limits",
    "Policy",
    "PolicyError",
    "Report",
    "Root",
    "SafeMCPError",
    "SafeServer",
    "Sandbox",
    "ToolError",
    "confine",
    "harden",
    "resolve_within",
]

# Loaded on first use: the MCP SDK takes about a second to import, and `Root` does not need it.
_HOMES = {
    "Call": "safemcp.server._call",
    "CommandLine": "safemcp.server._command_line",
    "CommandResult": "safemcp.core.sandbox.job",
    "Commands": "safemcp.core.policy.policy",
    "Entry": "safemcp.core.fs.walk",
    "Glob": "safemcp.core.policy.globs",
    "Job": "safemcp.core.sandbox.job",
    "Limits": "safemcp.server._limits",
    "Policy": "safemcp.config.policy",
    "Report": "safemcp.core.confine.report",
    "Root": "safemcp.core.fs.root",
    "SafeServer": "safemcp.server._server",
    "Sandbox": "safemcp.core.sandbox.sandbox",
    "ToolError": "mcp.server.mcpserver.exceptions",
    "confine": "safemcp.core.confine.this_process",
    "harden": "safemcp.core.sandbox.in_place.harden",
    "resolve_within": "safemcp.core.fs.resolve_within",
}
_NEED_THE_SDK = ("Call", "Limits", "SafeServer", "ToolError")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'safemcp' has no attribute {name!r}")
        if name in _NEED_THE_SDK:
            importlib.import_module("safemcp.server._sdk").require_sdk(f"safemcp.{name}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
