"""The rules over one container.

High and critical are for what gives the host away by itself, or together with another fact about the same container.
Whatever ordinary deployments do stays below high.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from safemcp.audit.model._container import Container
from safemcp.audit.model._finding import NOTE, Finding, Severity
from safemcp.audit.model._host_paths import is_broad
from safemcp.audit.rules._advisories import TOOLKIT_FIXED
from safemcp.audit.rules._mounts import judge_device, judge_mount
from safemcp.audit.rules._secrets import named_arguments, secret_findings
from safemcp.audit.rules._versions import findings_in

LOW, MEDIUM, HIGH, CRITICAL = Severity.LOW, Severity.MEDIUM, Severity.HIGH, Severity.CRITICAL

_CAPABILITIES = {
    "ALL": (CRITICAL, "is every capability, SYS_ADMIN and SYS_MODULE among them"),
    "SYS_MODULE": (CRITICAL, "loads code into the kernel"),
    "SYS_ADMIN": (HIGH, "mounts file systems and enters namespaces"),
    "DAC_READ_SEARCH": (HIGH, "opens host files by handle, outside the container's mounts"),
    "SYS_RAWIO": (HIGH, "reaches I/O ports and raw devices"),
    "SYS_BOOT": (HIGH, "replaces the running kernel"),
    "BPF": (HIGH, "loads eBPF programs into the kernel"),
    "MAC_ADMIN": (HIGH, "changes mandatory access control"),
    "MAC_OVERRIDE": (HIGH, "overrides mandatory access control"),
    "SYS_PTRACE": (MEDIUM, "takes over any process that it can see"),
    "NET_ADMIN": (MEDIUM, "changes routes and firewall rules"),
    "PERFMON": (MEDIUM, "observes the kernel"),
    "SYSLOG": (MEDIUM, "reads the kernel's log and addresses"),
    "SYS_TIME": (MEDIUM, "sets the host's clock"),
    "NET_RAW": (LOW, "opens packet sockets"),
}
_CAPABILITY_WITH_NAMESPACE = {"SYS_PTRACE": "pid", "SYS_ADMIN": "pid", "NET_ADMIN": "network", "NET_RAW": "network"}
_NAMESPACES = {
    "pid": (HIGH, "the host's processes can be seen and signalled"),
    "network": (HIGH, "the host's loopback services and abstract sockets can be reached"),
    "ipc": (MEDIUM, "the host's shared memory can be read"),
    "user": (MEDIUM, "root in the container is root on the host"),
    "cgroup": (MEDIUM, "the host's cgroup tree is visible"),
    "uts": (LOW, "the host's name is shared"),
}
_FIXES = {
    "privileged": {
        "docker": "Remove --privileged.",
        "compose": "Remove `privileged: true`.",
        "kubernetes": "Set `privileged: false`.",
    },
    "root-user": {
        "docker": "Add --user 1000:1000.",
        "compose": 'Set `user: "1000:1000"`.',
        "kubernetes": "Set `runAsNonRoot: true` and a `runAsUser`.",
    },
    "open-egress": {
        "docker": "Add --network none, or start the tool with `safemcp run --allow-host HOST`.",
        "compose": (
            "Set `network_mode: none`, use only `internal: true` networks, or use `safemcp run --allow-host HOST`."
        ),
        "kubernetes": "Add an egress NetworkPolicy, or start the tool with `safemcp run --allow-host HOST`.",
    },
    "inline-secret": {
        "docker": "Pass it by name from the environment (-e NAME) or in a mounted file, and replace the secret.",
        "compose": "Use ${NAME} without a default, or `secrets:`, and replace the secret.",
        "kubernetes": "Use `valueFrom.secretKeyRef`, and replace the secret.",
    },
}
_PROFILES_OFF = {
    "seccomp=unconfined": (HIGH, "seccomp"),
    "apparmor=unconfined": (HIGH, "AppArmor"),
    "label=disable": (MEDIUM, "SELinux confinement"),
    "label=type:spc_t": (MEDIUM, "SELinux confinement"),
}
_RUNTIMES = {"runsc|gvisor": "gVisor", "firecracker|kata-fc": "Firecracker", "kata": "Kata"}
_KERNEL_RULES = ("privileged", "capability", "unconfined-profile", "root-user")
_CODE_TOOL = re.compile(
    r"\b(?:code (?:interpreter|runner|exec\w*|sandbox)|run (?:python|code)|desktop commander|open interpreter|langflow"
    r"|openhands|jupyter\w*|safemcp shell|claude code)\b"
)
_CODE_WORD = re.compile(r"\b(?:shell|exec|executor|terminal|commands?|interpreter|sandbox|repl)\b")
_ALLOCATOR = re.compile(
    r"(?:/usr(?:/local)?/lib(?:64)?/(?:[\w${}()-]+/)?)?lib(?:jemalloc|tcmalloc|mimalloc|gomp|stdc\+\+|nss_wrapper)[\w.]*"
)


def audit_container(container: Container) -> Iterator[Finding]:
    """Every finding for a container, secrets in its environment and packages in its image and command included."""
    runtime = container.runtime
    isolation = _isolation(runtime.value) if runtime else ""
    if runtime and isolation:
        message = (
            f"The runtime is {isolation}, going by its name. Its own kernel stands between the container and the "
            "host's. It does not cover host mounts, runtime sockets, secrets, RBAC or egress."
        )
        yield Finding(NOTE, Severity.INFO, runtime.line, message, "", container.name)
    for rule in (
        _privileged,
        _namespaces,
        _added_capabilities,
        _root_user,
        _profiles,
        _mounts,
        _gpu,
        _preload,
        _tool,
        _contents,
    ):
        for finding in rule(container):
            if isolation and finding.rule in _KERNEL_RULES:
                message = f"{finding.message} Lowered, since {isolation} gives the container a kernel of its own."
                finding = replace(finding, severity=Severity(max(finding.severity - 1, LOW)), message=message)
            yield replace(finding, subject=container.name)


def _isolation(runtime: str) -> str:
    """The name of a runtime that gives the container a kernel of its own; empty for any other."""
    for pattern, name in _RUNTIMES.items():
        if re.search(pattern, runtime, re.IGNORECASE):
            return name
    return ""


def _fix(container: Container, rule: str) -> str:
    return _FIXES[rule][container.dialect]


def _words(container: Container) -> str:
    """The name, the image and the start of the command, as plain words to guess the container's job from."""
    facts = [container.image, *container.command[:4]]
    text = " ".join([container.name, *(fact.value for fact in facts if fact)])
    return re.sub(r"[\W_]+", " ", text.lower())


