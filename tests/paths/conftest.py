import errno
import gc
import os
import tempfile
from pathlib import Path

import pytest

from safemcp import Policy, Root
from safemcp.core.fs import anchors


@pytest.fixture(autouse=True)
def no_descriptor_leaks():
    before = set(os.listdir("/proc/self/fd"))
    yield
    if len(os.listdir("/proc/self/fd")) > len(before):
        gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= len(before)


@pytest.fixture(params=["openat2", "walk"])
def resolver(request):
    return request.param


@pytest.fixture
def make_root(resolver, monkeypatch):
    """Makes Roots on the resolver under test. An errno's name stands for an openat2 that always fails so."""
    if resolver.startswith("E"):
        monkeypatch.setattr(anchors, "opener_beneath", lambda flags: lambda directory, path: -getattr(errno, resolver))
    roots = []

    def make(**policy):
        roots.append(Root(Policy(**policy, without=["openat2"] if resolver == "walk" else [])))
        return roots[-1]

    yield make
    for root in roots:
        root.close()


@pytest.fixture
def top(tmp_path):
    (tmp_path / "top").mkdir()
    return tmp_path / "top"


@pytest.fixture
def root(make_root, top):
    return make_root(write=[top])


@pytest.fixture
def other_device(top):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        assert os.stat(path).st_dev != top.stat().st_dev
        yield Path(path).resolve()


@pytest.fixture
def build():
    """Makes a tree from {path: content}. Content "-> x" is a link, and None a directory."""

    def build(base, tree):
        for name, content in tree.items():
            path = base / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.mkdir()
            elif content.startswith("-> "):
                path.symlink_to(content[3:].replace("$", str(base)))
            else:
                path.write_text(content)

    return build


@pytest.fixture
def snapshot():
    """The inverse of `build`; with `modes`, each entry has its mode too."""

    def snapshot(base, modes=False):
        tree = {}
        for path in base.rglob("*"):
            if path.is_symlink():
                content = "-> " + os.readlink(path).replace(str(base), "$")
            else:
                content = path.read_text() if path.is_file() else None
            tree[str(path.relative_to(base))] = (content, path.lstat().st_mode) if modes else content
        return tree

    return snapshot
