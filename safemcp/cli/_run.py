"""`safemcp run`: any program in the command sandbox, with its stdio, signals and exit status passed through.

Its stdout may be an MCP stream, so everything of our own goes to stderr.
"""

import argparse
import dataclasses
import hashlib
import itertools
import json
import os
import queue
import re
import shlex
import signal
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from safemcp import __version__
from safemcp.config.policy import Policy
from safemcp.config.state import cache_directory, guarding_homes
from safemcp.core.errors import SafeMCPError
from safemcp.core.fs.anchors import Anchors
from safemcp.core.fs.resolver import Resolver
from safemcp.core.linux.syscalls import require_linux
from safemcp.core.policy.paths import within
from safemcp.core.policy.policy import Commands
from safemcp.core.policy.principals import DEFAULT_PRINCIPAL
from safemcp.core.sandbox.client import LauncherClient
from safemcp.core.sandbox.job import Job
from safemcp.core.sandbox.sandbox import Sandbox, ScopedSandbox
from safemcp.core.scope import Scope
from safemcp.core.text import printable
from safemcp.home.prepare import Home
from safemcp.records.requests import guarding_requests
from safemcp.records.undo.journal import Journal, guarding_journals
from safemcp.records.undo.recording import Recording
from safemcp.server._command_line import CommandLine
from safemcp.wrap.session import Session

_TIMED_OUT, _OUR_FAILURE = 124, 125  # as timeout(1) has them
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGWINCH", "SIGTSTP")
_REPORT_EVERY = 0.2
_MAX_CAPTURED = 1 << 20  # of our own probes: the command's output is passed through
# What follows one of these is a module, a script or a target, even if a directory has that name too.
_FOLLOWED_BY_A_NAME = ("-m", "run", "make", "just", "task", "npx", "uvx", "yarn", "pnpm")
_RELATIVE_DATABASE = re.compile(r"\b(?:sqlite|duckdb)[\w+]*:///([^/?][^?]*)")  # an absolute path has a fourth slash
_SEPARATORS = re.compile(r"""[\s=,:;'"<>|&()]+|^-[A-Za-z]""")
# Opening tells the truth in both columns: without namespaces, a path that cannot be read still exists.
_LIST_UNREADABLE = 'for path; do (exec <"$path") 2>/dev/null || printf "%s\\0" "$path"; done'


def _say(text: str) -> None:
    with suppress(OSError):  # a client that does not read stderr is no reason to end its server
        os.write(2, f"safemcp run: {text}\n".encode(errors="backslashreplace"))


class _RunLine(CommandLine):
    """A server runs for as long as its client does, so the usual default for a time limit does not apply."""

    def _file(self, path: str | None) -> Policy:
        if path is None:
            return Policy(commands=Commands(timeout=None))
        from safemcp.config.policy_file import load  # slow to import

        return load(path, Policy, default_timeout=False)

    def format_help(self) -> str:
        for action in self._actions:
            if action.dest in ("max_output", "http", "ask_for_access"):  # known only so as to be refused with a reason
                action.help = argparse.SUPPRESS
            elif action.dest == "audit_log":
                action.help = f"with --mcp, {action.help}"
            elif action.dest == "timeout":
                action.help = "the longest that the command may take (default: the policy file's, or no limit)"
        return super().format_help()


class Invocation(NamedTuple):
    policy: Policy
    command: list[str]
    principal: str
    mcp: bool
    pin: str | None
    audit_log: str | None


def parse_command_line(prog: str, argv: list[str]) -> Invocation:
    about = (
        "Run a program so that it reaches only the system's programs, the directories and hosts given, and a private "
        "HOME that persists."
    )
    line = _RunLine(prog, about, version=__version__, commands=True)
    line.usage = "%(prog)s [DIR ...] [FLAG ...] -- COMMAND [ARGUMENT ...]"
    line.set_defaults(max_output=None, grants_files=True)
    mcp = "the command is an MCP server on stdio: read its messages, and apply the policy's rules by tool"
    line.add_argument("--mcp", action="store_true", help=mcp)
    pin = "record its tools there on first use, and withhold any that is new or changed; implies --mcp"
    line.add_argument("--pin", metavar="FILE", help=pin)
    if "--" not in argv[:-1]:
        if {"-h", "--help", "--version"} & set(argv):
            line.parse_known_args(argv)
        line.error("put the command after --")
    split = argv.index("--")
    args, command = line.parse_intermixed_args(argv[:split]), argv[split + 1 :]
    if args.max_output is not None:
        line.error("--max-output does not apply: output is passed through whole")
    if args.http:
        line.error("--http is for safemcp's own servers. To reach a program that serves HTTP, use --publish PORT")
    if "" in (args.pin, args.audit_log):
        line.error("--pin and --audit-log each need a file's name")
    is_relayed = args.mcp or args.pin is not None
    if args.audit_log and not is_relayed:
        line.error("--audit-log needs --mcp, without which this cannot see a program's calls")
    if args.ask_for_access:
        line.error("--ask is for safemcp's own servers: this cannot add a tool to a program")
    policy = _policy(line, args)
    if not is_relayed and (policy.tools is not None or any(rule.tools for rule in policy.rules)):
        _say("without --mcp, the policy's `tools` and its rules for named tools do not apply.")
        policy = policy.for_no_tool()
    if not is_relayed and policy.max_rate:
        _say("without --mcp, the policy's `max_rate` does not apply.")
    return Invocation(policy, command, args.principal or DEFAULT_PRINCIPAL, is_relayed, args.pin, args.audit_log)


