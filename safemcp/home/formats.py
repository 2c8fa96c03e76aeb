"""Files of settings as trees of dictionaries, lists and plain values, and back. Comments are dropped."""

import configparser
import io
import json
import re
import tomllib
from collections.abc import Callable
from typing import Any, NamedTuple
from xml.etree import ElementTree

import tomlkit
import yaml

Tree = dict[str, Any]
# What reading or writing raises. Their messages may quote the file, so they are never shown.
MALFORMED = (ValueError, TypeError, RecursionError, configparser.Error, ElementTree.ParseError, yaml.YAMLError)


class Format(NamedTuple):
    name: str
    read: Callable[[str], Tree]
    write: Callable[[Tree], str]


def decode(raw: bytes) -> str:
    """No format has a NUL, so UTF-16 can be told from UTF-8 as in JSON. Other bytes matter only inside a value."""
    return re.sub("\r\n?", "\n", raw.decode(json.detect_encoding(raw), "replace"))


def _lines(pattern: str, template: str) -> Format:
    """One setting to a line. npm repeats a key that ends in [] to make a list."""

    def read(text: str) -> Tree:
        tree: Tree = {}
        for whole in text.split("\n"):
            line = re.split(r"(?:^|\s)[#;]", whole)[0].strip()
            if line and not line.startswith("!"):
                found = re.fullmatch(pattern, line)
                key, value = (found[1].strip(), found[2]) if found else (line, "true")
                tree[key] = [*tree.get(key, ()), value] if key.endswith("[]") else value
        return tree

    def write(tree: Tree) -> str:
        lists = {key: value if isinstance(value, list) else [value] for key, value in tree.items()}
        return "".join(template.format(key, value) for key, values in lists.items() for value in values)

    return Format("a list of settings", read, write)


def _read_ini(text: str) -> Tree:
    parser = configparser.RawConfigParser(inline_comment_prefixes=("#", ";"))
    parser.read_string(text)
    return {section: dict(parser[section]) for section in parser.sections()}


def _write_ini(tree: Tree) -> str:
    parser, text = configparser.RawConfigParser(), io.StringIO()
    parser.read_dict(tree)
    parser.write(text)
    return text.getvalue()


def _read_yaml(text: str) -> Tree:
    if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
        raise ValueError("aliases can make a small file endless")
    tree = yaml.safe_load(text) or {}
    if not isinstance(tree, dict):
        raise ValueError("not a mapping")
    return tree


def _from_element(element: ElementTree.Element) -> Tree:
    tree: Tree = {}
    for child in element:
        value = _from_element(child) if len(child) else (child.text or "").strip()
        tree.setdefault(child.tag.rpartition("}")[2], []).append(value)
    return tree


def _read_xml(text: str) -> Tree:
    if "<!ENTITY" in text:
        raise ValueError("entities can make a small file endless")
    return _from_element(ElementTree.fromstring(text.lstrip()))


def _to_element(tag: str, value: Tree | str) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    if isinstance(value, str):
        element.text = value
    else:
        element.extend([_to_element(name, child) for name, children in value.items() for child in children])
    return element


def _write_maven(tree: Tree) -> str:
    element = _to_element("settings", tree)
    ElementTree.indent(element)
    return ElementTree.tostring(element, encoding="unicode") + "\n"


ASSIGNMENTS = _lines(r"([^=]+)=\s*(.*)", "{}={}\n")
PROPERTIES = _lines(r"([^=:\s]+)\s*[=:\s]\s*(.*)", "{}={}\n")
WORDS = _lines(r"(\S+)\s+(.*)", "{} {}\n")
INI = Format("INI", _read_ini, _write_ini)
TOML = Format("TOML", tomllib.loads, tomlkit.dumps)
YAML = Format("YAML", _read_yaml, yaml.safe_dump)
MAVEN = Format("XML", _read_xml, _write_maven)
