"""The shape of results and errors, which clients of the reference server depend on."""

import errno
import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from mcp_types import CallToolResult, ContentBlock, TextContent

from safemcp import AccessDenied, Call, ToolError
from safemcp_filesystem._locating import Locator
from safemcp_filesystem._names import shown

TEXT_SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {"content": {"type": "string"}},
    "required": ["content"],
    "additionalProperties": False,
}

# Where Node's wording is not the C library's.
_WORDING = {
    errno.EEXIST: "file already exists",
    errno.EISDIR: "illegal operation on a directory",
    errno.ELOOP: "too many symbolic links encountered",
    errno.ENAMETOOLONG: "name too long",
}


@dataclass(frozen=True)
class Answer:
    """A tool's text and its notes. Each note gets a block of its own, so that the first is as the reference's."""

    text: str
    notes: Sequence[str] = ()
    is_error: bool = False


def refusal(call: Call, error: ToolError, notes: Sequence[str]) -> Answer:
    """An error with notes, which an exception cannot carry. Without any, it is raised as usual."""
    if not notes:
        raise error
    call.checkpoint()  # a cancelled call that returns is recorded as done
    return Answer(str(error).encode()[: call.max_output].decode(errors="ignore"), notes, is_error=True)


def describe(error: Exception, syscall: str = "open", locator: Locator | None = None) -> str:
    """An error as text; an OS error as Node words it. With `locator`, a missing name may get a suggestion."""
    if isinstance(error, AccessDenied) or not isinstance(error, OSError) or not error.errno:
        return "\n".join(line if line.isprintable() else shown(line) for line in str(error).split("\n"))
    code = errno.errorcode.get(error.errno, "UNKNOWN")
    wording = _WORDING.get(error.errno) or error.strerror or os.strerror(error.errno)
    text = f"{code}: {wording[:1].lower()}{wording[1:]}, {syscall}"
    if not isinstance(error.filename, str):
        return text
    hint = locator.suggestion(error.filename) if locator and error.errno == errno.ENOENT else ""
    return f"{text} '{shown(error.filename)}'{hint}"


def as_reference(function: Callable[..., Any], syscall: str) -> Callable[..., Any]:
    """Give a tool, sync or async, the reference's results and errors. OS errors name `syscall`.

    The tool returns text, an Answer or a finished result. Its signature is kept, since the schema is made from that.
    """

    @functools.wraps(function)
    def in_thread(**arguments: Any) -> CallToolResult:
        try:
            return _result(function(**arguments))
        except OSError as error:
            _fail(error, syscall, arguments.get("call"))

    @functools.wraps(function)
    async def on_loop(**arguments: Any) -> CallToolResult:
        try:
            return _result(await function(**arguments))
        except OSError as error:
            _fail(error, syscall, arguments.get("call"))

    return on_loop if inspect.iscoroutinefunction(function) else in_thread


def _result(value: str | Answer | CallToolResult) -> CallToolResult:
    if isinstance(value, CallToolResult):
        return value
    answer = Answer(value) if isinstance(value, str) else value
    # Some clients join the blocks with nothing between them.
    texts = [answer.text, *(f"\n[{note}]" for note in answer.notes)]
    blocks: list[ContentBlock] = [TextContent(type="text", text=text) for text in texts]
    if answer.is_error:
        return CallToolResult(content=blocks, is_error=True)
    return CallToolResult(content=blocks, structured_content={"content": answer.text})


def _fail(error: OSError, syscall: str, call: Call | None) -> NoReturn:
    if isinstance(error, AccessDenied) and describe(error) == str(error):
        raise error  # the server should see a denial as one
    raise ToolError(describe(error, syscall, Locator(call.files) if call else None)) from error
