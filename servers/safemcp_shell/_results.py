"""A command's bytes as a result: fields for programs, and text for a model."""

import codecs
import signal
from typing import TYPE_CHECKING

from mcp_types import CallToolResult, ContentBlock, TextContent
from pydantic import BaseModel, Field

from safemcp import CommandResult, ToolError
from safemcp_shell._hints import Denial, Hints

if TYPE_CHECKING:
    from safemcp_shell._terminal import Terminal

_RECENT = 8192  # characters at the end of each stream in which a failure's cause is looked for
_LISTED = 10
_MARK = b"\n[... cut ...]\n"
_CUT = "[Output was cut to its head and tail. To see all of it, redirect it to a file and read that in parts.]"
_UNDECODED = "\n[U+FFFD stands for bytes that could not be decoded. If they are text, name its `encoding`.]"


class Output(BaseModel):
    exit_code: int | None = Field(description="128 + N if signal N ended it; null while it runs")
    stdout: str
    stderr: str
    timed_out: bool
    truncated: bool = Field(description="Whether the middle of the output was cut")
    denials: list[Denial] = Field(description="What the sandbox refused or noticed, or probably refused")


def checked_encoding(name: str | None) -> str:
    try:
        codec = codecs.lookup(name or "utf-8").name
        # Some codecs are not for text, and some, such as idna, cannot put a mark in place of a bad byte.
        b"\xff".decode(codec, "replace")
    except (LookupError, ValueError):
        raise ToolError(f"{ascii(name)[:60]} is not a text encoding. Name one such as cp1252 or gbk.") from None
    # Output has no byte order mark to go by, so these two mean what they do on this machine.
    return f"{codec}-le" if codec in ("utf-16", "utf-32") else codec


def encode_input(text: str, encoding: str, *, tty: bool) -> bytes:
    if tty:  # Enter is a carriage return, which is all that some programs take for it
        text = text.replace("\r\n", "\r").replace("\n", "\r")
    try:
        return text.encode(encoding)
    except UnicodeEncodeError as error:
        raise ToolError(f"Nothing was sent: {encoding} has no {text[error.start]!a}. Use another encoding.") from None


def room_for_output(limit: int) -> int:
    """What is left of a result's text after the lines that say how the command went."""
    return limit - min(256, limit // 2)


def _fit(text: str, limit: int) -> str:
    data = text.encode()
    if len(data) <= limit:
        return text
    if limit < len(_MARK):
        return ""
    half = (limit - len(_MARK)) // 2
    return (data[:half] + _MARK + data[len(data) - half :]).decode(errors="ignore")


def _terminal() -> "Terminal":
    from safemcp_shell._terminal import Terminal  # most servers never need one, and are spared its memory

    return Terminal()


class _Stream:
    """Decodes stdout or stderr, read after read. A character that is still arriving waits for the next one."""

    def __init__(self, encoding: str, terminal: "Terminal | None" = None) -> None:
        self.recent = ""
        self._terminal = terminal
        self._decoder = codecs.getincrementaldecoder(encoding)("replace")

    def decode(self, data: bytes, *, final: bool) -> str:
        text = self._decoder.decode(data, final)
        if self._terminal:
            text = self._terminal.render(text)
        self.recent = (self.recent + text)[-_RECENT:]
        return text


class Reader:
    """Turns each read of one command into an `Output`."""

    def __init__(self, hints: Hints, limit: int, timeout: Denial, encoding: str, *, tty: bool) -> None:
        self.encoding = encoding
        self.terminal = _terminal() if tty else None
        self._hints = hints
        self._limit = limit
        self._timeout = timeout
        self._stdout = _Stream(encoding, self.terminal)
        self._stderr = _Stream(encoding)
        self._told: set[str] = set()
        self._ended = False

    def take(self, result: CommandResult) -> Output:
        ended = result.exit_code is not None
        stdout = self._stdout.decode(result.stdout, final=ended)
        stderr = self._stderr.decode(result.stderr, final=ended)
        denials = [Denial.of(*each, each.rule, each.remedy, each.times) for each in result.denials]
        self._told.update(map(_subject, denials))
        if ended and not self._ended:
            self._ended = True
            denials += self._causes_of_failure(result)

        # A byte that is not UTF-8 takes three once it is replaced.
        stdout_size = len(stdout.encode())
        stderr_size = len(stderr.encode())
        swollen = stdout_size + stderr_size > self._limit
        if swollen:
            # Each stream gets half, and what the other does not need.
            for_stderr = min(stderr_size, max(self._limit // 2, self._limit - stdout_size))
            stdout = _fit(stdout, self._limit - for_stderr)
            stderr = _fit(stderr, for_stderr)
        return Output(
            exit_code=result.exit_code,
            stdout=stdout,
            stderr=stderr,
            timed_out=result.timed_out,
            truncated=result.truncated or swollen or bool(self.terminal and self.terminal.cut),
            denials=denials,
        )

    def _causes_of_failure(self, result: CommandResult) -> list[Denial]:
        if result.timed_out:
            return [self._timeout]
        if not result.exit_code:
            return self._hints.explain_success(self._stderr.recent)
        guesses = self._hints.explain(f"{self._stdout.recent}\n{self._stderr.recent}")
        # A guess adds nothing to what the sandbox has said itself.
        return [guess for guess in guesses if _subject(guess) not in self._told]


def _subject(denial: Denial) -> str:
    return denial.target if denial.kind == "file" else denial.kind


def _status(output: Output) -> str:
    if output.exit_code is None:
        return "[Still running]" if output.stdout or output.stderr else "[Still running; no new output]"
    if output.timed_out:
        return f"[Exit code {output.exit_code}, timed out]"
    try:
        ended_by = signal.Signals(output.exit_code - 128)
    except ValueError:
        return f"[Exit code {output.exit_code}]"
    return f"[Exit code {output.exit_code}, {ended_by.name}]"


def _footer(output: Output, limit: int) -> str:
    notes = [_status(output)]
    if output.truncated:
        notes.append(_CUT)
    for denial in output.denials[:_LISTED]:
        times = f", {denial.count} times" if denial.count > 1 else ""
        notes.append(f"[Sandbox, {denial.target}{times}: {denial.message}]")
    if len(output.denials) > _LISTED:
        notes.append(f"[{len(output.denials) - _LISTED} more in `denials`]")
    return "\n".join(notes).encode()[:limit].decode(errors="ignore")


def _body(output: Output) -> str:
    body = ""
    if output.stdout:
        body += output.stdout.removesuffix("\n") + "\n"
    if output.stderr:
        body += "[stderr]\n" + output.stderr.removesuffix("\n") + "\n"
    return body.replace("\0", "\N{SYMBOL FOR NULL}")


def present(output: Output, limit: int) -> CallToolResult:
    body = _body(output)
    footer = _footer(output, limit)
    aside = _UNDECODED if "\N{REPLACEMENT CHARACTER}" in body else ""
    room = limit - len(footer.encode()) - len(aside)
    content: list[ContentBlock] = [TextContent(type="text", text=_fit(body, room) + footer)]
    if aside:
        content.append(TextContent(type="text", text=aside))
    return CallToolResult(content=content, structured_content=output.model_dump())
