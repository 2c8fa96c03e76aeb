"""The proxy as a process: what it holds, what it gives up, and what it asks the kernel."""

import errno
import functools
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import loopback
from proxy_harness import Proxy, client_hello, connect
from safemcp import PolicyError
from safemcp.core.egress.proxy import run_proxy, start_proxy
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.helper import start_helper
from safemcp.core.process.messages import Serve
from waiting import eventually

pytestmark = pytest.mark.also_as_root


def python(source, *args, under=()):
    done = subprocess.run([*under, sys.executable, "-c", source, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_bad_pattern_starts_nothing():
    with pytest.raises(PolicyError):
        start_proxy(["*"])


def test_a_commands_sockets_are_closed_when_it_ends_and_no_others(capfd):
    with loopback.tcp(loopback.echo) as server:
        process = start_proxy([server.host])
        channel = process.channel

        def command():
            events, far = Channel.pair()
            with far, socket.create_server(("127.0.0.1", 0)) as listener:
                given, target = Descriptor(listener.fileno()), ("127.0.0.1", server.port)
                channel.send(Serve(given, True, target, (server.host,), Descriptor(far.fileno()), report=False))
                stream = socket.create_connection(listener.getsockname(), 30)
            assert echoes(stream)
            return events, stream

        def echoes(stream):
            return stream.send(b"x") and stream.recv(1) == b"x"

        def held():
            # The proxy is not dumpable, so only root may list its descriptors. From Linux 6.2 anyone can count them.
            return os.stat(path).st_size or len(os.listdir(path))

        path = f"/proc/{process.pid}/fd"
        events, stream = command()
        with channel, events, stream:
            before = held()
            others = [command() for _ in range(20)]
            assert held() > before
            for their_events, _ in others:
                their_events.close()
            for _, their_stream in others:
                with their_stream, pytest.raises(ConnectionResetError):
                    their_stream.recv(1)
            eventually(lambda: held() == before)
            assert echoes(stream)
            status = Path(f"/proc/{process.pid}/status").read_text()
        assert process.wait(30) == 0
    assert all(line in status for line in ("NoNewPrivs:\t1", "Seccomp:\t2", f"CapPrm:\t{0:016}"))
    assert capfd.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize("forked", [False, True])
def test_once_restricted_it_answers_names_and_reads_hellos(forked, capfd):
    with ExitStack() as stack:
        server, other = (stack.enter_context(loopback.tcp(loopback.echo)) for _ in range(2))
        patterns = (f"app.localhost:{server.port}", server.host, "a.test")
        process = start_helper(functools.partial(run_proxy, patterns)) if forked else start_proxy(patterns)
        proxy = Proxy(stack, patterns, process=process)
        assert (proxy.look_up("a.test"), proxy.look_up("b.test")) == (["198.19.128.1"], "NXDOMAIN")
        assert proxy.dial("127.0.0.1", other.port)[1] == errno.ECONNREFUSED
        good = client_hello("app.localhost")
        for data, echoed in ((good, good), (good.replace(b"app.", b"\xffpp."), b"")):
            reply = proxy.ask(connect(patterns[0]) + data.decode("latin-1"))
            assert reply.partition(b"\r\n\r\n")[2] == echoed
        assert [target for _, target, _ in proxy.denials()] == ["b.test", other.host, patterns[0]]
    assert capfd.readouterr().err == ""


ACTS = """
import asyncio, socket, subprocess, sys
from safemcp.core.egress import gate, restriction
from safemcp.core.policy.hosts import canonical_host
if sys.argv[2] == "restricted":
    restriction.restrict_self()
for name, act in {
    "read": lambda: open(sys.argv[1] + "/secret").read(),
    "write": lambda: open(sys.argv[1] + "/" + sys.argv[2], "w"),
    "exec": lambda: subprocess.run(["true"]),
    "listen": lambda: socket.create_server(("127.0.0.1", 0)),
    "hosts-file": lambda: asyncio.run(gate.system_resolver("localhost")),
    "idna": lambda: canonical_host("b\\xfccher.test"),
    "routes": lambda: gate.is_own("127.0.0.1"),
}.items():
    try:
        act()
        print(name)
    except PermissionError:
        pass
"""


def test_it_keeps_only_what_resolving_needs(tmp_path):
    (tmp_path / "secret").write_text("x")
    needed = ["hosts-file", "idna", "routes"]
    assert python(ACTS, tmp_path, "free") == ["read", "write", "exec", "listen", *needed]
    assert python(ACTS, tmp_path, "restricted") == needed
    assert sorted(os.listdir(tmp_path)) == ["free", "secret"]


# In a new, empty network namespace, where no packet can leave: 1.2.3.4 is made ours, and 1.2.3.5 is merely routed.
OWN_ADDRESS = """
import asyncio, fcntl, socket, struct
from safemcp import Policy
from safemcp.core.confine.isolation import without_own_addresses
from safemcp.core.egress.gate import Failure, Gate
from safemcp.core.linux.routes import is_own
from safemcp.core.egress.reports import Reporter
from safemcp.core.policy.hosts import Hosts

with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
    fcntl.ioctl(kernel, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: up
    for address, table, scope, kind in (("1.2.3.4", 255, 254, 2), ("1.2.3.5", 254, 253, 1)):
        route = struct.pack("=BBxxBBBB4x", socket.AF_INET, 32, table, 3, scope, kind)
        route += struct.pack("=HH4sHHI", 8, 1, socket.inet_aton(address), 8, 4, 1)  # RTA_DST, RTA_OIF
        kernel.send(struct.pack("=IHH8x", 16 + len(route), 24, 0x405) + route)  # RTM_NEWROUTE
        assert kernel.recv(4096)[16:20] == bytes(4)
print(*map(is_own, ["127.0.0.1", "::1", "1.2.3.4", "1.2.3.5", "1.2.3.6", "2600::1"]))

async def resolve(name):
    return ["1.2.3.4"]

with socket.create_server(("1.2.3.4", 443)):
    for patterns in (["a.test"], ["<public>"], ["a.test", "1.2.3.4"]):
        try:
            gate = Gate([Hosts(patterns)], resolve, Reporter(None, silent=True))
            asyncio.run(gate.connect(asyncio.run(gate.route("a.test", 443)))).close()
            print("connected")
        except Failure as failure:
            print(failure.status)

for granted in ([], ["1.2.3.4"]):
    print(",".join(without_own_addresses(["1.2.3.4", "1.2.3.5"], Policy(public_hosts=True, hosts=granted))))
"""


def test_a_public_address_of_this_machine_needs_its_own_grant():
    found = python(OWN_ADDRESS, under=["unshare", "--map-root-user", "--net"])
    assert found == ["True"] * 3 + ["False"] * 3 + ["403", "403", "connected", "1.2.3.5", "1.2.3.4,1.2.3.5"]
