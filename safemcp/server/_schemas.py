"""The JSON Schemas that clients are shown.

Clients convert a schema for their model, and many know only a few keywords and fail on the rest. So a schema keeps to
those few, and says anything else in its description. That makes it looser, never stricter: arguments are checked
against the tool's signature and not against this, and whatever fitted an output schema still does.
"""

import json
from collections.abc import Mapping
from typing import Any, TypeGuard

from pydantic import BaseModel, PydanticUserError, TypeAdapter, create_model

from safemcp.core.errors import PolicyError

Schema = dict[str, Any]

_DEFINITIONS = "#/$defs/"
_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items", "anyOf", "description", "default"}
_BOUNDS = {"pattern", "minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"}
_CONSTRAINTS = {"enum", *_BOUNDS}
# These tell a model nothing, and cost tokens.
_NEEDLESS = {"title", "discriminator", "$schema", "$defs"}
# The inclusive bound that stands in, the way to the next integer, and the words for a number that has no next.
_EXCLUSIVE = {"exclusiveMinimum": ("minimum", 1, "Above"), "exclusiveMaximum": ("maximum", -1, "Below")}


def is_data_model(hint: object) -> TypeGuard[type[BaseModel]]:
    return isinstance(hint, type) and issubclass(hint, BaseModel) and not hint.__module__.startswith("mcp")


def returned_schema(tool: str, hint: Any) -> tuple[Schema, bool]:
    """The schema for a return annotation, and whether the value must go under "result" to be an object."""
    remedy = "Annotate it with a type that pydantic can describe, or give output_schema=..."
    if hint is None:
        raise PolicyError("bad-tool", f"Tool {tool} has structured output and no return annotation.", remedy)
    if is_data_model(hint):
        return hint.model_json_schema(mode="serialization"), False
    try:
        schema = TypeAdapter(hint).json_schema(mode="serialization")
        if schema.get("type") == "object":
            return schema, False
        return create_model("Result", result=(hint, ...)).model_json_schema(mode="serialization"), True
    except PydanticUserError:
        raise PolicyError("bad-tool", f"No schema describes what the tool {tool} returns.", remedy) from None


def input_schema(model: type[BaseModel]) -> Schema:
    """An argument that defaults to null is shown as merely optional, since leaving it out says the same."""
    return _Simplifier(model.model_json_schema(), omit_null=True).simplified()


def result_schema(schema: Mapping[str, Any]) -> Schema:
    """Clients check results against it, so it keeps every null."""
    try:
        return _Simplifier(schema, omit_null=False).simplified()
    except KeyError:  # written by hand, with a reference to somewhere other than its $defs
        return dict(schema)


def without_details(schema: Schema) -> Schema:
    """An input schema less its bounds, which an error names when one is passed, and the defaults that mean "off"."""
    short = {key: value for key, value in schema.items() if key not in _BOUNDS and (key != "default" or value)}
    if "properties" in short:
        short["properties"] = {name: without_details(each) for name, each in short["properties"].items()}
    if "items" in short:
        short["items"] = without_details(short["items"])
    return short


class _Simplifier:
    def __init__(self, schema: Mapping[str, Any], *, omit_null: bool) -> None:
        self._schema = dict(schema)
        self._definitions = schema.get("$defs", {})
        self._omit_null = omit_null
        self._recursive = False

    def simplified(self) -> Schema:
        schema: Schema = self._plain(self._schema, ())
        if self._recursive:
            schema["$defs"] = {name: self._plain(each, (name,)) for name, each in self._definitions.items()}
        return schema

    def _plain(self, node: Any, inside: tuple[str, ...]) -> Any:
        """`inside` names the definitions that are being written out. Only a reference back to one of them stays."""
        if not isinstance(node, dict):
            return node
        node = {key: value for key, value in node.items() if key not in _NEEDLESS}
        if reference := node.pop("$ref", None):
            name = reference.removeprefix(_DEFINITIONS)
            if name in inside:
                self._recursive = True
                return {"$ref": reference}
            return self._plain(self._definitions[name] | node, (*inside, name))

        _respell(node)
        _describe_the_rest(node)
        if "properties" in node:
            node["properties"] = {name: self._plain(each, inside) for name, each in node["properties"].items()}
        for key in ("items", "additionalProperties"):
            if key in node:
                node[key] = self._plain(node[key], inside)
        defaults_to_null = "default" in node and node["default"] is None
        if defaults_to_null:
            del node["default"]
        if "anyOf" in node:
            branches = [self._plain(branch, inside) for branch in node.pop("anyOf")]
            return _either(node, branches, omit_null=self._omit_null and defaults_to_null)
        return node


def _respell(node: Schema) -> None:
    """Replace each keyword that has a better known counterpart."""
    if isinstance(node.get("additionalProperties"), bool) or "patternProperties" in node:
        node.pop("additionalProperties", None)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if "prefixItems" in node:
        members = node.pop("prefixItems")
        if node.get("maxItems") != len(members):
            members = [*members, node.get("items", {})]
        node["items"] = {"anyOf": members}
    for keyword, (inclusive, step, word) in _EXCLUSIVE.items():
        if keyword not in node:
            continue
        bound: float = node.pop(keyword)
        if node.get("type") == "integer" and isinstance(bound, int):
            bound += step
        else:
            _describe(node, f"{word} {bound}.")
        tighter = max if inclusive == "minimum" else min
        node[inclusive] = tighter(bound, node[inclusive]) if inclusive in node else bound


def _describe_the_rest(node: Schema) -> None:
    for keyword in [keyword for keyword in node if keyword not in _STRUCTURE | _CONSTRAINTS]:
        _describe(node, f"{keyword}: {json.dumps(node.pop(keyword))}.")


def _describe(node: Schema, sentence: str) -> None:
    before = node.get("description", "").rstrip(". \n")
    node["description"] = f"{before}. {sentence}" if before else sentence


def _either(node: Schema, branches: list[Any], *, omit_null: bool) -> Schema:
    """`node` as a choice between `branches`, none of which is a bare null, and as no choice if one is left."""
    null = {"type": "null"}
    others = [branch for at, branch in enumerate(branches) if branch != null and branch not in branches[:at]]
    if not others or not all(isinstance(branch, dict) for branch in others):
        return node | {"anyOf": branches}
    if null in branches and not omit_null:
        first = others[0]
        if not isinstance(first.get("type"), str):
            return node | {"anyOf": branches}
        first["type"] = [first["type"], "null"]
        if "enum" in first:
            first["enum"] = [*first["enum"], None]
    if len(others) > 1:
        return node | {"anyOf": others}
    only: Schema = others[0]
    if "description" in node and "description" in only:
        _describe(node, only["description"])
    return only | node
