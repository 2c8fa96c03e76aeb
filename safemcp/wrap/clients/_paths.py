"""The files and directories to grant, from the paths that an entry names and what is found there."""

import os
import re
from pathlib import Path

from safemcp.audit.readers.clients._entry import is_path, roots_of, with_defaults
from safemcp.audit.readers.clients._withholding import is_opaque
from safemcp.audit.rules._secrets import named_arguments
from safemcp.audit.rules._settings import too_broad
from safemcp.audit.syntax._command_line import Program
from safemcp.core.policy.names import HIDDEN, PROTECTED, built_in, fold
from safemcp.core.policy.paths import within, within_any
from safemcp.wrap.clients._server import Server, Skipped

READ, WRITE = "--read-only", "--write"

_SCRIPT = re.compile(r"\.(?:[cm]?js|ts|py|rb|sh|jar|php)$")
_FILE = re.compile(r"[^/.]\.\w{1,7}$")
_DATABASE = re.compile(r"(?:sqlite|duckdb)[\w+]*:///([^?]+)|([^:]+\.(?:db|sqlite3?|duckdb))$")
_SQLITE = re.compile(r"\.(?:db|sqlite3?)$")
_CD = re.compile(r"""(?:^|[;&] *)cd ["']?([^;&"']*[^;&"' ])""")
_HOME = re.compile(r"^(?:\$HOME|\$\{(?:env:)?(?:HOME|userHome)\})(?=/|$)")
_PATH_VARIABLE = re.compile(r"(?:^|_)(?:DIRS?|DIRECTORY|DIRECTORIES|FILE|ROOT|DB|CREDENTIALS)$|_PATHS?$", re.I)
_CREDENTIAL = re.compile(r"key|secret|token|pass|cred", re.I)
_ONLY_READ = re.compile(r"config|settings|cert|schema|spec|executable|read-?only|python|(?:^|_)bin|node_path", re.I)
_MANIFESTS = ("package.json", "pyproject.toml")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/nix")  # Every command can read its programs there.
_NEVER = ("/etc", "/dev", "/proc", "/sys", "/boot", "/run")


