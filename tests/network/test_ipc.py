"""The processes of a sandbox talk through unix sockets, shared memory and semaphores. The host's stay closed."""

import shlex

import pytest

from network.programs import greet, hear
from network.world import postgres_programs, python
from waiting import eventually

pytestmark = pytest.mark.slow

SYSTEM_V = """
import ctypes, os, struct, sys
libc = ctypes.CDLL(None, use_errno=True)
libc.shmat.restype = ctypes.c_long
CREATE, GETVAL = 0o1600, 12
key = int(sys.argv[1])
def checked(result):
    return sys.exit(os.strerror(ctypes.get_errno())) if result == -1 else result
"""
MAKE = f"""{SYSTEM_V}
memory, semaphore = checked(libc.shmget(key, 4096, CREATE)), checked(libc.semget(key, 1, CREATE))
ctypes.memmove(checked(libc.shmat(memory, None, 0)), sys.argv[2].encode(), len(sys.argv[2]))
checked(libc.semop(semaphore, struct.pack("Hhh", 0, 7, 0), 1))
print(memory, semaphore)
"""
READ = f"""{SYSTEM_V}
memory, semaphore = checked(libc.shmget(key, 0, 0)), checked(libc.semget(key, 0, 0))
print(ctypes.string_at(checked(libc.shmat(memory, None, 0))).decode(), checked(libc.semctl(semaphore, 0, GETVAL)))
"""
ATTACH_BY_ID = f"{SYSTEM_V}print(ctypes.string_at(checked(libc.shmat(key, None, 0))).decode())"
POOL = """
import multiprocessing, sys
context = multiprocessing.get_context(sys.argv[1])
with context.Pool(2) as pool:
    print(pool.map(abs, [-1, -2]))
"""
SHARE = """
import signal, sys
from multiprocessing.shared_memory import SharedMemory
memory = SharedMemory(sys.argv[1], create=True, size=6)
memory.buf[:6] = b"shared"
sys.stdout.write("ready\\n")
signal.pause()
"""
LOOK = "import sys, _posixshmem, os; print(os.read(_posixshmem.shm_open(sys.argv[1], os.O_RDWR), 6).decode())"
LEAVE = "import _posixshmem, os; _posixshmem.shm_open('/left', os.O_RDWR | os.O_CREAT); print('left')"
TABLES = "ls -A /dev/shm; ipcs"


@pytest.fixture(scope="module")
def granted(world):
    """The path of a host's socket that the operator grants. Its directory is not granted."""
    path = world.directory() / "granted"
    with world.machine.start(greet("granted", path)):
        yield path


@pytest.fixture(scope="module")
def shell(world, kind, granted):
    with world.shell(*kind, "--read-only", granted) as server:
        yield server


@pytest.mark.parametrize("place", ["grant", "relative", "TMPDIR", "abstract"])
def test_commands_talk_over_a_unix_socket(shell, place):
    temporary = shell.output("echo $TMPDIR")
    where = {"grant": shell.work / "a", "relative": "b", "TMPDIR": f"{temporary}/c", "abstract": "@ours"}[place]
    with shell.job(greet("ours", where)):
        assert shell.output(hear(where)) == "ours"


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_pool_of_processes(shell, method):
    assert shell.output(python(POOL, method)) == "[1, 2]"


def test_commands_share_posix_memory(shell):
    with shell.job(python(SHARE, "ours")):
        assert shell.output(python(LOOK, "/ours")) == "shared"


def test_commands_share_system_v_memory_and_semaphores(shell):
    shell.output(python(MAKE, 1001, "ours"))
    assert shell.output(python(READ, 1001)) == "ours 7"


def test_the_posix_memory_of_the_host_is_closed(world, shell):
    world.machine.ok("echo canary >/dev/shm/hosts")
    assert world.machine.ok(python(LOOK, "/hosts")) == "canary"
    assert shell.run(python(LOOK, "/hosts"))["exit_code"]
    shell.run("rm /dev/shm/hosts")
    assert world.machine.ok("cat /dev/shm/hosts; rm /dev/shm/hosts") == "canary"


def test_the_system_v_objects_of_the_host_are_closed(world, shell):
    memory, semaphore = world.machine.ok(python(MAKE, 2002, "canary")).split()
    assert world.machine.ok(python(ATTACH_BY_ID, memory)) == "canary"
    assert shell.run(python(READ, 2002))["exit_code"]
    assert "canary" not in shell.run(python(ATTACH_BY_ID, memory))["stdout"]
    shell.run(python(MAKE, 2002, "change"))
    shell.run(f"ipcrm -m {memory} -s {semaphore}")
    assert world.machine.ok(python(READ, 2002)) == "canary 7"
    world.machine.ok(f"ipcrm -m {memory} -s {semaphore}")


def test_nothing_is_left_after_closing(world, kind):
    before = world.machine.ok(TABLES)
    leave = f"{python(MAKE, 3003, 'left')} && {python(LEAVE)}"
    assert world.machine.ok(world.safemcp_run(kind, f"sh -c {shlex.quote(leave)}")).endswith("left")
    eventually(lambda: world.machine.ok(TABLES) == before, 10)


@pytest.mark.parametrize("place", ["grant", "elsewhere", "abstract"])
def test_a_socket_of_the_host_stays_closed(world, kind, shell, granted, place):
    where = {"grant": shell.work / "hosts", "elsewhere": granted.with_name(f"{len(kind)}"), "abstract": "@hosts"}[place]
    with world.machine.start(greet("the host's", where)):
        assert world.machine.ok(hear(where)) == "the host's"
        result = shell.run(hear(where))
        assert result["stderr"].startswith("connect: "), result
        # Abstract names are each sandbox's own, and with namespaces a path elsewhere does not exist for the command.
        if place == "grant" or (place == "elsewhere" and kind):
            assert str(where) in " ".join(denial["message"] for denial in result["denials"]), result


def test_a_socket_that_was_in_a_grant_from_the_start_stays_closed(world, kind):
    path = world.directory() / "hosts"
    with world.machine.start(greet("the host's", path)):
        assert world.machine.ok(hear(path)) == "the host's"
        result = world.machine.run(world.safemcp_run([path.parent, *kind], hear(path)))
        assert "connect: " in result.stderr and not result.stdout, result


def test_a_socket_of_the_host_in_the_place_of_ours_stays_closed(world, shell):
    path = shell.work / "replaced"
    with shell.job(greet("ours", path)):
        path.unlink()
        with world.machine.start(greet("the host's", path)):
            assert str(path) in shell.advice(hear(path))


def test_a_socket_that_is_granted_by_its_path_is_open(shell, granted):
    assert shell.output(hear(granted)) == "granted"


def test_postgresql_runs_in_the_sandbox(shell):
    programs = postgres_programs()
    shell.output(f"{programs}/initdb --no-sync --auth trust --no-locale data")
    with shell.job(f'echo starting; exec {programs}/postgres -D data -k "$TMPDIR" -F 2>log'):
        wait = f"for _ in $(seq 200); do {programs}/pg_isready -qh localhost && exit; sleep 0.1; done; cat log; false"
        shell.output(wait)
        psql = f"{programs}/psql -XqAt -d postgres"
        shell.output(f"{psql} -h localhost -c 'create table answers as select 42'")
        assert shell.output(f"{psql} -h \"$TMPDIR\" -c 'table answers'") == "42"
