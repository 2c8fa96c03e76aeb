"""A small world for the product to run in, made of namespaces. It has no route to any real network.

    machine (11.0.0.1) ── veth ── outside (11.0.0.2, 11.0.0.3, the name server and a company's proxy)

The machine has its own hosts file, resolv.conf, /dev/shm and System V tables. Programs run there as an ordinary user,
whoever runs the tests. The mocks are threads of the test's process, on sockets that were made in either namespace.
"""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import loopback
from network.name_server import NameServer
from waiting import eventually
from wire import Wire, script

# The proxy takes the ranges for documentation as private, so these are ordinary addresses.
MACHINE, PUBLIC, OTHER_PUBLIC, NAME_SERVER = "11.0.0.1", "11.0.0.2", "11.0.0.3", "11.0.0.53"
MACHINE_V6, OUTSIDE_V6 = "fd00::1", "fd00::2"
COMPANY = "10.9.0.2"
LOCAL_NAME_SERVER = "127.0.0.11"  # where Docker puts its own

FILES = {
    "hosts": f"127.0.0.1 localhost\n::1 localhost\n{PUBLIC} listed.test\n",
    "resolv.conf": f"nameserver {NAME_SERVER}\n",
    "passwd": "root:x:0:0::/root:/bin/sh\ntester:x:1000:1000::/:/bin/sh\n",
    "group": "root:x:0:\ntester:x:1000:\n",
}
AS_TESTER = ["unshare", "--map-user=1000", "--map-group=1000"]

# Keeps a namespace alive, and makes sockets in it, until its input ends.
HOLDER = """
import socket
channel = socket.socket(fileno=0)
while request := channel.recv(2):
    with socket.socket(*request) as made:
        socket.send_fds(channel, [b"."], [made.fileno()])
"""
# Docker's default profile refuses this call.
WITHOUT_PIDFD_GETFD = """
import errno, os, sys, pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.ERRNO(errno.EPERM), "pidfd_getfd")
rules.load()
os.execv(sys.argv[1], sys.argv[1:])
"""


def python(source, *arguments):
    """A shell command that runs this source."""
    return shlex.join(["python", "-uc", source, *map(str, arguments)])


def postgres_programs():
    return max(Path("/usr/lib/postgresql").glob("*/bin"))


class Host:
    """One of the two network namespaces. What `run` and `start` run there is not confined."""

    def __init__(self, world, unshare):
        self._world, self._lock = world, threading.Lock()
        self._channel, theirs = socket.socketpair()
        with theirs:
            holder = subprocess.Popen([*unshare, sys.executable, "-ISc", HOLDER], stdin=theirs)
        world.stack.enter_context(holder)
        world.stack.enter_context(self._channel)
        self.socket().close()  # it answers once the namespaces exist
        self.pid = holder.pid
        self.as_root = ["nsenter", f"--target={self.pid}", "--preserve-credentials", "-U", "-m", "-n", "-i"]
        self.as_user = [*self.as_root, *AS_TESTER]

    def configure(self, commands):
        environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        subprocess.run([*self.as_root, "sh", "-ec", commands], env=environment, check=True)

    def socket(self, address="", kind=socket.SOCK_STREAM):
        with self._lock:
            self._channel.send(bytes([socket.AF_INET6 if ":" in address else socket.AF_INET, kind]))
            _, (descriptor,), _, _ = socket.recv_fds(self._channel, 1, 1)
        os.set_inheritable(descriptor, False)
        return socket.socket(fileno=descriptor)

    def listener(self, address, port=0):
        listener = self.socket(address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address, port))
        listener.listen()
        return listener

    def greeter(self, greeting, address, port=0):
        """A server that says one thing to each client."""
        return loopback.tcp(lambda stream: stream.sendall(greeting.encode()), self.listener(address, port))

    def hear(self, address, port):
        """What the server there says first, or None if the connection is refused."""
        with self.socket(address) as stream, contextlib.suppress(ConnectionError):
            stream.settimeout(30)
            stream.connect((address, port))
            return stream.recv(100).decode()
        return None

    def listening(self):
        """The address and port of each TCP listener."""
        return [line.split()[3] for line in self.ok("ss -Hltn").splitlines()]

    def _argv(self, command, cwd):
        return [*self.as_user, "env", f"--chdir={cwd or self._world.top}", "bash", "-eo", "pipefail", "-c", command]

    def run(self, command, cwd=None):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 60}
        return subprocess.run(self._argv(command, cwd), env=self._world.environment, **options)

    def ok(self, command, cwd=None):
        result = self.run(command, cwd)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    @contextlib.contextmanager
    def start(self, program, listens_on=None):
        """Waits until the program listens on that ADDRESS:PORT, or else gives the first line that it prints."""
        argv = self._argv(f"exec {program}", None)
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(argv, env=self._world.environment, **options) as process:
            try:
                if listens_on:
                    yield eventually(lambda: listens_on in self.listening())
                else:
                    yield process.stdout.readline().strip()
            finally:
                process.terminate()


