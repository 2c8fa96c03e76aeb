"""The package installs beside the SDK's 1.x, for `harden` and the rest of the core. Only SafeServer needs 2.x."""

from safemcp.core.errors import SafeMCPError


class OldSDK(SafeMCPError, ImportError):
    def __str__(self) -> str:
        return f"{self.reason} {self.remedy}"


def require_sdk(needed_by: str) -> None:
    """Call it before importing the SDK, whose own ImportError would name neither cause nor remedy."""
    import importlib.metadata  # slow to import, and `safemcp run` does not need it

    installed = importlib.metadata.version("mcp")
    if installed.startswith("1."):
        reason = f"{needed_by} needs version 2 of the MCP SDK, and this environment has {installed}."
        raise OldSDK("old-sdk", reason, "Run `pip install 'mcp>=2,<3'`, or give safemcp an environment of its own.")
