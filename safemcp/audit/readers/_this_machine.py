"""`--self`: the container or machine that the audit runs in, from /proc and /sys alone.

On a machine, a writable /proc, all capabilities for root and no seccomp filter are how Linux is meant to be. They are
findings only in a container, so that is decided first.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from safemcp.audit.model._container import Container, Fact, Mount, Variable
from safemcp.audit.model._finding import Finding, Severity, Unreadable
from safemcp.audit.model._host_paths import within
from safemcp.audit.rules._advisories import TOOLKIT_FIXED
from safemcp.audit.rules._containers import audit_container

_SUBJECT = "self"
# The kernel gives its first namespaces fixed numbers. The network's is fixed only on recent kernels.
_FIRST = {"ipc": 4026531839, "uts": 4026531838, "pid": 4026531836, "net": 4026531833}
# The capabilities that runtimes do not grant unless asked, by bit.
_CAPABILITIES = {
    2: "DAC_READ_SEARCH",
    12: "NET_ADMIN",
    16: "SYS_MODULE",
    17: "SYS_RAWIO",
    19: "SYS_PTRACE",
    21: "SYS_ADMIN",
    22: "SYS_BOOT",
    25: "SYS_TIME",
    32: "MAC_OVERRIDE",
    33: "MAC_ADMIN",
    39: "BPF",
}
_NOBODY = 65534
_FIRST_UID_MAP = [[0, 0, 2**32 - 1]]
_MOUNTINFO = re.compile(
    r"\d+ \d+ (?P<device>\S+) (?P<root>\S+) (?P<point>\S+) (?P<mode>r[ow])\S* (?:\S+ )*?- (?P<kind>\S+)"
)
_GVISOR_VERSION = re.compile(r"gvisor|Sun Jan 10 15:06:54 PST 2016")  # The date is its made-up kernel's.
_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "virtiofs", "9p", "fakeowner")
_RUNTIMES_OWN = re.compile(
    r"/(?:docker|containers|containerd|nerdctl|kubelet|pods|sandboxes|volumes)/.|/io\.containerd"
)
_HOST_INTERFACE = re.compile(r"(?m)^\s*(?:docker0|cni0|podman0|cilium_host|flannel\.1):")


class _Mounted(NamedTuple):
    device: str
    root: str  # Within its own file system, which is not always the host's /.
    point: str
    writable: bool
    kind: str


def _unescaped(path: str) -> str:
    """mountinfo writes a space and the like in octal."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


class _State:
    def __init__(self, top: Path) -> None:
        self.top = top
        self.status = dict(re.findall(r"(?m)^(\w+):\s*(.*)$", self.read("proc/self/status")))
        self.mounts = {mount.point: mount for mount in self._mounts()}  # The last at each point is the one in sight.
        if "Uid" not in self.status or not self.mounts:
            raise Unreadable("cannot read /proc/self; --self needs Linux, with /proc mounted")
        self.uid = int(self.status["Uid"].split()[1])
        uid_map = [[int(word) for word in line.split()] for line in self.read("proc/self/uid_map").splitlines()]
        self.own_users = bool(uid_map) and uid_map != _FIRST_UID_MAP
        self.real_root = self._outer_uid(uid_map) == 0
        # The map shows only the next namespace out, which may be another user's. The real root owns /proc/version.
        with suppress(OSError):
            if self.real_root and self.own_users:
                self.real_root = (top / "proc/version").stat().st_uid == os.geteuid()

    def _outer_uid(self, uid_map: list[list[int]]) -> int | None:
        if not uid_map:
            return self.uid
        for inner, outer, count in uid_map:
            if inner <= self.uid < inner + count:
                return outer + self.uid - inner
        return None

    def read(self, name: str) -> str:
        try:
            return (self.top / name).read_bytes().decode(errors="replace")
        except OSError:
            return ""

    def _mounts(self) -> Iterator[_Mounted]:
        for line in self.read("proc/self/mountinfo").split("\n"):
            if found := _MOUNTINFO.match(line):
                root, point = _unescaped(found["root"]), _unescaped(found["point"])
                yield _Mounted(found["device"], root, point, found["mode"] == "rw", found["kind"])

    def in_first(self, namespace: str) -> bool | None:
        try:
            return os.readlink(self.top / "proc/self/ns" / namespace) == f"{namespace}:[{_FIRST[namespace]}]"
        except OSError:
            return None

    def writable(self, path: str, kind: str) -> bool:
        covering = [mount for point, mount in sorted(self.mounts.items()) if within(path, point)]
        return bool(covering) and covering[-1].kind == kind and covering[-1].writable

    @property
    def runtime(self) -> str:
        if _GVISOR_VERSION.search(self.read("proc/version")):
            return "runsc"
        return "kata" if "kataShared" in self.read("proc/self/mountinfo") else ""

    @property
    def contained(self) -> bool:
        if self.runtime or not self.mounts.keys().isdisjoint(("/etc/hostname", "/etc/hosts", "/run/.containerenv")):
            return True
        # WSL gives each distribution a PID namespace, and it is still somebody's machine.
        is_wsl = "microsoft" in self.read("proc/version").lower()
        return self.own_users or (self.in_first("pid") is False and not is_wsl)


