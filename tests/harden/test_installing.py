"""Our wheel beside each generation of the SDK and FastMCP, from the oldest versions that we accept to the newest."""

import functools
import json
import subprocess

import pytest
from mcp import Client, StdioServerParameters

import peers
from wire import Wire, text_of

pytestmark = pytest.mark.peers

OLDEST_OF_ALL_ELSE = ["--resolution=lowest-direct", "--only-binary=:all:", "-r", peers.PROJECT / "pyproject.toml"]

DECORATED = """
from pathlib import Path
from {module} import {name}

server = {name}("reader")

@server.tool()
def read(path: str) -> str:
    return Path(path).read_text()

server.run()
"""
LOW_LEVEL = """
import anyio
from pathlib import Path
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.types import TextContent, Tool

server = Server("reader")

@server.list_tools()
async def list_tools():
    return [Tool(name="read", inputSchema={"type": "object"})]

@server.call_tool()
async def read(name, arguments):
    return [TextContent(type="text", text=Path(arguments["path"]).read_text())]

async def main():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

anyio.run(main)
"""
SERVERS = {
    "mcp==1.0.0": LOW_LEVEL,
    "mcp==1.30.0": DECORATED.format(module="mcp.server.fastmcp", name="FastMCP"),
    "mcp==2.0.0": DECORATED.format(module="mcp.server.mcpserver", name="MCPServer"),
    "fastmcp==2.14.7": DECORATED.format(module="fastmcp", name="FastMCP"),
    "fastmcp==4.2.11": DECORATED.format(module="fastmcp", name="FastMCP"),
    "nothing": DECORATED.format(module="mcp.server.mcpserver", name="MCPServer"),
}
ON_1X = ["mcp==1.0.0", "mcp==1.30.0"]
CORE = """
import sys
from safemcp import AccessDenied, Policy, Root, Sandbox, confine

policy, secret = Policy.load(sys.argv[1]), sys.argv[2]
with Root(policy) as files:
    print(files.read_text("note"))
with Sandbox(policy) as sandbox:
    print(sandbox.run(["cat", "note", secret]).stdout.decode())
"""
CONFINE = """
import sys
from safemcp import Policy, confine

confine(Policy(write=["."]), rules_via_root=True)
print(open("note").read())
open(sys.argv[1])
"""


@pytest.fixture(scope="module")
def beside(tmp_path_factory):
    """Gives the Python that has our wheel and one other package. Between them, they are installed in every order."""
    wheel = peers.our_wheel(tmp_path_factory.mktemp("wheel"))

    @functools.cache
    def install(other):
        home = tmp_path_factory.mktemp("env")
        if other == "nothing":
            python = peers.environment(home, wheel)
        elif other == "mcp==1.30.0":
            python = peers.environment(home, wheel)
            peers.pip(python, "install", "--no-compile", other)
        elif other == "fastmcp==2.14.7":
            python = peers.environment(home, other)
            peers.pip(python, "install", "--no-compile", wheel)
        elif other == "fastmcp==4.2.11":
            python = peers.environment(home, wheel, other)
        else:
            python = peers.environment(home, wheel, other, *OLDEST_OF_ALL_ELSE)
        peers.uv("pip", "check", "--python", python)
        return python

    return install


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/note").write_text("mine")
    (tmp_path / "secret").write_text("canary")
    return tmp_path / "work"


def run(*argv, cwd):
    return subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)


@pytest.mark.anyio
@pytest.mark.parametrize("other", SERVERS)
async def test_two_lines_harden_a_server(beside, work, other):
    script = work.parent / "server.py"

    async def read_both(head):
        script.write_text(head + SERVERS[other])
        server = StdioServerParameters(
            command=str(beside(other)),
            args=[str(script)],
            env={"HOME": str(work.parent), "FASTMCP_CHECK_FOR_UPDATES": "off"},
        )
        async with Client(server, mode="legacy") as client:
            results = [await client.call_tool("read", {"path": str(work / name)}) for name in ("note", "../secret")]
        return ["refused" if result.is_error else result.content[0].text for result in results]

    assert await read_both("") == ["mine", "canary"]
    two_lines = f"from safemcp import Policy, harden\nharden(Policy(write=[{str(work)!r}]))\n"
    assert await read_both(two_lines) == ["mine", "refused"]


@pytest.mark.parametrize("other", ON_1X)
def test_the_core_works_beside_1x(beside, work, other):
    policy, secret = work.parent / "policy.toml", work.parent / "secret"
    policy.write_text(f"version = 1\nwrite = [{json.dumps(str(work))}]\n")
    done = run(beside(other), "-c", CORE, policy, secret, cwd=work)
    assert done.stdout.split() == ["mine", "mine"], done.stderr
    done = run(beside(other), "-c", CONFINE, secret, cwd=work)
    assert done.stdout == "mine\n" and "PermissionError" in done.stderr, done.stderr


def test_the_commands_work_beside_1x(beside, work):
    python = beside("mcp==1.0.0")
    safemcp = functools.partial(run, python.with_name("safemcp"), cwd=work)
    assert safemcp("run", work, "--", "cat", "note", "../secret").stdout == "mine"
    assert "landlock" in safemcp("doctor").stdout.lower()
    (work / "compose.yaml").write_text("services: {tool: {image: tool, privileged: true}}")
    assert "privileged" in safemcp("audit", "compose.yaml").stdout
    for command in ("why", "schema", "token", "log", "check", "config", "approve", "undo", "serve"):
        done = safemcp(command, "--help")
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", ["safemcp serve", "safemcp-filesystem", "safemcp-git", "safemcp-shell"])
def test_a_server_that_needs_2x_says_so_in_one_line(beside, work, command):
    program, *arguments = command.split()
    done = run(beside("mcp==1.30.0").with_name(program), *arguments, *([] if "git" in program else [work]), cwd=work)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"{command} needs version 2" in line and "1.30.0" in line and "pip install" in line


@pytest.mark.parametrize("name", ["Call", "Limits", "SafeServer", "ToolError"])
def test_a_name_that_needs_2x_raises_an_import_error(beside, work, name):
    source = f"try:\n from safemcp import {name}\nexcept ImportError as error:\n print(error)"
    (line,) = run(beside("mcp==1.30.0"), "-c", source, cwd=work).stdout.splitlines()
    assert line.startswith(f"safemcp.{name} needs version 2")


@pytest.mark.parametrize("other", ["nothing", "mcp==2.0.0"])
def test_the_bundled_servers_run_on_2x(beside, work, other):
    subprocess.run(["git", "init", "-q", work], check=True)
    with Wire(beside(other).with_name("safemcp"), "serve", work, "--all-tools", "--no-undo") as server:
        assert server.ok("read_text_file", path="note") == "mine"
        assert "mine" in server.ok("run_command", command="cat note")
        assert "note" in server.ok("git_status", repo_path=str(work))
        assert "Access denied" in text_of(server.call("read_text_file", path="../secret"))
