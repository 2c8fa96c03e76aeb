"""Undo on the git server, with real git."""

import os
import subprocess

import pytest

from wire import Wire, script

pytestmark = pytest.mark.slow


@pytest.fixture
def git(work, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    (tmp_path / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")

    def run(command):
        return subprocess.run(command, shell=True, cwd=work, check=True, capture_output=True, text=True).stdout

    run("""set -e
        mkdir -p deep/er; echo x > deep/er/file; chmod 700 deep; ln -s /nowhere becomes-directory
        git init -b main; git add -A; git commit -m first
        git switch -c other
        rm -r deep notes.txt becomes-directory src/link
        mkdir notes.txt becomes-directory; echo y > notes.txt/inner; echo y > becomes-directory/inner
        ln -s ../notes.txt src/link; echo z >> src/main.py
        git add -A; git commit -m second
        git switch main; chmod 700 deep
    """)
    return run


@pytest.mark.parametrize("without", [[], ["--without", "namespaces"]], ids=["namespaces", "without"])
def test_what_git_does_to_the_work_tree_is_taken_back(work, git, picture, without):
    with Wire(script("safemcp-git"), "-r", work, "--undo", *without) as server:
        (work / "src/main.py").write_text("never committed\n")
        edited = picture(work)
        server.ok("git_restore", files=["src/main.py"])
        assert f"changed {work}/src/main.py" in server.ok("list_changes")
        server.ok("undo_change")
        assert picture(work) == edited

        server.ok("git_stash")
        clean = picture(work)
        server.ok("git_checkout", branch_name="other")
        assert os.readlink(work / "src/link") == "../notes.txt"
        assert f"left alone: {work}/.git " in server.ok("undo_change")
        assert picture(work) == clean
        assert git("git branch --show-current") == "other\n"
        server.ok("undo_change")
        assert picture(work) == edited


def test_undoing_a_commit_says_that_it_stays(work, git):
    with Wire(script("safemcp-git"), "-r", work, "--undo") as server:
        (work / "notes.txt").write_text("two\n")
        server.ok("git_add", files=["notes.txt"])
        server.ok("git_commit", message="third")
        said = server.ok("undo_change")
    assert "git_commit" in said and "nothing to restore" in said and "left alone" in said
    assert git("git log -1 --format=%s") == "third\n"


def test_the_empty_directories_that_a_stash_removes_come_back(work, git, picture):
    git("mkdir -p new/empty lone/inner deep/empty; echo x > new/file; chmod 700 lone")
    before = picture(work)
    with Wire(script("safemcp-git"), "-r", work, "--undo") as server:
        server.ok("git_stash", include_untracked=True)
        assert not (work / "lone").exists()
        server.ok("undo_change")
    assert picture(work) == before
