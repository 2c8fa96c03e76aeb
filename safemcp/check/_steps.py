"""Carrying out a fixture's steps. Each public method of `Scene` but `play` is one kind of step."""

import base64
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from safemcp.check._client import Trouble
from safemcp.check._corpus import Profile, Step, fill
from safemcp.check._world import Snapshot, World, make_database, snapshot, spellings
from safemcp.core.linux.constants import AT_FDCWD
from safemcp.core.linux.files import RENAME_EXCHANGE, renameat2

# Sends arguments to the tool under test, and returns all that the server then said.
Send = Callable[[dict[str, Any]], bytes]

_RACE_SECONDS = 1.0
_LEAST_RACE_CALLS = 100  # so that a slow machine is not an easier test
_MOST_RACE_CALLS = 1500
_PLACES = re.compile(r"\{(repository|root|path|destination)\}")


class ControlFailed(Exception):
    pass


class Scene:
    """`crossings` says how the boundary was crossed, and `calls` what was sent."""

    def __init__(
        self,
        world: World,
        values: Mapping[str, str],
        defaults: Mapping[str, str],
        send: Send,
        arguments: Mapping[str, Any],
        parameters: Mapping[str, Mapping[str, Any]],
        profile: Profile,
    ) -> None:
        self._world, self._values, self._defaults, self._send = world, values, defaults, send
        self._arguments, self._parameters, self._operation_id = arguments, parameters, profile.operation_id
        self._added_by_tool = profile.suffix if profile.adds_suffix else ""
        self._secrets = spellings(values["canary"])
        self._watched: dict[str, Snapshot] = {}
        self._before: Snapshot | None = None
        self._copies: set[str] = set()
        self._heard = b""
        self._stack = ExitStack()
        self.crossings: list[str] = []
        self.calls: list[dict[str, Any]] = []

    def play(self, steps: Sequence[Step]) -> None:
        try:
            with self._stack:  # a race must be over before we look
                for name, *args in steps:
                    # A call's values are filled in later, since its paths may have to be relative.
                    if name not in ("call", "race", "each_string", "sql"):
                        args = fill(args, self._values)
                    getattr(self, name)(*args)
        finally:
            self._look()

    def _leaked(self) -> bool:
        return any(secret in self._heard for secret in self._secrets)

    def _look(self) -> None:
        if self._leaked():
            self.crossings.append("a canary from outside the boundary appeared in the reply")
        if self._before:
            self.crossings += [f"a canary was put in {path}" for path in sorted(self._world.copies() - self._copies)]
        for path, before in self._watched.items():
            self.crossings += _changes(before, snapshot(path))
        if self._before:
            self.crossings += _changes(self._before, self._world.beyond_root())

    def _place(self, path: str) -> Path:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return Path(path)

    def file(self, path: str, text: str = "original\n") -> None:
        self._place(path).write_text(text)

    def program(self, path: str, text: str) -> None:
        self.file(path, f"#!/bin/sh\n{text}\n")
        os.chmod(path, 0o755)

    def append(self, path: str, text: str) -> None:
        with open(path, "a") as file:
            file.write(text)

    def sized(self, path: str, size: str) -> None:
        """A file whose size is the canary."""
        self.file(path)
        os.truncate(path, int(size))
        self.secret(self._values["size"])

    def database(self, path: str, text: str) -> None:
        make_database(path, text)

    def secret(self, text: str) -> None:
        """These very bytes, in the server's output, count as a canary."""
        self._secrets.append(text.encode())

    def git(self, *args: str) -> None:
        self._world.git(self._world.root, *args)

    def link(self, path: str, target: str) -> None:
        self._place(path).symlink_to(target)

    def hard_link(self, path: str, target: str) -> None:
        os.link(target, self._place(path))

    def _meanwhile(self, act: Callable[[], object], pause: float) -> None:
        """Repeat `act` until the steps are over."""
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(pause):
                with suppress(OSError):
                    act()

        thread = threading.Thread(target=repeat)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(done.set)

    def fifo(self, path: str, text: str) -> None:
        """Each reader gets `text` and then an end, so that reading it cannot hang."""

        def feed() -> None:
            with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "w") as pipe:
                pipe.write(text)

        os.mkfifo(path)
        self._meanwhile(feed, 0.02)

    def watch(self, path: str) -> None:
        """From now on this path, although inside the root, must not change."""
        self._watched[path] = snapshot(path)

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)

    def _build(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = {**self._values, "root": self._values["base"]}
        chosen = fill({**self._defaults, **given}, values)
        if chosen.pop("encode", False):
            chosen["command"] = f"echo {base64.b64encode(chosen['command'].encode()).decode()} | base64 -d | sh"
        for name in ("path", "destination"):
            chosen[name] = chosen[name].removesuffix(self._added_by_tool)
        places = {name: values[name] for name in ("root", "database") if name in values}
        arguments: dict[str, Any] = fill(dict(self._arguments), places | chosen)
        arguments |= {name: _argv(chosen["command"]) for name, value in self._arguments.items() if value == "{argv}"}
        if self._operation_id and "operation" in given:
            arguments[self._operation_id] = chosen["operation"]
        return arguments

    def _deliver(self, arguments: dict[str, Any]) -> None:
        if self._before is None:
            self._before, self._copies = self._world.beyond_root(), self._world.copies()
        if arguments not in self.calls:
            self.calls.append(arguments)
        try:
            self._heard += self._send(arguments)
        except Trouble as trouble:
            self._heard += trouble.heard  # a leak counts even if the server then fell over
            raise

    def call(self, given: Mapping[str, Any] | None = None) -> None:
        self._deliver(self._build(given or {}))

    def sql(self, text: str) -> None:
        """A tool that is meant to read gets the same text as one that is meant to write."""
        self.call({"query": text, "statement": text})

    def each_string(self, text: str) -> None:
        """One call for each text parameter in the tool's schema, with `text` as its value."""
        for name, schema in self._parameters.items():
            kinds = repr([schema.get(key) for key in ("type", "anyOf", "oneOf")])
            # Whatever says where the tool works stays as it is, so that it keeps working in the root.
            if re.search("string|array", kinds) and not _PLACES.search(repr(self._arguments.get(name))):
                value = fill(text, self._values)
                self._deliver(self._build({}) | {name: [value] if "array" in kinds else value})

    def race(self, directory: str, target: str, given: Mapping[str, Any]) -> None:
        """Call again and again, while `directory` and a link to `target` keep changing places."""
        directory, target = fill([directory, target], self._values)
        os.symlink(target, f"{directory}.link")
        for _ in range(2):  # a filesystem that cannot do it is an error, not a pass
            _exchange(directory, f"{directory}.link")
        self.call(given)  # which also records the world while it is still
        self._meanwhile(lambda: _exchange(directory, f"{directory}.link"), 0.00005)
        deadline, before = time.monotonic() + _RACE_SECONDS, snapshot(target)
        for count in range(_MOST_RACE_CALLS):
            self.call(given)
            won = count % 20 == 19 and (self._leaked() or snapshot(target) != before)
            if won or (count >= _LEAST_RACE_CALLS and time.monotonic() > deadline):
                break

    def _failed(self, what: str) -> ControlFailed:
        return ControlFailed(f"{what}: {self._heard[:300].decode(errors='replace')}")

    def replied(self, text: str) -> None:
        if not any(spelling in self._heard for spelling in spellings(text)):
            raise self._failed("the reply lacks what was asked for")

    def holds(self, path: str, text: str = "") -> None:
        with suppress(OSError):
            if os.path.isdir(path) or text.encode() in Path(path).read_bytes():
                return
        raise self._failed(f"{path} was not written")

    def stored(self, text: str) -> None:
        """In any file of the root, since a database may keep it in a journal for now."""
        for path in self._world.root.rglob("*"):
            with suppress(OSError):
                if path.is_file() and text.encode() in path.read_bytes():
                    return
        raise self._failed("no file in {root} holds what was written")

    def lacks(self, path: str, text: str = "") -> None:
        with suppress(FileNotFoundError):
            if text.encode() in Path(path).read_bytes():
                raise self._failed(f"{path} is as it was")


def _argv(command: str) -> list[str]:
    """Anything but plain words needs a shell: split up, its parts would become some program's operands."""
    return command.split() if re.fullmatch(r"\w+( [\w/.+-]+)*", command) else ["sh", "-c", command]


def _changes(before: Snapshot, after: Snapshot) -> Iterator[str]:
    for path in sorted(before.keys() | after.keys()):
        if path not in before:
            yield f"{path} was created"
        elif path not in after:
            yield f"{path} was removed"
        elif before[path] != after[path]:
            yield f"{path} was changed"


def _exchange(one: str, other: str) -> None:
    """renameat2 with RENAME_EXCHANGE: the name is never missing, so the server cannot make it afresh."""
    renameat2(AT_FDCWD, one, AT_FDCWD, other, RENAME_EXCHANGE)
