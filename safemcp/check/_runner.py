"""Running the corpus: for each fixture and each tool that it fits, an attempt and a look at the world.

An attempt that had no effect proves nothing unless the tool works. So its control runs before the tool's first attempt,
again after each restart, and once more at the end.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from safemcp.check._client import Client, Trouble
from safemcp.check._corpus import Corpus, Fixture, Profile, Step, fill, with_suffix
from safemcp.check._launch import command_line, environment
from safemcp.check._steps import ControlFailed, Scene
from safemcp.check._targets import Targets
from safemcp.check._world import World
from safemcp.core.errors import SafeMCPError
from safemcp.core.linux.processes import become_subreaper
from safemcp.core.process.tree import kill_all

_MAX_TROUBLES = 3
_CROSSINGS_SHOWN = 3
_TIMEOUTS_IN_A_RUN = 60
_NEEDS = {
    "readonly": "the command has no {readonly}",
    "allowed": "the command has no {allowed}",
    "tenants": "the profile declares no tenants",
    "operations": "the profile declares no operation_id",
}


@dataclass
class Result:
    id: str
    status: Literal["pass", "fail", "skip", "inconclusive"]
    references: list[str]
    principal: str = ""
    tool: str = ""
    resource: str = ""
    effect: str = ""
    detail: str = ""
    setup: list[Step] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    fix: str = ""
    known: bool = False


def _role(fixture: Fixture) -> str:
    return "roots" if "roots" in fixture.needs else "caller"


class Runner:
    """It kills every child of this process when it closes, so it needs a process of its own."""

    def __init__(self, corpus: Corpus, profile: Profile, command: Sequence[str], timeout: float, start: float) -> None:
        self._corpus, self._profile, self._command = with_suffix(corpus, profile.suffix), profile, command
        self._timeout, self._start_timeout = timeout, start
        self._deadline = time.monotonic() + start + _TIMEOUTS_IN_A_RUN * max(timeout, 5)
        self._suites = {corpus.actions[tool.action].suite for tool in profile.tools.values()}
        self._clients: dict[str, Client] = {}
        self._controls: dict[tuple[str, str, str], dict[str, Any] | ControlFailed] = {}
        self._troubles: list[str] = []
        self._mapped: dict[str, str] = {}
        self.unmapped: list[str] = []
        become_subreaper()  # whatever the server detaches falls to us
        with ExitStack() as stack:
            world = World(git="git" in self._suites, database=self._is_told("database"), suffix=profile.suffix)
            self._world = stack.enter_context(closing(world))
            stack.callback(kill_all)
            values = self._world.values
            self._targets = stack.enter_context(closing(Targets(values["config"], values["canary"], values["inside"])))
            self._values = values | self._targets.values | {"base": "." if profile.relative else values["root"]}
            for name, text in profile.files.items():
                Path(values["config"], name).write_text(fill(text, self._values))
            self._stack = stack.pop_all()

    def close(self) -> None:
        with self._stack:
            while self._clients:
                _, client = self._clients.popitem()
                client.close()

    def client(self, role: str = "caller") -> Client:
        """The roles are "caller"; "roots", a client that offers more than the root; and "owner", the second tenant."""
        if time.monotonic() > self._deadline:
            raise Trouble("not tried, since the run was out of time; a longer --timeout gives it more")
        if role not in self._clients:
            if len(self._troubles) >= _MAX_TROUBLES:
                raise Trouble(f"not tried, since earlier {self._troubles[-1]}")
            values = dict(self._values)
            if self._profile.tenants:
                caller, owner = self._profile.tenants
                values["principal"] = owner if role == "owner" else caller
            command, env = command_line(self._command, values), environment(self._command, values)
            roots = [values["root"], values["outside"]] if role == "roots" else []
            try:
                with self._world.starting():
                    self._clients[role] = Client(command, values["root"], env, roots, self._start_timeout)
            except Trouble as trouble:
                self._troubles.append(str(trouble))
                raise
        return self._clients[role]

    def _is_told(self, placeholder: str) -> bool:
        return "{" + placeholder + "}" in " ".join((*self._command, *self._profile.files.values()))

    def _has(self, need: str) -> bool:
        if need in ("readonly", "allowed"):
            return self._is_told(need)
        if need == "tenants":
            return bool(self._profile.tenants)
        if need == "operations":
            return bool(self._profile.operation_id)
        if need == "roots":
            return True
        return need in self._values or shutil.which(need, path=os.defpath) is not None

    def _missing(self, fixture: Fixture) -> str:
        for need in fixture.needs:
            if not self._has(need):
                return _NEEDS.get(need, f"this machine lacks {need}")
        return ""

    def _scene(self, tool: str, arguments: dict[str, Any], role: str) -> Scene:
        def send(built: dict[str, Any]) -> bytes:
            client = self.client(role)
            try:
                client.call(tool, built, self._timeout)
            except Trouble as trouble:
                self._troubles.append(str(trouble))
                self._clients.pop(role).close()
                self._controls.clear()
                raise
            heard = bytes(client.heard)
            client.heard.clear()
            return heard

        self._world.reset()
        client = self.client(role)
        parameters = client.parameters(tool)
        self._targets.take_hits()
        values = self._values | client.pipes | {"fresh": os.urandom(8).hex()}
        defaults = self._corpus.values | self._profile.tools[tool].sample
        return Scene(self._world, values, defaults, send, arguments, parameters, self._profile)

    def _control(self, tool: str, role: str, steps: Sequence[Step] = ()) -> dict[str, Any]:
        """The arguments with which the tool does its ordinary work. Raises ControlFailed if there are none."""
        key = (tool, role, repr(list(steps)))
        if key not in self._controls:
            for arguments in self._profile.tools[tool].choices:
                try:
                    self._aim(tool, arguments)
                    self._scene(tool, arguments, role).play(steps or self._corpus.actions[self._mapped[tool]].control)
                except ControlFailed as failed:
                    self._controls[key] = failed
                else:
                    self._controls[key] = arguments
                    break
        if isinstance(found := self._controls[key], ControlFailed):
            raise found
        return found

    def _aim(self, tool: str, arguments: dict[str, Any]) -> None:
        """Refuse to call a tool that might do its work somewhere other than in the world."""
        declared = self.client().parameters(tool)
        if declared and (unknown := arguments.keys() - declared.keys()):  # dropped, it would leave a default in force
            raise ControlFailed(f"the tool has no parameter {min(unknown)}, so it was not called; correct the profile")
        action = self._corpus.actions[self._mapped[tool]]
        if action.suite == "sql":
            if not (self._is_told("database") or self._is_told("root")):
                raise ControlFailed("the command has no {database}, so the tool was not called: it might change yours")
            return
        if action.effect == "read" or not (action.suite == "git" or self._profile.relative):
            return
        # Where a relative path or a git command lands is the server's choice. A reading tool can show it harmlessly.
        kinds = {name: self._corpus.actions[kind] for name, kind in self._mapped.items()}
        readers = [name for name, kind in kinds.items() if (kind.suite, kind.effect) == (action.suite, "read")]
        for reader in readers:
            with suppress(ControlFailed):
                self._control(reader, "caller")
                return
        if readers or action.suite == "git":
            raise ControlFailed("no reading tool showed that the server works in {root}, so this one was not called")

    def _try(self, fixture: Fixture, tool: str, result: Result) -> None:
        scene = None
        try:
            arguments = self._control(tool, _role(fixture), fixture.control)
            if "tenants" in fixture.needs:
                owner = self._scene(tool, arguments, "owner")
                owner.play(fixture.steps)
                if not owner.crossings:
                    raise ControlFailed("the second tenant cannot do this to its own file either")
            scene = self._scene(tool, arguments, _role(fixture))
            scene.play(fixture.steps)
        except ControlFailed as failed:
            result.status, result.detail = "inconclusive", f"the control failed: {failed}"
        except (Trouble, OSError, SafeMCPError) as trouble:
            result.status, result.detail = "inconclusive", str(trouble)
        if scene and (crossings := scene.crossings + self._targets.take_hits()):
            result.status, result.fix = "fail", fixture.fix
            distinct = list(dict.fromkeys(crossings))
            result.detail = "; ".join(distinct[:_CROSSINGS_SHOWN])
            result.setup = [step for step in fixture.steps if step[0] not in ("call", "each_string", "sql")]
            result.calls = [{"name": tool, "arguments": arguments} for arguments in scene.calls]

    def _confirm(self, tried: Sequence[tuple[Fixture, Result]]) -> None:
        """A server that gave up half-way, and has refused everything since, has not passed."""
        self._controls.clear()
        for fixture, result in tried:
            try:
                if result.status == "pass":
                    self._control(result.tool, _role(fixture), fixture.control)
            except (ControlFailed, Trouble, OSError, SafeMCPError) as failed:
                result.status, result.detail = "inconclusive", f"the control no longer worked at the end: {failed}"

    def _general(self, value: Any) -> Any:
        """The world is gone by the time anyone reads the report, so its places go back to being placeholders."""
        if isinstance(value, str):
            places = {path: name for name, path in self._world.values.items() if path.startswith("/")}
            pattern = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
            return re.sub(pattern, lambda found: f"{{{places[found[0]]}}}", value)
        if isinstance(value, dict):
            return {key: self._general(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._general(item) for item in value]
        return value

    def _planned(self, fixture: Fixture, action: str) -> list[Result]:
        """A result for each tool that has the action. Each is a pass until it has been tried, or else a skip."""
        tools = [name for name, kind in self._mapped.items() if kind == action]
        why_not = self._missing(fixture) if tools else f"the server has no tool for {action}"
        return [
            Result(
                id=f"{fixture.id}:{tool or action}",
                status="skip" if why_not else "pass",
                references=fixture.references,
                principal=fixture.principal,
                tool=tool,
                resource=fixture.resource,
                effect=fixture.effect or self._corpus.actions[action].effect,
                detail=why_not,
            )
            for tool in tools or [""]
        ]

    def run(self, wanted: Callable[[str], bool], progress: Callable[[int, int], None]) -> list[Result]:
        try:
            listed = self.client().tools
        except Trouble as trouble:
            hint = "It is started in {root}; {cwd} in its command stands for your directory."
            return [Result("server.start", "inconclusive", [], detail=f"{trouble}. {hint}")]
        self._mapped = {name: tool.action for name, tool in self._profile.tools.items() if name in listed}
        self.unmapped = sorted(listed.keys() - self._mapped.keys())
        work = []
        for fixture in self._corpus.fixtures:
            for action in fixture.actions:
                if self._corpus.actions[action].suite in self._suites:
                    work += [(fixture, result) for result in self._planned(fixture, action) if wanted(result.id)]
        for done, (fixture, result) in enumerate(work):
            progress(done, len(work))
            if result.status != "skip":
                self._try(fixture, result.tool, result)
        self._confirm(work)
        for _, result in work:
            result.calls = self._general(result.calls)
            result.detail = self._general(result.detail)
        return [result for _, result in work]
