"""Commands under gVisor, whose own kernel answers their system calls.

There is no Landlock in there, so the grants must be mounts. They already are: the command's root is the private root
that it would get without gVisor. runsc is started in a further user namespace, which locks those mounts, so even runsc
itself can see no more of the host than the command may.
"""

import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from safemcp.core.errors import ConfinementError
from safemcp.core.linux import mounts, privileges
from safemcp.core.linux.mounts import MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY
from safemcp.core.policy.paths import within_any
from safemcp.core.policy.rules import Rules
from safemcp.core.process.channel import Channel
from safemcp.core.process.messages import Order
from safemcp.core.process.tree import Usage
from safemcp.core.sandbox import command
from safemcp.core.sandbox.plan import Confinement, Plan
from safemcp.core.sandbox.runtimes import private_root
from safemcp.core.sandbox.runtimes.interface import Layers, Prepared, Trial, View
from safemcp.core.sandbox.runtimes.namespaces import Namespaces, listen_for_proxy
from safemcp.core.sandbox.runtimes.private_root import HOME, RUNTIME_STATE

OLD_RUNSC = (
    "This runsc is too old for this system's coreutils: `stat` and `ls -l` fail in it. A newer runsc may mend that."
)
_ROOT = f"{RUNTIME_STATE}/rootfs"
_LOG = f"{RUNTIME_STATE}/log"
_CONTAINER = "command"
_RUNSC_FAILED = 128  # its exit code then, which a command can have too
# Each process inside has a stub on the host, whose threads say nothing of its own. runsc adds about this many more.
_OWN_PROCESSES = 8


class Gvisor(Namespaces):
    """`lacking` says why there are no namespaces, if there are none."""

    has_broker = False

    def __init__(self, lacking: str) -> None:
        super().__init__(can_trap=False)
        runsc = shutil.which("runsc")
        if not runsc:
            reason = "--runtime gvisor needs the program runsc, which is not on PATH."
            raise ConfinementError(
                "no-runsc", reason, "Install gVisor's runsc (apt install runsc), and put it on PATH."
            )
        if lacking:
            reason = f"--runtime gvisor needs user namespaces ({lacking})."
            raise ConfinementError("unenforceable-rule", reason, "See `safemcp doctor` for how to get them.")
        self._runsc = os.path.realpath(runsc)
        self.tools = [self._runsc]

    def refuse(self, rules: Rules, layers: Layers) -> None:
        super().refuse(rules, layers)
        if rules.policy.commands.programs:
            reason = "gVisor cannot limit which programs a command runs."
            raise ConfinementError("unenforceable-rule", reason, "Drop `programs`, or use the native runtime.")
        if within_any(self._runsc, (grant.path for grant in rules.grants if grant.writable)):
            reason = f"{self._runsc} lies in a writable grant, so a command could replace it."
            raise ConfinementError("unenforceable-rule", reason, "Install runsc elsewhere.")

    def try_out(self, run: Trial) -> list[str]:
        """So that a runsc that cannot work here stops the start, and not each command."""
        exit_code, stdout, stderr = run(["/bin/sh", "-c", "echo ran; stat / >/dev/null"])
        if not stdout:
            reason = f"runsc cannot run a command here: {stderr[-500:].decode(errors='replace').strip()}"
            raise ConfinementError("sandbox-failed", reason, "It needs user namespaces and ptrace.")
        return [OLD_RUNSC] if exit_code else []

    def unusable(self, text: str) -> str | None:
        if re.search("[\udc80-\udcff]", text):
            return "gVisor takes only UTF-8 in a command and its environment. Pass other bytes on stdin."
        return None

    def prepare(self, confinement: Confinement) -> Prepared:
        private_root.finish(confinement)
        listeners = listen_for_proxy(confinement)
        places = command.open_places(confinement, HOME)
        _set_root_aside()
        command.become_owner(confinement.plan)
        _become_root_of_a_new_namespace()
        command.become_supervisor()
        prepared = _Runsc(confinement, places, self._runsc)
        prepared.listeners = listeners
        return prepared


