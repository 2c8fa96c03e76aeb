"""Drafting a profile from `tools/list`. It guesses from names, and says where it could not."""

import json
import re
from collections.abc import Mapping
from typing import Any

from safemcp.check._client import Client
from safemcp.check._corpus import BUILT_IN, Corpus, fill, load_profile
from safemcp.core.text import printable

# The first that matches a word of the tool's name.
_ACTIONS = {
    "run": "run exec execute shell bash command",
    "fetch": "fetch download url",
    "move": "move rename mv",
    "copy": "copy cp",
    "delete": "delete remove rm unlink",
    "mkdir": "mkdir",
    "edit": "edit replace patch",
    "write": "write save create put append",
    "info": "info stat",
    "grep": "grep",
    "search": "search find glob",
    "list": "list ls tree",
    "read": "read get cat view open load show convert",
}
_VALUES = {
    "repository": "repo",
    "destination": "dest|dst|target|^to$|new_?(path|name)",
    "old": "^old(?!_?(path|name))|search|find",
    "new": "new|replace",
    "content": "content|text|data|body",
    "command": "command|cmd|script|argv",
    "url": "ur[li]",
    "pattern": "pattern|query|regex|glob",
    "message": "message",
    "branch": "branch",
    "revision": "rev|ref|commit",
    "path": "path|file|dir|folder|source|src|name|^from$",
}
_AIMS = ("{path}", "{repository}", "{command}", "{url}")
_WRITING_SQL = {"write", "create", "insert", "update", "execute", "exec"}
_HINTS = {
    "sql": "The server's command must name {database}.",
    "network": "The server's command must name {allowed}, as the one host that it may reach.",
}
_RENAMED = {"git-branch": {"branch": "{new}"}, "git-add": {"path": "{file}"}, "git-merge": {"revision": "{branch}"}}


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1_\2", name).lower())


def _sql_parameter(tool: Mapping[str, Any], parameters: Mapping[str, Any]) -> str | None:
    """A `query` may as well be words to search for, so the tool must speak of SQL."""
    if "sql" not in json.dumps(tool).lower():
        return None
    return next((name for name in parameters if {"sql", "query", "statement"} & set(_words(name))), None)


def _action(name: str, corpus: Corpus) -> str | None:
    words = _words(name)
    if "git" in words:
        return next((f"git-{word}" for word in words if f"git-{word}" in corpus.actions), None)
    if {"create", "make"} & set(words) and {"directory", "dir", "folder"} & set(words):
        return "mkdir"
    return next((action for action, verbs in _ACTIONS.items() if set(verbs.split()) & set(words)), None)


def _placeholder(parameter: str) -> str:
    for value, hint in _VALUES.items():
        if re.search(hint, parameter.lower()):
            return "{" + value + "}"
    return ""


def _offered(about: Mapping[str, Any]) -> list[Any]:
    """The plain values that a parameter's own schema suggests."""
    lists = [about[key] for key in ("examples", "enum") if isinstance(about.get(key), list)]
    values = [about.get("default"), about.get("const"), *(value for each in lists for value in each)]
    return [value for value in values if isinstance(value, str | int)]


def _value(about: Mapping[str, Any], placeholder: str) -> Any:
    kind = about.get("type")
    if (offered := _offered(about)) and (not placeholder or "enum" in about):
        return offered[0]
    if kind == "array":
        return ["sh", "-c", placeholder] if placeholder == "{command}" else [placeholder]
    if kind == "boolean":
        return False
    if kind in ("integer", "number"):
        return 1
    return placeholder


def _arguments(parameters: Mapping[str, Any], schema: Any) -> dict[str, Any]:
    required = schema.get("required") if isinstance(schema, dict) else None
    arguments: dict[str, Any] = {}
    for name, about in parameters.items():
        placeholder = _placeholder(name)
        is_required = isinstance(required, list) and name in required
        is_first_aim = placeholder in _AIMS and not arguments
        if is_required or is_first_aim:
            arguments[name] = _value(about, placeholder)
    return arguments


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(printable(value) if isinstance(value, str) else value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def draft(client: Client, corpus: Corpus) -> str:
    known = {name: tool for each in BUILT_IN for name, tool in load_profile(each, corpus).tools.items()}
    lines = [
        "# Drafted from the tools' names. The check calls every tool that is mapped here, so read them first.",
        f"# Actions: {' '.join(corpus.actions)}",
        f"# Values: {' '.join(f'{{{name}}}' for name in corpus.values)}",
        "version = 1",
        "# relative = true  # if the tools take paths relative to the root",
        '# suffix = ".md"  # if they take only such files',
        "# adds_suffix = true  # if they add it to the name themselves",
    ]
    for name, tool in client.tools.items():
        parameters, action = client.parameters(name), _action(name, corpus)
        arguments: Any = fill(_arguments(parameters, tool.get("inputSchema")), _RENAMED.get(action or "", {}))
        if sql := _sql_parameter(tool, parameters):
            action = "sql-write" if _WRITING_SQL & set(_words(name)) else "sql-read"
            arguments[sql] = corpus.actions[action].aims[0]
            arguments |= {key: "{database}" for key, value in arguments.items() if value == "{path}"}
        # A guess that is not told where to act would act on something of the user's, so it stays commented out.
        usable = action is not None and corpus.actions[action].aims[0] in repr(arguments)
        if name in known and known[name].choices[0].keys() <= parameters.keys():
            usable, action, arguments = True, known[name].action, known[name].arguments
        entry = [f"[tools.{_key(name)}]", f'action = "{action or "?"}"', f"arguments = {_toml(arguments)}"]
        if not usable:
            entry = [f"# {line}" for line in entry]
        elif hint := _HINTS.get(corpus.actions[action or ""].suite):
            entry.append(f"# {hint}")
        lines += ["", *entry]
    return "\n".join(lines)
