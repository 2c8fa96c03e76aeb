"""`expected_sha256`, through the real command."""

import hashlib
import os

import pytest

from safemcp_filesystem.text.document import MAX_BYTES
from wire import Wire, script, text_of


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Wire(script("safemcp-filesystem"), tmp_path_factory.getbasetemp()) as wire:
        yield wire


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old\r\n")
    yield path
    path.unlink(missing_ok=True)


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def test_the_hash_is_given_only_on_request(server, file):
    assert "sha256" not in server.ok("get_file_info", path=str(file))
    assert server.ok("get_file_info", path=str(file), sha256=True).endswith(f"\nsha256: {sha256(file)}")
    assert "sha256" not in server.ok("get_file_info", path=str(file.parent), sha256=True)


@pytest.mark.parametrize(
    ("tool", "arguments", "after"),
    [
        ("write_file", {"content": "new"}, b"new"),
        ("write_file", {"content": "new", "append": True}, b"old\r\nnew"),
        ("edit_file", {"edits": [{"oldText": "old", "newText": "new"}]}, b"new\r\n"),
        ("edit_file", {"edits": [{"oldText": "old", "newText": "new"}], "dryRun": True}, b"old\r\n"),
    ],
)
def test_a_stale_write_is_refused(server, file, tool, arguments, after):
    refusal = server.call(tool, path=str(file), expected_sha256="0" * 64, **arguments)
    assert refusal["isError"]
    assert f"has sha256 {sha256(file)}" in text_of(refusal)
    assert refusal["_meta"]["safemcp/operation"]["status"] == "not_applied"
    assert file.read_bytes() == b"old\r\n"
    server.ok(tool, path=str(file), expected_sha256=sha256(file).upper(), **arguments)
    assert file.read_bytes() == after


@pytest.mark.parametrize("bad", ["", "abc", "g" * 64, "0" * 64 + "\n"])
def test_a_malformed_hash_is_not_taken_for_none(server, file, bad):
    assert "expected_sha256" in server.error("write_file", path=str(file), content="new", expected_sha256=bad)
    assert file.read_bytes() == b"old\r\n"


def test_a_deleted_file_is_stale(server, file):
    seen = sha256(file)
    file.unlink()
    assert "does not exist" in server.error("write_file", path=str(file), content="new", expected_sha256=seen)
    assert not file.exists()


@pytest.mark.slow
@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("size", [5, MAX_BYTES + 1])
def test_one_of_several_rivals_wins(server, file, size, append):
    file.write_bytes(old := b"x" * size)
    call = {"path": str(file), "append": append, "expected_sha256": sha256(file)}
    numbers = [server.start("write_file", content=str(n), **call) for n in range(3)]
    results = [server.reply(number)["result"] for number in numbers]
    [winner] = [n for n, result in enumerate(results) if not result.get("isError")]
    assert file.read_bytes() == old * append + b"%d" % winner
    assert sum(f"has sha256 {sha256(file)}" in text_of(result) for result in results) == 2
    assert os.listdir(file.parent) == ["file"]
