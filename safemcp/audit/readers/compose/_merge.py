"""How Compose lays one definition over another: for an override file, `extends` and `include` alike."""

import re

from safemcp.audit.syntax._node import Node

_REPLACED_WHOLE = ("command", "entrypoint")
_LIST_OR_MAPPING = ("environment", "networks", "args", "additional_contexts")


def as_mapping(node: Node) -> dict[str, Node]:
    """A mapping, or the list form of one: `NAME=value` or a bare `NAME`."""
    if not isinstance(node.value, list):
        return node.mapping
    mapping = {}
    for item in node:
        name, equals, value = item.text.partition("=")
        mapping[name] = Node(value if equals else None, item.line)
    return mapping


def long_build(build: Node) -> Node:
    """`build: DIRECTORY` as `build: {context: DIRECTORY}`."""
    return Node({"context": build}, build.line) if build.text else build


def merge(base: Node, over: Node, key: str = "") -> Node:
    if over.tag == "!reset":
        return Node(None, over.line)
    if not over:
        return base if base else over
    if not base or over.tag == "!override" or key in _REPLACED_WHOLE:
        return over
    if key == "build":
        base, over = long_build(base), long_build(over)
    if key in _LIST_OR_MAPPING or (base.mapping and isinstance(over.value, dict)):
        merged = dict(as_mapping(base))
        for name, node in as_mapping(over).items():
            merged[name] = merge(merged.get(name, Node(None, node.line)), node, name)
        return Node(merged, base.line)
    if key == "env_file" or (isinstance(base.value, list) and isinstance(over.value, list)):
        replaced = {_target(item) for item in over} - {""} if key == "volumes" else set()
        kept = [item for item in base if _target(item) not in replaced]
        # A file that is included along two paths gives the same nodes twice.
        return Node(list(dict.fromkeys([*kept, *over])), base.line)
    return over


def _target(volume: Node) -> str:
    match = re.search(r":(/[^:]*+)(?::[\w,]*+)?$", volume.text)
    return match[1] if match else volume["target"].text
