"""Repositories and servers for the git tests. Nothing here reads the settings of whoever runs them."""

import os
import subprocess
from pathlib import Path

import pytest

import peers
from wire import Wire, script


class Tree:
    """A repository, and the real git for arranging and inspecting it."""

    def __init__(self, path, env):
        self.path, self.env = Path(path), env

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    def __truediv__(self, name):
        return self.path / name

    def git(self, *args, check=True, stdin=b""):
        done = subprocess.run(["git", *args], cwd=self.path, env=self.env, input=stdin, capture_output=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.decode(errors="backslashreplace").removesuffix("\n")

    def write(self, name, content, mode=None):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if mode:
            path.chmod(mode)
        return path

    def commit(self, message="change", files=None):
        """Write `files`, commit everything, and give the commit's id."""
        for name, content in (files or {}).items():
            self.write(name, content)
        self.git("add", "-A")
        self.git("commit", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")


@pytest.fixture(scope="session")
def git_env(tmp_path_factory):
    """An environment whose HOME has an identity, and nothing else."""
    home = tmp_path_factory.mktemp("home")
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n[init]\ndefaultBranch = main\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "XDG_", "EMAIL"))}
    return env | {"HOME": str(home), "GIT_CONFIG_NOSYSTEM": "1"}


@pytest.fixture(scope="session")
def make_repo(tmp_path_factory, git_env):
    """`make_repo()` is an empty repository on main. With `files`, it has one commit of them."""

    def make(files=None, path=None):
        tree = Tree(path or tmp_path_factory.mktemp("repo"), git_env)
        tree.path.mkdir(parents=True, exist_ok=True)
        tree.git("init")
        if files:
            tree.commit("first", files)
        return tree

    return make


@pytest.fixture(scope="session")
def serve(git_env):
    """`with serve("-r", repo) as wire`. A repository made later inside a served one needs no new server."""

    def start(*args, env=None, **options):
        return Wire(script("safemcp-git"), *args, env=git_env | (env or {}), **options)

    return start


@pytest.fixture(scope="session")
def current_git():
    try:
        return peers.current_git()
    except peers.Unavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def with_current_git(current_git, git_env):
    """For the rest of the module, repositories and servers use that git."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(git_env, "PATH", f"{current_git}{os.pathsep}{git_env['PATH']}")
        yield


@pytest.fixture(scope="module", params=["installed git", pytest.param("current git", marks=pytest.mark.peers)])
def either_git(request, git_env):
    """Runs a test with each. Their complaints differ, and so does what they leave after a failure."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "current git":
            patch.setitem(git_env, "PATH", f"{request.getfixturevalue('current_git')}{os.pathsep}{git_env['PATH']}")
        yield
