"""`safemcp doctor`: each layer on this host, what a missing one costs, and how to get it; and the carried set-up."""

import argparse
import functools
import json
import os
import platform
import shlex
from dataclasses import asdict, dataclass

from safemcp.core.confine import probes
from safemcp.core.errors import SafeMCPError
from safemcp.core.linux import landlock, seccomp
from safemcp.core.linux.syscalls import require_linux
from safemcp.core.policy.policy import Commands, Policy
from safemcp.core.sandbox.runtimes.gvisor import OLD_RUNSC
from safemcp.core.sandbox.runtimes.microvm import parts
from safemcp.core.sandbox.sandbox import Sandbox
from safemcp.core.scope import Scope
from safemcp.home.carried import Carried
from safemcp.home.collect import collect

# For each Landlock feature: what it gives, and what happens without it.
_FEATURES = {
    "refer": ("renames between directories", "Renames and links between directories fail with EXDEV."),
    "truncate": ("truncation", "seccomp stands in: truncate(2) and openat2 are switched off."),
    "tcp": ("TCP", "Only seccomp blocks TCP."),
    "device-ioctl": ("device ioctls", "Only seccomp limits device ioctls."),
    "abstract-unix": ("abstract unix sockets", "Only seccomp blocks abstract unix sockets."),
    "signals": ("signals", "seccomp stands in: a confined process cannot signal its own children."),
    "threads": ("all threads at once", "confine() must be called before any thread starts."),
    "unix": ("named unix sockets", "Only seccomp blocks named unix sockets."),
    "udp": ("UDP", "Only seccomp blocks UDP."),
}
_WITHOUT_NAMESPACES = (
    "Commands (safemcp-shell, safemcp run, Sandbox) stay within their grants, hosts and name rules, but: they can "
    "learn the existence, size and times of a file outside the grants, though not read it; they have no UDP, no /tmp "
    "(only $TMPDIR), no /dev/shm by that name, and little of /proc, so ps fails; they share the host's process ids. "
    "confine() and the filesystem server lose nothing."
)
_WITHOUT_BROKER = (
    "Commands can create protected names such as .envrc, which is only reported; --allow-git-write lets them make git "
    "run their code on the host; --undo refuses to start. If namespaces are missing too, .git is writable, and a "
    "--deny, a --read-only inside a writable directory, or a credential store inside a grant refuses to start."
)


@dataclass(frozen=True)
class Finding:
    name: str
    required: bool
    available: bool
    detail: str
    cost: str
    remedy: str


def _finding(name: str, failure: str, detail: str, *, cost: str, remedy: str, required: bool = False) -> Finding:
    return Finding(name, required, not failure, failure or detail, cost, remedy)


def _landlock_findings(support: landlock.Support) -> list[Finding]:
    capped = f", capped by {landlock.CAP_VARIABLE}" if support.abi < support.kernel_abi else ""
    uncap = f"Unset {landlock.CAP_VARIABLE}."

    def failure(feature: str) -> str:
        if (needed := landlock.FEATURES[feature].abi) > support.abi:
            return f"needs ABI {needed}{capped}"
        return probes.failure(functools.partial(probes.try_landlock, feature))

    findings = [
        _finding(
            "landlock",
            failure("files") if support.kernel_abi else "absent, disabled at boot, or blocked by a container",
            f"ABI {support.abi}{capped}",
            required=True,
            cost="Servers refuse to start. With --without landlock, only the library guards files.",
            remedy=uncap
            if capped
            else "Use Linux 5.13 or later with landlock in the lsm= boot option; in a container, allow its syscalls.",
        )
    ]
    for name, (detail, cost) in _FEATURES.items():
        abi = landlock.FEATURES[name].abi
        remedy = uncap if support.abi < abi <= support.kernel_abi else _newer_kernel(name)
        findings.append(_finding(f"landlock.{name}", failure(name), detail, cost=cost, remedy=remedy))
    return findings


def _newer_kernel(name: str) -> str:
    feature = landlock.FEATURES[name]
    since = f" (Linux {feature.linux})" if feature.linux else ""
    return f"Use a kernel with Landlock ABI {feature.abi}{since} or later."


def examine(support: landlock.Support) -> list[Finding]:
    return [
        _finding(
            "openat2",
            probes.failure(probes.try_openat2),
            "the kernel resolves paths beneath a root",
            cost="Paths are resolved one component at a time: as safe, but slower.",
            remedy="Use Linux 5.6 or later; in a container, allow openat2.",
        ),
        *_landlock_findings(support),
        _finding(
            "seccomp",
            probes.failure(probes.try_seccomp),
            "system calls by allowlist",
            required=True,
            cost="Servers refuse to start. With --without seccomp, sockets and file modes are not fully guarded.",
            remedy=f"{seccomp.INSTALL_LIBSECCOMP}."
            if seccomp.available()
            else "Use a kernel built with CONFIG_SECCOMP_FILTER, and no emulator such as qemu-user.",
        ),
        _finding(
            "namespaces",
            probes.failure(probes.try_namespaces),
            "mounts in a user namespace",
            cost=_WITHOUT_NAMESPACES,
            remedy="Raise the sysctl user.max_user_namespaces; on Ubuntu, give Python an AppArmor profile that "
            "allows userns; in a container, allow unshare and mount.",
        ),
        _finding(
            "broker",
            probes.failure(probes.try_trapping) if support.abi else "it needs Landlock",
            "a supervisor makes a command's changes to files",
            cost=_WITHOUT_BROKER,
            remedy="Run outside any other sandbox that traps system calls, with kernel.yama.ptrace_scope at most 1.",
        ),
        _gvisor_finding(),
        *_microvm_findings(),
    ]


