"""What is recorded, what is refused, and what survives a fault."""

import errno
import os
import shutil
import time
from pathlib import Path

import pytest

from safemcp import AccessDenied, PolicyError, SafeMCPError
from safemcp.records.undo import change, plan, states
from safemcp.records.undo import journal as journals
from undo_calls import Calls
from waiting import eventually


@pytest.fixture
def calls(work):
    return Calls(work)


def test_a_running_change_is_listed_and_cannot_be_undone(calls, work):
    with calls.call() as call:
        call.recording.hold()  # as a job does
        call.files.write_text("notes.txt", "two")
    call.files.remove("src/link")
    assert "still running" in calls.listing() and f"deleted {work}/src/link" in calls.listing()
    with pytest.raises(SafeMCPError, match="still running"):
        calls.undo()
    call.recording.release()
    calls.undo()
    assert (work / "notes.txt").read_text() == "one\n" and (work / "src/link").is_symlink()


def test_a_running_change_has_a_heartbeat(calls):
    with calls.call() as call:
        call.files.write_text("notes.txt", "two")
        first = calls.last().last_heartbeat()
        eventually(lambda: calls.last().last_heartbeat() > first)


def test_after_a_kill_what_is_newer_than_the_last_heartbeat_has_changed_since(calls, work, monkeypatch):
    monkeypatch.setattr(plan, "_AFTER_LAST_HEARTBEAT", 0)
    with calls.call() as call:
        call.files.write_text("notes.txt", "two")
        call.files.write_text("src/main.py", "two")
    killed = calls.last()
    (killed.directory / "end.json").unlink()
    with open(killed.directory / "log.jsonl", "a") as log:
        log.write('{"before":"/half a li')
    time.sleep(0.03)  # a tick of the clock for files
    with calls.call() as call:
        call.files.write_text("notes.txt", "three")
    assert "cut off" in calls.listing()
    with pytest.raises(SafeMCPError, match=r"changed since:\n  \S+/notes.txt\nUndo"):
        calls.undo(killed.id)
    calls.undo()
    calls.undo()
    assert (work / "notes.txt").read_text() == "one\n"


def test_git_is_neither_saved_nor_restored(calls, work):
    (work / ".git").mkdir()
    (work / ".git/index").write_text("secret")
    with calls.call() as call:
        call.announce("write", work / ".git/index", work / "clone")
        (work / ".git/index").write_text("new")
        (work / "clone/.git").mkdir(parents=True)
        (work / "clone/README").write_text("x")
    assert (calls.last().directory / "contents").read_bytes() == b""
    for text in (calls.listing(), calls.undo()):
        assert f"left alone: {work}/.git " in text and f"left alone: {work}/clone/.git " in text
    assert (work / ".git/index").read_text() == "new"
    assert os.listdir(work / "clone") == [".git"]


def test_nothing_is_restored_onto_a_protected_name(work):
    (work / "src/.envrc").write_text("echo")
    with Calls(work, unprotect=[".envrc"]).call() as call:
        call.files.remove("src", recursive=True)
    with pytest.raises(AccessDenied, match="protected path"):
        Calls(work).undo()
    assert not (work / "src").exists()


def test_nothing_is_restored_through_a_link_that_took_a_directorys_place(calls, work, tmp_path):
    with calls.call() as call:
        call.files.remove("src/main.py")
    (work / "src").rename(tmp_path / "outside")
    (work / "src").symlink_to(tmp_path / "outside")
    with pytest.raises(SafeMCPError, match=r"changed since:\n  \S+/src\n"):
        calls.undo()
    assert not (tmp_path / "outside/main.py").exists()


def test_a_hard_link_outside_the_grants_is_not_written(calls, work, tmp_path):
    os.link(work / "notes.txt", tmp_path / "outside")
    with calls.call() as call:
        call.announce("write", work / "notes.txt")
        (work / "notes.txt").write_text("two")
    assert "restored as a copy" in calls.undo()
    assert ((work / "notes.txt").read_text(), (tmp_path / "outside").read_text()) == ("one\n", "two")


