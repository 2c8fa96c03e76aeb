"""What all tools share: their registration, taking turns, decisions, the state read back, and errors."""

import asyncio
import dataclasses
import inspect
import os
import sys
import typing
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Annotated, Any

from mcp_types import CallToolResult, TextContent, ToolAnnotations
from pydantic import Field

from safemcp import AccessDenied, Call, Policy, SafeMCPError, SafeServer, ToolError
from safemcp_git.boundary import discovery, grants, sites
from safemcp_git.boundary.interruption import Interrupted
from safemcp_git.boundary.options import Options
from safemcp_git.boundary.repo import Repo
from safemcp_git.boundary.repo_path import choose
from safemcp_git.boundary.served import ServedRepository
from safemcp_git.inputs import name_lookup
from safemcp_git.results import damage
from safemcp_git.steps import state
from safemcp_git.text import spelling

Tool = Callable[..., Awaitable[str]]

_RepoPath = Annotated[str | None, Field(description="The repository or a directory in it. Optional if there is one.")]
_NewPath = Annotated[str, Field(description="The directory of the new repository.")]
# The arguments that hold a ref's name or a revision, in whichever tool.
_REFS = (
    "base_branch",
    "branch",
    "branch_name",
    "contains",
    "not_contains",
    "revision",
    "source",
    "tag_name",
    "target",
    "upstream",
)
_HOOKS_UNGUARDED = (
    "Git runs with neither namespaces nor the write broker, so the kernel does not keep it from changing .git/hooks, "
    "or a policy file or log inside a repository: only the tools' own checks do. See `safemcp doctor`."
)
# What this task's call left behind. It is read before the next writer's turn, whose commit it would otherwise report.
_left: ContextVar[dict[str, str | None] | None] = ContextVar("left", default=None)


