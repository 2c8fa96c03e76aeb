"""The flags of `safemcp run` that one entry is given, or why it is left alone."""

import os
import re
import shutil
import site
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from safemcp.audit.model._finding import Unreadable
from safemcp.audit.readers.clients._entry import kind_of
from safemcp.audit.readers.clients._needed_hosts import named_hosts
from safemcp.audit.readers.clients._own_servers import own_server
from safemcp.audit.readers.clients._reader import ELSEWHERE, MAX_WORDS, PREPARATION, URLS
from safemcp.audit.readers.clients._tokens import hints, tokens
from safemcp.audit.syntax._command_line import Program, base_name, commands_in, program_of
from safemcp.audit.syntax._source import read_text
from safemcp.core.policy.secrets import Secret
from safemcp.wrap.clients._config_file import UNDECODED
from safemcp.wrap.clients._needs import need_of
from safemcp.wrap.clients._paths import Paths
from safemcp.wrap.clients._registries import registry_needs
from safemcp.wrap.clients._server import Server, Skipped

Flag = tuple[str, ...]  # With its value, if it has one.

# The client gives an entry's variables to safemcp, which would load code by these before it confines anything.
_LOADING_CODE = re.compile(r"PYTHON[A-Z_]+|LD_[A-Z_]+|GCONV_PATH|OPENSSL_[A-Z_]+")
_HARMLESS = ("PYTHONUNBUFFERED", "PYTHONIOENCODING", "PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED")
_THE_SANDBOXS_OWN = ("HOME", "TMPDIR")
_ASSIGNED = re.compile(r"(?m)^[ \t]*(?:export[ \t]+)?([A-Z_][A-Z0-9_]*)=(?!=*$)")


@dataclass
class Proposal:
    flags: list[Flag] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def propose(server: Server, config: Path, home: str, secrets: Sequence[Secret]) -> Proposal:
    """`home` is where a package runner may keep what it fetches. `secrets` are the person's. Raises Skipped."""
    programs = _programs(server)
    proposal, paths = Proposal(), Paths(server)
    for program in programs:
        need = need_of(program)
        paths.add_program(program, in_project=need.in_project)
        hosts = list(named_hosts(server.entry, program))
        if program.ecosystem:
            registry = registry_needs(server.entry, program)
            hosts += registry.hosts
            proposal.flags += [("--home", home), *(("--env", variable) for variable in registry.variables)]
            proposal.notes += registry.notes
        proposal.flags += [*(("--allow-host", host) for host in hosts), need.flags]
        proposal.notes.append(need.note)
        if not need.names and kind_of(program) in ("web", "code"):
            proposal.notes.append("Add --write DIR and --allow-host HOST for whatever else its work needs.")
    paths.add_variables()
    paths.guard(config)
    names = _variable_names(server, proposal.notes)
    variables = [flag for name in names for flag in _variable_flags(name, secrets)]
    found = {name: host for program in programs for name, host in tokens(server.entry, program).items()}
    proposal.notes += hints(server.entry, {name: host for name, host in found.items() if ("--env", name) in variables})
    flags = [*paths.flags(), *proposal.flags, *variables, _path_flag(server)]
    notes = [*paths.notes, *proposal.notes]
    return Proposal([flag for flag in dict.fromkeys(flags) if flag], [note for note in dict.fromkeys(notes) if note])


def _programs(server: Server) -> list[Program]:
    node, words = server.entry.node, server.words
    if not (words and words[0]):
        if any(node[key] for key in URLS):
            raise Skipped("it is reached by URL, so there is no process here to confine.")
        raise Skipped("it has no command here. If another file defines it, wrap that one.")
    if len(words) > MAX_WORDS:
        raise Skipped(f"it has more than {MAX_WORDS:,} arguments. Move them to a file.")
    if any(UNDECODED in word for word in words):
        raise Skipped("its command is not valid UTF-8. Save the file as UTF-8.")
    try:
        commands = [each for each in commands_in(words, node.line) if base_name(each[0]) not in PREPARATION]
    except Unreadable as problem:
        raise Skipped(f"{problem.reason}.") from None
    programs = [program_of(command) for command in commands]
    if any(map(own_server, programs)):
        raise Skipped("safemcp already confines it.")
    for name in map(base_name, (words[0], *(program.name for program in programs))):
        if name in (*ELSEWHERE, "sudo", "doas", "wsl"):
            raise Skipped(f"{name} starts it beyond the sandbox's reach. `safemcp audit` judges such entries.")
    is_by_name = not re.search(r"[/$]", words[0]) or os.path.isabs(words[0])
    if is_by_name and "PATH" not in node["env"] and not shutil.which(words[0]):
        raise Skipped("its command is not on this PATH. Install it, or write its full path, and wrap again.")
    return programs


def _variable_names(server: Server, notes: list[str]) -> list[str]:
    """The entry's own variables. The sandbox passes on no other."""
    node = server.entry.node
    names = [*node["env"].mapping, *node["env_vars"].texts]
    if file := node["envFile"].text:
        path = os.path.expanduser(file.replace("${workspaceFolder}", server.project))
        try:
            names += _ASSIGNED.findall(read_text(Path(server.project or "/", path)))
        except Unreadable:
            notes.append("Its envFile could not be read. Add --env NAME for each variable in it.")
    for name in names:
        leads_to_user_site = name == "HOME" and site.ENABLE_USER_SITE
        if (_LOADING_CODE.fullmatch(name) and name not in _HARMLESS) or leads_to_user_site:
            why = f"its {name} would also load code into safemcp, outside the sandbox"
            raise Skipped(f"{why}. Set it in the command instead, as `env {name}=... COMMAND`, and wrap again.")
    for name in _THE_SANDBOXS_OWN:
        if name in names:
            notes.append(f"Its {name} is not passed on, since the sandbox has its own.")
    return [name for name in names if name not in _THE_SANDBOXS_OWN and re.fullmatch(r"\w[\w.-]*", name)]


def _variable_flags(name: str, secrets: Sequence[Secret]) -> list[Flag]:
    """How one of the entry's variables reaches the server. Its value stays where it was written."""
    return [("--secret", str(secret)) for secret in secrets if secret.name == name] or [("--env", name)]


def _path_flag(server: Server) -> Flag:
    """A client that is started from the desktop has a minimal PATH, so the entry gets this shell's."""
    if "PATH" in server.entry.node["env"]:
        return ()
    directories = [each for each in os.get_exec_path() if os.path.isabs(each) and os.path.isdir(each)]
    if os.path.isabs(command := server.words[0]) and base_name(command) in ("npx", "npm", "uvx"):
        directories.insert(0, os.path.dirname(command))  # Its node or uv is beside it.
    return ("--env", f"PATH={os.pathsep.join(dict.fromkeys(directories))}")
