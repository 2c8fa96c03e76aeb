"""safemcp-git: git for a model, confined by the kernel to the repository, running nothing that the repository names.

It uses only safemcp's public API. Start at `tools/__init__.py`, which lists the tools, or at `boundary/__init__.py`,
which says why they are safe. `text/` works on names, patches and content, and `inputs/`, `steps/` and `results/` hold
what several tools share. `_registry.py` turns their functions into a server's tools.
"""

import argparse
import dataclasses
import os

from safemcp import CommandLine, Policy, PolicyError, SafeMCPError, __version__
from safemcp_git.boundary import grants
from safemcp_git.boundary.discovery import find, within
from safemcp_git.boundary.options import Options


def _command_line() -> CommandLine:
    line = CommandLine(
        "safemcp-git",
        "An MCP server for git, confined by the kernel to the repositories given.",
        version=__version__,
        max_output=256 << 10,
        client_roots=True,
        conflict_handler="resolve",
        directories=False,
        hosts=True,
    )
    add = line.add_argument
    repository = "a repository; repeatable (default: the client's roots, else the one around the working directory)"
    add("-r", "--repository", "--write", action="append", default=[], metavar="REPO", help=repository)
    area = "a directory in which repositories may be made or cloned; all those in it are served; repeatable"
    add("--create-in", action="append", default=[], metavar="DIR", help=area)
    add("--read-only", dest="only_read", action="store_true", help="offer only the tools that read")
    add("--allow-hooks", action="store_true", help="run hooks, filters and merge drivers, in the command sandbox")
    add("--allow-unsigned", action="store_true", help="commit and tag without the signature that the settings ask for")
    alternate = "a directory that a repository may borrow objects from; repeatable"
    add("--allow-alternate", action="append", default=[], metavar="DIR", help=alternate)
    timeout = "the longest that one git command may take (default: 600; 0 for no limit)"
    add("--timeout", type=float, metavar="SECONDS", help=timeout)
    token = line.add_mutually_exclusive_group().add_argument
    token("--token-env", metavar="NAME", help="a variable that holds an HTTPS token for the first --allow-host")
    token("--token-file", metavar="FILE", help="a file that holds that token")
    add("-v", "--verbose", action="count", default=0, help="accepted for compatibility")
    line.set_defaults(write=[])
    return line


def _token(args: argparse.Namespace) -> str:
    if args.token_env is None and args.token_file is None:
        return ""
    if not args.allow_host or "*" in args.allow_host[0]:
        raise PolicyError("bad-value", "A token needs one host to go to.", "Name it in the first --allow-host.")
    if args.token_file is None:
        # The name is not repeated: it may be the token itself, given by mistake.
        source = "The variable that --token-env names"
        token = os.environ.get(args.token_env, "")
    else:
        source = args.token_file
        try:
            with open(os.path.expanduser(source), encoding="utf-8-sig", errors="replace") as file:
                token = file.read(1 << 14)
        except OSError as error:
            raise PolicyError("bad-value", f"Cannot read --token-file: {error.strerror}.", "Correct it.") from None
    token = token.strip()
    if not token or not (token.isascii() and token.isprintable()):
        raise PolicyError("bad-value", f"{source} holds no token.", "It must hold one line: TOKEN or USER:TOKEN.")
    return token


def _create_in(args: argparse.Namespace) -> tuple[str, ...]:
    if args.create_in and args.only_read:
        raise PolicyError("conflict", "--create-in allows writing, and --read-only forbids it.", "Drop one of them.")
    for given in args.create_in:
        if not os.path.isdir(os.path.expanduser(given)):
            raise PolicyError("missing-grant", f"{given!r} is not a directory.", "Make it, or correct --create-in.")
    return tuple(os.path.realpath(os.path.expanduser(given)) for given in args.create_in)


def main() -> None:
    line = _command_line()
    args = line.parse_args()
    try:
        options = Options(
            read_only=args.only_read,
            allow_hooks=args.allow_hooks,
            allow_unsigned=args.allow_unsigned,
            alternates=tuple(os.path.realpath(os.path.expanduser(path)) for path in args.allow_alternate),
            create_in=_create_in(args),
            token_host=args.allow_host[0] if args.allow_host else "",
            token=_token(args),
        )
        roots = [find(path, options.alternates).root for path in args.repository]
    except SafeMCPError as error:
        line.exit(1, f"Error: {error}\n")
    server = line.server(args, write=[*roots, *options.create_in])
    given = server.policy
    timeout = given.commands.timeout
    if args.timeout is not None:
        timeout = args.timeout or None  # 0 is no limit
    options = dataclasses.replace(
        options, remotes=given.has_any_hosts, unprotect=given.unprotect, timeout=timeout, undo=given.undo
    )
    # A principal whom the policy gives no directory has none, and must not fall back on the working directory.
    from_client = not (given.read or given.write or given.principals or (args.policy and args.principal))
    # These need the MCP SDK, which `--help` and a mistyped flag should not wait for.
    from safemcp_git._registry import Registry
    from safemcp_git.tools import register

    tools = Registry(server, options)

    @server.prepare
    def prepare(policy: Policy) -> Policy:
        if from_client:
            policy = dataclasses.replace(policy, write=grants.around_client(policy.write))
        policy = tools.open(policy)
        secret = args.token_file and os.path.realpath(os.path.expanduser(args.token_file))
        if secret and any(within(secret, path) for path in (*policy.read, *policy.write)):
            raise PolicyError("conflict", "The token file is inside a repository.", "Move it where no tool can read.")
        return policy

    register(tools)
    server.policy = grants.remotes_by_host(given, [*tools.local, "list_changes", "undo_change"])
    server.run()