def _serves_tools(container: Container) -> bool:
    return container.serves_tools or bool(re.search(r"mcp\b|modelcontextprotocol|\bagent\b", _words(container)))


def _runs_code(container: Container) -> bool:
    words = _words(container)
    return bool(_CODE_TOOL.search(words) or (_serves_tools(container) and _CODE_WORD.search(words)))


def _capabilities(container: Container) -> dict[str, int]:
    return {value.strip().upper().removeprefix("CAP_"): line for value, line in container.capabilities}


def _privileged(container: Container) -> Iterator[Finding]:
    if container.privileged:
        message = "Privileged mode gives every capability and host device, without seccomp or AppArmor."
        is_build = container.privileged.value == "security.insecure"
        fix = "Build without security.insecure." if is_build else _fix(container, "privileged")
        yield Finding("privileged", CRITICAL, container.privileged.line, message, fix)


def _namespaces(container: Container) -> Iterator[Finding]:
    for name, line in dict(container.host_namespaces).items():
        severity, effect = _NAMESPACES[name]
        message = f"The host's {name} namespace is shared: {effect}."
        fix = (
            "Remove the setting, and publish the ports that are needed." if name == "network" else "Remove the setting."
        )
        yield Finding("host-namespace", severity, line, message, fix)


def _added_capabilities(container: Container) -> Iterator[Finding]:
    shared = dict(container.host_namespaces)
    for name, line in _capabilities(container).items():
        if name in _CAPABILITIES:
            severity, effect = _CAPABILITIES[name]
            message = f"The capability {name} {effect}."
            if (namespace := _CAPABILITY_WITH_NAMESPACE.get(name)) in shared:
                severity = CRITICAL if namespace == "pid" else HIGH
                message += f" With the host's {namespace} namespace, that applies to the host."
            yield Finding("capability", severity, line, message, f"Do not add {name}; drop ALL and add back the least.")


def _root_user(container: Container) -> Iterator[Finding]:
    if container.user and re.fullmatch(r"root|\+?0+|", container.user.value.partition(":")[0].strip()):
        message = "The container runs as root, which most escapes need."
        yield Finding("root-user", MEDIUM, container.user.line, message, _fix(container, "root-user"))


def _profiles(container: Container) -> Iterator[Finding]:
    for option, line in container.security_options:
        setting = re.sub(r"\s*[:=]\s*", "=", option[:100].strip().lower(), count=1)
        if setting in _PROFILES_OFF:
            severity, name = _PROFILES_OFF[setting]
            fix = "Use the runtime's default profile, or a copy that allows only what is missing."
            yield Finding("unconfined-profile", severity, line, f"{name} is switched off.", fix)
        if setting == "systempaths=unconfined" or re.match(r"unmask=(?:all|/proc)", setting):
            message = "/proc is unmasked, so root can write core_pattern and make the host run a program."
            yield Finding("proc-writable", HIGH, line, message, "Keep the runtime's masked and read-only paths.")
        if setting in ("writable-cgroups=true", "writable-cgroups", "unmask=all", "unmask=/sys/fs/cgroup"):
            yield Finding("cgroup-writable", MEDIUM, line, "The cgroup file system is writable.", "Remove the option.")
        if setting == "apparmor=unconfined" and {"SYS_ADMIN", "ALL"} & _capabilities(container).keys():
            message = "SYS_ADMIN without AppArmor can mount cgroup v1, whose release_agent runs a program on the host."
            yield Finding("cgroup-writable", CRITICAL, line, message, "Drop SYS_ADMIN, and keep the AppArmor profile.")


