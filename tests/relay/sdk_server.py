"""An ordinary server on the SDK. With a port as its argument, it speaks HTTP there."""

import sys

from mcp.server import MCPServer

server = MCPServer("ordinary", instructions="Add things up.", log_level="CRITICAL")


@server.tool()
async def add(a: int, b: int) -> int:
    """The sum."""
    return a + b


@server.tool()
async def wipe() -> str:
    return "wiped"


@server.prompt()
def greet(name: str) -> str:
    return f"Hello, {name}"


if sys.argv[1:]:
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    server.run()
