"""The tools that change files, through the real command."""

import hashlib
import os
import tempfile
from pathlib import Path

import pytest

from wire import Wire, script


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Wire(script("safemcp-filesystem"), tmp_path_factory.getbasetemp()) as wire:
        yield wire


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file.txt"


def editing(path, *pairs, **more):
    return {"path": str(path), "edits": [{"oldText": old, "newText": new, **more} for old, new in pairs]}


def test_write_is_verbatim_utf8(server, tmp_path):
    path = tmp_path / ("n" * 255)
    for content in ("first", "é\r\n"):
        assert server.ok("write_file", path=str(path), content=content) == f"Successfully wrote to {path}"
        assert path.read_bytes() == content.encode()


def test_write_needs_a_file_in_an_existing_directory(server, tmp_path):
    assert server.error("write_file", path=f"{tmp_path}/new/", content="x").startswith("EISDIR")
    assert server.error("write_file", path=f"{tmp_path}/no/file", content="x").startswith("ENOENT")
    assert server.error("write_file", path=str(tmp_path), content="x").endswith(f"directory, open '{tmp_path}'")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("codec", ["utf-8", "cp1252", "utf-16-le", "utf-16-be"])
def test_append_keeps_the_encoding(server, file, codec):
    file.write_bytes("café\n".encode(codec))
    server.ok("write_file", path=str(file), content="thé\n", append=True)
    assert file.read_bytes() == "café\nthé\n".encode(codec)


def test_append_creates_a_file_and_spares_a_binary(server, file):
    server.ok("write_file", path=str(file), content="new", append=True)
    assert file.read_text() == "new"
    file.write_bytes(bytes(64))
    assert "binary" in server.error("write_file", path=str(file), content="x", append=True)
    assert "binary" in server.error("edit_file", **editing(file, ("\0", "x")))
    assert file.read_bytes() == bytes(64)


def test_edit_replies_with_a_diff_and_a_dry_run_writes_nothing(server, file):
    file.write_text("a\n```\nb")
    header = f"diff\nIndex: {file}\n{'=' * 67}\n--- {file}\toriginal\n+++ {file}\tmodified\n"
    end = "\\ No newline at end of file\n"
    diff = f"````{header}@@ -1,3 +1,3 @@\n a\n ```\n-b\n{end}+$& \\1\n{end}````\n\n"
    arguments = editing(file, ("b", "c"), ("c", "$& \\1"))
    assert server.ok("edit_file", **arguments, dryRun=True) == diff
    assert server.ok("edit_file", **editing(file)) == f"```{header}```\n\n"
    assert "dryRun" in server.error("edit_file", **arguments, dry_run=True)
    assert file.read_text() == "a\n```\nb"
    assert server.ok("edit_file", **arguments) == diff
    assert file.read_text() == "a\n```\n$& \\1"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("codec", "bom"), [("cp1252", ""), *((c, b) for c in ("utf-8", "utf-16-le", "utf-16-be") for b in ("", "\ufeff"))]
)
def test_edit_keeps_encoding_and_endings(server, file, codec, bom, ending):
    file.write_bytes(f"{bom}café\none\ntwo\n".replace("\n", ending).encode(codec))
    named = {"encoding": codec} if codec == "cp1252" else {}  # one accent is too little to guess from
    server.ok("edit_file", **editing(file, ("one\ntwo", "un\r\ndéjà\ntrois")), **named)
    assert file.read_bytes() == f"{bom}café\nun\ndéjà\ntrois\n".replace("\n", ending).encode(codec)


def test_edit_keeps_a_stray_byte_in_utf8(server, file):
    file.write_bytes("é ü\n".encode() + b"\xff\n")
    server.ok("edit_file", **editing(file, ("ü", "日本")), encoding="utf-8")
    assert file.read_bytes() == "é 日本\n".encode() + b"\xff\n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x = 1", "x = 2", "2 places, at lines 1, 3."),
        ("  pass  ", "y", "2 places, at lines 4, 5."),
        ("", "y", "oldText is empty"),
        ("max", "日", "cp1252, which cannot hold '日' (U+65E5)"),
        ("max_x = 11", "y", "match for edit:\nmax_x = 11\n\nThe nearest match starts at line 1 and"),
    ],
)
def test_a_refused_edit_writes_nothing(server, file, old, new, message):
    data = b"max_x = 10\ncaf\xe9\nx = 1\npass\n\tpass\n"
    file.write_bytes(data)
    assert message in server.error("edit_file", **editing(file, ("café", "thé"), (old, new)))
    assert file.read_bytes() == data


def test_a_miss_with_nothing_near(server, file):
    file.write_text("one\n")
    assert server.error("edit_file", **editing(file, ("zebra", ""))) == "Could not find exact match for edit:\nzebra"


