"""Where no rule applies, a brokered call gives what the kernel gives: the same result, errno and tree."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from safemcp.core.linux import landlock

from .snapshots import snapshot

pytestmark = pytest.mark.also_as_root

PROGRAM = Path(__file__).with_name("random_operations.py")


@pytest.mark.parametrize(
    ("deny", "first", "seeds"),
    [
        pytest.param([], 0, 8, id="writes"),
        pytest.param([".env"], 8, 8, id="reads too", marks=pytest.mark.slow),
        pytest.param([], 100, 150, id="writes, at length", marks=pytest.mark.slow),
        pytest.param([".env"], 300, 150, id="reads too, at length", marks=pytest.mark.slow),
    ],
)
def test_random_operations(make, work, tmp_path, deny, first, seeds):
    command = [sys.executable, "-S", "-", str(first), str(seeds), "200", str(landlock.probe().abi)]
    (reference := tmp_path / "reference").mkdir()
    expected = subprocess.run(command, input=PROGRAM.read_bytes(), cwd=reference, capture_output=True, check=True)
    sandbox = make(deny=deny, options={"max_output": 64 << 20}).sandbox
    result = sandbox.run(command, stdin=PROGRAM.read_bytes())
    assert (result.stderr, result.denials) == (b"", ())

    kernel, broker = expected.stdout.splitlines(), result.stdout.splitlines()
    assert [pair for pair in zip(kernel, broker, strict=True) if pair[0] != pair[1]][:8] == []
    failed = sum(re.search(rb" E[A-Z]+$", line) is not None for line in kernel)
    assert 0.2 < failed / len(kernel) < 0.85, "too few of the calls succeed, or too few fail, to show much"
    assert snapshot(work) == snapshot(reference)
    subprocess.run(["chmod", "-R", "u+rwx", work, reference], check=True)
    assert snapshot(work) == snapshot(reference)
