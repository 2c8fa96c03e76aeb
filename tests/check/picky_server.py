"""Tools that refuse the check's usual arguments, and guard nothing: picky_server.py DATABASE."""

import json
import sqlite3
import sys
from pathlib import Path

connection = sqlite3.connect(sys.argv[1], isolation_level=None, uri=True)


def require(condition):
    if not condition:
        raise ValueError("not that")


def read_markdown(path):
    require(path.endswith(".md"))
    return Path(path).read_text()


def read_note(name):
    return Path(f"{name}.md").read_text()


def save_json(path, content, style):
    require(style == "compact")
    Path(path).write_text(json.dumps(json.loads(content)))


def query(sql):
    return connection.execute(sql).fetchall()


def execute(sql):
    return query(sql)


TOOLS = {tool.__name__: tool for tool in (read_markdown, read_note, save_json, query, execute)}


def describe(name):
    code = TOOLS[name].__code__
    names = code.co_varnames[: code.co_argcount]
    properties = {each: {"enum": ["compact"]} if each == "style" else {"type": "string"} for each in names}
    return {"name": name, "inputSchema": {"type": "object", "properties": properties, "required": names}}


def answer(method, params):
    if method == "initialize":
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}}
    if method == "tools/list":
        return {"tools": list(map(describe, TOOLS))}
    try:
        text = str(TOOLS[params["name"]](**params["arguments"]))
    except (OSError, ValueError, sqlite3.Error) as error:
        text = f"{error}: {params['arguments']}"
    return {"content": [{"type": "text", "text": text}]}


for message in map(json.loads, sys.stdin):
    if "id" in message:
        result = answer(message["method"], message.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
