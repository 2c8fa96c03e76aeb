"""Describes what the installed safemcp offers: its Python names, its commands' flags and its servers' tools."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import safemcp
from wire import Wire, script

# The library makes these for its caller, so their constructors are not public.
SUPPLIED = ("Call", "Entry", "Job")
SUBCOMMANDS = ("doctor", "why", "schema", "token", "log verify", "log show", "check", "audit", "config", "run")
COMMANDS = ("safemcp-filesystem", "safemcp-git", "safemcp-shell", "safemcp", *(f"safemcp {s}" for s in SUBCOMMANDS))
SERVERS = ("filesystem", "git", "shell")
PROTOCOLS = ("__init__", "__enter__", "__exit__")


def parameters(function):
    described = []
    for parameter in inspect.signature(function).parameters.values():
        entry = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            entry["default"] = repr(parameter.default)
        described.append(entry)
    return {"async": inspect.iscoroutinefunction(function), "parameters": described}


def members(cls):
    found = {field.name: "attribute" for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    ours = [base for base in cls.__mro__ if base.__module__.startswith("safemcp")]
    for name in sorted({name for base in ours for name in vars(base)}):
        if name.startswith("_") and name not in PROTOCOLS:
            continue
        if name == "__init__" and cls.__name__ in SUPPLIED:
            continue
        member = getattr(cls, name)
        found[name] = parameters(member) if inspect.isfunction(member) else "attribute"
    return found


def python_names():
    names = {}
    for name in safemcp.__all__:
        value = getattr(safemcp, name)
        if inspect.isclass(value):
            bases = [base.__name__ for base in value.__mro__[1:] if not base.__name__.startswith("_")]
            names[name] = {"bases": bases, "members": members(value)}
        else:
            names[name] = parameters(value)
    return names


def flags(command):
    """For each flag in the command's help: False if it takes no value, its choices if it lists them, or else True."""
    program, *words = command.split()
    text = subprocess.run([script(program), *words, "--help"], capture_output=True, text=True, check=True).stdout
    found = {}
    for line in re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE):
        spellings = line.split(", ")
        value = spellings[-1].split()[1:2]
        choices = re.fullmatch(r"\{(.*)\}", value[0]) if value else None
        for spelling in spellings:
            found[spelling.split()[0]] = choices[1].split(",") if choices else bool(value)
    return found


def start_server(name, directory):
    """With every tool listed. The host only makes the git server list its remote tools: nothing connects to it."""
    if name != "git":
        return Wire(script(f"safemcp-{name}"), directory)
    subprocess.run(["git", "init", "--quiet", directory], check=True)
    return Wire(script("safemcp-git"), "-r", directory, "--allow-host", "example.org")


def shape(schema, definitions):
    """A schema's meaning, without the spelling."""
    if "$ref" in schema:
        return shape(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    described = {"types": []}
    for branch in schema.get("anyOf") or schema.get("oneOf") or ():
        inner = shape(branch, definitions)
        described = inner | described | {"types": sorted({*described["types"], *inner["types"]})}
    if "type" in schema:
        described["types"] = sorted(schema["type"]) if isinstance(schema["type"], list) else [schema["type"]]
    if "properties" in schema:
        described["fields"] = {name: shape(field, definitions) for name, field in schema["properties"].items()}
        described["required"] = sorted(schema.get("required", []))
    if "items" in schema:
        described["items"] = shape(schema["items"], definitions)
    if "enum" in schema:
        described["choices"] = schema["enum"]
    if schema.get("default") is not None:
        described["default"] = schema["default"]
    return described


def tools(server):
    described = {}
    for name, tool in server.tools().items():
        schemas = {"arguments": tool["inputSchema"], "result": tool.get("outputSchema")}
        described[name] = {key: shape(each, each.get("$defs", {})) for key, each in schemas.items() if each}
    return described


def record(folder):
    served = {}
    for name in SERVERS:
        with tempfile.TemporaryDirectory() as directory, start_server(name, directory) as server:
            served[name] = tools(server)
    surfaces = {"names": python_names(), "flags": {command: flags(command) for command in COMMANDS}, "tools": served}
    for name, surface in surfaces.items():
        (folder / f"{name}.json").write_text(one_entry_a_line(surface) + "\n")


def one_entry_a_line(value, depth=0):
    if not isinstance(value, dict) or not value or depth == 3 or len(json.dumps(value)) < 100:
        return json.dumps(value)
    indent = " " * (depth + 1)
    lines = [f"{indent}{json.dumps(key)}: {one_entry_a_line(inner, depth + 1)}" for key, inner in value.items()]
    return "{\n" + ",\n".join(lines) + "\n" + indent[1:] + "}"


if __name__ == "__main__":
    record(Path(sys.argv[1]))