def _policy(line: _RunLine, args: argparse.Namespace) -> Policy:
    if args.directories or args.write or args.read_only or args.policy:
        return line.policy(args)
    _say("no directory was given, so the command can use only its private HOME and /tmp.")
    # A server must be given a directory, so the flags are read with a stand-in that is then taken away.
    stand_in = argparse.Namespace(**vars(args) | {"read_only": [os.path.dirname(__file__)]})
    return dataclasses.replace(line.policy(stand_in), read=())


def _persistent_home(policy: Policy, command: list[str], principal: str) -> str | None:
    """One for each command and set of grants, so that what one server leaves there never runs with another's."""
    path = cache_directory()
    reach = [policy.read, policy.write, policy.deny, policy.unprotect, policy.host_patterns]
    key = json.dumps([command, *reach] if principal == DEFAULT_PRINCIPAL else [command, *reach, principal])
    name = re.sub(r"\W", "_", os.path.basename(command[0]), flags=re.ASCII)[:32]
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        for part in ("safemcp", "run", f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"):
            with suppress(FileExistsError):
                os.mkdir(path := os.path.join(path, part), 0o700)
            # A command that was granted the cache could leave a link here, and so be handed its target next time.
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                raise SafeMCPError("sandbox-failed", f"{printable(path)} is not a plain directory.", "Remove it.")
    except OSError as error:
        _say(f"HOME will not persist: {error}. Set XDG_CACHE_HOME to a writable directory.")
        return None
    return path


class _RunSandbox(ScopedSandbox):
    """With a journal, what each of its commands changes is one change in it."""

    def __init__(self, home: Home[Policy], journal: Journal | None, program: str, session: Session | None) -> None:
        scope = Scope.of(home.policy, files=True)
        resolver = Resolver(Anchors(scope.rules), scope)
        if journal:
            journal.create()
            recording = Recording(journal, resolver, f"safemcp run {os.path.basename(program)}")
            resolver = Resolver(resolver.anchors, scope.for_call(recording.hear, lifetime=recording))
        launcher = LauncherClient(scope, tools=[program], narrowing=session is not None)
        if session:
            resolver = Resolver(resolver.anchors, session.scope(resolver.scope, launcher))
        super().__init__(launcher, resolver, _MAX_CAPTURED)
        home.furnish(launcher.home)
        self.warnings = (*self.warnings, *home.warnings)

    def close(self) -> None:
        Sandbox.close(self)


def _open_sandbox(policy: Policy, command: list[str], principal: str, session: Session | None) -> Sandbox:
    commands = policy.commands
    default = None if commands.home or commands.keep_home else _persistent_home(policy, command, principal)
    commands = dataclasses.replace(commands, carry_settings=commands.carry_settings is not False)
    policy = dataclasses.replace(policy, commands=commands)
    policy = guarding_requests(guarding_homes(guarding_journals(policy)))
    if session:
        policy = session.sealing(policy)
    journal = Journal(principal) if policy.undo and policy.write else None
    return _RunSandbox(Home(policy, principal, default), journal, command[0], session)


def _granted(sandbox: Sandbox, path: str) -> bool:
    return any(within(os.path.realpath(path), directory) for directory in sandbox.directories)


def _named_paths(words: Sequence[str]) -> Iterator[str]:
    """What could be a path: a word, a flag's or variable's value, or a part of a list or script that has a slash."""
    for before, word in itertools.pairwise(words):
        if os.path.basename(before) not in _FOLLOWED_BY_A_NAME:
            yield word.partition("=")[2] if "=" in word else word
        yield from (part for part in _SEPARATORS.split(word) if "/" in part)
        yield from _RELATIVE_DATABASE.findall(word)


def _refuse_relative_paths(sandbox: Sandbox, words: Sequence[str]) -> None:
    """For a command that will start in the first grant, where a path that was typed from here means another file."""
    for name in _named_paths(words):
        if not name or os.path.isabs(name) or not _granted(sandbox, name):
            continue
        first = sandbox.directories[0] if os.path.isdir(sandbox.directories[0]) else sandbox.environment["HOME"]
        from_there = os.path.join(first, name)
        if os.path.realpath(from_there) == os.path.realpath(name):
            continue
        if os.path.lexists(from_there) and not os.path.lexists(name):  # it was typed for the first grant
            continue
        reason = (
            f"{name} is relative, and would change its meaning: the working directory is outside the grants, so the "
            f"command starts in {first}."
        )
        remedy = f"Give its full path, {os.path.abspath(name)}."
        if first == sandbox.directories[0]:
            remedy += f" If it is no path, start in {first}."
        raise SafeMCPError("relative-path", reason, remedy)


def _warn_of_arguments(sandbox: Sandbox, arguments: Sequence[str], moved: bool) -> None:
    """The program would only say that a file is missing, although the user can see it."""
    outside = []
    for word in arguments:
        name = word.partition("=")[2] if word.startswith("-") else word
        if not (os.path.isfile(name) or os.path.isdir(name)):
            continue
        if moved and any(os.path.exists(os.path.join(top, name)) for top in sandbox.directories[:1] if name[0] != "/"):
            continue
        if not _granted(sandbox, name):
            outside.append(os.path.abspath(name))
    if outside:
        unreadable = sandbox.run(["/bin/sh", "-c", _LIST_UNREADABLE, "sh", *dict.fromkeys(outside)]).stdout
        for path in map(os.fsdecode, unreadable.split(b"\0")[:-1]):
            real = os.path.realpath(path)
            flag = shlex.quote(printable(real if os.path.isdir(real) else os.path.dirname(real)))
            _say(f"{printable(path)} is outside the grants. Allow it with --read-only {flag}, or with --write.")


class _Signals:
    """Forwards from a thread, because a handler may interrupt code that holds the job's lock."""

    def __init__(self) -> None:
        self.seen: set[int] = set()
        self._queue: queue.SimpleQueue[int] = queue.SimpleQueue()
        for name in _FORWARDED:
            if signal.getsignal(number := signal.Signals[name]) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda caught, _: self._queue.put(caught))

    def forward_to(self, job: Job) -> None:
        threading.Thread(target=self._forward, args=[job], daemon=True).start()

    def _forward(self, job: Job) -> None:
        while number := self._queue.get():
            if number == signal.SIGTSTP:  # Ctrl-Z. In a session of its own, the command would ignore this one.
                job.signal(signal.SIGSTOP)
                signal.raise_signal(signal.SIGSTOP)
                job.signal(signal.SIGCONT)
            else:
                self.seen.add(number)
                job.signal(number)