def test_replace_all(server, file):
    file.write_text("a a\n  b\n\tb\n")
    server.ok("edit_file", **editing(file, ("a", "aa"), ("b ", "c"), replaceAll=True))
    assert file.read_text() == "aa aa\n  c\n\tc\n"


def test_edit_limits(server, file):
    file.write_text("a" * 10_000)
    assert "32 MiB" in server.error("edit_file", **editing(file, ("a", "b" * 10_000), replaceAll=True))
    os.truncate(file, 33 << 20)
    for dry in (True, False):
        assert "32 MiB" in server.error("edit_file", **editing(file, ("a", "b")), dryRun=dry)


def test_parallel_edits_all_land(server, file):
    file.write_text("".join(f"<{n}>\n" for n in range(16)))
    for call in [server.start("edit_file", **editing(file, (f"<{n}>", f"[{n}]"))) for n in range(16)]:
        assert not server.reply(call)["result"].get("isError")
    assert file.read_text() == "".join(f"[{n}]\n" for n in range(16))


def test_edit_keeps_links_and_mode_and_respects_read_only(server, file, tmp_path):
    file.write_text("a")
    file.chmod(0o2755)
    (link := tmp_path / "link").symlink_to(file)
    assert f"Index: {file}\n" in server.ok("edit_file", **editing(link, ("a", "b")))
    assert link.is_symlink()
    assert file.stat().st_mode & 0o7777 == 0o2755
    file.chmod(0o444)
    server.error("edit_file", **editing(file, ("b", "c")))
    assert file.read_text() == "b"


def test_create_directory(server, tmp_path, file):
    for _ in range(2):
        assert server.ok("create_directory", path=f"{tmp_path}/a/b") == f"Successfully created directory {tmp_path}/a/b"
    assert (tmp_path / "a/b").is_dir()
    file.touch()
    assert server.error("create_directory", path=str(file)) == f"EEXIST: file already exists, mkdir '{file}'"


@pytest.mark.parametrize(("tool", "verb"), [("move_file", "moved"), ("copy_file", "copied")])
def test_move_and_copy_never_overwrite(server, tmp_path, tool, verb):
    a, b, taken = tmp_path / "a", tmp_path / "b", tmp_path / "taken"
    a.mkdir()
    taken.mkdir()
    (a / "f").write_text("x")
    assert server.error(tool, source=str(a), destination=str(taken)) == f"Destination already exists: {taken}"
    assert server.ok(tool, source=str(a), destination=str(b)) == f"Successfully {verb} {a} to {b}"
    assert (b / "f").read_text() == "x"
    assert a.exists() == (tool == "copy_file")


def test_move_and_delete_act_on_the_link_itself(server, tmp_path, file):
    file.write_text("x")
    (tmp_path / "link").symlink_to(file)
    server.ok("move_file", source=f"{tmp_path}/link", destination=f"{tmp_path}/moved")
    assert (tmp_path / "moved").readlink() == file
    server.ok("delete_path", path=f"{tmp_path}/moved")
    assert os.listdir(tmp_path) == [file.name]


def test_rename_to_another_unicode_form(server, tmp_path):
    (tmp_path / "e\u0301").touch()
    server.ok("move_file", source=f"{tmp_path}/e\u0301", destination=f"{tmp_path}/\xe9")
    assert os.listdir(tmp_path) == ["\xe9"]


