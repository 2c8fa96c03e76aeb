"""What passes through a middleman: downloads through the proxy, and calls through the relay."""

import os
import subprocess

import loopback
import peers
from suites.rows import Row
from wire import Wire, script

SIZE = 256 << 20
CURL = ["curl", "--disable", "--silent", "--output", os.devnull, "--write-out", "%{size_download}"]


def through(server, *arguments):
    command = [*CURL, "--noproxy", "", *arguments]
    return lambda: server.call("run_command", command=command)["structuredContent"]["stdout"]


def direct(*arguments):
    return lambda: subprocess.check_output([*CURL, "--noproxy", "*", *arguments], text=True)


def proxy(scratch, tree, count):
    body = bytes(SIZE)
    with (
        loopback.web(lambda request: (200, {}, body)) as site,
        Wire(script("safemcp-shell"), scratch, "--allow-host", site.host) as server,
    ):
        work, tunnelled = "256 MiB through the proxy", through(server, "--proxytunnel", site.url)
        yield Row(f"{work}, tunnelled", "direct", 1.3, 20, tunnelled, direct(site.url))
        yield Row(f"{work}, plain HTTP", "direct", 2.0, 20, through(server, site.url), direct(site.url))


def secret(scratch, tree, count):
    body = os.urandom(SIZE)
    tls, authority = loopback.make_tls(scratch)
    (work := scratch / "work").mkdir()
    env = os.environ | {"TOKEN": os.urandom(20).hex(), "SSL_CERT_FILE": str(authority)}
    with (
        loopback.web(lambda request: (200, {}, body), tls) as site,
        Wire(script("safemcp-shell"), work, "--secret", f"TOKEN={site.host}", env=env) as server,
    ):
        stand_in = server.call("run_command", command="printf %s $TOKEN")["structuredContent"]["stdout"]
        ours = through(server, "--oauth2-bearer", stand_in, site.url)
        yield Row("256 MiB from a host with a secret", "direct", None, 5, ours, direct("--cacert", authority, site.url))


def relay(scratch, tree, count):
    (path := scratch / "small.txt").write_text("A line.\n")
    node, program = peers.filesystem_reference()
    modules = program[: program.index("node_modules")]
    confined = [script("safemcp"), "run", "--mcp", scratch, "--read-only", modules, "--"]
    with Wire(*confined, node, program, scratch) as ours, Wire(node, program, scratch) as theirs:
        sides = [lambda side=side: side.ok("read_text_file", path=str(path)) for side in (ours, theirs)]
        yield Row("a small call through run --mcp", "direct", 1.3, 2000, *sides)
