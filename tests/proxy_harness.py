"""The proxy alone, on a thread. Names go to a stub resolver, and lead only to servers that the tests start."""

import asyncio
import contextlib
import select
import socket
import ssl
import threading

import dns.message
import pytest

import loopback
from safemcp.core.egress import hosts_file as hosts_module
from safemcp.core.egress import service
from safemcp.core.policy.hosts import Hosts
from safemcp.core.policy.upstream import Upstreams
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.messages import AnswerNames, Asking, Denied, NotConnected, Ready, Serve


class Proxy:
    """The sandbox's side of the channel, for one command. With a `process`, that is the proxy."""

    def __init__(self, stack, patterns, upstreams=None, process=None):
        self.stack, self.patterns, self.asked, self.errors = stack, patterns, [], []
        self.upstreams, self.addresses = upstreams or Upstreams(), {}
        self.channel, theirs = map(stack.enter_context, Channel.pair())
        self.events, self.far_events = map(stack.enter_context, Channel.pair())
        thread = threading.Thread(target=lambda: asyncio.run(self.run(theirs, Hosts(patterns))))
        if process:
            self.channel, thread = process.channel, threading.Thread(target=process.wait)
        thread.start()
        self.recording, self.recorded, self._denials, self._lock = True, [], [], threading.Lock()
        recorder = threading.Thread(target=self._record, args=[thread])
        recorder.start()
        stack.callback(lambda: (self.channel.close(), thread.join(), recorder.join()))

    def _record(self, proxy_thread):
        while proxy_thread.is_alive():
            select.select([self.events], [], [], 0.01)
            self._hear()

    def _hear(self):
        with self._lock:
            while select.select([self.events], [], [], 0)[0]:
                report = self.events.receive(Asking, Denied)
                if isinstance(report, Denied):
                    self._denials.append([report.kind, report.target, report.message])
                    continue
                with Channel(report.answer.fd) as answer:
                    if self.recording:
                        self.recorded.append(report.resource)
                        answer.send(Ready())

    async def run(self, channel, hosts):
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: self.errors.append(context))
        await service.serve(channel, service.Setup(hosts, self.upstreams), self.resolve)

    async def resolve(self, name):
        self.asked.append(name)
        if name == "slow.test":
            await asyncio.Event().wait()
        if name == "missing.test":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        if name in self.addresses:
            return self.addresses[name]
        return ["::ffff:127.0.0.1" if name == "wrapped.test" else "127.0.0.1"]

    def hand(self, stream, *, listening=False, target=None, hosts=None):
        with stream:
            given, events = Descriptor(stream.fileno()), Descriptor(self.far_events.fileno())
            self.channel.send(Serve(given, listening, target, self.patterns if hosts is None else hosts, events, True))

    def connect(self, **message):
        ours, theirs = socket.socketpair()
        ours.settimeout(30)
        self.hand(theirs, **message)
        return self.stack.enter_context(ours)

    def ask(self, text, **message):
        """Send all of this, and read to the end."""
        with self.connect(**message) as stream:
            stream.sendall(text.encode("latin-1"))
            stream.shutdown(socket.SHUT_WR)
            return everything(stream)

    def dial(self, address, port, *, patient=True):
        """As for a trapped `connect`: the stream, and the errno or 0."""
        ours, theirs = socket.socketpair()
        ours.settimeout(30)
        answer, far = Channel.pair()
        with answer:
            with theirs, far:
                given, events, reply = (Descriptor(each.fileno()) for each in (theirs, self.far_events, far))
                self.channel.send(Serve(given, False, (address, port), self.patterns, events, True, reply, patient))
            outcome = answer.receive(Ready, NotConnected)
        return self.stack.enter_context(ours), 0 if isinstance(outcome, Ready) else outcome.code

    def hand_names(self, stream, hosts=None):
        with stream:
            given, events = Descriptor(stream.fileno()), Descriptor(self.far_events.fileno())
            self.channel.send(AnswerNames(given, self.patterns if hosts is None else hosts, events))

    def names(self, hosts=None):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.settimeout(30)
        self.hand_names(theirs, hosts)
        return self.stack.enter_context(ours)

    def look_up(self, name, kind="A", hosts=None):
        """The addresses, or the name of the error."""
        query = dns.message.make_query(name, kind, use_edns=True)
        with self.names(hosts) as stream:
            stream.send(query.to_wire())
            reply = dns.message.from_wire(stream.recv(4096))
        assert query.is_response(reply)
        return reply.rcode().name if reply.rcode() else [str(each) for records in reply.answer for each in records]

    def denials(self):
        self._hear()
        return self._denials


@pytest.fixture
def hosts_file(tmp_path, monkeypatch):
    path = tmp_path / "hosts"
    path.write_text("127.0.0.1 localhost\n")
    monkeypatch.setattr(hosts_module, "PATH", str(path))
    return path


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack, hosts_file):
    started = []
    yield lambda *patterns, via=None: started.append(Proxy(stack, patterns, via)) or started[-1]
    stack.close()
    assert not [error for proxy in started for error in proxy.errors]


@pytest.fixture
def web(stack):
    return stack.enter_context(loopback.web(lambda request: (200, {}, request.body or b"hello")))


@pytest.fixture
def echo(stack):
    return stack.enter_context(loopback.tcp(loopback.echo))


def everything(stream):
    return b"".join(iter(lambda: stream.recv(1 << 20), b""))


def get(where, headers="", method="GET"):
    return f"{method} http://{where}/ HTTP/1.1\r\nHost: x\r\n{headers}\r\n"


def connect(where):
    return f"CONNECT {where} HTTP/1.1\r\nHost: x\r\n\r\n"


def status(reply):
    return int(reply.split()[1])


def client_hello(name, version=None):
    """A real one, as a single record."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    if version:
        context.maximum_version = version
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()
