"""The commands of a sandbox share one loopback, and nobody else does. With no hosts, it is all that they have."""

import socket

import pytest

from network.programs import greet, hear
from network.world import MACHINE, MACHINE_V6, OTHER_PUBLIC, PUBLIC, python

pytestmark = pytest.mark.slow

LOOPBACKS = ["127.0.0.1", "::1"]


@pytest.fixture(scope="module")
def shell(world, kind):
    with world.shell(*kind) as server:
        yield server


@pytest.mark.parametrize("port", [0, 80, 3000])
@pytest.mark.parametrize("address", LOOPBACKS)
def test_the_next_command_reaches_a_listener(shell, address, port):
    with shell.job(greet("ours", address, port)) as bound:
        assert int(bound) == port if port else int(bound) > 0
        assert shell.output(hear(address, bound)) == "ours"


@pytest.mark.parametrize(("bound", "dialled"), [("0.0.0.0", "localhost"), ("::", "127.0.0.1"), ("::", "::1")])
def test_a_listener_on_every_address_is_reached_on_loopback(shell, bound, dialled):
    with shell.job(greet("ours", bound, 3001)):
        assert shell.output(hear(dialled, 3001)) == "ours"


def test_node_serves_and_fetches_in_one_command(shell):
    source = """
        const server = require("http").createServer((request, response) => response.end("served"))
        server.listen(0, async () => {
            console.log(await (await fetch(`http://localhost:${server.address().port}`)).text())
            process.exit()
        })
    """
    assert shell.output(f"node -e '{source}'") == "served"


def test_curl_reaches_a_dev_server(shell):
    (shell.work / "page").write_text("the page")
    with shell.job("python -um http.server 8000"):
        assert shell.output("curl -fsS localhost:8000/page") == "the page"


@pytest.mark.parametrize("address", LOOPBACKS)
def test_a_port_is_taken_until_its_listener_ends(shell, address):
    with shell.job(greet("first", address, 3002)):
        assert "Address already in use" in shell.run(greet("second", address, 3002))["stderr"]
        assert shell.output(hear(address, 3002)) == "first"
    with shell.job(greet("second", address, 3002)):
        assert shell.output(hear(address, 3002)) == "second"


@pytest.mark.parametrize("address", LOOPBACKS)
def test_polling_a_port_with_no_listener_is_no_denial(shell, address):
    result = shell.run(hear(address, 3003))
    assert (result["stderr"], result["denials"]) == ("connect: ECONNREFUSED\n", [])


@pytest.mark.parametrize(("address", "written"), [("127.0.0.1", "127.0.0.1"), ("::1", "[::1]")])
def test_a_service_of_the_host_stays_closed(world, shell, address, written):
    with world.machine.greeter("the host's", address) as service:
        assert world.machine.ok(hear(address, service.port)) == "the host's"
        assert f"--allow-host {written}:{service.port}" in shell.advice(hear(address, service.port))
        assert service.connections == 1


def test_listening_on_a_port_of_the_host_opens_no_way_to_its_service(world, shell):
    with world.machine.greeter("the host's", "127.0.0.1") as service:
        with shell.job(greet("ours", "127.0.0.1", service.port)) as bound:
            assert int(bound) == service.port
            assert shell.output(hear("127.0.0.1", service.port)) == "ours"
            assert world.machine.hear("127.0.0.1", service.port) == "the host's"
        assert shell.run(hear("127.0.0.1", service.port))["exit_code"]
        assert service.connections == 1


def test_a_port_that_the_host_takes_afterwards_is_closed(world, shell):
    with shell.job(greet("ours", "127.0.0.1", 0)) as port:
        assert shell.output(hear("127.0.0.1", port)) == "ours"
    with world.machine.greeter("the host's", "127.0.0.1", int(port)) as service:
        assert f"--allow-host 127.0.0.1:{port}" in shell.advice(hear("127.0.0.1", port))
        assert service.connections == 0


def test_two_sandboxes_have_a_loopback_each(world, kind, shell):
    with world.machine.start(world.safemcp_run(kind, greet("theirs", "127.0.0.1", 3004))) as first_line:
        assert first_line == "3004"
        # Without namespaces their listener is one of the machine's, perhaps on another port.
        for port in {"3004", *(each.rpartition(":")[2] for each in world.machine.listening())}:
            assert "theirs" not in shell.run(hear("127.0.0.1", port))["stdout"]
        with shell.job(greet("ours", "127.0.0.1", 3004)) as bound:
            assert bound == "3004"
            assert shell.output(hear("127.0.0.1", 3004)) == "ours"


@pytest.mark.parametrize(("bound", "machine"), [("0.0.0.0", MACHINE), ("::", MACHINE_V6), ("unbound", MACHINE)])
def test_no_listener_is_reached_from_another_machine(world, shell, bound, machine):
    with world.machine.start(greet("open", bound, 0)) as port:
        assert world.outside.hear(machine, int(port)) == "open"
    with shell.job(greet("ours", bound, 0)) as port:
        assert shell.output(hear("127.0.0.1", port)) == "ours"
        assert world.outside.hear(machine, int(port)) is None
        for hidden in world.machine.listening():  # without namespaces, its real port may be another
            assert world.outside.hear(machine, int(hidden.rpartition(":")[2])) is None


def test_a_datagram_does_not_leave(world, shell):
    with world.outside.socket(kind=socket.SOCK_DGRAM) as listener:
        listener.bind((PUBLIC, 0))
        listener.settimeout(30)
        source = "import socket, sys; socket.socket(type=socket.SOCK_DGRAM).sendto(sys.argv[1].encode(), {})"
        source = source.format(listener.getsockname())
        assert shell.run(python(source, "confined"))["exit_code"]
        world.machine.ok(python(source, "unconfined"))
        assert listener.recv(100) == b"unconfined"


@pytest.mark.parametrize(
    ("host", "flag"),
    [("secret.test", "secret.test"), ("listed.test", "listed.test:7000"), (OTHER_PUBLIC, f"{OTHER_PUBLIC}:7000")],
)
def test_with_no_hosts_nothing_is_asked_or_reached(world, shell, host, flag):
    world.dns.addresses["secret.test"] = PUBLIC
    with world.outside.greeter("outside", "0.0.0.0", 7000) as server:
        assert world.machine.ok(hear(host, 7000)) == "outside"
        world.dns.asked.clear()
        assert f"--allow-host {flag}" in shell.advice(hear(host, 7000))
        assert (world.dns.asked, server.connections) == ([], 1)
