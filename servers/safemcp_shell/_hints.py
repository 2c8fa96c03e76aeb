"""Guesses, from a failed command's own words, at which flag would have let it work.

The broker reports what it refuses, but Landlock and mounts do not. So these are advice and decide nothing. A guess
never looks at a path outside the grants: a command could print any path, and would learn from the answer whether it
exists.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Self

from pydantic import BaseModel, Field

from safemcp import AccessDenied, Root, Sandbox
from safemcp_shell._description import loopback, reachable
from safemcp_shell._setup_hints import about_path, causes, missing_features

_MAX_HINTS = 5
_MAX_LINES = 20
_MAX_LINE = 1000
_MAX_NAMES_IN_LINE = 2  # a source and a destination
_SHARED_MEMORY = "Without namespaces, /dev/shm is closed. Use $TMPDIR, or the operator can add --write /dev/shm."
_ALLOW_HOST = "The operator can allow a host with --allow-host HOST[:PORT]."
_NOBODY_LISTENS = (
    "Nothing listens there in the sandbox. A server ends with the run_command that started it: use start_command. "
    "For a service on the user's machine, the operator can add --allow-host localhost:PORT."
)

# Matched against lower-case text.
_FILE_ERROR = re.compile(
    r"(?P<frozen>read-only file system|\berofs\b|device or resource busy)|(?P<refused>permission denied|\beacces\b)"
    r"|no such file or directory|directory nonexistent|\benoent\b"
)
_NO_ROUTE = re.compile(
    r"could not resolve (?:host|proxy)|failure in name resolution|temporary failure resolving|name or service not known"
    r"|\beai_again\b|\benotfound\b|network is unreachable|\benetunreach\b|failed to lookup address|dns error"
)
_NO_ANSWER = re.compile(r"connection refused|\beconnrefused\b|couldn't connect to server|could not connect to server")
_LOCAL = re.compile(r"\blocalhost\b|\b127\.0\.0\.1\b|::1\b")
_NO_SOCKET = re.compile(
    r"\b(?:socket|listen|bind|connect|urlopen)\b[^\n]{0,80}(?:not permitted|\beperm\b|permission denied|\beacces\b)"
    r"|socket\.py[^\n]{0,80}\n(?:[^\n]{0,200}\n){0,3}permissionerror"
)
_LIMITS = {
    "memory": re.compile(r"\bmemoryerror\b|cannot allocate memory|out of memory|bad_alloc|memory exhausted"),
    "file-size": re.compile(r"file too large|file size limit exceeded|\befbig\b"),
    "processes": re.compile(r"fork: (?:retry: )?resource temporarily|can't start new thread|cannot fork"),
}
_QUOTED = re.compile("(?<!\\w)['\"`\u2018]([^'\"`\u2019]+)['\"\u2019]")
_BEFORE_ERROR = re.compile(r"(?:^|: )(?:cannot \w+ |can't cd to |could not lock config file )?([^:]+): $")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A file that is missing from these is missing for anyone.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/dev", "/proc")


class Denial(BaseModel):
    kind: str = Field(description="file, network, protected or limit")
    target: str
    message: str
    rule: str = Field("", description="The rule that refused it; empty if this is a guess, or no rule did")
    remedy: str = ""
    count: int = Field(1, description="How many times it was refused")

    @classmethod
    def of(cls, kind: str, target: str, message: str, rule: str = "", remedy: str = "", count: int = 1) -> Self:
        message, rule, remedy = (_UNPRINTABLE.sub(" ", text) for text in (message, rule, remedy))
        target = _UNPRINTABLE.sub("?", target)
        return cls(kind=kind, target=target, message=message, rule=rule, remedy=remedy, count=count)


def _innermost(path: str, tops: Iterable[str]) -> str:
    return max((top for top in tops if PurePath(path).is_relative_to(top)), key=len, default="")


def _with_real_paths(paths: Sequence[str]) -> list[str]:
    return [*paths, *map(os.path.realpath, paths)]


def _opened_by_git_write(parts: Sequence[str]) -> bool:
    """Whether the path is inside .git, and is not among the hooks and configuration, which stay read-only."""
    if ".git" not in parts:
        return False
    inside_git = parts[parts.index(".git") + 1 :]
    return bool(inside_git) and not inside_git[0].startswith(("hooks", "config"))


class Hints:
    def __init__(self, sandbox: Sandbox, files: Root, cwd: str | None) -> None:
        self._sandbox = sandbox
        self._files = files
        self._cwd = cwd or "."

    def explain(self, output: str) -> list[Denial]:
        lowered = output.lower()
        found = [
            *self.explain_success(output),
            *self._files_in(output),
            *self._network(lowered),
            *self._limits(lowered),
        ]
        found[:0] = [Denial.of("file", subject, message) for subject, message in causes(self._sandbox, lowered)]
        if not self._sandbox.namespaces and "semlock" in lowered and "permission denied" in lowered:
            found.append(Denial.of("file", "/dev/shm", _SHARED_MEMORY))
        by_target = {denial.target: denial for denial in found}
        return list(by_target.values())[:_MAX_HINTS]

    def explain_success(self, errors: str) -> list[Denial]:
        """In `ls -l | head`, the exit code is not that of what failed."""
        return [Denial.of("file", *each) for each in missing_features(self._sandbox, errors.lower())]

    def _limits(self, text: str) -> Iterator[Denial]:
        commands = self._sandbox.policy.commands
        limits = {
            "memory": commands.max_memory,
            "file-size": commands.max_file_size,
            "processes": commands.max_processes,
        }
        for name, pattern in _LIMITS.items():
            limit = limits[name]
            if limit and pattern.search(text):
                message = f"It probably reached the limit of {limit}. The operator can raise --max-{name}."
                yield Denial.of("limit", name, message)

    def _network(self, text: str) -> Iterator[Denial]:
        if _NO_ROUTE.search(text):
            yield Denial.of("network", "network", f"{reachable(self._sandbox)} {_ALLOW_HOST}")
        elif not self._sandbox.shared_loopback and (_NO_ANSWER.search(text) or _NO_SOCKET.search(text)):
            state = f"{loopback(self._sandbox)} {reachable(self._sandbox)}"
            yield Denial.of("network", "network", f"{state} {_ALLOW_HOST}")
        elif _NO_ANSWER.search(text) and _LOCAL.search(text):
            yield Denial.of("network", "localhost", _NOBODY_LISTENS)

    def _files_in(self, output: str) -> Iterator[Denial]:
        lines = dict.fromkeys(line[:_MAX_LINE] for line in output.splitlines())
        errors = [(line, error) for line in lines if (error := _FILE_ERROR.search(line.lower()))]
        for line, error in errors[-_MAX_LINES:]:
            names = _QUOTED.findall(line) or _BEFORE_ERROR.findall(line[: error.start()])
            for name in names[-_MAX_NAMES_IN_LINE:]:
                if "\0" not in name and (denial := self._file(name, error.lastgroup or "missing")):
                    yield denial

    def _file(self, name: str, error: str) -> Denial | None:
        """`error` is "frozen", "refused" or "missing": see `_FILE_ERROR`."""
        try:
            path = os.path.normpath(os.path.join(self._files.resolve(self._cwd), name))
        except OSError:  # the command removed its own directory
            return None
        try:
            path = self._files.resolve(path)
        except AccessDenied as denied:
            if denied.code in ("hidden", "denied"):
                return Denial.of("file", path, denied.remedy)
            return self._outside(path, error)
        except OSError:
            pass
        return self._inside(path, error)

    def _inside(self, path: str, error: str) -> Denial | None:
        sandbox = self._sandbox
        if error == "missing" or (error == "refused" and sandbox.namespaces):
            return None
        read = _with_real_paths(sandbox.policy.read)
        write = _with_real_paths(sandbox.policy.write)
        top = _innermost(path, read + write)
        if top and top not in write:
            return Denial.of(
                "file", path, f"It is read-only. The operator can allow it with --write {shlex.quote(top)}."
            )
        if error == "refused" or not top or sandbox.broker:
            return None
        parts = PurePath(path).relative_to(top).parts
        if _opened_by_git_write(parts) and not sandbox.policy.commands.git_write:
            return Denial.of("file", path, ".git is read-only. The operator can open it with --allow-git-write.")
        if any(part.startswith(".") for part in parts):
            glob = shlex.quote("/".join(parts))
            return Denial.of(
                "file", path, f"It is probably protected. The operator can lift that with --unprotect {glob}."
            )
        return None

    def _outside(self, path: str, error: str) -> Denial | None:
        environment = self._sandbox.environment
        private = _innermost(path, (environment["HOME"], environment["TMPDIR"]))
        if private and error != "frozen":
            # The directories that lead to a grant in /tmp stand for the host's, and are not private.
            first = os.path.join(private, *PurePath(path).relative_to(private).parts[:1])
            if not any(_innermost(directory, [first]) for directory in self._sandbox.directories):
                return None
        if error == "missing" and (not self._sandbox.namespaces or _innermost(path, _SYSTEM)):
            return None  # without namespaces, what exists outside is refused rather than missing
        if path.startswith("/dev/shm") and not self._sandbox.namespaces:
            return Denial.of("file", path, _SHARED_MEMORY)
        flags = "--write DIR" if error == "frozen" else "--read-only DIR or --write DIR"
        message = f"It is outside the granted directories. The operator can add one with {flags}."
        return Denial.of("file", path, message + about_path(self._sandbox, path))
