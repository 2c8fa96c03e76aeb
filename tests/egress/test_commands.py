"""Real programs in a real sandbox, with and without namespaces, against servers that these tests start."""

import contextlib
import socket
import subprocess
import sys
import types

import pytest

import loopback
from safemcp import Policy, Sandbox

pytestmark = pytest.mark.also_as_root

# With namespaces, loopback skips the HTTP proxy unless these are cleared.
PROXIED = {"NO_PROXY": "", "no_proxy": ""}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    served, keys = tmp_path_factory.mktemp("served"), tmp_path_factory.mktemp("keys")
    tls, ca = loopback.make_tls(keys)
    (served / "hello").write_text("hello")
    loopback.make_wheel(served, "tiny-tool", "print('from the wheel')")
    loopback.make_npm_package(served, "tiny-tool", "console.log('from the tarball')")
    script = "git init -q repo; cd repo; echo cloned >file; git add .; git commit -qm x; git update-server-info"
    identity = {f"GIT_{who}_{what}": "x" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    subprocess.run(["sh", "-ec", script], cwd=served, env=identity | {"PATH": "/usr/bin:/bin"}, check=True)
    with contextlib.ExitStack() as stack:
        servers = {
            f"{kind.__name__}_{scheme}": stack.enter_context(kind(served, context))
            for kind in (loopback.files, loopback.pypi, loopback.npm_registry)
            for scheme, context in (("http", None), ("https", tls))
        }
        servers["echo"] = stack.enter_context(loopback.tcp(loopback.echo))
        servers["redirect"] = stack.enter_context(loopback.web(lambda to: (302, {"Location": to.path[1:]}, b"")))
        yield types.SimpleNamespace(ca=ca, hosts=[server.host for server in servers.values()], **servers)


@pytest.fixture(scope="module", params=[[], ["namespaces"]], ids=["namespaces", "plain"])
def without(request):
    return request.param


@pytest.fixture(scope="module")
def sandbox(world, without, tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    (work / "ca.pem").write_bytes(world.ca.read_bytes())
    # Not our own environment: pip would list the checkout that is installed there as editable, which is not granted.
    subprocess.run([sys.executable, "-m", "venv", work / "venv"], check=True)
    with Sandbox(Policy(write=[work], hosts=world.hosts, without=without), tools=[sys.executable]) as sandbox:
        assert sandbox.namespaces == (not without)
        yield sandbox


@pytest.fixture
def other():
    """A server that is not granted."""
    with loopback.web(lambda request: (200, {}, b"other")) as server:
        yield server


URLLIB = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
PROGRAMS = {
    "curl": ("files", "curl -fsS $URL/hello", "hello"),
    "urllib": ("files", f'$PYTHON -c "{URLLIB}" $URL/hello', "hello"),
    "git": ("files", "git clone -q $URL/repo/.git repo; cat repo/file", "cloned"),
    "pip": (
        "pypi",
        "$PYTHON -m pip install -q --isolated --disable-pip-version-check --no-cache-dir --cert $SSL_CERT_FILE "
        "-i $URL/simple -t . tiny-tool; $PYTHON -m tiny_tool",
        "from the wheel",
    ),
    "npm": (
        "npm_registry",
        "npm install -s --prefix . --cache cache --registry $URL --no-audit --no-update-notifier tiny-tool; "
        "node_modules/.bin/tiny-tool",
        "from the tarball",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_work_through_the_proxy(sandbox, world, program, scheme):
    kind, script, expected = PROGRAMS[program]
    server = getattr(world, f"{kind}_{scheme}")
    trust = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS")
    env = dict.fromkeys(trust, f"{sandbox.directories[0]}/ca.pem") | {"URL": server.url}
    env["PYTHON"] = f"{sandbox.directories[0]}/venv/bin/python"
    before = len(server.seen)
    result = sandbox.run(["sh", "-ec", f'cd "$(mktemp -d)"; {script}'], env=env | PROXIED)
    assert (result.exit_code, result.stdout.decode().strip(), result.denials) == (0, expected, ()), result.stderr
    assert len(server.seen) > before
    if scheme == "http":  # the proxy's mark
        assert {request.headers["Connection"] for request in server.seen[before:]} == {"close"}


@pytest.mark.slow
def test_a_granted_service_works_with_the_default_variables(sandbox, world):
    for url in (world.files_http.url, f"http://localhost:{world.files_http.port}"):
        assert sandbox.run(["curl", "-fsS", f"{url}/hello"]).stdout == b"hello"


def test_a_raw_client_reaches_a_granted_service(sandbox, world):
    source = f"""if True:
        import socket
        with socket.create_connection(("127.0.0.1", {world.echo.port})) as stream:
            stream.sendall(b"raw")
            stream.shutdown(socket.SHUT_WR)
            print(stream.makefile().read())
    """
    result = sandbox.run([sys.executable, "-c", source])
    assert (result.stdout, result.denials) == (b"raw\n", ()), result.stderr


def test_a_refusal_belongs_to_the_command_that_caused_it(sandbox, world, other):
    urls = (other.url, f"{world.files_http.url}/hello")
    jobs = [sandbox.start(["sh", "-c", 'read go; curl -sS "$0"; read end', url], env=PROXIED) for url in urls]
    for job in jobs:
        job.send(b"go\n")
    for job in jobs:
        job.send(b"end\n")
    assert all(job.wait(60) for job in jobs)
    refused, served = (job.read() for job in jobs)
    assert [denial[:2] for denial in refused.denials] == [("network", other.host)]
    assert f"--allow-host {other.host}".encode() in refused.stdout
    assert (served.stdout, served.denials, other.connections) == (b"hello", (), 0)


def test_a_redirect_is_a_new_request(sandbox, world, other):
    curl = ["curl", "-fsSL", f"{world.redirect.url}/{other.url}"]
    assert subprocess.run([*curl, "--noproxy", "*"], capture_output=True).stdout == b"other"
    result = sandbox.run(curl, env=PROXIED)
    assert result.exit_code == 22 and [denial.target for denial in result.denials] == [other.host]
    assert other.connections == 1
    granted = sandbox.run(["curl", "-fsSL", f"{world.redirect.url}/{world.files_http.url}/hello"], env=PROXIED)
    assert granted.stdout == b"hello"


DIRECT = {
    "tcp": "socket().connect(address)",
    "mapped": "socket(AF_INET6).connect(('::ffff:127.0.0.1', address[1]))",
    "fast-open": "socket().sendto(b'x', MSG_FASTOPEN, address)",
    "udp": "s = socket(type=SOCK_DGRAM); s.sendto(b'x', address); s.connect(address); s.send(b'x'); s.send(b'x')",
}


def assert_unreachable(sandbox, way):
    with socket.socket(type=socket.SOCK_DGRAM if way == "udp" else socket.SOCK_STREAM) as listener:
        listener.bind(("127.0.0.1", 0))
        if way != "udp":
            listener.listen()
        listener.setblocking(False)

        def arrivals():
            count = 0
            with contextlib.suppress(BlockingIOError):
                while True:
                    listener.recv(1) if way == "udp" else listener.accept()[0].close()
                    count += 1
            return count

        source = f"from socket import *; address = {listener.getsockname()}; print('started'); {DIRECT[way]}"
        subprocess.run([sys.executable, "-c", source], check=True, capture_output=True)
        assert arrivals()
        result = sandbox.run([sys.executable, "-c", source])
        assert (result.exit_code, result.stdout, arrivals()) == (1, b"started\n", 0), result.stderr


@pytest.mark.parametrize("way", DIRECT)
def test_going_around_the_proxy_reaches_nothing(sandbox, way):
    assert_unreachable(sandbox, way)


@pytest.mark.slow
def test_no_hosts_means_nothing(without, tmp_path):
    with Sandbox(Policy(write=[tmp_path], without=without), tools=[sys.executable]) as sandbox:
        assert not [name for name in sandbox.environment if "proxy" in name.lower()]
        for way in DIRECT:
            assert_unreachable(sandbox, way)
