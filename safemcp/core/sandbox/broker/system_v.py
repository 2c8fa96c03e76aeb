"""System V shared memory, semaphores and queues, without namespaces.

The broker makes each object, with no key that the host could find it by, and keeps the command's key in the ledger.
Every other call names an object by an id in a register, so it can be resumed if the id is the sandbox's.
"""

import errno
from contextlib import suppress

from safemcp.core.linux import ipc
from safemcp.core.linux.traps import Trap
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.broker.writes import failure
from safemcp.core.sandbox.ledger import Ledger

_OWNERS_RIGHTS = 0o700


def _kind(trap: Trap) -> str:
    """Each call's name starts with that of its kind."""
    return next(kind for kind in ipc.KINDS if trap.name.startswith(kind))


def get(trap: Trap, context: Context, key: int, size: int, flags: int) -> None:
    kind, ledger = _kind(trap), context.ledger
    with ledger.alone():
        found = None if key == ipc.IPC_PRIVATE else ledger.number(f"{kind} key {key}")
        if found is not None:
            if flags & ipc.IPC_CREAT and flags & ipc.IPC_EXCL:
                raise failure(errno.EEXIST)
            if size > (ledger.number(f"{kind} size {key}") or 0):
                raise failure(errno.EINVAL)
            return trap.succeed(found)
        if key != ipc.IPC_PRIVATE and not flags & ipc.IPC_CREAT:
            raise failure(errno.ENOENT)
        made = ipc.create(kind, size, flags & _OWNERS_RIGHTS)
        ledger.remember(f"{kind} {made}", key)
        if key != ipc.IPC_PRIVATE:
            ledger.remember(f"{kind} key {key}", made)
            ledger.remember(f"{kind} size {key}", size)
    return trap.succeed(made)


def use(trap: Trap, context: Context, number: int) -> None:
    if not context.ledger.recalls(f"{_kind(trap)} {number}"):
        raise failure(errno.EINVAL)
    trap.resume()


def control(trap: Trap, context: Context, number: int, request: int) -> None:
    """An object is forgotten as it is removed, since one of the host's may get its id."""
    if request & ~ipc.IPC_64 != ipc.IPC_RMID:
        return use(trap, context, number)
    kind, ledger = _kind(trap), context.ledger
    with ledger.alone():
        key = ledger.number(f"{kind} {number}")
        if key is None:
            raise failure(errno.EINVAL)
        for fact in (f"{kind} {number}", f"{kind} key {key}", f"{kind} size {key}"):
            ledger.forget(fact)
        ipc.remove(kind, number)
    return trap.succeed()


def remove_all(ledger: Ledger) -> None:
    """Once no command is left."""
    for kind in ipc.KINDS:
        for number in ipc.existing(kind):
            if ledger.recalls(f"{kind} {number}"):
                with suppress(OSError):
                    ipc.remove(kind, number)
