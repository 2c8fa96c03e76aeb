"""Which programs a command line starts, seen through shells, wrappers and package runners."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import dropwhile
from typing import NamedTuple

from safemcp.audit.model._finding import Unreadable

MAX_CHARACTERS = 128 << 10  # Linux allows no longer argument, and shlex is slow.
_MAX_WRAPPERS = 20

_SHELLS = {"sh", "bash", "zsh", "dash", "ash", "ksh", "fish"}
_WINDOWS_SHELLS = {"cmd", "powershell", "pwsh"}
# Programs that run the rest of their arguments, and their options that take a value.
_WRAPPERS = {
    "env": "-u --unset -C --chdir",
    "sudo": "-u --user -g --group -D --chdir",
    "doas": "-u",
    "wsl": "-d --distribution -u --user --cd",
    "nice": "-n",
    "timeout": "-s --signal -k --kill-after",
    **dict.fromkeys(("exec", "nohup", "command", "stdbuf", "setsid", "time"), ""),
    **dict.fromkeys(("if", "then", "else", "do", "{", "!"), ""),  # The shell's own words.
}
# Package runners' options that take a value.
_NPM = "-p --package --registry --cache --prefix --userconfig --loglevel"
_UV = (
    "--from -w --with --with-editable --with-requirements -p --python --index --default-index -i --index-url "
    "--extra-index-url --directory --project --env-file --extra --group --package --cache-dir -c --constraints --spec"
)
_RUNNERS = {"npx": _NPM, "bunx": _NPM, "pnpx": _NPM, "uvx": _UV}
# Programs that run a package only after one of these words.
_SUBCOMMANDS = {"npm": "exec x", "pnpm": "dlx", "yarn": "dlx", "bun": "x", "uv": "tool run", "pipx": "run"}
_INTERPRETER = re.compile(r"python[\d.]*|py|node")
_OPERATORS = ";&|()\n"
_COMMENT = re.compile(r"(?m)^[ \t]*+#.*$")
_REDIRECTION = re.compile(r"(?<=\s)(?:\d?>>?|&>|<)(?:&\d|\s*+/[^\s;&|'\"]++)")
_SUBSTITUTION = re.compile(r"\$\(([^()]*+)\)|`([^`]*+)`")
_SCRIPT_OPTION = re.compile(r"-[abd-z]*+c[a-z]*+")  # -c, alone or among other letters
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


class Program(NamedTuple):
    """`name` is the package, script or module that does the work; `runner` holds the words before it."""

    runner: list[str]
    name: str
    arguments: list[str]

    @property
    def ecosystem(self) -> str:
        """Where the runner fetches packages from: "npm", "python", or nowhere."""
        first = base_name(self.runner[0]) if self.runner else ""
        if first in ("uv", "uvx", "pipx"):
            return "python"
        return "npm" if first in _RUNNERS or first in _SUBCOMMANDS else ""


def base_name(word: str) -> str:
    """Lower case, because Windows and macOS find a program in any case."""
    name = re.split(r"[\\/]", word)[-1].lower()
    return re.sub(r"\.(?:exe|cmd|bat)$", "", name)


def after_options(words: Sequence[str], with_value: str) -> list[str]:
    """The words from the first that is no option. `with_value` lists the options that take the next word."""
    valued = with_value.split()
    at = 0
    while at < len(words) and words[at].startswith("-"):
        at += 2 if words[at] in valued else 1
    return list(words[at:])


def split(script: str, line: int, *, windows: bool = False) -> Iterator[list[str]]:
    """The simple commands of a shell script, without their redirections."""
    if len(script) > MAX_CHARACTERS:
        raise Unreadable(f"a command is longer than {MAX_CHARACTERS >> 10} KiB; move it to a script", line)
    script = script.replace("\\\n", "")
    script = re.sub(r"\$\(pwd\)|`pwd`", "$PWD", script)
    script = _COMMENT.sub("", script)
    script = _REDIRECTION.sub("", script)
    # A substitution is part of a word. What it runs is judged as a command of its own.
    substituted = [parenthesised or backquoted for parenthesised, backquoted in _SUBSTITUTION.findall(script)]
    for text in (_SUBSTITUTION.sub("${OUTPUT}", script), *substituted):
        yield from _simple_commands(text, line, windows)


def _simple_commands(text: str, line: int, windows: bool) -> Iterator[list[str]]:
    lexer = shlex.shlex(text, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace = " \t\r"
    lexer.whitespace_split = True
    lexer.commenters = ""
    lexer.escape = "" if windows else "\\"
    words: list[str] = []
    try:
        for word in lexer:
            if word and not word.strip(_OPERATORS):
                yield words
                words = []
            else:
                words.append(word)
    except ValueError:
        raise Unreadable("a shell command has an unclosed quote; close it", line) from None
    yield words


def commands_in(argv: Sequence[str], line: int, depth: int = 0) -> Iterator[list[str]]:
    """Each command that `argv` runs, without `env`, `sudo`, `sh -c`, `cmd /c` and the like around it."""
    if depth > _MAX_WRAPPERS:
        raise Unreadable(f"a command is wrapped more than {_MAX_WRAPPERS} deep; move it to a script", line)
    words = list(dropwhile(_ASSIGNMENT.match, argv))
    if not words:
        return
    wrapped = _wrapped_commands(words, line)
    if wrapped is None:
        yield words
        return
    for command in wrapped:
        yield from commands_in(command, line, depth + 1)


def _wrapped_commands(words: list[str], line: int) -> list[list[str]] | None:
    """The commands that this one exists to run, or None if it is no wrapper."""
    name = base_name(words[0])
    if name in _WRAPPERS:
        command = after_options(words[1:], _WRAPPERS[name])
        if name == "timeout":
            command = command[1:]  # The duration comes first.
        return [command]
    for at, word in enumerate(words[:-1]):
        if name in _SHELLS and _SCRIPT_OPTION.fullmatch(word):
            script, *arguments = after_options(words[at + 1 :], "") or [""]
            return [_with_arguments(command, arguments) for command in split(script, line)]
        if name in _WINDOWS_SHELLS and word.lower() in ("/c", "/k", "-c", "-command"):
            rest = words[at + 1 :]
            return list(split(rest[0], line, windows=True)) if len(rest) == 1 else [rest]
    return None


def _with_arguments(words: list[str], arguments: list[str]) -> list[str]:
    """A command of `sh -c SCRIPT ARGUMENTS`, with `$0` to `$9` and `$@` filled in."""
    values = {f"${number}": [word] for number, word in enumerate(arguments[:10])}
    values["$@"] = arguments[1:]
    return [part for word in words for part in values.get(word, [word])]


def program_of(command: Sequence[str]) -> Program:
    rest = _after_runner(command)
    if rest and _INTERPRETER.fullmatch(base_name(rest[0])):
        rest = after_options(rest[1:], "-X -W -r --require --import") or rest
    if not rest:  # A runner with nothing to run.
        rest = list(command)
    runner = list(command[: len(command) - len(rest)])
    return Program(runner, rest[0], rest[1:])


def _after_runner(command: Sequence[str]) -> list[str]:
    name = base_name(command[0])
    if name in _RUNNERS:
        return after_options(command[1:], _RUNNERS[name])
    rest = list(command)
    if name in _SUBCOMMANDS:
        with_value = _UV if name in ("uv", "pipx") else _NPM
        tail = after_options(command[1:], with_value)
        for subcommand in _SUBCOMMANDS[name].split():
            if tail and tail[0] == subcommand:
                tail = after_options(tail[1:], with_value)
                rest = tail
    return rest
