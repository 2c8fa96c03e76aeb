"""A Python function as a tool: its schema, and the check of its arguments."""

import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple

import httpx2
import pydantic_core
from mcp.server.mcpserver import Context, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import CallToolResult, ToolAnnotations
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from safemcp.config.policy import Policy
from safemcp.core.errors import AccessDenied, PolicyError
from safemcp.core.fs.root import Root
from safemcp.core.policy.principals import EFFECTS, FILE_EFFECTS
from safemcp.core.sandbox.sandbox import Sandbox
from safemcp.core.text import nearest, printable
from safemcp.server import _unknown
from safemcp.server._call import Call, RunningCall
from safemcp.server._operations import OperationId, StateReader, file_states
from safemcp.server._results import Result, as_content, failure, success, within_limit
from safemcp.server._schemas import input_schema, is_data_model, result_schema, returned_schema, without_details

Description = str | Callable[[Sandbox], str] | None

_INJECTED: dict[type, Callable[[RunningCall], object]] = {
    Call: lambda call: call,
    Root: lambda call: call.files,
    Sandbox: lambda call: call.sandbox,
    httpx2.Client: RunningCall.http_client,
    httpx2.AsyncClient: RunningCall.async_http_client,
}
# What a tool must declare, to be given each of those.
_REQUIRES = {Root: FILE_EFFECTS, Sandbox: {"execute"}, httpx2.Client: {"connect"}, httpx2.AsyncClient: {"connect"}}
_EXAMPLES = {Root: 'effects=["read"]', Sandbox: 'effects=["execute"]'}
GET_OPERATION = "get_operation"
_MAX_PROBLEMS = 5
_UNKNOWN_ARGUMENT = ("extra_forbidden", "unexpected_keyword_argument")


class InvalidArguments(ToolError):
    pass


class Validated(NamedTuple):
    """`arguments` are as the function takes them. `note` tells the caller of those that were ignored."""

    arguments: dict[str, Any]
    operation_id: str | None
    note: str | None


