"""Between a client and somebody else's server: each message is read, judged, and passed on.

One thread reads each side. Both change the state under one lock, and write only after releasing it, so a side that
does not read cannot stall the other direction.

A request that makes the server work needs a turn. Requests with the same turn run together. Others wait in order.
"""

import collections
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safemcp.core.errors import AccessDenied
from safemcp.core.scope import Decision
from safemcp.core.text import printable
from safemcp.records.call_record import CallRecord
from safemcp.wrap.authority import STARTING, Authority, Turn
from safemcp.wrap.catalog import GREETINGS, LISTS, Catalog
from safemcp.wrap.lines import Id, Json, Line, Outlet, Unreadable, encode, flaw, read_lines

MAX_REQUESTS = 4096  # that have not been answered
MAX_WAITING_BYTES = 128 << 20
_MAX_PAGES = 1000
_SECONDS_AFTER_CLIENT = 10  # for which calls may go on waiting for their turn
_PARSE_ERROR, _INVALID_REQUEST, _INVALID_PARAMS, _INTERNAL_ERROR = -32700, -32600, -32602, -32603

_CALL, _PROMPT, _CANCELLED = "tools/call", "prompts/get", "notifications/cancelled"
_LIST_OF = {_CALL: "tools/list", _PROMPT: "prompts/list"}
_LIST_CHANGED = {"notifications/tools/list_changed": "tools", "notifications/prompts/list_changed": "prompts"}
_NEED_A_TURN = (_CALL, _PROMPT, "resources/read", "completion/complete")
_JUDGED = (*_NEED_A_TURN, *LISTS, *GREETINGS)
_PROTOCOL_META = "io.modelcontextprotocol/"


@dataclass(slots=True, eq=False)
class _Request:
    id: Id
    method: str
    params: Json
    turn: Turn | None = None
    record: CallRecord | None = None
    data: bytes = b""  # while it waits
    was_listed_for: bool = False


class _Refused(Exception):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


def _error(id: Id | None, code: int, text: str) -> Json:
    return {"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": f"safemcp: {text}"}}


