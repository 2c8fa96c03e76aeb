import os
import stat
import subprocess

import pytest

from wire import Wire, script


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "state"


@pytest.fixture
def journal(state_home):
    return state_home / "safemcp/undo/default"


@pytest.fixture
def work(tmp_path):
    top = tmp_path / "work"
    (top / "src/empty").mkdir(parents=True)
    (top / "src/main.py").write_text("print(1)\n")
    (top / "src/main.py").chmod(0o751)
    (top / "src/link").symlink_to("main.py")
    (top / "notes.txt").write_text("one\n")
    return top


@pytest.fixture
def files(work):
    with Wire(script("safemcp-filesystem"), work, "--undo") as server:
        yield server


def _picture(top):
    """All that undo promises about a tree, found without any of its code."""
    found, first_names = {}, {}
    for path in sorted(top.rglob("*")):
        status, name = path.lstat(), str(path.relative_to(top))
        if ".git" in name.split("/"):
            continue
        found[name] = (stat.filemode(status.st_mode), status.st_uid)
        if stat.S_ISLNK(status.st_mode):
            found[name] += (os.readlink(path),)
        elif stat.S_ISREG(status.st_mode):
            found[name] += (path.read_bytes(), status.st_mtime_ns, first_names.setdefault(status.st_ino, name))
    return found


@pytest.fixture(scope="session")
def picture():
    return _picture


@pytest.fixture(scope="session")
def terminal():
    def run(*arguments):
        return subprocess.run([script("safemcp"), *map(str, arguments)], capture_output=True, text=True, input="")

    return run
