"""The server's memory of decisions and operations. Only the process that faces the client has it.

An operation is nothing but its entries: `start`, the decisions that allowed a change, each written before the change,
and `outcome`. The same code reads them as they happen and from the log after a restart.
"""

import json
import os
import sys
import threading
from collections import OrderedDict
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from safemcp.records.chain import Broken, Entry
from safemcp.records.messages import (
    Answer,
    Begin,
    End,
    Leave,
    Line,
    LookUp,
    OperationRecord,
    Question,
    Record,
    RecorderClient,
)

Key = tuple[str, str]  # the principal and the operation's id

MAX_OPERATIONS = 1_000_000
_MAX_RESULT_BYTES = 16 << 20
_MAX_CHANGES = 20


def _allows_change(entry: Entry) -> bool:
    return entry.get("decision") == "allow" and entry.get("effect") != "read"


def _after(record: OperationRecord, entry: Entry) -> OperationRecord:
    """An operation's record once it has one more entry."""
    if entry["event"] == "outcome" and entry.get("status") == "cancelled":
        return replace(record, changes=())  # it is known to have changed nothing, so a repeat may carry it out
    if entry["event"] == "outcome":
        return replace(record, status=entry.get("status", "unknown"), state=entry.get("state"))
    if _allows_change(entry) and len(record.changes) < _MAX_CHANGES:
        return replace(record, changes=(*record.changes, (str(entry.get("effect")), str(entry.get("resource")))))
    return record


class Recorder:
    def __init__(self, server: str, path: str | None) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._operations: dict[str, dict[str, OperationRecord]] = {}  # by principal and id
        self._claims: dict[Key, RecorderClient] = {}
        # Whole results hold file content, so they stay out of the log. The newest are kept here for repeats.
        self._results: OrderedDict[Key, str] = OrderedDict()
        self._result_bytes = 0
        self._warned = False
        self._log = None
        if path:
            from safemcp.records.log import Log  # it needs fcntl, which not every platform has

            self._log = Log(path, self._replay)

    def close(self) -> None:
        if self._log:
            os.close(self._log.fd)

    def client(self, principal: str) -> RecorderClient:
        def ask(question: Question) -> Answer:
            with self._lock:
                try:
                    return self._answer(principal, question, ask)
                except OSError as error:
                    self._warn(error)
                    return Answer(error=error.strerror or "it failed")

        return ask

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            print(f"Warning: cannot write the audit log: {error.strerror}. Writes are refused.", file=sys.stderr)
        self._warned = True

    def _answer(self, principal: str, question: Question, client: RecorderClient) -> Answer:
        match question:
            case Record(line):
                with self._locked():
                    self._write(principal, line)
            case Begin(line):
                with self._locked():
                    return self._begin((principal, line.operation or ""), line, client)
            case LookUp(operation):
                with self._locked():
                    return self._look_up((principal, operation), client)
            case End(line, result):
                key = (principal, line.operation or "")
                try:
                    with self._locked():
                        self._write(principal, line)
                finally:
                    self._keep_result(key, result)
                    self._release(key)
            case Leave():
                for key in [key for key, holder in self._claims.items() if holder is client]:
                    self._release(key)
        return Answer()

    def _begin(self, key: Key, start: Line, client: RecorderClient) -> Answer:
        answer = self._look_up(key, client)
        record = answer.record
        # One that was cut off before any change was allowed can simply be carried out now.
        if record and (record.status or record.changes or record.digest != start.digest):
            return answer
        if len(self._operations.get(key[0], ())) >= MAX_OPERATIONS:
            raise OSError(0, f"{MAX_OPERATIONS} operations are on record; restart with a new log")
        self._write(key[0], replace(start, event="start"))
        self._claim(key, client)  # nobody else can have it: the look-up found it free, and the log is still locked
        return Answer()

    def _look_up(self, key: Key, client: RecorderClient) -> Answer:
        principal, operation = key
        record = self._operations.get(principal, {}).get(operation)
        if not self._claim(key, client):
            return Answer(record=replace(record or OperationRecord(), status="running"))
        self._release(key)
        return Answer(record=record, result=json.loads(self._results.get(key, "null")), durable=bool(self._log))

    def _write(self, principal: str, line: Line) -> None:
        entry = {"server": self._server, "principal": principal}
        entry |= {name: value for name, value in vars(line).items() if value is not None}
        if line.event == "outcome" and line.operation:
            entry["state"] = line.state
        if self._log:
            # Syncing these syncs the start before them too, and a start that is lost alone changed nothing.
            decisive = _allows_change(entry) or line.event == "outcome"
            self._log.append(entry, durable=decisive and line.operation is not None)
        self._apply(entry)
        self._warned = False

    def _replay(self, entry: Entry) -> None:
        try:
            self._apply(entry)
        except (KeyError, TypeError):
            raise Broken("it lacks a field") from None

    def _apply(self, entry: Entry) -> None:
        if entry.get("server") != self._server or "operation" not in entry:
            return
        operations, operation = self._operations.setdefault(entry["principal"], {}), entry["operation"]
        if entry["event"] == "start":
            operations[operation] = OperationRecord(entry.get("tool"), entry.get("digest"))
        elif operation in operations:
            operations[operation] = _after(operations[operation], entry)

    def _locked(self) -> AbstractContextManager[None]:
        return self._log.locked() if self._log else nullcontext()

    def _claim(self, key: Key, client: RecorderClient) -> bool:
        """False if it is running, here or in another server on the log."""
        if key in self._claims or (self._log and not self._log.hold(repr((self._server, *key)), True)):
            return False
        self._claims[key] = client
        return True

    def _release(self, key: Key) -> None:
        if self._claims.pop(key, None) and self._log:
            self._log.hold(repr((self._server, *key)), False)

    def _keep_result(self, key: Key, result: object) -> None:
        self._result_bytes -= len(self._results.pop(key, ""))
        if result:
            self._results[key] = json.dumps(result)
            self._result_bytes += len(self._results[key])
            while self._result_bytes > _MAX_RESULT_BYTES:
                _, oldest = self._results.popitem(last=False)
                self._result_bytes -= len(oldest)
