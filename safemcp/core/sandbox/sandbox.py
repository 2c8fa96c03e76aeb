"""`Sandbox`: from a caller's command to an order that the scope allows."""

import asyncio
import errno
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, TypedDict, Unpack

import anyio

from safemcp.core.errors import ConfinementError
from safemcp.core.fs.anchors import Anchors
from safemcp.core.fs.resolver import Resolver
from safemcp.core.fs.root import ScopedRoot
from safemcp.core.linux.syscalls import require_linux
from safemcp.core.policy.paths import StrPath
from safemcp.core.policy.policy import Policy
from safemcp.core.process.messages import Order
from safemcp.core.sandbox.client import LauncherClient
from safemcp.core.sandbox.job import CommandResult, Job
from safemcp.core.scope import Scope

_STOPPING_SECONDS = 5  # that a cancelled `arun` waits for its command to end


class Options(TypedDict, total=False):
    cwd: StrPath | None
    timeout: float | None
    env: Mapping[str, str] | None
    max_output: int | None
    read_only: bool
    tty: bool


class Sandbox:
    """Runs commands that can reach only the system's programs, the policy's grants and the policy's hosts.

    Make it before calling `confine`: it starts a launcher that keeps the policy, and goes on working afterwards.

    Args:
        policy: The grants, hosts and `commands` settings.
        max_output: The bytes of stdout and stderr, together, that one result keeps.
        home: A directory to keep as the commands' HOME. By default it is private, and removed on closing.
        tools: Programs whose installations are made readable, as those on PATH are.

    Attributes:
        namespaces: Whether commands get their own mounts, network and processes.
        broker: Whether the write broker judges what commands do to files.
        shared_loopback: Whether commands can reach each other's listeners, and allowed hosts with no proxy variable.
        environment: The variables that commands get.
        warnings: Lines for stderr about protection that is weaker than usual.
    """

    def __init__(
        self, policy: Policy, *, max_output: int = 1 << 20, home: StrPath | None = None, tools: Iterable[str] = ()
    ) -> None:
        require_linux()
        scope = Scope.of(policy.for_no_tool(), files=True)
        anchors = Anchors(scope.rules)
        try:
            launcher = LauncherClient(scope, home=os.fspath(home) if home else None, tools=tools)
        except BaseException:
            anchors.close()
            raise
        self._attach(launcher, Resolver(anchors, scope), max_output)

    def _attach(self, launcher: LauncherClient, resolver: Resolver, max_output: int) -> None:
        self._launcher = launcher
        self._resolver = resolver
        self._max_output = max_output
        self.policy = launcher.policy
        self.namespaces = launcher.runtime.namespaces
        self.broker = launcher.has_broker
        self.shared_loopback = launcher.runtime.traps_connections
        self.environment: Mapping[str, str] = launcher.environment
        self.warnings = launcher.warnings

    @property
    def directories(self) -> tuple[str, ...]:
        """The granted directories, in order."""
        return self._resolver.rules.directories

    def close(self) -> None:
        """Stop every command, and remove the private directories."""
        self._launcher.close()
        self._resolver.anchors.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def run(self, argv: Sequence[StrPath], *, stdin: bytes = b"", **options: Unpack[Options]) -> CommandResult:
        """Run a command to its end. The options are those of `start`."""
        job = self.start(argv, stdin=stdin, **options)
        try:
            job.wait()
        finally:
            job.stop()
        return job.read()

    async def arun(self, argv: Sequence[StrPath], *, stdin: bytes = b"", **options: Unpack[Options]) -> CommandResult:
        """`run`, for asyncio. Cancelling stops the command, and returns once nothing of it is left."""
        job = self.start(argv, stdin=stdin, **options)
        try:
            await job.await_end()
        except asyncio.CancelledError:
            job.stop()
            with anyio.CancelScope(shield=True):
                await job.await_end(_STOPPING_SECONDS)
            raise
        return job.read()

    def start(
        self,
        argv: Sequence[StrPath],
        *,
        stdin: bytes | None = None,
        stdio: tuple[int, int, int] | None = None,
        cwd: StrPath | None = None,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        max_output: int | None = None,
        read_only: bool = False,
        tty: bool = False,
    ) -> Job:
        """Start a command. No shell is involved.

        Args:
            argv: The program, looked up on PATH, and its arguments.
            stdin: All of its input. None leaves the input open for `Job.send`.
            stdio: Descriptors to give it as 0, 1 and 2. Nothing is captured then.
            cwd: A directory within the grants; by default the first.
            timeout: Seconds, in place of the policy's. `math.inf` is no limit.
            env: More variables.
            max_output: In place of the sandbox's.
            read_only: Make every grant read-only for this command.
            tty: Give it a terminal of its own. All that it prints there comes as stdout, escape codes included.
        """
        if isinstance(argv, str | bytes):
            raise TypeError(f"argv must be a list. For a shell command, use ['bash', '-c', {argv[:60]!r}].")
        words = tuple(os.fspath(word) for word in argv)
        variables = {**self.environment, **({"TERM": "xterm"} if tty else {}), **(env or {})}
        self._validate(words, variables, timeout)

        scope = self._resolver.scope
        scope.require("execute", words[0])  # only the program is recorded: its arguments may hold secrets
        grants = scope.rules.grants if scope.rules.permits("read") else ()
        writes = scope.rules.permits("write") and not read_only
        if cwd is None and not (grants and os.path.isdir(grants[0].path)):
            directory = self.environment["HOME"]
        else:
            directory = self._working_directory("." if cwd is None else cwd)
        order = Order(
            argv=words,
            env=variables | {"PWD": directory},
            cwd=directory,
            timeout=float(timeout or self.policy.commands.timeout or math.inf),
            grants=tuple(dict.fromkeys((grant.path, grant.writable and writes) for grant in grants)),
            hosts=scope.reach.patterns,
            piped=stdio is None,
            announce=scope.record is not None,
            tty=tty,
        )
        return self._launcher.start(order, scope, stdin=stdin, stdio=stdio, max_output=max_output or self._max_output)

    def _validate(self, words: Sequence[str], variables: Mapping[str, str], timeout: float | None) -> None:
        if not words or not words[0]:
            raise ValueError("The command is empty. Name a program.")
        text = " ".join([*words, *variables, *variables.values()])
        if b"\0" in os.fsencode(text):
            raise ValueError("A command or its environment cannot hold a NUL character. Pass such data on stdin.")
        for name in variables:
            if not name or "=" in name:
                raise ValueError(f"{name!r} cannot name a variable. Give a name that is not empty and has no '='.")
        if problem := self._launcher.runtime.unusable(text):
            raise ValueError(problem)
        if timeout is not None and not timeout > 0:
            raise ValueError(f"The timeout is {timeout}. Give a number of seconds above 0.")
        if not self._launcher.close.alive:
            raise ConfinementError("sandbox-failed", "The sandbox is closed.", "Make another.")

    def _working_directory(self, cwd: StrPath) -> str:
        files = ScopedRoot(self._resolver)
        directory = files.resolve(cwd)
        if not files.is_dir(directory):
            code = errno.ENOTDIR if files.exists(directory) else errno.ENOENT
            raise OSError(code, f"{os.strerror(code)} (the working directory)", directory)
        return directory


class ScopedSandbox(Sandbox):
    """A Sandbox on a launcher that is running already, within one call's scope."""

    def __init__(self, launcher: LauncherClient, resolver: Resolver, max_output: int) -> None:
        self._attach(launcher, resolver, max_output)

    def close(self) -> None:
        """The launcher belongs to the server, and outlives a tool's `with` block."""
