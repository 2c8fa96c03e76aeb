"""The hosts that a server will need once it is confined, as far as its entry shows them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from safemcp.audit.model._finding import Unreadable
from safemcp.audit.readers.clients._entry import Entry, with_defaults
from safemcp.audit.readers.clients._withholding import is_opaque
from safemcp.audit.rules._secrets import named_arguments, secret_in
from safemcp.audit.rules._settings import setting_findings
from safemcp.audit.syntax._command_line import Program, base_name
from safemcp.audit.syntax._source import read_text
from safemcp.core.errors import PolicyError
from safemcp.core.policy.policy import Policy

# Where each runner is told of its registry, and the stand-ins for when nothing tells it. `.invalid` never resolves.
REGISTRY_VARIABLES = {
    "npm": ("npm_config_registry", "NPM_CONFIG_REGISTRY"),
    "python": ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"),
}
REGISTRY_FLAGS = ("--registry", "--default-index", "--index-url", "-i")
_STAND_INS = {"npm": ["npm-registry.invalid"], "python": ["python-index.invalid", "python-files.invalid"]}
_STAND_IN_NOTES = {
    "npm": "Replace npm-registry.invalid with the host that `npm config get registry` prints.",
    "python": "Replace the two .invalid names with your package index and the host that serves its files.",
}
_SERVICES = {
    "github": "api.github.com",
    "gitlab": "gitlab.com",
    "slack": "slack.com",
    "brave": "api.search.brave.com",
    "google-maps": "maps.googleapis.com",
    "notion": "api.notion.com",
    "stripe": "api.stripe.com",
}
_PORTS = {"postgres": 5432, "postgresql": 5432, "mysql": 3306, "redis": 6379, "mongodb": 27017}


class Needs(NamedTuple):
    hosts: list[str]
    variables: list[str]  # NAME=value, to tell a package runner of its registry.
    notes: list[str]


def needed_hosts(entry: Entry, program: Program) -> Needs:
    needs = _registry(entry, program)
    needs.hosts.extend(named_hosts(entry, program))
    needs.notes.append("Any other host that it needs is named on stderr when refused.")
    return needs


def named_hosts(entry: Entry, program: Program) -> Iterator[str]:
    """Those in the entry's URLs, and that of the service which its package is named after."""
    for word in entry.argv:
        yield from hosts_in(word.value)
    for node in entry.node["env"].mapping.values():
        yield from hosts_in(node.text)
    package = base_name(program.name) if program.name.startswith("/") else program.name.lower()
    for service, host in _SERVICES.items():
        if re.search(rf"(?<![a-z]){service}(?![a-z.:])", package):
            yield host


def hosts_in(text: str) -> Iterator[str]:
    for url in re.findall(r"(?<![a-z+])[a-z+]{2,20}://[^\s,'\"]+", with_defaults(text)):
        with suppress(ValueError, PolicyError):
            parts = urlsplit(url)
            after = parts.path + parts.query + parts.fragment  # With an @ here, the "host" is half a password.
            if parts.hostname and "@" not in after and not is_opaque(parts.hostname):
                port = parts.port or _PORTS.get(parts.scheme)
                name = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
                (host,) = Policy(hosts=[f"{name}:{port}" if port else name]).hosts
                if not any(setting_findings("hosts", host, 0, "")):
                    yield host


def _users_registry(ecosystem: str) -> str:
    """The registry in the settings of whoever runs the audit, which the sandbox's private HOME would hide."""
    found = [os.environ.get(name, "") for name in REGISTRY_VARIABLES[ecosystem]]
    if ecosystem == "npm":
        with suppress(Unreadable):
            settings = read_text(Path(os.path.expanduser("~/.npmrc")))
            found += re.findall(r"(?m)^[ \t]*+registry[ \t]*=[ \t\"']*([^\s\"']+)", settings)[-1:]
    url = re.sub(r"://.*@", "://", next(filter(None, found), ""))
    return url if any(hosts_in(url)) and not is_opaque(url) and not secret_in("", url) else ""


def _registry(entry: Entry, program: Program) -> Needs:
    """Hosts, variables and notes that let a package runner fetch."""
    ecosystem = program.ecosystem
    if not ecosystem or any(name in REGISTRY_FLAGS for name, _ in named_arguments(program.runner)):
        return Needs([], [], [])
    if any(any(hosts_in(entry.node["env"][name].text)) for name in REGISTRY_VARIABLES[ecosystem]):
        return Needs([], [], [])
    if url := _users_registry(ecosystem):
        name = "PIP_INDEX_URL" if base_name(program.runner[0]) == "pipx" else REGISTRY_VARIABLES[ecosystem][0]
        return Needs(list(hosts_in(url)), [f"{name}={url}"], [])
    return Needs(list(_STAND_INS[ecosystem]), [], [_STAND_IN_NOTES[ecosystem]])
