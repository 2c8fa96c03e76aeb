import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from wire import script

pytestmark = pytest.mark.slow


def test_two_tenants(serve, tmp_path):
    example = shutil.copytree(Path(__file__).parents[2] / "examples/two_tenants", tmp_path / "example")
    with serve(script("safemcp-filesystem"), "--policy", example / "policy.toml") as server:
        command = [sys.executable, example / "client.py", server.url]
        env = os.environ | {"no_proxy": "127.0.0.1"}
        lines = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert lines[:2] == ["alice reads notes.txt: Alice's plans.", "bob reads notes.txt: Bob's plans."]
    assert lines[2].startswith("bob reads ../alice/notes.txt: Access denied")
    assert lines[3].startswith("bob writes notes.txt: Access denied")
    assert (example / "bob/notes.txt").read_text() == "Bob's plans.\n"
