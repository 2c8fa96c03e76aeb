"""The MCP clients: where each keeps its servers, and what is particular to its entries.

A file that is not listed here is still audited if it has one of these clients' keys. The table tells whose file it is,
so that a fix can be given in that client's words, and a file that does not parse is not passed over.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Client:
    name: str
    files: tuple[str, ...]  # Globs for the end of a path, in lower case.
    key: str = "mcpServers"
    # How an entry takes the variable NAME from the environment. Empty if it cannot.
    reference: str = ""
    # The key of a list of variables to pass on, in a client that has one instead.
    passed_on: str = ""
    # The key that switches an entry off. A client ignores any other.
    switch: Literal["", "enabled", "disabled"] = ""
    # With one of these keys, an entry may lack a command: an extension or another file defines the server.
    defined_elsewhere: tuple[str, ...] = ()
    secret_advice: str = ""
    starts_in_project: bool = True

    @property
    def secret_fix(self) -> str:
        if self.secret_advice:
            return self.secret_advice
        if self.reference:
            return f"Write {self.reference}, and set the variable in {self.name}'s environment."
        return "Start the server from a script that reads a keychain."


CLAUDE_DESKTOP = Client(
    "Claude Desktop",
    ("claude_desktop*.json",),
    secret_advice="Claude Desktop expands no variables: start the server from a script that reads a keychain.",
    starts_in_project=False,
)
CLAUDE_CODE = Client("Claude Code", (".mcp.json", ".claude.json", "mcp.json"), reference="${NAME}")
VS_CODE = Client(
    "VS Code",
    (".vscode/mcp.json", ".vs/mcp.json"),
    key="servers",
    reference="${env:NAME}",
    secret_advice="Write ${input:NAME} with a password input, or ${env:NAME}.",
)
CODEX = Client(
    "Codex",
    (".codex/config.toml",),
    key="mcp_servers",
    passed_on="env_vars",
    switch="enabled",
    defined_elsewhere=("enabled",),
    secret_advice="Name the variable in env_vars, bearer_token_env_var or env_http_headers.",
)
ZED = Client(
    "Zed",
    (".zed/settings.json", "zed/settings.json"),
    key="context_servers",
    switch="enabled",
    defined_elsewhere=("settings", "source", "enabled"),
)
OPENCODE = Client(
    "opencode",
    ("opencode.json", "opencode.jsonc", "kilo.json", "kilo.jsonc"),
    key="mcp",
    reference="{env:NAME}",
    switch="enabled",
    defined_elsewhere=("enabled", "disabled"),
)
CRUSH = Client("Crush", ("crush.json", ".crush.json"), key="mcp", reference="${NAME}", switch="disabled")
GOOSE = Client(
    "Goose",
    ("goose/config.yaml", "goose/config/config.yaml"),
    key="extensions",
    passed_on="env_keys",
    switch="enabled",
    defined_elsewhere=("type",),
    secret_advice="Name the variable in env_keys, and store it with `goose configure`.",
)
CONTINUE = Client(
    "Continue",
    (".continue/config.yaml", ".continue/config.json", ".continue/mcpservers/*", ".continuerc.json"),
    reference="${{ secrets.NAME }}",
    defined_elsewhere=("uses",),
    secret_advice="Write ${{ secrets.NAME }}, and set it in ~/.continue/.env.",
)
AMP = Client("Amp", (".amp/settings.json", "amp/settings.json"), key="amp.mcpServers", reference="${NAME}")

# The first to match a path has it, so Claude Code, which takes any other mcp.json, is last.
CLIENTS = (
    CLAUDE_DESKTOP,
    VS_CODE,
    CODEX,
    ZED,
    OPENCODE,
    CRUSH,
    GOOSE,
    CONTINUE,
    AMP,
    Client(
        "Cursor",
        (".cursor/mcp.json",),
        reference="${env:NAME}",
        switch="disabled",
        secret_advice="Write ${env:NAME}, or use envFile.",
    ),
    Client("Gemini CLI", (".gemini/settings.json", "gemini-extension.json"), reference="${NAME}"),
    Client("Qwen Code", (".qwen/settings.json",), reference="${NAME}"),
    Client("Antigravity", ("antigravity/mcp_config.json",), starts_in_project=False),
    Client("Windsurf", ("mcp_config.json",), reference="${env:NAME}", switch="disabled", starts_in_project=False),
    Client("Cline", ("cline_mcp_settings.json",), switch="disabled", starts_in_project=False),
    Client("Roo Code", (".roo/mcp.json", "mcp_settings.json"), reference="${env:NAME}", switch="disabled"),
    Client("Kilo Code", (".kilocode/mcp.json",), reference="${env:NAME}", switch="disabled"),
    Client("Kiro", (".kiro/settings/mcp.json",), reference="${NAME}", switch="disabled"),
    Client("Amazon Q", (".amazonq/mcp.json", ".amazonq/default.json", "amazonq/mcp.json"), switch="disabled"),
    Client("Copilot CLI", (".copilot/mcp-config.json", ".github/mcp.json"), reference="${NAME}"),
    Client("Junie", (".junie/mcp/mcp.json",)),
    CLAUDE_CODE,
)


def client_of(path: Path) -> Client | None:
    """The client that reads a file of this name."""
    lowered = Path(str(path.absolute()).lower())
    for client in CLIENTS:
        if any(map(lowered.match, client.files)):
            return client
    return None
