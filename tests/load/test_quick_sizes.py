"""Each load scenario at its quick size. docs/load.md says how to run them at full size."""

import subprocess
import sys

import pytest

from load import run


def marked(scenario):
    return pytest.param(scenario, marks=[pytest.mark.microvm] if "microvm" in scenario else [])


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("scenario", [marked(name) for name in run.SCENARIOS])
def test_scenario(scenario):
    # In a process of its own, because a scenario ends by killing every child.
    done = subprocess.run([sys.executable, run.__file__, "--quick", scenario], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
