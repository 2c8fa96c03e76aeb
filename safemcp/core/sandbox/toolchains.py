"""What a command may read besides its grants: the system, and the toolchains on the operator's PATH.

The parent of a PATH entry is not a toolchain: ~/.cargo and ~/.local hold tokens, and the parent of ~/bin is the home
directory. So an installation is recognised by its shape, and only its known parts are granted.
"""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from safemcp.core.linux.constants import MAXSYMLINKS
from safemcp.core.policy.grants import Grant
from safemcp.core.policy.paths import within, within_any
from safemcp.core.policy.rules import Rules

_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_SYSTEM_TREES = (
    *(f"{prefix}/{part}" for prefix in ("/usr", "/usr/local") for part in _PARTS),
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/usr/*-linux-*", "/nix/store", "/sys/devices/system/cpu"),
)
# Not all of /etc: a command started by root would own /etc/shadow, and services keep their secrets there.
_ETC = """
    alternatives ld.so.cache ld.so.conf ld.so.conf.d ld-musl-* passwd group nsswitch.conf hosts host.conf gai.conf
    protocols services localtime timezone locale.alias os-release debian_version lsb-release mime.types magic shells
    ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf pki/ca-trust
    ca-certificates crypto-policies gitconfig gitattributes terminfo inputrc fonts python3* perl java* maven/m2.conf
    maven/logging R texmf gdb
"""
_SYSTEM_PROGRAMS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
_PREFIX_PROGRAMS = """
    python3 pypy3 node go java ruby perl gcc clang rustc brew conda mvn gradle kotlinc scala sbt groovy ant cmake php
"""
# Not conf, etc or ssl whole: passwords and keys are kept there.
_PREFIX_PARTS = (
    *(*_PARTS, "ssl/certs", "ssl/cert.pem", "ssl/cacert.pem", "ssl/openssl.cnf", "pkg/tool", "pkg/include", "go.env"),
    *("Cellar", "opt", "Homebrew/bin", "Homebrew/Library", "etc/ca-certificates", "etc/openssl*/cert.pem"),
    *(
        "conf/security",
        "conf/net.properties",
        "conf/logging.properties",
        "conf/logging",
        "jmods",
        "jre",
        "release",
        "boot",
    ),
    *("condabin", "*-conda-linux-gnu", "compiler_compat", "conda-meta/history"),
)
_PREFIX_VARIABLES = ("JAVA_HOME", "GOROOT", "CONDA_PREFIX", "MAVEN_HOME", "M2_HOME", "GRADLE_HOME")
_SHIM_PARTS = ("bin", "libexec", "shims", "versions", "version", "plugins", "completions", "*env.d")


class _Manager(NamedTuple):
    """A version manager, whose shims find their programs through `variable`, or else in `default`."""

    variable: str
    default: str
    parts: Sequence[str]


_MANAGERS = {
    **{
        name: _Manager(f"{name.upper()}_ROOT", f"~/.{name}", _SHIM_PARTS)
        for name in ("pyenv", "rbenv", "nodenv", "goenv")
    },
    "asdf": _Manager("ASDF_DATA_DIR", "~/.asdf", (*_SHIM_PARTS, "lib", "installs", "version.txt", "defaults")),
    "mise": _Manager("MISE_DATA_DIR", "~/.local/share/mise", ("bin", "shims", "installs", "plugins", "migrations")),
    "volta": _Manager("VOLTA_HOME", "~/.volta", ("bin", "tools", "layout.v*")),
}
# A system's git settings are withheld if they seem to hold a credential.
_GIT_CREDENTIAL = re.compile(rb"https?://[^/\s]*@|extraheader|password|token", re.IGNORECASE)
CERTIFICATES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "PIP_CERT"),
)


