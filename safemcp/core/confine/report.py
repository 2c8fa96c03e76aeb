"""What `confine` enforced, and what it did not."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from safemcp.core.linux.landlock import CAP_VARIABLE, Support
from safemcp.core.policy.policy import Policy

State = Literal["enforced", "partial", "library-only", "waived"]


class Protection(NamedTuple):
    name: str
    state: State
    detail: str


@dataclass(frozen=True)
class Report:
    """What binds this process. Print it for a table.

    Attributes:
        protections: Each has a `name`, a `state` and a `detail`. The states are "enforced", "partial",
            "library-only" (only `Root` applies it) and "waived".
        landlock_abi: The Landlock version in force; 0 for none.
        capabilities: The capabilities that were kept.
        readable: What may be read besides the grants, because Python needs it.
        gaps: What the kernel does not stop.
        warnings: Lines for stderr about protection that is weaker than usual. Empty on a fully equipped host.
    """

    protections: tuple[Protection, ...]
    landlock_abi: int
    capabilities: tuple[str, ...]
    readable: tuple[str, ...]
    gaps: tuple[str, ...]
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"{name:<18}{state:<14}{detail}".rstrip() for name, state, detail in self.protections]
        for title, items in (("Also readable", self.readable), ("Gaps", self.gaps), ("Warnings", self.warnings)):
            if items:
                lines += [f"{title}:", *(f"  {item}" for item in items)]
        return "\n".join(lines)


@dataclass(frozen=True)
class Decisions:
    """The decisions that `confine` takes before it changes anything."""

    policy: Policy
    landlock: Support
    seccomp: bool
    capabilities: tuple[str, ...]
    readable: tuple[str, ...]
    nested: tuple[str, ...]  # read-only grants inside writable ones
    hosts: tuple[str, ...] = ()  # that it reaches through a supervisor


def describe(decided: Decisions, *, mode_3_opens: bool) -> Report:
    return Report(
        protections=_protections(decided),
        landlock_abi=decided.landlock.abi,
        capabilities=decided.capabilities,
        readable=decided.readable if decided.landlock.abi else ("/",),
        gaps=_gaps(decided, mode_3_opens),
        warnings=_warnings(decided),
    )


def _protections(decided: Decisions) -> tuple[Protection, ...]:
    features = decided.landlock.features

    def by(name: str, what: str, *, landlock: State | None = None, seccomp: State | None = None) -> Protection:
        """The better of what each layer in force achieves."""
        states = {"Landlock": landlock if features else None, "seccomp": seccomp if decided.seccomp else None}
        if not (layers := [layer for layer, state in states.items() if state]):
            return Protection(name, "waived", "")
        state: State = "enforced" if "enforced" in states.values() else "partial"
        return Protection(name, state, f"{what} ({', '.join(layers)})")

    def needs(feature: str, state: State) -> State | None:
        return state if feature in features else None

    kept = f"kept {', '.join(decided.capabilities)}" if decided.capabilities else "all dropped"
    files: State = "enforced" if decided.seccomp or "truncate" in features else "partial"
    network = f"only {', '.join(decided.hosts)}" if decided.hosts else "no new connections"
    protections = [
        Protection("landlock", "enforced", f"ABI {decided.landlock.abi}") if features else by("landlock", ""),
        Protection("seccomp", "enforced", "system calls by allowlist") if decided.seccomp else by("seccomp", ""),
        by("files", "only the grants", landlock=files),
        by("metadata", "changed only by descriptor", seccomp="partial")
        if decided.policy.write
        else by("metadata", "cannot be changed", seccomp="enforced"),
        by("network", network, landlock=needs("tcp", "partial"), seccomp="enforced"),
        by("programs", "none can be started", landlock="partial", seccomp="enforced"),
        by("signals", "none to other processes", landlock=needs("signals", "enforced"), seccomp="enforced"),
        Protection("no-new-privileges", "enforced", ""),
        Protection("capabilities", "partial" if decided.capabilities else "enforced", kept),
        Protection("built-in-names", "library-only", "protected and hidden names, such as .git and .ssh"),
    ]
    if decided.policy.deny:
        protections.append(Protection("deny", "library-only", ", ".join(map(repr, decided.policy.deny))))
    if decided.nested:
        protections.append(Protection("nested-read-only", "library-only", ", ".join(map(repr, decided.nested))))
    return tuple(protections)


def _gaps(decided: Decisions, mode_3_opens: bool) -> tuple[str, ...]:
    features = decided.landlock.features
    changes_metadata = bool(decided.policy.write) or not decided.seccomp
    gaps = [
        "Descriptors that were already open keep their rights.",
        "Outside the grants, stat, readlink, getxattr and inotify still reveal names and metadata.",
        "Memory, processor time, disk space and the number of processes are not limited.",
    ]
    if not features:
        gaps.append("Without Landlock, the kernel allows every file that this user may use.")
    if not decided.seccomp:
        gaps.append("Without seccomp, mode, owner, times and attributes can be changed outside the grants.")
        gaps.append("Without seccomp, sockets can be made, and a program held in memory can be started.")
        if "signals" not in features:
            gaps.append("Other processes can be signalled.")
        if features and "truncate" not in features:
            gaps.append("Files outside the grants can be truncated.")
    elif changes_metadata:
        gaps.append("Mode, owner, times and attributes of any readable file can be changed through a descriptor.")
    if mode_3_opens:
        ending = ", and their mode, owner, times and attributes can then be changed." if changes_metadata else "."
        gaps.append(
            f"openat2 with access mode 3 opens files outside the grants, though not for reading or writing{ending}"
        )
    return tuple(gaps)


def _warnings(decided: Decisions) -> tuple[str, ...]:
    abi, kernel_abi, features = decided.landlock
    warnings = []
    if not abi:
        warnings.append("Running without Landlock: the kernel does not hold this process to its grants.")
    if not decided.seccomp:
        warnings.append("Running without seccomp: the kernel does not fully block the network or other programs.")
    if 0 < abi < kernel_abi:
        warnings.append(f"Landlock is capped at ABI {abi} by {CAP_VARIABLE}; this kernel has {kernel_abi}.")
    if abi and decided.policy.write and "refer" not in features:
        warnings.append("Landlock ABI 1 refuses renames and links between directories (EXDEV).")
    return tuple(warnings)