def _mounts(container: Container) -> Iterator[Finding]:
    runs_code, serves_tools = _runs_code(container), _serves_tools(container)
    for mount in container.mounts:
        for rule, severity, message, fix in judge_mount(mount, runs_code):
            yield Finding(rule, severity, mount.line, message, fix)
        if serves_tools and is_broad(mount.source):
            message = f"The server is given all of {mount.source}."
            yield Finding("broad-root", HIGH, mount.line, message, "Mount only the project's directory.")
    for device, line in container.devices:
        for rule, severity, message, fix in judge_device(device):
            yield Finding(rule, severity, line, message, fix)
    for name, value, line, _ in container.environment:
        if name == "DOCKER_HOST" and value.startswith("tcp://"):
            message = "DOCKER_HOST names a Docker daemon, which can start a privileged container where it runs."
            fix = "Remove it, or make sure that a filtering proxy or a disposable daemon answers there."
            yield Finding("runtime-socket", HIGH if runs_code else MEDIUM, line, message, fix)


def _gpu_requests(container: Container) -> list[int]:
    """The lines that ask for a GPU."""
    lines = [fact.line for fact in (container.runtime, *container.devices) if fact and "nvidia" in fact.value]
    if container.gpu:
        lines.append(container.gpu.line)
    for variable in container.environment:
        if variable.name == "NVIDIA_VISIBLE_DEVICES" and variable.value not in ("", "void"):
            lines.append(variable.line)
    return lines


def _gpu(container: Container) -> Iterator[Finding]:
    if requests := _gpu_requests(container):
        message = (
            f"GPU access runs NVIDIA Container Toolkit hooks on the host. Before {TOOLKIT_FIXED}, a container can use "
            "them to gain privileges (CVE-2025-23266, CVE-2026-24260). This file does not show the host's version."
        )
        fix = f"Check that `nvidia-ctk --version` on the host is {TOOLKIT_FIXED} or later, then waive this."
        yield Finding("gpu-toolkit", MEDIUM, requests[0], message, fix)


def _preload(container: Container) -> Iterator[Finding]:
    uses_gpu = bool(_gpu_requests(container))
    for name, value, line, _ in container.environment:
        if name == "LD_PRELOAD" and (libraries := value.replace(":", " ").split()):
            usual = all(_ALLOCATOR.fullmatch(item) or item.strip("${}") == name for item in libraries)
            message = (
                f"LD_PRELOAD names {'a common system library' if usual else 'a library'}. NVIDIA Container Toolkit "
                "up to 1.17.7 loads it into a root process on the host (CVE-2025-23266)."
            )
            severity = LOW if usual else HIGH
            if uses_gpu:
                severity = Severity(severity + 1)
                message += " This container uses a GPU."
            fix = "Remove it, or set it in the entry point's script, where the host's hooks do not inherit it."
            yield Finding("ld-preload", severity, line, message, fix)


def _tool(container: Container) -> Iterator[Finding]:
    """What is worth saying only about a container that a model drives."""
    runs_code = _runs_code(container)
    if not (runs_code or _serves_tools(container)):
        return
    if not container.user:
        message = "No user is set, so the tool runs as root unless its image names one."
        yield Finding("root-user", LOW, container.line, message, _fix(container, "root-user"))
    confines_itself = re.search(r"\bsafemcp (?:filesystem|git|shell|run)\b", _words(container))
    if container.offline is False and not confines_itself:
        message = f"Nothing in this file limits where the {'code that it runs' if runs_code else 'tool'} can connect."
        yield Finding(
            "open-egress", MEDIUM if runs_code else LOW, container.line, message, _fix(container, "open-egress")
        )


def _contents(container: Container) -> Iterator[Finding]:
    fix = _fix(container, "inline-secret")
    for name, value, line, inline in container.environment:
        if inline:
            yield from secret_findings(name, value, line, container.name, fix)
    argv = [fact.value for fact in container.command]
    for (name, value), fact in zip(named_arguments(argv), container.command, strict=True):
        yield from secret_findings(name, value, fact.line, container.name, fix)
    if container.image:
        yield from findings_in(*container.image)
    if container.command:
        yield from findings_in(" ".join(argv), container.command[0].line)
