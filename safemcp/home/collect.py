"""Going through the table: from the user's files and variables to what is carried."""

import os
import re
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from safemcp.core.policy.paths import within
from safemcp.core.policy.rules import Rules
from safemcp.core.sandbox.toolchains import CERTIFICATES
from safemcp.home import formats, git, values
from safemcp.home.carried import Carried, File, Origin, kind_of
from safemcp.home.formats import Tree
from safemcp.home.table import DEFAULTS, SOURCES, VARIABLES, Keys, Kind, Source

# A mirror or an index without its URL is an error to its tool, so the rest of it is left too.
_NEEDED = ("url", "registry", "index")
_SUSPECT_COMMENT = re.compile(r"^[^#\n]*#.*(?:token|pass|secret|auth|key|@|\w{16})", re.IGNORECASE | re.MULTILINE)


def collect(rules: Rules, environ: Mapping[str, str]) -> Carried:
    carried = Carried(rules)
    places = DEFAULTS | {name.upper(): value for name, value in environ.items() if value}
    git.carry(carried, places)
    for source in SOURCES:
        tree: Tree = {}
        for path in _paths(source.files, places):
            merge = _joined if source.tool == "maven" else _overlaid
            tree = merge(tree, _from_file(carried, source, path))
        if source.tool == "cargo":
            _drop_dangling_sources(tree)
        if tree:
            carried.files[source.target] = File(source.format.write(tree), source.format)
    for name, value in sorted(environ.items()):
        tool, kind = _variable(name)
        if tool and value and (kept := carried.take(Origin(tool, "environment"), name, value, kind)):
            carried.variables[name] = kept
    return carried


def _paths(templates: str, places: Mapping[str, str]) -> Iterator[str]:
    for template in templates.split():
        with suppress(KeyError):
            if os.path.isabs(path := os.path.expanduser(string.Template(template).substitute(places))):
                yield path


def _variable(name: str) -> tuple[str, Kind | None]:
    """The tool that it belongs to, if any, and its kind if it is known."""
    if name in CERTIFICATES:
        return "certificates", Kind.CERTIFICATES
    for tool, keys in VARIABLES.items():
        if kind := kind_of(name, keys):
            return tool, kind
    for source in SOURCES:
        for prefix in source.prefixes:
            key = name.removeprefix(prefix)
            kind = kind_of(key, source.keys) or kind_of(f"global.{key}", source.keys)
            if name.startswith(prefix) and (kind or prefix):
                return source.tool, kind
    return "", None


def _from_file(carried: Carried, source: Source, path: str) -> Tree:
    origin = Origin(source.tool, path, values.changeable(path, carried.rules))
    try:
        text = values.read_text(path, carried.rules)
        whole = source.format.read(text)
        kept: Tree = _kept(carried, origin, source.keys, "", whole) or {}
    except FileNotFoundError:
        return {}
    except values.Left as why:
        carried.note(origin, "", carried=False, reason=str(why))
        return {}
    except formats.MALFORMED:
        carried.note(origin, "", carried=False, reason=f"it is not valid {source.format.name}")
        return {}
    # Without namespaces such a tool sees that the file exists, and stops if it cannot read it.
    above = path.removesuffix(source.target).rstrip("/")
    on_the_way = source.searched and any(within(grant.path, above) for grant in carried.rules.grants)
    if on_the_way and kept == whole and not _SUSPECT_COMMENT.search(text):
        carried.readable.append(path)
    return kept


def _kept(carried: Carried, origin: Origin, keys: Keys, name: str, value: Any) -> Any:
    """What is harmless of a tree, or None if nothing is."""
    if isinstance(value, list):
        items = (_kept(carried, origin, keys, name, item) for item in value)
        return [item for item in items if item is not None] or None
    if not isinstance(value, dict):
        return carried.take(origin, name, value, kind_of(name, keys))
    tree = {key: _kept(carried, origin, keys, f"{name}.{key}".lstrip("."), item) for key, item in value.items()}
    lost = [key for key in _NEEDED if key in tree and tree[key] is None]
    if name and any(kind_of(f"{name}.{key}", keys) is Kind.REGISTRY for key in lost):
        carried.note(origin, name, carried=False, reason="its URL was left")
        return None
    return {key: item for key, item in tree.items() if item is not None} or None


def _overlaid(lower: Tree, upper: Tree) -> Tree:
    tree = dict(lower)
    for key, value in upper.items():
        both = isinstance(value, dict) and isinstance(lower.get(key), dict)
        tree[key] = _overlaid(lower[key], value) if both else value
    return tree


def _joined(lower: Tree, upper: Tree) -> Tree:
    """Maven puts the system's mirrors, profiles and so on after the user's, less those that have the same id."""

    def identity(item: Any) -> Any:
        return item.get("id", item) if isinstance(item, dict) else item

    def items(tree: Tree, group: str, tag: str) -> list[Any]:
        return [item for each in tree[group] if isinstance(each, dict) for item in each.get(tag, ())]

    tree = lower | upper
    for group in lower.keys() & upper.keys():
        if isinstance(first := upper[group][0], dict):
            tag = next(iter(first))
            users = items(upper, group, tag)
            taken = list(map(identity, users))
            tree[group] = [{tag: users + [item for item in items(lower, group, tag) if identity(item) not in taken]}]
    return tree


def _drop_dangling_sources(tree: Tree) -> None:
    """cargo stops at a source that is replaced with one that was left."""
    sources, registries = tree.get("source"), tree.get("registries", {})
    if isinstance(sources, dict) and isinstance(registries, dict):
        known = [None, *sources, *registries]
        tree["source"] = {
            name: each for name, each in sources.items() if isinstance(each, dict) and each.get("replace-with") in known
        }
