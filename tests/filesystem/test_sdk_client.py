"""The SDK's own client doing real work on a real source tree: a copy of this project's."""

import shutil
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from mcp_types import ListRootsResult, Root
from mcp_types.version import LATEST_MODERN_VERSION, OLDEST_SUPPORTED_VERSION

import safemcp
from wire import script

pytestmark = pytest.mark.slow


@pytest.mark.anyio
@pytest.mark.parametrize("by_roots", [False, True])
@pytest.mark.parametrize("revision", [OLDEST_SUPPORTED_VERSION, LATEST_MODERN_VERSION])
async def test_find_read_edit_and_move(tmp_path, monkeypatch, revision, by_roots):
    tree = shutil.copytree(Path(safemcp.__file__).parent, tmp_path / "tree", ignore=shutil.ignore_patterns("*.pyc"))
    (tmp_path / "secret").write_text("canary")
    if revision == OLDEST_SUPPORTED_VERSION:
        monkeypatch.setattr("mcp.client.session.LATEST_HANDSHAKE_VERSION", revision)

    async def roots(context):
        return ListRootsResult(roots=[Root(uri=tree.as_uri())])

    command = StdioServerParameters(command=script("safemcp-filesystem"), args=[] if by_roots else [str(tmp_path)])
    mode = "legacy" if revision == OLDEST_SUPPORTED_VERSION else "auto"
    async with Client(command, mode=mode, list_roots_callback=roots) as client:

        async def call(tool, *, fails=False, **arguments):
            result = await client.call_tool(tool, arguments)
            assert result.is_error == fails, result
            return result.content[0].text

        assert client.protocol_version == revision
        assert len((await client.list_tools()).tools) >= 17
        assert await call("search_files", path=".", pattern="**/core/errors.py") == str(tree / "core/errors.py")
        assert "errors.py" in await call("search_content", path=".", pattern=r"class Access\w+")
        edits = [{"oldText": "class PolicyError(", "newText": "class BadPolicy("}]
        assert "+class BadPolicy(" in await call("edit_file", path="core/errors.py", edits=edits)
        await call("move_file", source="core/errors.py", destination="config/errors.py")
        assert await call("read_text_file", path="config/errors.py") == (tree / "config/errors.py").read_text()
        assert "Access denied" in await call("read_text_file", path="../secret", fails=True)
