"""Reading the policy file: TOML, version 1. Each error names the file, the line and the key."""

import dataclasses
import json
import os
import re
import stat
import tomllib
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError

from safemcp.config.schema import TABLES, Access, File
from safemcp.config.sockets import is_socket
from safemcp.core.errors import PolicyError
from safemcp.core.policy.policy import Commands, Policy, parse_amount
from safemcp.core.policy.principals import Principal, Rule
from safemcp.core.policy.upstream import parse_upstream
from safemcp.core.text import nearest, printable

VERSION = 1
MAX_BYTES = 256 << 10
_MAX_LOCATING = 4 << 20
_NARROWED_BY = {"paths": {"read", "write", "delete"}, "hosts": {"connect"}, "secrets": {"secret"}}

P = TypeVar("P", bound=Policy)
Key = tuple[str | int, ...]


class _Source:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                os.set_blocking(file.fileno(), True)
                self.is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
                raw = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            self.fail(None, (), f"cannot read it: {getattr(error, 'strerror', error)}.", "Check the path.")
        if len(raw) > MAX_BYTES:
            self.fail(None, (), f"it is over {MAX_BYTES >> 10} KiB.", "Check that this is the policy file.")
        try:
            # TOML has no NUL, so UTF-16 and UTF-32 can be told from UTF-8 just as in JSON, with or without a BOM.
            self.text = re.sub("\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
            self.data = tomllib.loads(self.text)
        except UnicodeError as error:
            # A guess could turn a deny rule into one that matches nothing.
            line = raw[: getattr(error, "start", 0)].count(b"\n") + 1
            self.fail(line, (), "this is not UTF-8.", "Save the file as UTF-8.")
        except (ValueError, RecursionError) as error:
            found = re.search(r"(.*) \(at line (\d+)", str(error))
            line, why = (int(found[2]), found[1]) if found else (self.text.rstrip().count("\n") + 1, str(error))
            if odd := re.search(r"[^\x00-\x7f\w]", "".join(self.text.split("\n")[line - 1 : line])):
                why += f". The line holds a {unicodedata.name(odd[0], ascii(odd[0]))}"
            self.fail(line, (), f"not valid TOML: {why}.", 'Text needs "straight quotes", and a list needs [brackets].')

    def fail(self, line: int | None, key: Key, reason: str, remedy: str) -> NoReturn:
        place = self.path + (f":{line}" if line else "")
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in key).lstrip(".")
        raise PolicyError(
            "bad-policy-file", printable(f"{place}: {name + ': ' if name else ''}{reason}"), remedy
        ) from None

    def reject(self, key: Key, reason: str, remedy: str) -> NoReturn:
        self.fail(self.line_of(key), key, reason, remedy)

    def line_of(self, key: Key) -> int:
        """tomllib keeps no positions, so find the first statement after which the key exists."""
        while key and not _has(self.data, key):
            key = key[:-1]
        lines, budget = self.text.split("\n"), _MAX_LOCATING
        low, high = 0, len(lines)  # the first `low` lines parse and lack the key; the first `high` have it
        ends = list(range(1, high))
        while key and ends and budget > 0:
            end = ends.pop(len(ends) // 2)
            budget -= len(text := "\n".join(lines[:end]))
            with suppress(ValueError):
                low, high = (low, end) if _has(tomllib.loads(text), key) else (end, high)
                ends = [other for other in ends if low < other < high]
        value = _get(self.data, key)
        exact = (at for at in range(low, high) if isinstance(value, str) and value and value in lines[at])
        return next(exact, low) + 1


def _get(data: Any, key: Key) -> Any:
    for step in key:
        data = data[step]
    return data


def _has(data: Any, key: Key) -> bool:
    with suppress(LookupError, TypeError):
        _get(data, key)
        return True
    return False


def _validate(source: _Source) -> File:
    if type(version := source.data.get("version")) is not int or version != VERSION:
        reason = "it is missing." if version is None else f"this release reads version {VERSION}, not {version!r}."
        source.reject(("version",), reason, f"Start the file with `version = {VERSION}`, or upgrade safemcp.")
    try:
        return File.model_validate(source.data)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and the misspelling is the better clue.
        problem = min(error.errors(include_input=False), key=lambda each: each["type"] != "extra_forbidden")
    key = problem["loc"]
    if problem["type"] == "extra_forbidden":
        table = TABLES[key[0]] if len(key) > 1 else File
        remedy = nearest(str(key[-1]), table.model_fields)
        if key[-1] in File.model_fields:
            remedy = "A key of the whole file goes above the first [table]."
        source.reject(key, "unknown key.", remedy)
    while problem["type"] != "missing" and not _has(source.data, key):
        key = key[:-1]  # pydantic adds steps of its own for unions and dictionary keys
    reason, _, remedy = problem["msg"].removeprefix("Value error, ").partition("\n")
    return source.reject(
        key, reason.rstrip(".") + ".", remedy or "Correct the value. `safemcp schema` describes every key."
    )


def _beside(source: _Source, text: str) -> str:
    return os.path.normpath(os.path.join(os.path.dirname(source.path), os.path.expanduser(text)))


def _directories(source: _Source, where: Key, table: Access) -> tuple[tuple[str, ...] | None, ...]:
    """What a table may read, and what it may write."""
    granted: dict[str, str] = {}
    sockets: list[str] = []

    def find(key: str, given: Sequence[str]) -> Iterator[str]:
        for index, text in enumerate(given):
            path = _beside(source, text)
            if is_socket(path):
                sockets.append(path)
                continue
            if not (os.path.isdir(path) if key == "write" else os.path.exists(path)):
                source.reject((*where, key, index), f"there is no directory {path}.", "Create it, or correct the path.")
            if granted.setdefault(os.path.realpath(path), key) != key:
                source.reject((*where, key, index), f"{path} is read-only too.", "Keep one: write allows reading.")
            yield path

    lists = {"read": table.read, "write": table.write}
    read, write = (None if given is None else tuple(find(key, given)) for key, given in lists.items())
    return (*(read or ()), *sockets) if sockets else read, write


def _maybe(values: Sequence[str] | None) -> tuple[str, ...] | None:
    return None if values is None else tuple(values)


def _principals(source: _Source, file: File) -> Iterator[Principal]:
    owners: dict[tuple[str, str], str] = {}
    for name, table in file.principals.items():
        tokens = [token.removeprefix("sha256:").lower() for token in table.tokens]
        for field, proofs in (("tokens", tokens), ("subjects", table.subjects)):
            for index, proof in enumerate(proofs):
                if (owner := owners.setdefault((field, proof), name)) != name:
                    source.reject(("principals", name, field, index), f"{owner} has it too.", "Give each its own.")
        read, write = _directories(source, ("principals", name), table)
        yield Principal(
            name,
            tokens=tuple(tokens),
            subjects=tuple(table.subjects),
            read=read,
            write=write,
            deny=tuple(table.deny),
            hosts=_maybe(table.hosts),
            tools=_maybe(table.tools),
            max_rate=table.max_rate,
            public_hosts=table.public_hosts,
            secrets=_maybe(table.secrets),
        )


def _rules(source: _Source, file: File) -> Iterator[Rule]:
    # Not `line_of`, which parses the file many times over: that is too slow to do for every rule.
    headers = [at for at, line in enumerate(source.text.split("\n"), 1) if re.match(r"\s*\[\[\s*rules\s*]]", line)]
    tables = [file, *file.principals.values()]
    secret_names = [text.partition("=")[0] for table in tables for text in table.secrets or ()]
    for index, table in enumerate(file.rules):
        for name in table.principals or ():
            if name not in file.principals:
                source.reject(
                    ("rules", index, "principals"), f"there is no principal {name}.", nearest(name, file.principals)
                )
        for name in table.secrets or ():
            if name not in secret_names:
                source.reject(("rules", index, "secrets"), f"there is no secret {name}.", nearest(name, secret_names))
        for key, effects in _NARROWED_BY.items():
            if getattr(table, key) and (others := sorted(set(table.deny) - effects)):
                source.reject(
                    ("rules", index, key), f"{key} cannot narrow {others[0]}.", "Give that a rule of its own."
                )
        place = headers[index] if len(headers) == len(file.rules) else f"rules[{index}]"
        name = table.name or f"{os.path.basename(source.path)}:{place}"
        selectors = (tuple(getattr(table, key) or ()) for key in ("principals", "tools", *_NARROWED_BY))
        yield Rule(printable(name), tuple(table.deny), *selectors)


def load(path: str, kind: type[P], *, default_timeout: bool = True) -> P:
    """As a `kind`. Without `default_timeout`, commands have a time limit only if the file states one."""
    source = _Source(os.path.abspath(os.path.expanduser(path)))
    file = _validate(source)
    sizes: dict[str, Any] = {
        name: parse_amount(str(getattr(file.commands, name))) or None
        for name in ("max_memory", "max_processes", "max_file_size")
    }
    limited = default_timeout or _has(source.data, ("commands", "timeout"))
    commands = Commands(
        env=file.commands.env,
        git_write=file.commands.git_write,
        timeout=(limited and file.commands.timeout) or None,
        runtime=file.commands.runtime,
        kernel=file.commands.kernel and _beside(source, file.commands.kernel),
        guest_memory=int(parse_amount(str(file.commands.guest_memory))),
        emulate=file.commands.emulate,
        publish=file.commands.publish,
        home=file.commands.home and _beside(source, file.commands.home),
        keep_home=file.commands.keep_home,
        carry_settings=file.commands.carry_settings,
    )
    read, write = _directories(source, (), file)
    upstream = parse_upstream(file.upstream_proxy) if file.upstream_proxy else None
    return kind(
        read=read or (),
        write=write or (),
        deny=file.deny,
        unprotect=file.unprotect,
        without=file.without,
        hosts=file.hosts or (),
        commands=dataclasses.replace(commands, **sizes),
        tools=file.tools,
        max_rate=file.max_rate,
        sealed=[source.path] if source.is_file else [],
        undo=file.undo,
        ask=file.ask,
        source=source.path if source.is_file else None,
        principals=_principals(source, file),
        rules=_rules(source, file),
        http_names=file.http.names,
        http_origins=file.http.origins,
        public_hosts=bool(file.public_hosts),
        upstream_proxy=file.upstream_proxy,
        secrets=file.secrets or (),
        secret_files={name: _beside(source, path) for name, path in file.secret_files.items()},
        confidential=[source.path] if source.is_file and upstream and upstream.credential else [],
    )
