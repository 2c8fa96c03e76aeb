import json
import os
import shutil
import subprocess
import sys

import pytest

from safemcp import __version__
from safemcp.core.linux import landlock

pytestmark = pytest.mark.also_as_root

# A real filter plays a host that lacks one system call, and those that gVisor needs.
HOST_WITHOUT = """
import sys
from safemcp.cli import main
from safemcp.core.linux import privileges, seccomp
from safemcp.core.confine import allowlists as s
added = "openat2 unshare mount prlimit64 clone open_tree mount_setattr socket ioctl"
rules = (*(rule for rule in s.BASE if rule.name not in added.split()), *s.calls(added))
bpf = seccomp.build([rule for rule in rules if rule.name != sys.argv[1]])
privileges.forbid_new_privileges()
seccomp.load(bpf)
sys.exit(main(["doctor", "--json"]))
"""


def python(*args, cap=""):
    env = {**os.environ, landlock.CAP_VARIABLE: cap, "COLUMNS": "200"}
    return subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)


def missing(done):
    return {layer["name"] for layer in json.loads(done.stdout)["layers"] if not layer["available"]}


@pytest.fixture(scope="module")
def here():
    return python("-m", "safemcp", "doctor", "--json")


def test_json_describes_this_host(here):
    result, support = json.loads(here.stdout), landlock.probe()
    assert (here.returncode, result["ok"], result["landlock_abi"]) == (0, True, support.abi)
    assert missing(here) - {"namespaces", "gvisor", "microvm", "microvm.kvm"} == {
        f"landlock.{name}" for name in set(landlock.FEATURES) - support.features
    }
    assert ("gvisor" in missing(here)) == (not shutil.which("runsc") or "namespaces" in missing(here))
    assert os.access("/dev/kvm", os.R_OK | os.W_OK) or "microvm.kvm" in missing(here)
    assert shutil.which("qemu-system-x86_64") or "microvm" in missing(here)
    assert all(layer["cost"] and layer["remedy"] for layer in result["layers"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "layer", "status"),
    [
        ("openat2", "openat2", 0),
        ("mount", "namespaces", 0),
        ("seccomp", "seccomp", 1),
        ("landlock_restrict_self", "landlock", 1),
    ],
)
def test_a_layer_is_found_missing_by_trying_it(here, call, layer, status):
    done = python("-c", HOST_WITHOUT, call)
    expected = {layer, "gvisor"} | missing(here) & {"namespaces", "microvm"}
    expected |= {"broker"} if call == "seccomp" else set()
    assert {name for name in missing(done) if "." not in name} == expected
    assert done.returncode == status


@pytest.mark.slow
def test_the_table_gives_cost_and_remedy():
    done = python("-m", "safemcp", "doctor", cap="0")
    assert done.returncode == 1
    for text in ("MISSING", "Cost: Servers refuse to start", f"Fix: Unset {landlock.CAP_VARIABLE}"):
        assert text in done.stdout


def test_our_errors_have_no_traceback():
    done = python("-m", "safemcp", "doctor", cap="many")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"safemcp doctor: {landlock.CAP_VARIABLE} is 'many'")


def test_version_and_usage_without_the_sdk():
    done = python("-X", "importtime", "-m", "safemcp", "--version")
    assert done.stdout == f"safemcp {__version__}\n"
    assert "pydantic" not in done.stderr
    for args in ((), ("docter",)):
        done = python("-m", "safemcp", *args)
        assert (done.returncode, done.stderr[:6]) == (2, "usage:")


def test_missing_namespaces_say_what_commands_lose():
    layers = json.loads(python("-c", HOST_WITHOUT, "mount").stdout)["layers"]
    cost = next(layer["cost"] for layer in layers if layer["name"] == "namespaces" and not layer["available"])
    for loss in ("UDP", "/dev/shm", "process ids"):
        assert loss in cost
