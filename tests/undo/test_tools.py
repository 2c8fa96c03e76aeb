"""`list_changes` and `undo_change` on the filesystem server, which the kernel confines."""

import json
import os
import resource
import sys

import pytest

from safemcp import CommandLine
from wire import Wire, script

pytestmark = pytest.mark.slow


def test_each_call_is_listed_and_taken_back_in_turn(files, work, picture):
    calls = [
        ("write_file", {"path": "new.txt", "content": "new"}, f"created {work}/new.txt"),
        ("write_file", {"path": "notes.txt", "content": "two\n", "append": True}, f"changed {work}/notes.txt"),
        ("edit_file", {"path": "src/link", "edits": [{"oldText": "1", "newText": "2"}]}, f"changed {work}/src/main.py"),
        ("create_directory", {"path": "a/b/c"}, f"created {work}/a/b/"),
        ("copy_file", {"source": "src", "destination": "a/copy"}, f"created {work}/a/copy/link"),
        ("move_file", {"source": "src", "destination": "a/b/moved"}, f"deleted {work}/src/empty/"),
        ("delete_path", {"path": "a", "recursive": True}, f"deleted {work}/a/b/moved/main.py"),
    ]
    pictures = []
    for number, (tool, arguments, line) in enumerate(calls, 1):
        pictures.append(picture(work))
        files.ok(tool, **arguments)
        newest = files.ok("list_changes").split("\n\n")[0]
        assert newest.startswith(f"Change {number}: {tool}")
        assert f"  {line}" in newest.splitlines()
    for before in reversed(pictures):
        files.ok("undo_change")
        assert picture(work) == before
    assert "no change to undo" in files.error("undo_change")
    assert "undone already" in files.error("undo_change", id=1)

    files.ok("undo_change", id=14)
    assert (work / "new.txt").read_text() == "new"
    assert "undone" not in files.ok("list_changes", id="1")


def test_it_refuses_whole_and_names_what_has_changed_since(files, work, picture):
    files.ok("move_file", source="src", destination="lib")
    edited = work / "lib/main.py"
    status = edited.stat()
    edited.write_text("print(9)\n")
    os.utime(edited, ns=(status.st_atime_ns, status.st_mtime_ns))
    (work / "lib/empty/mine").write_text("mine")
    before = picture(work)
    assert files.error("undo_change").splitlines()[1:-1] == [f"  {work}/lib/empty/mine", f"  {edited}"]
    assert picture(work) == before


def test_a_call_that_changes_nothing_is_no_change(files, work, journal):
    files.ok("read_text_file", path="notes.txt")
    files.ok("create_directory", path="src")
    files.error("delete_path", path="src")
    files.error("write_file", path=".envrc", content="x")
    files.error("write_file", path="n" * 300, content="x")
    assert "No changes" in files.ok("list_changes")
    assert not os.listdir(journal)


def test_edits_that_arrive_together_are_undone_one_by_one(files, work):
    ids = [files.start("write_file", path="notes.txt", content=f"{n}\n", append=True) for n in range(6)]
    for id in ids:
        files.reply(id)
    for lines in range(6, 0, -1):
        files.ok("undo_change")
        assert len((work / "notes.txt").read_text().splitlines()) == lines


@pytest.mark.also_as_root
def test_links_fifos_modes_and_owners_come_back_under_confinement(files, work, picture):
    os.mkfifo(work / "src/pipe", 0o640)
    os.link(work / "notes.txt", work / "src/twin")
    os.setxattr(work / "src/main.py", "user.note", b"\xff")
    (work / "src/empty").chmod(0o500)
    if os.geteuid() == 0:
        os.chown(work / "src/main.py", 1234, 1234)
    before = picture(work)
    files.ok("delete_path", path="src", recursive=True)
    files.ok("undo_change")
    assert picture(work) == before
    assert os.getxattr(work / "src/main.py", "user.note") == b"\xff"


def test_a_call_that_is_too_large_goes_ahead_and_says_so(files, work, journal):
    with open(work / "src/zeros", "wb") as file:
        file.truncate(1 << 30)
    assert "cannot be undone: it is too large" in files.ok("delete_path", path="src", recursive=True)
    assert not (work / "src").exists()
    assert "too large" in files.ok("list_changes")
    assert "too large" in files.error("undo_change")
    assert (journal / "1/contents").stat().st_size == 0


def test_with_no_room_for_the_journal_nothing_is_changed(work):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

    (work / "big").write_bytes(b"x" * (1 << 17))
    with Wire(script("safemcp-filesystem"), work, "--undo", preexec_fn=limit) as server:
        assert "the undo journal cannot be written (File too large)" in server.error("delete_path", path="big")
        assert (work / "big").exists()
        server.ok("delete_path", path="notes.txt")
        server.ok("undo_change")
    assert (work / "notes.txt").read_text() == "one\n"


