"""`safemcp undo`: list the recorded changes in a directory, or take one back."""

import argparse
import sys

from safemcp.config.policy import Policy
from safemcp.core.errors import SafeMCPError
from safemcp.core.fs.anchors import Anchors
from safemcp.core.fs.resolver import Resolver
from safemcp.core.policy.principals import DEFAULT_PRINCIPAL
from safemcp.core.scope import Scope
from safemcp.core.text import printable
from safemcp.records.undo.history import History
from safemcp.records.undo.journal import Journal, guarding_journals
from safemcp.records.undo.recording import Recording
from safemcp.records.undo.restore import undo


def _id(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is no id. Give a number that --list shows")
    return int(text)


def _parse(prog: str, argv: list[str]) -> argparse.Namespace:
    about = "Take back what one call changed in a directory. The server, or `safemcp run`, must have had --undo."
    parser = argparse.ArgumentParser(prog, description=about, allow_abbrev=False)
    add = parser.add_argument
    add("directory", metavar="DIR", help="nothing outside it is listed or restored")
    add("id", nargs="?", type=_id, metavar="ID", help="the change (default: the last that is not undone yet)")
    add("--list", action="store_true", help="only show the changes, or with ID all the files of one")
    for flag, metavar, text in (
        ("--write", "DIR", "another directory that the call changed"),
        ("--deny", "GLOB", "a name to neither read nor write"),
        ("--unprotect", "GLOB", "lift a built-in protection, as the server did"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=f"{text}; repeatable")
    add("--principal", default=DEFAULT_PRINCIPAL, metavar="NAME", help="whose changes, if the server named its callers")
    return parser.parse_intermixed_args(argv)


def run(prog: str, argv: list[str]) -> int:
    args = _parse(prog, argv)
    policy = Policy(write=[args.directory, *args.write], deny=args.deny, unprotect=args.unprotect)
    scope = Scope.of(guarding_journals(policy))
    try:
        resolver = Resolver(Anchors(scope.rules), scope)
        journal = Journal(args.principal or DEFAULT_PRINCIPAL)
        if args.list:
            history = History(journal, resolver)
            text = history.listing() if args.id is None else history.entry(history.find(args.id))
        else:
            text = _undo(Recording(journal, resolver, prog), resolver, args.id)
    except (SafeMCPError, OSError) as error:
        print(f"{prog}: {error if isinstance(error, SafeMCPError) else printable(str(error))}", file=sys.stderr)
        return 1
    print(text)
    return 0


def _undo(recording: Recording, resolver: Resolver, id: int | None) -> str:
    recording.hold()
    try:
        text = undo(recording, Resolver(resolver.anchors, resolver.scope.for_call(recording.hear)), id)
    finally:
        warning = recording.release()
    return f"{text}\nNote: {warning}" if warning else text
