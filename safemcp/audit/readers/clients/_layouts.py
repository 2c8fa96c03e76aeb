"""Finding the servers in a client's configuration, under whichever key and in whichever shape."""

from collections.abc import Iterator

from safemcp.audit.readers.clients._known_clients import (
    AMP,
    CLAUDE_CODE,
    CODEX,
    CONTINUE,
    CRUSH,
    GOOSE,
    OPENCODE,
    VS_CODE,
    ZED,
    Client,
    client_of,
)
from safemcp.audit.syntax._node import Node
from safemcp.audit.syntax._source import Source

_TRANSPORTS = ("stdio", "sse", "http")
# Other clients' words for the keys that most clients share.
_SYNONYMS = {"cmd": "command", "environment": "env", "envs": "env", "uri": "url", "env_keys": "env_vars"}


def server_tables(source: Source) -> Iterator[tuple[Client, Node]]:
    """Each place where the file may list servers, with the client that would read it."""
    root, owner = source.root, client_of(source.path)
    if owner and owner.key == "mcpServers":
        yield owner, root["mcpServers"]
    else:
        yield CONTINUE if isinstance(root["mcpServers"].value, list) else CLAUDE_CODE, root["mcpServers"]
    for project in root["projects"].mapping.values():
        yield CLAUDE_CODE, project["mcpServers"]
    yield CODEX, root["mcp_servers"]
    yield ZED, root["context_servers"]
    yield CONTINUE, root["experimental"]["modelContextProtocolServers"]
    for settings in (root, root["settings"]):  # The second is a .code-workspace file.
        yield OPENCODE if owner is OPENCODE else VS_CODE, settings["mcp"]["servers"]
        yield VS_CODE, settings["mcp.servers"]
        for key, table in settings.mapping.items():
            if key.endswith(".mcpServers"):  # An editor extension's own setting.
                yield AMP if key == AMP.key else VS_CODE, table
    yield from _under_common_keys(source, owner)


def _under_common_keys(source: Source, owner: Client | None) -> Iterator[tuple[Client, Node]]:
    """Plenty of other files have these keys, so the file's name or the entries' shape must vouch for them."""
    root, name = source.root, source.path.name.lower()
    if name.endswith("mcp.json") or "inputs" in root or any(map(_is_server, root["servers"].mapping.values())):
        yield VS_CODE, root["servers"]

    table = root["mcp"]
    servers = {key: node for key, node in table.mapping.items() if _is_opencode_server(node) or _is_crush_server(node)}
    if owner and owner.key == "mcp":
        has_settings = table["servers"] and "servers" not in servers
        yield owner, Node(servers, table.line) if has_settings else table
    elif servers:
        yield OPENCODE if any(map(_is_opencode_server, servers.values())) else CRUSH, Node(servers, table.line)

    extensions = root["extensions"]
    entries = [*extensions.mapping.values(), *extensions]  # A recipe has a list.
    if owner is GOOSE or any(_is_goose_server(entry) for entry in entries):
        yield GOOSE, extensions

    # A Claude Code plugin may leave out the outer key.
    if name == ".mcp.json" and root.mapping and all(each["command"] or each["url"] for each in root.mapping.values()):
        yield CLAUDE_CODE, root


def _is_server(node: Node) -> bool:
    return node["type"].text.lower() in _TRANSPORTS or bool(node["command"] and node["args"])


def _is_opencode_server(node: Node) -> bool:
    return isinstance(node["command"].value, list) or (node["type"].text == "remote" and bool(node["url"]))


def _is_crush_server(node: Node) -> bool:
    return _is_server(node) and bool(node["command"] or node["url"])


def _is_goose_server(node: Node) -> bool:
    return node["type"].text in ("stdio", "sse", "streamable_http") and bool(node["cmd"] or node["uri"])


def lists_servers(table: Node) -> bool:
    """A list of names, or a path, only refers to servers that another file defines."""
    if isinstance(table.value, list):
        return any(_is_server(standard_entry(item)) or item["command"] or item["url"] for item in table)
    return isinstance(table.value, dict)


def named_entries(table: Node) -> list[tuple[str, Node]]:
    if not isinstance(table.value, list):
        return list(table.mapping.items())
    return [
        (item["name"].text or item["uses"].text or f"server {number}", item) for number, item in enumerate(table, 1)
    ]


def standard_entry(node: Node) -> Node:
    """An entry in the shape that most clients share: `command`, `args`, `env` and `url` side by side."""
    fields = node.mapping | node["transport"].mapping | node["requestOptions"].mapping
    if node["command"].mapping:  # Zed's first form.
        fields |= node["command"].mapping | {"command": node["command"]["path"]}
    for synonym, key in _SYNONYMS.items():
        if synonym in fields and key not in fields:
            fields[key] = fields.pop(synonym)
    return Node(fields, node.line)
