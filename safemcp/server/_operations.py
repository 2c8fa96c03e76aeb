"""Writes that are safe to retry. With an `operation_id`, a call happens at most once, and can be asked about."""

import asyncio
import hashlib
import json
import os
import stat
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import anyio
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, Field

from safemcp.core.fs.root import Root
from safemcp.core.text import printable
from safemcp.records.call_record import CallRecord, unrecorded
from safemcp.records.messages import Answer, Begin, End, LookUp, Record, RecorderClient
from safemcp.server._call import Call, RunningCall
from safemcp.server._results import Result

META_KEY = "safemcp/operation"
_MAX_HASHED = 256 << 20
_MAX_PATHS = 20
_MAX_KEPT = 512 << 10
_POLL = 0.02
_TYPES = {stat.S_IFDIR: "directory", stat.S_IFREG: "file"}

OperationId = Annotated[
    str | None,
    Field(
        pattern=r"^[!-~]{1,200}$",
        description="A new id, such as a UUID. A repeat with it changes nothing and returns the first outcome",
    ),
]
# Reads back the state of the paths that a call was allowed to change.
StateReader = Callable[[Call, Sequence[str]], Awaitable[Any]]
ReadState = Callable[[Sequence[tuple[str, str]]], Awaitable[Any]]
StateReaderFor = Callable[[str | None], ReadState]  # by the name of the tool

_EXPLANATIONS = {
    "committed": "It took effect.",
    "not_applied": "It failed, and changed nothing. To try again, use a new operation_id.",
    "unknown": "It was cut off or failed part-way, and may have taken effect. Judge by the state now.",
    "running": "It is still running.",
}
_CUT_OFF = "It was cut off before it changed anything. A repeat with the same operation_id carries it out."
_NO_CHANGE = "It ran to its end, and asked to change nothing."


class Outcome(BaseModel):
    operation_id: str
    status: Literal["committed", "not_applied", "unknown", "running"]
    tool: str | None = None
    state: Any = None
    message: str


def _file_state(files: Root, path: str) -> dict[str, Any]:
    state: dict[str, Any] = {"path": printable(path)}
    try:
        mode = files.stat(path, follow_symlinks=False).st_mode
        state["type"] = _TYPES.get(stat.S_IFMT(mode), "other")
        if state["type"] == "file":
            with files.open(path, "rb") as file:
                state["size"] = os.fstat(file.fileno()).st_size
                if state["size"] <= _MAX_HASHED:
                    state["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, NotADirectoryError):
        state["type"] = "absent"
    except OSError:
        state.setdefault("type", "unreadable")
    return state


async def file_states(call: Call, paths: Sequence[str]) -> list[dict[str, Any]]:
    return await call.run_sync(lambda: [_file_state(call.files, path) for path in paths[:_MAX_PATHS]]) if paths else []


async def _outcome(operation: str, answer: Answer, reader_for: StateReaderFor) -> Outcome:
    if answer.error:
        raise unrecorded(answer.error)
    record = answer.record
    if record is None:
        since = "its audit log began" if answer.durable else "it started. Only --audit-log remembers further back"
        message = f"The server has not seen it since {since}."
        return Outcome(operation_id=operation, status="not_applied", message=message)
    status: Any = record.status or ("unknown" if record.changes else "not_applied")
    state = await reader_for(record.tool)(record.changes) if status == "unknown" else record.state
    message = _EXPLANATIONS[status]
    if status == "not_applied" and record.status is None:
        message = _CUT_OFF
    elif status == "committed" and not record.changes:
        message = _NO_CHANGE  # a dry run, say
    return Outcome(operation_id=operation, status=status, tool=record.tool, state=state, message=message)


async def get_operation(call: Call, operation_id: Annotated[str, Field(max_length=200)]) -> Outcome:
    """Say whether the call with this operation_id took effect. Use it when a call timed out or its answer was lost.

    The status is committed, not_applied, running, or unknown with the state now.
    """
    assert isinstance(call, RunningCall) and call.look_up
    outcome: Outcome = await call.look_up(operation_id)
    return outcome


async def look_up(recorder: RecorderClient, reader_for: StateReaderFor, operation: str) -> Outcome:
    return await _outcome(operation, await asyncio.to_thread(recorder, LookUp(operation)), reader_for)


def _with_meta(result: Result, **facts: Any) -> Result:
    facts = {key: value for key, value in facts.items() if value is not None}
    return {**result, "_meta": {**result.get("_meta", {}), META_KEY: facts}}


class Operation:
    """One call of a tool that takes an `operation_id`, whether or not it was given one."""

    def __init__(self, record: CallRecord, operation: str | None, read_state: ReadState) -> None:
        self._record = record
        self._id = operation
        self._read_state = read_state

    async def begin(self, arguments: Mapping[str, Any], text_key: str | None) -> Result | None:
        """None if the call is to run, and otherwise the answer to a repeat."""
        if self._id is None:
            return None
        record = self._record
        digest = hashlib.sha256(json.dumps([record.tool, arguments], sort_keys=True).encode()).hexdigest()
        while True:
            # On the loop, so that no cancellation can fall between the claim and our knowing of it.
            answer = record.recorder(Begin(record.line("start", operation=self._id, digest=digest)))
            if answer.error:
                raise unrecorded(answer.error)
            if answer.record is None:
                record.operation = self._id
                return None
            if answer.record.digest not in (None, digest):
                raise ToolError(
                    f"The operation_id {self._id!r} was used for another call, with other arguments. Nothing was done. "
                    "Repeat that call exactly, or choose a new id."
                )
            if answer.record.status != "running":
                break
            await asyncio.sleep(_POLL)
        outcome = await _outcome(self._id, answer, lambda tool: self._read_state)
        record.recorder(Record(record.line("repeat", operation=self._id, status=outcome.status)))
        result = _repeated(outcome, answer.result, text_key)
        return _with_meta(result, id=self._id, status=outcome.status, state=outcome.state, replayed=True)

    async def end(self, result: Result | None, *, returned: bool) -> Result:
        """`result` is None if the call was cancelled. `returned` says that the tool ran to its end all the same."""
        record = self._record
        if returned:
            status = "committed"
        elif record.changed_nothing():
            status = "not_applied"
        else:
            status = "unknown"
        state = None
        try:
            if status != "not_applied" and (result or self._id):
                with anyio.CancelScope(shield=True):
                    state = await self._read_state(list(record.changes))
        finally:
            if self._id:
                # A cancelled call that did nothing is only noted, so that a repeat carries it out.
                final = "cancelled" if result is None and status == "not_applied" else status
                kept = result if len(json.dumps(result)) < _MAX_KEPT else None
                record.recorder(End(record.line("outcome", status=final, state=state), kept))
        return _with_meta(result or {}, id=self._id, status=status, state=state)


def _repeated(outcome: Outcome, first: Result | None, text_key: str | None) -> Result:
    """The first result again, or a sentence in its place if that is gone."""
    text = f"Operation {outcome.operation_id} is not repeated. Status: {outcome.status}. {outcome.message}"
    if outcome.state:
        text += f"\nState: {json.dumps(outcome.state)}"
    if first:
        if outcome.status == "unknown":
            # Its own error says why it failed. A model does not see `_meta`, so the doubt goes in the text.
            first["content"].append({"type": "text", "text": f"\n{text}"})
        return first
    result: Result = {"content": [{"type": "text", "text": text}], "resultType": "complete"}
    if outcome.status != "committed" or text_key is None:
        result["isError"] = True  # a client would reject a success that does not fit the output schema
    elif text_key:
        result["structuredContent"] = {text_key: text}
    return result
