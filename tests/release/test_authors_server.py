"""A server that was written for 0.1.0 starts wherever it did, and answers as it did."""

import os
import sys
from pathlib import Path

import pytest

import loopback
from safemcp.core.linux import landlock
from wire import Wire

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, Path(__file__).with_name("authors_server.py")]
# A thread that holds capabilities has always been refused.
PLAIN_USER = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


@pytest.mark.parametrize("obstacle", ["none", "seccomp", "thread"])
def test_tools_that_declare_connect(tmp_path, obstacle):
    flags = ["--without", "seccomp"] if obstacle == "seccomp" else []
    if obstacle == "thread" and "threads" not in landlock.probe().features:
        flags = ["--without", "landlock"]  # this kernel's could never bind another thread
    env = os.environ | {"THREAD": "1" if obstacle == "thread" else ""}
    with (
        loopback.web(lambda _: (200, {}, b"page")) as site,
        Wire(*PLAIN_USER, *COMMAND, "--write", tmp_path, "--allow-host", site.host, *flags, env=env) as wire,
    ):
        port = int(site.host.rpartition(":")[2])
        assert bool(wire.call("dial", port=port).get("isError")) == (obstacle != "none")
        assert ("no socket can be made by may_reach, dial." in wire.stderr) == (obstacle != "none")
        assert obstacle == "none" or site.connections == 0
        for tool in ("may_reach", "may_reach_alone"):
            assert wire.ok(tool, host=site.host) == "allowed"
            assert "Access denied" in wire.error(tool, host="other.test:443")
        assert wire.ok("fetch", url=site.url) == "page"
        assert wire.ok("echo") == "ran\n"


def test_results_gain_no_schema_that_they_would_have_to_fit(tmp_path):
    (work := tmp_path / "work").mkdir()
    argv = [*COMMAND, "--write", work, "--audit-log", tmp_path / "audit.jsonl"]
    with Wire(*argv) as wire:
        assert not [name for name in ("search", "save") if "outputSchema" in wire.tools()[name]]
        assert [wire.ok("search", word=word) for word in ("a", "")] == ['["a"]', "No matches"]
        assert wire.ok("save", text="four", operation_id="once") == "4"
    with Wire(*argv) as wire:
        assert "Status: committed" in wire.ok("save", text="four", operation_id="once")
