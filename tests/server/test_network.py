"""What a server does with the upstream proxy and with published ports."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import loopback
from wire import Wire, script

pytestmark = pytest.mark.slow

NEEDY = [sys.executable, str(Path(__file__).with_name("needy_server.py")), "a.test,b.test,c.test"]


def test_a_servers_own_clients_go_through_the_operators_proxy(tmp_path):
    with loopback.web(lambda request: (200, {}, request.path.encode())) as company:
        env = os.environ | {"http_proxy": f"me:hunter2@{company.host}", "https_proxy": "socks5://me:hunter2@p.test"}
        with Wire(*NEEDY, tmp_path, "--allow-host", "a.test", "--allow-host", "b.test", env=env) as wire:
            for tool in ("fetch", "fetch_async"):
                assert wire.ok(tool, url="http://a.test/page") == "http://a.test/page"
            assert wire.ok("caller", code="result = http.get('http://b.test/').text") == "http://b.test/"
            assert "--allow-host" in wire.error("fetch", url="http://c.test/")
            assert "https_proxy is ignored" in wire.stderr and "hunter2" not in wire.stderr
    assert [request.headers["Proxy-Authorization"] for request in company.seen] == ["Basic bWU6aHVudGVyMg=="] * 3


def test_several_principals_cannot_publish(tmp_path):
    (file := tmp_path / "policy.toml").write_text("version = 1\n[principals.a]\n[principals.b]\n")
    argv = [script("safemcp-shell"), "--policy", file, "--http", "0", "--publish", "3000"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "several principals" in done.stderr


def test_of_several_sandboxes_one_publishes(tmp_path):
    (tmp_path / "work").mkdir()
    rule = '{deny = ["write"], tools = ["start_command"]}'
    (file := tmp_path / "policy.toml").write_text(f'version = 1\nwrite = ["work"]\nrules = [{rule}]\n')
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Wire(script("safemcp-shell"), "--policy", file, "--publish", port) as wire:
        assert "hello" in wire.ok("run_command", command="echo hello")
        assert "--publish reaches only that of run_command" in wire.stderr
