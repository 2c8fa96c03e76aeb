"""Servers for tests to talk to. Each listens on 127.0.0.1, on a port that the kernel picks, within a `with` block."""

import base64
import contextlib
import datetime
import hashlib
import http.server
import io
import ipaddress
import json
import re
import socketserver
import ssl
import tarfile
import threading
import urllib.parse
import zipfile
from pathlib import Path
from typing import NamedTuple


class Server(socketserver.ThreadingTCPServer):
    """`seen` holds a record of each request, and `connections` counts those accepted.

    Give a `listener` to serve on a socket that listens already, such as one in another network namespace.
    """

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, handler, tls=None, listener=None):
        super().__init__(("127.0.0.1", 0), handler, bind_and_activate=listener is None)
        if listener:
            self.socket.close()
            self.socket, self.server_address = listener, listener.getsockname()
        self.tls, self.seen, self.connections = tls, [], 0
        self.port = self.server_address[1]
        self.host = f"{self.server_address[0]}:{self.port}"  # as --allow-host takes it
        self.url = f"{'https' if tls else 'http'}://{self.host}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def verify_request(self, request, address):
        self.connections += 1
        return True

    def finish_request(self, request, address):
        with contextlib.suppress(OSError), self.tls.wrap_socket(request, True) if self.tls else request as stream:
            super().finish_request(stream, address)


def tcp(converse, listener=None):
    """Calls `converse(socket)` for each connection."""
    return Server(lambda stream, address, server: converse(stream), listener=listener)


def echo(stream):
    while data := stream.recv(1 << 16):
        stream.sendall(data)


class Request(NamedTuple):
    method: str
    path: str
    headers: object
    body: bytes


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        self.server.seen.append(request := Request(self.command, self.path, self.headers, self.body()))
        status, headers, body = self.server.respond(request) or (404, {}, b"not found")
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.rfile.read(int(self.rfile.readline() or b"0", 16) + 2)[:-2])
        return b"".join(chunks)

    def log_message(self, *details):
        pass


def web(respond, tls=None, listener=None):
    """`respond(Request)` gives the status, headers and body, or None for a 404."""
    server = Server(_Handler, tls, listener)
    server.respond = respond
    return server


def _path(request):
    return urllib.parse.unquote(request.path.partition("?")[0]).strip("/")


def _file(directory, name):
    path = Path(directory, name).resolve()
    if path.is_relative_to(Path(directory).resolve()) and path.is_file():
        return 200, {"Content-Type": "application/octet-stream"}, path.read_bytes()
    return None


def files(directory, tls=None):
    """Static files. That is enough for `git clone`, after `git update-server-info`."""
    return web(lambda request: _file(directory, _path(request)), tls)


def pypi(directory, tls=None):
    """A simple index, at `url + "/simple"`, of the wheels in a directory."""

    def normal(name):
        return re.sub(r"[-_.]+", "-", name).lower()

    def respond(request):
        section, _, project = _path(request).partition("/")
        if section != "simple":
            return _file(directory, section)
        names = [path.name for path in Path(directory).glob("*.whl")]
        links = [f'<a href="/{name}">{name}</a>' for name in names if normal(name.split("-")[0]) == normal(project)]
        page = f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>"
        return (200, {"Content-Type": "text/html"}, page.encode()) if links else None

    return web(respond, tls)


def npm_registry(directory, tls=None):
    """A registry, at `url`, of the tarballs in a directory, as `npm pack` makes them. They are read once, now."""
    packages = {}
    for path in sorted(Path(directory).glob("*.tgz")):
        with tarfile.open(path) as archive:
            member = next(each for each in archive if re.fullmatch(r"[^/]+/package\.json", each.name))
            manifest = json.load(archive.extractfile(member))
        digest = base64.b64encode(hashlib.sha512(path.read_bytes()).digest()).decode()
        packages.setdefault(manifest["name"], []).append((manifest, path.name, f"sha512-{digest}"))

    def respond(request):
        if (name := _path(request)) not in packages:
            return _file(directory, name)
        base = f"{'https' if tls else 'http'}://{request.headers['Host']}"
        versions = {
            manifest["version"]: manifest | {"dist": {"tarball": f"{base}/{file}", "integrity": integrity}}
            for manifest, file, integrity in packages[name]
        }
        latest = max(versions, key=lambda version: [*map(int, re.findall(r"\d+", version))])
        document = {"name": name, "dist-tags": {"latest": latest}, "versions": versions}
        return 200, {"Content-Type": "application/json"}, json.dumps(document).encode()

    return web(respond, tls)


def make_wheel(directory, name, source, requires=()):
    """Version 1.0 of a one-module project. Its command, also called `name`, runs the module's `main`."""
    module = name.replace("-", "_")
    info = f"{module}-1.0.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    contents = {
        f"{module}.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {module}:main\n",
    }
    contents[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*contents, f"{info}/RECORD"])
    with zipfile.ZipFile(Path(directory, f"{module}-1.0-py3-none-any.whl"), "w") as archive:
        for file, text in contents.items():
            archive.writestr(file, text)


def make_npm_package(directory, name, source):
    """Version 1.0.0 of a one-file package. Its command, also called `name`, runs that file."""
    manifest = json.dumps({"name": name, "version": "1.0.0", "bin": {name: "index.js"}})
    with tarfile.open(Path(directory, f"{name}-1.0.0.tgz"), "w:gz") as archive:
        for file, text in {"package.json": manifest, "index.js": f"#!/usr/bin/env node\n{source}"}.items():
            member = tarfile.TarInfo(f"package/{file}")
            member.size, member.mode = len(text.encode()), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))


def make_tls(directory, hosts=("localhost",)):
    """A context for servers on 127.0.0.1 or those hosts, and the file of the new CA that vouches for it."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    pem = serialization.Encoding.PEM

    def issue(name, public, *extensions):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("test CA", name))
        builder = x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number(), now - day, now + day)
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(pem)

    ca, chain = Path(directory, "ca.pem"), Path(directory, "server.pem")
    signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
    ca.write_bytes(issue("test CA", ca_key.public_key(), x509.BasicConstraints(True, None), signs_certificates))
    names = x509.SubjectAlternativeName([*map(x509.DNSName, hosts), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    chain.write_bytes(issue("localhost", key.public_key(), names) + secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(chain)
    return context, ca
