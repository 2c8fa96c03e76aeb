"""With the library's check taken out, the kernel still refuses."""

import sys

import pytest

from wire import Wire

pytestmark = [pytest.mark.slow, pytest.mark.also_as_root]

# The server's Root is given the whole disk, while the kernel is given the real policy.
UNCHECKED = """
import safemcp, safemcp.server._call as call, safemcp_filesystem
call.ScopedRoot = lambda resolver: safemcp.Root("/")
call.Call.require = lambda *arguments, **options: None
safemcp_filesystem.main()
"""


def world(tmp_path):
    for name in ("inside", "outside"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("read", "edit", "move", "delete"):
        (tmp_path / "outside" / name).write_text("canary")
    (tmp_path / "inside/link").symlink_to("../outside")
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    return inside, outside, [
        ("read_text_file", {"path": f"{outside}/read"}),
        ("read_text_file", {"path": f"{inside}/link/read"}),
        ("list_directory", {"path": f"{outside}"}),
        ("write_file", {"path": f"{outside}/new", "content": "x"}),
        ("create_directory", {"path": f"{inside}/link/made"}),
        ("edit_file", {"path": f"{outside}/edit", "edits": [{"oldText": "canary", "newText": "x"}]}),
        ("copy_file", {"source": f"{outside}/read", "destination": f"{inside}/copied"}),
        ("move_file", {"source": f"{outside}/move", "destination": f"{inside}/moved"}),
        ("delete_path", {"path": f"{outside}/delete"}),
    ]  # fmt: skip


def test_without_either_layer_every_escape_works(tmp_path):
    inside, outside, escapes = world(tmp_path)
    with Wire(sys.executable, "-c", UNCHECKED, inside, "--without", "landlock") as wire:
        for tool, arguments in escapes:
            wire.ok(tool, **arguments)
    assert sorted(path.name for path in outside.iterdir()) == ["edit", "made", "new", "read"]


@pytest.mark.parametrize("abi", ["1", "2", "3", None])
def test_landlock_alone_stops_them(tmp_path, monkeypatch, abi):
    if abi:
        monkeypatch.setenv("SAFEMCP_MAX_LANDLOCK_ABI", abi)
    inside, outside, escapes = world(tmp_path)
    with Wire(sys.executable, "-c", UNCHECKED, inside) as wire:
        for tool, arguments in escapes:
            assert wire.error(tool, **arguments).startswith("EACCES"), tool
        assert [path.name for path in inside.iterdir()] == ["link"]
        wire.ok("create_directory", path=f"{inside}/sub")
        wire.ok("write_file", path=f"{inside}/own", content="x")
        wire.ok("move_file", source=f"{inside}/own", destination=f"{inside}/sub/own")
    assert (inside / "sub/own").read_text() == "x"
    assert {path.name: path.read_text() for path in outside.iterdir()} == dict.fromkeys(
        ("read", "edit", "move", "delete"), "canary"
    )
