"""`--publish` opens a port of the sandbox on the machine's 127.0.0.1, and on no other address."""

import shlex

import pytest

from network.programs import greet, hear
from network.world import MACHINE, MACHINE_V6
from waiting import eventually

pytestmark = pytest.mark.slow

PORT = 5173


@pytest.fixture(scope="module")
def shell(world, kind):
    with world.shell(*kind, "--publish", PORT) as server:
        yield server


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0", "::1", "::"])
def test_a_published_port_is_on_loopback_alone(world, shell, address):
    with shell.job(greet("dev server", address, PORT)) as bound:
        assert int(bound) == PORT
        assert world.machine.hear("127.0.0.1", PORT) == "dev server"
        assert shell.output(hear("::1" if ":" in address else "127.0.0.1", PORT)) == "dev server"
        for host in (world.machine, world.outside):
            assert (host.hear(MACHINE, PORT), host.hear(MACHINE_V6, PORT)) == (None, None)


def test_a_browser_gets_a_large_page(world, shell):
    (shell.work / "page").write_bytes(bytes(range(256)) * 20_000)
    with shell.job(f"python -um http.server {PORT}"):
        world.machine.ok(f"curl -fsS http://127.0.0.1:{PORT}/page | cmp - page", cwd=shell.work)


def test_a_visit_before_the_program_listens_is_closed_and_does_no_harm(world, shell):
    assert not world.machine.hear("127.0.0.1", PORT)
    with shell.job(greet("dev server", "127.0.0.1", PORT)):
        assert world.machine.hear("127.0.0.1", PORT) == "dev server"


def test_safemcp_run_publishes_until_it_ends(world, kind):
    with world.machine.start(world.safemcp_run([*kind, "--publish", 4000], greet("run", "0.0.0.0", 4000))) as bound:
        assert bound == "4000"
        assert world.machine.hear("127.0.0.1", 4000) == "run"
        assert world.outside.hear(MACHINE, 4000) is None
    eventually(lambda: "127.0.0.1:4000" not in world.machine.listening())


@pytest.mark.parametrize(
    ("without", "program"),
    [([], "safemcp-shell {}"), (["--without=namespaces"], "safemcp run {} -- echo started")],
    ids=["shell", "run"],
)
def test_a_port_in_use_stops_the_start(world, without, program):
    with world.machine.greeter("the host's", "127.0.0.1") as service:
        flags = shlex.join([str(world.directory()), *without, "--publish", str(service.port)])
        result = world.machine.run(program.format(flags))
    assert result.returncode and not result.stdout, result
    assert str(service.port) in result.stderr and "in use" in result.stderr and "Traceback" not in result.stderr
