"""The servers of a configuration, each with what is known of where it starts."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safemcp.audit.readers.clients._entry import Entry
from safemcp.audit.readers.clients._known_clients import client_of
from safemcp.audit.readers.clients._layouts import named_entries, server_tables, standard_entry
from safemcp.audit.rules._settings import too_broad
from safemcp.audit.syntax._source import Source

_AT_THE_TOP = (".mcp.json", "opencode.json", "opencode.jsonc", "kilo.json", "kilo.jsonc", "crush.json", ".crush.json")


class Skipped(Exception):
    """An entry is left as it is. The message gives the cause and the remedy, and never a secret."""


@dataclass(frozen=True)
class Server:
    """`project` is the directory that the entry is for, or empty if it is for every project."""

    entry: Entry
    project: str

    @property
    def words(self) -> list[str]:
        return [word.value for word in self.entry.argv]


def servers_in(source: Source) -> Iterator[Server]:
    projects = {node["mcpServers"]: path for path, node in source.root["projects"].mapping.items()}
    seen = set()
    for client, table in server_tables(source):
        for name, node in named_entries(table):
            if node not in seen:
                seen.add(node)
                project = projects.get(table) or _project_of(source.path)
                yield Server(Entry(client, name, standard_entry(node)), project)


def _project_of(config: Path) -> str:
    """The directory with `.mcp.json` or `.cursor/mcp.json` in it, unless that is where the user's own settings are."""
    config = Path(os.path.abspath(config))
    client = client_of(config)
    if not (client and client.starts_in_project) or ".config" in config.parts:
        return ""
    if config.name in _AT_THE_TOP:
        tops = [config.parent]
    else:
        tops = [folder.parent for folder in config.parents[:2] if folder.name.startswith(".")]
    return str(tops[0]) if tops and not too_broad(str(tops[0])) else ""