class Relay:
    """It takes over the descriptors: for each side, one to read and one to write. `stop` ends the server."""

    def __init__(
        self,
        client: tuple[int, int],
        server: tuple[int, int],
        catalog: Catalog,
        authority: Authority,
        say: Callable[[str], None],
        stop: Callable[[], None],
    ) -> None:
        self._to_client, self._to_server = Outlet(client[1]), Outlet(server[1])
        self._catalog = catalog
        self._authority = authority
        self._say = say
        self._stop = stop
        self._lock = threading.Lock()
        self._unanswered: dict[Id, _Request] = {}  # passed on to the server
        self._running: list[_Request] = []  # those of them that have the turn
        self._waiting: dict[Id, _Request] = {}
        self._waiting_bytes = 0
        self._own_listing: _Request | None = None
        self._pages = 0
        self._recent_calls: collections.deque[float] = collections.deque(maxlen=authority.rules.policy.max_rate or 0)
        self._client_has_left = False
        self._released = threading.Event()
        self.failed = False
        self._server_reader = self._start(self._read_server, server[0])
        self._start(self._read_client, client[0])
        self._start(self._write_released)

    def finish(self, seconds: float) -> None:
        """Once the server has ended: let its last words through, and close the records of what it left undone."""
        self._server_reader.join(seconds)
        with self._lock:
            for request in self._running:
                if request.record:
                    request.record.close("unknown")
            self._running.clear()

    def _start(self, work: Callable[..., None], *arguments: int) -> threading.Thread:
        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:  # the server must not run on with an authority that nobody will end
                self.failed = True
                self._say(f"the relay failed, so the server is stopped: {printable(str(error))}")
                self._stop()

        thread = threading.Thread(target=guarded, name="relay", daemon=True)
        thread.start()
        return thread

    # From the client.

    def _read_client(self, fd: int) -> None:
        for line in read_lines(fd):
            with self._lock:
                if isinstance(line, Unreadable):
                    id = line.id if line.is_request else None
                    self._to_client.put(encode(_error(id, _PARSE_ERROR, f"a line was not passed on: {line.why}.")))
                else:
                    self._client_line(line)
                self._advance()
            self._to_server.flush()
            self._to_client.flush()
        with self._lock:
            self._client_has_left = True
            self._advance()
        self._to_server.flush()
        time.sleep(_SECONDS_AFTER_CLIENT)
        self._to_server.put(None)
        self._to_server.flush()

    def _client_line(self, line: Line) -> None:
        is_batch = type(line.value) is list and bool(line.value)
        messages = line.value if is_batch else [line.value]
        passed, refusals = [], []
        for message in messages:
            try:
                if self._passes_now(message, None if is_batch else line.data):
                    passed.append(message)
            except _Refused as refusal:
                refusals += self._refusal_of(message, refusal)
        if passed:
            self._to_server.put(line.data if len(passed) == len(messages) else encode(passed))
        if refusals:
            self._to_client.put(encode(refusals if is_batch else refusals[0]))

    def _refusal_of(self, message: Any, refusal: _Refused) -> list[Json]:
        if type(message) is not dict:
            return [_error(None, refusal.code, str(refusal))]
        if "method" in message and isinstance(message.get("id"), Id):
            return [_error(message["id"], refusal.code, str(refusal))]
        self._say(f"from the client, {refusal}")
        return []

    def _passes_now(self, message: Any, data: bytes | None) -> bool:
        """False if it waits, or is dropped. Raises _Refused."""
        if why := flaw(message):
            raise _Refused(_INVALID_REQUEST, f"a message was not passed on: {why}.")
        method, id, params = message.get("method"), message.get("id"), message.get("params")
        if method is None:  # an answer to the server's own request
            return True
        if method.lower() in _JUDGED and (id is None or method not in _JUDGED):
            raise _Refused(_INVALID_REQUEST, f"{method} was not passed on: it needs an id, and lower case.")
        if type(params) is not dict:
            params = {}
        if id is None:
            return method != _CANCELLED or self._cancel(params.get("requestId"))
        if id in self._unanswered or id in self._waiting:
            raise _Refused(_INVALID_REQUEST, "a request with this id has not been answered yet. Use another id.")
        if len(self._unanswered) + len(self._waiting) >= MAX_REQUESTS or self._waiting_bytes > MAX_WAITING_BYTES:
            raise _Refused(_INTERNAL_ERROR, "too many requests are unanswered. Wait for some, or cancel them.")
        request = _Request(id, method, params)
        if method in _NEED_A_TURN:
            self._prepare(request)
            if self._waiting or self._needs_listing(request) or not self._may_run(request):
                request.data = data or encode(message)
                self._waiting[id] = request
                self._waiting_bytes += len(request.data)
                return False
            self._begin(request)
        self._unanswered[id] = request
        return True

    def _prepare(self, request: _Request) -> None:
        name = request.params.get("name")
        if request.method in _LIST_OF and type(name) is not str:
            raise _Refused(_INVALID_PARAMS, f"{request.method} needs a name.")
        request.turn = self._authority.idle
        if request.method == _CALL:
            self._count_call()
            request.turn = self._authority.turn_of(request.params["name"])
            request.record = self._authority.new_record(request.params["name"][:200])

    def _count_call(self) -> None:
        if rate := self._recent_calls.maxlen:
            now = time.monotonic()
            if len(self._recent_calls) == rate and now - self._recent_calls[0] < 1:
                raise _Refused(_INTERNAL_ERROR, f"over {rate} calls a second, the policy's max_rate. Try again.")
            self._recent_calls.append(now)

    def _cancel(self, id: object) -> bool:
        """Whether the server must hear of it. It need not answer, so the request's authority ends here."""
        if not isinstance(id, Id):
            return True
        if id in self._waiting:
            request = self._stop_waiting(id)
            if request.record:
                request.record.close("cancelled")
            return False
        if id in self._unanswered:
            self._end(self._unanswered.pop(id), "unknown")
        return True

    # Turns.

    def _may_run(self, request: _Request) -> bool:
        return not self._running or request.turn == self._authority.turn

    def _needs_listing(self, request: _Request) -> bool:
        if request.method not in _LIST_OF or request.was_listed_for:
            return False
        return self._catalog.must_list(_LIST_OF[request.method], request.params["name"])

    def _begin(self, request: _Request) -> None:
        """Raises _Refused."""
        assert request.turn is not None
        try:
            self._decide(request)
        except AccessDenied as denial:
            if request.record:
                request.record.add(Decision("call", request.record.tool, False, denial.rule))
                request.record.close("denied")
            raise _Refused(_INVALID_PARAMS, str(denial)) from None
        self._running.append(request)
        if request.record:
            self._authority.calls += (request.record,)
        self._authority.enter(request.turn, afresh=request.record is not None)

    def _decide(self, request: _Request) -> None:
        if request.method in _LIST_OF:
            self._catalog.admit(_LIST_OF[request.method], request.params["name"])
        if request.record:
            request.record.add(Decision("call", request.record.tool, True, "relayed"))

    def _end(self, request: _Request, status: str) -> None:
        if request.turn is None:
            return
        self._running.remove(request)
        if not self._running:
            self._authority.enter(self._authority.idle)
        if request.record:
            self._authority.calls = tuple(call for call in self._authority.calls if call is not request.record)
            request.record.close(status)

    def _stop_waiting(self, id: Id) -> _Request:
        request = self._waiting.pop(id)
        self._waiting_bytes -= len(request.data)
        return request

    def _advance(self) -> None:
        """Start what waits and now can."""
        while self._waiting:
            request = next(iter(self._waiting.values()))
            if self._needs_listing(request):
                if self._own_listing is None:
                    self._pages = 0
                    self._list(_LIST_OF[request.method], _protocol_meta(request.params))
                return
            if not self._may_run(request):
                return
            self._stop_waiting(request.id)
            try:
                self._begin(request)
            except _Refused as refusal:
                self._to_client.put(encode(_error(request.id, refusal.code, str(refusal))))
            else:
                self._unanswered[request.id] = request
                self._to_server.put(request.data)
        if self._client_has_left:
            self._to_server.put(None)

    def _write_released(self) -> None:
        """For the server's reader, which must not wait for the server to read."""
        while self._released.wait():
            self._released.clear()
            self._to_server.flush()

    # A client may use a tool or prompt that it has not listed in this session. We then list them ourselves.

    def _list(self, method: str, params: Json) -> None:
        request = self._own_listing = _Request(f"safemcp-{os.urandom(8).hex()}", method, params)
        self._unanswered[request.id] = request
        self._pages += 1
        self._to_server.put(encode({"jsonrpc": "2.0", "id": request.id, "method": request.method, "params": params}))

    def _listed(self, request: _Request, result: Any) -> None:
        cursor = result.get("nextCursor") if type(result) is dict else None
        if cursor and self._pages < _MAX_PAGES:
            self._list(request.method, request.params | {"cursor": cursor})
            return
        self._own_listing = None
        for waiting in self._waiting.values():
            waiting.was_listed_for |= _LIST_OF.get(waiting.method) == request.method

    # From the server.

    def _read_server(self, fd: int) -> None:
        is_starting = True
        for line in read_lines(fd):
            with self._lock:
                if isinstance(line, Unreadable):
                    self._unreadable_from_server(line)
                else:
                    if is_starting and not self._running and self._authority.turn == STARTING:
                        self._authority.enter(self._authority.idle)
                    is_starting = False
                    self._server_line(line)
                if self._waiting:
                    self._advance()
                if self._to_server.has_lines:
                    self._released.set()
            self._to_client.flush()
        self._to_client.put(None)
        self._to_client.flush()

    def _unreadable_from_server(self, line: Unreadable) -> None:
        start = printable(line.start.decode(errors="replace").rstrip())
        self._say(f"a line from the server was not passed on, since {line.why}: {start}")
        if line.id in self._unanswered and not line.is_request:
            error = _error(line.id, _INTERNAL_ERROR, f"the server's answer was not passed on: {line.why}.")
            self._server_line(Line(error, encode(error)))

    def _server_line(self, line: Line) -> None:
        if type(line.value) is not list:
            if (shown := self._shown(line.value)) is not None:
                self._to_client.put(line.data if shown is line.value else encode(shown))
        elif batch := [shown for message in line.value if (shown := self._shown(message)) is not None]:
            self._to_client.put(line.data if batch == line.value else encode(batch))

    def _shown(self, message: Any) -> Any:
        """What the client gets of a message: the same object, another, or None."""
        if why := flaw(message):
            self._say(f"a message from the server was not passed on: {why}.")
            id = message.get("id") if type(message) is dict and "method" not in message else None
            if not isinstance(id, Id):
                return None
            message = _error(id, _INTERNAL_ERROR, f"the server's answer was not passed on: {why}.")
        if "method" in message:
            if kind := _LIST_CHANGED.get(message["method"]):
                self._catalog.changed(kind)
            return message
        request = self._unanswered.pop(message.get("id"), None)
        if request is None:  # a client might take "1" for 1, and so get a list that we did not judge
            return None if "result" in message else message
        result = shown = message.get("result")
        if type(result) is dict:
            if request.method in LISTS:
                shown = self._catalog.page(request.method, result)
            elif request.method in GREETINGS:
                shown = self._catalog.greeting(result)
        self._end(request, "ok" if type(result) is dict and not result.get("isError") else "error")
        if request is self._own_listing:
            self._listed(request, result)
            return None
        return message if shown is result else message | {"result": shown}


def _protocol_meta(params: Json) -> Json:
    """Since revision 2026-07-28 there is no handshake, and each request says which revision it speaks."""
    meta = params.get("_meta")
    kept = {key: value for key, value in meta.items() if key.startswith(_PROTOCOL_META)} if type(meta) is dict else {}
    return {"_meta": kept} if kept else {}
