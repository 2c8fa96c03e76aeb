"""`safemcp serve`: the tools of the three servers in one, under one policy, one log and one undo history."""

import argparse
import sys
from dataclasses import replace

from safemcp import __version__
from safemcp.config.policy import Policy
from safemcp.core.errors import SafeMCPError
from safemcp.core.sandbox.preflight import find_layers
from safemcp.server._command_line import CommandLine
from safemcp_shell import add_flags, add_tools

# The rest are seldom called, or a command does the same.
_EVERYDAY_FILE_TOOLS = (
    "read_text_file",
    "read_media_file",
    "write_file",
    "edit_file",
    "create_directory",
    "move_file",
    "delete_path",
    "list_directory",
    "list_allowed_directories",
    "search_files",
    "search_content",
)
_INSTRUCTIONS = (
    "Files, commands and git for a project, in a sandbox. Read, search and edit with the file tools; a relative path "
    "starts at the first allowed directory. Build, test and use git with run_command. Use start_command for servers "
    "and REPLs. A refusal names its remedy: pass that on to the user, and do not look for a way round it."
)


def _command_line(prog: str) -> CommandLine:
    line = CommandLine(
        prog,
        "One MCP server for files, commands and git, confined by the kernel to the directories and hosts given. "
        "It implies --allow-git-write, --undo and a HOME that is kept.",
        version=__version__,
        max_output=64 << 10,
        commands=True,
    )
    add_flags(line)
    line.add_argument("--all-tools", action="store_true", help="list every tool of the three servers")
    add = line.add_argument_group("the git_* tools of --all-tools").add_argument
    add("--allow-hooks", action="store_true", help="have them run hooks, filters and merge drivers, in the sandbox")
    add("--allow-unsigned", action="store_true", help="commit and tag without the signature that the settings ask for")
    alternate = "a directory that a repository may borrow objects from; repeatable"
    add("--allow-alternate", action="append", default=[], metavar="DIR", help=alternate)
    return line


def _with_implied_settings(policy: Policy, args: argparse.Namespace) -> Policy:
    policy = replace(policy, commands=replace(policy.commands, git_write=True, keep_home=True))
    if policy.undo or args.record_undo is False:
        return policy
    # An undo that nobody asked for is no reason to refuse to start.
    _, layers = find_layers(policy)
    if layers.no_broker:
        warning = f"There is no undo: it needs the write broker ({layers.no_broker}). --no-undo silences this."
        print(f"Warning: {warning}", file=sys.stderr)
    return replace(policy, undo=not layers.no_broker)


def run(prog: str, argv: list[str]) -> int:
    line = _command_line(prog)
    args = line.parse_intermixed_args(argv)
    if not args.all_tools and (args.allow_hooks or args.allow_unsigned or args.allow_alternate):
        line.error("the flags for the git_* tools need --all-tools; git in a command runs its hooks without them")
    server = line.server(args, instructions=_INSTRUCTIONS)
    server.name = "safemcp"
    server.compact = not args.all_tools
    # The tools need the MCP SDK, which `--help` and a mistyped flag should not wait for.
    from safemcp_filesystem.tools import register as add_file_tools

    try:
        server.policy = _with_implied_settings(server.policy, args)
        add_file_tools(server, only=None if args.all_tools else _EVERYDAY_FILE_TOOLS, skip_ignored=True)
        add_tools(server, args)
        if args.all_tools:
            from safemcp.cli._serve_git import add_git_tools

            add_git_tools(server, args)
    except SafeMCPError as error:
        line.exit(1, f"Error: {error}\n")
    server.run()
    return 0
