"""One server in an MCP client's configuration, and what is known about the program that it starts."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from safemcp.audit.model._container import Fact
from safemcp.audit.model._host_paths import is_broad
from safemcp.audit.readers.clients._known_clients import Client
from safemcp.audit.syntax._command_line import Program
from safemcp.audit.syntax._node import Node

Kind = Literal["filesystem", "git", "code", "web", "other"]

_KINDS: dict[Kind, str] = {
    "filesystem": r"(?:@modelcontextprotocol/|mcp[-_])server[-_]filesystem|servers/src/filesystem/",
    "git": r"mcp[-_.]server[-_.]git(?![\w-])",
    "code": r"(?<![a-z])(?:shell|bash|terminal|exec|executor|commands?|commander|repl|interpreter|iterm|tmux"
    r"|code[-_]runner|run[-_]python|applescript)(?![a-z])",
    "web": r"(?<![a-z])(?:fetch|curl|puppeteer|playwright|browser|selenium|chrome)(?![a-z])",
}


@dataclass(frozen=True)
class Entry:
    client: Client
    name: str
    node: Node

    @cached_property
    def argv(self) -> list[Fact]:
        words = [*self.node["command"], *self.node["args"]] if self.node["command"] else []
        return [Fact(word.text, word.line) for word in words]

    def facts(self, words: list[str]) -> list[Fact]:
        """These words, with the lines of the arguments that they are, or else the line of the last one."""
        argv = self.argv
        if words and [word.value for word in argv[-len(words) :]] == words:
            return argv[-len(words) :]
        return [Fact(word, argv[-1].line) for word in words]

    @property
    def is_off(self) -> bool:
        if self.client.switch == "enabled":
            return self.node["enabled"].flag is False
        return self.client.switch == "disabled" and bool(self.node["disabled"].flag)

    def reference(self, name: str) -> str:
        """How this client takes a value from its environment, or a blank to fill in where it cannot."""
        return (self.client.reference or "<NAME>").replace("NAME", name)


def with_defaults(text: str) -> str:
    """`${NAME:-default}` as it is with NAME unset. HOME is always set. opencode's `{env:NAME}` gains a `$`."""
    text = re.sub(r"(?<!\$)\{(?=(?:env|file):)", "${", text)
    return re.sub(r"\$\{(\w++):-([^{}]*+)\}", lambda match: "${HOME}" if match[1] == "HOME" else match[2], text)


def kind_of(program: Program) -> Kind:
    name = program.name.lower().replace("\\", "/")
    # Of a path, only the end says what the program is: /home/exec/ says nothing.
    end = "/".join(re.sub(r"/(?:dist|build|src|bin)(?=/)", "", name).split("/")[-2:])
    for kind, pattern in _KINDS.items():
        if re.search(pattern, name if kind in ("filesystem", "git") else end):
            return kind
    return "other"


def is_path(word: str) -> bool:
    return bool(re.match(r"[/~]|\.\.?(?:/|$)|[A-Za-z]:[\\/]|\$\{(?:workspace|userHome)|\$\{[^{}]*\}/|\$HOME", word))


def roots_of(program: Program) -> list[str]:
    """The arguments that say where a server works. `--base-path /` and the like are part of a URL."""
    roots = []
    for previous, word in zip(["", *program.arguments], program.arguments, strict=False):
        flag, _, value = word.partition("=") if word.startswith("-") else (previous, "", word)
        if not (flag.startswith("-") and re.search("url|base-?path|prefix|endpoint|route|sep|http", flag, re.I)):
            roots.append(value)
    return [root for root in roots if is_path(with_defaults(root)) or is_broad(with_defaults(root))]
