"""Confining this process. Everything is decided and built first, so that a refusal leaves the process as it was."""

import contextlib
import dataclasses
import errno
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath

from safemcp.core.confine import allowlists
from safemcp.core.confine.layers import find_landlock, find_seccomp
from safemcp.core.confine.python_paths import runtime_paths
from safemcp.core.confine.report import Decisions, Report, describe
from safemcp.core.confine.restriction import restrict
from safemcp.core.errors import ConfinementError
from safemcp.core.linux import landlock, privileges
from safemcp.core.linux.constants import AT_FDCWD, O_ACCMODE
from safemcp.core.linux.files import openat2
from safemcp.core.linux.syscalls import require_linux
from safemcp.core.policy.grants import Grant, find_grants, nested_read_only
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.reach import Reach
from safemcp.core.policy.rules import Rules

# What root needs in order to work in another user's directories.
_TO_READ = ("CAP_DAC_OVERRIDE",)
_TO_WRITE = ("CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID")

_THREAD_COUNTS = 50  # before a thread is taken to be staying

# The patterns that this process's sandboxes allow. It reaches those through its commands, also once it is confined.
hosts_of_sandboxes: set[str] = set()


def confine(policy: Policy, *, rules_via_root: bool = False) -> Report:
    """Confine this process and its future children, for good: only the policy's files, no network, no programs.

    Call it early, before starting threads. Descriptors that are already open keep working.

    Args:
        policy: What stays allowed.
        rules_via_root: A promise to reach files only through `Root`. The kernel cannot enforce `deny` globs, rules,
            or a read-only grant or sealed file inside a writable grant. Without the promise they are refused.

    Raises:
        PolicyError: A grant does not exist.
        ConfinementError: This host cannot enforce the policy, or it has hosts that no `Sandbox` serves. Nothing has
            changed, unless the code is "confinement-failed": then the process may be partly confined, and should exit.
    """
    require_linux()
    if unreachable := [host for host in Reach(policy).allowed if host not in hosts_of_sandboxes]:
        reason = f"confine() leaves this process no network, so it cannot allow {', '.join(unreachable)}."
        remedy = "Use harden(), which can. If the hosts are for commands, make the Sandbox first."
        raise ConfinementError("unenforceable-rule", reason, remedy)
    grants = find_grants(policy)
    decided = _decide(policy, grants, rules_via_root)
    with _as_failure():
        _apply(decided, grants, _allowlist(decided))
    return describe(decided, mode_3_opens=bool(decided.landlock.abi) and _mode_3_opens())


def confine_with_temporary(policy: Policy, temporary: str) -> Report:
    """As `confine(policy, rules_via_root=True)`. The directory is no grant, so a read-only process stays so."""
    grants = (*find_grants(policy), Grant(temporary, temporary, writable=True))
    decided = _decide(policy, grants, rules_via_root=True)
    with _as_failure():
        _apply(decided, grants, _allowlist(decided))
    return describe(decided, mode_3_opens=bool(decided.landlock.abi) and _mode_3_opens())


def confine_trapping_sockets(
    policy: Policy, temporary: str, supervise: Callable[[Callable[[], int | None]], None]
) -> Report:
    """`supervise` is given what binds this process and returns the descriptor for its trapped calls."""
    grants = (*find_grants(policy), Grant(temporary, temporary, writable=True))
    decided = dataclasses.replace(_decide(policy, grants, rules_via_root=True), hosts=Reach(policy).patterns)
    with _as_failure():
        supervise(lambda: _apply(decided, grants, allowlists.with_brokered_sockets(_allowlist(decided))))
    return describe(decided, mode_3_opens=bool(decided.landlock.abi) and _mode_3_opens())


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfinementError(
            "confinement-failed",
            f"The kernel refused to confine this process: {error}.",
            "Do not carry on in it. `safemcp doctor` shows what this host supports.",
        ) from error


def _decide(policy: Policy, grants: tuple[Grant, ...], rules_via_root: bool) -> Decisions:
    if not rules_via_root and (rule := Rules(policy, grants).beyond_landlock()):
        raise ConfinementError(
            "unenforceable-rule",
            f"The kernel cannot {rule} inside a wider grant.",
            "Grant narrower directories, or reach files only through Root and pass rules_via_root=True.",
        )
    seccomp = find_seccomp(policy)
    readable = runtime_paths()
    paths = [*readable, *(grant.path for grant in grants)]
    capabilities = capabilities_to_keep(paths, writes=bool(policy.write), always=rules_via_root)
    return Decisions(policy, find_landlock(policy), seccomp, capabilities, readable, nested_read_only(grants))


