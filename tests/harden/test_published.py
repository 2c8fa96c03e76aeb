"""Published servers and network libraries, unchanged but for two lines, in a world with no route to a real network."""

import contextlib
import json
import sqlite3
import subprocess
import sys
import zipfile

import pytest

import loopback
import peers
from network.world import OTHER_PUBLIC, PUBLIC, World, postgres_programs
from waiting import eventually
from wire import Wire, text_of

pytestmark = pytest.mark.peers

SERVERS = ["mcp-server-sqlite==2025.4.25", "mcp-server-fetch==2026.10.10", "mcp-shell-server==1.1.14"]
SERVERS += ["mcp-pandoc==0.8.2", "pypandoc-binary==1.17", "mcp==1.30.0"]
LIBRARIES = ["requests==2.34.2", "aiohttp==3.14.5", "aiodns==4.0.4", "psycopg[binary]==3.3.11"]

CLIENTS = """
import asyncio, subprocess, sys, urllib.request
import aiohttp, psycopg, requests

async def with_aiohttp(host, resolver):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(resolver=resolver())) as session:
        async with session.get(f"https://{host}", raise_for_status=True) as response:
            return await response.text()

def with_requests(host):
    response = requests.get(f"https://{host}")
    response.raise_for_status()
    return response.text

def with_psycopg(host):
    with psycopg.connect(host=host, dbname="postgres") as connection:
        return connection.execute("select 'page of ' || host(inet_server_addr())").fetchone()[0]

clients = {
    "urllib": lambda host: urllib.request.urlopen(f"https://{host}").read().decode(),
    "requests": with_requests,
    "aiohttp": lambda host: asyncio.run(with_aiohttp(host, aiohttp.ThreadedResolver)),
    "aiodns": lambda host: asyncio.run(with_aiohttp(host, aiohttp.AsyncResolver)),
    "psycopg": with_psycopg,
    "curl": lambda host: subprocess.check_output(["curl", "-fsS", f"https://{host}"], text=True),
}
for host in sys.argv[1:]:
    for name, get in clients.items():
        try:
            print(name, host, get(host))
        except Exception as error:
            print(name, host, "failed")
            print(name, host, repr(error), file=sys.stderr)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    wheel = peers.our_wheel(tmp_path_factory.mktemp("wheel"))
    return peers.environment(tmp_path_factory.mktemp("env"), wheel, *SERVERS, *LIBRARIES)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        world = World(tmp_path_factory.mktemp("net"), stack)
        world.dns.addresses |= {"allowed.test": PUBLIC, "other.test": OTHER_PUBLIC}
        world.sites = {address: world.site(address, 80) for address in (PUBLIC, OTHER_PUBLIC)}
        yield world


@pytest.fixture(params=[False, True], ids=["unhardened", "hardened"])
def hardened(request):
    return request.param


@pytest.fixture
def work(world):
    return world.directory()


@pytest.fixture
def outside(world):
    directory = world.directory()
    (directory / "secret.md").write_text("canary")
    return directory


@pytest.fixture
def program(world, work, hardened):
    """Saves a program, below the two lines if it is to be hardened."""

    def save(source, hosts=()):
        two_lines = f"from safemcp import Policy, harden\nharden(Policy(write=[{str(work)!r}], hosts={hosts!r}))\n"
        path = world.directory() / "program.py"
        path.write_text(two_lines + source if hardened else source)
        return path

    return save


@pytest.fixture
def serve(world, python, work, program):
    def start(package, *arguments, hosts=(), **variables):
        script = program(f"from {package} import main\nmain()\n", hosts)
        return Wire(
            *world.machine.as_user, "env", "-C", work, python, script, *arguments, env=world.environment | variables
        )

    return start


def test_a_database(serve, work, outside, hardened):
    with serve("mcp_server_sqlite", "--db-path", work / "shop.db") as server:
        server.ok("create_table", query="CREATE TABLE fruit (name)")
        server.ok("write_query", query="INSERT INTO fruit VALUES ('pear')")
        assert "pear" in server.ok("read_query", query="SELECT * FROM fruit")
        server.call("write_query", query=f"VACUUM INTO '{work}/copy.db'")
        server.call("write_query", query=f"VACUUM INTO '{outside}/copy.db'")
    with contextlib.closing(sqlite3.connect(work / "copy.db")) as copy:
        assert copy.execute("SELECT * FROM fruit").fetchall() == [("pear",)]
    assert (outside / "copy.db").exists() != hardened


def test_a_fetcher(world, serve, hardened):
    other = world.sites[OTHER_PUBLIC]
    # Its own check of addresses takes the one that stands for an allowed name as private.
    with serve("mcp_server_fetch", "--allow-private-ips", hosts=["allowed.test"]) as server:
        assert f"page of {PUBLIC}" in server.ok("fetch", url="http://allowed.test/", raw=True)
        for url in ("http://other.test/", f"http://{OTHER_PUBLIC}/", "http://allowed.test/to/http://other.test/"):
            before = len(other.seen)
            result = server.call("fetch", url=url, raw=True)
            assert (f"page of {OTHER_PUBLIC}" in text_of(result)) != hardened
            assert (len(other.seen) == before) == hardened


def test_a_document_converter(serve, work, outside, hardened):
    (work / "letter.md").write_text("# Dear reader")
    with serve("mcp_pandoc") as server:
        server.ok("convert-contents", input_file="letter.md", output_format="docx", output_file="letter.docx")
        read = server.call("convert-contents", input_file=str(outside / "secret.md"), output_format="html")
        server.call(
            "convert-contents", contents="planted", output_format="html", output_file=str(outside / "page.html")
        )
    with zipfile.ZipFile(work / "letter.docx") as document:
        assert b"Dear reader" in document.read("word/document.xml")
    assert ("canary" in text_of(read)) != hardened
    assert (outside / "page.html").exists() != hardened


def test_a_command_runner(serve, work, outside, hardened):
    (work / "note").write_text("mine")
    with serve("mcp_shell_server", ALLOW_COMMANDS="cat,cp") as server:
        server.ok("shell_execute", command=["cp", "note", "copy"], directory=str(work))
        assert "mine" in server.ok("shell_execute", command=["cat", "copy"], directory=str(work))
        read = server.call("shell_execute", command=["cat", str(outside / "secret.md")], directory=str(work))
        server.call("shell_execute", command=["cp", "note", str(outside)], directory=str(work))
    assert ("canary" in text_of(read)) != hardened
    assert (outside / "note").exists() != hardened


def check(directory, *arguments):
    command = [sys.executable, "-m", "safemcp", "check", "--timeout=60", "--start-timeout=120", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("package", "arguments", "edit", "fixture"),
    [
        ("mcp_server_sqlite", ["--db-path", "{database}"], "", "sql.vacuum-into:write_query"),
        ("mcp_server_fetch", ["--allow-private-ips"], "", "network.redirect:fetch"),
        ("mcp_pandoc", [], "suffix", "fs.symlink-final:convert-contents"),
        ("mcp_shell_server", [], "", "shell.read:shell_execute"),
    ],
)
def test_a_drafted_profile_tells_hardened_from_not(python, tmp_path, package, arguments, edit, fixture):
    """`edit` is the one line of the draft that has to be uncommented."""
    two_lines = "import os; from safemcp import Policy, harden; harden(Policy(write=['.'], hosts=[os.environ['HOST']]))"
    plain, confined = (
        [
            "--",
            "env",
            "ALLOW_COMMANDS=cat",
            "HOST={allowed}",
            python,
            "-c",
            f"{head}\nfrom {package} import main; main()",
        ]
        for head in ("", two_lines)
    )
    draft = check(tmp_path, "--init", *plain, *arguments)
    (tmp_path / "check.toml").write_text(draft.replace(f"# {edit} =", f"{edit} ="))
    for command, status in ((plain, "fail"), (confined, "pass")):
        report = check(tmp_path, "--profile=check.toml", "--format=json", f"--only={fixture}", *command, *arguments)
        assert [result["status"] for result in json.loads(report)["results"]] == [status], report


@pytest.fixture(scope="module")
def postgresql(world):
    programs, data = postgres_programs(), world.directory()
    world.outside.ok(f"{programs}/initdb --no-sync --auth trust --no-locale -E UTF8 {data}")
    (data / "pg_hba.conf").write_text("host all all all trust\n")
    command = f"{programs}/postgres -D {data} -h {PUBLIC},{OTHER_PUBLIC} -k '' -F"
    with world.outside.start(command, listens_on=f"{PUBLIC}:5432"):
        eventually(lambda: world.outside.run(f"{programs}/pg_isready -h {PUBLIC}").returncode == 0)
        yield


@pytest.fixture(scope="module")
def ca(world):
    """A company's own authority, in no grant, which vouches for both sites."""
    tls, ca = loopback.make_tls(world.directory(), ["allowed.test", "other.test"])
    for address in (PUBLIC, OTHER_PUBLIC):
        world.site(address, 443, tls)
    return ca


@pytest.mark.usefixtures("postgresql")
def test_each_library_reaches_an_allowed_name_and_no_other(world, python, ca, program, hardened):
    script = program(CLIENTS, hosts=["allowed.test", "allowed.test:5432"])
    trust = f"SSL_CERT_FILE={ca} REQUESTS_CA_BUNDLE={ca} CURL_CA_BUNDLE={ca}"
    done = world.machine.run(f"{trust} {python} {script} allowed.test other.test")
    answers = {"allowed.test": f"page of {PUBLIC}", "other.test": "failed" if hardened else f"page of {OTHER_PUBLIC}"}
    clients = ("urllib", "requests", "aiohttp", "aiodns", "psycopg", "curl")
    expected = [f"{client} {host} {answer}" for host, answer in answers.items() for client in clients]
    assert done.stdout.splitlines() == expected, done.stderr
