"""A `docker run` command line, or podman's or nerdctl's, as a Container."""

import csv
import re
from collections.abc import Iterator, Sequence

from safemcp.audit.model._container import Container, Fact, Mount, Variable, is_host_path
from safemcp.audit.model._finding import Unreadable
from safemcp.audit.syntax._command_line import after_options, base_name, commands_in

ENGINES = ("docker", "podman", "podman-remote", "nerdctl", "finch")

_GLOBAL_WITH_VALUE = (
    "--config -c --context -H --host -l --log-level --tlscacert --tlscert --tlskey --connection --url --identity "
    "--root --runroot --runtime --storage-driver --storage-opt --cgroup-manager --tmpdir --module -n --namespace "
    "-a --address --conmon --events-backend --hooks-dir --runtime-flag --snapshotter"
)
# Every other long option takes a value. Getting one wrong would take the next word for the image, and miss the rest.
_SWITCHES = """
    detach disable-content-trust help init interactive no-healthcheck oom-kill-disable privileged publish-all quiet
    read-only rm sig-proxy tty use-api-socket env-host http-proxy no-hostname no-hosts passwd read-only-tmpfs replace
    rmi rootfs tls-verify unsetenv-all
"""
_SHORT_SWITCHES = "ditPq"
_SHORT = {"v": "volume", "e": "env", "u": "user"}
_NAMESPACES = {"pid": "pid", "ipc": "ipc", "uts": "uts", "userns": "user", "cgroupns": "cgroup"}
_ROUTED_NETWORKS = {"default", "bridge", "host", "private", "slirp4netns", "pasta"}
_MAX_MOUNT_CHARACTERS = 8192
_OFF = ("false", "f", "0")


def _options(words: Sequence[Fact]) -> Iterator[tuple[str, Fact]]:
    """Each option's long name and value. The image and what follows it have the name ""."""
    rest = iter(words)
    for word, line in rest:
        if word == "--" or not word.startswith("-"):
            if word != "--":
                yield "", Fact(word, line)
            for positional in rest:
                yield "", positional
        elif word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            if " " in name:
                raise Unreadable("an option and its value are one string; give each its own", line)
            if not equals:
                value = "true" if name in _SWITCHES.split() else _next_value(rest)
            yield name, Fact(value, line)
        else:
            # In `-itv/a:/b`, switches come first, then one letter that takes a value.
            letters = word.removeprefix("-").lstrip(_SHORT_SWITCHES)
            if letters and not letters.startswith("="):
                letter, attached = letters[0], letters[1:]
                value = attached.removeprefix("=") or _next_value(rest)
                yield _SHORT.get(letter, letter), Fact(value, line)


def _next_value(words: Iterator[Fact]) -> str:
    return next(words, Fact("", 0)).value


def add_mount(container: Container, spec: str, line: int) -> None:
    """Take `type=bind,source=...,target=...`, as in `--mount`."""
    row = re.sub(r"[\r\n]", " ", spec[:_MAX_MOUNT_CHARACTERS])
    fields = {}
    devices = []  # A volume of the local driver can be a bind mount under another name.
    for field in next(csv.reader([row]), []):
        key, equals, value = field.partition("=")
        fields[key.strip().lower()] = value.strip() if equals else "true"
        if key.lower() == "volume-opt":
            devices.append(value.removeprefix("device="))
    source = fields.get("source") or fields.get("src", "")
    target = fields.get("target") or fields.get("dst") or fields.get("destination") or source
    read_only = fields.get("readonly", fields.get("ro", "false")).lower() not in _OFF
    if fields.get("type", "volume").lower() not in ("bind", "glob", "npipe"):
        source = next((path for path in (*devices, source) if path.startswith("/")), "")
    if source:
        container.mounts.append(Mount(source if is_host_path(source) else f"./{source}", target, read_only, line))


def _has_option(words: Sequence[Fact]) -> bool:
    return any(re.match(r"--(?:privileged|cap-add|security-opt|volume|mount|pid|net)|-v$", w.value) for w in words)


def apply_options(container: Container, words: Sequence[Fact]) -> None:
    """Add what the arguments of `run` say."""
    single: dict[str, Fact] = {}  # Of an option that is not a list, the last one counts.
    networks = []
    positional = []
    for name, fact in _options(words):
        value, line = fact
        match name:
            case "":
                positional.append(fact)
            case "volume":
                container.add_volume(value, line)
            case "mount":
                add_mount(container, value, line)
            case "device":
                container.devices.append(Fact(value.partition(":")[0], line))
            case "device-cgroup-rule":
                container.devices.append(fact)
            case "cap-add":
                container.capabilities += [Fact(each.strip(), line) for each in value.split(",")]
            case "security-opt":
                container.security_options.append(fact)
            case "env" if "=" in value:
                key, _, text = value.partition("=")
                container.environment.append(Variable(key, text, line))
            case "env":
                container.environment.append(Variable(value, f"${{{value}}}", line, inline=False))
            case "net" | "network":
                networks.append(Fact(value.lower().removeprefix("name="), line))
            case _:
                single[name] = fact
    if privileged := single.get("privileged"):
        container.privileged = None if privileged.value.lower() in _OFF else privileged
    if (socket := single.get("use-api-socket")) and socket.value.lower() not in _OFF:
        container.add_volume("/var/run/docker.sock:/var/run/docker.sock", socket.line)
    shared = [(kind, single[name]) for name, kind in _NAMESPACES.items() if name in single]
    shared += [("network", network) for network in networks]
    container.host_namespaces += [Fact(kind, line) for kind, (value, line) in shared if value.lower() == "host"]
    container.user = single.get("user", container.user)
    container.runtime = single.get("runtime", container.runtime)
    container.gpu = single.get("gpus", container.gpu)
    container.offline = _offline(networks)
    if "entrypoint" in single:
        container.command.append(single["entrypoint"])
    if positional:
        image, *command = positional
        if re.fullmatch(r"\$\{?[\w:]+\}?", image.value) and _has_option(command):
            raise Unreadable("a variable may stand for options of `run`; write them out", image.line)
        container.image = image
        container.name = container.name or single.get("name", image).value
        container.command += command


def _offline(networks: list[Fact]) -> bool | None:
    modes = {network.value.partition(":")[0] for network in networks} or {"default"}
    if modes == {"none"}:
        return True
    if modes & _ROUTED_NETWORKS:
        return False
    return None  # A named network may be an internal one, which the command line does not show.


def container_from_argv(argv: Sequence[str], line: int, lines: Sequence[int] = ()) -> Container | None:
    """The first container that a command line starts, if it starts one. `lines` has the line of each argument."""
    for command in commands_in(argv, line):
        if base_name(command[0]) not in ENGINES:
            continue
        rest = after_options(command[1:], _GLOBAL_WITH_VALUE)
        global_options = " ".join(command[: len(command) - len(rest)])
        if rest and rest[0] == "container":  # `docker container run`
            rest = rest[1:]
        if not rest or rest[0] not in ("run", "create"):
            continue
        words = rest[1:]
        # Words that came out of a script have no lines of their own.
        are_arguments = words and lines and list(argv[-len(words) :]) == words
        word_lines = lines[-len(words) :] if are_arguments else [line] * len(words)
        container = Container("", line)
        if runtime := re.search(r" --runtime[= ](\S+)", global_options):
            container.runtime = Fact(runtime[1], line)
        apply_options(container, list(map(Fact, words, word_lines)))
        return container
    return None
