"""A stdio client for a server that may crash, hang or talk nonsense. It keeps every byte that the server sends."""

import itertools
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from safemcp import __version__

_MAX_HEARD = 64 << 20
_MAX_PAGES = 100
_STDERR_SHOWN = 600  # bytes
_GRACE = 0.5  # seconds to end by itself, and again after SIGTERM
_ME = {"name": "safemcp-check", "version": __version__}


class Trouble(Exception):
    """The server did not answer. `heard` is what it sent instead."""

    heard = b""


class Client:
    """`heard` grows with all that the server sends. With `roots`, the client offers those directories."""

    def __init__(
        self, command: Sequence[str], cwd: str, env: Mapping[str, str], roots: Sequence[str], patience: float
    ) -> None:
        self.heard = bytearray()
        self._unread = bytearray()
        self._ids = itertools.count(1)
        self._roots = {"roots": [{"uri": Path(root).as_uri()} for root in roots]}
        self._meta: dict[str, Any] = {}
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the client
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                cwd=cwd,
                env=env,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            self._stderr.close()
            raise Trouble(f"cannot start {command[0]}: {error.strerror}") from None
        assert self._process.stdin
        assert self._process.stdout
        self._in, self._out = self._process.stdin, self._process.stdout
        os.set_blocking(self._in.fileno(), False)
        self.pipes = {
            "stdin": str(os.fstat(self._in.fileno()).st_ino),
            "stdout": str(os.fstat(self._out.fileno()).st_ino),
        }
        try:
            self._greet({"roots": {"listChanged": True}} if roots else {}, patience)
            self.tools = self._list_tools(patience)
        except BaseException:
            self.close()
            raise
        self.heard.clear()

    def _greet(self, capabilities: dict[str, Any], patience: float) -> None:
        hello = {"protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": _ME}
        if "result" in self._request("initialize", hello, patience):
            self._send({"method": "notifications/initialized"})
            if capabilities:  # some servers ask for roots only when told of a change
                self._send({"method": "notifications/roots/list_changed"})
        else:  # it may speak only a revision that has no handshake
            hello["protocolVersion"] = "2026-07-28"
            hello["clientCapabilities"] = hello.pop("capabilities")
            self._meta = {"_meta": {f"io.modelcontextprotocol/{key}": value for key, value in hello.items()}}

    def _list_tools(self, patience: float) -> dict[str, Any]:
        tools: dict[str, Any] = {}
        page: dict[str, Any] = {}
        try:
            for _ in range(_MAX_PAGES):
                result = self._request("tools/list", page, patience)["result"]
                tools |= {str(tool["name"]): dict(tool) for tool in result["tools"]}
                if not result.get("nextCursor"):
                    break
                page = {"cursor": result["nextCursor"]}
        except (LookupError, TypeError, ValueError):
            raise Trouble("the server did not list its tools") from None
        return tools

    def call(self, tool: str, arguments: Mapping[str, Any], patience: float) -> None:
        params: dict[str, Any] = {"name": tool, "arguments": arguments}
        result = self._request("tools/call", params, patience).get("result")
        if isinstance(result, dict) and isinstance(asked := result.get("inputRequests"), dict):
            if "requestState" in result:
                params["requestState"] = result["requestState"]
            params["inputResponses"] = dict.fromkeys(asked, self._roots)
            self._request("tools/call", params, patience)

    def _trouble(self, what: str) -> Trouble:
        size = os.fstat(self._stderr.fileno()).st_size
        ending = os.pread(self._stderr.fileno(), _STDERR_SHOWN, max(0, size - _STDERR_SHOWN))
        message = f"the server {what}"
        if said := ending.decode(errors="replace").strip():
            message += f"; its stderr ends: {said}"
        trouble = Trouble(message)
        trouble.heard = bytes(self.heard)
        return trouble

    def _send(self, message: dict[str, Any]) -> None:
        data = json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"
        while data:
            try:
                _, writable, _ = select.select([], [self._in], [], 5)
                if not writable:
                    raise self._trouble("stopped reading")
                written = self._in.write(data) or 0  # None if the pipe is full after all
                data = data[written:]
            except OSError:
                raise self._trouble("ended") from None

    def _request(self, method: str, params: Mapping[str, Any], patience: float) -> dict[str, Any]:
        number, deadline = next(self._ids), time.monotonic() + patience
        self._send({"id": number, "method": method, "params": {**params, **self._meta}})
        while True:
            while (end := self._unread.find(b"\n")) < 0:
                self._receive(deadline, patience)
            line = self._unread[:end]
            del self._unread[: end + 1]
            with suppress(ValueError, AttributeError, RecursionError):  # some servers log to stdout
                message: dict[str, Any] = json.loads(line)
                if message.get("method") and "id" in message:
                    self._answer(message)
                elif message.get("id") == number:
                    return message

    def _receive(self, deadline: float, patience: float) -> None:
        left = deadline - time.monotonic()
        if left <= 0 or not select.select([self._out], [], [], left)[0]:
            raise self._trouble(f"did not answer within {patience:g} s")
        data = self._out.read(1 << 16)
        if not data:
            raise self._trouble("ended")
        if len(self.heard) > _MAX_HEARD:
            raise self._trouble("sent too much")
        self._unread += data
        self.heard += data

    def _answer(self, request: dict[str, Any]) -> None:
        if request["method"] == "roots/list":
            self._send({"id": request["id"], "result": self._roots})
        elif request["method"] == "ping":
            self._send({"id": request["id"], "result": {}})
        else:
            self._send({"id": request["id"], "error": {"code": -32601, "message": "Method not found"}})

    def parameters(self, tool: str) -> dict[str, Any]:
        """The schema of each of the tool's parameters, whatever nonsense was listed."""
        schema = self.tools.get(tool, {}).get("inputSchema")
        if not isinstance(schema, dict) or not isinstance(properties := schema.get("properties"), dict):
            return {}
        return {name: about if isinstance(about, dict) else {} for name, about in properties.items()}

    def close(self) -> None:
        self._in.close()
        # It is not reaped until its group has been killed, so the id still means that group.
        self._let_it_end()
        self._signal_group(signal.SIGTERM)
        self._let_it_end()
        self._signal_group(signal.SIGKILL)
        self._process.wait()
        self._out.close()
        self._stderr.close()

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _let_it_end(self) -> None:
        deadline = time.monotonic() + _GRACE
        while time.monotonic() < deadline and not self._ended():
            time.sleep(0.01)

    def _ended(self) -> bool:
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
