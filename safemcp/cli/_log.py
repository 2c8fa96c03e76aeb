"""`safemcp log`: verify an audit log's chain, or show it to a person."""

import argparse
import fnmatch
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from safemcp.core.errors import SafeMCPError
from safemcp.core.policy.principals import EFFECTS, SECRET
from safemcp.records.chain import MAX_LINE, Broken, Entry, follow

_FILTERS = ("principal", "tool", "effect", "decision", "operation", "server")
_CHOICES = {"effect": (*EFFECTS, SECRET, "call"), "decision": ("allow", "deny")}


def _entries(path: str) -> Iterator[tuple[int, Entry | Broken]]:
    try:
        with open(path, "rb") as file:
            lines = iter(lambda: file.readline(MAX_LINE), b"")
            yield from enumerate(follow(lines), start=1)
    except OSError as error:
        raise SafeMCPError("bad-audit-log", f"Cannot read {path}: {error.strerror}.", "Check the path.") from None


def _verify(args: argparse.Namespace) -> int:
    count, last = 0, "none"
    expected_was_seen = False
    for count, entry in _entries(args.file):
        if isinstance(entry, Broken):
            print(f"{args.file}: line {count} is broken: {entry}.")
            return 1
        last = entry["hash"]
        if last == args.expect:
            expected_was_seen = True
    if args.expect and not expected_was_seen:
        print(f"{args.file}: no line has the hash {args.expect}, so the log was cut short or rewritten.")
        return 1
    print(f"{args.file}: the chain of {count} lines is intact. The last hash is {last}.")
    return 0


def _word(value: object) -> str:
    """Quoted unless plain, so that a file's name can neither pass for another field nor drive the terminal."""
    text = str(value)
    is_plain = text != "" and text.isprintable() and " " not in text and '"' not in text
    return text if is_plain else json.dumps(text)


def _describe(entry: Entry) -> str:
    if entry.get("event") == "decision":
        what = f"{_word(entry.get('decision')):<5} {_word(entry.get('effect'))} {_word(entry.get('resource'))}"
        what += f"  by {json.dumps(entry.get('rule'))}"
    elif entry.get("event") in ("request", "grant", "refusal"):
        what = " ".join(_word(entry.get(key)) for key in ("event", "effect", "resource"))
        what += f"  by {json.dumps(entry['rule'])}" if "rule" in entry else ""
    else:
        what = " ".join(_word(entry[key]) for key in ("event", "status") if key in entry)
    columns = [_word(entry.get(key, "-")) for key in ("time", "principal", "tool")]
    columns.append(what)
    if "operation" in entry:
        columns.append(f"operation {_word(entry['operation'])}")
    return "  ".join(columns)


def _wanted(entry: Entry, args: argparse.Namespace) -> bool:
    with suppress(ValueError, TypeError):  # a line without a proper time is shown rather than hidden
        if args.since and datetime.fromisoformat(entry.get("time", "")) < args.since:
            return False
    if args.resource and not ("resource" in entry and fnmatch.fnmatchcase(str(entry["resource"]), args.resource)):
        return False
    return all(getattr(args, key) in (None, entry.get(key)) for key in _FILTERS)


def _show(args: argparse.Namespace) -> int:
    status = 0
    for number, entry in _entries(args.file):
        if isinstance(entry, Broken):
            print(f"{args.file}: line {number} is broken, and left out: {entry}.", file=sys.stderr)
            status = 1
        elif _wanted(entry, args):
            print(json.dumps(entry) if args.json else _describe(entry))
    return status


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError("give a time such as 2026-12-25 or 2026-12-25T14:30Z") from None


def run(prog: str, argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog=prog, description="Read an audit log. Exits 1 if a line is broken.")
    actions = parser.add_subparsers(dest="action", required=True)
    verify = actions.add_parser("verify", help="check the chain of hashes")
    verify.add_argument(
        "--expect",
        metavar="HASH",
        type=str.lower,
        help="a last hash that you noted earlier, and that must still be there",
    )
    show = actions.add_parser("show", help="print the entries that pass every filter")
    for key in _FILTERS:
        show.add_argument(f"--{key}", choices=_CHOICES.get(key))
    show.add_argument("--resource", metavar="GLOB")
    show.add_argument("--since", type=_moment, metavar="TIME", help="local time, unless it names a zone")
    show.add_argument("--json", action="store_true", help="print JSON Lines")
    for action in (verify, show):
        action.add_argument("file", metavar="FILE")
    args = parser.parse_args(argv)
    try:
        return _verify(args) if args.action == "verify" else _show(args)
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
