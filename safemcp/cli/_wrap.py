"""`safemcp wrap`: make each stdio server in a client's configuration start confined and pinned."""

import argparse
import io
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from safemcp.audit.model._finding import Unreadable
from safemcp.cli._config import find_program
from safemcp.core.errors import SafeMCPError
from safemcp.core.linux.syscalls import require_linux
from safemcp.core.policy.secrets import parse_secret
from safemcp.core.text import printable
from safemcp.wrap.clients._config_file import ConfigFile
from safemcp.wrap.clients._diff import diff
from safemcp.wrap.clients._rewrite import Rewrite


def parser_for_a_file(prog: str, about: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=prog, description=about)
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a client's file, such as ~/.cursor/mcp.json")
    parser.add_argument("--dry-run", action="store_true", help="show the changed lines, and write nothing")
    return parser


def rewrite_file(args: argparse.Namespace, change: Callable[[Rewrite], None]) -> int:
    try:
        rewrite = Rewrite(ConfigFile.read(args.config))
        change(rewrite)
        is_changed = rewrite.text != rewrite.file.text
        if is_changed and not args.dry_run:
            rewrite.save()
    except Unreadable as problem:
        place = f"{args.config}:{problem.line}" if problem.line else args.config
        raise SafeMCPError("bad-config", f"{place}: {problem.reason}.", "The file is as it was.") from None
    except OSError as error:
        remedy = "The file is as it was. Check the permissions of its directory, and the free space."
        raise SafeMCPError("bad-config", f"Cannot rewrite {args.config}: {error}.", remedy) from None

    lines = []
    for outcome in rewrite.outcomes:
        lines.append(f"{outcome.name}: {outcome.verdict}")
        lines += [f"    {shlex.join(flag)}" for flag in outcome.flags]
        lines += [f"    Note: {note}" for note in outcome.notes]
    if not is_changed:
        lines += ["", "Nothing to change."]
    elif args.dry_run:
        lines += ["", *diff(rewrite.file, rewrite.text), "", "Nothing was written."]
    else:
        lines += ["", f"Wrote {args.config}. Restart its client."]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for line in lines:
        print(printable(line.expandtabs(4)), flush=True)
    if rewrite.left_out:  # Last, since the flags of the others can push its line off the screen.
        count = f"{len(rewrite.left_out)} of {len(rewrite.outcomes)}"
        names = printable(", ".join(rewrite.left_out))
        print(f"Warning: NOT CONFINED by wrap ({count}): {names}. Each keeps the rights that it had.", file=sys.stderr)
    return 0


def run(prog: str, argv: list[str]) -> int:
    about = "Make each stdio server in a client's configuration start confined and pinned, and print its grants."
    parser = parser_for_a_file(prog, about)
    text = "give the servers that have the variable NAME a stand-in for it, which works only there; repeatable"
    parser.add_argument("--secret", action="append", default=[], metavar="NAME=HOST[:PORT][/PATH]", help=text)
    args = parser.parse_args(argv)
    require_linux()
    secrets = [parse_secret(text) for text in args.secret]
    return rewrite_file(args, lambda rewrite: rewrite.wrap(find_program("safemcp"), secrets))
