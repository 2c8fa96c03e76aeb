"""The files behind a Compose project: `.env`, overrides, `include` and `extends`, put together as Compose does.

A file is read in a context: the directory that its relative paths start from, and the variables that it sees. An
included file has a context of its own, and one file may be read in several. Each reading gets its own range of line
numbers, as if all were joined end to end. So after any merge, a value's line still tells its file and its context.
"""

import bisect
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from safemcp.audit.model._finding import Unreadable
from safemcp.audit.readers.compose._merge import merge
from safemcp.audit.rules._secrets import secret_in
from safemcp.audit.syntax._node import Node
from safemcp.audit.syntax._source import MAX_BYTES, Source, read_text
from safemcp.audit.syntax._variables import Variables
from safemcp.audit.syntax._yaml import load_yaml

WORKLOADS = ("services", "jobs")
RESOURCES = ("volumes", "networks", "secrets", "configs")

_MAX_DEPTH = 20
_MAX_READINGS = 1000
_MAX_INHERITED = 100_000
_ASSIGNMENT = re.compile(r"""^[ \t]*+(?:export[ \t]++)?(\w++)[ \t]*+[=:][ \t]*+(?:"([^"]*+)"|'([^']*+)'|(.*))""", re.M)

# Each definition, by its section and name: ("services", "web").
Model = dict[tuple[str, str], Node]


class _Context(NamedTuple):
    directory: str  # Relative to the audited file's own directory, or absolute.
    variables: frozenset[tuple[str, str]]


@dataclass
class _Reading:
    path: Path
    context: _Context
    variables: Variables
    offset: int  # What was added to the file's own line numbers.
    documents: list[Node]
    model: Model | None = None


def read_variables(paths: Sequence[Path], inherited: dict[str, str]) -> dict[str, str]:
    """The variables of those env files that exist. A later file wins over an earlier, and `inherited` over all."""
    variables = Variables(dict(inherited))
    for path in filter(os.path.isfile, paths):
        try:
            text = read_text(path)
        except Unreadable as error:
            raise Unreadable(error.reason, 0, os.path.normpath(path)) from None
        for name, double_quoted, single_quoted, bare in _ASSIGNMENT.findall(text):
            value = single_quoted or variables.expand(double_quoted or bare.partition(" #")[0].strip(), 0)
            # What is never substituted can never be printed.
            if name not in inherited and not secret_in(name, value):
                variables.values[name] = value
    return variables.values


