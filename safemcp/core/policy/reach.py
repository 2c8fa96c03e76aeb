"""The decision for hosts: what one tool may connect to, as a list that the proxy enforces."""

from collections.abc import Sequence

from safemcp.core.errors import AccessDenied
from safemcp.core.policy.hosts import ANY_PUBLIC, Hosts, authority, canonical_host, split_authority
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.principals import SECRET, Rule
from safemcp.core.policy.secrets import parse_secret
from safemcp.core.text import printable

_DEFAULT_PORT = 443


def endpoint(text: str) -> tuple[str, int]:
    """HOST[:PORT] as a canonical host and a port. Raises AccessDenied."""
    try:
        host, port = split_authority(text)
        return canonical_host(host), port or _DEFAULT_PORT
    except ValueError as error:
        reason = f"{printable(text[:300])} is not a host: {error}"
        raise AccessDenied("host", reason, "Give HOST or HOST:PORT.", resource=text) from None


class Reach:
    """What both the policy and the tool allow, less what a rule denies. `declared` is None for all of the policy's.

    Attributes:
        allowed: Patterns for what both allow.
        excluded: Patterns, each starting with `!`, for what the rules take away again.
        patterns: The two together, for the proxy. Empty if nothing can be reached.
        secrets: The places, among those hosts, of the secrets that no rule denies.
    """

    def __init__(self, policy: Policy, declared: Sequence[str] | None = None) -> None:
        self.declared = declared
        self._granted = Hosts(policy.host_patterns)
        self._declared = self._granted if declared is None else Hosts(declared)
        self._rules = [rule for rule in policy.rules if rule.in_force and rule.covers("connect")]
        denies_all = any(not rule.hosts for rule in self._rules)
        self.allowed = () if denies_all else self._granted.shared_with(self._declared)
        self.excluded = tuple(f"!{host}" for rule in self._rules for host in rule.hosts)
        self.patterns = self.allowed + self.excluded if self.allowed else ()
        self._against_secrets = [rule for rule in policy.rules if rule.in_force and rule.covers(SECRET)]
        self.secrets = tuple(
            place
            for place in map(parse_secret, policy.secrets)
            if Hosts(self.patterns).match(place.host, place.port) and not self._rule_against(place.name)
        )

    def _rule_against(self, secret: str) -> Rule | None:
        return next((rule for rule in self._against_secrets if not rule.secrets or secret in rule.secrets), None)

    def decide_secret(self, name: str) -> str:
        """The grant that allows its use. Where it may go is for the proxy to decide. Raises AccessDenied."""
        if rule := self._rule_against(name):
            raise rule.denial(SECRET, name)
        if not (places := [place.place for place in self.secrets if place.name == name]):
            reason = f"no secret {printable(name)} is allowed at any host that this tool may reach"
            remedy = f"The operator can allow it with --secret {printable(name)}=HOST."
            raise AccessDenied("secret", reason, remedy, resource=name)
        return f"secret for {', '.join(places)}"

    def declared_within(self, hosts: Sequence[str]) -> tuple[str, ...]:
        """Patterns for those of `hosts` that are declared already."""
        return tuple(hosts) if self.declared is None else self._declared.shared_with(Hosts(hosts))

    def decide(self, host: str, port: int) -> str:
        """The grant that allows it. Raises AccessDenied."""
        where = authority(host, port)
        for rule in self._rules:
            if not rule.hosts or Hosts(f"!{pattern}" for pattern in rule.hosts).excludes(host, port):
                raise rule.denial("connect", where)
        reason = f"host not allowed: {printable(where)}"
        grant = self._granted.match(host, port)
        if not grant:
            remedy = f"The operator can allow it with --allow-host {printable(where)}."
            raise AccessDenied("host", reason, remedy, resource=where)
        if not self._declared.match(host, port):
            remedy = "The tool does not declare it. Its author can add it to the tool's hosts."
            raise AccessDenied("undeclared", reason, remedy, resource=where, rule="not declared by the tool")
        return "public hosts" if grant == ANY_PUBLIC else f"host {grant}"