class Paths:
    """`grants` maps each path to its flag. Raises Skipped where the entry asks for too much, or is unclear."""

    def __init__(self, server: Server) -> None:
        self.grants: dict[str, str] = {}
        self.notes: list[str] = []
        self._server = server
        self._start = server.project  # The server's working directory, or empty if only the client knows.
        entered = [path for word in server.words for path in _CD.findall(word)]
        for directory in filter(None, [server.entry.node["cwd"].text, *entered]):
            self._start = self._located(directory)
            if not _is_broad(self._start):
                self._grant(self._start, READ)

    def add_program(self, program: Program, *, in_project: bool) -> None:
        for name, value in named_arguments(program.runner):
            if name in ("--directory", "--project"):  # uv keeps the project's virtualenv there
                directory = self._place(value)
                self._grant(directory, WRITE)
                self._start = directory if name == "--directory" else self._start
            elif name and is_path(value):
                self._grant(self._place(value), READ)
        if _SCRIPT.search(program.name) and (is_path(program.name) or program.ecosystem != "npm"):
            self._grant(_package_of(self._place(program.name)), READ)
        roots = roots_of(program)
        for name, value in named_arguments(program.arguments):
            if database := _DATABASE.match(value):
                self._add(name, database[1] or database[2])
            elif value in roots or self._is_here(value):
                self._add(name, value)
        if in_project and WRITE not in self.grants.values():
            if self._start:
                self._grant(self._start, WRITE)
            else:
                self.notes.append("It names no directory. Add --write DIR for each that it should work in.")

    def add_variables(self) -> None:
        for name, node in self._server.entry.node["env"].mapping.items():
            if "://" in node.text and (database := _DATABASE.match(node.text)):
                self._add(name, database[1])
            elif _PATH_VARIABLE.search(name) and not re.search("URL|BASE_PATH|API_PATH", name):
                for path in filter(is_path, re.split(r",|:(?=[/~])", node.text)):
                    self._add(name, path)

    def guard(self, config: Path) -> None:
        """A server that could write the configuration could unwrap itself."""
        real = os.path.realpath(config)
        writable = [os.path.realpath(path) for path, flag in self.grants.items() if flag == WRITE]
        if within_any(real, writable) and not built_in(fold(real), PROTECTED):
            self.grants[real] = READ

    def flags(self) -> list[tuple[str, str]]:
        """Writable ones first, since a server starts in the first if its own directory is not granted."""
        return [(flag, path) for flag in (WRITE, READ) for path, given in self.grants.items() if given == flag]

    def _is_here(self, word: str) -> bool:
        """A bare word, such as `data`, is a path if the working directory has it."""
        return bool(self._start and word) and not is_path(word) and os.path.exists(os.path.join(self._start, word))

    def _located(self, word: str) -> str:
        """An absolute path, or one that starts with a variable which the client fills in."""
        path = os.path.expanduser(_HOME.sub("~", with_defaults(word)))
        if self._server.project:
            path = path.replace("${workspaceFolder}", self._server.project)
        if not path.startswith(("/", "$")):
            if not self._start:
                why = "it has a relative path, and only the client knows where it starts"
                raise Skipped(f"{why}. Write the full path, and wrap again.")
            path = os.path.join(self._start, path)
        return os.path.normpath(path)

    def _place(self, word: str) -> str:
        """Locate a path. A relative one works only if the server can start where it did."""
        path = self._located(word)
        if not with_defaults(word).startswith(("/", "~", "$")):
            self._grant(self._start, READ)
        return path

    def _add(self, name: str, word: str) -> None:
        if _CREDENTIAL.search(name):  # The value may be the secret itself, so it is never shown unless it is a file.
            path = os.path.expanduser(_HOME.sub("~", word))
            if os.path.isabs(path) and os.path.isfile(path):
                self._grant(path, READ)
            else:
                self.notes.append(f"If {name} names a file or directory, add --read-only with its full path.")
            return
        path = self._place(word)
        flag = READ if _ONLY_READ.search(name) else WRITE
        folder = os.path.dirname(path)
        if _SCRIPT.search(path) and not os.path.isdir(path):
            self._grant(_package_of(path), READ)
        elif os.path.isfile(path):
            # Most programs write a file by replacing it, which takes its directory. SQLite does not.
            is_enough = flag == READ or _SQLITE.search(path) or _is_broad(folder)
            self._grant(path if is_enough else folder, flag)
        elif _FILE.search(path) and not os.path.exists(path) and flag == WRITE:  # It is yet to be made.
            self._grant(folder, flag)
        else:
            self._grant(path, flag)

    def _grant(self, path: str, flag: str) -> None:
        if _is_broad(path):
            why = f"it would need all of {path}, which confines too little"
            raise Skipped(f"{why}. Give it a directory that holds only its own files, and wrap again.")
        if "$" in path:
            self.notes.append(f"The client fills in {path}, and whatever that names is granted.")
        else:
            real = os.path.realpath(path)
            if not (os.path.isdir(real) or os.path.isfile(real)):
                shown = "A path that it names" if is_opaque(path) else path
                self.notes.append(f"{shown} is no file or directory here, so it is not granted.")
                return
            if within_any(real, _SYSTEM) and flag == READ:
                return
            is_guarded = built_in(fold(real), HIDDEN) or (flag == WRITE and built_in(fold(real), PROTECTED))
            if is_guarded or within_any(real, (*_SYSTEM, *_NEVER)):
                self.notes.append(f"{path} holds credentials, settings or the system's files, so it is not granted.")
                return
        if flag == WRITE or not within_any(path, self.grants):
            self.grants[path] = flag
        # A read-only grant inside a writable one would take something away.
        for other, given in list(self.grants.items()):
            if flag == WRITE and given == READ and within(other, path):
                del self.grants[other]


def _is_broad(path: str) -> bool:
    if "$" in path:
        return too_broad(path)
    real = os.path.realpath(path)
    return too_broad(real) or within(os.path.realpath(os.path.expanduser("~")), real)


def _package_of(script: str) -> str:
    """A script needs the package around it, and an installed package needs its neighbours."""
    project, modules, _ = script.partition("/node_modules/")
    if modules:
        return f"{project}/node_modules"
    for folder in Path(script).parents[:3]:
        if not _is_broad(str(folder)) and any(os.path.isfile(folder / name) for name in _MANIFESTS):
            return str(folder)
    return script if _is_broad(os.path.dirname(script)) else os.path.dirname(script)