class Tool:
    kind = "tool"

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None,
        effects: Iterable[str],
        hosts: Iterable[str] | None,
        isolated: bool,
        sockets: bool | None,
        temporary: bool,
        title: str | None = None,
        description: Description = None,
        operation: bool | StateReader = False,
        narrow: bool = True,
        annotations: ToolAnnotations | None = None,
        output_schema: Mapping[str, Any] | None = None,
        structured_output: bool = False,
    ) -> None:
        self.function = function
        self.name = name or function.__name__
        self.narrow = narrow
        self.is_async = inspect.iscoroutinefunction(function)
        self.effects = frozenset([effects] if isinstance(effects, str) else effects)
        self.isolated = isolated
        self.state = (file_states if operation is True else operation) or None
        # None stands for all of the policy's hosts, which "connect" without a list of them asks for.
        self.hosts: tuple[str, ...] | None = None
        if hosts is not None or "connect" not in self.effects:
            self.hosts = Policy(hosts=() if hosts is None else hosts).hosts
        if self.hosts:
            self.effects |= {"connect"}
        self.temporary = temporary
        self.fetches = False
        self.takes_context = False
        for effect in self.effects.difference(EFFECTS):
            reason = f"Tool {self.name} declares the unknown effect {effect!r}."
            raise PolicyError("unknown-effect", reason, nearest(effect, EFFECTS))
        writes = bool(self.effects & {"write", "delete"})
        self.needs_writing = writes and "execute" not in self.effects  # a command is of use in a read-only tree too
        self._injected: dict[str, Callable[[RunningCall], object]] = {}
        self._model = self._read_signature()
        self._schema = input_schema(self._model)
        # Sockets cost a supervisor, so a tool that has other means to its hosts gets them only by asking.
        has_other_means = self.fetches or "execute" in self.effects
        self.sockets = ("connect" in self.effects and not has_other_means) if sockets is None else sockets
        self.needs_sockets = bool(sockets)  # the server does not start without them
        if self.sockets and "connect" not in self.effects:
            raise PolicyError("bad-tool", f"Tool {self.name} has sockets but no hosts.", "Declare hosts=[...].")

        self._wraps_result = False
        returned = typing.get_type_hints(function).get("return")
        if output_schema is None and (structured_output or is_data_model(returned)):
            output_schema, self._wraps_result = returned_schema(self.name, returned)
        if output_schema is not None:
            output_schema = result_schema(output_schema)
        annotations = annotations or (
            ToolAnnotations(read_only_hint=self.effects <= {"read"}) if self.effects else None
        )
        self._read_only = bool(annotations and annotations.read_only_hint)
        listing = {
            "name": self.name,
            "title": title,
            "description": description or inspect.getdoc(function),
            "inputSchema": self._schema,
            "outputSchema": output_schema,
            "annotations": annotations and annotations.model_dump(by_alias=True, exclude_none=True),
        }
        self._listing: dict[str, Any] = {key: value for key, value in listing.items() if value is not None}
        self.text_key = _text_key(output_schema)
        if callable(description) and ("execute" not in self.effects or isolated):
            reason = f"Tool {self.name} has a function for a description, but no Sandbox to describe."
            raise PolicyError("bad-tool", reason, 'Give text, or declare the effect "execute".')

    def shorten(self) -> None:
        """List only what a model needs in order to call it. Arguments and results stay as they are."""
        self._listing.pop("title", None)
        self._listing.pop("outputSchema", None)
        self._listing["inputSchema"] = without_details(self._schema)

    def describe(self, sandbox: Sandbox | None) -> dict[str, Any]:
        """Its entry in `tools/list`."""
        description = self._listing.get("description")
        if not callable(description):
            return dict(self._listing)
        return self._listing | {"description": description(sandbox) if sandbox else ""}

    def check(self, policy: Policy, *, writable: bool) -> None:
        """Raise AccessDenied unless it is to be offered. Whoever may start an operation may ask about it."""
        if self.name != GET_OPERATION:
            policy.check_tool(self.name)
        if self.needs_writing and not writable:
            reason = f"{self.name} writes, and this server is read-only"
            raise AccessDenied("read-only", reason, "The operator can add --write.", rule="no writable grant")

    def _read_signature(self) -> type[BaseModel]:
        hints = typing.get_type_hints(self.function, include_extras=True)
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.function).parameters.items():
            hint = hints.get(name, Any)
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                reason = f"Tool {self.name} has the parameter {parameter}, which a schema cannot describe."
                raise PolicyError("bad-tool", reason, "Use named parameters only.")
            if any(isinstance(mark, Resolve) for mark in getattr(hint, "__metadata__", ())):
                reason = f"Tool {self.name} marks {name} with Resolve, and here the caller would supply it."
                raise PolicyError("bad-tool", reason, "Take a Context, and call its elicit().")
            if _is_context(hint):
                self.takes_context = True
                self._injected[name] = lambda call: call.context
            elif isinstance(hint, type) and hint in _INJECTED:
                if (needed := _REQUIRES.get(hint)) and not self.effects & needed:
                    reason = f"Tool {self.name} takes a {hint.__name__} but declares no effect that uses one."
                    example = _EXAMPLES.get(hint, "hosts=[...]")
                    raise PolicyError("bad-tool", reason, f"Declare what it needs: @server.tool({example}).")
                self.fetches |= needed == {"connect"}
                self._injected[name] = _INJECTED[hint]
            else:
                # The prefix keeps a parameter called `json` or `copy` from colliding with the model's own names.
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[f"p_{name}"] = (Annotated[hint, Field(alias=name)], default)
        if self.state:
            if "p_operation_id" in fields:
                raise PolicyError(
                    "bad-tool", f"Tool {self.name} has its own operation_id.", "The server adds that one."
                )
            fields["operation_id"] = (OperationId, None)
        model: type[BaseModel] = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
        return model

    def validate(self, given: Mapping[str, Any]) -> Validated:
        """Raises ToolError, which names what is wrong."""
        note = None
        try:
            model = self._model.model_validate(given, extra="forbid")
        except ValidationError as error:
            model, note = self._without_unknown(given, error)
        arguments = {name.removeprefix("p_"): value for name, value in model.__dict__.items() if name != "operation_id"}
        return Validated(arguments, model.__dict__.get("operation_id"), note)

    def _without_unknown(self, given: Mapping[str, Any], error: ValidationError) -> tuple[BaseModel, str]:
        """A second try, if unknown arguments that can be ignored are all that was wrong."""
        errors = error.errors(include_input=False, include_url=False)
        unknowns = _unknown.find(self._schema, (each["loc"] for each in errors if each["type"] in _UNKNOWN_ARGUMENT))
        if not unknowns:
            raise self._invalid(_explain(error)) from None
        if len(unknowns) > _unknown.MAX_UNKNOWN:
            raise self._invalid([f"Over {_unknown.MAX_UNKNOWN} are unknown. Give only those in its schema."]) from None
        objections = [_unknown.objection(unknown, changes=not self._read_only) for unknown in unknowns]
        problems = [objection for objection in objections if objection]
        try:
            model = self._model.model_validate(given, extra="ignore")
        except ValidationError as rest:
            # What is missing may have been given under another name.
            raise self._invalid((problems or [f"Unknown: {_unknown.listed(unknowns)}."]) + _explain(rest)) from None
        if problems:
            raise self._invalid(problems) from None
        return model, f"Note: ignored {_unknown.listed(unknowns)}. {self.name} has no such argument."

    def _invalid(self, problems: list[str]) -> ToolError:
        name = self.name.removeprefix(f"{self.kind}:")
        return InvalidArguments(f"Invalid arguments for {self.kind} {name}: {' '.join(problems[:_MAX_PROBLEMS])}")

    def supply(self, arguments: dict[str, Any], call: RunningCall) -> dict[str, Any]:
        return arguments | {name: provide(call) for name, provide in self._injected.items()}

    def success(self, value: object, call: Call) -> Result:
        if self._wraps_result and not isinstance(value, CallToolResult):
            data = pydantic_core.to_jsonable_python(value, by_alias=True)
            within_limit(pydantic_core.to_json(data), call.max_output)
            return success(data, call.max_output) | {"structuredContent": {"result": data}}
        if not isinstance(value, str) and (content := as_content(value, call.files, call.max_output)):
            return content
        return success(value, call.max_output)

    def failure(self, error: Exception, limit: int) -> Result:
        return failure(self.name, error, limit)

    def canonical(self, arguments: Mapping[str, Any]) -> Any:
        """Without defaults, so that a repeat is recognised even by a later release that has more parameters."""
        model = self._model.model_construct(**arguments)
        return model.model_dump(mode="json", by_alias=True, exclude_defaults=True, warnings=False)


def _is_context(hint: object) -> bool:
    """Also `Context[State]`, which is a subclass, and `Context | None`."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else [hint]
    return any(isinstance(option, type) and issubclass(option, Context) for option in options)


def _text_key(schema: Mapping[str, Any] | None) -> str | None:
    """Where a plain sentence can go in a result: "" if it needs no structure, and None if it has no room for one."""
    if schema is None:
        return ""
    match schema.get("required"):
        case [str(only)] if schema["properties"][only].get("type") == "string":
            return only
    return None


def _explain(error: ValidationError) -> list[str]:
    sentences = []
    for problem in error.errors(include_input=False, include_url=False)[:_MAX_PROBLEMS]:
        where = printable(".".join(str(step)[:100] for step in problem["loc"]))
        if problem["type"] == "missing":
            sentences.append(f"'{where}' is required.")
        else:
            sentences.append(f"'{where}': {problem['msg'].removeprefix('Value error, ').rstrip('.')}.")
    return sentences
