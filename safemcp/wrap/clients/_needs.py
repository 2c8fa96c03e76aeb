"""What well-known servers need that their entries do not show.

The hosts of services such as GitHub are in the audit's table, `_needed_hosts.py`.
"""

import re
from typing import NamedTuple

from safemcp.audit.syntax._command_line import Program


class Need(NamedTuple):
    """`names` is a pattern for the end of a package, module or program. `in_project`: given no path, it works there."""

    names: str
    flags: tuple[str, ...] = ()
    in_project: bool = False
    note: str = ""


_ANY_SITE = "It can send what it reads to any public host. To narrow that, put --allow-host HOST in place of the flag."

NEEDS = (
    Need(r"server[-_]filesystem|mcp[-_]filesystem[-_]server", in_project=True),
    Need(r"mcp[-_]server[-_]git|git-mcp-server", ("--allow-git-write",), in_project=True),
    Need(r"mcp[-_]server[-_]fetch|fetch-mcp|markitdown[-_]mcp", ("--allow-public-hosts",), note=_ANY_SITE),
    Need(
        r"@playwright/mcp|server-puppeteer|chrome-devtools-mcp",
        ("--allow-public-hosts",),
        note=f"{_ANY_SITE} A browser that is installed in your home directory needs --read-only.",
    ),
    Need(r"server-memory", note="Without MEMORY_FILE_PATH, it starts with an empty memory in its own HOME."),
    Need(r"context7-mcp", ("--allow-host", "context7.com")),
    Need(r"tavily-mcp", ("--allow-host", "api.tavily.com")),
    Need(r"firecrawl-mcp", ("--allow-host", "api.firecrawl.dev")),
    Need(r"exa-mcp-server", ("--allow-host", "api.exa.ai")),
    Need(r"figma-developer-mcp", ("--allow-host", "api.figma.com")),
)


def need_of(program: Program) -> Need:
    name = re.sub(r"(?:(?<=\w)[@=<>~\[][^/]*|/(?:dist|build)/index\.js)$", "", program.name.lower())
    return next((need for need in NEEDS if re.search(rf"(?<![a-z])(?:{need.names})$", name)), Need(""))
