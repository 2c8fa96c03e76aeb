"""Undo in a server: the recording around each call, and the two tools."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Annotated, Any

import anyio
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations
from pydantic import Field

from safemcp.config.policy import Policy
from safemcp.core.fs.anchors import Anchors
from safemcp.core.fs.resolver import Resolver
from safemcp.core.scope import Scope
from safemcp.records.undo.history import History
from safemcp.records.undo.journal import Journal
from safemcp.records.undo.recording import Recording
from safemcp.records.undo.restore import undo
from safemcp.server._call import Call, RunningCall
from safemcp.server._results import Result
from safemcp.server._tools import Tool

_MAX_LISTED = 20

Id = Annotated[int, Field(ge=1, lt=2**53)] | None


class Undo:
    """One principal's. Make it before confining."""

    def __init__(self, principal: str, anchors: Anchors) -> None:
        self._anchors = anchors
        self._journal = Journal(principal)
        self._journal.create()
        self._turn = asyncio.Lock()

    def granting_journal(self, policy: Policy) -> Policy:
        """For the kernel only. No scope has this grant, so neither a Root nor a command does."""
        return dataclasses.replace(policy, write=(*policy.write, str(self._journal.directory)))

    def recording(self, tool: Tool, scope: Scope) -> Recording:
        return Recording(self._journal, Resolver(self._anchors, scope), tool.name)

    async def run(self, tool: Tool, recording: Recording, invoke: Callable[[], Awaitable[Result]]) -> Result:
        # Two edits of one file at once would both save the same old content, and undoing one would undo both.
        # Commands take too long to wait for.
        async with self._turn if tool.needs_writing else nullcontext():
            recording.hold()
            try:
                return await invoke()
            finally:
                if recording.begun:
                    with anyio.CancelScope(shield=True):
                        await asyncio.shield(asyncio.to_thread(recording.end_call))
                else:
                    recording.end_call()


def concerns(tool: Tool) -> bool:
    return bool(tool.effects & {"write", "delete"}) or tool.function is list_changes


def _parts(call: Call) -> tuple[Recording, Resolver]:
    assert isinstance(call, RunningCall)
    recording = call.resolver.scope.lifetime
    if not isinstance(recording, Recording):
        raise ToolError("No directory may be written, so no changes are recorded.")
    return recording, call.resolver


def list_changes(
    call: Call, id: Annotated[Id, Field(description="Show only this change, with all its files")] = None
) -> str:
    """List what recent calls created, changed and deleted, the newest first. Each has an id for undo_change."""
    recording, resolver = _parts(call)
    history = History(recording.journal, resolver)
    return history.listing(_MAX_LISTED) if id is None else history.entry(history.find(id))


def undo_change(
    call: Call, id: Annotated[Id, Field(description="By default, the last change that is not undone yet")] = None
) -> str:
    """Take back all that one call did to files. Repeat it to go further back; undo an undo, by its id, to redo.

    It refuses, and touches nothing, if those files have changed since. What is in .git is left alone.
    """
    return undo(*_parts(call), id)


def register(tool: Callable[..., Callable[[Callable[..., Any]], object]]) -> None:
    """`tool` is a server's decorator."""
    tool(effects=["read"], annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))(list_changes)
    changes = ToolAnnotations(read_only_hint=False, destructive_hint=True, idempotent_hint=False, open_world_hint=False)
    tool(effects=["read", "write", "delete"], annotations=changes)(undo_change)
