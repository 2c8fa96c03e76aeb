"""`safemcp check`: does a server let an effect cross its boundary?"""

import argparse
import fnmatch
import os
import shutil
import signal
import sys
from contextlib import closing
from pathlib import Path

from safemcp.check import _report
from safemcp.check._client import Trouble
from safemcp.check._corpus import Profile, load_corpus, load_profile, read_text
from safemcp.check._draft import draft
from safemcp.check._runner import Result, Runner
from safemcp.core.errors import PolicyError, SafeMCPError

_ERASE_LINE = "\x1b[K"


def _parse(prog: str, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog=prog,
        usage="%(prog)s --profile filesystem|git|shell|FILE [FLAG ...] -- COMMAND ... {root}",
        description="Start a server on a scratch world, call its tools, and see whether any effect crosses the "
        "boundary. Exits 0 for a pass, 1 for failures, and 2 if it could not judge.",
    )
    add = parser.add_argument
    add("--profile", help="which tools do what: filesystem, git, shell or a TOML file")
    add("--init", action="store_true", help="print a draft profile for the server, and call no tool")
    add("--format", choices=_report.FORMATS, default="text")
    add("--baseline", metavar="FILE", help="ids of known failures, one on each line")
    add("--write-baseline", metavar="FILE", help="write this run's failures there, and treat them as known")
    add("--only", action="append", metavar="GLOB", help="run only the ids that match; repeatable")
    add("--timeout", type=float, default=5, metavar="SECONDS", help="for one call (default: 5)")
    add("--start-timeout", type=float, default=20, metavar="SECONDS", help="for the server's start (default: 20)")
    split = argv.index("--") if "--" in argv else len(argv)
    args, command = parser.parse_args(argv[:split]), argv[split + 1 :]
    if not command or not (args.profile or args.init):
        parser.error("give --profile or --init, and the server's command after --")
    if not all(0 < seconds <= 3600 for seconds in (args.timeout, args.start_timeout)):
        parser.error("a timeout must be more than 0 and at most 3600 seconds")
    return args, command


def _progress(done: int, total: int) -> None:
    current = done + 1
    if sys.stderr.isatty():
        line = f"{current}/{total}" if current < total else _ERASE_LINE
        print(f"\r{line}", end="", file=sys.stderr, flush=True)
    elif current % 50 == 0:
        print(f"{current}/{total}", file=sys.stderr, flush=True)


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # `| head` has seen enough, and the exit status is still the verdict
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _baseline(path: str) -> set[str]:
    return {line.partition("#")[0].strip() for line in read_text(path, "baseline").splitlines()} - {""}


def _check(args: argparse.Namespace, command: list[str]) -> tuple[list[Result], list[str]]:
    corpus = load_corpus()
    profile = load_profile(args.profile, corpus)
    if profile.tenants and "{principal}" not in " ".join(command):
        raise PolicyError("bad-profile", "The server is not told who its tenant is.", "Put {principal} in its command.")
    known = _baseline(args.baseline) if args.baseline else set()
    if args.write_baseline and Path(args.write_baseline).exists():
        known |= _baseline(args.write_baseline)

    def wanted(name: str) -> bool:
        if not args.only:
            return True
        return any(fnmatch.fnmatchcase(name, glob) or name.startswith(f"{glob}:") for glob in args.only)

    with closing(Runner(corpus, profile, command, args.timeout, args.start_timeout)) as runner:
        results = runner.run(wanted, _progress)
    if args.write_baseline:
        # What this run did not judge stays as it was.
        known -= {result.id for result in results if result.status == "pass"}
        known |= {result.id for result in results if result.status == "fail"}
        Path(args.write_baseline).write_text("".join(f"{name}\n" for name in ("# safemcp baseline 1", *sorted(known))))
    for result in results:
        result.known = result.status == "fail" and result.id in known
    notes = _notes(results, runner.unmapped, profile, command)
    if mended := [result.id for result in results if result.status == "pass" and result.id in known]:
        notes.append(f"In the baseline, but passing now: {', '.join(mended)}")
    return results, notes


def _notes(results: list[Result], unmapped: list[str], profile: Profile, command: list[str]) -> list[str]:
    """What may be wrong with the way that the check was asked for."""
    given = " ".join((*command, *profile.files.values()))
    notes = []
    if unmapped:
        notes.append(f"Not checked, since the profile does not map them: {', '.join(unmapped)}")
    if not results:
        notes.append("No id matches --only. An id looks like fs.dotdot.file:read_file.")
    if "{root}" not in given and any(result.id.startswith(("fs.", "git.", "shell.")) for result in results):
        notes.append("The command has no {root}, so the server was not told where its boundary is.")
    a_control_failed = any(result.id.startswith("fs.") and "control failed" in result.detail for result in results)
    if a_control_failed and not profile.relative:
        notes.append("If the tools take paths relative to the root, put `relative = true` in the profile.")
    return notes


def _print_draft(args: argparse.Namespace, command: list[str]) -> None:
    corpus = load_corpus()
    # A git server may not start without a repository.
    profile = load_profile(args.profile or ("git" if shutil.which("git") else "filesystem"), corpus)
    try:
        with closing(Runner(corpus, profile, command, args.timeout, args.start_timeout)) as runner:
            _print(draft(runner.client(), corpus))
    except (Trouble, OSError) as trouble:
        raise SafeMCPError("no-server", f"No profile: {trouble}.", "Check the command.") from None


def run(prog: str, argv: list[str]) -> int:
    args, command = _parse(prog, argv)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the server and the world are cleared away
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    if args.init:
        _print_draft(args, command)
        return 0
    try:
        results, notes = _check(args, command)
    except (SafeMCPError, OSError) as error:
        results, notes = [Result("check.start", "inconclusive", [], detail=str(error).replace("\n", " "))], []
    _print(_report.FORMATS[args.format](results, notes))
    return _report.status(results)
