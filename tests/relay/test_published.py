"""The relay before published servers: one on the SDK's 1.x, and one on Node."""

import subprocess
from pathlib import Path

import anyio
import pytest
from mcp import Client, MCPError, StdioServerParameters

import peers
from relay.test_relay import run

pytestmark = pytest.mark.peers


def on_the_old_sdk(work):
    subprocess.run(["git", "init", "-q", work], check=True)
    (program,) = peers.vulnerable_git()
    return [program], Path(program).parents[1], ("git_status", {"repo_path": str(work)}), "git_reset"


def on_node(work):
    node, script = peers.filesystem_reference()
    modules = next(parent for parent in Path(script).parents if parent.name == "node_modules")
    return [node, script, str(work)], modules, ("list_directory", {"path": str(work)}), "write_file"


@pytest.mark.parametrize("peer", [on_the_old_sdk, on_node])
def test_it_is_pinned_and_logged_and_shows_only_its_allowed_tool(tmp_path, peer):
    command, installed, (tool, arguments), hidden = peer(tmp_path / "work")
    policy, pin, log = (tmp_path / name for name in ("policy.toml", "pin.json", "audit.jsonl"))
    policy.write_text(f'version = 1\ntools = ["{tool}"]\n')
    program, *args = run(tmp_path, "--read-only", installed, "--policy", policy, "--pin", pin, "--audit-log", log)
    (tmp_path / "work/letter.txt").touch()

    async def converse(mode):
        async with Client(StdioServerParameters(command=program, args=[*args, *command]), mode=mode) as client:
            assert "letter.txt" in (await client.call_tool(tool, arguments)).content[0].text
            assert [each.name for each in (await client.list_tools()).tools] == [tool]
            with pytest.raises(MCPError, match="not allowed"):
                await client.call_tool(hidden, {})

    for mode in ("auto", "legacy"):  # the first asks for a revision that these do not know; the second meets the pins
        anyio.run(converse, mode)
    assert tool in pin.read_text()
    assert tool in log.read_text() and hidden in log.read_text()
