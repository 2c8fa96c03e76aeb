"""`safemcp config`: the entry that adds a server to an MCP client. It prints, and edits no file.

Paths are made absolute, because clients start servers from any directory and with a PATH of their own.
"""

import argparse
import json
import os
import shutil
import sys
import sysconfig
from typing import NamedTuple

from safemcp.core.errors import PolicyError, SafeMCPError
from safemcp.core.text import nearest


class Client(NamedTuple):
    title: str
    file: str
    key: str = "mcpServers"
    typed: bool = False


_CLIENTS = {
    "claude": Client("Claude Desktop", "claude_desktop_config.json (Settings > Developer > Edit Config)"),
    "claude-code": Client("Claude Code", ".mcp.json in the project", typed=True),
    "cursor": Client("Cursor", "~/.cursor/mcp.json, or .cursor/mcp.json in the project"),
    "vscode": Client("VS Code", ".vscode/mcp.json in the project", key="servers", typed=True),
}
_SERVERS = {"serve": "safemcp", "filesystem": "safemcp-filesystem", "git": "safemcp-git", "shell": "safemcp-shell"}
_GRANTING_FLAGS = ("--read-only", "--write", "--policy")
_PATH_FLAGS = (
    "--read-only",
    "--write",
    "--policy",
    "--home",
    "--audit-log",
    "--token-file",
    "--allow-alternate",
    "-r",
    "--repository",
)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def find_program(name: str) -> str:
    """Prefer the one installed with this Python to whichever is first on PATH."""
    user_scripts = sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))
    places = [sysconfig.get_path("scripts"), user_scripts, *os.get_exec_path()]
    if program := shutil.which(name, path=os.pathsep.join(places)):
        return os.path.abspath(program)
    raise SafeMCPError("not-installed", f"Cannot find the program {name}.", "Install safemcp with pip, pipx or uv.")


def _directory(text: str, *, could_be_server: bool) -> str:
    if text and os.path.isdir(path := _absolute(text)):
        return path
    remedy = "Create it, or correct the path."
    if could_be_server and os.sep not in text:
        remedy += f" If it names a server: {nearest(text, _SERVERS)}"
    raise PolicyError("missing-grant", f"{text!r} is not a directory.", remedy)


def _absolute_flags(flags: list[str]) -> list[str]:
    result = []
    for previous, word in zip(["", *flags], flags, strict=False):
        flag, _, value = word.partition("=")
        if previous in _PATH_FLAGS and word and not word.startswith("-"):
            result.append(_absolute(word))
        elif flag in _PATH_FLAGS and value:
            result.append(f"{flag}={_absolute(value)}")
        else:
            result.append(word)
    return result


def _entry(client: Client, server: str, command: str, args: list[str]) -> str:
    kind = {"type": "stdio"} if client.typed else {}
    return json.dumps({client.key: {server: {**kind, "command": command, "args": args}}}, indent=2)


def run(prog: str, argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=prog,
        usage="%(prog)s [--client CLIENT] [SERVER] [DIR ...] [-- SERVER FLAGS]",
        description="Print the entry that adds a server to an MCP client.",
        epilog=f"Example: {prog} --client cursor serve ~/project -- --read-only ~/docs --deny '.env*'",
    )
    parser.add_argument("--client", choices=_CLIENTS, help="print only this client's JSON (default: every client)")
    parser.add_argument(
        "words", nargs="*", metavar="[SERVER] DIR", help=f"{', '.join(_SERVERS)}, then directories to read and write"
    )
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_intermixed_args(argv[:split])
    words = options.words
    named = bool(words) and words[0] in _SERVERS
    if named and words[0] == "serve" and os.path.isdir("serve"):  # as before there was such a server
        print("`serve` is taken as the directory here. For `safemcp serve`, run this elsewhere.", file=sys.stderr)
        named = False
    server = words.pop(0) if named else "filesystem"
    args = [_directory(word, could_be_server=not named and word == words[0]) for word in words]
    if server == "git":
        args = [word for path in args for word in ("-r", path)]
    args += _absolute_flags(argv[split + 1 :])
    if server in ("serve", "shell") and not words and not any(arg.startswith(_GRANTING_FLAGS) for arg in args):
        raise PolicyError("missing-grant", "This server needs a directory.", f"Name one: {prog} {server} DIR")
    command = find_program(_SERVERS[server])
    if server == "serve":
        server, args = "safemcp", ["serve", *args]

    if options.client:
        client = _CLIENTS[options.client]
        print(_entry(client, server, command, args))
        print(f"Add this to {client.file}.", file=sys.stderr)
    else:
        sections = [
            f"# {client.title}: {client.file}\n{_entry(client, server, command, args)}" for client in _CLIENTS.values()
        ]
        print("\n\n".join(sections))
    if not args:
        print("No directory was given, so the client's roots will decide what the server may use.", file=sys.stderr)
    return 0
