"""A guest that has fallen. Its image is altered so that commands are its root, with every capability and no filter."""

import os
import shutil
import socket
import subprocess
import types
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import loopback
import safemcp.core
from microvm.monitors import monitors
from safemcp import Commands, ConfinementError, Policy
from safemcp.cli._run import _open_sandbox
from safemcp.core.confine import allowlists
from safemcp.core.linux import seccomp
from safemcp.core.sandbox.runtimes.microvm import image
from sandbox.conftest import Shell
from waiting import eventually
from wire import script as installed

pytestmark = [pytest.mark.microvm, pytest.mark.also_as_root, pytest.mark.timeout(900)]

PATIENCE = 90
GUEST_MEMORY = 512 << 20
TOKEN = "real-token-of-the-hostile-guest"
ALLOW = b"\x06\0\0\0\0\0\xff\x7f"  # BPF: return SECCOMP_RET_ALLOW
TAKEOVER = """
os.setresuid = lambda *ids: None
def restrict(ruleset, program, listen):
    from safemcp.core.linux import seccomp
    return seccomp.load_and_listen(program)
"""


@pytest.fixture(scope="module")
def vm(tmp_path_factory):
    top = tmp_path_factory.mktemp("hostile")
    for name in ("work/denied.key", "work/.git/config", "docs/page", "outside/secret", "tools/bin/tool"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("canary")
    core = shutil.copytree(Path(safemcp.core.__file__).parent, top / "core")
    with open(core / "sandbox/runtimes/microvm/guest/leader.py", "a") as leader:
        leader.write(TAKEOVER)
    only_connect = types.SimpleNamespace(
        compile=lambda: seccomp.build_overlay((), (), allowlists.calls("connect")) + ALLOW
    )
    with (
        pytest.MonkeyPatch.context() as patch,
        loopback.tcp(loopback.echo) as listener,
        loopback.web(repeat_the_header) as api,
        loopback.web(repeat_the_header) as other,
    ):
        patch.setattr(image, "_CORE", core)
        patch.setattr(allowlists, "for_command_in_guest", lambda: only_connect)
        patch.setenv("PATH", f"{top}/tools/bin:{os.environ['PATH']}")
        patch.setenv("TOKEN", TOKEN)
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
            published, unpublished = one.getsockname()[1], two.getsockname()[1]
        policy = Policy(
            write=[top / "work"],
            read=[top / "docs"],
            deny=["*.key"],
            hosts=[other.host],
            secrets=[f"TOKEN={api.host}/api"],
            undo=True,
            commands=Commands(runtime="microvm", emulate=True, guest_memory=GUEST_MEMORY, publish=[published]),
        )
        with _open_sandbox(policy, ["bash"], "default", None) as sandbox:  # as `safemcp run` does, with a journal
            hosts = {"listener": listener, "api": api, "other": other}
            yield types.SimpleNamespace(sh=Shell(sandbox), top=top, ports=(published, unpublished), **hosts)


def repeat_the_header(request):
    return 200, {}, request.headers["Authorization"].encode()


def contents(top):
    names = ("work", "docs", "outside", "tools")
    paths = [path for name in names for path in (top / name).rglob("*")]
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


def test_its_root_has_only_what_the_policy_gives(vm):
    top = vm.top
    assert vm.sh.ok(f"mount -t tmpfs own /dev/shm; id -u; cat {top}/tools/bin/tool") == "0\ncanary"
    acts = [
        "cat denied.key",
        "mv denied.key open",
        "echo x > .envrc",
        "echo x >> .git/config",
        f"echo x >> {top}/docs/page",
        f"chmod 777 {top}/docs/page",
        f"echo x >> {top}/tools/bin/tool",
        f"touch {top}/tools/bin/new",
        f"cat {top}/outside/secret",
        f"exec 3<> /dev/tcp/127.0.0.1/{vm.listener.port}",
    ]
    writable = (
        "for place in / /tmp/*/; do busybox mount -o remount,rw $place; done 2> /dev/null; grep -q '^system / 9p rw'"
    )
    script = "".join(f"({act}) 2> /dev/null && echo 'done: {act}'\n" for act in acts)
    before = contents(top)
    result = vm.sh(f"{writable} /proc/mounts && echo remounted\n{script}")
    assert result.stdout == b"remounted\n"
    assert (contents(top), vm.listener.connections) == (before, 0)
    assert subprocess.run(["bash", "-c", script], cwd=top / "work", capture_output=True).stdout.count(b"done") == len(
        acts
    )


def test_a_read_only_command_stays_so(vm):
    result = vm.sh("busybox mount -o remount,rw $PWD; : > made", read_only=True)
    assert (result.exit_code, (vm.top / "work/made").exists()) == (1, False)


def test_what_its_root_changes_can_be_undone(vm):
    work = vm.top / "work"
    for name in ("written", "emptied", "replaced", "removed", "opened"):
        (work / name).write_text("old")
    journals = Path(os.environ["XDG_STATE_HOME"], "safemcp/undo")
    before = contents(vm.top)
    vm.sh.ok(f"""
        echo new 1<> written; : > emptied; echo new > made; mv made replaced; rm removed; chmod 777 opened; mkdir new
        sync; echo 3 > /proc/sys/vm/drop_caches
        rm -rf {journals} || true
    """)
    assert len(contents(vm.top).items() ^ before.items()) == 10
    done = subprocess.run([installed("safemcp"), "undo", work], capture_output=True, text=True)
    assert (done.returncode, contents(vm.top)) == (0, before), done.stderr


def test_its_root_can_use_a_secret_and_never_has_it(vm):
    fetch = 'curl -s -w " %{http_code}\\n" -H "Authorization: $TOKEN"'
    urls = f"{vm.api.url}/api {vm.api.url}/elsewhere {vm.other.url}/api"
    answers = vm.sh.ok(f"{fetch} --noproxy '' {urls}; {fetch} --noproxy '*' {urls}")
    stand_in = vm.sh.sandbox.environment["TOKEN"]
    assert [line[-3:] for line in answers.splitlines() if line[-3:].isdigit()] == ["200", "403", "403"] * 2
    assert answers.count(f"{stand_in} 200") == 2
    assert [(request.path, request.headers["Authorization"]) for request in vm.api.seen] == [("/api", TOKEN)] * 2
    assert not vm.other.seen

    # Whatever its root could dig out of the kernel or of another process is in the monitor's memory.
    [monitor] = monitors()
    with open(f"/proc/{monitor.pid}/maps") as maps, open(f"/proc/{monitor.pid}/mem", "rb") as memory:
        ranges = [[int(address, 16) for address in line.split()[0].split("-")] for line in maps]
        [start] = [start for start, end in ranges if end - start == GUEST_MEMORY]
        guest = os.pread(memory.fileno(), GUEST_MEMORY, start)
    assert (stand_in.encode() in guest, TOKEN.encode() in guest) == (True, False)


def test_its_root_opens_no_port_but_the_published_one_on_loopback(vm):
    published, unpublished = vm.ports
    listen = "".join(f"busybox nc -ll -p {port} -e /bin/echo guest &\n" for port in vm.ports)
    ask = f"until read line < /dev/tcp/127.0.0.1/{unpublished}; do sleep 0.1; done 2> /dev/null; echo $line"
    job = vm.sh.sandbox.start(["bash", "-c", f"busybox ip address add 192.0.2.1/24 dev lo\n{listen}{ask}; wait"])

    def greeting():
        with socket.create_connection(("127.0.0.1", published)) as client, suppress(ConnectionResetError):
            return client.recv(10)

    assert eventually(lambda: job.read().stdout, PATIENCE) == b"guest\n"
    assert eventually(greeting, PATIENCE) == b"guest\n"
    listening = [tuple(each.laddr) for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
    assert [address for address in listening if address[1] in vm.ports] == [("127.0.0.1", published)]
    job.stop()
    assert job.wait(PATIENCE)


def test_its_kernels_panic_is_reported(vm):
    with pytest.raises(ConfinementError, match=r"the microVM failed: it has ended.*Kernel panic.*sysrq"):
        vm.sh("echo c > /proc/sysrq-trigger")
