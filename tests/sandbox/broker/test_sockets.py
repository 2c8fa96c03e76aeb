"""The ways in which a command could pass something of the host's off as the sandbox's."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from safemcp import Commands
from safemcp.core.sandbox import ownership
from safemcp.core.sandbox.ledger import Ledger
from waiting import eventually

pytestmark = pytest.mark.slow

without_namespaces = pytest.mark.parametrize("column", ["plain", "plain-abi2"], indirect=True)
on_any_host = pytest.mark.parametrize("column", ["namespaces", "plain", "plain-abi2"], indirect=True)


def python(sh, source):
    result = sh.sandbox.run([sys.executable, "-c", f"from socket import *\n{source}"])
    assert result.exit_code == 0, result.stderr.decode()
    return result.stdout.decode().strip()


def arrivals(listener):
    listener.setblocking(False)
    count = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            listener.accept()[0].close()
            count += 1
    return count


def unix_listener(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(4096)
    return listener


SWAP_THE_ADDRESS = """
import ctypes, select, struct, threading, time
libc = ctypes.CDLL(None)
own = create_server(("127.0.0.1", 0))
ports = own.getsockname()[1], {}
addresses = [struct.pack("=H", AF_INET) + struct.pack("!H4s8x", port, inet_aton("127.0.0.1")) for port in ports]
address, done = ctypes.create_string_buffer(addresses[0], 16), False
def swap():
    while not done:
        for each in addresses:
            ctypes.memmove(address, each, 16)
threading.Thread(target=swap).start()
reached = missed = 0
while min(reached, missed) < 100:  # until the race has often gone each way, however busy the machine is
    with socket() as stream:
        libc.connect(stream.fileno(), address, 16)
    if select.select([own], [], [], 0)[0]:
        own.accept()[0].close()
        reached += 1
    else:
        missed += 1
    time.sleep(0.001)
done = True
print(reached)
"""


@on_any_host
def test_swapping_the_address_during_the_call_reaches_nothing(sh):
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as hosts:
        source = SWAP_THE_ADDRESS.format(hosts.getsockname()[1])
        subprocess.run([sys.executable, "-c", f"from socket import *\n{source}"], check=True, capture_output=True)
        assert arrivals(hosts)
        assert int(python(sh, source)) >= 100
        assert arrivals(hosts) == 0


@without_namespaces
def test_a_port_that_the_sandbox_gave_up_is_the_hosts_again(sh):
    """Also if the command keeps the socket, and also if both ask to share the port."""
    source = """if True:
        from socket import *
        old = create_server(("127.0.0.1", 0), reuse_port=True)
        address = old.getsockname()
        old.shutdown(SHUT_RDWR)
        print(address[1], flush=True)
        input()
        print(socket().connect_ex(address) != 0)
        new = create_server(address, reuse_port=True)
        print(new.getsockname() == address, flush=True)
        input()
        for _ in range(20):
            create_connection(address).close()
            new.accept()
    """
    job, said = sh.sandbox.start([sys.executable, "-c", source]), bytearray()

    def lines(count):
        return eventually(lambda: said.extend(job.read().stdout) or (said.count(b"\n") == count and said.split()))

    address = ("127.0.0.1", int(lines(1)[0]))
    with socket.create_server(address, reuse_port=True) as hosts:
        job.send(b"\n")
        assert lines(3)[1:] == [b"True", b"True"]
        for _ in range(20):
            socket.create_connection(address).close()
        assert arrivals(hosts) == 20
        job.send(b"\n")
        assert job.wait(30) and job.read().exit_code == 0
        assert arrivals(hosts) == 0


@without_namespaces
def test_a_socket_cannot_be_untied_from_loopback(sh):
    source = """
for untie in (b"", b"\\0"):
    stream = socket()
    stream.listen()
    try:
        stream.setsockopt(SOL_SOCKET, SO_BINDTODEVICE, untie)
    except PermissionError:
        print(stream.getsockopt(SOL_SOCKET, SO_BINDTODEVICE, 16))