def _microvm_findings() -> list[Finding]:
    """It is not booted, which can take a minute when emulated."""
    failure, detail, remedy = "", "", "Install qemu-system-x86, busybox-static and linux-image-amd64."
    try:
        found = parts.find(None)
        detail = f"{found.monitor.program}, {found.kernel} and {found.busybox} are there; no guest was booted"
    except SafeMCPError as error:
        failure, remedy = error.reason, error.remedy
    return [
        _finding("microvm", failure, detail, cost="--runtime microvm refuses to start.", remedy=remedy),
        _finding(
            "microvm.kvm",
            parts.why_no_kvm(),
            f"{parts.KVM} can be opened",
            cost="The microVM is emulated, which is slow, and which qemu does not treat as a security boundary.",
            remedy="Join the group kvm. In a container, pass the device in; in a VM, enable nested virtualisation.",
        ),
    ]


def _gvisor_finding() -> Finding:
    failure, detail = "", "runsc ran a command"
    remedy = "Install gVisor's runsc (apt install runsc). It needs user namespaces, and ptrace."
    try:
        policy = Policy(commands=Commands(runtime="gvisor"), without=["landlock", "seccomp"])
        with Sandbox(policy) as sandbox:
            if OLD_RUNSC in sandbox.warnings:
                detail += f". {OLD_RUNSC}"
    except SafeMCPError as error:
        failure = error.reason
    cost = "--runtime gvisor refuses to start. Other commands share the host's kernel."
    return _finding("gvisor", failure, detail, cost=cost, remedy=remedy)


def _print_table(findings: list[Finding], host: str, verdict: str) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("Layer", "State", "Detail", title=host)
    for column in table.columns[:2]:
        column.no_wrap = True
    for finding in findings:
        if finding.available:
            table.add_row(finding.name, Text("ok", "green"), Text(finding.detail))
        else:
            state = Text("MISSING", "bold red") if finding.required else Text("missing", "yellow")
            table.add_row(finding.name, state, Text(f"{finding.detail}\nCost: {finding.cost}\nFix: {finding.remedy}"))
    Console(markup=False, highlight=False).print(table, verdict)


def _examine_setup(directories: list[str]) -> Carried:
    return collect(Scope.of(Policy(write=directories)).rules, os.environ)


def _print_setup(carried: Carried) -> None:
    print("\nYour set-up, as the commands of serve, safemcp-shell and run get it:")
    groups: dict[tuple[str, str], dict[str, list[str]]] = {}
    for tool, place, name, is_carried, reason in dict.fromkeys(carried.entries):
        verdict = f"carried {reason}".strip() if is_carried else f"left, since {reason}"
        groups.setdefault((tool, place), {}).setdefault(verdict, []).append(name or "the whole file")
    for (tool, place), verdicts in groups.items():
        print(f"  {tool}, from {place}")
        for verdict, names in sorted(verdicts.items()):
            print(f"    {verdict}: {', '.join(names)}")
    if not groups:
        print("  No settings were found.")
    if carried.hosts:
        print("A registry is not allowed by being carried. Yours need:")
    for host, tools in sorted(carried.hosts.items()):
        print(f"  --allow-host {shlex.quote(host)}  ({', '.join(sorted(tools))})")


def run(prog: str, argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=prog, description="Try each layer of protection on this host. Exits 1 if a required one is missing."
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    text = "a project, to see the settings that are carried for it"
    parser.add_argument("directories", nargs="*", metavar="DIR", help=text)
    options = parser.parse_args(argv)
    require_linux()
    try:
        carried = _examine_setup(options.directories)
    except SafeMCPError as error:
        parser.exit(2, f"Error: {error}\n")
    support = landlock.probe()
    findings = examine(support)
    missing = [finding.name for finding in findings if finding.required and not finding.available]
    if options.json:
        summary = {"ok": not missing, "kernel": platform.release(), "machine": platform.machine()}
        layers = [asdict(finding) for finding in findings]
        settings = [entry._asdict() for entry in dict.fromkeys(carried.entries)]
        setup = {"settings": settings, "hosts": sorted(carried.hosts)}
        print(json.dumps({**summary, "landlock_abi": support.abi, "layers": layers, "setup": setup}, indent=2))
    else:
        verdict = f"Required and missing: {', '.join(missing)}." if missing else "Every required layer works."
        _print_table(findings, f"Linux {platform.release()} on {platform.machine()}", verdict)
        _print_setup(carried)
    return 1 if missing else 0
