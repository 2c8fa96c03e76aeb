"""Where a sysctl forbids namespaces, commands are still confined, and the reason names that sysctl."""

import json
import subprocess
import sys

import pytest

from this_kernel import user_namespaces_are_allowed

SANDBOXES = """
import json, sys
from safemcp import Policy, Sandbox
with Sandbox(Policy(write=["."])) as sandbox:
    output = sandbox.run(["sh", "-c", "echo x > made; echo x > .bashrc; cat ../outside/secret"]).stdout.decode()
    layers = [sandbox.namespaces, sandbox.broker]
with Sandbox(Policy(write=["."], without=["broker"])) as sandbox:
    print(json.dumps([layers, output, " ".join(sandbox.warnings)]))
"""


def with_limit(kind, limit):
    """Runs a program in a user namespace of its own, where alone the limit applies."""
    script = f'echo {limit} > /proc/sys/user/max_{kind}_namespaces && exec "$@"'
    return ["unshare", "--map-root-user", "sh", "-c", script, "sh"]


def run_sandboxes(wrapper, work):
    done = subprocess.run([*wrapper, sys.executable, "-c", SANDBOXES], cwd=work, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_without_user_namespaces_commands_are_confined_and_the_cause_is_given(work, outside):
    wrapper = with_limit("user", 0) if user_namespaces_are_allowed() else []
    layers, output, warnings = run_sandboxes(wrapper, work)
    assert (layers, output, [path.name for path in work.iterdir()]) == ([False, True], "", ["made"])
    assert "the sysctl user.max_user_namespaces is 0, which forbids them; root can raise it" in warnings


@pytest.mark.slow
@pytest.mark.user_namespaces
@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        (with_limit("net", 0), "user.max_net_namespaces is 0"),
        ([*with_limit("user", 1), "unshare", "--map-root-user"], "allows no more of them"),
    ],
    ids=["another kind", "used up"],
)
def test_other_limits_are_told_apart(work, wrapper, cause):
    assert cause in run_sandboxes(wrapper, work)[2]
