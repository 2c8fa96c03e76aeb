"""`safemcp approve`: list the requests for access that are waiting, or allow one."""

import argparse
import sys
import textwrap
from contextlib import AbstractContextManager, nullcontext

from safemcp.config.saving import saving
from safemcp.core.errors import SafeMCPError
from safemcp.core.text import printable
from safemcp.records import requests

_OTHER_RELEASE = "It comes from another release of safemcp. Use the `safemcp` that is installed beside its server."


def _parse(prog: str, argv: list[str]) -> argparse.Namespace:
    about = "Allow a host or a path that a model has asked for, until its server stops. That must have --ask."
    parser = argparse.ArgumentParser(prog, description=about, allow_abbrev=False)
    parser.add_argument("id", nargs="?", metavar="ID", help="the request (default: only list those that wait)")
    parser.add_argument("--save", action="store_true", help="also write it to the server's policy file")
    args = parser.parse_args(argv)
    if args.save and args.id is None:
        parser.error("--save needs the ID of a request")
    return args


def run(prog: str, argv: list[str]) -> int:
    args = _parse(prog, argv)
    try:
        if args.id is None:
            _list()
        else:
            _approve(args.id, save=args.save)
    except (SafeMCPError, OSError) as error:
        print(f"{prog}: {error if isinstance(error, SafeMCPError) else printable(str(error))}", file=sys.stderr)
        return 1
    return 0


def _show(id: str, request: requests.Request | None) -> None:
    print(f"{id}\n{textwrap.indent(str(request or _OTHER_RELEASE), '  ')}")


def _list() -> None:
    waiting = requests.waiting()
    for id, request in waiting.items():
        _show(id, request)
    print("Allow one with `safemcp approve ID`." if waiting else "No request is waiting.")


def _approve(id: str, *, save: bool) -> None:
    waiting = requests.waiting()
    if id not in waiting:
        remedy = "A request ends with its server. `safemcp approve` lists those of this user and this XDG_STATE_HOME."
        raise SafeMCPError("no-request", f"No request {id[:40]!r} is waiting.", remedy)
    if (request := waiting[id]) is None:
        raise SafeMCPError("bad-request", f"Cannot read request {id}.", _OTHER_RELEASE)
    _show(id, request)
    with _saving(request) if save else nullcontext():
        _confirm()
        requests.approve(id)
        print("Allowed, until the server stops.")
    if save:
        print(f"Saved in {printable(str(request.source))}, for its next start too.")


def _saving(request: requests.Request) -> AbstractContextManager[None]:
    if request.source is None:
        reason = "That server has no policy file to save it in. Nothing was approved."
        raise SafeMCPError("no-policy-file", reason, "Approve without --save, or start the server with --policy FILE.")
    return saving(request.source, request.principal, request.effect, request.resource, request.held)


def _confirm() -> None:
    """The person may have had the id from the model, along with the model's own account of what it is for."""
    if sys.stdin.isatty():
        print("Allow it? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise SafeMCPError("not-granted", "Nothing was approved.", "The request is still waiting.")
