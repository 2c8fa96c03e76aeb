"""safemcp-filesystem: a confined replacement for the reference MCP filesystem server.

It uses only safemcp's public API. Start at `tools/__init__.py`, which lists the tools and their effects.
`text/` works on the content of files, and the modules beside this one are what several tools share.
"""

from safemcp import CommandLine, __version__


def main() -> None:
    server = CommandLine(
        "safemcp-filesystem",
        "An MCP server for files, confined by the kernel to the directories given.",
        version=__version__,
        client_roots=True,
    ).server()
    # The tools need the MCP SDK, which `--help` and a mistyped flag should not wait for.
    from safemcp_filesystem.tools import register

    register(server)
    server.run()
