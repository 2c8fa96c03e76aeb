"""One guest, on a host without namespaces: its files, network, jobs and limits, and then its failing."""

import asyncio
import os
import signal
import socket
import subprocess
import types

import pytest

import loopback
from microvm.monitors import monitors
from safemcp import Commands, ConfinementError, Policy, Sandbox
from sandbox.conftest import Shell
from waiting import eventually, gone

pytestmark = [pytest.mark.microvm, pytest.mark.timeout(900)]

PATIENCE = 90
GIT = "export GIT_{AUTHOR,COMMITTER}_{NAME=a,EMAIL=a@example.org}\n"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def vm(tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    (work / "denied.key").write_text("canary")
    with loopback.tcp(loopback.echo) as allowed, loopback.tcp(loopback.echo) as other:
        limits = {"max_memory": 100 << 20, "max_processes": 30, "max_file_size": 4 << 20, "guest_memory": 512 << 20}
        commands = Commands(runtime="microvm", emulate=True, git_write=True, publish=[port := free_port()], **limits)
        policy = Policy(write=[work], deny=["*.key"], hosts=[allowed.host], without=["namespaces"], commands=commands)
        with Sandbox(policy) as sandbox:
            yield types.SimpleNamespace(
                sh=Shell(sandbox), sandbox=sandbox, work=work, allowed=allowed, other=other, port=port
            )
    assert not monitors()


def started(vm, script, **options):
    """A job that has printed its first line."""
    job = vm.sandbox.start(["bash", "-c", script], **options)
    assert eventually(lambda: job.read().stdout, PATIENCE).strip() == b"started"
    return job


def test_commands_share_one_kernel_that_is_not_the_hosts(vm):
    boot = "read id < /proc/sys/kernel/random/boot_id; echo $id"
    first = vm.sh.ok(f"{boot}; echo kept > /tmp/note; echo home > ~/note")
    assert first != subprocess.check_output(["bash", "-c", boot], text=True).strip()
    assert vm.sh.ok(f"{boot}; cat /tmp/note ~/note; ls /sys/class/net").split() == [first, "kept", "home", "lo"]
    assert any("not treat emulation as a security boundary" in line for line in vm.sandbox.warnings)


def test_the_monitor_is_confined(vm):
    [monitor] = monitors()
    with open(f"/proc/{monitor.pid}/status") as file:
        status = dict(line.rstrip("\n").split(":\t", 1) for line in file if ":\t" in line)
    assert (status["NoNewPrivs"], int(status["CapEff"], 16)) == ("1", 0)
    assert int(status["Seccomp_filters"]) >= 2  # ours, and its own
    assert not monitor.environ()


def test_names_are_guarded_and_refusals_are_explained(vm):
    result = vm.sh("cat denied.key; echo x > .envrc; echo fine > plain")
    assert sorted(os.path.basename(denial.target) for denial in result.denials) == [".envrc", "denied.key"]
    assert (result.stdout, (vm.work / ".envrc").exists(), (vm.work / "plain").read_text()) == (b"", False, "fine\n")


def test_files_behave_as_on_the_host(vm):
    script = """
    mkdir -p t/a; cd t; exec 3<> a/open; mv a b; echo one >&3; cat b/open
    rm b/open; echo two >&3; stat -Lc %s /dev/fd/3
    (umask 277; echo read-only > f); ln f g; ln -s f l; echo more > m; echo again >> m; truncate -s 7 m
    touch -d 2001-02-03 f; stat -c '%a %h %s' f m; date -r g +%F; cat l m; ls; rmdir b; cd ..; rm -rf t
    """
    expected = subprocess.check_output(["bash", "-ec", script], cwd=vm.work, text=True)
    assert vm.sh.ok(script) == expected.strip()


def test_git_commits_and_rebases_but_names_no_program(vm):
    script = """
    git init -q --template= repo; cd repo; git commit -qm one --allow-empty; echo 2 > f; git add f; git commit -qm two
    git rebase -qf HEAD~; git config core.pager evil || echo refused
    """
    assert vm.sh.ok(GIT + script) == "refused"
    assert subprocess.check_output(["git", "log", "--format=%s"], cwd=vm.work / "repo") == b"two\none\n"
    assert "evil" not in (vm.work / "repo/.git/config").read_text()


def test_only_an_allowed_host_is_reached(vm):
    talk = "exec 3<> /dev/tcp/127.0.0.1/{} && echo hello >&3 && read line <&3 && echo $line"
    assert vm.sh.ok(talk.format(vm.allowed.port)) == "hello"
    refused = vm.sh(talk.format(vm.other.port))
    assert (refused.exit_code, [denial.target for denial in refused.denials]) == (1, [vm.other.host])
    assert vm.other.connections == 0
    assert subprocess.check_output(["bash", "-c", talk.format(vm.other.port)]) == b"hello\n"


def test_a_published_port_and_another_command_reach_a_job(vm):
    job = started(vm, f"echo started; exec busybox nc -ll -p {vm.port} -e /bin/cat")

    def echoed():
        with socket.create_connection(("127.0.0.1", vm.port)) as client:
            client.sendall(b"hello")
            try:
                return client.recv(5)
            except ConnectionResetError:
                return None

    assert eventually(echoed, PATIENCE) == b"hello"
    assert vm.sh.ok(f"exec 3<> /dev/tcp/localhost/{vm.port}; echo inside >&3; read line <&3; echo $line") == "inside"
    job.stop()
    assert job.wait(PATIENCE)


def test_a_lock_holds_against_other_commands_and_the_host(vm):
    job = started(vm, "flock lock sh -c '/bin/true; echo started; read line'")
    assert vm.sh("flock -n lock true").exit_code == 1
    assert subprocess.call(["flock", "-n", vm.work / "lock", "true"]) == 1
    job.send(b"\n")
    job.wait()
    vm.sh.ok("flock -n lock true")


def test_a_job_sees_the_hosts_changes_and_takes_signals(vm):
    (vm.work / "live").write_text("before")
    job = started(vm, "trap 'echo bye; exit 3' USR1; : $(< live); echo started; read; cat live; read")
    (vm.work / "live").write_text("after it")
    job.send(b"\n")
    assert eventually(lambda: job.read().stdout, PATIENCE) == b"after it"
    job.signal(signal.SIGUSR1)
    job.wait()
    result = job.read()
    assert (result.stdout, result.exit_code) == (b"bye\n", 3)


def test_much_input_and_output_and_a_terminal(vm):
    data = os.urandom(2 << 20)
    assert vm.sandbox.run(["cat"], stdin=data, max_output=len(data)).stdout == data
    assert vm.sh.ok("test -t 0; read line; echo got $line > /dev/tty", stdin=b"typed\n", tty=True).endswith("got typed")
    assert vm.sandbox.run(["no-such-program"]).exit_code == 127


def test_nothing_survives_a_timeout_or_cancelling(vm):
    assert vm.sh("sleep 1000", timeout=1).timed_out

    async def cancel():
        script = f"trap '' TERM; setsid busybox nc -ll -p {vm.port} -e /bin/cat & : > begun; sleep 1000"
        task = asyncio.create_task(vm.sandbox.arun(["bash", "-c", script]))
        await asyncio.to_thread(eventually, (vm.work / "begun").exists, PATIENCE)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel())
    eventually(lambda: vm.sh.ok("cd /sys/fs/cgroup; echo */ | wc -w") == "1", PATIENCE)  # the asker's own


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        ("dd if=/dev/zero of=/dev/null bs=150M count=1", "memory"),
        ("for i in {1..40}; do read -t 1000 < <(sleep 1000) & done; wait", "processes"),
        ("exec dd if=/dev/zero of=big bs=1 seek=5M count=1", "file-size"),
    ],
)
def test_limits(vm, script, limit):
    result = vm.sh(script)
    assert result.exit_code > 128
    assert [(denial.kind, f"--max-{limit}" in denial.message) for denial in result.denials] == [("limit", True)]


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "it has ended"), (signal.SIGSTOP, "has not answered")])
def test_a_guest_that_crashes_or_hangs_is_replaced(vm, number, cause):
    job = started(vm, "echo started; read")
    [monitor] = monitors()
    monitor.send_signal(number)
    job.wait()
    with pytest.raises(ConfinementError, match=f"the microVM failed: .*{cause}"):
        job.read()
    eventually(lambda: gone(monitor.pid))
    assert vm.sh.ok("echo next > plain; cat plain") == "next"