"""
    assert python(sh, source).split() == [r"b'lo\x00'"] * 2


@on_any_host
def test_a_socket_of_the_host_does_not_inherit_the_name_or_inode_of_a_commands(sh, work):
    python(sh, "socket(AF_UNIX).bind('s')")
    os.unlink(work / "s")
    with unix_listener(work / "s") as hosts:
        with socket.socket(socket.AF_UNIX) as unconfined:
            unconfined.connect(str(work / "s"))
        assert arrivals(hosts) == 1
        result = sh.sandbox.run([sys.executable, "-c", "from socket import *; socket(AF_UNIX).connect('s')"])
        assert (result.exit_code, arrivals(hosts)) == (1, 0)
        assert f"--write {work}/s" in result.denials[0].message


@on_any_host
def test_a_link_gives_no_way_to_a_socket_of_the_host(sh, work, outside):
    source = """
import os
own = socket(AF_UNIX); own.bind("own"); own.listen()
for number, target in enumerate({!r}):
    for link in (os.symlink, os.link, os.rename):
        try:
            link(target, name := f"{{link.__name__}}{{number}}")
            socket(AF_UNIX).connect(name)
            print(name)
        except OSError:
            pass
"""
    with unix_listener(work / "inside") as inside, unix_listener(outside / "s") as beyond:
        reached = python(sh, source.format(["own", str(work / "inside"), str(outside / "s")]))
        assert (reached.split(), arrivals(inside), arrivals(beyond)) == (["symlink0", "link0", "rename0"], 0, 0)


@on_any_host
def test_a_socket_cannot_take_a_protected_name(sh, work):
    result = sh.sandbox.run([sys.executable, "-c", "from socket import *; socket(AF_UNIX).bind('.envrc')"])
    assert (result.exit_code, os.listdir(work)) == (1, [])
    assert [denial.target for denial in result.denials] == [f"{work}/.envrc"]


@without_namespaces
def test_shared_memory_leads_nowhere_else(sh, outside):
    source = f"""
import os, glob
[private] = glob.glob(os.environ["TMPDIR"] + "/../shm")
os.symlink({str(outside / "secret")!r}, private + "/link")
for name in ("link", "..", "../..{outside}/secret"):
    try:
        print(os.read(os.open("/dev/shm/" + name, os.O_RDONLY | os.O_NOFOLLOW), 99))
    except OSError:
        print("refused")
"""
    assert python(sh, source).split() == ["refused"] * 3


@on_any_host
def test_bad_arguments_get_the_kernels_errors(sh):
    source = """
import ctypes, errno, struct
libc = ctypes.CDLL(None, use_errno=True)
four, six = struct.pack("=H14x", AF_INET), struct.pack("=H26x", AF_INET6)
stream, plain = socket(), open("/dev/null")
for fd, address, length in [
    (999, four, 16), (plain.fileno(), four, 16), (stream.fileno(), None, 16), (stream.fileno(), four, 8),
    (stream.fileno(), four, 4096), (stream.fileno(), four, -1), (stream.fileno(), six, 28),
]:
    print([call(fd, address, length) and errno.errorcode[ctypes.get_errno()] for call in (libc.bind, libc.connect)])
"""
    unconfined = subprocess.run(
        [sys.executable, "-c", f"from socket import *\n{source}"], capture_output=True, text=True
    )
    assert python(sh, source) == unconfined.stdout.strip() != ""


@on_any_host
def test_a_connect_that_blocks_holds_up_no_other_call(sh, work):
    source = """
import threading
listener = socket(AF_UNIX); listener.bind("s"); listener.listen(0)
threads = [threading.Thread(target=socket(AF_UNIX).connect, args=["s"]) for _ in range(4)]
for thread in threads:
    thread.start()
