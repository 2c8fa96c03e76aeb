"""What debuggers and sanitizers need of the broker.

The kernel decides what may be traced. Landlock allows only processes of the same command, a PID namespace holds no
other but the supervisor, and that is not dumpable. A tracer cannot get round seccomp, which judges a call after it.
"""

import errno
import re
import resource
from collections.abc import Sequence

from safemcp.core.linux.traps import Trap
from safemcp.core.process.messages import Denied
from safemcp.core.sandbox.broker.context import Context
from safemcp.core.sandbox.plan import Brokering

_READS_PROC = re.compile(r"\b(?:gdb|gdbserver|lldb|ltrace|dlv|valgrind|py-spy)\b")
_NO_PROC = Denied(
    "limit",
    "debugger",
    "Without namespaces, a debugger can read /proc only through the broker, which is slower and so not always done. "
    "Name the debugger in the command itself, or give the command a terminal.",
)


def names_a_debugger(argv: Sequence[str]) -> bool:
    """This decides no right: it only says whether to pay for brokering every open."""
    return any(map(_READS_PROC.search, argv))


def begin_tracing(trap: Trap, context: Context) -> None:
    """Trapped only without namespaces, and only to say why it will not work."""
    if context.view.no_tracing:
        context.caller.deny(Denied("limit", "debugger", f"Tracing is refused: {context.view.no_tracing}."))
        return trap.fail(errno.EPERM)
    if context.brokering is Brokering.WRITES and names_a_debugger([trap.program_name()]):
        context.caller.deny(_NO_PROC)
    return trap.resume()


def reserve_shadow(trap: Trap, context: Context) -> None:
    """A sanitizer maps terabytes that it never touches, which RLIMIT_DATA would count. The census still holds it."""
    _, hard = resource.prlimit(trap.pid, resource.RLIMIT_DATA)
    trap.confirm()
    resource.prlimit(trap.pid, resource.RLIMIT_DATA, (hard, hard))
    trap.resume()
