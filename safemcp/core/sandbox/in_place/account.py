"""What `harden` enforced, and what it did not."""

import os
import sys

from safemcp.core.confine.report import Protection, Report
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.reach import Reach
from safemcp.core.policy.rules import Rules
from safemcp.core.sandbox.plan import Plan
from safemcp.core.text import printable

_GAPS = (
    "What the process had already read is still in its memory, and its environment is unchanged.",
    "Descriptors that were already open keep their rights.",
    "Outside the grants, stat, readlink, getxattr and inotify still reveal names and metadata.",
    "Memory, processor time, disk space and the number of processes are not limited.",
    "Every tool of the program has all of the policy.",
)


def describe(policy: Policy, plan: Plan, rules: Rules, abi: int) -> Report:
    hosts = ", ".join(Reach(policy).patterns)
    programs = "only those listed" if plan.programs else "confined like this process"
    kept = f"kept {', '.join(plan.capabilities)}" if plan.capabilities else "all dropped"
    protections = [
        Protection("landlock", "enforced", f"ABI {abi}"),
        Protection("seccomp", "enforced", "system calls by allowlist"),
        Protection("files", "enforced", "only the grants, a temporary directory and the system's programs"),
        Protection("metadata", "enforced", "changed only where writing is allowed (broker)"),
        Protection("network", "enforced", f"only {hosts} (broker, proxy)" if hosts else "no hosts (broker)"),
        Protection("programs", "enforced", programs),
        Protection("signals", "enforced", "only to its own processes"),
        Protection("no-new-privileges", "enforced", ""),
        Protection("capabilities", "partial" if plan.capabilities else "enforced", kept),
        Protection("built-in-names", "enforced", "protected and hidden names, such as .git and .ssh (broker)"),
    ]
    if policy.deny:
        protections.append(Protection("deny", "enforced", f"{', '.join(map(repr, policy.deny))} (broker)"))
    return Report(tuple(protections), abi, plan.capabilities, plan.fixed, _GAPS, _warnings(rules))


def _warnings(rules: Rules) -> tuple[str, ...]:
    directories = dict.fromkeys(map(os.path.realpath, sys.path))
    return tuple(
        f"The program can write to {printable(directory)}, which is on Python's path. A module put there would run, "
        "and before harden() at the next start."
        for directory in directories
        if rules.refusal(f"{directory}/module.py", "write") is None
    )
