"""The hooks that git would run: a file in the hooks directory, or a `hook.NAME.command` in the settings."""

import os
import re
import shlex
from typing import NamedTuple

from safemcp_git.boundary import installed_git
from safemcp_git.boundary.configuration import Settings, is_true
from safemcp_git.boundary.served import ServedRepository

_CONFIGURED_SINCE = (2, 54)  # an older git ignores hook.NAME.command


class Hook(NamedTuple):
    label: str
    argv: list[str]  # git's own arguments go after these
    outside: bool  # whether its program is beyond the reach of the hooks' sandbox


def for_event(repository: ServedRepository, settings: Settings, event: str) -> list[Hook]:
    """In the order in which git runs them."""
    commands = configured(settings)
    hooks = [
        Hook(f"{event} ({name})", ["/bin/sh", "-c", f'{command} "$@"', command], _is_outside(repository, command))
        for name, command in commands.items()
        if event in _events(settings, name)
    ]
    directory = settings.values.get("core.hookspath", f"{repository.layout.common_dir}/hooks")
    path = os.path.join(repository.layout.root, os.path.expanduser(directory), event)
    if os.path.isfile(path) and os.access(path, os.X_OK):
        hooks.append(Hook(event, [path], not repository.reaches(path)))
    return hooks if _enabled(settings, event) else []


def configured(settings: Settings) -> dict[str, str]:
    """The command of each enabled hook that the settings define, by its name."""
    if installed_git.program().version < _CONFIGURED_SINCE:
        return {}
    found = ((re.fullmatch(r"hook\.(.+)\.command", key), command) for key, command in settings.values.items())
    return {match[1]: command for match, command in found if match and _enabled(settings, match[1])}


def outside_switched_off(repository: ServedRepository, settings: Settings) -> dict[str, str]:
    """Settings that skip a command which the sandbox could not find, as git skips a file that it cannot see."""
    commands = configured(settings).items()
    return {f"hook.{name}.enabled": "false" for name, command in commands if _is_outside(repository, command)}


def program_of(command: str) -> str:
    try:
        return shlex.split(command)[0]
    except (ValueError, IndexError):
        return ""


def _is_outside(repository: ServedRepository, command: str) -> bool:
    program = program_of(command)
    if program.startswith(("~", "$HOME/", "${HOME}/")):  # a hook's HOME is a private one
        return True
    if not os.path.isabs(program) or repository.reaches(program):
        return False
    return os.path.dirname(program) not in ("/bin", "/usr/bin", *os.get_exec_path())


def _events(settings: Settings, name: str) -> list[str]:
    events: list[str] = []
    for key, value in settings.pairs:
        if key == f"hook.{name}.event":
            events = [*events, value] if value else []  # an empty value clears the list
    return events


def _enabled(settings: Settings, name_or_event: str) -> bool:
    if installed_git.program().version < _CONFIGURED_SINCE:
        return True
    return is_true(settings.values.get(f"hook.{name_or_event}.enabled", "true"))
