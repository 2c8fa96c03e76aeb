"""Finding what this host offers by trying it. Each trial runs in a child, since most cannot be undone."""

import errno
import os
from collections.abc import Callable
from pathlib import Path

from safemcp.core.confine.allowlists import BASE, Allowlist, calls
from safemcp.core.confine.restriction import restrict
from safemcp.core.errors import SafeMCPError
from safemcp.core.linux import landlock, mounts, privileges, seccomp
from safemcp.core.linux.files import RESOLVE_BENEATH, openat2
from safemcp.core.linux.loopback import raise_loopback
from safemcp.core.linux.mounts import MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY
from safemcp.core.process.channel import Channel
from safemcp.core.process.helper import start_helper
from safemcp.core.process.messages import Failed, Ready

_NAMESPACE_LIMITS = [f"user.max_{kind}_namespaces" for kind in ("user", "mnt", "pid", "net")]


def failure(trial: Callable[[], None], *, fork: Callable[[], int] | None = None) -> str:
    """Why the trial fails in a child process, or "" if it works."""

    def attempt(channel: Channel) -> None:
        try:
            trial()
        except SafeMCPError as error:
            channel.send(Failed(error.reason))
        except Exception as error:
            channel.send(Failed(str(getattr(error, "strerror", None) or error)))
        else:
            channel.send(Ready())

    helper = start_helper(attempt, fork=fork)
    with helper.channel as channel:
        answer = channel.receive(Ready, Failed)
    status = helper.wait()
    if isinstance(answer, Failed):
        return answer.reason
    return "" if answer else f"the trial ended with status {status}"


def _must_fail(act: Callable[[], object], code: int) -> None:
    try:
        act()
    except OSError as error:
        if error.errno != code:
            raise
    else:
        raise RuntimeError("the kernel accepted the rule and did not enforce it")


def try_openat2() -> None:
    directory = os.open(os.path.dirname(__file__), os.O_PATH)
    openat2(directory, b".", os.O_PATH, RESOLVE_BENEATH)
    _must_fail(lambda: openat2(directory, b"..", os.O_PATH, RESOLVE_BENEATH), errno.EXDEV)


def try_landlock(feature: str) -> None:
    with landlock.Ruleset({"files", feature}) as ruleset:
        restrict(ruleset, b"", other_threads=feature == "threads")
    _must_fail(lambda: os.open(os.devnull, os.O_RDONLY), errno.EACCES)


def try_seccomp() -> None:
    restrict(None, Allowlist(BASE, refuse=calls("getcwd")).compile(), other_threads=True)
    _must_fail(os.getcwd, errno.EPERM)


def try_namespaces() -> None:
    # Asked first, since a new user namespace has limits of its own.
    forbidding = [limit for limit in _NAMESPACE_LIMITS if _is_zero(limit)]
    try:
        _use_namespaces()
    except OSError as error:
        if error.errno != errno.ENOSPC:  # the kernel's answer when a limit on namespaces is reached
            raise
        if forbidding:
            raise RuntimeError(f"the sysctl {forbidding[0]} is 0, which forbids them; root can raise it") from None
        raise RuntimeError("a sysctl user.max_*_namespaces allows no more of them; root can raise it") from None


def _is_zero(sysctl: str) -> bool:
    try:
        return Path("/proc/sys", *sysctl.split(".")).read_text().strip() == "0"
    except OSError:
        return False


def _use_namespaces() -> None:
    # Ubuntu lets the namespace be made and then refuses mounts in it, and a container that masks parts of /proc
    # refuses a new one. So only the real steps settle the question.
    uid, gid = os.geteuid(), os.getegid()
    mounts.enter_user_namespace()
    mounts.map_own_ids(uid, gid)
    mounts.stop_propagation()

    def inside() -> None:
        mounts.clone_tree(os.open(os.devnull, os.O_PATH), MS_RDONLY)
        mounts.mount("proc", "/proc", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC)
        raise_loopback()

    if reason := failure(inside, fork=mounts.fork_into_namespaces):
        raise RuntimeError(reason)


def try_trapping() -> None:
    """A chain of filters has only one listener, and Yama can forbid even a parent to read a process's memory."""

    def command(supervisor: Channel) -> None:
        privileges.set_dumpable(True)
        privileges.forbid_new_privileges()
        try:
            seccomp.load_and_listen(seccomp.ALLOW_EVERYTHING)
        except OSError as error:
            supervisor.send(Failed(f"a seccomp listener cannot be installed: {error.strerror}"))
        else:
            supervisor.send(Ready())
            supervisor.receive(Ready)

    privileges.drop_capabilities()
    child = start_helper(command)
    try:
        if isinstance(answer := child.channel.receive(Ready, Failed), Failed):
            raise RuntimeError(answer.reason)
        try:
            os.close(os.open(f"/proc/{child.pid}/mem", os.O_RDONLY))
        except OSError as error:
            raise RuntimeError(f"a command's memory cannot be read: {error.strerror}") from None
    finally:
        child.channel.close()
        child.wait()
