"""The tool as the model sees it, and the note that leads there from a denial."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from mcp_types import ToolAnnotations
from pydantic import Field

from safemcp.server._results import Result, with_note

REQUEST_ACCESS = "request_access"

# The denials that a grant would lift, by their words or by the flag in their remedy.
_ASKABLE = re.compile(r"outside allowed directories|no directory is allowed|--allow-host|--read-only|--write")
_NOTE = f"Note: if the task needs this host or path, ask the user for it with {REQUEST_ACCESS}."


def request_access(
    *,
    host: Annotated[str | None, Field(max_length=1024, description="HOST (ports 80 and 443) or HOST:PORT")] = None,
    path: Annotated[str | None, Field(max_length=4096, description="An existing directory, or file to read")] = None,
    write: Annotated[bool, Field(description="Also write to that directory")] = False,
    reason: Annotated[str, Field(description="One sentence for the user")],
) -> str:
    """Ask the user to allow one host or one path that was denied. Ask for the least that the task needs.

    Once it is granted, repeat the denied call. Commands that are already running keep their old limits.
    """
    raise AssertionError("only its signature is used: the process that faces the client answers it")


def register(tool: Callable[..., Callable[[Callable[..., Any]], object]]) -> None:
    """`tool` is a server's decorator."""
    hints = ToolAnnotations(read_only_hint=False, destructive_hint=False, open_world_hint=False)
    tool(annotations=hints)(request_access)


def with_advice(result: Result) -> Result:
    data = result.get("structuredContent")
    if isinstance(data, dict) and "denials" in data:
        refusal = str(data["denials"])
    else:
        refusal = str(result["content"]) if result.get("isError") else ""
    return with_note(result, _NOTE) if _ASKABLE.search(refusal) else result
