"""Programs that know nothing of proxies reach the allowed names and ports, and nothing else."""

import types

import pytest

import loopback
from network.programs import ROUTES, direct, fetch, greet, hear
from network.world import LOCAL_NAME_SERVER, MACHINE, NAME_SERVER, OTHER_PUBLIC, PUBLIC, postgres_programs, python
from waiting import eventually

pytestmark = pytest.mark.slow

PAGE = f"page of {PUBLIC}"
HOSTS = ["web.test", "listed.test", "*.wild.test", "db.test:5432", "git.test:2222", "rebound.test:7000"]
HOSTS += ["greeter.test:7000", "listed.test:7000", "gone.test:7000", f"{OTHER_PUBLIC}:7000", "127.0.0.1:7002"]
FLAGS = [f"--allow-host={host}" for host in HOSTS]


@pytest.fixture(scope="module")
def outside(world):
    names = ["web.test", "tenant.test", "wild.test", "a.b.wild.test", "db.test", "git.test", "greeter.test"]
    world.dns.addresses |= dict.fromkeys(names, PUBLIC)
    tls, ca = loopback.make_tls(world.directory(), [*names, "listed.test"])
    hellos = []
    tls.sni_callback = lambda stream, name, context: hellos.append(name)
    world.site(PUBLIC, 80)
    world.site(PUBLIC, 443, tls)
    greeters = {
        (address, port): world.stack.enter_context(world.outside.greeter(f"{address}:{port}", address, port))
        for address in (PUBLIC, OTHER_PUBLIC)
        for port in (7000, 7001)
    }
    return types.SimpleNamespace(ca=ca, hellos=hellos, greeters=greeters)


@pytest.fixture(scope="module")
def shell(world, outside, kind):
    with world.shell(*kind, *FLAGS, "--read-only", outside.ca.parent) as server:
        yield server


@pytest.fixture(scope="module")
def postgresql(world):
    programs, data = postgres_programs(), world.directory()
    world.outside.ok(f"{programs}/initdb --no-sync --auth trust --no-locale {data}")
    (data / "pg_hba.conf").write_text("host all all all trust\n")
    with world.outside.start(f"{programs}/postgres -D {data} -h {PUBLIC} -k '' -F", listens_on=f"{PUBLIC}:5432"):
        eventually(lambda: world.outside.run(f"{programs}/pg_isready -h {PUBLIC}").returncode == 0)
        yield


@pytest.fixture(scope="module")
def sshd(world):
    """Gives its directory, which holds a client's key and a repository."""
    top = world.directory()
    commands = """
        for key in host client; do ssh-keygen -q -t ed25519 -N '' -f $key; done
        echo "[git.test]:2222 $(cat host.pub)" >known
        git init -q repo
        echo cloned >repo/file
        git -C repo add file
        git -C repo -c user.name=x -c user.email=x commit -qm x
    """
    world.outside.ok(commands, cwd=top)
    settings = [f"ListenAddress {PUBLIC}:2222", f"HostKey {top}/host", f"AuthorizedKeysFile {top}/client.pub"]
    (top / "config").write_text("\n".join([*settings, "StrictModes no", "PidFile none", ""]))
    with world.outside.start(f"/usr/sbin/sshd -De -f {top}/config", listens_on=f"{PUBLIC}:2222"):
        yield top


@pytest.mark.parametrize("url", ["http://web.test", "https://web.test", "https://listed.test", "http://a.b.wild.test"])
def test_node_fetches(outside, shell, url):
    command = direct(f"NODE_EXTRA_CA_CERTS={outside.ca} {fetch(url)}")
    assert shell.output(command) == PAGE


@pytest.mark.usefixtures("postgresql")
def test_psql_reaches_a_server(world, shell):
    command = direct(f"{postgres_programs()}/psql -XAt -h db.test -d postgres -c 'select inet_server_addr()'")
    assert world.machine.ok(command) == PUBLIC
    assert shell.output(command) == PUBLIC


def test_git_clones_and_pushes_over_ssh(world, shell, sshd):
    command = direct(f"""
        cd "$(mktemp -d)"
        echo '{(sshd / "client").read_text()}' >key
        echo '{(sshd / "known").read_text()}' >known
        chmod 600 key
        export GIT_SSH_COMMAND="ssh -F none -i $PWD/key -o UserKnownHostsFile=$PWD/known -o BatchMode=yes"
        git clone -q ssh://tester@git.test:2222{sshd}/repo
        cat repo/file
    """)
    assert world.machine.ok(f"export TMPDIR={world.directory()}; {command}") == "cloned"
    branch = shell.work.name
    assert shell.output(f"{command} git -C repo push -q origin HEAD:refs/heads/{branch}") == "cloned"
    assert (sshd / "repo/.git/refs/heads" / branch).exists()


@pytest.mark.parametrize(
    ("host", "address"),
    [("greeter.test", PUBLIC), ("GREETER.Test.", PUBLIC), ("listed.test", PUBLIC), (OTHER_PUBLIC, OTHER_PUBLIC)],
)
def test_a_server_that_speaks_first_is_heard(shell, host, address):
    assert shell.output(direct(hear(host, 7000))) == f"{address}:7000"


