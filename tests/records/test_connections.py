"""Every connection that a command makes is in the audit log first."""

import contextlib
import json

import pytest

import loopback
from waiting import eventually
from wire import Wire, script

pytestmark = pytest.mark.slow

columns = pytest.mark.parametrize("column", [[], ["--without", "namespaces"]], ids=["namespaces", "without"])


def connections(log, decision):
    entries = map(json.loads, log.read_text().splitlines())
    return sorted(e["resource"] for e in entries if (e.get("effect"), e.get("decision")) == ("connect", decision))


@columns
def test_each_of_many_connections_is_recorded_though_the_command_does_not_wait(tmp_path, column):
    (tmp_path / "work").mkdir()
    log, heard = tmp_path / "audit.jsonl", []
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(loopback.tcp(lambda stream: heard.append(stream.recv(9)))) for _ in range(40)]
        flags = [f"--allow-host={server.host}" for server in servers]
        with Wire(script("safemcp-shell"), tmp_path / "work", "--audit-log", log, *column, *flags) as shell:
            ports = " ".join(str(server.port) for server in servers)
            shell.ok("run_command", command=f"for port in {ports}; do echo x > /dev/tcp/127.0.0.1/$port; done")
            assert connections(log, "allow") == sorted(server.host for server in servers)
            assert eventually(lambda: len(heard) == 40)

            refused = sorted(f"n{number}.test:80" for number in range(150))
            result = shell.call("run_command", command="curl -s 'http://n[0-149].test/' > /dev/null")
            assert connections(log, "deny") == refused
            assert "More connections were refused" in result["structuredContent"]["denials"][-1]["message"]


@columns
def test_a_running_command_cannot_connect_once_the_log_is_gone(tmp_path, column):
    (tmp_path / "work").mkdir()
    log = tmp_path / "audit.jsonl"
    with loopback.web(lambda request: (200, {}, b"reached")) as web:
        flags = ["--audit-log", log, "--allow-host", web.host, *column]
        with Wire(script("safemcp-shell"), tmp_path / "work", *flags) as shell:
            job = shell.call("start_command", command=f"read go; curl -s {web.url}")["structuredContent"]
            log.unlink()
            shell.ok("send_input", **job, text="\n")
            answer = shell.ok("read_output", **job, wait=60)
        assert "audit log cannot be written" in answer and "reached" not in answer
        assert web.connections == 0
