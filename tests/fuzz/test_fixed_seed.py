"""Each fuzz target, for a fixed seed and count of runs. docs/fuzzing.md says how to run them for longer."""

import importlib.util
import subprocess
import sys

import pytest

from fuzz import run


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="needs atheris: pip install -e '.[fuzz]'")
@pytest.mark.parametrize("target", run.TARGETS)
def test_target(target):
    done = subprocess.run([sys.executable, run.__file__, "--quick", target], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
