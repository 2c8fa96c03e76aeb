"""The `safemcp` command. Private: import the public names from `safemcp`.

A subcommand is a module `_NAME.py` with `run(prog, argv) -> int`. Only the chosen one is imported.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from safemcp import __version__
from safemcp.core.errors import SafeMCPError

_COMMANDS = {
    "serve": "serve files, commands and git in a directory, as one MCP server",
    "doctor": "show which protections this host can enforce",
    "why": "say whether a policy allows an effect, and by which rule",
    "schema": "print the JSON Schema of the policy file",
    "token": "make a bearer token, and its hash for a policy file",
    "log": "verify or show an audit log",
    "check": "test whether any MCP server lets effects cross its boundary",
    "audit": "find what lets a tool out of a container or client configuration",
    "config": "print the entry that adds a server to an MCP client",
    "run": "run any program, such as another MCP server, in the sandbox",
    "pin": "show the tools that a pinned server has added or changed, or accept them",
    "wrap": "make each stdio server in a client's configuration start confined and pinned",
    "unwrap": "give a client's configuration its own commands back",
    "approve": "list a model's requests for a host or a path, or allow one",
    "undo": "list what calls changed in a directory, or take one back",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="safemcp", description="MCP servers that are safe by default.")
    parser.add_argument("--version", action="version", version=f"safemcp {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    try:
        status: int = importlib.import_module(f"safemcp.cli._{command}").run(f"safemcp {command}", arguments[1:])
    except SafeMCPError as error:
        print(f"safemcp {command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    return status