def test_an_address_from_one_command_serves_the_next(shell):
    address = shell.output("getent ahostsv4 greeter.test").split()[0]
    assert shell.output(direct(hear(address, 7000))) == f"{PUBLIC}:7000"


def test_a_granted_service_of_the_host_is_open(world, shell):
    with world.machine.greeter("granted", "127.0.0.1", 7002):
        assert shell.output(direct(hear("localhost", 7002))) == "granted"


@pytest.mark.parametrize("name", ["secret.elsewhere.test", "secret.web.test", "secret-wild.test"])
def test_a_name_that_is_not_allowed_is_never_asked(world, shell, name):
    world.dns.addresses[name] = PUBLIC
    assert world.machine.ok(hear(name, 7000)) == f"{PUBLIC}:7000"
    assert name in world.dns.asked
    world.dns.asked.clear()
    result = shell.run(direct(hear(name, 7000)))
    assert result["stderr"] == "unknown name\n", result
    assert any(f"--allow-host {name}" in denial["message"] for denial in result["denials"]), result
    assert not world.dns.heard_of("secret")


@pytest.mark.parametrize("send", ["udp", "tcp"])
def test_a_program_with_its_own_resolver_asks_nobody(world, shell, send):
    ask = "import sys, dns.message as m, dns.query as q; q.{}(m.make_query('secret.test', 'TXT'), '{}', timeout=2)"
    world.machine.ok(python(ask.format("udp", NAME_SERVER)))
    assert world.dns.heard_of("secret")
    world.dns.asked.clear()
    with world.outside.greeter("", NAME_SERVER, 53) as over_tcp:
        assert "ModuleNotFoundError" not in shell.run(python(ask.format(send, NAME_SERVER)))["stderr"]
    assert (world.dns.heard_of("secret"), over_tcp.connections) == ([], 0)


@pytest.mark.parametrize(
    ("host", "address", "port"),
    [("greeter.test", PUBLIC, 7001), ("listed.test", PUBLIC, 7001), (OTHER_PUBLIC, OTHER_PUBLIC, 7001)],
)
def test_another_port_is_refused_at_connect(world, outside, shell, host, address, port):
    assert world.machine.ok(hear(host, port)) == f"{address}:{port}"
    before = outside.greeters[address, port].connections
    result = shell.run(direct(hear(host, port)))
    messages = " ".join(denial["message"] for denial in result["denials"])
    assert result["stderr"].startswith("connect: ") and f"--allow-host {host}:{port}" in messages, result
    assert outside.greeters[address, port].connections == before


def test_an_allowed_name_that_does_not_exist_fails(shell):
    result = shell.run(direct(hear("gone.test", 7000)))
    assert result["exit_code"] and not result["stdout"] and "TimeoutError" not in result["stderr"], result


def test_an_allowed_name_does_not_lead_to_the_machine(world, shell):
    world.dns.addresses["rebound.test"] = "127.0.0.1"
    with world.machine.greeter("the host's", "127.0.0.1", 7000) as service:
        assert world.machine.ok(hear("rebound.test", 7000)) == "the host's"
        assert "--allow-host 127.0.0.1:7000" in shell.advice(direct(hear("rebound.test", 7000)))
        assert service.connections == 1


@pytest.mark.parametrize("route", ROUTES)
def test_a_tunnel_serves_only_its_own_tls_name(world, outside, shell, route):
    curl = f"curl -fsS --cacert {outside.ca} --connect-to ::web.test: "
    assert world.machine.ok(curl + "https://tenant.test") == PAGE
    outside.hellos.clear()
    assert "tenant.test" in shell.advice(route(curl + "https://tenant.test"))
    assert shell.output(route(curl + "https://web.test")) == PAGE
    assert outside.hellos == ["web.test"]


def test_as_in_a_container_of_docker(world, outside):
    """No namespaces, no pidfd_getfd, and a name server on loopback."""
    resolver = world.top / "resolv.conf"
    usual = resolver.read_text()
    resolver.write_text(f"nameserver {LOCAL_NAME_SERVER}\noptions ndots:0\n")
    world.dns.asked.clear()
    try:
        with (
            world.machine.greeter("the host's", "127.0.0.1") as service,
            world.shell("--without", "namespaces", *FLAGS, like_docker=True) as shell,
        ):
            for address, port in (("127.0.0.1", 0), ("0.0.0.0", 3000), ("::1", 3001)):
                with shell.job(greet("ours", address, port)) as bound:
                    assert port in (0, int(bound))
                    assert shell.output(hear("::1" if ":" in address else "127.0.0.1", bound)) == "ours"
                    assert world.outside.hear(MACHINE, int(bound)) is None
            assert f"--allow-host {service.host}" in shell.advice(hear("127.0.0.1", service.port))
            assert shell.output(direct(hear("greeter.test", 7000))) == f"{PUBLIC}:7000"
            assert shell.output(direct(fetch("http://web.test"))) == PAGE
            assert "--allow-host secret.test" in shell.advice(direct(hear("secret.test", 7000)))
            assert (world.dns.heard_of("secret"), service.connections) == ([], 0)
    finally:
        resolver.write_text(usual)
