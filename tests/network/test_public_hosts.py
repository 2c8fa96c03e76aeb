"""`--allow-public-hosts` opens every public address, and none of the machine's."""

import pytest

import loopback
from network.programs import ROUTES, direct, hear
from network.world import COMPANY, MACHINE, PUBLIC, python

pytestmark = pytest.mark.slow

PAGE = f"page of {PUBLIC}"
FROM_PYTHON = """
import sys, urllib.request
from safemcp import Commands, Policy, Sandbox
policy = Policy(write=["."], public_hosts=True, commands=Commands(publish=[4000]), without=sys.argv[1:])
with Sandbox(policy, tools=[sys.executable]) as sandbox:
    print(sandbox.run(["curl", "-fsS", "--noproxy", "*", "http://any.test"]).stdout.decode())
    job = sandbox.start([sys.executable, "-um", "http.server", "4000"])
    while not job.read().stdout and not job.wait(0.05):
        pass
    print(urllib.request.urlopen("http://127.0.0.1:4000").status)
"""


@pytest.fixture(scope="module", autouse=True)
def _site(world):
    world.dns.addresses["any.test"] = PUBLIC
    world.site(PUBLIC, 80)


@pytest.fixture(scope="module")
def shell(world, kind):
    with world.shell(*kind, "--allow-public-hosts") as server:
        yield server


@pytest.fixture
def service(world):
    """The machine's own web server, on all of its addresses."""
    with loopback.web(lambda request: (200, {}, b"private"), listener=world.machine.listener("0.0.0.0", 80)) as server:
        yield server


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("host", ["any.test", "listed.test", PUBLIC])
def test_a_public_page_is_fetched(shell, route, host):
    assert shell.output(route(f"curl -fsS http://{host}")) == PAGE


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("target", ["127.0.0.1", "localhost", MACHINE, "inward.test"])
def test_a_redirect_does_not_lead_to_the_machine(world, shell, service, route, target):
    world.dns.addresses["inward.test"] = "127.0.0.1"
    curl = f"curl -fsSL http://any.test/to/http://{target}/"
    assert world.machine.ok(curl) == "private"
    assert "--allow-host" in shell.advice(route(curl))
    assert service.connections == 1


@pytest.mark.parametrize("route", ROUTES)
def test_a_name_is_judged_again_when_its_address_changes(world, shell, service, route):
    curl = "curl -fsS http://changing.test"
    world.dns.addresses["changing.test"] = PUBLIC
    assert shell.output(route(curl)) == PAGE
    world.dns.addresses["changing.test"] = "127.0.0.1"
    assert world.machine.ok(curl) == "private"
    assert "127.0.0.1" in shell.advice(route(curl))
    assert service.connections == 1


def test_a_neighbour_with_a_private_address_is_closed(world, shell):
    with world.outside.greeter("neighbour", COMPANY, 80) as neighbour:
        assert world.machine.ok(hear(COMPANY, 80)) == "neighbour"
        assert f"--allow-host {COMPANY}" in shell.advice(direct(hear(COMPANY, 80)))
        assert neighbour.connections == 1


def test_the_same_from_python(world, kind):
    assert world.machine.ok(python(FROM_PYTHON, *kind[1:]), cwd=world.directory()).splitlines() == [PAGE, "200"]