def test_an_announcement_saves_nothing_that_may_not_be_read(work, tmp_path):
    for path in (tmp_path / "outside", work / ".netrc", work / "src/.env"):
        path.write_text("secret")
    (work / "way").symlink_to(tmp_path)
    calls = Calls(work, deny=[".env"])
    with calls.call() as call:
        names = ["../outside", "way/outside", ".netrc", "src", "src/.env", "a\0b", "\ud800"]
        call.announce("delete", tmp_path / "outside", "relative", *(f"{work}/{name}" for name in names))
        assert (calls.last().directory / "contents").read_text() == "print(1)\n"


def test_what_could_not_be_saved_is_not_half_undone(work):
    (work / "src/.env").write_text("secret")
    calls = Calls(work, deny=["src/.env"])
    with calls.call() as call:
        call.announce("delete", work / "src", work / "lib")
        (work / "src").rename(work / "lib")
    assert "could not be read" in call.recording.warning
    with pytest.raises(SafeMCPError, match="could not be read"):
        calls.undo()
    assert (work / "lib/.env").read_text() == "secret"


def test_a_tree_may_be_renamed_onto_a_directory_that_was_emptied(calls, work, picture):
    (work / "old").mkdir()
    (work / "old/file").touch()
    before = picture(work)
    with calls.call() as call:
        call.files.chmod("old", 0o700)
        call.files.remove("old/file")
        call.announce("delete", work / "src")
        call.announce("write", work / "old")
        (work / "src").rename(work / "old")
    calls.undo()
    assert picture(work) == before


@pytest.mark.parametrize("function", ["pwrite", "mkdir", "link", "symlink", "rename"])
def test_an_undo_on_a_full_disk_loses_nothing_and_can_be_repeated(calls, work, picture, monkeypatch, function):
    before = picture(work)
    with calls.call() as call:
        call.files.remove("src", recursive=True)
        call.files.write_text("src", "now a file")
        call.files.write_text("notes.txt", "two")
    real, failures = getattr(os, function), 0

    def failing_later_each_time(*args, **options):
        if next(allowance, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*args, **options)

    monkeypatch.setattr(os, function, failing_later_each_time)
    while not calls.journal.change(1).undone:
        allowance = iter(range(failures))
        try:
            calls.undo()
        except SafeMCPError as error:
            assert "No space left" in str(error)
            failures += 1
    assert failures
    assert picture(work) == before


def test_a_directory_that_was_left_unreadable_is_named_or_restored(calls, work, picture):
    before = picture(work)
    with calls.call() as call:
        call.files.remove("notes.txt")
        call.files.chmod("src", 0)
    if os.geteuid() != 0:
        with pytest.raises(SafeMCPError, match=r"cannot be read:\n  \S+/src\n.*chmod"):
            calls.undo()
        assert not (work / "notes.txt").exists()
        (work / "src").chmod(0o500)
    calls.undo()
    assert picture(work) == before


def test_damaged_contents_are_found_before_anything_is_touched(calls, work):
    with calls.call() as call:
        call.files.remove("src", recursive=True)
    (calls.last().directory / "contents").write_text("print(2)\n")
    with pytest.raises(SafeMCPError, match="damaged"):
        calls.undo()
    assert not (work / "src").exists()


def test_too_many_names_are_too_large(calls, work, monkeypatch):
    monkeypatch.setattr(states, "MAX_NAMES", 3)
    with calls.call() as call:
        call.files.copy("src", "copy")
    assert "too large" in call.recording.warning
    assert (work / "copy/main.py").exists()


def test_names_below_a_new_directory_cost_no_reading(calls, work, monkeypatch):
    with calls.call() as call:
        call.files.mkdir("venv")
        with monkeypatch.context() as patch:
            patch.delattr(os, "stat")
            patch.delattr(os, "pwrite")
            call.announce("write", *(f"{work}/venv/lib/{number}" for number in range(100)))
    assert calls.listing().endswith(f"created {work}/venv/")


