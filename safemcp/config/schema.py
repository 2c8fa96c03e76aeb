"""The keys of the policy file and their types. These models are its JSON Schema too."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from safemcp.core.policy.names import name_rule
from safemcp.core.policy.policy import Commands, Policy, parse_amount
from safemcp.core.policy.secrets import parse_secret, require_variable_name
from safemcp.core.policy.upstream import parse_upstream


def _passing(check: Callable[[Any], object]) -> AfterValidator:
    def validate(value: Any) -> Any:
        check(value)
        return value

    return AfterValidator(validate)


def _require_hash(text: str) -> None:
    if not re.fullmatch(r"sha256:[0-9a-fA-F]{64}", text):
        # The value stays out of the message: it may be the token itself.
        raise ValueError("give the token's hash, as sha256: and 64 hex digits. `safemcp token` makes one")


def _require_size(amount: int | str) -> None:
    if not (type(size := parse_amount(str(amount))) is int and size < 2**62):
        raise ValueError("give a whole number of bytes, or a size such as 512M or 4G")


Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Glob = Annotated[Text, _passing(lambda glob: name_rule([glob], ["/"]))]
Host = Annotated[Text, _passing(lambda host: Policy(hosts=[host]))]
SecretName = Annotated[str, _passing(require_variable_name)]
Amount = Annotated[Annotated[int, Field(ge=0, lt=2**62)] | str, _passing(_require_size)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


class Access(_Table):
    read: list[Text] | None = None
    """Directories to read, and unix sockets that commands may connect to. A relative path starts beside this file."""
    write: list[Text] | None = None
    """Directories to read and write."""
    deny: list[Glob] = []
    """Names to neither read nor write."""
    hosts: list[Host] | None = None
    """Hosts that may be reached: HOST, HOST:PORT or *.HOST."""
    public_hosts: bool | None = None
    """Allow every public address too. A principal that has its own hosts does not inherit this."""
    secrets: list[Annotated[str, _passing(parse_secret)]] | None = None
    """NAME=HOST[:PORT][/PATH] lends the variable NAME for that place. A principal with its own hosts inherits none."""
    tools: list[Text] | None = None
    """The only tools that may be used. * and ? are wildcards."""
    max_rate: Annotated[int, Field(gt=0)] | None = None
    """Calls a second."""


class PrincipalTable(Access):
    tokens: list[Annotated[str, _passing(_require_hash)]] = []
    """Hashes of the bearer tokens that prove this principal, from `safemcp token`."""
    subjects: list[Text] = []
    """OAuth subjects that are this principal."""


class RuleTable(_Table):
    name: Text | None = None
    """Shown in denials, in the audit log and by `safemcp why`."""
    deny: Annotated[list[Literal["read", "write", "delete", "execute", "connect", "secret"]], Field(min_length=1)]
    """The effects to deny. Denying write denies delete too."""
    principals: Annotated[list[Text], Field(min_length=1)] | None = None
    tools: Annotated[list[Text], Field(min_length=1)] | None = None
    """* and ? are wildcards, and a name that starts with ! is an exception."""
    paths: Annotated[list[Glob], Field(min_length=1)] | None = None
    hosts: Annotated[list[Host], Field(min_length=1)] | None = None
    secrets: Annotated[list[SecretName], Field(min_length=1)] | None = None


class CommandsTable(_Table):
    env: list[Annotated[Text, _passing(lambda entry: Commands(env=[entry]))]] = []
    """NAME passes a variable on, and NAME=VALUE sets one."""
    timeout: Annotated[float, Field(ge=0, lt=2**62)] = 600
    """Seconds. Here and below, 0 is no limit."""
    max_memory: Amount = "8G"
    max_processes: Annotated[int, Field(ge=0, lt=2**62)] = 2048
    max_file_size: Amount = "16G"
    git_write: bool = False
    runtime: Literal["native", "gvisor", "microvm"] = "native"
    kernel: Text | None = None
    """The microVM's vmlinuz file. By default it is the newest in /boot. A relative path starts beside this file."""
    guest_memory: Amount = "2G"
    """The microVM's memory, for all of its commands and its /tmp. At least 256M."""
    emulate: bool = False
    """Emulate the microVM even where KVM could be used."""
    publish: list[Annotated[int, Field(gt=0, lt=65536)]] = []
    """Ports of the sandbox that this machine reaches at 127.0.0.1."""
    home: Text | None = None
    """Keep the commands' HOME here. Each principal gets a subdirectory. A relative path starts beside this file."""
    keep_home: bool = False
    """Without `home`, keep one for each project and principal, in the user's state directory."""
    carry_settings: bool | None = None
    """Give commands the user's harmless settings for git, npm, pip and their like. Our own programs do by default."""


class HttpTable(_Table):
    names: list[Text] = []
    """Host headers to accept, besides the address that the server listens on."""
    origins: list[Text] = []
    """Origin headers to accept."""


class File(Access):
    """A safemcp policy."""

    model_config = ConfigDict(title="safemcp policy")

    version: Literal[1]
    unprotect: list[Glob] = []
    """Lifts built-in protected and hidden names."""
    without: list[Literal["openat2", "namespaces", "landlock", "seccomp", "broker"]] = []
    undo: bool = False
    """Record what each call changes, so that it can be taken back."""
    ask: bool = False
    """Offer the tool request_access, which puts one more host or path before a person."""
    upstream_proxy: Annotated[Text, _passing(parse_upstream)] | None = None
    """The URL of an HTTP proxy to connect through, or "none". By default the proxy variables decide."""
    secret_files: dict[SecretName, Text] = {}
    """By name, a file to read a secret from, in place of the variable. A relative path starts beside this file."""
    commands: CommandsTable = CommandsTable()
    http: HttpTable = HttpTable()
    principals: dict[Annotated[str, Field(pattern=r"^[\w.@-]{1,100}$")], PrincipalTable] = {}
    rules: list[RuleTable] = []


TABLES: dict[object, type[_Table]] = {
    "commands": CommandsTable,
    "http": HttpTable,
    "principals": PrincipalTable,
    "rules": RuleTable,
}


def schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **File.model_json_schema()}
