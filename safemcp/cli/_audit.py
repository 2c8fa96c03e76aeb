"""`safemcp audit`: does a deployment leave a way out?"""

import argparse
import io
import sys
from collections.abc import Iterator
from pathlib import Path

from safemcp.audit._discovery import Results, audit_path, audit_text
from safemcp.audit.model._finding import Severity, Unreadable
from safemcp.audit.readers._this_machine import audit_self
from safemcp.audit.reports._json import as_json
from safemcp.audit.reports._outcome import conclude
from safemcp.audit.reports._sarif import sarif
from safemcp.audit.reports._text import text
from safemcp.audit.reports._waivers import load_waivers
from safemcp.audit.syntax._source import MAX_BYTES, decode

_RENDERINGS = {"text": text, "json": as_json, "sarif": sarif}


def _parse(prog: str, argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=prog,
        description="Read container deployments and MCP configurations, and report what lets a tool reach the host. "
        "Exits 1 for a finding at or above --fail-on, and 2 for input that was not audited.",
    )
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="a file, a directory to search, or - for standard input (default: .)")
    add("--self", action="store_true", help="audit the machine or container that this runs in")
    add("--format", choices=_RENDERINGS, default="text")
    add("--fail-on", type=str.lower, choices=[str(level) for level in Severity], default="high", help="default: high")
    add("--waivers", type=Path, metavar="FILE", help="accepted findings, each with a reason, in TOML")
    add("--exclude", action="append", default=[], metavar="GLOB", help="leave out of a search; repeatable")
    return parser.parse_intermixed_args(argv)


def _standard_input() -> Results:
    try:
        return audit_text(Path("<stdin>"), decode(sys.stdin.buffer.read(MAX_BYTES + 1))) or []
    except Unreadable as error:
        return [Unreadable(error.reason, 0, "<stdin>")]


def _own_state() -> Results:
    try:
        return list(audit_self())
    except Unreadable as error:
        return [Unreadable(error.reason, 0, "/proc/self")]


def _batches(args: argparse.Namespace) -> Iterator[Results]:
    if args.self:
        yield _own_state()
    elif not args.paths:
        yield from audit_path(Path("."), args.exclude)
    for path in args.paths:
        if path == "-":
            yield _standard_input()
        else:
            yield from audit_path(Path(path), args.exclude)


def run(prog: str, argv: list[str]) -> int:
    args = _parse(prog, argv)
    waivers = load_waivers(args.waivers) if args.waivers else []
    outcome = conclude(_batches(args), waivers)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(_RENDERINGS[args.format](outcome))
    return outcome.status(Severity[args.fail_on.upper()])
