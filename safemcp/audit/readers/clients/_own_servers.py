"""safemcp's own servers in a client's entry, and the settings that their flags stand for."""

from collections.abc import Iterator, Sequence

from safemcp.audit.model._container import Fact
from safemcp.audit.syntax._command_line import Program, base_name

_SERVERS = ("safemcp-filesystem", "safemcp-git", "safemcp-shell")
_SUBCOMMANDS = ("run", "serve")

_SWITCHES = {
    "--allow-git-write",
    "--allow-hooks",
    "--allow-unsigned",
    "--undo",
    "--no-undo",
    "--ask",
    "-v",
    "--verbose",
}
_SWITCHES |= {"--allow-public-hosts", "--all-tools", "--mcp"}
# The key of the policy file that each flag adds to.
_KEYS = {
    "--read-only": "read",
    "--write": "write",
    "-r": "write",
    "--repository": "write",
    "--create-in": "write",
    "--allow-host": "hosts",
    "--allow-public-hosts": "public_hosts",
    "--without": "without",
    "--unprotect": "unprotect",
    "--allow-git-write": "git_write",
    "--policy": "policy",
    "--runtime": "runtime",
}
_WITHOUT_BROKER = {("without", "broker"), ("runtime", "gvisor")}


def own_server(program: Program) -> str:
    """Which of our servers this is, or the subcommand for `safemcp run` and `serve`; empty for any other program."""
    if _is_fetched_by_name(program):  # Under these names, the registries have somebody else's packages.
        return ""
    return server_named(program.name, program.arguments)


def server_named(command: str, arguments: Sequence[str]) -> str:
    name = base_name(command).replace("_", "-")
    if name in _SERVERS:
        return name
    if name == "safemcp" and arguments and arguments[0] in _SUBCOMMANDS:
        return arguments[0]
    return ""


def _is_fetched_by_name(program: Program) -> bool:
    if program.ecosystem == "npm":
        return True
    runner = {base_name(word).partition("=")[0] for word in program.runner}
    return bool(runner & {"uvx", "pipx", "tool"}) and not runner & {"--from", "--spec"}


def flag_settings(server: str, arguments: Sequence[Fact]) -> Iterator[tuple[str, Fact]]:
    """The flags of one of our servers, as keys and values of the policy file."""
    for key, fact in _given_settings(server, arguments):
        yield key, fact
        if server == "serve" and (key, fact.value) in _WITHOUT_BROKER:  # It lets git write, which the broker guards.
            yield "git_write", fact


def _given_settings(server: str, arguments: Sequence[Fact]) -> Iterator[tuple[str, Fact]]:
    words = iter(arguments)
    if server in _SUBCOMMANDS:
        next(words, None)  # The subcommand itself.
    switches = _SWITCHES | {"--read-only"} if server == "safemcp-git" else _SWITCHES
    for word, line in words:
        flag, equals, value = word.partition("=")
        if word == "--":
            if server == "run":  # The rest is the command that it confines.
                return
            for directory in words:
                yield "write", directory
        elif not word.startswith("-"):
            yield "write", Fact(word, line)
        elif word.startswith("-r") and word != "-r" and not equals:
            yield "write", Fact(word.removeprefix("-r"), line)
        elif equals or flag in switches:
            yield _KEYS.get(flag, ""), Fact(value, line)
        else:
            yield _KEYS.get(flag, ""), next(words, Fact("", line))