@pytest.mark.slow
def test_delete_needs_recursive_and_spares_the_allowed_directory(server, tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    assert "Set recursive" in server.error("delete_path", path=f"{tmp_path}/a")
    assert (tmp_path / "a/b").is_dir()
    assert server.ok("delete_path", path=f"{tmp_path}/a", recursive=True) == f"Successfully deleted {tmp_path}/a"
    assert not os.listdir(tmp_path)
    (tmp_path / "kept").touch()
    with Wire(script("safemcp-filesystem"), tmp_path) as own:
        own.error("delete_path", path=".", recursive=True)
    assert os.listdir(tmp_path) == ["kept"]


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_bom_copied_into_old_text_survives(server, file, codec):
    file.write_bytes("\ufeffone\ntwo\n".encode(codec))
    server.ok("edit_file", **editing(file, ("\ufeffone", "1"), ("\ufeff1", "\ufeffuno")))
    assert file.read_bytes() == "\ufeffuno\ntwo\n".encode(codec)
    server.ok("edit_file", **editing(file, ("\ufeff", "")))
    assert file.read_bytes() == "uno\ntwo\n".encode(codec)


@pytest.mark.parametrize("tool", ["move_file", "copy_file"])
def test_a_file_never_takes_a_name_meant_for_a_directory(server, tmp_path, file, tool):
    file.write_text("x")
    new = f"{tmp_path}/new/"
    assert server.error(tool, source=str(file), destination=new).startswith("ENOTDIR")
    assert server.error("write_file", path=new, content="x").startswith("EISDIR")
    assert os.listdir(tmp_path) == [file.name]
    (tmp_path / "old").mkdir()
    server.ok(tool, source=f"{tmp_path}/old", destination=new)
    assert (tmp_path / "new").is_dir()


def test_an_endless_run_of_accents_is_answered(server, file):
    """Normalised in one piece, this would hold up every call for most of an hour."""
    file.write_text("a\n")
    accents = "a" + "\u0301" * 400_000 + "\u0316" * 400_000
    assert server.error("edit_file", **editing(file, (accents, "b"))).startswith("Could not find exact match")


@pytest.mark.parametrize("path", ["a/b/..", "a/b/../", "a/.", "a/b/.././", "a/missing/..", "a/f/x/..", "a/f/", "link/"])
def test_the_end_of_a_path_is_not_collapsed_into_something_to_lose(server, tmp_path, path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/f").write_text("kept")
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "other").touch()
    tree = sorted(tmp_path.rglob("*"))
    path = f"{tmp_path}/{path}"
    server.error("delete_path", path=path, recursive=True)
    server.error("move_file", source=path, destination=f"{tmp_path}/moved")
    server.error("write_file", path=path, content="lost")
    for tool in ("move_file", "copy_file"):
        for destination in (path, f"{tmp_path}/new/.", f"{tmp_path}/new/x/.."):
            server.error(tool, source=f"{tmp_path}/other", destination=destination)
            server.error(tool, source=f"{tmp_path}/a/b", destination=destination)
    assert sorted(tmp_path.rglob("*")) == tree
    assert (tmp_path / "a/f").read_text() == "kept"


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("write_file", {"content": "new"}),
        ("write_file", {"content": "new", "append": True}),
        ("write_file", {"content": "new", "expected_sha256": hashlib.sha256(b"old").hexdigest()}),
        ("edit_file", {"edits": [{"oldText": "old", "newText": "new"}]}),
    ],
)
def test_a_broken_hard_link_is_reported(server, file, tmp_path, tool, arguments):
    file.write_text("old")
    (twin := tmp_path / "twin").hardlink_to(file)
    assert "hard link was broken" in server.call(tool, path=str(file), **arguments)["content"][1]["text"]
    assert file.read_text().endswith("new")
    assert twin.read_text() == "old"
    assert len(server.call(tool, path=str(twin), **arguments)["content"]) == 1


def test_a_hard_link_that_holds_is_not_reported(server, file, tmp_path):
    file.write_text("old")
    (twin := tmp_path / "twin").hardlink_to(file)
    assert "would be broken" in server.ok("edit_file", **editing(file, ("old", "new")), dryRun=True)
    assert "broken" not in server.ok("edit_file", **editing(file, ("old", "old")))
    assert "broken" not in server.ok("move_file", source=str(file), destination=f"{tmp_path}/moved")
    assert twin.samefile(tmp_path / "moved")


@pytest.mark.slow
def test_a_move_across_file_systems_reports_a_broken_hard_link(file, tmp_path):
    file.write_text("old")
    (tmp_path / "twin").hardlink_to(file)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as far, Wire(script("safemcp-filesystem"), tmp_path, far) as own:
        assert "hard link was broken" in own.ok("move_file", source=str(file), destination=f"{far}/moved")
        assert Path(far, "moved").read_text() == "old"


def test_accents_match_however_they_are_spelled(server, file):
    file.write_text("re\u0301sum\xe9 cafe\u0301\n\tnai\u0308ve \nr\xe9sum\xe9\n")
    assert "2 places, at lines 1, 3" in server.error("edit_file", **editing(file, ("r\xe9sum\xe9", "CV")))
    assert "Could not find" in server.error("edit_file", **editing(file, ("cafe", "tea")))
    server.ok("edit_file", **editing(file, ("r\xe9sum\xe9", "CV"), ("  na\xefve", "  plain"), replaceAll=True))
    assert file.read_text() == "CV cafe\u0301\n\tplain\nCV\n"


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["delete_path", "move_file"])
def test_an_edit_does_not_bring_back_a_name_that_was_removed(server, file, tmp_path, tool):
    moved = tmp_path / "moved"
    arguments = {"path": str(file)} if tool == "delete_path" else {"source": str(file), "destination": str(moved)}
    for _ in range(150):
        file.write_text("old")
        moved.unlink(missing_ok=True)
        calls = [server.start("edit_file", **editing(file, ("old", "new"))), server.start(tool, **arguments)]
        edited, removed = (not server.reply(call)["result"].get("isError") for call in calls)
        assert removed
        assert not file.exists()
        if tool == "move_file":
            assert moved.read_text() == ("new" if edited else "old")
