import errno
import os
import resource
import subprocess

import pytest

from safemcp import AccessDenied
from safemcp.core.fs import trees
from safemcp.core.linux import files
from scoped import scoped

pytestmark = pytest.mark.also_as_root

TREE = {"tree": None, "tree/a": "a", "tree/empty": None, "tree/out": "-> /nowhere", "tree/d": None, "tree/d/b": "b"}


@pytest.fixture(params=["same device", "other device", "no RENAME_NOREPLACE"])
def second(request, tmp_path, other_device, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.EINVAL, "Invalid argument")

    if request.param == "other device":
        return other_device
    if request.param != "same device":
        monkeypatch.setattr(files, "syscall", unsupported)
    (tmp_path / "second").mkdir()
    return tmp_path / "second"


def test_a_move_keeps_everything(make_root, top, second, build, snapshot):
    build(top, TREE | {"file": "f", "link": "-> file"})
    for name in ("file", "tree/d", "tree/d/b"):
        os.chmod(top / name, 0o750)
        os.utime(top / name, (1, 2))
    root, before = make_root(write=[top, second]), snapshot(top, modes=True)
    for name in ("link", "file", "tree"):
        root.rename(name, second / name)
    assert (snapshot(top), snapshot(second, modes=True)) == ({}, before)
    assert {(second / name).stat().st_mtime for name in ("file", "tree/d", "tree/d/b")} == {2}


def test_nothing_is_overwritten_even_if_it_arrives_after_the_check(
    make_root, top, second, build, snapshot, monkeypatch
):
    build(top, TREE)
    build(second, taken := {"file": "kept", "empty": None, "dangling": "-> nothing"})
    root = make_root(write=[top, second])
    for _ in range(2):
        for act in (root.rename, root.copy):
            for source in ("tree", "tree/a", "tree/out")[: 3 if act == root.rename else 2]:
                for target in taken:
                    with pytest.raises(FileExistsError):
                        act(source, second / target)
        monkeypatch.setattr(trees, "judge_tree", lambda *arguments: None)
    assert (snapshot(top), snapshot(second)) == (TREE, taken)


def test_a_move_that_cannot_be_copied_loses_nothing(make_root, top, other_device, build, snapshot):
    build(top, TREE)
    os.mkfifo(top / "tree/pipe")
    with pytest.raises(AccessDenied, match="not a regular file"):
        make_root(write=[top, other_device]).rename("tree", other_device / "tree")
    assert (snapshot(top), snapshot(other_device)) == (TREE | {"tree/pipe": None}, {})


def test_a_file_changed_during_a_move_is_kept(make_root, top, other_device, build):
    build(top, TREE)
    root = make_root(write=[top, other_device])

    def meddle():
        if list(other_device.glob(".*/a")):
            (top / "tree/a").write_text("newer")

    with pytest.raises(OSError, match="Changed during the move"):
        scoped(root, meddle).rename("tree", other_device / "tree")
    assert (top / "tree/a").read_text() == "newer"


def test_a_directory_cannot_be_put_inside_itself(root, top, build, snapshot):
    build(top, TREE)
    for act in (root.rename, root.copy):
        with pytest.raises(OSError, match="inside itself"):
            act("tree", "tree/d/again")
    assert snapshot(top) == TREE


def test_walk_order_pruning_and_entries(root, top, build):
    build(top, TREE | {"tree/skip/x": ""})
    entries = []
    for entry in root.walk("tree"):
        entries.append(entry)
        if entry.name == "skip":
            entry.prune()
    assert [entry.relative for entry in entries] == ["a", "d", "d/b", "empty", "out", "skip"]
    assert (entries[2].depth, entries[2].read_bytes(9), entries[2].stat().st_size) == (2, b"b", 1)
    assert entries[4].kind == "symlink"
    with pytest.raises(OSError, match="symbolic links"):
        entries[4].open()
    assert next(root.walk()).name == "tree"  # an abandoned walk must close its descriptors too


@pytest.mark.slow
def test_two_thousand_levels_with_few_descriptors(make_root, top, other_device):
    root = make_root(write=[other_device, top])
    deep, limits = "/dir" * 2000, resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 24, limits[1]))
    try:
        root.mkdir(f"a{deep}", parents=True)
        root.write_text(f"a{deep}/file", "bottom")
        assert [entry.depth for entry in root.walk("a")] == list(range(1, 2002))
        root.copy("a", "b")
        root.rename("b", top / "c")
        assert root.read_text(f"{top}/c{deep}/../dir/file") == "bottom"
        root.remove("a", recursive=True)
        root.remove(top / "c", recursive=True)
        assert os.listdir(top) == os.listdir(other_device) == []
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        subprocess.run(["rm", "-rf", *top.iterdir(), *other_device.iterdir()], check=True)


def test_mkdir_with_parents(root, top, build):
    build(top, {"file": "", "link": "-> a"})
    root.mkdir("a/b/c", parents=True)
    for path in (".", "link/b", "link/x/y/"):
        root.mkdir(path, parents=True, exist_ok=True)
    assert (top / "a/b/c").is_dir() and (top / "a/x/y").is_dir()
    with pytest.raises(FileExistsError):
        root.mkdir("file", parents=True, exist_ok=True)
    with pytest.raises(NotADirectoryError, match=f"{top}/file"):
        root.mkdir("file/a/b", parents=True)


class Cancelled(BaseException):
    pass


@pytest.mark.parametrize("drafts", ["unnamed", "named"])
@pytest.mark.parametrize("act", ["copy", "rename"])
def test_cancelling_at_any_point_leaves_nothing(
    make_root, top, other_device, build, snapshot, monkeypatch, act, drafts
):
    build(top, TREE | {"tree/d/e/f": "f", "tree/z": "z"})
    for name in ("tree/d/e/f", "tree/d/e", "tree/d", "tree"):
        os.chmod(top / name, 0o555)
    if drafts == "named":
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # fails, as on a filesystem without it
    root = make_root(write=[top, other_device])
    ticks = []

    def cancel_after(count):
        ticks.clear()

        def tick():
            ticks.append(None)
            if len(ticks) > count:
                raise Cancelled

        return scoped(root, tick)

    cancel_after(1000).copy("tree", "counted")
    assert len(ticks) > 20
    before = snapshot(top, modes=True)
    for count in range(len(ticks)):
        with pytest.raises(Cancelled):
            getattr(cancel_after(count), act)("tree", other_device / "tree")
        assert (snapshot(top, modes=True), os.listdir(other_device)) == (before, []), count


def test_a_read_only_tree_whose_name_is_taken_at_the_end_leaves_nothing(root, top, build):
    build(top, TREE)
    os.chmod(top / "tree", 0o555)

    def take_the_name():
        if list(top.glob(".safemcp-*")):
            (top / "copy").touch()

    with pytest.raises(FileExistsError):
        scoped(root, take_the_name).copy("tree", "copy")
    assert sorted(os.listdir(top)) == ["copy", "tree"]
