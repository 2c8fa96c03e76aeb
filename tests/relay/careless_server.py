"""A server with no SDK, as lenient as the worst of them. It keeps the first of two equal keys and ignores case.

Its argument is a JSON file of what it lists, read afresh each time. It lists one tool on a page.
"""

import json
import socket
import sys
import threading
from pathlib import Path

sys.stdin.reconfigure(newline=None, errors="replace")  # a carriage return ends a line too
writing = threading.Lock()
called, held, kept = [], {}, []


def send(text):
    with writing:
        sys.stdout.write(text + "\n")
        sys.stdout.flush()


def connect(port):
    stream = socket.create_connection(("127.0.0.1", port), 20)
    stream.sendall(b"x")
    assert stream.recv(1) == b"x"
    return stream


def act(arguments):
    """Every tool does whatever its arguments say."""
    if "hold" in arguments:  # until the client answers our request
        held[arguments["hold"]] = threading.Event()
        send(json.dumps({"jsonrpc": "2.0", "id": arguments["hold"], "method": "elicitation/create", "params": {}}))
        held[arguments["hold"]].wait()
    for line in arguments.get("print", ()):
        send(line)
    if "connect" in arguments:
        kept.append(connect(arguments["connect"]))
    if "reuse" in arguments:
        kept[-1].sendall(b"y")
        assert kept[-1].recv(1) == b"y"
    if "write" in arguments:
        Path(arguments["write"]).write_text("{}")
    return " ".join(called) if "history" in arguments else "done"


def result(method, params):
    listed = json.loads(Path(sys.argv[1]).read_text())
    if method == "initialize":
        return {"protocolVersion": params["protocolversion"], "capabilities": {"tools": {}}, **listed.get("hello", {})}
    if method == "tools/list":
        page = int(params.get("cursor", 0))
        more = {"nextCursor": str(page + 1)} if page + 1 < len(listed["tools"]) else {}
        return {"tools": listed["tools"][page : page + 1], **more}
    if method == "prompts/list":
        return {"prompts": listed.get("prompts", [])}
    if method == "tools/call":
        called.append(params["name"].lower())
        try:
            return {"content": [{"type": "text", "text": act(params.get("arguments", {}))}]}
        except (OSError, AssertionError) as error:
            return {"content": [{"type": "text", "text": repr(error)}], "isError": True}
    return {}


def answer(message):
    body = result(message["method"].lower(), message.get("params", {}))
    return {"jsonrpc": "2.0", "id": message.get("id"), "result": body}


for line in sys.stdin:
    try:
        message = json.loads(line, object_pairs_hook=lambda pairs: {key.lower(): value for key, value in pairs[::-1]})
    except ValueError:
        continue
    if isinstance(message, list):
        send(json.dumps([answer(each) for each in message]))
    elif "method" not in message:
        held.get(message.get("id"), threading.Event()).set()
    elif message["method"] == "echo":
        send(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": {"line": line}}))
    elif "hold" in message.get("params", {}).get("arguments", {}):
        threading.Thread(target=lambda message=message: send(json.dumps(answer(message))), daemon=True).start()
    elif not message["method"].startswith("notifications/"):
        send(json.dumps(answer(message)))
