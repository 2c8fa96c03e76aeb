"""MCP client configurations: each server in one, judged by the command that starts it."""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace

from safemcp.audit.model._container import Container, Fact
from safemcp.audit.model._finding import NOTE, Finding, Severity, Unreadable
from safemcp.audit.readers._docker_run import ENGINES, container_from_argv
from safemcp.audit.readers.clients._entry import Entry, is_path, kind_of, roots_of, with_defaults
from safemcp.audit.readers.clients._known_clients import Client, client_of
from safemcp.audit.readers.clients._layouts import lists_servers, named_entries, server_tables, standard_entry
from safemcp.audit.readers.clients._own_servers import flag_settings, own_server, server_named
from safemcp.audit.readers.clients._replacement import replacement
from safemcp.audit.rules._containers import audit_container
from safemcp.audit.rules._secrets import named_arguments, secret_findings
from safemcp.audit.rules._settings import root_findings, setting_findings
from safemcp.audit.rules._versions import findings_in
from safemcp.audit.syntax._command_line import Program, base_name, commands_in, program_of, split
from safemcp.audit.syntax._node import Node
from safemcp.audit.syntax._source import Source

MAX_WORDS, _MAX_COMMANDS = 1000, 100
URLS = ("url", "serverUrl", "httpUrl")
# These start the server somewhere that the entry does not describe.
ELSEWHERE = (*ENGINES, "docker-compose", "kubectl", "ssh", "bwrap", "firejail", "nsjail", "sandbox-exec", "srt")
# What a script does on the way to starting its server.
PREPARATION = {"cd", "export", "source", ".", "set", "unset", "echo", "printf", "cat", "mkdir", "sleep", "true", "fi"}
PREPARATION |= {"[", "test", "}", "done", "nvm", "pwd", "id", "dirname", "which", "pass", "secret-tool", "security"}
SECRET_TABLES = ("env", "headers", "http_headers", "auth", "oauth", "settings", "with")


def recognises(source: Source) -> bool:
    return bool(client_of(source.path)) or any(lists_servers(table) for _, table in server_tables(source))


def audit(source: Source) -> Iterator[Finding | Unreadable]:
    if source.root and not isinstance(source.root.value, dict):
        raise Unreadable("not a client configuration; it should be one object", source.root.line)
    for key, node in source.root.mapping.items():
        if key != "mcpServers" and key.lower().replace("-", "") == "mcpservers":
            yield Unreadable(f"clients ignore the key {key}; spell it mcpServers", node.line)
    for client, table in server_tables(source):
        yield from audit_servers(client, table)


def audit_servers(client: Client, table: Node) -> Iterator[Finding | Unreadable]:
    if table.text:
        yield Unreadable("the servers should be an object with a key for each name", table.line)
    for name, node in named_entries(table):
        try:
            yield from _each_once(_entry_findings(Entry(client, name, standard_entry(node))))
        except Unreadable as problem:
            yield problem


def _each_once(findings: Iterable[Finding]) -> Iterable[Finding]:
    """A secret in a script is met twice: in the script, and in the command that has it."""
    distinct: dict[object, Finding] = {}
    for finding in findings:
        key = (finding.line, finding.secret) if finding.secret else finding
        distinct[key] = finding
    return distinct.values()


def _secrets(entry: Entry, words: list[Fact]) -> Iterator[Finding]:
    node = entry.node
    tables = [node[key] for key in SECRET_TABLES]
    values = [(name, item.text, item.line) for table in tables for name, item in table.mapping.items()]
    values += [(key, node[key].text, node[key].line) for key in (*URLS, "bearer_token", "apiKey")]
    named = named_arguments([word.value for word in words])
    values += [(name, value, word.line) for word, (name, value) in zip(words, named, strict=True)]
    for name, value, line in values:
        fix = f"Revoke it if the file was shared. {entry.client.secret_fix}"
        yield from secret_findings(name, with_defaults(value), line, entry.name, fix)


def _entry_findings(entry: Entry) -> Iterator[Finding]:
    node, words = entry.node, entry.argv
    if not (words and words[0].value) and not any(node[key].text for key in URLS):
        if not any(key in node for key in entry.client.defined_elsewhere):
            raise Unreadable("a server has neither a command nor a url; give it one", node.line)
        yield from _secrets(entry, [])
        if not entry.is_off:
            message = "An extension or another file defines this server, so its command is not audited here."
            yield Finding(NOTE, Severity.INFO, node.line, message, "", entry.name)
        return
    if len(words) > MAX_WORDS:
        raise Unreadable(f"a server has more than {MAX_WORDS:,} arguments; move them to a file", node.line)
    entry = with_line_split(entry)
    words = entry.argv
    yield from _secrets(entry, words)
    if entry.is_off or not words:
        return
    commands = list(commands_in([word.value for word in words], node.line))
    if len(commands) > _MAX_COMMANDS:
        raise Unreadable(f"a server's script has more than {_MAX_COMMANDS} commands; move it to a file", node.line)
    for command in commands:
        if base_name(command[0]) not in PREPARATION:
            yield from _command_findings(entry, command)