class Toolchains:
    """`paths` are to be readable, and `variables` locate them for programs whose HOME is no longer the user's.

    `more_path` holds programs that a tool would have found below the user's HOME, and can also find on PATH.
    """

    def __init__(self, environ: Mapping[str, str], programs: Iterable[str], rules: Rules) -> None:
        self._environ = environ
        self._rules = rules
        self._home = os.path.realpath(os.path.expanduser("~"))
        self._seen: set[str] = set()
        patterns = (*_SYSTEM_TREES, *(f"/etc/{name}" for name in _ETC.split()))
        self.paths = [path for pattern in patterns for path in sorted(glob.glob(pattern)) if os.path.exists(path)]
        self._system = {os.path.realpath(path) for path in self.paths}
        self.variables: dict[str, str] = {}
        self.more_path: list[str] = []
        entries = [
            os.path.normpath(entry) for entry in environ.get("PATH", "").split(os.pathsep) if os.path.isabs(entry)
        ]
        for entry in dict.fromkeys(entries):
            self._path_entry(entry)
        for name in _PREFIX_VARIABLES:
            if os.path.isabs(environ.get(name, "")):
                self._installation(os.path.normpath(f"{environ[name]}/bin"))
        if any(os.path.isfile(f"{entry}/uv") for entry in entries):
            self._uvs_pythons()
        for program in programs:
            self._program(program)
        self._add(*(environ[name] for name in CERTIFICATES if os.path.isabs(environ.get(name, ""))))
        self._add(*rules.policy.commands.readable)
        if rules.policy.commands.carry_settings:
            self._withhold_git_credentials()

    def _withhold_git_credentials(self) -> None:
        with suppress(OSError), open("/etc/gitconfig", "rb") as file:
            if _GIT_CREDENTIAL.search(file.read()):
                self.paths.remove(file.name)
                self.variables["GIT_CONFIG_NOSYSTEM"] = "1"

    def _uvs_pythons(self) -> None:
        """A project's .venv leads to one of these, and nothing on PATH need."""
        data = self._environ.get("XDG_DATA_HOME") or f"{self._home}/.local/share"
        top = self._environ.get("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python"
        for python in sorted(glob.glob(f"{glob.escape(top)}/*/bin/python3"), reverse=True):
            directory = os.path.dirname(python)
            if os.path.isabs(directory) and not self._steerable(directory):
                self._installation(directory)
                self.more_path.append(directory)

    def _steerable(self, path: str) -> bool:
        """Whether a command could have chosen where this leads, and so could widen the next start's policy."""
        writable = [grant for grant in self._rules.grants if grant.writable]
        if home := self._rules.policy.commands.home:
            writable.append(Grant(os.path.realpath(home), os.fspath(home), True))
        return any(_in_grant(place, writable) for place in (path, *(link for link, _ in links_on(path))))

    def _add(self, *paths: str) -> None:
        for path in paths:
            real = os.path.realpath(path)
            known = real in self._system or not os.path.exists(real) or path in self.paths
            if not (known or within(self._home, real) or self._steerable(path) or self._rules.conceals(real)):
                self.paths.append(path)

    def _path_entry(self, directory: str) -> None:
        if not os.path.isdir(directory):
            return
        self._add(directory)
        self._installation(directory)
        if self._steerable(directory):
            return
        # pipx, uv and npm put links here. Of the system's thousands, only those that lead to /opt need anything.
        of_the_system = os.path.realpath(directory) in _SYSTEM_PROGRAMS
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if entry.is_symlink() and (not of_the_system or _leads_to_opt(entry.path)):
                    self._program(entry.path)

    def _program(self, path: str) -> None:
        real = os.path.realpath(path)
        if not (os.path.isfile(real) and os.access(real, os.X_OK)):
            return
        if not (within_any(real, self._system) and within(path, "/usr")):
            self._add(path)
        self._installation(os.path.dirname(path))
        if not self._steerable(path):
            self._installation(os.path.dirname(real))
            project, modules, _ = real.partition("/node_modules/")
            if modules:
                self._add(f"{project}/node_modules")

    def _installation(self, directory: str) -> None:
        prefix = os.path.dirname(directory)
        if directory in self._seen or os.path.realpath(prefix) in (self._home, "/", "/usr", "/usr/local"):
            return
        self._seen.add(directory)
        name = os.path.basename(prefix).lstrip(".")
        is_bin = os.path.basename(directory) == "bin"

        def add(parts: Iterable[str]) -> None:
            self._add_parts(prefix, parts)

        self._managers(directory)
        if os.path.isfile(f"{prefix}/pyvenv.cfg"):
            add((*_PARTS, "pyvenv.cfg"))
            self._base_python(f"{directory}/python")
        elif os.path.basename(directory) == "condabin":
            self._installation(f"{prefix}/bin")
        elif os.path.isfile(f"{directory}/rustup"):
            rustup = self._environ.get("RUSTUP_HOME") or f"{self._home}/.rustup"
            self._add(directory, *(f"{rustup}/{part}" for part in ("toolchains", "settings.toml", "update-hashes")))
            self.variables["RUSTUP_HOME"] = rustup
        elif name == "local":
            add(("lib",))
        elif is_bin and (
            os.path.dirname(prefix) == "/opt"
            or os.path.isdir(f"{prefix}/conda-meta")
            or any(_is_own(f"{directory}/{program}") for program in _PREFIX_PROGRAMS.split())
        ):
            add(_PREFIX_PARTS)
            if os.path.isfile(f"{directory}/go"):
                add(("src", "VERSION"))

    def _add_parts(self, prefix: str, parts: Iterable[str]) -> None:
        self._add(*(path for part in parts for path in sorted(glob.glob(f"{glob.escape(prefix)}/{part}"))))

    def _managers(self, directory: str) -> None:
        """Any whose shims, program or installed versions this directory of programs is among."""
        prefix = os.path.dirname(directory)
        for name, manager in _MANAGERS.items():
            top = os.path.normpath(os.path.expanduser(self._environ.get(manager.variable) or manager.default))
            if os.path.basename(prefix).lstrip(".") == name and os.path.isdir(f"{prefix}/shims"):
                top = prefix
            elif not (os.path.isabs(top) and within(directory, top)) or within(self._home, top):
                continue
            if self.variables.get(manager.variable) == top:
                continue
            self._add_parts(top, manager.parts)
            self.variables[manager.variable] = top
            if name == "mise":  # what the user trusts is noted in their HOME, and inside it is confined anyway
                self.variables["MISE_TRUSTED_CONFIG_PATHS"] = os.pathsep.join(self._rules.directories)
                self.variables["MISE_CEILING_PATHS"] = self._home  # or it takes the user's settings for a project's

    def _base_python(self, link: str) -> None:
        """A workspace's virtualenv may point anywhere, so follow it only to what is plainly a Python."""
        prefix = os.path.dirname(os.path.dirname(os.path.realpath(link)))
        if glob.glob(f"{glob.escape(prefix)}/lib*/python3*/os.py") and prefix not in ("/usr", "/usr/local", self._home):
            self._add(*(f"{prefix}/{part}" for part in ("bin", "lib", "lib64", "include")))
            with suppress(OSError):
                if os.path.realpath(spelled := os.readlink(link)).startswith(prefix + "/") and os.path.isabs(spelled):
                    self._add(spelled)


def _leads_to_opt(link: str) -> bool:
    target = os.readlink(link)
    if target.startswith("/etc/alternatives/") and os.path.islink(target):
        target = os.readlink(target)
    return target.startswith("/opt/")


def _is_own(program: str) -> bool:
    """A link to a program installed elsewhere does not make this directory an installation."""
    return os.path.isfile(program) and within(os.path.realpath(program), os.path.realpath(program + "/../.."))


def _in_grant(path: str, grants: Sequence[Grant]) -> bool:
    return any(within(path, grant.path) or within(path, grant.spelling) for grant in grants)


def links_on(path: str) -> list[tuple[str, str]]:
    """Each link that resolving an absolute path passes through: where it really is, and its text."""
    links: list[tuple[str, str]] = []
    here, pending = "/", path.split("/")[::-1]
    while pending and len(links) < MAXSYMLINKS:
        step = os.path.normpath(os.path.join(here, pending.pop()))
        try:
            target = os.readlink(step)
        except OSError:
            here = step
        else:
            links.append((step, target))
            here = "/" if target.startswith("/") else here
            pending += target.split("/")[::-1]
    return links
