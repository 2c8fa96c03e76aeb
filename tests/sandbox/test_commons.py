"""A second launcher, with a wider policy, beside the first."""

import os
import socket
import sys

import pytest

from safemcp import Commands, Policy
from safemcp.core.fs.anchors import Anchors
from safemcp.core.fs.resolver import Resolver
from safemcp.core.sandbox.client import LauncherClient
from safemcp.core.sandbox.commons import Commons
from safemcp.core.sandbox.sandbox import ScopedSandbox
from safemcp.core.scope import Scope
from waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.also_as_root]

SERVE = (
    "import socket, sys; s = socket.create_server(('', int(sys.argv[1]))); print(flush=True); s.accept()[0].send(b'hi')"
)


@pytest.mark.parametrize("without", [[], ["namespaces"]])
def test_they_share_a_loopback_and_private_directories_but_not_grants(work, outside, without, request):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def start(commons, *write):
        scope = Scope.of(Policy(write=write, without=without, commands=Commands(publish=[port])))
        launcher, anchors = LauncherClient(scope, commons=commons), Anchors(scope.rules)
        request.addfinalizer(launcher.close)
        request.addfinalizer(anchors.close)
        return launcher, ScopedSandbox(launcher, Resolver(anchors, scope), 1000)

    with Commons() as commons:
        _, first = start(commons, work)
        later, second = start(commons, work, outside)
    assert [each.run(["cat", outside / "secret"]).stdout for each in (first, second)] == [b"", b"canary"]
    second.run(["sh", "-c", "echo a >$HOME/a; echo b >$TMPDIR/b"])

    job = first.start([sys.executable, "-c", SERVE, "80"])
    eventually(lambda: job.read().stdout)
    assert second.run(["bash", "-c", "cat </dev/tcp/127.0.0.1/80"]).stdout == b"hi"
    job = second.start([sys.executable, "-c", SERVE, str(port)])
    eventually(lambda: job.read().stdout)
    with socket.create_connection(("127.0.0.1", port)) as browser:
        assert browser.recv(9) == b"hi"

    later.close()
    assert first.run(["sh", "-c", "cat $HOME/a $TMPDIR/b"]).stdout == b"a\nb\n"
    assert os.listdir(work) == []
