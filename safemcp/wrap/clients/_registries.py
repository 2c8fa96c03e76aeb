"""Where npx and uvx fetch from: as the entry says, or else the user's settings, or else the tool itself."""

import functools
import http.client
import os
import re
import socket
import subprocess
import tomllib
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urljoin, urlsplit

from safemcp.audit.readers.clients._entry import Entry
from safemcp.audit.readers.clients._needed_hosts import REGISTRY_FLAGS, REGISTRY_VARIABLES, Needs, hosts_in
from safemcp.audit.rules._secrets import named_arguments
from safemcp.audit.syntax._command_line import Program, base_name
from safemcp.core.policy.hosts import authority, canonical_host, is_address, is_public, split_authority
from safemcp.core.policy.policy import Policy
from safemcp.core.scope import Scope
from safemcp.home import values
from safemcp.home.carried import Carried
from safemcp.home.collect import collect

_INSTALLERS = {"uv": "uv", "uvx": "uv", "pipx": "pip"}
_SECONDS = 15
_MAX_PAGE = 1 << 16
_UNKNOWN = "Its registry could not be found out. Add --allow-host for each host that its stderr names as refused."
_FILES_UNKNOWN = (
    "Its index may keep files on another host. If its stderr names one as refused, add --allow-host for it."
)


def registry_needs(entry: Entry, program: Program) -> Needs:
    ecosystem = program.ecosystem
    tool = _INSTALLERS.get(base_name(program.runner[0]), "npm")
    settings = _settings()
    needs = Needs([host for host, tools in settings.hosts.items() if tool in tools], [], [])
    # A client that is started from the desktop lacks the variables of this shell.
    for each in settings.entries:
        value = settings.variables.get(each.name, "")
        if each.tool == tool and "://" in value and each.name not in entry.node["env"]:
            needs.variables.append(f"{each.name}={value}")

    own = [value for name, value in named_arguments(program.runner) if name in REGISTRY_FLAGS]
    own += [entry.node["env"][name].text for name in REGISTRY_VARIABLES[ecosystem]]
    try:
        url, host = values.url(next(filter(None, own), "") or _default_registry(tool))
    except values.Left:
        needs.notes.append(_UNKNOWN)
        return needs
    needs.hosts.append(host)
    if ecosystem == "python":
        files = [] if any(own) else _file_hosts(url)  # A configuration must not choose where we connect.
        needs.hosts.extend(files)
        if not files:
            needs.notes.append(_FILES_UNKNOWN)
    for flag in dict.fromkeys(flag for host in needs.hosts for flag in _private_grants(host)):
        needs.notes.append(f"Its registry has a private address, which only you can allow. Add: {flag}")
    return needs


def _private_grants(host: str) -> Iterator[str]:
    """A company's mirror needs a second grant. An answer from DNS is no reason to give it unasked."""
    with suppress(OSError, ValueError):
        name, port = split_authority(host)
        if name != "localhost" and not is_address(canonical_host(name)):
            for *_, (address, *_) in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM):
                if not is_public(canonical := canonical_host(str(address))):
                    yield f"--allow-host {authority(canonical, port)}"


def _settings() -> Carried:
    """What `safemcp run` will carry into the server's HOME."""
    return collect(Scope.of(Policy()).rules, os.environ)


def _default_registry(tool: str) -> str:
    """Asks the tool on PATH, never the entry's own: a configuration must not choose what runs here unconfined."""
    if tool == "npm":
        return _output("npm", "config", "get", "registry").strip()
    if tool == "pip":
        found = re.search(r"--index-url.*?\(default\s+(\S+?)\)", _output("pip", "install", "--help"), re.DOTALL)
        return found[1] if found else ""
    if configured := _uvs_index(_settings()):
        return configured
    usage = _output("uv", "tool", "run", "--help")
    found = re.search(r"--default-index.*?default:\s+<(\S+?)>", usage, re.DOTALL)
    return found[1] if found else ""


def _uvs_index(settings: Carried) -> str:
    file = settings.files.get(".config/uv/uv.toml")
    table = tomllib.loads(file.text) if file else {}
    urls = [settings.variables.get(name) for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")]
    urls += [index.get("url") for index in table.get("index", []) if isinstance(index, dict) and index.get("default")]
    return str(next(filter(None, [*urls, table.get("index-url")]), ""))


@functools.cache
def _output(*command: str) -> str:
    """From `/`, so that no project's settings count: the sandbox gets only the user's."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command, cwd="/", stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=_SECONDS
        )
    return ""


@functools.cache
def _file_hosts(index: str) -> list[str]:
    """An index may keep its files on another host, which only its pages name. Nearly every server needs `mcp`."""
    page = f"{index.rstrip('/')}/mcp/"
    try:
        request = urllib.request.Request(page, headers={"Accept": "text/html"})
        with urllib.request.urlopen(request, timeout=_SECONDS) as response:
            text = response.read(_MAX_PAGE).decode(errors="replace")
        links = [urlsplit(urljoin(page, link)) for link in re.findall(r'<a\s[^>]*?href="([^"]+)"', text)]
    except (OSError, ValueError, http.client.HTTPException):
        return []
    places = dict.fromkeys(f"{link.scheme}://{link.netloc}" for link in links)
    return [host for place in places for host in hosts_in(place)]
