"""Failing a call, and telling the caller if it was refused."""

import errno
import os
from contextlib import suppress

from safemcp.core.linux.files import closing
from safemcp.core.linux.traps import Trap
from safemcp.core.policy.paths import within_any
from safemcp.core.process.messages import Denied
from safemcp.core.sandbox.broker.context import Context, Refused
from safemcp.core.sandbox.broker.git import concealed
from safemcp.core.sandbox.broker.lookup import Missing
from safemcp.core.text import printable

_MAX_SHOWN = 1000  # characters of a path or a text: a report must fit in one packet
_STALE = "Git could not update this, so it is stale: it may differ from what is checked out."
_MAKING = ("open", "openat", "creat", "mkdir", "mkdirat", "symlink", "symlinkat")


def answer(trap: Trap, context: Context, error: OSError) -> None:
    refused = error if isinstance(error, Refused) else _below_unmade(trap, context, error)
    if refused is None:
        return trap.fail(error.errno or errno.EPERM)
    path = refused.denial.resource
    in_work_tree = refused.denial.code != "git" and ".git" not in path.split("/")
    by_checkout = refused.effect in ("write", "delete") and in_work_tree
    if not (by_checkout and _is_git(trap)):
        report(context, refused)
        return trap.fail(refused.errno or errno.EACCES)

    report(context, refused, _STALE)
    concealed.note_stale(context, path)
    # A checkout that cannot make something stops half-way, and a clone is left with no index. So git is told that it
    # has.
    if trap.name in ("mkdir", "mkdirat"):
        context.unmade.add(path)
        return trap.succeed()
    if _open_flags(trap) & os.O_EXCL:
        with suppress(OSError), closing(os.open(os.devnull, os.O_WRONLY)) as nowhere:
            return trap.succeed_with(nowhere, cloexec=True)
    return trap.fail(refused.errno or errno.EACCES)


def report(context: Context, refused: Refused, reason: str = "") -> None:
    denial = refused.denial
    reason = reason or f"Refused to {refused.effect}: {denial.reason}."
    context.caller.deny(
        Denied(
            kind="file",
            target=printable(denial.resource)[-_MAX_SHOWN:],
            message=f"{reason[-_MAX_SHOWN:]} {denial.remedy[:_MAX_SHOWN]}",
            rule=denial.rule[:_MAX_SHOWN],
            remedy=denial.remedy[:_MAX_SHOWN],
            effect=refused.effect,
        )
    )


def _open_flags(trap: Trap) -> int:
    position = {"open": 1, "openat": 2}.get(trap.name)
    return trap.int_arg(position) if position else 0


def _below_unmade(trap: Trap, context: Context, error: OSError) -> Refused | None:
    """What git goes on to put in a directory that was not made is stale too."""
    if not (isinstance(error, Missing) and trap.name in _MAKING and within_any(error.path, context.unmade)):
        return None
    if trap.name in ("open", "openat") and not _open_flags(trap) & os.O_CREAT:
        return None
    denial = context.rules.refusal(os.path.normpath(error.path), "write")
    return Refused(errno.EACCES, "write", denial) if denial else None


def _is_git(trap: Trap) -> bool:
    """Any program can claim to be. All that it changes is the wording, and what a refused call returns."""
    with suppress(OSError):
        return trap.program_name() == "git"
    return False
