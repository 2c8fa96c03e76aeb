"""Which of the kernel's layers a policy gets on this host. One that is missing is an error, unless it is waived."""

from safemcp.core.errors import ConfinementError
from safemcp.core.linux import landlock, seccomp
from safemcp.core.policy.policy import Policy


def find_seccomp(policy: Policy) -> bool:
    if "seccomp" in policy.without:
        return False
    if not seccomp.available():
        raise ConfinementError(
            "no-seccomp",
            "This host does not offer seccomp filters.",
            "See `safemcp doctor` for how to get them, or accept the risk with --without seccomp.",
        )
    return True


def find_landlock(policy: Policy) -> landlock.Support:
    support = landlock.probe()
    if "landlock" in policy.without:
        return landlock.Support(0, support.kernel_abi, frozenset())
    if not support.abi:
        cause = f"is switched off by {landlock.CAP_VARIABLE}" if support.kernel_abi else "is missing on this host"
        raise ConfinementError(
            "no-landlock",
            f"Landlock {cause}.",
            "See `safemcp doctor` for how to get it, or accept the risk with --without landlock.",
        )
    return support