def _set_root_aside() -> None:
    """A copy of the private root becomes the command's root."""
    view = private_root.clone("/", 0)
    mounts.mount("tmpfs", RUNTIME_STATE, options="mode=777")
    os.mkdir(_ROOT)
    private_root.attach(view, _ROOT)
    mounts.mount("tmpfs", f"{_ROOT}/proc", MS_RDONLY)
    mounts.mount("proc", "/proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)  # runsc writes id maps


def _become_root_of_a_new_namespace() -> None:
    """It holds only our own id."""
    uid, gid = os.geteuid(), os.getegid()
    privileges.set_dumpable(True)  # a change of uid took our own id maps from us
    mounts.enter_user_namespace()
    mounts.map_own_ids(uid, gid, as_root=True)


class _Runsc(command.WaitingProcess):
    def __init__(self, confinement: Confinement, places: command.Places, runsc: str) -> None:
        # "host" is this command's own network namespace, where the proxy listens. With no hosts, not even that is used.
        network = "host" if confinement.shape.network else "none"
        self._runsc = [runsc, "--rootless", "--ignore-cgroups", "--file-access=shared", "--host-fifo=open"]
        self._runsc += [f"--network={network}", f"--root={RUNTIME_STATE}/state", f"--log={_LOG}"]
        super().__init__(confinement, places, View())

    def _confine(self) -> None:
        """runsc brings a filter of its own, and needs calls that ours forbids."""

    def _execute(self, order: Order, supervisor: Channel) -> NoReturn:
        os.chdir(RUNTIME_STATE)
        with open("config.json", "w") as file:
            json.dump(_specification(self._confinement.plan, order), file)
        argv = [*self._runsc, "run", f"--bundle={RUNTIME_STATE}", _CONTAINER]
        os.execve(argv[0], argv, {"TMPDIR": RUNTIME_STATE})

    def signal(self, number: int) -> None:
        if number == signal.SIGKILL or not self._forward(number):
            super().signal(number)

    def _forward(self, number: int) -> bool:
        """Signal the command itself. Killing runsc would give it no chance to tidy up."""
        argv, nothing = [*self._runsc, "kill", "--all", _CONTAINER, str(number)], subprocess.DEVNULL
        with suppress(OSError, subprocess.TimeoutExpired):
            return subprocess.call(argv, env={}, stdin=nothing, stdout=nothing, stderr=nothing, timeout=1) == 0
        return False

    def count_tasks(self, usage: Sequence[Usage]) -> int:
        return len(usage) - _OWN_PROCESSES

    def own_failure(self, exit_code: int) -> str | None:
        if exit_code == _RUNSC_FAILED:
            with suppress(OSError, ValueError), open(_LOG) as log:
                for entry in map(json.loads, log):
                    if entry.get("level") == "error":
                        return f"runsc failed: {entry['msg']}"
        return None


def _specification(plan: Plan, order: Order) -> dict[str, object]:
    """In the OCI runtime's format."""
    limits = plan.policy.commands
    rlimits = {"RLIMIT_DATA": limits.max_memory, "RLIMIT_FSIZE": limits.max_file_size, "RLIMIT_CORE": 0}
    # gVisor would put a /tmp and a /dev of its own over these.
    shown = ["/tmp", "/dev/shm"]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": _ROOT, "readonly": False},
        "process": {
            "args": ["/usr/bin/env", "--", *order.argv] if "=" not in order.argv[0] else order.argv,
            "env": [f"{name}={value}" for name, value in order.env.items()],
            "cwd": order.cwd,
            "terminal": order.tty,
            "user": {"uid": 0, "gid": 0},
            "capabilities": {},
            "noNewPrivileges": True,
            "rlimits": [
                {"type": name, "hard": most, "soft": most} for name, most in rlimits.items() if most is not None
            ],
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            *({"destination": path, "type": "bind", "source": _ROOT + path, "options": ["rbind"]} for path in shown),
        ],
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")]},
    }
