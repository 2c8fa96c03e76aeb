"""Another process exchanges a name with a link, as fast as it can, while we work through that name."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

pytestmark = pytest.mark.slow

SWAPPER = """
import ctypes, os, sys
exchange, parent = ctypes.CDLL(None).renameat2, os.getppid()
a, b = map(os.fsencode, sys.argv[1:])
print(flush=True)
while os.getppid() == parent:
    exchange(-100, a, -100, b, 2)
"""


@contextmanager
def swapping(a, b):
    with subprocess.Popen([sys.executable, "-Sc", SWAPPER, a, b], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def race(*acts, rounds=150):
    """The results of the acts that succeeded, from enough rounds that some did and some did not."""
    results, won, lost = set(), set(), set()
    for count in range(rounds * 20):
        for act in acts:
            try:
                results.add(act())
                won.add(act)
            except OSError:
                lost.add(act)
        if count >= rounds and won and lost:
            return results
        time.sleep(0.0001)
    pytest.fail("The race never went both ways.")


def test_control_check_then_open_loses(tmp_path, top, build):
    build(tmp_path, {"top/dir/file": "inside", "top/swap": "-> ../outside", "outside/file": "secret"})
    seen, deadline = set(), time.monotonic() + 60
    with swapping(top / "dir", top / "swap"):
        while "secret" not in seen and time.monotonic() < deadline:
            with suppress(OSError):
                if os.path.realpath(top / "dir/file").startswith(f"{top}/"):
                    seen.add((top / "dir/file").read_text())
    assert "secret" in seen


@pytest.mark.parametrize("resolver", ["openat2", "walk", "EAGAIN"])
@pytest.mark.parametrize("target", ["outside", "top/.ssh", "top/denied"])
@pytest.mark.parametrize("swapped", ["dir", "dir/file"])
def test_reads_never_land_on_the_target(make_root, tmp_path, top, build, target, swapped):
    link = f"-> $/{target}{swapped[3:]}"
    build(tmp_path, {"top/dir/file": "inside", "top/swap": link, f"{target}/file": "a secret", f"{target}/more": ""})
    root = make_root(write=[top], deny=["denied"])
    with swapping(top / swapped, top / "swap"):
        seen = race(
            lambda: root.read_text("dir/file"),
            lambda: root.read_text("dir/../dir/file"),
            lambda: root.stat("dir/file").st_size,
            lambda: any(entry.name == "more" for entry in root.walk()),
            lambda: b"".join({entry.read_bytes(99) for entry in root.walk("dir")}),
        )
    assert seen <= {"inside", len("inside"), False, b"inside"}


@pytest.mark.parametrize("target", ["outside", "top/.git", "top/read-only"])
def test_changes_never_land_on_the_target(make_root, other_device, build, snapshot, target):
    base = other_device
    build(base, {"top/dir/file": "", "top/swap": f"-> $/{target}", f"{target}/file": "kept", f"{target}/tree/a": ""})
    root = make_root(write=[base / "top"], read=[base / target] if "read-only" in target else [])
    before = snapshot(base / target, modes=True)
    with swapping(base / "top/dir", base / "top/swap"):
        race(
            lambda: root.write_text("dir/file", "changed"),
            lambda: root.chmod("dir/file", 0o700),
            lambda: root.copy("dir/file", "dir/copy"),
            lambda: root.rename("dir/file", "dir/moved"),
            lambda: root.remove("dir/moved"),
            lambda: root.remove("dir/copy"),
            lambda: root.mkdir("dir/tree/b/c", parents=True),
            lambda: root.remove("dir/tree", recursive=True),
        )
    assert snapshot(base / target, modes=True) == before


def test_a_deep_walk_does_not_climb_out_of_a_directory_that_was_moved_away(root, tmp_path, top, build):
    build(tmp_path, {"top/a/" + "d/" * 20 + "end": "", "top/z/inside": "", "outside/z/secret": ""})
    names = []
    with pytest.raises(OSError, match="Stale"):
        for entry in root.walk():
            names.append(entry.name)
            if entry.name == "end":
                (top / "a").rename(tmp_path / "outside/a")
    assert "secret" not in names
