"""The entry to use in place of an unconfined one. It never holds a secret, nor a value that might be one."""

import json
import posixpath
import re

from safemcp.audit.readers.clients._entry import Entry, is_path, kind_of, roots_of, with_defaults
from safemcp.audit.readers.clients._known_clients import CODEX, CONTINUE, CRUSH, GOOSE, OPENCODE, VS_CODE
from safemcp.audit.readers.clients._needed_hosts import needed_hosts
from safemcp.audit.readers.clients._tokens import hints, tokens
from safemcp.audit.readers.clients._withholding import is_opaque, shown_arguments, shown_environment
from safemcp.audit.rules._secrets import named_arguments
from safemcp.audit.rules._settings import too_broad
from safemcp.audit.rules._versions import upgraded
from safemcp.audit.syntax._command_line import Program

PROJECT = "/path/to/project"

_ENVIRONMENT_KEYS = {OPENCODE: "environment", GOOSE: "envs"}
_SCRIPT = re.compile(r"\.(?:[cm]?js|ts|py|rb|sh|jar|php)$")
_CD = re.compile(r"""(?:^|[;&] *)cd ["']?([^;&"']*[^;&"' ])""")
_PATH_VARIABLE = re.compile("_(DIR|FILE|PATH)$")
_FILE = re.compile(r"[^/.]\.\w{1,7}$")


def replacement(entry: Entry, program: Program) -> str:
    """A fix that ends with the entry: JSON, or for Codex an inline TOML table."""
    kind = kind_of(program)
    notes: list[str] = []
    if kind == "filesystem":
        command = "safemcp-filesystem"
        args = [_narrowed(word) for word in program.arguments if not word.startswith("-")]
    elif kind == "git":
        command = "safemcp-git"
        args = _git_arguments(entry, program)
    else:
        command = "safemcp"
        args, notes = _run_arguments(entry, program)
    fields = _command_fields(entry, command, args)
    fields |= {key: entry.node[key].text for key in ("cwd", "envFile") if entry.node[key].text}
    if command == "safemcp":
        shown, withheld = shown_environment(entry)
        passed = [*entry.node["env_vars"].texts, *withheld]
        if shown:
            fields[_ENVIRONMENT_KEYS.get(entry.client, "env")] = shown
        if passed and entry.client.passed_on:
            fields[entry.client.passed_on] = passed
        nothing_withheld = [upgraded(_narrowed(word.value)) for word in entry.argv]
        if withheld or args[-len(entry.argv) :] != nothing_withheld:
            notes.append("Values that may be secret are left as names for you to supply.")
    if PROJECT in args:
        notes.append(f"Replace {PROJECT} with a directory that holds only what it needs, any script included.")
    written = _toml(fields) if entry.client is CODEX else json.dumps(fields)
    return " ".join([*notes, f"Use this entry: {written}"])


def _narrowed(word: str) -> str:
    """An argument, with `/` or a home directory in it replaced by a stand-in for the project."""
    flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
    return flag + equals + PROJECT if too_broad(with_defaults(value)) else word


def _git_arguments(entry: Entry, program: Program) -> list[str]:
    repositories = [value for name, value in named_arguments(program.arguments) if name in ("-r", "--repository")]
    if not repositories and not entry.client.starts_in_project:
        repositories = [PROJECT]
    return [word for path in repositories for word in ("-r", _narrowed(path))]


def _run_arguments(entry: Entry, program: Program) -> tuple[list[str], list[str]]:
    """The arguments of `safemcp` that run the same command confined, and notes on them."""
    hosts, registry_variables, notes = needed_hosts(entry, program)
    variables = [*entry.node["env"].mapping, *entry.node["env_vars"].texts, *registry_variables]
    found = tokens(entry, program)
    args = ["run"]
    for path, flag in _grants(entry, program).items():
        args += [flag, path]
    for name in dict.fromkeys(variables):
        args += ["--secret", f"{name}={found[name]}"] if found.get(name) else ["--env", name]
    notes += hints(entry, {name: host for name, host in found.items() if not host})
    for host in dict.fromkeys(hosts):
        if host not in found.values():
            args += ["--allow-host", host]
    args.append("--")
    broad = {root for root in roots_of(program) if too_broad(with_defaults(root))}
    for word in shown_arguments(entry, [fact.value for fact in entry.argv]):
        args.append(_narrowed(word) if word.split("=")[-1] in broad else word)
    if entry.node["envFile"]:
        notes.append("Add --env NAME for each variable in its envFile.")
    return args, notes


def _grants(entry: Entry, program: Program) -> dict[str, str]:
    """Each directory that the entry names, with the flag that grants it."""
    entered = [path for word in entry.argv for path in _CD.findall(word.value)]
    runners_own = roots_of(Program([], "", program.runner[1:]))
    working_directories = [entry.node["cwd"].text, *entered, *runners_own]
    in_variables = [node.text for name, node in entry.node["env"].mapping.items() if _PATH_VARIABLE.search(name)]
    named = [*working_directories, *roots_of(program), *in_variables]
    paths = [path for path in named if is_path(with_defaults(path)) and not is_opaque(path)]

    # A relative script is inside its working directory. Granting "." would grant wherever the client starts.
    is_inside = any(working_directories) and not re.match(r"[/~$]|[A-Za-z]:", program.name)
    script = program.name if _SCRIPT.search(program.name) and not is_inside else None
    if script:
        paths.append(script)

    grants: dict[str, str] = {}
    for path in paths:
        directory = path
        if _FILE.search(path):  # A data file is written through its directory.
            directory = posixpath.dirname(path) or "."
        if path == script:  # A script needs the package around it.
            directory = re.sub(r"(?:^|/)(?:dist|build|src|bin)$", "", directory) or "."
        grants.setdefault(_narrowed(directory), "--read-only" if _SCRIPT.search(path) else "--write")
    return grants


def _command_fields(entry: Entry, command: str, args: list[str]) -> dict[str, object]:
    """The start of an entry that runs this command, in the client's own shape."""
    if entry.client is OPENCODE:
        return {"type": "local", "command": [command, *args]}
    if entry.client is GOOSE:
        return {"name": entry.name, "type": "stdio", "enabled": True, "cmd": command, "args": args}
    fields: dict[str, object] = {}
    if entry.client is CONTINUE or entry.node["name"]:
        fields["name"] = entry.name
    if entry.client in (VS_CODE, CRUSH) or entry.node["type"]:
        fields["type"] = "stdio"
    return fields | {"command": command, "args": args}


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
