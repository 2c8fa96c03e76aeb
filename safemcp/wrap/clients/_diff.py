"""The changed lines, without whatever might be a secret: people paste such output."""

import difflib
import re
from collections.abc import Iterator

from safemcp.audit.readers.clients._reader import SECRET_TABLES
from safemcp.audit.readers.clients._withholding import is_withheld
from safemcp.audit.rules._secrets import REDACTED, named_arguments, redact
from safemcp.audit.syntax._node import Node
from safemcp.wrap.clients._config_file import ConfigFile
from safemcp.wrap.clients._edits import Edit, applied

_HIDDEN_WHOLE = (*SECRET_TABLES, "environment", "envs")


def diff(file: ConfigFile, text: str) -> Iterator[str]:
    name = str(file.path)
    return difflib.unified_diff(_lines(file, file.text), _lines(file, text), name, name, n=0, lineterm="")


def _lines(file: ConfigFile, text: str) -> list[str]:
    edits = []
    for node in _suspects(file.parse(text).root, "", hidden=False):
        if node.span:
            newlines = re.findall(r"\r\n|\r|\n", text[node.span.start : node.span.end])
            edits.append(Edit(*node.span, f'"{REDACTED}"' + "".join(newlines)))
    return re.split(r"\r\n|\r|\n", redact(applied(text, edits)))


def _suspects(node: Node, name: str, *, hidden: bool) -> Iterator[Node]:
    if node.text and (hidden or is_withheld(name, node.text)):
        yield node
    for key, child in node.mapping.items():
        yield from _suspects(child, key, hidden=hidden or name in _HIDDEN_WHOLE)
    if isinstance(node.value, list):
        for item, (flag, value) in zip(node, named_arguments([item.text for item in node]), strict=True):
            if item.text and not hidden:
                yield from [item] if is_withheld(flag, value) or is_withheld(name, item.text) else []
            else:
                yield from _suspects(item, name, hidden=hidden)
