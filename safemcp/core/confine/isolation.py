"""What the process that runs a server's tools needs, besides `confine`."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

from safemcp.core.confine.restriction import lower_limit
from safemcp.core.errors import ConfinementError
from safemcp.core.linux.routes import is_own
from safemcp.core.policy.grants import find_grants
from safemcp.core.policy.hosts import ANY_PUBLIC, Hosts, unwrapped
from safemcp.core.policy.policy import Commands, Policy
from safemcp.core.policy.reach import Reach
from safemcp.core.policy.rules import Rules

P = TypeVar("P", bound=Policy)


def drop_writable_modules(rules: Rules) -> list[str]:
    """Take the directories that tools can write to off `sys.path`, and return them.

    Python imports lazily, so a tool could otherwise run code in this process.
    """
    dropped = []
    for entry in list(sys.path):
        directory = os.path.realpath(entry)
        if rules.refusal(f"{directory}/module.py", "write") is None:
            sys.path.remove(entry)
            dropped.append(directory)
    return dropped


def policy_for_isolated(policy: P, tool: str, effects: Iterable[str], hosts: Sequence[str] | None) -> P:
    """The part of a policy that one tool may use. Raises ConfinementError if the kernel cannot hold it to that."""
    policy = policy.for_tool(tool)
    rules = Rules(policy, find_grants(policy)).limited_to(effects)
    if not rules.permits("write") and not rules.permits("delete"):
        readable = policy.write + policy.read if rules.permits("read") else ()
        policy = dataclasses.replace(policy, read=readable, write=())
    if rule := Rules(policy, find_grants(policy)).beyond_landlock():
        reason = f"The kernel cannot {rule} for the isolated tool {tool}, whose code need not go through Root."
        remedy = "Grant directories that need no exception, or deny that tool read and write altogether with a rule."
        raise ConfinementError("unenforceable-rule", reason, remedy)
    allowed = without_own_addresses(Reach(policy, hosts).allowed, policy)
    return dataclasses.replace(
        policy,
        hosts=tuple(pattern for pattern in allowed if pattern != ANY_PUBLIC),
        public_hosts=ANY_PUBLIC in allowed,
        secrets=(),  # its code could read the values from its own process, or decide their use itself
        commands=dataclasses.replace(policy.commands, publish=()),
    )


def without_own_addresses(patterns: Sequence[str], policy: Policy) -> list[str]:
    """For patterns that are to be a proxy's whole list, where an address counts as granted literally.

    Under `public_hosts` a tool may declare any public address, but only the operator grants one of this machine's.
    """
    granted = Hosts(policy.hosts)

    def is_ungranted(pattern: str) -> bool:
        return any(
            not granted.named(address, port) and any(map(is_own, unwrapped(address)))
            for each in Hosts([pattern]).allowed
            for address in each.addresses
            for port in each.ports
        )

    return [pattern for pattern in patterns if not is_ungranted(pattern)]


def apply_command_limits(commands: Commands) -> None:
    """Keep only the variables, the memory and the file size that a command would get."""
    import resource  # Windows lacks it, and importing must work there

    kept = {name: os.environ[name] for name in ("PATH", "LANG", "TZ") if name in os.environ}
    kept |= chosen_variables(commands)
    os.environ.clear()
    os.environ.update(kept)
    lower_limit(resource.RLIMIT_DATA, commands.max_memory)
    lower_limit(resource.RLIMIT_FSIZE, commands.max_file_size)


def chosen_variables(commands: Commands) -> dict[str, str]:
    """Those that the operator sets or passes on."""
    chosen = {}
    for entry in commands.env:
        name, is_set, value = entry.partition("=")
        if is_set:
            chosen[name] = value
        elif name in os.environ:
            chosen[name] = os.environ[name]
    return chosen
