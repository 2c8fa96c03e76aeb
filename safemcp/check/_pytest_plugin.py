"""The `safemcp_check` fixture. Every pytest run loads this file, so it imports next to nothing."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence

import pytest


@pytest.fixture
def safemcp_check() -> Callable[..., str]:
    """`safemcp_check(profile, command, baseline=None, only=(), flags=())` returns the report, or fails with it."""

    def check(
        profile: str | os.PathLike[str],
        command: Sequence[object],
        baseline: object = None,
        only: Sequence[str] = (),
        flags: Sequence[str] = (),
    ) -> str:
        __tracebackhide__ = True
        if any(isinstance(words, str) for words in (command, only, flags)):
            raise TypeError("command, only and flags are lists of words, not strings")
        options: list[object] = ["--profile", profile]
        if baseline:
            options += ["--baseline", baseline]
        options += [f"--only={glob}" for glob in only]
        options += flags
        words = [sys.executable, "-m", "safemcp", "check", *options, "--", *command]
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
        if done.returncode:
            pytest.fail(done.stdout + done.stderr, pytrace=False)
        return done.stdout

    return check
