"""Finding files, choosing their syntax and format, and auditing each."""

import os
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from safemcp.audit.model._finding import Finding, Unreadable, UnsetVariable, placed
from safemcp.audit.readers import _dockerfile
from safemcp.audit.readers._formats import FORMATS
from safemcp.audit.readers.clients._known_clients import client_of
from safemcp.audit.rules._secrets import without_secrets
from safemcp.audit.syntax._json import load_json
from safemcp.audit.syntax._node import Node
from safemcp.audit.syntax._source import Source, read_text
from safemcp.audit.syntax._toml import load_toml
from safemcp.audit.syntax._variables import TEMPLATE
from safemcp.audit.syntax._yaml import load_yaml

Results = list[Finding | Unreadable]

MAX_SECONDS = 10

_SKIPPED = {".git", ".hg", ".svn", "node_modules", "site-packages", "__pycache__", ".mypy_cache", ".tox", ".terraform"}
_DATA = re.compile(
    r"(?<!-lock)\.(ya?ml|jsonc?|code-workspace|toml)(?:\.(?:j2|jinja2?|tpl|tmpl|gotmpl|template))?$", re.I
)
# In a searched directory, a file that does not parse matters only if it looks like one of ours.
_OUR_NAME = re.compile(r"compose\b|devcontainer|(?:mcp|claude|desktop_config)\.json|safemcp|inspect", re.I)
_IMAGE_NAME = re.compile("(?:docker|container)file", re.I)
_OUR_TEXT = re.compile(
    r'^(?:services|apiVersion|kind) *:|"(?:apiVersion|HostConfig|mcp|servers)"|mcp_?[sS]ervers|"context_servers"', re.M
)
# After any comments, a `[table]` or a `key =`.
_TOML_START = re.compile(r"(?>(?:\s*+#.*+)*)\s*+(?:\[[A-Za-z_][^\n]*\]\s|[\w.]++ *=)")
_UNKNOWN = (
    "not a Compose file, Kubernetes manifest, `docker inspect` output, Dockerfile, devcontainer.json, "
    "MCP client configuration or safemcp policy; name one of those"
)


def _has_our_name(path: Path) -> bool:
    return bool(_OUR_NAME.search(path.name) or client_of(path))


def documents_in(name: str, text: str) -> list[Node]:
    match = _DATA.search(name)
    suffix = match[1].lower() if match else ""
    if suffix == "toml":
        return load_toml(text)
    if suffix in ("json", "jsonc", "code-workspace"):
        return load_json(text)
    if not suffix and _dockerfile.recognises(Source(Path(name), text)):
        return []
    if not suffix and _TOML_START.match(text):
        return load_toml(text)
    try:
        return load_yaml(text)
    except Unreadable:
        if text.lstrip().startswith(("{", "[", "//", "/*")):
            return load_json(text)
        raise


class _TooSlow(Exception):
    """Not an Unreadable, which the formats catch in order to carry on."""


@contextmanager
def _bounded() -> Iterator[None]:
    """A file within every size limit can still pair thousands of pods with thousands of policies, and the like."""

    def expire(*_: object) -> None:
        raise _TooSlow

    if not hasattr(signal, "setitimer"):  # Windows
        yield
        return
    previous = signal.signal(signal.SIGVTALRM, expire)
    # It repeats, since Python discards an exception that is raised while a finalizer runs.
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS, MAX_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def audit_text(path: Path, text: str, named: bool = True, included: set[str] | None = None) -> Results | None:
    """None for a file that turned up in a search and is none of our business.

    The real path of each file that this one includes is added to `included`.
    """
    try:
        with _bounded():
            return _audit_text(path, text, named, set() if included is None else included)
    except _TooSlow:
        return [Unreadable(f"it takes more than {MAX_SECONDS} seconds of processor time; split it", 0, str(path))]


def _audit_text(path: Path, text: str, named: bool, included: set[str]) -> Results | None:
    try:
        source = Source(path, text, documents_in(path.name, text), named, included)
    except Unreadable as error:
        if not (named or _has_our_name(path) or _OUR_TEXT.search(text)):
            return None
        return [_parse_failure(error, path, text)]
    reader = next((reader for reader in FORMATS if reader.recognises(source)), None)
    if reader is None:
        return [Unreadable(_UNKNOWN, 0, str(path))] if named else None
    results: Results = []
    try:
        for item in reader.audit(source):  # One at a time, to keep what was found before an error.
            results.append(item)
    except Unreadable as error:
        results.append(error)
    findings = [item for item in results if isinstance(item, Finding)]
    results = [*without_secrets(findings), *(item for item in results if isinstance(item, Unreadable))]
    return [placed(item, item.file or str(path), item.line) for item in results]


def _parse_failure(error: Unreadable, path: Path, text: str) -> Unreadable:
    """Where a template's marks may be what broke the syntax, they are the more useful thing to name."""
    if error.reason.startswith(("not valid", "a mapping")) and (mark := re.search(r"\{[{%]|<%", text)):
        return Unreadable(TEMPLATE, text.count("\n", 0, mark.start()) + 1, str(path))
    return Unreadable(error.reason, error.line, str(path))


def _audit_file(path: Path, named: bool, included: set[str]) -> Results | None:
    try:
        text = read_text(path)
    except Unreadable as error:
        # Large JSON, or a picture, is nearly always data. Large or unreadable YAML may well be manifests.
        maybe_ours = path.suffix.lower() in (".yaml", ".yml", ".toml") or _dockerfile.NAME.search(path.name)
        is_data = error.reason.startswith(("larger", "not text")) and not maybe_ours
        ignored = is_data and not named and not _has_our_name(path)
        return None if ignored else [Unreadable(error.reason, 0, str(path))]
    return audit_text(path, text, named, included)


def audit_path(path: Path, exclude: Sequence[str] = ()) -> Iterator[Results]:
    """The results for a file, or for each file of ours under a directory."""
    included: set[str] = set()
    if not os.path.isdir(path):
        yield _audit_file(path, named=True, included=included) or []
        return
    audited: dict[Path, Results] = {}
    for candidate in _search(path, exclude):
        if isinstance(candidate, Unreadable):
            yield [candidate]
        elif (results := _audit_file(candidate, named=False, included=included)) is not None:
            audited[candidate] = results
    for file, results in audited.items():
        if os.path.realpath(file) in included:  # The including project has said which of its variables lack a value.
            results = [item for item in results if not isinstance(item, UnsetVariable)]
        yield results
    if not audited:
        yield [Unreadable("no deployment or MCP configuration was found here; check the path", 0, str(path))]


def _search(top: Path, exclude: Sequence[str]) -> Iterator[Path | Unreadable]:
    """The files whose names could be ours. Links to directories are not followed."""
    pending = [top]
    while pending:
        directory = pending.pop()
        try:
            with os.scandir(directory) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            yield Unreadable(f"{error.strerror}; check its permissions, or use --exclude", 0, str(directory))
            continue
        for entry in entries:
            child = directory / entry.name
            spellings = (entry.name, str(child), str(child.relative_to(top)))
            if any(fnmatchcase(spelling, os.path.normpath(glob)) for glob in exclude for spelling in spellings):
                continue
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in _SKIPPED:
                    pending.append(child)
            elif (_DATA.search(entry.name) or _IMAGE_NAME.search(entry.name)) and os.path.isfile(child):
                yield child