def _supervise(sandbox: Sandbox, command: list[str], session: Session | None) -> int:
    """The command's exit code, or the negated signal that ended it."""
    for warning in sandbox.warnings:
        _say(warning)
    cwd = None
    with suppress(FileNotFoundError):
        if _granted(sandbox, "."):
            cwd = os.getcwd()
        else:
            variables = [entry for entry in sandbox.policy.commands.env if "=" in entry]
            _refuse_relative_paths(sandbox, [*command, *variables])
    _warn_of_arguments(sandbox, command[1:], moved=cwd is None)
    signals = _Signals()
    if session:
        job = session.start(lambda stdio: sandbox.start(command, cwd=cwd, stdio=stdio))
    else:
        job = sandbox.start(command, cwd=cwd, stdio=(0, 1, 2))
    signals.forward_to(job)
    with open(os.devnull, "r+b") as nothing:  # let go, so that the client notices when the command closes them
        for fd in (0, 1):
            os.dup2(nothing.fileno(), fd)
    while True:
        job.wait(_REPORT_EVERY)
        result = job.read()
        for denial in result.denials:
            times = f" ({denial.times} times)" if denial.times > 1 else ""
            _say(printable(f"{denial.kind}: {denial.target}{times}: {denial.message}"))
        if result.exit_code is not None and session and not session.finish():
            return _OUR_FAILURE
        if result.timed_out:
            _say(f"stopped after {sandbox.policy.commands.timeout} seconds. --timeout sets that limit.")
            return _TIMED_OUT
        if result.exit_code is not None:
            return 128 - result.exit_code if result.exit_code - 128 in signals.seen else result.exit_code


def run(prog: str, argv: list[str]) -> int:
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a descriptor of ours would be passed on as stdio
        os.set_inheritable(fd, True)
    os.close(fd)
    try:
        policy, command, principal, is_relayed, pin, audit_log = parse_command_line(prog, argv)
        require_linux()
        if os.sep in command[0] and os.path.exists(command[0]):
            command[0] = os.path.abspath(command[0])
        session = Session(command[0], principal, pin, audit_log, _say) if is_relayed else None
        with _open_sandbox(policy, command, principal, session) as sandbox:
            status = _supervise(sandbox, command, session)
    except SystemExit as stop:  # from the parser, which has said why
        return _OUR_FAILURE if stop.code else 0
    except (SafeMCPError, OSError, ValueError) as error:
        _say(str(error))
        return _OUR_FAILURE
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status
