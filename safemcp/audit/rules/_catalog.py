"""Every rule that a finding can name. Waivers store these names, so none may change."""

from typing import NamedTuple

from safemcp.audit.model._finding import Severity


class Rule(NamedTuple):
    severity: Severity  # The usual one. Changing it renames the rule in SARIF, which reopens people's alerts.
    summary: str
    danger: str
    remedy: str


RULES = {
    "privileged": Rule(
        Severity.CRITICAL,
        "A container runs in privileged mode",
        "It has every capability and host device, so it can mount the host's disk.",
        "Remove the setting from the container, hook or build, and add only the capability or device that is needed.",
    ),
    "runtime-socket": Rule(
        Severity.CRITICAL,
        "A container can reach the container runtime's socket",
        "Whoever can use the socket can start a privileged container, and so is root on the host.",
        "Remove the mount. Read-only does not help.",
    ),
    "host-mount": Rule(
        Severity.HIGH,
        "A container has a host path or device",
        "It can read what is there, and where the mount is writable, change files that the host runs or trusts.",
        "Use a named volume, or mount only the directory that is needed, read-only if possible.",
    ),
    "capability": Rule(
        Severity.HIGH,
        "A container has a dangerous capability",
        "Some capabilities, such as SYS_ADMIN and SYS_MODULE, act on the kernel that the host shares.",
        "Drop ALL, and add back the least.",
    ),
    "host-namespace": Rule(
        Severity.HIGH,
        "A container shares a namespace with the host",
        "The host's processes, loopback services or shared memory are within its reach.",
        "Remove the setting. Publish ports instead of using the host's network.",
    ),
    "proc-writable": Rule(
        Severity.CRITICAL,
        "A container can write kernel settings under /proc",
        "A setting such as core_pattern names a program for the host to run as root.",
        "Do not mount the host's /proc, and keep the runtime's masked and read-only paths.",
    ),
    "cgroup-writable": Rule(
        Severity.HIGH,
        "A container can write the cgroup file system",
        "It can lift its limits, and on cgroup v1 make the host run a program through release_agent.",
        "Keep /sys/fs/cgroup read-only, drop SYS_ADMIN and keep the AppArmor profile.",
    ),
    "unconfined-profile": Rule(
        Severity.HIGH,
        "seccomp, AppArmor or SELinux is switched off",
        "These profiles refuse the system calls and mounts that most escapes need.",
        "Use the runtime's default profile, or a copy that allows only what is missing.",
    ),
    "root-user": Rule(
        Severity.MEDIUM,
        "A container runs as root",
        "Most escapes need root, and without a user namespace it is the host's root.",
        "Name another user, in the image or in the deployment.",
    ),
    "rbac": Rule(
        Severity.HIGH,
        "A Kubernetes role gives control of nodes or of the cluster",
        "Whoever can start or enter pods, read secrets or impersonate others can take their rights.",
        "List only the resources and verbs that are needed, and bind the role to one account.",
    ),
    "gpu-toolkit": Rule(
        Severity.MEDIUM,
        "A container depends on the NVIDIA Container Toolkit being patched",
        "The toolkit's hooks run as root on the host, and in older versions an image can take them over.",
        "Check the version that `nvidia-ctk --version` prints on the host.",
    ),
    "ld-preload": Rule(
        Severity.HIGH,
        "LD_PRELOAD is set for a container",
        "The NVIDIA Container Toolkit up to 1.17.7 loads that library into a root process on the host.",
        "Remove it, or set it in the entry point's script.",
    ),
    "open-egress": Rule(
        Severity.MEDIUM,
        "A tool can connect to any host",
        "A model that has been misled can send data out, or reach your private network.",
        "Take away the network, or allow only the hosts that the work needs.",
    ),
    "vulnerable-package": Rule(
        Severity.HIGH,
        "A package version has a known vulnerability",
        "A published advisory describes a way out of its boundary, or a way to run code.",
        "Upgrade to the version that the finding names.",
    ),
    "unconfined-server": Rule(
        Severity.MEDIUM,
        "An MCP server runs with all of its user's authority",
        "Whatever the model can make it do, it does with your files, credentials and network.",
        "Start it with `safemcp run`, or use one of safemcp's servers, and waive no layer.",
    ),
    "broad-root": Rule(
        Severity.HIGH,
        "A server is given / or a home directory",
        "That includes your credentials, and the files that your shell runs.",
        "Name only the project's directories.",
    ),
    "inline-secret": Rule(
        Severity.HIGH,
        "A secret is written in the file",
        "Everyone who can read the file or its history has the secret.",
        "Revoke it, and take the new one from the environment or a secret store.",
    ),
}
