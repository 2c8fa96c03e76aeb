"""The five tools. Each is `async` and only ever waits, so any number of commands run side by side."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from mcp_types import CallToolResult, ToolAnnotations
from pydantic import BaseModel, Field

from safemcp import Call, SafeServer, Sandbox, ToolError
from safemcp_shell._description import default_timeout, describe
from safemcp_shell._hints import Denial, Hints
from safemcp_shell._jobs import Entry, Jobs
from safemcp_shell._programs import argv_for
from safemcp_shell._results import Output, Reader, checked_encoding, encode_input, present, room_for_output

_EFFECTS = ("execute", "connect", "read", "write")
_YEAR = 365 * 24 * 3600
_NO_PAGER = {"PAGER": "cat", "GIT_PAGER": "cat"}  # on a terminal, one would wait for a key
# Without a terminal, vi would wait until the timeout. With this, git keeps its message, or says that it has none.
_NO_EDITOR = {"EDITOR": "true"}
# What programs assume if it is unset. bash would then look the user up, which takes two trapped connections.
_SHELL = {"SHELL": "/bin/sh"}
_RAW_ROOM = 256 << 10  # most of what goes to a terminal may be escape codes and redrawn lines
_LONGEST_TYPED_LINE = 4095  # bytes that Linux keeps of a line, unless the program reads key by key

Command = Annotated[str | list[str], Field(description="A line for bash, or a program and its arguments")]
Directory = Annotated[str | None, Field(description="Where to run: absolute, or relative to the default directory")]
Timeout = Annotated[float | None, Field(gt=0, le=_YEAR, description="Seconds after which it is stopped")]
Encoding = Annotated[str | None, Field(description="Of its input and output, if that is not UTF-8")]
Tty = Annotated[bool, Field(description="Give it a terminal, for REPLs and prompts. All output is then stdout")]
Handle = Annotated[str, Field(description="From start_command")]


class Started(BaseModel):
    handle: str


def _output_schema() -> dict[str, object]:
    """Without references, which several clients cannot follow."""
    schema = Output.model_json_schema()
    schema["properties"]["denials"]["items"] = schema.pop("$defs")["Denial"]
    return schema


def _reader(call: Call, cwd: str | None, seconds: float, remedy: str, encoding: str, *, tty: bool) -> Reader:
    timeout = Denial.of("limit", "timeout", f"Stopped after {seconds:g} seconds. {remedy}")
    return Reader(Hints(call.sandbox, call.files, cwd), call.max_output, timeout, encoding, tty=tty)


def _checked_cwd(cwd: str | None) -> str | None:
    if cwd and "\0" in cwd:
        raise ToolError("cwd cannot hold a NUL character.")
    return cwd or None


def register(server: SafeServer, programs: Mapping[str, str]) -> None:
    jobs = Jobs()
    schema = _output_schema()
    room = room_for_output(server.limits.max_output)
    # All principals get the same annotations, so this hint errs towards caution.
    policy = server.policy
    online = policy.has_any_hosts
    online |= policy.ask
    acts = ToolAnnotations(read_only_hint=False, destructive_hint=True, open_world_hint=online)

    def description(sandbox: Sandbox) -> str:
        return describe(sandbox, programs, compact=server.compact)

    def options(sandbox: Sandbox, *, tty: bool) -> dict[str, Any]:
        if tty:
            return {"tty": True, "env": _NO_PAGER, "max_output": max(room, _RAW_ROOM)}
        unset = {name: value for name, value in (_NO_EDITOR | _SHELL).items() if name not in sandbox.environment}
        return {"env": unset, "max_output": room}

    @server.tool(effects=_EFFECTS, description=description, annotations=acts, output_schema=schema)
    async def run_command(
        call: Call,
        sandbox: Sandbox,
        command: Command,
        cwd: Directory = None,
        stdin: Annotated[str | None, Field(description="All of its input")] = None,
        timeout: Timeout = None,
        encoding: Encoding = None,
        tty: Tty = False,
    ) -> CallToolResult:
        argv = argv_for(command, programs)
        cwd = _checked_cwd(cwd)
        encoding = checked_encoding(encoding)
        data = encode_input(stdin, encoding, tty=tty) if stdin else b""
        seconds = timeout or default_timeout(sandbox)
        most = sandbox.policy.commands.timeout or math.inf
        longer = "Use start_command for long work, or the operator can raise --timeout."
        if seconds > most:
            raise ToolError(f"The timeout is in seconds, and may be at most {most:g}. {longer}")
        result = await sandbox.arun(argv, cwd=cwd, stdin=data, timeout=seconds, **options(sandbox, tty=tty))
        remedy = "Pass a longer timeout, or use start_command." if seconds < most else longer
        output = _reader(call, cwd, seconds, remedy, encoding, tty=tty).take(result)
        return present(output, call.max_output)

    @server.tool(effects=_EFFECTS, annotations=acts)
    async def start_command(
        call: Call,
        sandbox: Sandbox,
        command: Command,
        cwd: Directory = None,
        timeout: Timeout = None,
        encoding: Encoding = None,
        tty: Tty = False,
    ) -> Started:
        """Start a long or interactive command, under the same rules as run_command, and return a handle at once.

        It has no time limit unless you give one. Use the handle with read_output, send_input and stop_command.
        """
        argv = argv_for(command, programs)
        cwd = _checked_cwd(cwd)
        seconds = timeout or math.inf
        codec = checked_encoding(encoding)

        def start() -> Entry:
            job = sandbox.start(argv, cwd=cwd, timeout=seconds, **options(sandbox, tty=tty))
            return Entry(job, _reader(call, cwd, seconds, "Pass a longer timeout, or none.", codec, tty=tty))

        return Started(handle=jobs.add(start))

    @server.tool(annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False), output_schema=schema)
    async def read_output(
        call: Call,
        handle: Handle,
        wait: Annotated[float, Field(ge=0, le=3600, description="The most seconds to wait")] = 0,
        until: Annotated[
            Literal["end", "output"], Field(description="Wait for its end, or for any new output")
        ] = "end",
    ) -> CallToolResult:
        """What a started command has printed since the last read, and its exit code once it has ended."""
        entry = jobs.get(handle)
        if until == "output":
            return present(await entry.read_when_new(wait), call.max_output)
        if wait:
            await entry.job.await_end(wait)
        return present(entry.read(), call.max_output)

    @server.tool(annotations=acts)
    async def send_input(
        handle: Handle,
        text: Annotated[str, Field(description="Sent as it is: end a line with a newline")] = "",
        close: Annotated[bool, Field(description="Then close its input")] = False,
    ) -> str:
        """Write to a started command's input. With tty it is typed: \\u0003 is Ctrl-C, and \\u0004 is Ctrl-D."""
        entry = jobs.get(handle)
        job = entry.job
        tty = entry.reader.terminal is not None
        data = encode_input(text, entry.reader.encoding, tty=tty)
        try:
            job.send(data, close=close)
        except BrokenPipeError:
            why = "its input is closed" if job.running else "it has ended"
            raise ToolError(f"Nothing was sent: {why}. read_output has what it printed.") from None
        except BlockingIOError as error:
            raise ToolError(f"Nothing was sent. {error.strerror}. Send less, or let the command catch up.") from None
        sent = f"Sent {len(data)} bytes{', and closed its input' if close else ''}."
        if tty and max(map(len, data.split(b"\r"))) > _LONGEST_TYPED_LINE:
            return (
                f"{sent} A terminal may drop what is past {_LONGEST_TYPED_LINE} bytes in a line: use a file for that."
            )
        return sent

    @server.tool(annotations=acts, output_schema=schema)
    async def stop_command(call: Call, handle: Handle) -> CallToolResult:
        """End a started command and everything that it started, and return its unread output."""
        entry = jobs.get(handle)
        entry.job.stop()
        await entry.job.await_end(10)
        return present(entry.read(), call.max_output)
