"""The waiver file: findings that the operator accepts, each with a reason.

It is read only when named on the command line, so the tree being audited cannot excuse itself.
"""

import difflib
import os
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path

from safemcp.audit.model._finding import Finding, Unreadable
from safemcp.audit.rules._catalog import RULES
from safemcp.audit.syntax._node import Node
from safemcp.audit.syntax._source import read_text
from safemcp.audit.syntax._toml import load_toml
from safemcp.core.errors import PolicyError

VERSION = "1"


@dataclass(frozen=True)
class Waiver:
    rule: str
    reason: str
    file: str
    subject: str
    expires: date
    path: Path
    line: int

    def covers(self, finding: Finding) -> bool:
        file = os.path.relpath(finding.file, self.path.parent) if finding.file else ""
        return self.rule == finding.rule and fnmatchcase(file, self.file) and fnmatchcase(finding.subject, self.subject)


def load_waivers(path: Path) -> list[Waiver]:
    try:
        [root] = load_toml(read_text(path))
        if root["version"].text != VERSION:
            raise Unreadable(
                f"this safemcp reads only `version = {VERSION}`; write that, or upgrade", root["version"].line
            )
        _check_keys(root, ("version", "waiver"))
        return [_waiver(node, path) for node in root["waiver"]]
    except Unreadable as error:
        cause, _, remedy = error.reason.partition("; ")
        place = f"{path}:{error.line}" if error.line else path
        raise PolicyError("bad-waivers", f"{place}: {cause}.", f"{remedy[:1].upper()}{remedy[1:]}.") from None


def _choose(word: str, known: tuple[str, ...]) -> str:
    nearest = difflib.get_close_matches(word, known, 1)
    return f"write `{nearest[0]}`" if nearest else f"use one of {', '.join(known)}"


def _check_keys(node: Node, known: tuple[str, ...]) -> None:
    for key, value in node.mapping.items():
        if key not in known:
            raise Unreadable(f"unknown key; {_choose(key, known)}", value.line)


def _waiver(node: Node, path: Path) -> Waiver:
    _check_keys(node, ("rule", "reason", "file", "subject", "expires"))
    for key, value in node.mapping.items():
        if not value.text.strip():
            raise Unreadable(f"`{key}` is empty or not a string; give it one value", value.line)
    if node["rule"].text not in RULES:
        raise Unreadable(f"unknown rule; {_choose(node['rule'].text, tuple(RULES))}", node["rule"].line)
    if not node["reason"]:
        raise Unreadable("the waiver has no `reason`; say why the finding is acceptable", node.line)
    try:
        expires = date.fromisoformat(node["expires"].text) if node["expires"] else date.max
    except ValueError:
        raise Unreadable("`expires` is not a date; write it as 2030-01-31", node["expires"].line) from None
    file, subject = os.path.normpath(node["file"].text or "*"), node["subject"].text or "*"
    return Waiver(node["rule"].text, node["reason"].text, file, subject, expires, path, node.line)
