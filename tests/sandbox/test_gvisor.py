"""What is particular to gVisor. The denial and ordinary-work suites run on it too, as a column."""

import os
import shutil
import subprocess

import pytest

from loopback import files
from safemcp import Commands, ConfinementError, Policy, Sandbox
from wire import Wire, script

pytestmark = [
    pytest.mark.also_as_root,
    pytest.mark.gvisor,
    pytest.mark.skipif(not shutil.which("runsc"), reason="needs runsc"),
]
GVISOR = Commands(runtime="gvisor")


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"commands": GVISOR, "without": ["namespaces"]}, "needs user namespaces"),
        ({"commands": Commands(runtime="gvisor", programs=["/bin/true"])}, "cannot limit which programs"),
    ],
)
def test_what_it_cannot_enforce_refuses_to_start(policy, message):
    with pytest.raises(ConfinementError, match=message):
        Sandbox(Policy(**policy))


def test_a_missing_or_broken_runsc_is_a_clear_error_and_nothing_runs(work, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    with pytest.raises(ConfinementError, match="apt install runsc"):
        Sandbox(Policy(write=[work], commands=GVISOR))
    (tmp_path / "bin/runsc").write_text("#!/bin/sh\necho 'ptrace is forbidden here' >&2; exit 1")
    (tmp_path / "bin/runsc").chmod(0o755)
    with pytest.raises(ConfinementError, match="ptrace is forbidden here"):
        Sandbox(Policy(write=[work], commands=GVISOR))


def test_only_an_allowed_host_is_reached(work, outside):
    with files(outside) as first, files(outside) as second:
        allowed, other = first.server_address[1], second.server_address[1]
        policy = Policy(write=[work], hosts=[f"127.0.0.1:{allowed}"], commands=GVISOR)
        fetch = "curl -fsS --noproxy {} http://127.0.0.1:{}/secret"
        with Sandbox(policy) as sandbox:
            for way in ("'*'", "''"):
                assert sandbox.run(["sh", "-c", fetch.format(way, allowed)]).stdout == b"canary"
                refused = sandbox.run(["sh", "-c", fetch.format(way, other)])
                assert (refused.stdout, refused.exit_code != 0) == (b"", True)
        assert [denial.target for denial in refused.denials] == [f"127.0.0.1:{other}"]
        assert subprocess.check_output(fetch.format("'*'", other), shell=True) == b"canary"


def test_the_shell_server_and_safemcp_run(work):
    with Wire(script("safemcp-shell"), work, "--runtime", "gvisor") as wire:
        assert "gVisor" in wire.call("run_command", command="dmesg")["structuredContent"]["stdout"]
    command = [script("safemcp"), "run", work, "--runtime", "gvisor", "--", "sh", "-c", "dmesg; cat; exit 7"]
    env = os.environ | {"XDG_CACHE_HOME": str(work.parent / "cache")}
    done = subprocess.run(command, input=b"piped", capture_output=True, env=env)
    assert (b"gVisor" in done.stdout, done.stdout[-5:], done.returncode) == (True, b"piped", 7)
