"""Behind a company's proxy, which alone can resolve outside names. Our allowlist still decides."""

import base64
import http.client
import re
import select
import types
import urllib.parse

import pytest

import loopback
from network.programs import ROUTES, direct, hear
from network.world import COMPANY, OTHER_PUBLIC, PUBLIC, python

pytestmark = pytest.mark.slow

PAGE = f"page of {PUBLIC}"
PASSWORD = "tr0ub4dor@3"
TOKEN = base64.b64encode(f"operator:{PASSWORD}".encode()).decode()
URL = f"http://operator:{urllib.parse.quote(PASSWORD)}@{COMPANY}:3128"
FLAGS = [f"--allow-host={host}" for host in ("far.test", "far.test:7000", "near.test", "down.test")]
FROM_PYTHON = """
import sys
from safemcp import Policy, Sandbox
policy = Policy(write=["."], hosts=["far.test"], upstream_proxy=sys.argv[1], without=sys.argv[2:])
with Sandbox(policy) as sandbox:
    print(sandbox.run(["curl", "-fsS", "http://far.test"]).stdout.decode())
print(policy)
"""


def reveals_a_password(text):
    return "tr0ub4dor" in text or TOKEN in text


def relay(one, other):
    while True:
        for ready in select.select([one, other], [], [])[0]:
            if not (data := ready.recv(1 << 16)):
                return
            (other if ready is one else one).sendall(data)


@pytest.fixture(scope="module")
def company(world):
    """`asked` holds the host and port of each request that came with the password."""
    tls, ca = loopback.make_tls(world.directory(), ["far.test"])
    sites = [world.site(PUBLIC, 80), world.site(PUBLIC, 443, tls), world.site(OTHER_PUBLIC, 80)]
    world.stack.enter_context(world.outside.greeter("far away", PUBLIC, 7000))
    world.dns.addresses["near.test"] = OTHER_PUBLIC
    asked = []

    def converse(client):
        with client.makefile("rb", buffering=0) as reader:
            method, target, _ = reader.readline().decode().split()
            headers = http.client.parse_headers(reader)
        if headers["Proxy-Authorization"] != f"Basic {TOKEN}":
            return client.sendall(b"HTTP/1.1 407 Who are you\r\nProxy-Authenticate: Basic\r\nContent-Length: 0\r\n\r\n")
        url = urllib.parse.urlsplit(f"//{target}" if method == "CONNECT" else target)
        asked.append(f"{url.hostname}:{url.port or 80}")
        if url.hostname == "down.test":  # some proxies quote the request in their error pages
            page = headers.as_bytes()
            return client.sendall(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: %d\r\n\r\n%s" % (len(page), page))
        with world.outside.socket() as server:
            server.connect((PUBLIC, url.port or 80))
            if method == "CONNECT":
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                server.sendall(f"{method} {url.path} HTTP/1.0\r\n\r\n".encode())
            return relay(client, server)

    with loopback.tcp(converse, world.outside.listener(COMPANY, 3128)):
        yield types.SimpleNamespace(asked=asked, ca=ca, sites=sites)


@pytest.fixture(scope="module")
def shell(world, company, kind):
    variables = {"http_proxy": URL, "HTTPS_PROXY": URL, "no_proxy": "localhost,near.test"}
    log = world.directory() / "audit.jsonl"
    with world.shell(
        *kind, *FLAGS, "--read-only", company.ca.parent, "--audit-log", log, variables=variables
    ) as server:
        server.log = log
        yield server


@pytest.fixture(autouse=True)
def _forget(company):
    company.asked.clear()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("scheme", "port"), [("http", 80), ("https", 443)])
def test_a_page_comes_through_the_operators_proxy(world, company, shell, route, scheme, port):
    curl = f"curl -fsS --cacert {company.ca} {scheme}://far.test"
    assert world.machine.run(curl).returncode
    assert world.machine.ok(f"{curl} --proxy {URL}") == PAGE
    assert shell.output(route(curl)) == PAGE
    assert company.asked == [f"far.test:{port}"] * 2


def test_so_does_any_other_stream(company, shell):
    assert shell.output(direct(hear("far.test", 7000))) == "far away"
    assert company.asked == ["far.test:7000"]


@pytest.mark.parametrize("route", ROUTES)
def test_no_proxy_is_followed(company, shell, route):
    assert shell.output(route("curl -fsS http://near.test")) == f"page of {OTHER_PUBLIC}"
    assert not company.asked


@pytest.mark.parametrize("route", ROUTES)
def test_our_allowlist_decides_first(world, company, shell, route):
    assert "--allow-host secret.test" in shell.advice(route("curl -fsS http://secret.test"))
    assert (company.asked, world.dns.heard_of("secret")) == ([], [])


def test_a_command_does_not_reach_the_proxy_itself(shell):
    assert f"--allow-host {COMPANY}:3128" in shell.advice(hear(COMPANY, 3128))


def test_the_password_is_shown_nowhere(company, shell):
    servers_variables = f"/proc/{shell.process.pid}/environ"
    commands = ["env", f"cat {servers_variables}", "cat /proc/$PPID/environ", "curl -sv http://far.test"]
    commands += [route(f"curl -sv {scheme}://down.test") for route in ROUTES for scheme in ("http", "https")]
    results = [shell.run(command) for command in commands]
    assert "down.test:443" in company.asked and "far.test" in shell.log.read_text()
    assert not [result for result in results if reveals_a_password(str(result))]
    assert not reveals_a_password(f"{shell.hello} {shell.tools()} {shell.stderr} {shell.log.read_text()}")
    assert not [request for site in company.sites for request in site.seen if reveals_a_password(str(request.headers))]


def test_the_flag_comes_before_the_variables(world, company, kind):
    command = world.safemcp_run([*kind, *FLAGS, "--upstream-proxy", URL], "curl -fsS http://far.test")
    assert world.machine.ok(f"http_proxy=http://{COMPANY}:1 https_proxy=http://{COMPANY}:1 {command}") == PAGE


def test_a_wrong_password_is_explained_and_not_shown(world, company, kind):
    flags = [*kind, *FLAGS, "--upstream-proxy", URL.replace("operator", "stranger")]
    result = world.machine.run(world.safemcp_run(flags, "curl -sS http://far.test"))
    said = result.stdout + result.stderr
    assert "proxy" in said and re.search("password|credentials|407", said) and not reveals_a_password(said), said


def test_the_same_from_python(world, company, kind):
    output = world.machine.ok(python(FROM_PYTHON, URL, *kind[1:]), cwd=world.directory())
    assert output.startswith(PAGE) and not reveals_a_password(output)