def with_line_split(entry: Entry) -> Entry:
    """Cursor takes a whole line as the command. A path with a space in it is no such line."""
    if len(entry.argv) != 1 or " " not in entry.argv[0].value.strip():
        return entry
    text, line = entry.argv[0]
    parts = next(split(text, line, windows=True))
    if not parts:
        return entry
    command, *arguments = parts
    if is_path(command) and not any(argument.startswith(("-", "/")) for argument in arguments):
        return entry
    fields = {"command": Node(command, line), "args": Node([Node(argument, line) for argument in arguments], line)}
    return replace(entry, node=Node(entry.node.mapping | fields, entry.node.line))


def _container_findings(entry: Entry, container: Container) -> Iterator[Finding]:
    container.name = entry.name
    container.serves_tools = True
    for at, variable in enumerate(container.environment):
        passed = entry.node["env"][variable.name].text
        if passed and not variable.inline:  # `-e NAME` takes its value from the entry.
            container.environment[at] = variable._replace(value=passed)
    for finding in audit_container(container):
        if finding.rule != "inline-secret":  # Those are reported already, with this client's remedy.
            yield finding
    for at, word in enumerate(container.command):
        if server := server_named(word.value, [each.value for each in container.command[at + 1 : at + 2]]):
            for key, (value, line) in flag_settings(server, container.command[at + 1 :]):
                if key not in ("read", "write"):  # Inside a container, / is the container's.
                    yield from setting_findings(key, value, line, entry.name)
            return


def _command_findings(entry: Entry, command: list[str]) -> Iterator[Finding]:
    words = [Fact(with_defaults(value), line) for value, line in entry.facts(command)]
    without_tables = replace(entry, node=Node(None, 0))  # `env` and `headers` have been searched.
    yield from _secrets(without_tables, words)
    container = container_from_argv([word.value for word in words], entry.node.line, [word.line for word in words])
    if container:
        yield from _container_findings(entry, container)
        return
    for value, line in words:
        yield from findings_in(value, line, entry.name)
    program = program_of(command)
    if server := own_server(program):
        arguments = words[len(program.runner) + 1 :]
        for key, (value, line) in flag_settings(server, arguments):
            value = _from_cwd(entry, value) if key in ("read", "write") else value
            yield from setting_findings(key, value, line, entry.name)
    elif base_name(program.name) in ELSEWHERE or entry.node["sandboxEnabled"].flag:
        message = f"{entry.name} runs in a sandbox, container or machine that this audit cannot see into."
        fix = "Audit that place's own configuration, or run `safemcp audit --self` in it."
        yield Finding("unconfined-server", Severity.LOW, entry.node.line, message, fix, entry.name)
    else:
        yield from _unconfined(entry, program, words)


def _from_cwd(entry: Entry, path: str) -> str:
    cwd = entry.node["cwd"].text
    return posixpath.normpath(posixpath.join(cwd, path)) if cwd and path.startswith(".") else path


def _unconfined(entry: Entry, program: Program, words: list[Fact]) -> Iterator[Finding]:
    kind = kind_of(program)
    fix = replacement(entry, program)
    line = entry.node.line
    # Most servers are started this way, so by itself it does not fail the audit. Running the model's code does.
    severity = Severity.HIGH if kind == "code" else Severity.MEDIUM
    doing = "runs the model's commands" if kind == "code" else "runs"
    message = f"{entry.name} {doing} with all of your files, credentials and network."
    yield Finding("unconfined-server", severity, line, message, fix, entry.name)
    if kind in ("code", "web"):
        message = f"{entry.name} connects wherever the model asks, your private network included."
        advice = "Start it with `safemcp run`, and an --allow-host for each host that it needs."
        yield Finding("open-egress", Severity.MEDIUM, line, message, advice, entry.name)
    for root in map(with_defaults, roots_of(program)):
        at = next((word.line for word in words if root in (word.value, word.value.partition("=")[2])), line)
        for finding in root_findings(_from_cwd(entry, root), at, entry.name):
            yield replace(finding, fix=fix)
