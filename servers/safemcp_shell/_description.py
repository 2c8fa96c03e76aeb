"""What the model is told that it may touch, so that it does not have to find out by failing."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator

from safemcp import Sandbox

_DEFAULT_TIMEOUT = 120.0
_COMPACT_LENGTH = 1700  # characters of JSON
_ROOM_FOR_A_LIST = (800, 400, 200, 100, 0)


def default_timeout(sandbox: Sandbox) -> float:
    return min(_DEFAULT_TIMEOUT, sandbox.policy.commands.timeout or _DEFAULT_TIMEOUT)


def _listed(names: Iterable[str], room: float) -> str:
    """As many as fit in `room` characters of JSON."""
    texts = [os.fsencode(name).decode(errors="replace") for name in names]
    sizes = itertools.accumulate(len(json.dumps(text)) for text in texts)
    shown = [text for text, size in zip(texts, sizes, strict=True) if size <= room]
    return ", ".join(shown if shown == texts else [*shown, f"... ({len(texts)} in all)"])


def _protections(sandbox: Sandbox) -> str:
    others = "agent, editor and shell settings such as .mcp.json, .vscode and .envrc"
    if not (sandbox.broker or sandbox.namespaces):
        return f"Changes to .git and to {others} are reported to the operator."
    if sandbox.policy.commands.git_write:
        settings = "settings that name a program" if sandbox.broker else "config"
        return f"git can commit. Its hooks and {settings} are read-only, as are {others}."
    own = " A repository that a command creates or clones can be committed to." if sandbox.broker else ""
    return f".git is read-only (git status, diff and log work; add and commit do not), as are {others}.{own}"


def _how_to_run(sandbox: Sandbox, programs: Iterable[str], room: float) -> str:
    if names := _listed(programs, room):
        form = f"The command must be a list, of a program and its arguments. The programs allowed: {names}."
    else:
        form = "A string runs in bash; a list is a program and its arguments, passed untouched."
    longest = sandbox.policy.commands.timeout
    most = f" and may be up to {longest:g}" if longest else ""
    return (
        f"Run a command in a sandbox and wait for it. {form} Each call starts afresh, by default in "
        f"{_listed(sandbox.directories[:1], room)}, and nothing that it starts outlives it. The timeout is "
        f"{default_timeout(sandbox):g} seconds by default{most}; use start_command for longer work."
    )


def _files(sandbox: Sandbox, room: float) -> Iterator[str]:
    policy = sandbox.policy
    if policy.write:
        yield f"Read and write: {_listed(policy.write, room)}. {_protections(sandbox)}"
    if policy.read:
        yield f"Read only: {_listed(policy.read, room)}."
    if policy.unprotect:
        yield f"Exempt from protection: {_listed(policy.unprotect, room)}."
    if policy.deny:
        yield f"Neither read nor write: {_listed(policy.deny, room)}."
    yield (
        "Installed programs can be run. $HOME and $TMPDIR are private, writable and kept between calls. "
        "Other files cannot be read."
    )


def reachable(sandbox: Sandbox, room: float = math.inf) -> str:
    policy = sandbox.policy
    hosts = _listed(["any public host", *policy.hosts] if policy.public_hosts else policy.hosts, room)
    if not hosts:
        return "There is no network."
    return f"Network: only {hosts}{'' if sandbox.shared_loopback else ', through the proxy in $HTTPS_PROXY'}."


def _secrets(sandbox: Sandbox, room: float) -> Iterator[str]:
    lent = [text.split("=", 1) for text in sandbox.policy.secrets if text.partition("=")[0] in sandbox.environment]
    if lent:
        places = _listed((f"${name} for https://{place}" for name, place in lent), room)
        yield f"Stand-ins for secrets, which work only in a header sent there (git sends them itself): {places}."


def loopback(sandbox: Sandbox, room: float = math.inf) -> str:
    if not sandbox.shared_loopback and sandbox.namespaces:
        return "Each command has its own loopback, so a server and its client belong in one command."
    if not sandbox.shared_loopback:
        return "A command cannot listen on a socket, even on loopback."
    shared = "Commands share a localhost of their own, so one can reach a server that another has started."
    ports = _listed(map(str, sandbox.policy.commands.publish), room)
    return f"{shared} The user's browser reaches only these ports of it, at 127.0.0.1: {ports}." if ports else shared


def _describe(sandbox: Sandbox, programs: Iterable[str], room: float) -> str:
    remedy = "Only the operator can change that."
    if sandbox.policy.ask:
        remedy = "Ask the user for a host or a path with request_access."
    lines = [
        _how_to_run(sandbox, programs, room),
        *_files(sandbox, room),
        reachable(sandbox, room),
        *_secrets(sandbox, room),
        loopback(sandbox, room),
        f"`denials` in a result says what the sandbox refused. {remedy}",
    ]
    return "\n".join(lines)


def describe(sandbox: Sandbox, programs: Iterable[str], *, compact: bool) -> str:
    """If it is to be compact, long lists of directories and hosts lose their ends."""
    text = _describe(sandbox, programs, math.inf)
    for room in _ROOM_FOR_A_LIST:
        if compact and len(json.dumps(text)) > _COMPACT_LENGTH:
            text = _describe(sandbox, programs, room)
    return text
