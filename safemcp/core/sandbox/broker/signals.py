"""Calls about processes.

A signal is judged here where Landlock cannot judge it. Its target is in a register, so the call can be resumed.
"""

import errno
import os

import psutil

from safemcp.core.linux.traps import Trap
from safemcp.core.process import tree
from safemcp.core.sandbox.broker.context import Context

_OWN_GROUP, _EVERYONE = 0, -1


def kill(trap: Trap, context: Context) -> None:
    target = trap.int_arg(0)
    if target > 0:
        to_process(trap, context)
    elif target == _EVERYONE:
        trap.fail(errno.EPERM)
    elif tree.is_own_group(group := os.getpgid(trap.pid) if target == _OWN_GROUP else -target):
        trap.resume()
    else:
        _refuse(trap, group)


def to_process(trap: Trap, context: Context) -> None:
    target = trap.int_arg(0)
    if tree.is_descendant(target):
        trap.resume()
    else:
        _refuse(trap, target)


def _refuse(trap: Trap, target: int) -> None:
    trap.fail(errno.EPERM if psutil.pid_exists(target) else errno.ESRCH)


def stay_dumpable(trap: Trap, context: Context) -> None:
    """prctl(PR_SET_DUMPABLE, 0), as gpg makes it, would keep us from reading the path of any later call."""
    trap.succeed()
