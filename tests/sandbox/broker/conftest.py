import os
import subprocess

import pytest

IDENTITY = {f"GIT_{who}_{what}": "a@example.com" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


@pytest.fixture(params=["namespaces", "plain"])
def column(request):
    return request.param


@pytest.fixture
def host(work):
    """Runs a script in `work`, unconfined, as the user would."""

    def run(script, *, cwd=work, check=True):
        env = os.environ | IDENTITY | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        done = subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=cwd, env=env, capture_output=True)
        assert not (check and done.returncode), (done.stdout + done.stderr).decode()
        return done.stdout.decode().strip()

    return run


@pytest.fixture
def repository(host):
    host("git init -q -b main; git config user.name a; git config user.email a@example.com")
    host("echo one > a; git add a; git commit -qm one")
