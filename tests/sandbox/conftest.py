import contextlib
import os
import shutil
import sys
from dataclasses import replace
from typing import NamedTuple

import pytest

from safemcp import Policy, Sandbox


class Column(NamedTuple):
    without: tuple = ()
    abi: str = ""
    runtime: str = "native"


# Both columns, on this kernel and on one from before Landlock had scopes or judged truncation. In "plain-resident" the
# supervisor starts commands from a thread, as it does for git.
COLUMNS = {
    "namespaces": Column(),
    "plain": Column(["namespaces"]),
    "namespaces-abi2": Column(abi="2"),
    "plain-abi2": Column(["namespaces"], abi="2"),
    "plain-resident": Column(["namespaces"]),
    "namespaces-no-broker": Column(["broker"]),
    "plain-no-broker": Column(["namespaces", "broker"]),
    "gvisor": Column(runtime="gvisor"),
}
PROGRAMS = ["/usr/bin", "/usr/lib", *(f"{prefix}/bin" for prefix in (sys.prefix, sys.base_prefix))]


@pytest.fixture(autouse=True)
def _our_python_on_path(monkeypatch):
    """Or it could not start in a sandbox, and a denial test would pass for the wrong reason."""
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/secret").write_text("canary")
    return tmp_path / "outside"


class Shell:
    def __init__(self, sandbox):
        self.sandbox = sandbox

    def __call__(self, script, **options):
        return self.sandbox.run(["bash", "-c", script], **options)

    def refuses(self, script, **options):
        """gVisor reports success for a change of metadata that the host refused. The caller checks that it was."""
        result = self(script, **options)
        metadata = any(word in script for word in ("chmod", "chgrp", "touch -c", "truncate", "O_TRUNC", "setxattr"))
        return (result.exit_code != 0 or (metadata and self.sandbox.policy.commands.runtime == "gvisor")) and not any(
            denial.kind == "protected" for denial in result.denials
        )

    def ok(self, script, **options):
        result = self(f"set -eo pipefail\n{script}", **options)
        assert result.exit_code == 0, result.stdout.decode() + result.stderr.decode()
        return result.stdout.decode().strip()


@pytest.fixture(params=COLUMNS)
def column(request):
    """Narrow a test with `@pytest.mark.parametrize("column", [...], indirect=True)`."""
    return request.param


@pytest.fixture
def make(column, work, monkeypatch):
    """Makes a shell in a sandbox that may write to `work`."""
    without, abi, runtime = COLUMNS[column]
    monkeypatch.setenv("SAFEMCP_MAX_LANDLOCK_ABI", abi)
    descriptors = len(os.listdir("/proc/self/fd"))
    with contextlib.ExitStack() as stack:

        def make(*, options=None, **policy):
            policy = Policy(**{"write": [work], "without": without} | policy)
            if runtime == "gvisor" and not shutil.which("runsc"):
                pytest.skip("needs runsc")
            if runtime != "native":
                policy = replace(policy, commands=replace(policy.commands, runtime=runtime))
            if column == "plain-resident":
                programs = policy.commands.programs or [*PROGRAMS, str(work)]
                policy = replace(policy, commands=replace(policy.commands, programs=programs, max_memory=None))
            sandbox = stack.enter_context(Sandbox(policy, **options or {}))
            assert sandbox.namespaces == ("namespaces" not in without), sandbox.warnings
            assert sandbox.broker == ("broker" not in without and runtime == "native"), sandbox.warnings
            return Shell(sandbox)

        yield make
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.fixture
def sh(make):
    return make()
