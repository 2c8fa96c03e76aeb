"""`safemcp undo`."""

import pytest

from undo_calls import Calls

pytestmark = pytest.mark.slow


def test_it_lists_and_undoes_what_a_server_recorded(files, work, picture, terminal):
    before = picture(work)
    files.ok("delete_path", path="src", recursive=True)
    files.ok("write_file", path="odd\x1b[2J", content="x")
    listing = terminal("undo", work, "--list").stdout
    assert f"deleted {work}/src/main.py" in listing and "odd\\x1b[2J" in listing
    assert terminal("undo", work, 1).stdout.startswith("Undid change 1 (delete_path)")
    assert terminal("undo", work).returncode == 0
    assert picture(work) == before
    assert "undoes change 2" in files.ok("list_changes")


def test_it_stays_inside_the_directories_that_it_is_given(work, tmp_path, terminal):
    (tmp_path / "other").mkdir()
    with Calls(work, tmp_path / "other").call() as call:
        call.files.rename("notes.txt", tmp_path / "other/notes.txt")
    refused = terminal("undo", work)
    assert refused.returncode == 1 and "outside the allowed directories" in refused.stderr
    assert terminal("undo", work, "--write", tmp_path / "other").returncode == 0
    assert (work / "notes.txt").exists()


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "no change to undo"), (["7"], "no change 7"), (["last"], "'last' is no id")]
)
def test_it_says_what_is_wrong(work, terminal, state_home, arguments, message):
    result = terminal("undo", work, *arguments)
    assert result.returncode and message in result.stderr
    assert not state_home.exists()
