"""Where Root differs from the kernel on purpose. The list in docs/api.md is the one that is tested."""

import errno
import os
import re
from pathlib import Path

import pytest

from .test_cases import DIFFERENT, outcome, put, read, rename

pytestmark = pytest.mark.also_as_root

API = Path(__file__).parents[2] / "docs/api.md"
SHOWN_HERE = []


def difference(name):
    def register(test):
        SHOWN_HERE.append(name)
        return test

    return register


@pytest.fixture(autouse=True)
def tree(top, build, monkeypatch):
    build(top, {"file": "old", "spare": "spare", "dir/inner": ""})
    monkeypatch.chdir(top)


def test_the_manual_lists_exactly_these():
    section = API.read_text().partition("### Differences from the system calls")[2].partition("\n#")[0]
    assert sorted(re.findall(r"^\| \*\*(.+?)\*\*", section, re.MULTILINE)) == sorted([*DIFFERENT, *SHOWN_HERE])


@difference("The empty path is the first directory")
def test_the_empty_path(root, top):
    assert outcome(os.stat, "") == ("failed", errno.ENOENT)
    assert root.stat("") == top.stat()


@difference("A path may be longer")
def test_a_long_path(root):
    path = "./" * 3000 + "file"
    assert outcome(read, path) == ("failed", errno.ENAMETOOLONG)
    assert root.read_text(path) == "old"


@difference("A move never overwrites")
def test_moving_onto_a_file(root):
    assert outcome(root.rename, "spare", "file") == ("failed", errno.EEXIST)
    os.rename("spare", "file")
    assert read("file") == b"spare"


@difference("A move crosses devices")
def test_moving_to_another_device(make_root, top, other_device):
    assert outcome(rename, "file", other_device / "file") == ("failed", errno.EXDEV)
    make_root(write=[top, other_device]).rename("file", other_device / "file")
    assert read(other_device / "file") == b"old"


@difference("A tree is read before it is moved")
def test_moving_a_tree_that_cannot_be_listed(root, monkeypatch):
    def unreadable(directory):
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", unreadable)  # a mode would not stop uid 0
        assert outcome(root.rename, "dir", "moved") == ("failed", errno.EACCES)
        assert outcome(rename, "dir", "moved") == ("done", None)


@difference("A write replaces the file")
def test_writing_a_file_with_two_names(root):
    os.link("file", "twin")
    put("file", "w")
    root.write_text("file", "newer")
    assert (read("file"), read("twin")) == (b"newer", b"new")


@difference("An open file keeps to its path")
def test_moving_an_open_file(root):
    with open("file", "w") as file:
        os.rename("file", "theirs")
        file.write("new")
    assert (read("theirs"), os.path.exists("file")) == (b"new", False)

    with root.open("spare", "w") as file:
        root.rename("spare", "ours")
        file.write("new")
    assert (read("ours"), read("spare")) == (b"spare", b"new")
    with pytest.raises(OSError) as caught, root.open("spare", "a"):
        root.remove("spare")
    assert caught.value.errno == errno.EBUSY
    with pytest.raises(FileNotFoundError), root.open("dir/inner", "w"):
        root.rename("dir", "moved")


@difference("A read-only file binds uid 0 too")
def test_writing_a_read_only_file(root):
    os.chmod("file", 0o444)
    assert outcome(root.write_text, "file", "new") == ("failed", errno.EACCES)
    assert outcome(put, "file", "w")[0] == ("done" if os.geteuid() == 0 else "failed")


@difference("Only regular files are opened")
def test_opening_a_pipe(root):
    os.mkfifo("pipe")
    os.close(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK))
    assert outcome(root.read_bytes, "pipe") == outcome(root.chmod, "pipe", 0o600) == ("failed", errno.EACCES)


@difference("`chmod` does less")
def test_changing_modes(root):
    os.chmod("spare", 0o4755)
    root.chmod("file", 0o4755)
    assert [os.stat(name).st_mode & 0o7777 for name in ("spare", "file")] == [0o4755, 0o755]
    os.link("file", "twin")
    os.chmod("file", 0o600)
    assert outcome(root.chmod, "file", 0o644) == ("failed", errno.EMLINK)


@difference("What uid 0 creates belongs to the directory's owner")
@pytest.mark.root
def test_creating_in_anothers_directory(root):
    os.chown("dir", 4000, 4000)
    os.mkdir("dir/theirs")
    root.mkdir("dir/ours")
    assert [os.stat(name).st_uid for name in ("dir/theirs", "dir/ours")] == [0, 4000]