def test_a_caller_sees_and_undoes_only_what_is_its_own(files, work, tmp_path):
    files.ok("write_file", path="src/.env", content="x")
    files.ok("move_file", source="notes.txt", destination="src/moved")
    files.ok("write_file", path="elsewhere", content="x")
    with Wire(script("safemcp-filesystem"), work, "--undo", "--deny", ".env", roots=[(work / "src").as_uri()]) as inner:
        said = inner.ok("list_changes")
        assert f"created {work}/src/moved" in said
        said += inner.error("undo_change") + inner.error("undo_change", id=3) + inner.error("undo_change", id=1)
        assert "outside the allowed directories" in said
        assert not [name for name in ("notes.txt", "elsewhere", ".env") if name in said]
    with Wire(script("safemcp-filesystem"), work, "--undo", "--principal", "../ada") as other:
        assert "No changes" in other.ok("list_changes")
    assert sorted(os.listdir(tmp_path / "state/safemcp/undo")) == ["%2E%2E%2Fada", "default"]
    assert (work / "src/moved").exists() and (work / "src/.env").exists()


@pytest.mark.parametrize("state", ["state[1]", ".local/state"])
def test_tools_cannot_reach_a_journal_inside_their_grant(work, monkeypatch, state):
    monkeypatch.setenv("XDG_STATE_HOME", str(work / state))
    saved = work / state / "safemcp/undo/default/1/contents"
    for flag in ("--undo", "--no-undo"):
        with Wire(script("safemcp-filesystem"), work, flag) as server:
            server.ok("write_file", path="notes.txt", content="two")
            assert "Access denied" in server.error("read_text_file", path=str(saved))
            assert "Access denied" in server.error("write_file", path=str(saved), content="forged")
            assert "Access denied" in server.error("move_file", source=state, destination="moved")
    assert saved.read_text() == "one\n"


def test_a_client_whose_roots_decide_can_undo(work):
    with Wire(script("safemcp-filesystem"), "--undo", roots=[work.as_uri()]) as server:
        assert {"list_changes", "undo_change"} <= server.tools().keys()
        server.ok("delete_path", path="notes.txt")
        server.ok("undo_change")
    assert (work / "notes.txt").read_text() == "one\n"


def test_a_read_only_server_has_no_journal(work, state_home):
    with Wire(script("safemcp-filesystem"), "--read-only", work, "--undo") as server:
        assert not {"list_changes", "undo_change"} & server.tools().keys()
    assert not state_home.exists()


def test_the_audit_log_names_what_an_undo_restores(work, tmp_path):
    with Wire(script("safemcp-filesystem"), work, "--undo", "--audit-log", tmp_path / "log") as server:
        server.ok("delete_path", path="notes.txt")
        server.ok("undo_change")
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    facts = [(line.get("tool"), line.get("effect"), line.get("resource")) for line in lines]
    assert ("undo_change", "write", str(work / "notes.txt")) in facts


ISOLATED = """
import sys
from safemcp import Policy, Root, SafeServer

server = SafeServer("toy", Policy(write=[sys.argv[1]], undo=True))

@server.tool(effects=["write"], isolated=True)
def scribble(files: Root) -> None:
    files.write_text("notes.txt", "scribbled")

server.run()
"""


def test_an_isolated_tool_is_recorded(work):
    with Wire(sys.executable, "-c", ISOLATED, work) as server:
        server.ok("scribble")
        assert (work / "notes.txt").read_text() == "scribbled"
        server.ok("undo_change")
    assert (work / "notes.txt").read_text() == "one\n"


@pytest.mark.parametrize(
    ("key", "flags", "expected"),
    [("", [], False), ("", ["--undo"], True), ("undo = true", [], True), ("undo = true", ["--no-undo"], False)],
)
def test_a_flag_overrides_the_policy_file(work, tmp_path, key, flags, expected):
    (tmp_path / "policy.toml").write_text(f"version = 1\n{key}")
    line = CommandLine("toy", "")
    assert line.policy(line.parse_args([str(work), "--policy", str(tmp_path / "policy.toml"), *flags])).undo is expected


def test_an_authors_own_flag_of_that_name_keeps_its_meaning(work):
    line = CommandLine("toy", "")
    line.add_argument("--undo", type=int)
    args = line.parse_args([str(work), "--undo", "3"])
    assert (args.undo, line.policy(args).undo) == (3, False)
    assert "--undo UNDO" in line.format_help()
