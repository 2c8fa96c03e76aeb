"""safemcp-shell: runs commands in a sandbox. It confines what they do, and never filters what they say."""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING

from safemcp import CommandLine, PolicyError, __version__

if TYPE_CHECKING:
    from safemcp import SafeServer


def add_flags(line: CommandLine) -> None:
    line.add_argument(
        "--allow-command",
        action="append",
        default=[],
        metavar="NAME",
        help="accept only argv lists that start with this program; a convenience, not a boundary; repeatable",
    )


def add_tools(server: "SafeServer", args: argparse.Namespace) -> None:
    # These need the MCP SDK, which `--help` and a mistyped flag should not wait for.
    from safemcp_shell import _programs, _tools

    allowed = _programs.allowed(args.allow_command, server.policy)
    if server.policy.commands.carry_settings is None:
        server.policy = replace(server.policy, commands=replace(server.policy.commands, carry_settings=True))
    _tools.register(server, allowed)


def main() -> None:
    line = CommandLine(
        "safemcp-shell",
        "An MCP server for commands, confined by the kernel to the directories and hosts given.",
        version=__version__,
        max_output=64 << 10,
        commands=True,
    )
    add_flags(line)
    args = line.parse_intermixed_args()
    server = line.server(args)
    try:
        add_tools(server, args)
    except PolicyError as error:
        line.exit(1, f"Error: {error}\n")
    server.run()
