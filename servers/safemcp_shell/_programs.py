"""From what a caller typed to an argv, and the programs that are looked up on the host before confining."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from safemcp import Policy, PolicyError, ToolError

_MAX_COMMAND = 1 << 20
_PIECE = 30_000  # characters, of up to 4 bytes each: Linux takes at most 128 KiB in one argument


def _writable_by_anyone(policy: Policy) -> list[str]:
    granted = list(policy.write)
    for principal in policy.principals:
        granted += principal.write or ()
    return [*granted, *map(os.path.realpath, granted)]


def _installed(name: str, search: str, policy: Policy) -> str | None:
    """Where a program is, passing over every place in which anyone's command could put its own."""
    writable = _writable_by_anyone(policy)
    for directory in filter(os.path.isabs, search.split(os.pathsep)):
        if found := shutil.which(name, path=directory):
            places = (os.path.normpath(found), os.path.realpath(directory), os.path.realpath(found))
            if not any(Path(place).is_relative_to(top) for place in places for top in writable):
                return found
    return None


def allowed(names: Iterable[str], policy: Policy) -> dict[str, str]:
    """The file that each --allow-command names. It is fixed now, so that no later file can stand in for it."""
    chosen = [entry.removeprefix("PATH=") for entry in policy.commands.env if entry.startswith("PATH=")]
    search = chosen[-1] if chosen else os.environ.get("PATH", os.defpath)
    programs = {}
    for name in names:
        found = None if os.sep in name else _installed(name, search, policy)
        if not found:
            reason = f"--allow-command {name!r} is not a program on PATH, outside the writable directories."
            raise PolicyError("bad-value", reason, "Give one program's bare name, and put its directory on PATH.")
        programs[name] = found
    return programs


def argv_for(command: str | list[str], programs: Mapping[str, str]) -> list[str]:
    words = [command] if isinstance(command, str) else command
    if not words or not words[0].strip():
        raise ToolError("The command is empty. Give a line for bash, or a program and its arguments as a list.")
    data = " ".join(words).encode()
    if len(data) > _MAX_COMMAND:
        raise ToolError(f"The command has {len(data)} bytes; the limit is {_MAX_COMMAND}. Pass long text as stdin.")
    if b"\0" in data:
        raise ToolError("A command cannot hold a NUL character. Pass such data as stdin.")
    if programs:
        if isinstance(command, str) or command[0] not in programs:
            raise ToolError(
                f"Access denied - the command must be a list that starts with one of: {', '.join(programs)}.\n"
                "The operator can add a program with --allow-command NAME."
            )
        return [programs[command[0]], *command[1:]]
    return _in_bash(command) if isinstance(command, str) else command


def _in_bash(command: str) -> list[str]:
    """A line too long for one argument goes in several, which bash joins and then clears with `set --`."""
    if len(command) <= _PIECE:
        return ["bash", "-c", "--", command]
    pieces = [command[at : at + _PIECE] for at in range(0, len(command), _PIECE)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(pieces) + 1))
    return ["bash", "-c", f'eval "set --; {joined}"', "bash", *pieces]