class Registry:
    def __init__(self, server: SafeServer, options: Options) -> None:
        self.options = options
        self.local: list[str] = []  # the names of the tools that need no network
        self._server = server
        self._repositories: list[ServedRepository] = []

    def open(self, policy: Policy) -> Policy:
        """Make each repository's sandboxes, and give the policy that this process itself needs."""
        areas = () if self.options.read_only else grants.areas(policy, self.options.create_in)
        self.options = dataclasses.replace(self.options, create_in=areas)
        tops = grants.repositories(policy, areas)
        writable = [] if self.options.read_only else [top for top in tops if tops[top]]
        layouts = [
            discovery.at(top, self.options.alternates) if discovery.is_top(top) else discovery.of_area(top)
            for top in tops
        ]
        self._repositories = [
            ServedRepository(each, policy, self.options, writable=each.root in writable) for each in layouts
        ]
        writers = [each.sandboxes.writer for each in self._repositories]
        if any(writer and not (writer.namespaces or writer.broker) for writer in writers):
            print(f"Warning: {_HOOKS_UNGUARDED}", file=sys.stderr)
        locks: dict[str, asyncio.Lock] = {}
        for repository in self._repositories:  # worktrees share their refs
            repository.lock = locks.setdefault(repository.layout.common_dir, repository.lock)
        return grants.needed(policy, layouts, writable)

    async def _read_state(self, call: Call, paths: Sequence[str]) -> dict[str, str | None] | None:
        left = _left.get()
        if left or not paths:
            return left
        repository = choose(self._repositories, call, paths[0], ())
        return await state.position(Repo(repository, call, self.options, writes=False))

    def reader(self, function: Tool, title: str) -> None:
        hints = ToolAnnotations(
            read_only_hint=True, destructive_hint=False, idempotent_hint=True, open_world_hint=False
        )
        self._add(function, title, hints, writes=False)

    def writer(
        self,
        function: Tool,
        title: str,
        *,
        destructive: bool = False,
        idempotent: bool = False,
        open_world: bool = False,
    ) -> None:
        """A function that takes a `Site` in place of a `Repo` makes a repository, at `repo_path`."""
        if self.options.read_only:
            return
        hints = ToolAnnotations(
            read_only_hint=False, destructive_hint=destructive, idempotent_hint=idempotent, open_world_hint=open_world
        )
        self._add(function, title, hints, writes=True)

    def _add(self, function: Tool, title: str, annotations: ToolAnnotations, *, writes: bool) -> None:
        makes = sites.Site in typing.get_type_hints(function).values()

        async def tool(call: Call, repo_path: str | None, **arguments: Any) -> str | CallToolResult:
            try:
                if makes:
                    return await self._make(call, repo_path or "", function, arguments)
                repository = choose(self._repositories, call, repo_path, call.roots)
                repo = Repo(repository, call, self.options, writes=writes, granted=self._repositories)
                call.require("read", repo.root)
                if writes:
                    return _result(await self._write(repo, function, arguments), repo.notes)
                async with repository.lock:  # readers only pass through, to see the writes that were asked for first
                    pass
                return _result(await _call(function, repo, arguments), repo.notes)
            except (ToolError, SafeMCPError) as error:
                raise ToolError(spelling.escaped(f"Error executing tool {function.__name__}: {error}")) from error

        _give_signature(tool, function, makes=makes)
        effects = ["read", "write", "delete"] if writes else ["read"]
        if annotations.open_world_hint:
            effects.append("connect")
        if makes or not annotations.open_world_hint:  # a clone can be of a served repository
            self.local.append(function.__name__)
        self._server.tool(
            effects=effects,
            sockets=False,  # git connects, in its own sandbox
            operation=self._read_state if writes else False,
            name=function.__name__,
            title=title,
            description=inspect.getdoc(function),
            annotations=annotations,
            narrow=False,
        )(tool)

    async def _write(self, repo: Repo, function: Tool, arguments: dict[str, Any]) -> str:
        # Refused at once, but recorded as allowed only when git is about to change something: see Git.run.
        repo.check("", "write")
        try:
            repo.call.files.check(repo.git_dir, "write")
        except AccessDenied as denial:
            if denial.code == "rule":  # the built-in protection of .git is for other servers
                repo.check(os.path.relpath(repo.git_dir, repo.root), "write")
        async with repo.served.lock:
            try:
                text = await _call(function, repo, arguments)
            except Interrupted as error:
                raise await damage.report(repo, error) from error
            with suppress(ToolError, SafeMCPError):  # what was done must be reported as done
                _left.set(repo.left or await state.position(Repo(repo.served, repo.call, self.options, writes=False)))
            return text

    async def _make(self, call: Call, path: str, function: Tool, arguments: dict[str, Any]) -> str | CallToolResult:
        site = sites.find(self._repositories, call, self.options, path)
        async with site.holder.served.lock:
            text = await function(site, **arguments)
            with suppress(ToolError, SafeMCPError):
                _left.set(await state.position(site.open(writes=False)))
        return _result(text, site.holder.notes)


def _give_signature(tool: Callable[..., Any], function: Tool, *, makes: bool) -> None:
    """The server reads a tool's schema from its signature: `function`'s, with `call` and `repo_path` for the `Repo`."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    repo, *own = inspect.signature(function).parameters.values()
    default = inspect.Parameter.empty if makes else None
    added = [inspect.Parameter("call", keyword), inspect.Parameter("repo_path", keyword, default=default)]
    tool.__dict__["__signature__"] = inspect.Signature([*added, *(each.replace(kind=keyword) for each in own)])
    hints = typing.get_type_hints(function, include_extras=True)
    del hints[repo.name]
    tool.__annotations__ = hints | {"call": Call, "repo_path": _NewPath if makes else _RepoPath}


async def _call(function: Tool, repo: Repo, arguments: dict[str, Any]) -> str:
    refs = {name: await name_lookup.ref(repo, arguments[name]) for name in _REFS if arguments.get(name)}
    return await function(repo, **(arguments | refs))


def _result(text: str, notes: list[str]) -> str | CallToolResult:
    text = spelling.escaped(text)
    if not notes:
        return text
    return CallToolResult(content=[TextContent(type="text", text=block) for block in (text, *notes)])
