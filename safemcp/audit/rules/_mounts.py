"""What a host path or device gives to the container that has it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from safemcp.audit.model._container import Mount
from safemcp.audit.model._finding import Severity
from safemcp.audit.model._host_paths import is_broad, normalise, within


class Verdict(NamedTuple):
    rule: str
    severity: Severity
    message: str
    fix: str


_SOCKET = re.compile(
    r"(?:^|/)(?:docker(?:shim|\.raw)?|cri-dockerd|containerd|crio|podman|buildkitd)\.sock(?:\.raw)?$"
    r"|/pipe/docker_engine$"
    r"|/(?:lxd|incus)/unix\.socket$"
    # A variable that is named for one.
    r"|^\$\{?(?=\w++\}?$)\w*(?:DOCKER|PODMAN)_SOCK"
    # A directory that holds one.
    r"|^(?:/run(?:/user/[^/]+|/k3s)?|\$\{?XDG_RUNTIME_DIR\}?)(?:/(?:docker|containerd|crio|podman))?$"
    r"|^~/\.docker/run$"
)
_HARMLESS_TO_READ = (
    *("/etc/localtime", "/etc/timezone", "/etc/hosts", "/etc/resolv.conf", "/etc/os-release", "/etc/machine-id"),
    *("/etc/passwd", "/etc/group", "/etc/ssl/certs", "/etc/pki/ca-trust", "/usr/share", "~/.gitconfig"),
    *("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts"),
)
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_CREDENTIALS = (
    *("/etc/shadow", "/etc/ssh", "/etc/kubernetes", "/etc/rancher", "/var/lib/kubelet", "/var/lib/etcd"),
    *("~/.ssh", "~/.aws", "~/.azure", "~/.gnupg", "~/.kube", "~/.docker", "~/.netrc", "~/.git-credentials"),
    *("~/.config/gcloud", "~/.config/gh"),
)
_EXECUTED = (
    *("/bin", "/sbin", "/lib", "/lib64", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/local/bin", "/usr/local/sbin"),
    *("/boot", "/sys", "/proc", "/opt/cni", "/var/lib/docker", "/var/lib/containerd", "/var/spool/cron"),
    *("/etc/passwd", "/etc/group", "/etc/sudoers", "/etc/sudoers.d", "/etc/pam.d", "/etc/systemd", "/etc/docker"),
    *("/etc/crontab", "/etc/cron.d", "/etc/cron.daily", "/etc/cron.hourly", "/etc/profile", "/etc/profile.d"),
    *("/etc/ld.so.preload", "~/.bashrc", "~/.zshrc", "~/.profile", "~/.gitconfig", "~/.local/bin"),
    *("/etc/ld.so.conf.d", "/etc/init.d", "/run/systemd/private", "/run/systemd/system", "~/.config/systemd"),
)
_RAW_DEVICE = re.compile(r"/dev(?:/?$|/(?:k?mem$|port$|[shv]d[a-z]|xvd|nvme|mmcblk|dm-|md\d|loop|mapper|disk|root$))")
_NARROW = "Use a named volume, or mount only the directory that is needed, read-only if possible."


def _overlaps(path: str, places: tuple[str, ...]) -> bool:
    return within(path, *places) or any(within(place, path) for place in places)


def judge_device(device: str) -> Iterator[Verdict]:
    """`device` is a path, or a rule for the device cgroup: with MKNOD, which is a default, that is as good."""
    if _RAW_DEVICE.match(normalise(device)) or re.match(r"[ab] |c \*:", device):
        message = f"The host device {device} gives raw access to the host's disks or memory."
        yield Verdict(
            "host-mount", Severity.CRITICAL, message, "Pass only the one device that is needed, and never a disk."
        )


def _place_meant(source: str) -> str:
    path = normalise(source)
    if re.fullmatch(r"(?:\.\./){3,}(?:etc|proc|sys|dev|var|run|root|home)(?:/.*)?", path):
        path = normalise("/" + path)  # Enough `..` to be aiming at the root.
    return re.sub(r"^/proc/\d+/root(?:/|$)", "/", path)


def _is_harmless(path: str, writable: bool) -> bool:
    if path in _HARMLESS_DEVICES:
        return True
    return not writable and (within(path, *_HARMLESS_TO_READ) or path.endswith(".pub"))


def _in_project(path: str) -> bool:
    is_relative = not path.startswith(("/", "~", "$", "%"))
    is_workspace = path.startswith(("${localWorkspaceFolder}", "${workspaceFolder}"))
    return is_relative or is_workspace or within(path, "$PWD", "${PWD}")


def judge_mount(mount: Mount, runs_code: bool) -> Iterator[Verdict]:
    path = _place_meant(mount.source)
    writable = not mount.read_only
    mounted = f"The host path {mount.source} is mounted {'writable' if writable else 'read-only'}"
    if _SOCKET.search(path):
        message = f"{mount.source} exposes the container runtime's socket, which can start a privileged container."
        fix = "Remove the mount. Read-only does not help: a socket still takes requests."
        yield Verdict("runtime-socket", Severity.CRITICAL, message, fix)
        return
    if writable and within(path, "/proc"):
        message = f"{mounted}. Writing core_pattern there makes the host run a program as root."
        yield Verdict("proc-writable", Severity.CRITICAL, message, "Remove the mount.")
    if writable and path != "/" and _overlaps(path, ("/sys/fs/cgroup",)):
        message = f"{mounted}. Limits can be lifted, and on cgroup v1 release_agent runs a program on the host."
        yield Verdict("cgroup-writable", Severity.HIGH, message, "Remove the mount, or make it read-only.")
    if _RAW_DEVICE.match(path):
        yield Verdict("host-mount", Severity.HIGH, f"{mounted}, and holds the host's disk or memory devices.", _NARROW)
    elif _is_harmless(path, writable):
        return
    elif is_broad(path) or path == "/proc" or _overlaps(path, _CREDENTIALS):
        severity = Severity.CRITICAL if writable else Severity.HIGH
        yield Verdict("host-mount", severity, f"{mounted}, and exposes the host's credentials.", _NARROW)
    elif writable and (_overlaps(path, _EXECUTED) or path == "/var/log"):
        severity = Severity.CRITICAL if runs_code else Severity.HIGH
        yield Verdict("host-mount", severity, f"{mounted}, and the host runs or trusts what is in it.", _NARROW)
    elif writable and runs_code:
        message = f"{mounted} for a tool that runs code, which can leave hooks or scripts for the host to run."
        yield Verdict("host-mount", Severity.MEDIUM if _in_project(path) else Severity.HIGH, message, _NARROW)
    elif not _in_project(path):
        yield Verdict("host-mount", Severity.MEDIUM if writable else Severity.LOW, f"{mounted}.", _NARROW)
