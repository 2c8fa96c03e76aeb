"""Confinement cannot be undone, so each scenario runs in a fresh interpreter."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from safemcp.core.linux import landlock

PRELUDE = f"""
HERE = {os.path.dirname(__file__)!r}
import errno, json, os, sys
from safemcp import ConfinementError, Policy, confine

def outcome(act):
    try:
        act()
    except ConfinementError as error:
        return error.code
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"

def answer(value):
    print(json.dumps(value))
"""


def pytest_generate_tests(metafunc):
    if "abi" in metafunc.fixturenames:
        newest = landlock.probe().abi
        older = [pytest.param(abi, marks=pytest.mark.slow) for abi in range(1, newest)]
        metafunc.parametrize("abi", [*older, newest])


@pytest.fixture
def python(tmp_path):
    """Runs Python in `tmp_path`, which has the directories rw, ro and out, and returns the JSON that it prints."""
    for name in ("rw", "ro", "out"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)

    def run(code=None, *, args=(), abi="", env=None):
        program = ["-c", PRELUDE + textwrap.dedent(code)] if code else []
        environment = {**os.environ, landlock.CAP_VARIABLE: str(abi), **(env or {})}
        command = [sys.executable, *program, *map(str, args)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