def test_the_journal_is_bounded_in_count_size_and_age(calls, work, monkeypatch):
    def write(size):
        with calls.call() as call:
            call.files.write_bytes("notes.txt", os.urandom(size))
        return [each.id for each in calls.journal.changes()]

    monkeypatch.setattr(journals, "MAX_CHANGES", 3)
    monkeypatch.setattr(journals, "MAX_TOTAL_BYTES", 100_000)
    assert [write(10) for _ in range(4)][-1] == [4, 3, 2]
    assert [write(60_000) for _ in range(3)][-1] == [7]
    for path in calls.last().directory.iterdir():
        os.utime(path, (0, time.time() - 15 * 24 * 3600))
    assert Calls(work).last() is None


def test_a_journal_that_cannot_be_made_stops_the_start(work, state_home):
    state_home.write_text("a file")
    with pytest.raises(PolicyError, match="XDG_STATE_HOME"):
        Calls(work)


def test_a_journal_of_version_1_is_read(work, journal):
    """In the sample, one call changed notes.txt, deleted the tree old, and created new.txt."""
    shutil.copytree(Path(__file__).with_name("version-1"), journal / "7", copy_function=shutil.copyfile)
    for name in ("log.jsonl", "end.json"):
        path = journal / "7" / name
        path.write_text(path.read_text().replace('"/srv/project', f'"{work}'))
    for name in ("notes.txt", "new.txt"):
        (work / name).write_text("after\n")
        (work / name).chmod(0o644)
    Calls(work).undo(7)
    assert (work / "notes.txt").read_text() == "before\n"
    assert (work / "old/link").read_text() == "echo\n"
    assert (work / "old/run.sh").stat().st_mode & 0o777 == 0o755
    assert not (work / "new.txt").exists()


def test_a_later_version_is_refused_by_name(calls, monkeypatch):
    with monkeypatch.context() as patch, calls.call() as call:
        patch.setattr(change, "VERSION", 2)
        call.files.remove("notes.txt")
    assert "version 2" in calls.listing()
    with pytest.raises(SafeMCPError, match="Upgrade"):
        calls.undo()


def test_after_a_kill_a_directory_that_was_moved_in_since_is_not_removed(calls, work, monkeypatch):
    monkeypatch.setattr(plan, "_AFTER_LAST_HEARTBEAT", 0)
    with calls.call() as call:
        call.files.mkdir("out")
    (calls.last().directory / "end.json").unlink()
    time.sleep(0.03)  # a tick of the clock for files
    (work / "src").rename(work / "out/mine")
    with pytest.raises(SafeMCPError, match=r"changed since:\n  \S+/out/mine\nUndo"):
        calls.undo()
    (work / "out/mine").rename(work / "src")
    calls.undo()
    assert (work / "src/main.py").exists() and not (work / "out").exists()


def test_the_remedy_for_a_conflict_works(calls, work):
    with calls.call() as call:
        call.files.write_text("notes.txt", "two")
    (work / "notes.txt").rename(work / "mine")
    with pytest.raises(SafeMCPError, match="put these back as the change left them"):
        calls.undo()
    (work / "mine").rename(work / "notes.txt")
    calls.undo()
    assert (work / "notes.txt").read_text() == "one\n"


def test_undoing_the_move_of_a_repository_says_how_to_rejoin_it(calls, work):
    (work / "src/.git").mkdir()
    with calls.call() as call:
        call.announce("delete", work / "src", work / "lib")
        (work / "src").rename(work / "lib")
    said = calls.undo()
    assert f"not restored: {work}/src/.git (if the call moved that repository, move its .git back here)" in said
    assert f"left alone: {work}/lib/.git " in said
    assert (work / "src/main.py").exists() and os.listdir(work / "lib") == [".git"]


def test_a_journal_that_goes_out_of_reach_does_not_fail_a_call_that_is_done(calls, work, state_home):
    with calls.call() as call:
        call.files.write_text("notes.txt", "two")
        state_home.rename(state_home.with_name("away"))
        state_home.touch()
    state_home.unlink()
    state_home.with_name("away").rename(state_home)
    calls.undo()
    assert (work / "notes.txt").read_text() == "one\n"


@pytest.mark.root
def test_root_gives_a_link_back_to_its_owner(calls, work, picture):
    os.lchown(work / "src/link", 1234, 1234)
    before = picture(work)
    with calls.call() as call:
        call.files.remove("src/link")
    calls.undo()
    assert picture(work) == before
