"""One container, however it was described. A reader fills this in; `rules/_containers.py` judges it."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# A colon also follows a drive letter, and stands inside `${NAME:-default}`.
_VOLUME = re.compile(
    r"(?P<source>(?:[A-Za-z]:(?=[\\/].*:))?(?>(?:\$\{[^{}]*\}|[^:])+))"
    r":(?P<target>(?:[A-Za-z]:\\)?[^:]+)"
    r":?(?P<options>.*)"
)


class Fact(NamedTuple):
    value: str
    line: int


class Mount(NamedTuple):
    """A host path, as written: `/srv`, `./src`, `~/.ssh`, `$HOME`, `C:\\Users\\me`. Named volumes are left out."""

    source: str
    target: str
    read_only: bool
    line: int

    @staticmethod
    def parse(spec: str, line: int) -> "Mount | None":
        """From `SOURCE:TARGET[:OPTIONS]`, as in `docker run -v`. The source may still be a volume's name."""
        match = _VOLUME.fullmatch(spec)
        if not match:
            return None
        options = match["options"].lower().split(",")
        return Mount(match["source"], match["target"], "ro" in options or "readonly" in options, line)


class Variable(NamedTuple):
    name: str
    value: str
    line: int
    inline: bool = True  # False when the value came from elsewhere, and is not written at this line.


@dataclass
class Container:
    name: str
    line: int
    dialect: Literal["docker", "compose", "kubernetes"] = "docker"  # Whose words the fixes use.
    image: Fact | None = None
    command: list[Fact] = field(default_factory=list)  # Entry point and arguments.
    privileged: Fact | None = None  # Set only when it is on.
    mounts: list[Mount] = field(default_factory=list)
    devices: list[Fact] = field(default_factory=list)  # Host paths, or CDI names such as nvidia.com/gpu=all.
    capabilities: list[Fact] = field(default_factory=list)  # Those added; any case, with or without CAP_.
    host_namespaces: list[Fact] = field(default_factory=list)  # pid, network, ipc, uts, user, cgroup.
    security_options: list[Fact] = field(default_factory=list)  # As for --security-opt: seccomp=unconfined.
    user: Fact | None = None  # USER[:GROUP]; None leaves it to the image.
    runtime: Fact | None = None
    gpu: Fact | None = None  # Set only when GPUs are requested.
    environment: list[Variable] = field(default_factory=list)
    offline: bool | None = None  # True without a route out, False with one, None when the file cannot say.
    serves_tools: bool = False  # Known to be an MCP server. Otherwise the rules go by name, image and command.

    def add_volume(self, spec: str, line: int) -> None:
        """Take `SOURCE:TARGET[:OPTIONS]`, as in `docker run -v`."""
        mount = Mount.parse(spec, line)
        if mount and is_host_path(mount.source):
            self.mounts.append(mount)

    def add_entitlement(self, entitlement: str, line: int) -> None:
        """Take what a build is allowed, as in `docker build --allow`."""
        if entitlement == "security.insecure":
            self.privileged = Fact(entitlement, line)
        elif entitlement == "network.host":
            self.host_namespaces.append(Fact("network", line))


def is_host_path(source: str) -> bool:
    return source.startswith((".", "~", "$", "%")) or "/" in source or "\\" in source


def split_words(command: str, line: int) -> list[Fact]:
    """Split as a shell does, near enough to find names and values. shlex is quadratic, and refuses a stray quote."""
    words = re.findall(r"""(?>(?:"(?>(?:[^"\\]++|\\.)*)"|'[^']*+'|\\.|[^\s"'])+)""", command)
    return [Fact(re.sub(r"""\\([ "'])|["']""", r"\1", word), line) for word in words]
