"""The proxy parses what commands and remote servers send, so it gives up all that it does not need.

This is a second layer, not what holds the allowlist: a host that lacks Landlock or seccomp goes without.
"""

import os
from contextlib import ExitStack, suppress

from safemcp.core.confine import allowlists
from safemcp.core.confine.python_paths import runtime_paths
from safemcp.core.confine.restriction import restrict
from safemcp.core.errors import ConfinementError
from safemcp.core.linux import landlock, privileges, seccomp

_RESOLVER_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf")
# A resolver may ask nscd or systemd-resolved over a unix socket.
_NETWORK = {"tcp", "udp", "unix", "abstract-unix"}


def restrict_self() -> None:
    """For good. Call it while there is one thread."""
    import resource  # Windows lacks it, and importing must work there

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    features = landlock.probe().features
    program = _program(features)
    with ExitStack() as stack:
        ruleset = None
        if features:
            ruleset = stack.enter_context(landlock.Ruleset(features - _NETWORK))
            # Directories, since a rule binds to an inode and these files are replaced whenever the network changes.
            directories = {os.path.dirname(os.path.realpath(path)) for path in _RESOLVER_FILES} - {"/"}
            for path in ("/etc", *directories, *runtime_paths()):
                with suppress(FileNotFoundError, PermissionError):
                    ruleset.allow(path, landlock.READ)
        restrict(ruleset, program)
    privileges.set_dumpable(False)  # commands may have our uid, and must not get at our descriptors


def _program(features: frozenset[str]) -> bytes:
    with suppress(ConfinementError):
        if seccomp.available():
            return allowlists.for_proxy(features, pid=os.getpid()).compile()
    return b""
