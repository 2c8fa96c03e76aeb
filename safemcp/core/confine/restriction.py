"""The one sequence that binds a thread for good. A server, the proxy and every command go through it."""

from collections.abc import Iterable

from safemcp.core.linux import privileges, seccomp
from safemcp.core.linux.landlock import Ruleset


def restrict(
    ruleset: Ruleset | None,
    program: bytes,
    *,
    capabilities: Iterable[str] = (),
    other_threads: bool = False,
    listen: bool = False,
) -> int | None:
    """Each step needs the one before it, and seccomp is last because it may forbid the others.

    Args:
        ruleset: None goes without Landlock.
        program: An empty one goes without seccomp.
        capabilities: Those to keep.
        other_threads: Bind them too. They must hold no other capability, since only a thread can drop its own.
        listen: Return the descriptor that brings the calls which the program traps.
    """
    privileges.forbid_new_privileges()
    privileges.drop_capabilities(privileges.mask(capabilities))
    if ruleset:
        ruleset.restrict(all_threads=other_threads)
    if program and listen:
        return seccomp.load_and_listen(program)
    if program:
        seccomp.load(program, all_threads=other_threads)
    return None


def lower_limit(which: int, value: int | None, *, for_good: bool = True) -> None:
    """Lower a resource limit. None, or more than it is now, changes nothing."""
    import resource  # Windows lacks it, and importing must work there

    if value is not None:
        hard = resource.getrlimit(which)[1]
        if hard != resource.RLIM_INFINITY:
            value = min(value, hard)
        resource.setrlimit(which, (value, value if for_good else hard))
