"""From the model's arguments to the resolved resource, unless that is one that cannot be asked for.

This runs in the confined process that faces the client. That can look names up, but cannot open anything.
A refusal here depends on a path's name, and never on whether it exists or what it is.
"""

import os
import stat
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from mcp.server.mcpserver.exceptions import ToolError

from safemcp.config.policy import Policy
from safemcp.core.errors import AccessDenied, PolicyError
from safemcp.core.policy.grants import Grant, find_grants, nested_read_only, own_code
from safemcp.core.policy.hosts import Hosts, is_address, is_loopback, is_public
from safemcp.core.policy.names import HIDDEN
from safemcp.core.policy.paths import within, within_any
from safemcp.core.policy.rules import Rules
from safemcp.core.sandbox.preflight import refuse_impossible_grants
from safemcp.core.text import printable
from safemcp.records import requests
from safemcp.server.ask._access import Access, identity, widened

_EVERYWHERE = Grant("/", "/", True)


def _unaskable(resource: str, why: str, rule: str) -> AccessDenied:
    reason = f"this cannot be asked for: {printable(resource)}"
    return AccessDenied("unaskable", reason, why, resource=resource, rule=rule)


def _is_socket(path: str) -> bool:
    return os.path.exists(path) and Path(path).is_socket()  # which alone raises if a name cannot be looked up


def _obstacle(path: str, *, write: bool) -> str:
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        return f"{error.strerror}. Only a directory or file that exists can be granted."
    if write and not stat.S_ISDIR(mode):
        return "It is not a directory. Only a directory can be made writable, such as the one that holds it."
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode)):
        return "It is a device or a pipe."
    return ""


class Judge:
    """Make it before confining. Its methods take the policy that is in force, and raise AccessDenied or ToolError."""

    def __init__(self) -> None:
        self._own_code = own_code()
        self._state = [os.path.dirname(top) for top in requests.directories()]
        self._home = os.path.realpath(os.path.expanduser("~"))
        self._programs = [os.path.realpath(top) for top in os.get_exec_path() if os.path.isabs(top)]

    def host(self, policy: Policy, text: str) -> Access:
        try:
            [pattern] = Policy(hosts=[text]).hosts
        except PolicyError as error:
            raise ToolError(f"{printable(error.reason)}\nGive HOST, HOST:PORT or *.HOST, and no URL.") from None
        [wanted] = Hosts([pattern]).allowed
        for rule in (rule for rule in policy.rules if rule.in_force and rule.covers("connect")):
            denied = Hosts(rule.hosts).allowed
            if not denied or any(each.covers(wanted.host) and each.port in (None, *wanted.ports) for each in denied):
                raise _unaskable(pattern, f"The operator forbids it, by the rule {rule.name}.", f"rule {rule.name}")
        access = Access("connect", pattern)
        self._require_possible(policy, find_grants(policy), access)
        return access

    def path(self, policy: Policy, text: str, *, write: bool) -> Access:
        if not text or "\0" in text:
            raise ToolError("A path cannot be empty, or hold a NUL character.")
        grants = find_grants(policy)
        given = os.path.expanduser(text)
        if not (grants or os.path.isabs(given)):
            raise ToolError("No directory is allowed yet, so give an absolute path.")
        given = os.path.join(grants[0].path if grants else "/", given)
        real = os.path.realpath(given)
        access = Access("write" if write else "read", real, identity(real), _obstacle(real, write=write))
        self._require_no_rule(policy, grants, access, os.path.normpath(given))
        others = [grant for grant in grants if grant.path != real]
        self._require_possible(policy, [*others, Grant(real, real, write)], access)
        return access

    def _require_no_rule(self, policy: Policy, grants: Sequence[Grant], access: Access, given: str) -> None:
        effect, real = access.effect, access.resource
        # A glob applies below a grant, so one that names the new grant itself shows only from further up.
        for top in (Grant(real, real, True), _EVERYWHERE):
            rules = Rules(policy, [*grants, top], self._own_code)
            for name in (real, given):
                refusal = rules.effect_refusal(effect, name) or rules.name_refusal(name, effect)
                if not refusal and (to_write := rules.name_refusal(name, "write")) and to_write.code == "protected":
                    refusal = to_write
                if refusal:
                    raise _unaskable(name, refusal.remedy, refusal.rule)
        if within_any(real, (*rules.sealed, *self._state)):
            raise _unaskable(real, "It is the server's own code, policy, log or state.", "sealed")
        for name, why in HIDDEN.items():  # people keep these elsewhere, behind links
            usual = os.path.join(self._home, name)
            if within(real, os.path.realpath(usual)) and rules.conceals(usual):
                raise _unaskable(real, why, f"built-in hidden name {name}")
        inner = Rules(policy, grants).grant_for(real)
        if effect == "write" and inner and inner.path in nested_read_only(grants):
            raise _unaskable(real, "The operator keeps it read-only.", f"read {inner.spelling}")

    def _require_possible(self, policy: Policy, grants: Sequence[Grant], access: Access) -> None:
        """`grants` are those that there would be."""
        try:
            rules = Rules(widened(policy, [access]), grants, self._own_code)
            refuse_impossible_grants(rules)
        except PolicyError as error:
            raise _unaskable(access.resource, error.reason, error.code) from None
        # Each new worker imports from these before it is confined.
        for top in map(os.path.realpath, sys.path) if access.effect == "write" else ():
            if rules.refusal(f"{top}/module.py", "write") is None:
                raise _unaskable(access.resource, f"The server imports code from {top}.", "sealed")

    def cautions(self, access: Access) -> list[str]:
        """What the person might overlook."""
        return list(_host_cautions(access.resource) if access.effect == "connect" else self._path_cautions(access))

    def _path_cautions(self, access: Access) -> Iterable[str]:
        path = access.resource
        if access.obstacle:
            yield f"This cannot be granted, and allowing it only tells the model why. {access.obstacle}"
        if within(self._home, path):
            yield "This is broad: it holds your whole home directory."
        elif os.path.isdir(path) and os.path.dirname(path) in ("/", self._home):
            yield "This is broad: it is a top-level directory, with all that is below it."
        if _is_socket(path):
            yield "This is a socket. Whatever listens on it acts for commands, outside the sandbox."
        if access.effect == "write" and any(within(top, path) for top in self._programs):
            yield "It holds programs on your PATH, which you run outside the sandbox."


def _host_cautions(pattern: str) -> Iterable[str]:
    [(host, _)] = Hosts([pattern]).allowed
    if host.startswith("*."):
        yield "This is a wildcard: it covers every subdomain, whoever runs it."
    if is_loopback(host):
        yield "This is a service of this machine, outside the sandbox."
    elif is_address(host) and not is_public(host):
        yield "This is a private address, not one on the internet."
    if "xn--" in host:
        yield "This is an international name, which may be made to look like another."


def allows(policy: Policy, access: Access) -> bool:
    """Whether there is nothing to ask for."""
    if access.effect == "connect":
        return access.resource in Hosts(policy.host_patterns).shared_with(Hosts([access.resource]))
    if _is_socket(access.resource):  # only naming one lets commands connect to it
        return any(grant.path == access.resource for grant in find_grants(policy))
    grant = Rules(policy, find_grants(policy)).grant_for(access.resource)
    return grant is not None and (grant.writable or access.effect == "read")
