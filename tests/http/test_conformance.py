"""The scenarios of the MCP conformance suite that apply to any server. The others need its fixture tools."""

import re
import socket
import subprocess
import threading
from contextlib import suppress

import pytest

import loopback
import peers
from wire import script

pytestmark = pytest.mark.peers

SCENARIOS = """server-initialize ping tools-list resources-list prompts-list server-sse-multiple-streams
dns-rebinding-protection"""


def forward(client, server):
    """The suite cannot send a token. This adds that header to each request, and changes nothing else."""

    def replies():
        with suppress(OSError):
            while data := upstream.recv(1 << 16):
                client.sendall(data)
            client.shutdown(socket.SHUT_WR)

    with socket.create_connection(("127.0.0.1", server.port)) as upstream, client.makefile("rb") as requests:
        threading.Thread(target=replies, daemon=True).start()
        while head := requests.readline():
            head += f"Authorization: Bearer {server.token}\r\n".encode()
            while (line := requests.readline()).strip():
                head += line
            length = re.search(rb"(?im)^content-length: *(\d+)", head)
            upstream.sendall(head + line + requests.read(int(length[1]) if length else 0))
        upstream.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def suite(serve, tmp_path_factory):
    try:
        command = peers.conformance()
    except peers.Unavailable as error:
        pytest.skip(str(error))
    top = tmp_path_factory.mktemp("conformance")
    with loopback.tcp(lambda client: forward(client, server)) as proxy:
        (top / "policy.toml").write_text(f'version = 1\n[http]\nnames = ["{proxy.host}"]\norigins = ["{proxy.url}"]')
        with serve(script("safemcp-filesystem"), top, "--policy", top / "policy.toml") as server:
            yield [*command, "server", "--url", f"{proxy.url}/mcp"]


@pytest.mark.parametrize("scenario", SCENARIOS.split())
def test_scenario(suite, scenario, tmp_path):
    done = subprocess.run([*suite, "--scenario", scenario], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"Passed: ([1-9]\d*)/\1, 0 failed, 0 warnings", done.stdout), done.stdout
