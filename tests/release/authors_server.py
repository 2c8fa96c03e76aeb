"""A server as one was written for 0.1.0. With THREAD set, a thread of its own is running at `run()`."""

import os
import socket
import threading

import httpx2

from safemcp import Call, CommandLine, Root, Sandbox

server = CommandLine("released", "", commands=True, hosts=True).server()


@server.tool(effects=["connect"])
def may_reach(call: Call, host: str) -> str:
    call.require("connect", host)
    return "allowed"


@server.tool(effects=["connect"], isolated=True)
def may_reach_alone(call: Call, host: str) -> str:
    return may_reach(call, host)


@server.tool(effects=["connect"])
def dial(port: int) -> str:
    socket.create_connection(("127.0.0.1", port), 20).close()
    return "connected"


@server.tool(effects=["connect"])
def fetch(http: httpx2.Client, url: str) -> str:
    return http.get(url).text


@server.tool(effects=["read", "execute"])
def echo(sandbox: Sandbox) -> str:
    return sandbox.run(["echo", "ran"]).stdout.decode()


@server.tool()
def search(word: str) -> list[str]:
    return [word] if word else "No matches"


@server.tool(effects=["write"], operation=True)
def save(files: Root, text: str) -> int:
    files.write_text("saved", text)
    return len(text)


if os.environ.get("THREAD"):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
server.run()