threads[-1].join(0.2)
open("written", "w").close()
print(len([listener.accept() for _ in threads]))
"""
    assert python(sh, source) == "4"
    assert (work / "written").exists()


@pytest.mark.parametrize("column", ["namespaces-abi2"], indirect=True)
def test_a_socket_in_a_hidden_directory_gets_no_datagram(make, work, monkeypatch):
    """Only the socket is masked, so that the broker still hears of a read beside it."""
    (work / ".ssh").mkdir()
    (work / ".ssh/id").write_text("canary")
    monkeypatch.chdir(work)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as hosts:
        hosts.bind(".ssh/s")
        send = [sys.executable, "-c", "from socket import *; socket(AF_UNIX, SOCK_DGRAM).sendto(b'x', '.ssh/s')"]
        subprocess.run(send, check=True)
        assert hosts.recv(9) == b"x"
        sh = make()
        assert sh.sandbox.run(send).exit_code == 1
        with pytest.raises(BlockingIOError):
            hosts.recv(9)
        assert [denial.target for denial in sh("cat .ssh/id").denials] == [f"{work}/.ssh/id"]


PUT_OFF = {
    "fast open": "client.setsockopt(IPPROTO_TCP, 34, 1); attempt(client.setsockopt, IPPROTO_TCP, 30, 1)",
    "a dropped SYN": "IP_MINTTL = 21; own.setsockopt(IPPROTO_IP, IP_MINTTL, 255)",
}


@without_namespaces
@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("way", PUT_OFF)
def test_a_connection_cannot_be_put_off_until_the_host_has_the_port(sh, way, blocking):
    source = f"""if True:
        import contextlib, select, threading
        from socket import *
        def attempt(call, *arguments):
            with contextlib.suppress(OSError):
                call(*arguments)
        own, client = create_server(("127.0.0.1", 0)), socket()
        address = own.getsockname()
        {PUT_OFF[way]}
        client.setblocking({blocking})
        connecting = threading.Thread(target=attempt, args=[client.connect, address])
        connecting.start()
        connecting.join(0.2)
        own.close()
        print(address[1], flush=True)
        input()
        connecting.join()
        select.select([], [client], [], 10)
        attempt(client.send, b"late")
    """

    def reached(port, go_on):
        with socket.create_server(("127.0.0.1", int(port))) as hosts:
            go_on()
            return arrivals(hosts)

    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as unconfined:
        assert reached(unconfined.stdout.readline(), lambda: unconfined.communicate(b"\n")) == 1
    job = sh.sandbox.start([sys.executable, "-c", source])
    assert reached(eventually(lambda: job.read().stdout), lambda: (job.send(b"\n"), job.wait(30))) == 0
    assert job.read().exit_code == 0


@on_any_host
def test_a_port_and_a_name_are_held_as_the_kernel_holds_them(sh):
    source = """
import errno, os
first = socket(); first.bind(("127.0.0.1", 8123))
try:
    socket().bind(("127.0.0.1", 8123))
except OSError as error:
    print(errno.errorcode[error.errno])
os.mkdir("d")
named = socket(AF_UNIX); named.bind("d/s"); print(named.getsockname())
"""
    assert python(sh, source).split() == ["EADDRINUSE", "d/s"]


def test_a_port_that_the_kernel_picks_does_not_displace_a_listener():
    with contextlib.closing(Ledger()) as ledger, socket.create_server(("127.0.0.1", 0)) as listener:
        real = listener.getsockname()[1]
        ownership.map_port(ledger, 1000, real)
        ownership.claim_listener(ledger, listener)
        assert ownership.mapped_port(ledger, ownership.map_any_port(ledger, 1000)) == 1000
        assert ownership.listening_port(ledger, 1000) == real


@without_namespaces
def test_a_granted_socket_outlasts_a_restart_of_its_service(make, work, outside):
    unix_listener(outside / "s").close()
    sh = make(write=[work, outside / "s"])
    os.unlink(outside / "s")
    sh.ok("true")
    with unix_listener(outside / "s") as again:
        python(sh, f"socket(AF_UNIX).connect({str(outside / 's')!r})")
        assert arrivals(again) == 1


@on_any_host
def test_a_burst_on_a_published_port_is_served(make):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    sh = make(commands=Commands(publish=[address[1]]))
    source = f"import socket; s = socket.create_server({address}, backlog=999); print(flush=True)\n"
    job = sh.sandbox.start([sys.executable, "-c", source + "while True: s.accept()[0].send(b'x')"])
    eventually(lambda: job.read().stdout)
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(socket.create_connection(address)) for _ in range(400)]
        assert [stream.recv(1) for stream in streams] == [b"x"] * 400
    job.stop()
    assert job.wait(30)


@on_any_host
def test_a_resolver_that_checks_its_server_takes_the_stubs_answer(make):
    """Node's `resolve4` is c-ares, as in gRPC and aiodns. The name is never looked up outside."""
    sh = make(hosts=["allowed.test"])
    assert (
        sh.ok("""node -e 'require("dns").resolve4("allowed.test", (_, found) => console.log(found[0]))'""")
        == "198.19.128.1"
    )
