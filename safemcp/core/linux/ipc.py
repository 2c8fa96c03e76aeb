"""System V objects: shared memory, semaphore sets and message queues."""

from safemcp.core.linux.syscalls import syscall

KINDS = ("shm", "sem", "msg")

IPC_PRIVATE = 0
IPC_CREAT = 0o1000
IPC_EXCL = 0o2000
IPC_RMID = 0
IPC_64 = 0x100


def create(kind: str, size: int, mode: int) -> int:
    """The id of a new one. `size` is in bytes or in semaphores, and a queue has none."""
    if kind == "msg":
        return syscall("msgget", IPC_PRIVATE, mode)
    return syscall(f"{kind}get", IPC_PRIVATE, size, mode)


def remove(kind: str, number: int) -> None:
    if kind == "sem":
        syscall("semctl", number, 0, IPC_RMID, None)
    else:
        syscall(f"{kind}ctl", number, IPC_RMID, None)


def existing(kind: str) -> list[int]:
    try:
        with open(f"/proc/sysvipc/{kind}") as table:
            _heading, *rows = table
    except FileNotFoundError:  # a kernel without them
        return []
    return [int(row.split()[1]) for row in rows]