class Shell(Wire):
    """The shell server, on the machine."""

    def data(self, tool, /, **arguments):
        result = self.call(tool, **arguments)
        assert not result.get("isError"), result
        return result["structuredContent"]

    def run(self, command):
        return self.data("run_command", command=f"set -eo pipefail; {command}", timeout=60)

    def output(self, command):
        """The output of a command that must succeed, and be refused no connection."""
        result = self.run(command)
        assert result["exit_code"] == 0, result
        assert not [denial for denial in result["denials"] if denial["kind"] == "network"], result
        return result["stdout"].strip()

    def advice(self, command):
        """What the denials say, for a command that must fail."""
        result = self.run(command)
        assert result["exit_code"] and not result["timed_out"], result
        return " ".join(denial["message"] for denial in result["denials"])

    @contextlib.contextmanager
    def job(self, command):
        """Gives the first output of a command, which goes on running."""
        handle = self.data("start_command", command=command)["handle"]
        try:
            first = self.data("read_output", handle=handle, wait=60, until="output")
            assert first["exit_code"] is None and not first["stderr"], first
            yield first["stdout"].strip()
        finally:
            self.call("stop_command", handle=handle)


class World:
    def __init__(self, top, stack):
        self.top, self.stack = top, stack
        path = f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin"
        self.environment = {"PATH": path, "HOME": str(self.directory()), "LANG": "C.UTF-8"}
        self.machine = Host(self, ["unshare", "--map-root-user", "--mount", "--net", "--ipc"])
        for name, text in FILES.items():
            (top / name).write_text(text)
            self.machine.configure(f"mount --bind {shlex.quote(str(top / name))} /etc/{name}")
        self.outside = Host(self, [*self.machine.as_root, "unshare", "--net"])
        self.machine.configure(f"""
            mount -t tmpfs tmpfs /dev/shm
            ip link add name wire type veth peer name wire netns {self.outside.pid}
            ip address add {MACHINE}/24 dev wire
            ip address add {MACHINE_V6}/64 dev wire nodad
            ip link set lo up
            ip link set wire up
            ip route add {COMPANY} dev wire
        """)
        self.outside.configure(f"""
            for each in {PUBLIC} {OTHER_PUBLIC} {NAME_SERVER} {COMPANY}; do ip address add $each/24 dev wire; done
            ip address add {OUTSIDE_V6}/64 dev wire nodad
            ip link set lo up
            ip link set wire up
        """)
        eventually(lambda: "state UP" in self.machine.ok("ip link show wire"))
        self.dns = NameServer()
        for host, address in ((self.outside, NAME_SERVER), (self.machine, LOCAL_NAME_SERVER)):
            stack.enter_context(self.dns.serving(host.socket(kind=socket.SOCK_DGRAM), address))

    def site(self, address, port, tls=None):
        """A web server outside. It answers with its address, and redirects /to/URL."""

        def respond(request):
            if request.path.startswith("/to/"):
                return 302, {"Location": request.path.removeprefix("/to/")}, b""
            return 200, {}, f"page of {address}".encode()

        return self.stack.enter_context(loopback.web(respond, tls, self.outside.listener(address, port)))

    def directory(self):
        return Path(tempfile.mkdtemp(dir=self.top, prefix=""))

    def shell(self, *flags, variables=None, like_docker=False):
        """A shell server whose one directory is its `work`."""
        work = self.directory()
        wrapper = [sys.executable, "-c", WITHOUT_PIDFD_GETFD] if like_docker else []
        argv = [*self.machine.as_user, *wrapper, script("safemcp-shell"), work, *flags]
        server = Shell(*argv, env=self.environment | (variables or {}))
        server.work = work
        return server

    def safemcp_run(self, flags, command):
        """A shell command that runs another in a sandbox of its own."""
        return f"safemcp run {shlex.join(map(str, [self.directory(), *flags]))} -- {command}"