def _host_mounts(state: _State) -> Iterator[Mount]:
    # A whole file system may be a data volume. It is the host's / if the runtime's files are in its /var/lib too.
    system = {mount.device for mount in state.mounts.values() if within(mount.root, "/var/lib")}
    system |= {mount.device for mount in state.mounts.values() if mount.point == mount.root == "/"}
    for device, root, point, writable, kind in state.mounts.values():
        root = re.sub(r"^/@(?:rootfs)?(?=/|$)", "", root).replace("/@home", "/home", 1) or "/"  # btrfs subvolumes
        if root.endswith(".sock"):
            yield Mount("/run" + root if kind == "tmpfs" else root, point, not writable, 0)
        elif point == "/" or _RUNTIMES_OWN.search(root) or point in ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf"):
            continue
        elif not writable and within(root, "/usr", "/lib", "/sbin", "/bin"):
            continue  # Runtimes put single files here: an init program, time zone data, the GPU's libraries.
        elif kind in _DISKS and (root != "/" or device in system):
            yield Mount(root, point, not writable, 0)


def _added_capabilities(state: _State) -> list[str]:
    if state.own_users:  # In a user namespace, they are no use on the host.
        return []
    # Root, or a set-user-ID program, gets the whole bounding set.
    can_gain = state.uid == 0 or state.status.get("NoNewPrivs") != "1"
    held = int(state.status.get("CapBnd" if can_gain else "CapPrm", "0"), 16)
    return [name for bit, name in _CAPABILITIES.items() if held & (1 << bit)]


def _container(state: _State) -> Container:
    container = Container(_SUBJECT, 0, mounts=list(_host_mounts(state)))
    names = _added_capabilities(state)
    has_all = len(names) >= len(_CAPABILITIES) - 1  # An older kernel lacks BPF.
    if has_all and state.writable("/sys/kernel", "sysfs"):
        container.privileged = Fact("true", 0)
    else:
        container.capabilities = [Fact(name, 0) for name in names]
    container.runtime = Fact(state.runtime, 0) if state.runtime else None
    if not state.runtime:  # Its namespaces are those of a kernel of its own.
        container.host_namespaces = [Fact(name, 0) for name in ("pid", "ipc", "uts") if state.in_first(name)]
        if state.in_first("net") or _HOST_INTERFACE.search(state.read("proc/net/dev")):
            container.host_namespaces.append(Fact("network", 0))
    container.user = Fact("0" if state.real_root else str(state.uid or _NOBODY), 0)
    container.gpu = Fact("all", 0) if any(point.startswith("/dev/nvidia") for point in state.mounts) else None
    for name, _, value in (entry.partition("=") for entry in state.read("proc/self/environ").split("\0")):
        if name == "LD_PRELOAD":
            container.environment.append(Variable(name, value, 0, inline=False))
    return container


def _finding(rule: str, severity: Severity, message: str, fix: str) -> Finding:
    return Finding(rule, severity, 0, message, fix, _SUBJECT)


def _container_findings(state: _State) -> Iterator[Finding]:
    yield from audit_container(_container(state))
    if state.runtime:
        return
    if state.real_root and state.writable("/proc/sys/kernel/core_pattern", "proc"):
        message = "/proc/sys is writable by root, so core_pattern can name a program for the host to run."
        yield _finding("proc-writable", Severity.HIGH, message, "Mount /proc/sys read-only, and run as another user.")
    kinds = {mount.kind for mount in state.mounts.values() if mount.writable}
    if state.real_root and kinds & {"cgroup", "cgroup2"}:
        severity = Severity.HIGH if "cgroup" in kinds else Severity.MEDIUM
        effect = "release_agent can name a program for the host to run" if "cgroup" in kinds else "limits can be lifted"
        message = f"The cgroup file system is writable by root, so {effect}."
        yield _finding("cgroup-writable", severity, message, "Mount /sys/fs/cgroup read-only.")
    if state.status.get("Seccomp") == "0":  # Medium, because it is Kubernetes' default.
        fix = "Use the runtime's default profile; in Kubernetes, seccompProfile: {type: RuntimeDefault}."
        yield _finding("unconfined-profile", Severity.MEDIUM, "No seccomp filter is in force.", fix)
    if re.search(r"(?m)^\S+\s+00000000\s", state.read("proc/net/route")):
        message = "There is a default route. A firewall beyond it cannot be seen from here."
        yield _finding("open-egress", Severity.LOW, message, "Use no network, or an internal one with a proxy.")


def _machine_findings(state: _State) -> Iterator[Finding]:
    message = "This is a machine, not a container: a server started here has all of its user's authority."
    yield _finding("unconfined-server", Severity.INFO, message, "Audit the client's configuration file as well.")
    if state.real_root:
        yield _finding("root-user", Severity.MEDIUM, "This process is root.", "Start servers as an ordinary user.")
    if (modules := state.read("sys/kernel/security/lsm")) and "landlock" not in modules:
        fix = "Add landlock to the kernel's lsm= parameter. `safemcp doctor` checks it."
        yield _finding("unconfined-profile", Severity.MEDIUM, "Landlock is not among the security modules.", fix)
    if state.read("proc/driver/nvidia/version"):
        message = "An NVIDIA driver is loaded. /proc does not show the Container Toolkit's version (CVE-2025-23266)."
        fix = f"Check that `nvidia-ctk --version` is {TOOLKIT_FIXED} or later."
        yield _finding("gpu-toolkit", Severity.LOW, message, fix)


def audit_self(top: Path = Path("/")) -> Iterator[Finding]:
    """`top` is the directory that holds proc and sys."""
    state = _State(top)
    for finding in _container_findings(state) if state.contained else _machine_findings(state):
        yield replace(finding, file=finding.file or "/proc/self")
