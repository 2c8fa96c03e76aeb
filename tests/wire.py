"""A small synchronous MCP client over stdio, for tests that care about the exact messages."""

import itertools
import json
import os
import subprocess
import sysconfig
import tempfile


def script(name):
    """The installed command of that name."""
    return os.path.join(sysconfig.get_path("scripts"), name)


def text_of(result):
    return "".join(block.get("text", "") for block in result["content"])


class Wire:
    """Starts a server and shakes hands. Give `roots` (a list of URIs) to declare that capability."""

    def __init__(self, *argv, version="2025-11-25", roots=None, handshake=True, **popen):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the client
        self.process = subprocess.Popen(
            [str(arg) for arg in argv],
            bufsize=1 << 16,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            **popen,
        )
        self.roots = roots
        self.roots_replies = []  # sent in place of the roots, one for each request. None is silence
        self.notifications = []
        self.replies = {}
        self._ids = itertools.count(1)
        if handshake:
            capabilities = {} if roots is None else {"roots": {"listChanged": True}}
            client = {"name": "tests", "version": "1"}
            params = {"protocolVersion": version, "capabilities": capabilities, "clientInfo": client}
            self.hello = self.request("initialize", params)["result"]
            self.notify("notifications/initialized")

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        self.close()

    def close(self):
        try:
            self.process.stdin.close()
            self.process.wait(15)
        except (BrokenPipeError, subprocess.TimeoutExpired):
            self.process.kill()
            self.process.wait()
        self.process.stdout.close()
        self._log.close()

    @property
    def stderr(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def send(self, message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def notify(self, method, params=None):
        self.send({"method": method, "params": params or {}})

    def begin(self, method, params=None):
        id = next(self._ids)
        self.send({"id": id, "method": method, "params": params or {}})
        return id

    def pump(self):
        """Take one message from the server."""
        line = self.process.stdout.readline()
        assert line, f"the server closed its output:\n{self.stderr}"
        message = json.loads(line)
        if message.get("method") == "roots/list" and self.roots_replies:
            if reply := self.roots_replies.pop(0):
                self.send({"id": message["id"], **reply})
        elif message.get("method") == "roots/list":
            self.send({"id": message["id"], "result": {"roots": [{"uri": str(uri)} for uri in self.roots]}})
        elif "method" in message:
            self.notifications.append(message)
        else:
            self.replies[message["id"]] = message

    def reply(self, id):
        while id not in self.replies:
            self.pump()
        return self.replies.pop(id)

    def request(self, method, params=None):
        return self.reply(self.begin(method, params))

    def tools(self):
        return {tool["name"]: tool for tool in self.request("tools/list")["result"]["tools"]}

    def start(self, tool, /, **arguments):
        """Send a call without waiting; `reply(id)["result"]` collects it."""
        return self.begin("tools/call", {"name": tool, "arguments": arguments})

    def call(self, tool, /, **arguments):
        reply = self.reply(self.start(tool, **arguments))
        assert "result" in reply, reply
        return reply["result"]

    def ok(self, tool, /, **arguments):
        """The text of a call that must succeed."""
        result = self.call(tool, **arguments)
        assert not result.get("isError"), text_of(result)
        return text_of(result)

    def error(self, tool, /, **arguments):
        """The text of a call that must fail."""
        result = self.call(tool, **arguments)
        assert result.get("isError"), text_of(result)
        return text_of(result)
