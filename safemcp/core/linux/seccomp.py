"""Turning rules into a seccomp program, and loading one. Loading needs no libseccomp.

A call passes four stages: one that no rule names gets ENOSYS, so that runtimes fall back; one that a `refuse` rule
matches gets EPERM; one that a `notify` rule matches is trapped; and one that no `allow` rule matches gets EPERM.
libseccomp gives no order to overlapping rules with different actions, so each stage is compiled alone and the programs
are joined.
A call from a foreign architecture, x32 included, kills the process.
"""

import ctypes
import errno
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from safemcp.core.errors import ConfinementError
from safemcp.core.linux.files import memfd_create
from safemcp.core.linux.syscalls import syscall

SECCOMP_SET_MODE_FILTER = 1
SECCOMP_FILTER_FLAG_TSYNC = 1 << 0
SECCOMP_FILTER_FLAG_NEW_LISTENER = 1 << 3
SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV = 1 << 5
SECCOMP_RET_ERRNO = 0x00050000
SECCOMP_RET_USER_NOTIF = 0x7FC00000
SECCOMP_RET_ALLOW = 0x7FFF0000
SECCOMP_RET_KILL_PROCESS = 0x80000000
BPF_JMP_JA = 0x05
BPF_RET_K = 0x06

_INSTRUCTION = struct.Struct("=HBBI")  # code, jump if true, jump if false, operand

ALLOW_EVERYTHING = _INSTRUCTION.pack(BPF_RET_K, 0, 0, SECCOMP_RET_ALLOW)
INSTALL_LIBSECCOMP = "Install libseccomp (apt install libseccomp2, dnf install libseccomp, apk add libseccomp)"


class Arg(NamedTuple):
    """Matches when `argument & mask == value`, or with `differs`, when all 64 bits of it are not `value`.

    The kernel reads only the low half of an int argument, so by default we do too: otherwise a caller could
    slip past a `refuse` rule by setting a high bit.
    """

    position: int
    value: int
    mask: int = 0xFFFFFFFF
    differs: bool = False


class Rule(NamedTuple):
    """Matches a call when all of `args` match, each on a different argument."""

    name: str
    args: tuple[Arg, ...] = ()


def build(allow: Sequence[Rule], refuse: Sequence[Rule] = (), notify: Sequence[Rule] = ()) -> bytes:
    """Compile a program. Call it before confining."""
    names = dict.fromkeys(rule.name for rule in (*allow, *refuse, *notify))
    known = _compile(SECCOMP_RET_ERRNO | errno.ENOSYS, {SECCOMP_RET_ALLOW: map(Rule, names)})
    refused = _compile(SECCOMP_RET_ALLOW, {SECCOMP_RET_ERRNO | errno.EPERM: refuse})
    trapped = _compile(SECCOMP_RET_ALLOW, {SECCOMP_RET_USER_NOTIF: notify})
    allowed = _compile(SECCOMP_RET_ERRNO | errno.EPERM, {SECCOMP_RET_ALLOW: allow})
    return _fall_through(known) + _fall_through(refused) + _fall_through(trapped) + allowed


def build_overlay(absent: Sequence[Rule], refuse: Sequence[Rule], notify: Sequence[Rule]) -> bytes:
    """Stages to put in front of a program. A call that none of the rules matches goes on to that."""
    stopped = _compile(
        SECCOMP_RET_ALLOW, {SECCOMP_RET_ERRNO | errno.ENOSYS: absent, SECCOMP_RET_ERRNO | errno.EPERM: refuse}
    )
    return _fall_through(stopped) + _fall_through(_compile(SECCOMP_RET_ALLOW, {SECCOMP_RET_USER_NOTIF: notify}))


def _library() -> Any:
    try:
        import pyseccomp  # Not at the top: importing it runs ldconfig, which a loader neither needs nor may do.
    except (ImportError, OSError, RuntimeError) as error:
        raise ConfinementError(
            "no-libseccomp",
            f"Cannot build the seccomp filter: {error}.",
            f"{INSTALL_LIBSECCOMP}, or accept the risk with --without seccomp.",
        ) from None
    return pyseccomp


def _compile(default: int, actions: dict[int, Iterable[Rule]]) -> bytes:
    library = _library()
    program = library.SyscallFilter(default)
    program.set_attr(library.Attr.ACT_BADARCH, SECCOMP_RET_KILL_PROCESS)
    for action, rules in actions.items():
        for rule in rules:
            # Negative for a call that this architecture lacks or this libseccomp does not know: it stays ENOSYS.
            number = library.resolve_syscall(library.Arch.NATIVE, rule.name)
            if number >= 0:
                program.add_rule(action, number, *(_comparison(library, arg) for arg in rule.args))
    with open(memfd_create("bpf"), "w+b", buffering=0) as file:
        program.export_bpf(file)
        file.seek(0)
        return file.readall()


def _comparison(library: Any, arg: Arg) -> object:
    if arg.differs:
        return library.Arg(arg.position, library.NE, arg.value)
    return library.Arg(arg.position, library.MASKED_EQ, arg.mask, arg.value)


def _fall_through(program: bytes) -> bytes:
    """Turn each "return ALLOW" into a jump to whatever follows the program."""
    instructions = list(_INSTRUCTION.iter_unpack(program))
    for index, (code, _, _, operand) in enumerate(instructions):
        if (code, operand) == (BPF_RET_K, SECCOMP_RET_ALLOW):
            instructions[index] = (BPF_JMP_JA, 0, 0, len(instructions) - index - 1)
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in instructions)


def available() -> bool:
    """Whether the kernel takes filters. One that does complains about the null pointer."""
    try:
        syscall("seccomp", SECCOMP_SET_MODE_FILTER, 0, None)
    except OSError as error:
        return error.errno == errno.EFAULT
    return False


def load(program: bytes, *, all_threads: bool = False) -> None:
    """Install a program for good. Needs no_new_privs."""
    if thread := _install(program, SECCOMP_FILTER_FLAG_TSYNC if all_threads else 0):
        raise OSError(errno.ESRCH, f"thread {thread} has a seccomp filter of its own")


def load_and_listen(program: bytes) -> int:
    """The same, for this thread. Returns the descriptor that brings the calls which `notify` rules match."""
    try:
        # Once a call has been received, a handled signal no longer makes it fail or start again. It needs Linux 5.19.
        return _install(program, SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return _install(program, SECCOMP_FILTER_FLAG_NEW_LISTENER)


def _install(program: bytes, flags: int) -> int:
    code = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // _INSTRUCTION.size, ctypes.addressof(code))
    return syscall("seccomp", SECCOMP_SET_MODE_FILTER, flags, header)
