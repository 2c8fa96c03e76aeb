"""Resources and prompts. Each is a tool underneath, so it has the same scope, process, limits and records.

The policy and the log know them as `resource:NAME` and `prompt:NAME`. An answer travels between our processes as a
tool's structured content, and `answer` turns it into the protocol's result in the process that faces the client.
"""

import base64
import inspect
from collections.abc import Callable
from typing import Any

import pydantic_core
from mcp.server.mcpserver.exceptions import ResourceNotFoundError, ToolError
from mcp.server.mcpserver.prompts.base import Message
from mcp.shared.exceptions import MCPError
from mcp.shared.uri_template import UriTemplate
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, GetPromptResult, ReadResourceResult

from safemcp.core.errors import PolicyError
from safemcp.server._call import Call
from safemcp.server._results import Result, content_block, within_limit
from safemcp.server._tools import InvalidArguments, Tool


class _Offer(Tool):
    """`entry` is what the client finds in its list."""

    def __init__(
        self, function: Callable[..., Any], name: str | None, title: str | None, description: str | None, **needs: Any
    ) -> None:
        name = name or function.__name__
        super().__init__(function, name=f"{self.kind}:{name}", **needs)
        about = {"name": name, "title": title, "description": description or inspect.getdoc(function)}
        self.entry: dict[str, Any] = {key: value for key, value in about.items() if value is not None}

    def failure(self, error: Exception, limit: int) -> Result:
        is_callers = isinstance(error, InvalidArguments | ResourceNotFoundError | FileNotFoundError)
        return super().failure(error, limit) | {"structuredContent": {"invalid": is_callers}}

    def _data(self, result: Result) -> dict[str, Any]:
        """These methods have no error result, so a failure is a JSON-RPC error."""
        data = result.get("structuredContent")
        data = data if isinstance(data, dict) else {}
        if result.get("isError"):
            text = "".join(block.get("text", "") for block in result["content"])
            raise MCPError(INVALID_PARAMS if data.get("invalid") else INTERNAL_ERROR, text)
        return data


class Resource(_Offer):
    kind = "resource"

    def __init__(self, function: Callable[..., Any], uri: str, mime_type: str | None, **options: Any) -> None:
        super().__init__(function, **options)
        self.uri = uri
        self._mime_type = mime_type
        try:
            self.template = UriTemplate.parse(uri)
        except ValueError as error:
            raise PolicyError("bad-tool", f"{uri!r} is no URI template: {error}.", "See RFC 6570.") from None
        variables, parameters = sorted(self.template.variable_names), sorted(self._schema.get("properties", ()))
        if variables != parameters:
            reason = f"The resource {uri} has the variables {variables}, and its function the parameters {parameters}."
            raise PolicyError("bad-tool", reason, "Give them the same names.")
        self.is_template = bool(variables)
        self.entry["uriTemplate" if variables else "uri"] = uri
        if mime_type:
            self.entry["mimeType"] = mime_type

    def success(self, value: object, call: Call) -> Result:
        if isinstance(value, bytes):
            data = {"blob": base64.b64encode(value).decode(), "mimeType": "application/octet-stream"}
        elif isinstance(value, str):
            data = {"text": value.encode("utf-8", "backslashreplace").decode(), "mimeType": "text/plain"}
        else:
            data = {"text": pydantic_core.to_json(value, by_alias=True).decode(), "mimeType": "application/json"}
        within_limit(value if isinstance(value, bytes) else data["text"].encode(), call.max_output)
        return _carrying(data)

    def answer(self, result: Result, uri: str) -> ReadResourceResult:
        contents = self._data(result) | {"uri": uri} | ({"mimeType": self._mime_type} if self._mime_type else {})
        return ReadResourceResult.model_validate({"contents": [contents]})


class Prompt(_Offer):
    kind = "prompt"

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        super().__init__(function, **options)
        self.entry["arguments"] = [
            {"name": name, "required": name in self._schema.get("required", ())}
            | ({"description": schema["description"]} if "description" in schema else {})
            for name, schema in self._schema.get("properties", {}).items()
        ]

    def success(self, value: object, call: Call) -> Result:
        messages = [_message(each, call) for each in (value if isinstance(value, list | tuple) else [value])]
        within_limit("".join(each["content"].get("text", "") for each in messages).encode(), call.max_output)
        return _carrying({"messages": messages})

    def answer(self, result: Result) -> GetPromptResult:
        return GetPromptResult.model_validate(self._data(result) | {"description": self.entry.get("description")})


def _message(value: object, call: Call) -> dict[str, Any]:
    if isinstance(value, dict):
        try:
            value = Message(**value)
        except (TypeError, ValueError):
            raise ToolError('The prompt gave a dict that is no message. It needs "role" and "content".') from None
    if isinstance(value, Message):
        return value.model_dump(by_alias=True, mode="json", exclude_none=True)
    return {"role": "user", "content": content_block(value, call.files)}


def _carrying(data: dict[str, Any]) -> Result:
    return {"content": [], "structuredContent": data, "resultType": "complete"}
