"""What a tool returned or raised, as the result that goes on the wire."""

import errno
import logging
from typing import Any

import httpx2
import pydantic_core
from mcp.server.mcpserver import Audio, Image
from mcp.server.mcpserver.exceptions import ResourceError, ToolError
from mcp_types import CallToolResult, ContentBlock

from safemcp.core.errors import SafeMCPError
from safemcp.core.fs.root import Root
from safemcp.core.text import printable

Result = dict[str, Any]

CONTENT = Image | Audio | ContentBlock

logger = logging.getLogger("safemcp")


def _text(text: str, limit: int) -> Result:
    if len(text) > limit or not text.isascii():
        data = text.encode("utf-8", "backslashreplace")
        notice = b""
        if len(data) > limit:
            notice = f"\n[Cut: this result has {len(data)} bytes and the limit is {limit}. Ask for less.]".encode()
        text = (data[: limit - len(notice)].decode("utf-8", "ignore")) + notice.decode()
    return {"content": [{"type": "text", "text": text}], "resultType": "complete"}


def success(value: object, limit: int) -> Result:
    if isinstance(value, str):
        return _text(value, limit)
    if isinstance(value, CallToolResult):
        return value.model_dump(by_alias=True, mode="json", exclude_none=True)
    if value is None:
        return {"content": [], "resultType": "complete"}
    data = pydantic_core.to_jsonable_python(value, by_alias=True)
    result = _text(within_limit(pydantic_core.to_json(data), limit).decode(), limit)
    if isinstance(data, dict):
        result["structuredContent"] = data
    return result


def within_limit(data: bytes, limit: int) -> bytes:
    if len(data) > limit:
        raise ToolError(f"The tool ran, but its result has {len(data)} bytes; the limit is {limit}. Ask for less.")
    return data


def content_block(value: object, files: Root) -> dict[str, Any]:
    if isinstance(value, Image | Audio) and value.path:  # the SDK would open it, with no decision and no record
        value = type(value)(data=files.read_bytes(value.path), format=value.path.suffix.removeprefix("."))
    if isinstance(value, Image):
        value = value.to_image_content()
    elif isinstance(value, Audio):
        value = value.to_audio_content()
    if isinstance(value, ContentBlock):
        return value.model_dump(by_alias=True, mode="json", exclude_none=True)
    text = value if isinstance(value, str) else pydantic_core.to_json(value, by_alias=True).decode()
    return {"type": "text", "text": text.encode("utf-8", "backslashreplace").decode()}


def as_content(value: object, files: Root, limit: int) -> Result | None:
    """The result for an image, a sound or a content block, or a list that holds one. None for anything else."""
    values = value if isinstance(value, list | tuple) else [value]
    if not any(isinstance(each, CONTENT) for each in values):
        return None
    blocks = [content_block(each, files) for each in values]
    within_limit("".join(block.get("text", "") for block in blocks).encode(), limit)
    return {"content": blocks, "resultType": "complete"}


def with_note(result: Result, note: str) -> Result:
    """In a block of its own. It starts a line, for the clients that join the blocks."""
    return {**result, "content": [*result["content"], {"type": "text", "text": f"\n{note}"}]}


def failure(tool: str, error: Exception, limit: int) -> Result:
    if isinstance(error, ToolError | ResourceError | SafeMCPError):
        text = str(error)
    elif isinstance(error, httpx2.HTTPError):
        # Its own text would give the URL, which may hold a key.
        status = f" {error.response.status_code}" if isinstance(error, httpx2.HTTPStatusError) else ""
        detail = f": {error}" if isinstance(error, httpx2.ConnectError) else ""
        text = f"The request failed with {type(error).__name__}{status}{detail}"
    elif isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        text = f"{errno.errorcode[error.errno]}: {error.strerror}"
        if error.filename:
            text += f", '{printable(str(error.filename))}'"
    else:
        # An unforeseen exception's text may hold anything that the tool had in hand.
        logger.error("Tool %s failed", tool, exc_info=error)
        text = f"Tool {tool} failed with {type(error).__name__}. The server's stderr has the details."
    return {**_text(text, limit), "isError": True}
