"""The one way in which a tool runs git."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from safemcp import Call, CommandResult, Sandbox, ToolError
from safemcp_git.boundary import failed_writes, hook_lookup, installed_git, locks, overrides
from safemcp_git.boundary.access import (
    NETWORK,
    READ,
    Access,
    Programs,
    WorkTree,
    command_index,
    is_query,
    require_declared,
)
from safemcp_git.boundary.collecting import MAX_COMPLAINT, collect
from safemcp_git.boundary.options import Options
from safemcp_git.boundary.served import ServedRepository
from safemcp_git.text.spelling import decode

_MAX_KEPT = 64 << 20
_GRACE = 2  # seconds that a cancelled write gets to finish, which is better than stopping half-way
# Where git's complaints name a file: in quotes, or alone on an indented line.
_NAMED = re.compile(r"""(?=(?:^|\W)'(.+?)'(?:\W|$))|"(.+?)"|^\t(.+)""")
_BLOCKED = re.compile(rb"^(?:error|fatal): cannot (?:exec|run) ", re.M)
_NOT_RUN = (
    "Git needed a program that the configuration names, and none is run. Use git yourself for this. "
    "For hooks, filters and merge drivers, the operator can start the server with --allow-hooks."
)
# These look for no repository, and would take the pins for the place of the new one.
_MAKING = ("init", "clone")
# Any command that writes can set these off.
_HOOKS_OF_ANY_WRITE = ("reference-transaction", "post-index-change")


@dataclass(frozen=True)
class _Process:
    """What to start, and how much of its output to keep."""

    argv: Sequence[str]
    stdin: bytes = b""
    env: Mapping[str, str] | None = None
    settings: Mapping[str, str] | None = None
    limit: int | None = None
    max_line: int | None = None
    pinned: bool = True


class Git:
    """Git, for one tool call. Unless the tool `writes`, every command runs in the reader's sandbox."""

    def __init__(self, served: ServedRepository, call: Call, options: Options, *, writes: bool) -> None:
        self._served = served
        self._sandboxes = served.sandboxes
        self._call = call
        self._options = options
        self._writes = writes

    async def run(
        self,
        argv: Sequence[str],
        *,
        access: Access,
        programs: Programs | None = None,
        ok: Collection[int] | None = (0,),
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        settings: Mapping[str, str] | None = None,
        limit: int | None = None,
        max_line: int | None = None,
        retry: bool = True,
    ) -> CommandResult:
        """Run `git *argv` at the top of the work tree. No hook, filter or driver runs without `programs`.

        An exit code that is not in `ok` raises, with git's own words. With `ok=None` the caller judges the result,
        and can quote `words`. A write that failed raises Interrupted either way.

        `settings` outrank the repository's, and are on no command line.

        `limit` bytes of stdout are kept from the start; if there are more, git is stopped and `truncated` is set.
        What a line has beyond `max_line` bytes is dropped as it arrives, and does not count.

        A command that met a lock is run again. One that may by then have done a part of its work needs `retry` off.
        """
        require_declared(argv, access, self._call)
        command = argv[command_index(argv)]
        whole_argv = [installed_git.program().path, *overrides.without_diff_programs(argv)]
        process = _Process(whole_argv, stdin, env, settings, limit, max_line, pinned=command not in _MAKING)
        if access is READ and is_query(argv) and not (programs or env):  # `env` may name a file of the writer's
            sandbox = self._sandboxes.reader  # which starts a command several times as fast
        else:
            sandbox = await self._sandbox_for(access, programs)
        if self._options.undo and isinstance(access, WorkTree):
            self._require_write()
            await access.checked.announce()
        if sandbox is self._sandboxes.reader:
            result = await self._run_reading(process)
        else:
            may_change = access is not READ or sandbox is self._sandboxes.hooks
            result = await self._run_writing(sandbox, process, command, may_change=may_change, retry=retry)
        return result if ok is None else self._judged(sandbox, command, result, ok)

    async def text(self, *argv: str) -> str:
        """What a command that only reads prints, without the last line break."""
        result = await self.run(argv, access=READ)
        return decode(result.stdout).removesuffix("\n")

    async def run_into(self, argv: Sequence[str], output: int, complaints: int) -> bool:
        """Whether a command that only reads succeeded. Its output, of any size, goes to these descriptors."""
        require_declared(argv, READ, self._call)
        reader = self._sandboxes.reader
        process = _Process([installed_git.program().path, *argv])
        environment = await self._environment(reader, process)
        stdio = (complaints, output, complaints)  # it reads nothing
        job = reader.start(process.argv, cwd=self._served.layout.root, env=environment, stdio=stdio)
        return self._in_time(await collect(job, 0, max_line=None, stop_early=False, grace=0)).exit_code == 0

    async def run_hook(self, argv: Sequence[str], *, stdin: bytes) -> CommandResult:
        """Run a hook without git, whatever its exit code. It needs --allow-hooks."""
        sandbox = self._sandboxes.hooks
        assert sandbox and self._writes
        process = _Process(argv, stdin)
        environment = await self._environment(sandbox, process)
        self._require_write()
        return await self._run_once(sandbox, process, environment)

    async def needs_programs(self, hooks: Collection[str] = ()) -> bool:
        """Whether the operator allows programs, and the repository has a filter, a driver or one of `hooks` to run."""
        if not self._options.allow_hooks:
            return False
        settings = await self._served.current_settings(self._call)
        if settings.filters or settings.names_merge_driver:
            return True
        return any(hook_lookup.for_event(self._served, settings, event) for event in (*hooks, *_HOOKS_OF_ANY_WRITE))

    def words(self, result: CommandResult) -> str:
        """Git's complaints, without progress and without hints that name commands the caller does not have."""
        said = (line.rpartition("\r")[2].removeprefix("\x1b[K") for line in self._complaint(result).split("\n"))
        kept = [line for line in said if line and not line.startswith("hint:")]
        kept += [denial.message for denial in result.denials]
        if result.exit_code and not kept:
            return f"Git failed with exit code {result.exit_code}."
        return "\n".join(kept)

    async def _sandbox_for(self, access: Access, programs: Programs | None) -> Sandbox:
        sandboxes = self._sandboxes
        if not self._writes or not sandboxes.writer:
            return sandboxes.reader
        if access is NETWORK:
            assert sandboxes.network  # no remote can be chosen without it
            return sandboxes.network
        if sandboxes.hooks and programs and (programs.always or await self.needs_programs(programs.hooks)):
            return sandboxes.hooks
        return sandboxes.writer

    async def _environment(self, sandbox: Sandbox, process: _Process) -> dict[str, str]:
        served = self._served
        current = await served.current_settings(self._call)
        off = hook_lookup.outside_switched_off(served, current) if sandbox is self._sandboxes.hooks else current.off
        return {
            **served.environment({**off, **(process.settings or {})}),
            **(served.layout.pins(bare=current.bare) if process.pinned else {}),
            **(process.env or {}),
        }

    async def _run_reading(self, process: _Process) -> CommandResult:
        reader = self._sandboxes.reader
        result = await self._run_once(reader, process, await self._environment(reader, process))
        if _BLOCKED.search(result.stderr):
            # The kernel stopped a program of a submodule that is new to us. Once it is known, it is switched off.
            await self._served.current_settings(self._call, afresh=True)
            result = await self._run_once(reader, process, await self._environment(reader, process))
        return result

    async def _run_writing(
        self, sandbox: Sandbox, process: _Process, command: str, *, may_change: bool, retry: bool
    ) -> CommandResult:
        layout = self._served.layout
        environment = await self._environment(sandbox, process)
        patience = locks.Patience()
        while True:
            if may_change:
                self._require_write()
            result = await self._run_once(sandbox, process, environment)
            failed_writes.require_written(layout, command, result)
            lock = locks.met(layout, command, result)
            if not lock or not retry:
                return result
            await patience.pause(lock)

    def _require_write(self) -> None:
        """This records the write. A call that fails before it is known to have changed nothing."""
        self._call.require("write", self._served.layout.root)

    async def _run_once(self, sandbox: Sandbox, process: _Process, environment: Mapping[str, str]) -> CommandResult:
        kept = _MAX_KEPT if process.limit is None else process.limit
        try:
            job = sandbox.start(
                process.argv,
                cwd=self._served.layout.root,
                stdin=process.stdin,
                env=environment,
                # The sandbox keeps the head and tail of two streams, and the head of stdout must be whole.
                max_output=4 * kept + MAX_COMPLAINT,
            )
        except ValueError:
            raise ToolError("An argument holds a NUL or an invalid character. Remove it.") from None
        reads = sandbox is self._sandboxes.reader
        stop_early = reads or process.limit is not None
        grace = 0 if reads else _GRACE
        result = await collect(job, kept, max_line=process.max_line, stop_early=stop_early, grace=grace)
        self._in_time(result)
        if result.truncated and process.limit is None:
            raise ToolError(f"Git's output is over {_MAX_KEPT >> 20} MiB. Ask for less, with a path or a range.")
        return result

    def _in_time(self, result: CommandResult) -> CommandResult:
        if result.timed_out:
            raise ToolError(f"Git was stopped after {self._options.timeout:g} s. The operator can raise --timeout.")
        return result

    def _judged(self, sandbox: Sandbox, command: str, result: CommandResult, ok: Collection[int]) -> CommandResult:
        blocked = sandbox is not self._sandboxes.hooks and _BLOCKED.search(result.stderr)
        if not blocked:
            if result.truncated:  # we stopped it
                return dataclasses.replace(result, exit_code=0)
            if result.exit_code in ok:
                return result
        lines = [f"git {command} failed (exit code {result.exit_code}):", self._complaint(result).strip()]
        if blocked:
            lines.append(_NOT_RUN)
        lines += [denial.message for denial in result.denials]
        raise ToolError("\n".join(line for line in lines if line))

    def _complaint(self, result: CommandResult) -> str:
        """Git's stderr, less the lines that name a concealed file. Stdout lists files freely, so is never quoted."""
        lines = decode(result.stderr).split("\n")
        return "\n".join("(a line about a hidden or denied file)" if self._tells(line) else line for line in lines)

    def _tells(self, line: str) -> bool:
        names = (name for found in _NAMED.findall(line[:4096]) for name in found if name)
        return any(self._served.conceals(self._call, name) for name in names if ".." not in name.split("/"))
