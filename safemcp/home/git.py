"""The user's git settings.

Git itself parses each file, away from any repository. A conditional include is carried with its condition, so that git
applies it inside as it would outside. It all goes below ~/.config/git, and ~/.gitconfig is left for the commands.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress

from safemcp.core.policy.paths import within
from safemcp.home import values
from safemcp.home.carried import STEERED, Carried, File, Origin, kind_of
from safemcp.home.table import GIT, GIT_FILES
from safemcp.home.values import Left

DIRECTORY = ".config/git"
_MAX_FILES = 50


def carry(carried: Carried, places: Mapping[str, str]) -> None:
    directories = filter(os.path.isabs, places.get("PATH", os.defpath).split(os.pathsep))
    found = filter(None, (shutil.which("git", path=directory) for directory in directories))
    program = next((path for path in found if not values.changeable(path, carried.rules)), None)
    if not program:
        return
    own = os.path.expanduser(f"{places['XDG_CONFIG_HOME']}/git")
    paths = [] if "GIT_CONFIG_NOSYSTEM" in places else [places["GIT_CONFIG_SYSTEM"]]
    paths += [places["GIT_CONFIG_GLOBAL"]] if "GIT_CONFIG_GLOBAL" in places else [f"{own}/config", "~/.gitconfig"]
    reader = _Reader(carried, program)
    for key, name in GIT_FILES.items():
        if os.path.lexists(f"{own}/{name}"):
            with suppress(Left):
                carried.files[f"{DIRECTORY}/{name}"] = reader.copy(Origin("git", own), key, f"{own}/{name}")
    if text := "".join(reader.settings(os.path.abspath(os.path.expanduser(path)), False) for path in paths):
        carried.files[f"{DIRECTORY}/config"] = File(text)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _entry(key: str, value: str) -> str:
    head, _, name = key.rpartition(".")
    section, has_subsection, subsection = head.partition(".")
    return f"[{section}{' ' + _quoted(subsection) if has_subsection else ''}]\n\t{name} = {_quoted(value)}\n"


class _Reader:
    def __init__(self, carried: Carried, program: str) -> None:
        self._carried = carried
        self._program = program
        self._files_read = 0

    def settings(self, path: str, steered: bool) -> str:
        """What is harmless of one file and those that it includes. `steered`: a command could have named it."""
        origin = Origin("git", path, steered or values.changeable(path, self._carried.rules))
        try:
            entries = list(self._entries(path))
        except FileNotFoundError:
            return ""
        except Left as why:
            self._carried.note(origin, "", carried=False, reason=str(why))
            return ""
        text = ""
        for key, value in entries:
            try:
                text += self._setting(origin, key, value)
            except Left as why:
                self._carried.note(origin, key, carried=False, reason=str(why))
        return text

    def _entries(self, path: str) -> Iterator[tuple[str, str]]:
        self._files_read += 1
        if self._files_read > _MAX_FILES:
            raise Left(f"git's settings include more than {_MAX_FILES} files, or form a circle")
        text = values.read_text(path, self._carried.rules)
        argv = [self._program, "config", "--file=-", "--no-includes", "--list", "-z"]
        try:
            done = subprocess.run(argv, input=text.encode(), cwd="/", env={}, capture_output=True, timeout=5)
        except (OSError, subprocess.TimeoutExpired):
            raise Left("git could not be run to read it") from None
        if done.returncode:
            line = re.search(rb"line \d+", done.stderr)
            raise Left(f"git cannot parse it{', at ' + line[0].decode() if line else ''}")
        for entry in done.stdout.decode(errors="replace").split("\0")[:-1]:
            key, has_value, value = entry.partition("\n")
            yield key, value if has_value else "true"

    def _setting(self, origin: Origin, key: str, value: str) -> str:
        if re.fullmatch(r"include\.path|includeif\..+\.path", key):
            return self._include(origin, key, value)
        if key in GIT_FILES:
            return _entry(key, self._store(GIT_FILES[key], self.copy(origin, key, value)))
        if found := re.fullmatch(r"url\.(.+)\.(?:push)?insteadof", key):
            return self._rewrite(origin, key, found[1], value)
        if key == "core.hookspath":
            if os.path.isabs(path := os.path.expanduser(value)) and not self._carried.rules.grant_for(path):
                raise Left("the hooks are outside the grants, where --read-only can add them")
            self._carried.note(origin, key, carried=True)
            return _entry(key, values.text(path))
        if found := re.fullmatch(r"http\.(.+)\.\w+", key):
            _require_no_credential(found[1])
        kept = self._carried.take(origin, key, value, kind_of(key, GIT))
        return "" if kept is None else _entry(key, kept)

    def _store(self, name: str, file: File) -> str:
        path = f"{DIRECTORY}/{name}-{len(self._carried.files)}"
        self._carried.files[path] = file
        return f"~/{path}"

    def copy(self, origin: Origin, key: str, value: str) -> File:
        path = os.path.expanduser(value)
        if origin.changeable or not os.path.isabs(path):
            raise Left(STEERED)
        try:
            text = values.read_text(path, self._carried.rules)
        except FileNotFoundError:
            raise Left("the file that it names is missing") from None
        self._carried.note(origin, key, carried=True)
        return File("".join(line for line in text.splitlines(keepends=True) if not line.startswith("#")))

    def _rewrite(self, origin: Origin, key: str, base: str, value: str) -> str:
        if not re.match(r"(?:https?|git)://", base):
            raise Left("it leads to ssh or a local path, and your keys stay behind")
        host = _require_no_credential(base)
        if not re.fullmatch(r"(?:\w+://)?(?:git@)?[\w.:/~-]*", value):
            raise Left("its URL may hold a token")
        self._carried.hosts.setdefault(host, set()).add("git")
        self._carried.note(origin, key, carried=True)
        return _entry(key, value)

    def _include(self, origin: Origin, key: str, value: str) -> str:
        if origin.changeable:
            raise Left(STEERED)
        beside = os.path.dirname(origin.place)
        path = os.path.join(beside, os.path.expanduser(value))
        if key == "include.path":
            return self.settings(path, origin.changeable)
        test, _, pattern = key.removeprefix("includeif.").removesuffix(".path").partition(":")
        if test in ("gitdir", "gitdir/i"):
            pattern = self._for_our_grants(pattern, beside)
        elif re.search(r"//[^/]*@", pattern.replace("//git@", "//")):
            raise Left("its URL may hold a token")
        text = self.settings(path, origin.changeable)
        return text and _entry(f"includeif.{test}:{pattern}.path", self._store("included", File(text)))

    def _for_our_grants(self, pattern: str, beside: str) -> str:
        """Spelt so that it means the same under another HOME."""
        pattern = os.path.expanduser(beside + pattern[1:] if pattern.startswith("./") else pattern)
        if not pattern.startswith("/"):
            return pattern
        fixed = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0] or "/"
        real = os.path.realpath(fixed)
        grants = [grant.path.lower() for grant in self._carried.rules.grants]
        if grants and not any(within(grant, real.lower()) or within(real.lower(), grant) for grant in grants):
            raise Left("it is for other directories")
        return real + pattern.removeprefix(fixed)


def _require_no_credential(url: str) -> str:
    """Returns its host."""
    clean, host = values.url(url)
    if clean.count("@") < url.count("@"):
        raise Left("its URL holds a user or a token")
    return host
