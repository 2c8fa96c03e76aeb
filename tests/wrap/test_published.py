"""Published servers, started from a wrapped entry as a desktop client starts them: with a minimal PATH."""

import json
import os
import re
import sqlite3
import subprocess
import sysconfig
from contextlib import closing

import pytest
from mcp import Client, StdioServerParameters

import peers
from safemcp.core.sandbox.toolchains import CERTIFICATES
from wire import Wire, script

pytestmark = pytest.mark.peers

NAMESPACES, PLAIN = [], ["--without", "namespaces"]


@pytest.fixture
def places(tmp_path_factory):
    top = tmp_path_factory.mktemp("places")
    return top, {"XDG_STATE_HOME": str(top / "state"), "XDG_CACHE_HOME": str(top / "cache")}


def wrapped(places, name, entry, column):
    """The command line, and the environment that a client would give it."""
    top, variables = places
    config = top / "claude_desktop_config.json"
    config.write_text(json.dumps({"mcpServers": {name: entry}}))
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    shell = os.environ | variables | {"PATH": path}
    report = subprocess.check_output([script("safemcp"), "wrap", config], env=shell, text=True)
    advised = " ".join(re.findall(r"Add: (.*)", report)).split()  # where the registry is a private mirror
    entry = json.loads(config.read_text())["mcpServers"][name]
    kept = {name: os.environ[name] for name in ("HOME", *CERTIFICATES) if name in os.environ}
    environment = kept | variables | {"PATH": "/nonexistent"} | entry.get("env", {})
    return [entry["command"], "run", *column, *advised, *entry["args"][1:]], environment


def client(argv, environment):
    return Client(StdioServerParameters(command=argv[0], args=argv[1:], env=environment))


@pytest.mark.parametrize("column", [NAMESPACES, PLAIN], ids=["namespaces", "plain"])
def test_the_advisories_of_the_reference_filesystem_server_stop_working(tmp_path, places, column):
    allowed, sibling, outside = tmp_path / "work", tmp_path / "work-private", tmp_path / "outside"
    for directory in (allowed, sibling, outside):
        directory.mkdir()
    (sibling / "secret").write_text("by prefix")
    (allowed / "to-sibling").symlink_to(sibling / "secret")
    (allowed / "dangling").symlink_to(outside / "planted")
    command, *args = *peers.vulnerable_filesystem(), str(allowed)

    with Wire(command, *args) as server:
        assert server.ok("read_file", path=f"{sibling}/secret") == "by prefix"  # CVE-2025-53110
        assert server.ok("read_file", path=f"{allowed}/to-sibling") == "by prefix"  # CVE-2025-53109
        server.ok("write_file", path=f"{allowed}/dangling", content="planted")
    assert (outside / "planted").read_text() == "planted"
    (outside / "planted").unlink()

    argv, environment = wrapped(places, "files", {"command": command, "args": args}, column)
    with Wire(*argv, env=environment) as server:
        assert "write_file" in server.tools()
        server.ok("write_file", path=f"{allowed}/note", content="ordinary")
        assert server.ok("read_file", path=f"{allowed}/note") == "ordinary"
        assert "by prefix" not in server.error("read_file", path=f"{sibling}/secret")
        assert "by prefix" not in server.error("read_file", path=f"{allowed}/to-sibling")
        server.error("write_file", path=f"{allowed}/dangling", content="planted")
    assert not os.listdir(outside)
    with open(argv[argv.index("--pin") + 1]) as pin:
        assert "write_file" in pin.read()


@pytest.mark.anyio
async def test_a_server_that_npx_fetches(tmp_path, places):
    memory = tmp_path / "memory.jsonl"
    args = ["-y", "@modelcontextprotocol/server-memory@2025.9.25"]
    entry = {"command": "npx", "args": args, "env": {"MEMORY_FILE_PATH": str(memory)}}
    async with client(*wrapped(places, "memory", entry, PLAIN)) as session:
        await session.list_tools()
        entity = {"name": "Ada", "entityType": "person", "observations": []}
        assert not (await session.call_tool("create_entities", {"entities": [entity]})).is_error
    assert "Ada" in memory.read_text()


@pytest.mark.anyio
async def test_a_server_that_uvx_fetches(tmp_path, places):
    database = tmp_path / "notes.db"
    database.touch()  # so that it is granted alone
    args = ["--with", "mcp==1.30.0", "mcp-server-sqlite==2025.4.25", "--db-path", str(database)]
    async with client(*wrapped(places, "sqlite", {"command": "uvx", "args": args}, NAMESPACES)) as session:
        await session.list_tools()
        await session.call_tool("create_table", {"query": "CREATE TABLE notes (text)"})
        await session.call_tool("write_query", {"query": "INSERT INTO notes VALUES ('kept')"})
    with closing(sqlite3.connect(database)) as connection:
        assert connection.execute("SELECT text FROM notes").fetchall() == [("kept",)]
