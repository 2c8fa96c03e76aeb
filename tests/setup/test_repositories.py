"""Part of a repository, a linked worktree, and hooks."""

import os
import re
import shlex

import pytest

import peers

pytestmark = pytest.mark.slow
COMMIT = "date +%N > file && git add file && git commit -qm change"


@pytest.fixture(autouse=True)
def repository(user):
    user.write(".gitconfig", "[user]\nname = Zoe\nemail = zoe@example.org\n")
    user.outside(f"git init -q; mkdir part; {COMMIT}; git worktree add -q ../linked")


@pytest.mark.parametrize("name", ["app/part", "linked", "app/module"])
def test_the_flag_that_a_denial_names_makes_git_work(user, column, name):
    grant = user.home / "code" / name
    if name == "app/module":
        user.outside("git -c protocol.file.allow=always submodule add -q $PWD module")
    with user.serve(*column, grant=grant) as server:
        advice = server.advice("git status")
    write, read = map(shlex.split, re.search(r"can add (.*), or (.*) only to look", advice).groups())
    with user.serve(*column, *read, grant=grant) as server:
        assert server.out("git status -s; git log --format=%s") == "change"
    with user.serve(*column, *write, grant=grant) as server:
        assert server.out(f"{COMMIT} && git rev-list --count HEAD") == "2"


@pytest.mark.parametrize("directory", [".git/hooks", ".githooks", ".husky/_"])
def test_hooks_run_confined(user, column, directory):
    escaped = user.top / "escaped"
    user.write(f"code/app/{directory}/pre-commit", f"#!/bin/sh\ntouch ran {escaped}\ntest ! -e veto\n", 0o755)
    user.outside(f"git config core.hooksPath {directory}; {COMMIT}; rm ran {escaped}")
    with user.serve(*column) as server:
        assert server.out(f"{COMMIT} && ls ran") == "ran"
        assert server.run(f"touch veto; {COMMIT}")["exit_code"]
    assert not escaped.exists() and user.outside("git rev-list --count HEAD") == "3"


BACKEND = """
import zipfile
def build_wheel(directory, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(f"{directory}/hook-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("hook.py", "import sys; print('in', sys.prefix)")
        wheel.writestr("hook-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: hook\\nVersion: 1\\n")
        wheel.writestr("hook-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr("hook-1.dist-info/RECORD", "")
    return "hook-1-py3-none-any.whl"
"""
HOOKS = """
repos:
- repo: local
  hooks: [{id: plain, name: plain, language: system, entry: "sh -c 'test ! -e veto'"}]
- repo: %s
  rev: v1
  hooks: [{id: python, verbose: true}]
"""


@pytest.mark.peers
def test_pre_commit_builds_its_environment_and_runs(user, column):
    (program,) = peers.pypi("pre-commit", "4.7.0", "pre-commit")
    user.on_path(os.path.dirname(program))
    user.env["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
    hooks = user.write("hooks/backend.py", BACKEND).parent
    user.write("hooks/pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]')
    user.write("hooks/.pre-commit-hooks.yaml", "- {id: python, name: python, language: python, entry: python -m hook}")
    user.write("code/app/.pre-commit-config.yaml", HOOKS % hooks)
    user.outside(f"(cd {hooks}; git init -q; git add .; git commit -qm a; git tag v1); git add .; pre-commit install")
    with user.serve(*column, "--read-only", hooks, "--env", "VIRTUALENV_NO_PERIODIC_UPDATE=1") as server:
        result = server.run(COMMIT)
        assert (result["exit_code"], result["denials"]) == (0, []), result
        assert f"in {server.out('echo $HOME')}/.cache/pre-commit/" in result["stderr"]
        # With a change that is not staged, pre-commit sets that aside and puts it back.
        assert (
            "Failed" in server.run("touch veto; echo a > file; git add file; echo b > file; git commit -m b")["stderr"]
        )
    assert (user.project / "file").read_text() == "b\n"


def test_a_worktree_outside_the_grants_is_not_pruned(user, column):
    user.outside("cd ../linked; touch staged; git add staged")
    with user.serve(*column) as server:
        server.out("git worktree add -q $TMPDIR/mine && git worktree remove $TMPDIR/mine")
        server.out("git worktree add -q inside && rm -r inside")
        denials = server.run("git worktree prune")["denials"]
        assert "namespaces" in column or "may be in use" in str(denials)  # without them, git sees that it exists
        server.out("git gc -q")
    assert os.listdir(user.project / ".git/worktrees") == ["linked"]
    assert user.outside("git -C ../linked status --short") == "A  staged"
    user.outside("rm -r ../linked; git worktree prune")
    assert not (user.project / ".git/worktrees/linked").exists()