class Project:
    def __init__(self, source: Source) -> None:
        self.problems: list[Unreadable] = []  # Parts that could not be read. The rest is still audited.
        self._source = source
        self._readings: list[_Reading] = []
        self._by_file: dict[tuple[str, _Context], _Reading] = {}
        self._lines = self._size = self._inherited = 0
        variables = read_variables([source.path.parent / ".env"], {})
        self._top = _Context(".", frozenset(variables.items()))
        self._add(source, self._top)

    def model(self, paths: Sequence[Path]) -> Model:
        """What `docker compose -f PATH -f PATH ...` would start."""
        return self._stack(paths, self._top, including=())

    def documents(self) -> list[Node]:
        """Every document read so far, as written."""
        return [document for reading in self._readings for document in reading.documents]

    def locate(self, line: int) -> tuple[str, int]:
        reading = self._reading_at(line)
        return os.path.normpath(reading.path), line - reading.offset

    def text(self, node: Node) -> str:
        """A value, with the variables of its context substituted."""
        return self._reading_at(node.line).variables.expand(node.text, node.line)

    def host_path(self, written: str, line: int) -> str:
        """A host path written at this line, as the audited file would have to write it."""
        directory = self._reading_at(line).context.directory
        if directory == "." or re.match(r"[/~$%\\]|[A-Za-z]:", written):
            return written
        path = posixpath.normpath(posixpath.join(directory, written))
        return path if path.startswith(("/", ".")) else f"./{path}"

    def file(self, name: Node) -> Path:
        """The file that a value names."""
        return self._source.path.parent / self.host_path(self.text(name).replace("\0", ""), name.line)

    def _local_file(self, name: Node) -> Path:
        written = self.text(name)
        if not written:
            raise Unreadable("a file's name is missing; write it as a string", name.line)
        if re.search(r"\$|://|^git@|\0", written):
            raise Unreadable("it names a remote or variable file; audit `docker compose config` instead", name.line)
        return self.file(name)

    def _reading_at(self, line: int) -> _Reading:
        after = bisect.bisect_left(self._readings, line, key=lambda reading: reading.offset)
        return self._readings[max(after - 1, 0)]

    def _add(self, source: Source, context: _Context) -> _Reading:
        self._size += len(source.text)
        if self._size > MAX_BYTES or len(self._readings) >= _MAX_READINGS:
            raise Unreadable(f"the project exceeds {_MAX_READINGS:,} files or {MAX_BYTES >> 20} MiB; split it")
        documents = [_shifted(document, self._lines) for document in source.documents]
        reading = _Reading(source.path, context, Variables(dict(context.variables)), self._lines, documents)
        self._readings.append(reading)
        self._by_file[os.path.realpath(source.path), context] = reading
        self._lines += source.text.count("\n") + 1
        return reading

    def _read(self, path: Path, context: _Context) -> _Reading:
        if known := self._by_file.get((os.path.realpath(path), context)):
            return known
        try:
            text = read_text(path)
            return self._add(Source(path, text, load_yaml(text)), context)
        except Unreadable as error:
            raise Unreadable(error.reason, error.line, os.path.normpath(path)) from None

    def _stack(self, paths: Sequence[Path], context: _Context, including: tuple[str, ...]) -> Model:
        """Files laid one over another. `including` holds the files whose `include` led here."""
        model: Model = {}
        for path in paths:
            reading = self._read(path, context)
            if reading.model is None:
                reading.model = self._file_model(reading, (*including, os.path.realpath(path)))
            model = _overlaid(model, reading.model)
        return model

    def _file_model(self, reading: _Reading, including: tuple[str, ...]) -> Model:
        model: Model = {}
        for document in reading.documents:
            included: Model = {}
            for entry in document["include"]:
                try:
                    # Where two entries define the same thing, the earlier wins.
                    included = _overlaid(self._include(entry, reading.context, including), included)
                except Unreadable as problem:
                    self.problems.append(problem)
            own = _overlaid(included, _definitions(document))
            model = _overlaid(model, self._with_extends(own))
        return model

    def _include(self, entry: Node, outer: _Context, including: tuple[str, ...]) -> Model:
        names = entry["path"] if entry.mapping else entry
        paths = [self._local_file(name) for name in names]
        if not paths:
            raise Unreadable("an `include` entry has no `path`; give it one", entry.line)
        if len(including) > _MAX_DEPTH or any(os.path.realpath(path) in including for path in paths):
            raise Unreadable(f"`include` loops or is over {_MAX_DEPTH} deep; fix it", entry.line)
        declared = entry["project_directory"]
        directory = self._local_file(declared) if declared.text else paths[0].parent
        env_files = [self._local_file(name) for name in entry["env_file"]]
        if not all(map(os.path.exists, env_files)):
            reason = "an `env_file` of this `include` is missing; create it, or correct the path"
            self.problems.append(Unreadable(reason, entry["env_file"].line))
        inherited = dict(outer.variables)
        variables = read_variables(env_files or [directory / ".env"], inherited)
        self._size += sum(len(value) for name, value in variables.items() if name not in inherited)
        model = self._stack(paths, _Context(self._from_top(directory), frozenset(variables.items())), including)
        self._source.included.update(map(os.path.realpath, paths))
        return model

    def _from_top(self, directory: Path) -> str:
        top = self._source.path.parent
        return os.path.normpath(directory.relative_to(top) if directory.is_relative_to(top) else directory)

    def _with_extends(self, model: Model) -> Model:
        extended = dict(model)
        for section, name in model:
            try:
                if section in WORKLOADS:
                    extended[section, name] = self._extended(model[section, name], section, model, depth=0)
            except Unreadable as problem:
                self.problems.append(problem)
        return extended

    def _extended(self, service: Node, section: str, neighbours: Model, depth: int) -> Node:
        """A service with all that it extends."""
        if not (extends := service["extends"]):
            return service
        if extends["file"]:
            path = self._local_file(extends["file"])
            context = self._reading_at(extends.line).context._replace(directory=self._from_top(path.parent))
            neighbours = {}
            for document in self._read(path, context).documents:
                neighbours = _overlaid(neighbours, _definitions(document))
        name = self.text(extends["service"] or extends)
        parent = neighbours.get((section, name), neighbours.get(("services", name)))
        if parent is None or depth > _MAX_DEPTH:
            raise Unreadable(f"`extends` names no service, loops or is over {_MAX_DEPTH} deep; fix it", extends.line)
        base = self._extended(parent, section, neighbours, depth + 1)
        self._inherited += sum(len(node.value) for node in base.mapping.values() if isinstance(node.value, list | dict))
        if self._inherited > _MAX_INHERITED:
            raise Unreadable(f"`extends` copies more than {_MAX_INHERITED:,} values; split the project", extends.line)
        settings = {key: node for key, node in service.mapping.items() if key != "extends"}
        return merge(base, replace(service, value=settings)) if settings else base


def _definitions(document: Node) -> Model:
    sections = (*WORKLOADS, *RESOURCES)
    return {(section, name): node for section in sections for name, node in document[section].mapping.items()}


def _overlaid(base: Model, over: Model) -> Model:
    model = dict(base)
    for key, node in over.items():
        model[key] = merge(base[key], node) if key in base else node
    return model


def _shifted(node: Node, lines: int) -> Node:
    if not lines:
        return node
    value = node.value
    if isinstance(value, dict):
        value = {key: _shifted(child, lines) for key, child in value.items()}
    elif isinstance(value, list):
        value = [_shifted(child, lines) for child in value]
    return replace(node, value=value, line=node.line + lines)
