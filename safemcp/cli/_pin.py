"""`safemcp pin`: what a server has changed since its tools were pinned, and accepting that."""

import argparse
import io
import os
import shlex
import sys

from safemcp.core.errors import PolicyError
from safemcp.wrap.pins import PinFile, Pins


def _show(pins: Pins) -> bool:
    """Whether anything waits."""
    lines = list(pins.difference())
    print("\n".join(lines) or f"Nothing is waiting. Tools pinned: {len(pins.accepted.get('tools', ()))}.")
    return bool(lines)


def run(prog: str, argv: list[str]) -> int:
    about = "Show what `safemcp run --pin FILE` withholds as new or changed. The status is 1 if there is any."
    parser = argparse.ArgumentParser(prog, description=about, allow_abbrev=False)
    parser.add_argument("file", metavar="FILE")
    accept = "accept it; with the CODE that was shown, only if it is still the same"
    parser.add_argument("--accept", nargs="?", const="", metavar="CODE", help=accept)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    file = PinFile(args.file)
    if not os.path.exists(file.path):
        reason = f"There is no pin file {file.spelling}."
        raise PolicyError("bad-pin-file", reason, "`safemcp run --pin FILE` makes one when the server is first used.")
    if args.accept is None:
        pins = file.read()
        if not _show(pins):
            return 0
        print(f"\nTo accept this: {prog} {shlex.quote(file.spelling)} --accept {pins.code}")
        return 1
    with file.changing() as pins:
        if args.accept and args.accept != pins.code:
            reason = "Nothing was accepted: what waits is not what that code was shown for."
            raise PolicyError("pin-changed", reason, f"Look again with: {prog} {shlex.quote(file.spelling)}")
        anything = _show(pins)
        pins.accept()
    if anything:
        print("\nAccepted. Restart the server in your client, so that it lists the tools again.")
    return 0
