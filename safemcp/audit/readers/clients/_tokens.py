"""The tokens in an entry, which `--secret` could keep from its server."""

import re
from collections.abc import Iterator

from safemcp.audit.readers.clients._entry import Entry, is_path, with_defaults
from safemcp.audit.readers.clients._needed_hosts import named_hosts
from safemcp.audit.rules._secrets import named_arguments, secret_in
from safemcp.audit.syntax._command_line import Program

_TOKEN = re.compile(r"(?i)(?:^|_)(?:token|api_?key|pat)$")
# These are signed with, or go into another protocol, so no header holds them as they are.
_NEVER_IN_A_HEADER = re.compile(r"(?i)passw|private|sign|client_secret|^aws_|^pg")


def tokens(entry: Entry, program: Program) -> dict[str, str]:
    """By variable, the host that it is for. It is empty unless the entry has one host, and the name agrees."""
    values = {name: node.text for name, node in entry.node["env"].mapping.items()}
    values |= dict.fromkeys(entry.node["env_vars"].texts, "")
    hosts = set(named_hosts(entry, program))
    return {name: _host_of(name, hosts) for name, value in values.items() if _is_token(name, with_defaults(value))}


def _is_token(name: str, value: str) -> bool:
    if not name.isidentifier() or _NEVER_IN_A_HEADER.search(name) or is_path(value) or "://" in value:
        return False
    return bool(_TOKEN.search(name) or secret_in(name, value))


def _host_of(name: str, hosts: set[str]) -> str:
    if len(hosts) != 1:
        return ""
    [host] = hosts
    return host if name.lower().partition("_")[0] in host.split(".")[-2:-1] else ""


def hints(entry: Entry, variables: dict[str, str]) -> Iterator[str]:
    """For those of `tokens` that the server would still be given, and for any among its arguments."""
    for name, host in variables.items():
        yield f"To keep {name} from the server, put --secret {name}={host or 'HOST'} in place of --env {name}."
    arguments = named_arguments([word.value for word in entry.argv])
    if any(secret_in(name, value) and "://" not in value for name, value in arguments):
        yield "If the server can take its token from a variable, --secret NAME=HOST keeps the value from it."