def capabilities_to_keep(paths: Iterable[str], *, writes: bool, always: bool = False) -> tuple[str, ...]:
    if os.geteuid() != 0 or not (always or _any_foreign(paths)):
        return ()
    return tuple(
        name for name in (_TO_WRITE if writes else _TO_READ) if privileges.mask([name]) & privileges.permitted()
    )


def _any_foreign(paths: Iterable[str]) -> bool:
    """Whether root, once stripped of its capabilities, would be a stranger on the way to one of these."""
    places = {place for path in map(PurePosixPath, paths) for place in (path, *path.parents)}
    return any(os.stat(place).st_uid != 0 for place in places)


def _allowlist(decided: Decisions) -> allowlists.Allowlist:
    features, policy = decided.landlock.features, decided.policy
    return allowlists.for_process(
        features, pid=os.getpid(), writes=bool(policy.write), openat2="openat2" not in policy.without
    )


def _apply(decided: Decisions, grants: tuple[Grant, ...], allowlist: allowlists.Allowlist) -> int | None:
    features = decided.landlock.features
    program = allowlist.compile() if decided.seccomp else b""
    with contextlib.ExitStack() as stack:
        ruleset = None
        if features:
            ruleset = stack.enter_context(landlock.Ruleset(features))
            for path in decided.readable:
                ruleset.allow(path, landlock.DEVICE if path == os.devnull else landlock.READ)
            for grant in grants:
                ruleset.allow(grant.path, landlock.WRITE if grant.writable else landlock.READ)
        threads, listen = _check_threads(decided), bool(allowlist.notify)
        return restrict(ruleset, program, capabilities=decided.capabilities, other_threads=threads, listen=listen)


def require_one_thread(function: str) -> None:
    for _ in range(_THREAD_COUNTS):
        if not _other_threads():
            return
        time.sleep(0.002)
    remedy = (
        f"Call {function}() before starting threads, and before importing libraries that start them, as numpy does."
    )
    raise ConfinementError("unbound-threads", "This process has other threads, which cannot be confined.", remedy)


def _other_threads() -> int:
    """The link count is readable even in a process that is already confined. It is 2, and 1 for each thread."""
    return os.stat("/proc/self/task").st_nlink - 3


def _check_threads(decided: Decisions) -> bool:
    """Whether there are other threads. Refuses if they cannot all be bound."""
    # A thread lingers in the kernel for a moment after it has been joined.
    for _ in range(_THREAD_COUNTS):
        try:
            if not _other_threads():
                return False
            if not (obstacle := _thread_obstacle(decided)):
                return True
        except ProcessLookupError:
            obstacle = "they keep starting and ending"
        except OSError as error:
            raise ConfinementError(
                "unbound-threads",
                f"Cannot inspect this process's threads: {error}.",
                "Mount /proc, and call confine() before starting threads.",
            ) from None
        time.sleep(0.002)
    raise ConfinementError(
        "unbound-threads",
        f"This process has other threads that cannot be confined: {obstacle}.",
        "Call confine() before starting threads, and before importing libraries that start them.",
    )


def _thread_obstacle(decided: Decisions) -> str:
    if decided.landlock.abi and "threads" not in decided.landlock.features:
        return f"Landlock binds other threads from ABI 8, and this is ABI {decided.landlock.abi}"
    if not decided.landlock.abi and not decided.seccomp:
        return "only Landlock or seccomp can reach them"
    keep = privileges.mask(decided.capabilities)
    if any(privileges.permitted(int(thread)) & ~keep for thread in os.listdir("/proc/self/task")):
        return "they hold capabilities, which only a thread itself can drop"
    return ""


def _mode_3_opens() -> bool:
    """Whether openat2 gets past Landlock by asking for neither reading nor writing. seccomp cannot see its flags."""
    try:
        os.close(openat2(AT_FDCWD, b"/dev/zero", O_ACCMODE))
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.ENOSYS, errno.EINVAL)
    return True
