"""What the operator allows, as plain data."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from safemcp.core.errors import AccessDenied, PolicyError
from safemcp.core.policy.hosts import ANY_PUBLIC, Hosts
from safemcp.core.policy.names import expand_home
from safemcp.core.policy.paths import StrPath, within, within_any
from safemcp.core.policy.principals import Principal, Rule, directory_name, matches
from safemcp.core.policy.secrets import parse_secret, require_variable_name
from safemcp.core.policy.upstream import parse_upstream
from safemcp.core.text import nearest

RUNTIMES = ("native", "gvisor", "microvm")
LEAST_GUEST_MEMORY = 256 << 20
LAYERS = ("openat2", "namespaces", "landlock", "seccomp", "broker")

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def parse_amount(text: str) -> float:
    """A number, with K, M, G or T for powers of 1024."""
    if not (found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])i?B?)?", text, re.IGNORECASE)):
        raise PolicyError("bad-limit", f"{text[:40]!r} is not an amount.", "Give a number, such as 30, 512M or 4G.")
    value, unit = float(found[1]), found[2]
    if unit:
        return int(value * _UNITS[unit.upper()])
    return int(value) if value.is_integer() else value


def _texts(key: str, values: Iterable[StrPath]) -> tuple[str, ...]:
    # A lone string would be read letter by letter, and its first letter grants "/".
    if isinstance(values, str | bytes | os.PathLike) or not isinstance(values, Iterable):
        raise PolicyError("not-a-list", f"{key} must be a list, not {values!r}.", f"Write {key}=[{values!r}].")
    texts = tuple(os.fspath(value) if isinstance(value, os.PathLike) else value for value in values)
    for text in texts:
        if not isinstance(text, str) or not text or "\0" in text:
            raise PolicyError("bad-value", f"{key} holds {text!r}.", "Give non-empty text without NUL characters.")
    return tuple(dict.fromkeys(texts))


def _paths(key: str, values: Iterable[StrPath]) -> tuple[str, ...]:
    absolute = (os.path.abspath(os.path.expanduser(text)) for text in _texts(key, values))
    return tuple(dict.fromkeys(path[1:] if path.startswith("//") else path for path in absolute))


def _secret_files(files: Mapping[str, StrPath] | Iterable[tuple[str, StrPath]]) -> tuple[tuple[str, str], ...]:
    by_name = dict(files)
    for name in by_name:
        require_variable_name(name)
    return tuple((name, _paths("secret_files", [path])[0]) for name, path in by_name.items())


def _ports(values: Iterable[int]) -> tuple[int, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise PolicyError("not-a-list", f"publish must be a list, not {values!r}.", f"Write publish=[{values!r}].")
    ports = tuple(values)
    for port in ports:
        if type(port) is not int or not 0 < port < 65536:
            raise PolicyError("bad-value", f"Cannot publish {port!r}.", "Give a port: a number from 1 to 65535.")
    return tuple(dict.fromkeys(ports))


def _strictly_inside(paths: Iterable[str], directories: Iterable[str]) -> list[str]:
    tops = {os.path.realpath(directory) for directory in directories}
    real = {path: os.path.realpath(path) for path in paths}
    return [path for path in real if real[path] not in tops and within_any(real[path], tops)]


@dataclass(frozen=True, kw_only=True)
class Commands:
    """What a `Sandbox` gives its commands. A limit of None is no limit.

    Attributes:
        env: More variables: "NAME" passes ours on, and "NAME=VALUE" sets one.
        timeout: Seconds that a command may take, unless its caller says otherwise.
        max_memory: Bytes, for each process and for all of a command's processes together.
        max_processes: Processes and threads of one command.
        max_file_size: Bytes in a file that a command writes.
        git_write: Let git change the `.git` of the repositories in the grants.
        programs: If any are given, the only files, or directories of files, that a command may execute.
        runtime: "gvisor" runs commands on gVisor's kernel in place of the host's, and "microvm" on a guest's.
        publish: Ports of the sandbox's loopback that the host reaches at 127.0.0.1.
        home: A directory to keep as the commands' HOME. Each principal of a policy file gets a subdirectory.
        keep_home: Without `home`, have a server keep one for each project and principal, in the user's state directory.
        carry_settings: Have a server give commands the user's harmless settings for git, npm, pip and their like.
            None leaves it to the program: ours do, as does any server with `keep_home`.
        readable: More files that commands may read, as they may the system's. Any that they can change is ignored.
        kernel: For "microvm", the guest's vmlinuz file. By default it is the newest in /boot.
        guest_memory: For "microvm", the bytes of memory that the guest has, for all of its commands and its /tmp.
        emulate: For "microvm", emulate the guest even where KVM could be used.
    """

    env: Sequence[str] = ()
    timeout: float | None = 600.0
    max_memory: int | None = 8 << 30
    max_processes: int | None = 2048
    max_file_size: int | None = 16 << 30
    git_write: bool = False
    programs: Sequence[str] = ()
    runtime: str = "native"
    publish: Sequence[int] = ()
    home: StrPath | None = None
    keep_home: bool = False
    carry_settings: bool | None = None
    readable: Sequence[str] = ()
    kernel: str | None = None
    guest_memory: int = 2 << 30
    emulate: bool = False

    def __post_init__(self) -> None:
        self.__dict__.update(env=_texts("env", self.env), programs=_paths("programs", self.programs))
        self.__dict__.update(publish=_ports(self.publish), readable=_paths("readable", self.readable))
        if self.home is not None:
            self.__dict__.update(home=_paths("home", [self.home])[0])
        if self.kernel is not None:
            self.__dict__.update(kernel=_paths("kernel", [self.kernel])[0])
        if not (type(self.guest_memory) is int and LEAST_GUEST_MEMORY <= self.guest_memory < 2**62):
            raise PolicyError("bad-limit", f"guest_memory is {self.guest_memory!r}.", "Give 256M or more.")
        if self.runtime not in RUNTIMES:
            raise PolicyError("bad-value", f"There is no runtime {self.runtime!r}.", nearest(self.runtime, RUNTIMES))
        if any(entry.startswith("=") for entry in self.env):
            raise PolicyError("bad-value", "An env entry has no name.", "Give NAME or NAME=VALUE.")
        for name in ("timeout", "max_memory", "max_processes", "max_file_size"):
            value = getattr(self, name)
            kinds = (int, float) if name == "timeout" else (int,)
            if value is not None and not (type(value) in kinds and 0 < value < 2**62):
                raise PolicyError("bad-limit", f"{name} is {value!r}.", "Give a number above 0, or none for no limit.")


@dataclass(frozen=True, init=False)
class Policy:
    """Everything is denied except what is granted here.

    Args:
        read: Directories or files that may be read.
        write: Directories that may be read and changed. Where grants nest, the innermost decides.
        deny: Globs for names inside the grants that may be neither read nor written.
        unprotect: Globs that lift the built-in protected and hidden names.
        without: Layers to run without: "openat2", "namespaces", "landlock", "seccomp" or "broker".
        hosts: What may be reached over the network, as "HOST", "HOST:PORT" or "*.HOST".
        public_hosts: Also allow every public address, on any port, and the names that lead there.
        upstream_proxy: The URL of an HTTP proxy to connect through, or "none". By default the proxy variables decide.
        secrets: Each is "NAME=HOST[:PORT][/PATH]". Commands get a stand-in for the variable NAME, which the proxy swaps
            for the value only there. The host is added to `hosts`.
        secret_files: By name, a file to read a secret from, in place of the variable.
        commands: Settings for a `Sandbox`.
        tools: The only tools that a server may offer; * and ? are wildcards.
        max_rate: Calls a second, in place of the server's limit.
        sealed: Files that are never writable, whatever else the policy says.
        undo: Have a server, or `safemcp run`, record what each call changes, so that it can be taken back.
        ask: Have a server offer `request_access`, which puts one more host or path before a person.

    Principals, rules, the names for HTTP and `confidential`, files which no grant may hold, come from a policy file,
    whose path is `source`. `approved` are those of `read` and `write` that a person allowed later, as real paths.
    """

    read: tuple[str, ...]
    write: tuple[str, ...]
    deny: tuple[str, ...]
    unprotect: tuple[str, ...]
    without: tuple[str, ...]
    hosts: tuple[str, ...]
    commands: Commands
    tools: tuple[str, ...] | None
    max_rate: int | None
    sealed: tuple[str, ...]
    undo: bool
    principals: tuple[Principal, ...]
    rules: tuple[Rule, ...]
    http_names: tuple[str, ...]
    http_origins: tuple[str, ...]
    public_hosts: bool
    upstream_proxy: str | None = field(repr=False)  # it may hold a password
    confidential: tuple[str, ...]
    secrets: tuple[str, ...]
    secret_files: tuple[tuple[str, str], ...]
    ask: bool
    approved: tuple[str, ...]
    source: str | None = field(compare=False)

    def __init__(
        self,
        *,
        read: Iterable[StrPath] = (),
        write: Iterable[StrPath] = (),
        deny: Iterable[str] = (),
        unprotect: Iterable[str] = (),
        without: Iterable[str] = (),
        hosts: Iterable[str] = (),
        commands: Commands | None = None,
        tools: Iterable[str] | None = None,
        max_rate: int | None = None,
        sealed: Iterable[StrPath] = (),
        undo: bool = False,
        principals: Iterable[Principal] = (),
        rules: Iterable[Rule] = (),
        http_names: Iterable[str] = (),
        http_origins: Iterable[str] = (),
        public_hosts: bool = False,
        upstream_proxy: str | None = None,
        confidential: Iterable[StrPath] = (),
        secrets: Iterable[str] = (),
        secret_files: Mapping[str, StrPath] | Iterable[tuple[str, StrPath]] = (),
        ask: bool = False,
        approved: Iterable[StrPath] = (),
        source: str | None = None,
    ) -> None:
        places = [parse_secret(text) for text in _texts("secrets", secrets)]
        self.__dict__.update(
            read=_paths("read", read),
            write=_paths("write", write),
            deny=expand_home(_texts("deny", deny)),
            unprotect=expand_home(_texts("unprotect", unprotect)),
            without=_texts("without", without),
            hosts=tuple(Hosts([*_texts("hosts", hosts), *(place.pattern for place in places)]).patterns),
            commands=commands or Commands(),
            tools=None if tools is None else _texts("tools", tools),
            max_rate=max_rate,
            sealed=_paths("sealed", sealed),
            undo=undo,
            principals=tuple(replace(each, deny=expand_home(each.deny)) for each in principals),
            rules=tuple(replace(each, paths=expand_home(each.paths)) for each in rules),
            http_names=_texts("http_names", http_names),
            http_origins=_texts("http_origins", http_origins),
            public_hosts=public_hosts,
            upstream_proxy=upstream_proxy,
            confidential=_paths("confidential", confidential),
            secrets=tuple(dict.fromkeys(map(str, places))),
            secret_files=_secret_files(secret_files),
            ask=ask,
            approved=_paths("approved", approved),
            source=source,
        )
        if type(public_hosts) is not bool:
            raise PolicyError("bad-value", f"public_hosts is {public_hosts!r}.", "Give True or False.")
        if upstream_proxy is not None:
            if not isinstance(upstream_proxy, str):
                raise PolicyError("bad-value", "upstream_proxy is not text.", 'Give a URL, or "none".')
            parse_upstream(upstream_proxy)
        if ANY_PUBLIC in self.hosts:
            raise PolicyError("bad-host", f"Cannot allow the host {ANY_PUBLIC!r}.", "Use --allow-public-hosts.")
        for host in self.hosts:
            if host.startswith("!"):
                raise PolicyError("bad-host", f"Cannot allow the host {host!r}.", "To deny a host, use a rule.")
        for layer in self.without:
            if layer not in LAYERS:
                raise PolicyError("unknown-layer", f"There is no layer named {layer!r}.", nearest(layer, LAYERS))
        for path in self.confidential:
            self._require_outside_grants(path, "the upstream proxy's password", "give the proxy in $https_proxy")
        for name, path in self.secret_files:
            self._require_outside_grants(path, f"the secret {name}", "use the variable")
        self._require_secrets_withheld()

    def _require_outside_grants(self, path: str, content: str, other_way: str) -> None:
        theirs = [top for each in self.principals for top in (*(each.read or ()), *(each.write or ()))]
        if within_any(os.path.realpath(path), map(os.path.realpath, (*self.read, *self.write, *theirs))):
            reason = f"{path} holds {content}, and lies in a grant, where tools can read it."
            raise PolicyError("conflict", reason, f"Move the file, or {other_way} instead.")

    def _require_secrets_withheld(self) -> None:
        for name in self.secret_names & {entry.partition("=")[0] for entry in self.commands.env}:
            reason = f"{name} is a secret, and --env would hand commands its value."
            raise PolicyError("conflict", reason, f"Drop --env {name}: they get a stand-in under that name.")

    @property
    def secret_names(self) -> set[str]:
        """Those of all principals too."""
        theirs = [text for each in self.principals for text in each.secrets or ()]
        return {parse_secret(text).name for text in (*self.secrets, *theirs)}

    def offline(self) -> Self:
        return replace(self, hosts=(), public_hosts=False, secrets=())

    @property
    def host_patterns(self) -> tuple[str, ...]:
        """`hosts`, and a pattern that stands for `public_hosts`. It is empty if there is no network."""
        return (*self.hosts, ANY_PUBLIC) if self.public_hosts else self.hosts

    @property
    def has_any_hosts(self) -> bool:
        """For any principal."""
        theirs = (each.hosts or each.public_hosts or each.secrets for each in self.principals)
        return bool(self.host_patterns) or any(theirs)

    def for_principal(self, name: str | None) -> Self:
        """What one of the policy's principals may do. If it has none, any name gets the policy as it is."""
        if not self.principals:
            return self
        known = {principal.name: principal for principal in self.principals}
        if name is None:
            remedy = f"Name one with --principal: {', '.join(known)}."
            raise PolicyError("unknown-principal", "The policy has principals, and none was chosen.", remedy)
        own = known.get(name)
        if own is None:
            raise PolicyError("unknown-principal", f"The policy has no principal {name!r}.", nearest(name, known))
        read, write = self.read, self.write
        if own.read is not None or own.write is not None:
            write = own.write or ()
            # A read-only grant inside the principal's writable one gives it nothing, and is a restriction.
            read = (*(own.read or ()), *_strictly_inside(self.read, write))
        inherits_public = self.public_hosts and own.hosts is None
        inherited_secrets = self.secrets if own.hosts is None else ()
        own_rules = [rule for rule in self.rules if not rule.principals or name in rule.principals]
        return replace(
            self,
            read=read,
            write=write,
            commands=self._commands_of(name),
            deny=self.deny + own.deny,
            hosts=self.hosts if own.hosts is None else own.hosts,
            public_hosts=inherits_public if own.public_hosts is None else own.public_hosts,
            secrets=inherited_secrets if own.secrets is None else own.secrets,
            tools=self.tools if own.tools is None else own.tools,
            max_rate=own.max_rate or self.max_rate,
            principals=(),
            rules=tuple(replace(rule, principals=()) for rule in own_rules),
        )

    def _commands_of(self, principal: str) -> Commands:
        """With a HOME that no other principal can reach."""
        if not self.commands.home:
            return self.commands
        top = os.path.realpath(self.commands.home)
        theirs = [path for each in self.principals for path in (*(each.read or ()), *(each.write or ()))]
        for grant in map(os.path.realpath, (*self.read, *self.write, *theirs)):
            if within(top, grant) or within(grant, top):
                reason = f"Cannot keep the commands' HOME in {self.commands.home}: it overlaps the grant {grant}."
                raise PolicyError("bad-home", reason, "Name a directory outside every principal's grants.")
        return replace(self.commands, home=os.path.join(self.commands.home, directory_name(principal)))

    def for_tool(self, name: str) -> Self:
        """With the rules for this tool in force, and those for others gone."""
        own_rules = [rule for rule in self.rules if rule.is_for_tool(name)]
        return replace(self, rules=tuple(replace(rule, tools=()) for rule in own_rules))

    def for_no_tool(self) -> Self:
        """For a command that no tool has started. It is not the exception that a rule makes, so that rule binds it."""
        rules = [
            replace(rule, tools=()) if rule.has_exceptions and rule.is_for_tool("") else rule for rule in self.rules
        ]
        return replace(self, rules=tuple(rules))

    def check_tool(self, name: str) -> None:
        """Raise AccessDenied unless this tool may be used."""
        if self.tools is not None and not matches(name, self.tools):
            remedy = "The operator can add it to `tools` in the policy."
            raise AccessDenied("tool", f"the tool {name} is not allowed", remedy, rule="not in tools")
