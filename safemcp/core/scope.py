"""One call's authority. It is the one place that decides and records."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn, Protocol

from safemcp.core.errors import AccessDenied
from safemcp.core.policy.grants import Grant, find_grants, own_code
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.principals import FILE_EFFECTS, SECRET
from safemcp.core.policy.reach import Reach, endpoint
from safemcp.core.policy.rules import Rules


class Decision(NamedTuple):
    effect: str
    resource: str
    allowed: bool
    rule: str


class Lifetime(Protocol):
    """How long a call goes on having effects. A command that it starts may outlive it."""

    def hold(self) -> None: ...

    def release(self) -> str | None:
        """Ends one hold. It may block, and may give a warning for that command's result."""


def _carry_on() -> None:
    pass


class Scope:
    """What may be done, and who is told. Every `Root`, `Sandbox` and HTTP client acts within one.

    Attributes:
        rules: Decide files, and which effects are allowed at all.
        reach: Decides hosts.
        record: Hears each decision before its effect, and may raise AccessDenied to stop it.
        checkpoint: Is called now and then during long work, and may raise to end it.
        lifetime: Is held by each command for as long as it runs.
    """

    def __init__(
        self,
        rules: Rules,
        reach: Reach,
        record: Callable[[Decision], None] | None = None,
        checkpoint: Callable[[], None] = _carry_on,
        lifetime: Lifetime | None = None,
    ) -> None:
        self.rules = rules
        self.reach = reach
        self.record = record
        self.checkpoint = checkpoint
        self.lifetime = lifetime

    @staticmethod
    def of(policy: Policy, *, files: bool = False) -> "Scope":
        """All that a policy allows. Raises PolicyError if a grant does not exist. `files` is `find_grants`'s."""
        return Scope(Rules(policy, find_grants(policy, files=files), own_code()), Reach(policy))

    def narrow(
        self,
        *,
        tool: str | None = None,
        effects: Iterable[str] | None = None,
        roots: Sequence[Grant] | None = None,
        hosts: Sequence[str] | None = None,
    ) -> "Scope":
        """A scope that allows no more than this one: under a tool's rules, or only these effects, roots or hosts."""
        rules = self.rules
        if tool is not None:
            rules = rules.for_tool(tool)
        if effects is not None:
            rules = rules.limited_to(effects)
        if roots is not None:
            rules = rules.narrowed(roots)
        declared = self.reach.declared if hosts is None else self.reach.declared_within(hosts)
        return Scope(rules, Reach(rules.policy, declared), self.record, self.checkpoint, self.lifetime)

    def for_call(
        self,
        record: Callable[[Decision], None] | None,
        checkpoint: Callable[[], None] = _carry_on,
        lifetime: Lifetime | None = None,
    ) -> "Scope":
        return Scope(self.rules, self.reach, record, checkpoint, lifetime)

    def require(self, effect: str, resource: str) -> None:
        """Decide, record, and return only if the effect may go ahead. Raises AccessDenied.

        The resource is a real path for "read", "write" and "delete", a program for "execute", HOST[:PORT] for
        "connect", and a name for "secret".
        """
        try:
            rule = self._decide(effect, resource)
        except AccessDenied as denial:
            self.refuse(effect, denial)
        self.note(Decision(effect, resource, True, rule))

    def check(self, effect: str, path: str, *, new_link: bool = False) -> None:
        """Decide a path in a tree, or on the way to one, that has been required already. Only a refusal is recorded."""
        try:
            self.rules.check(path, effect)
            if new_link:
                self.rules.check_new_link(path)
        except AccessDenied as denial:
            self.refuse(effect, denial)

    def _decide(self, effect: str, resource: str) -> str:
        """The rule that allows it."""
        if effect in FILE_EFFECTS:
            self.rules.check(resource, effect)
            return self.rules.grant_name(resource)
        if refusal := self.rules.effect_refusal("connect" if effect == SECRET else effect, resource):
            raise refusal
        if effect == SECRET:
            return self.reach.decide_secret(resource)
        if effect == "connect":
            return self.reach.decide(*endpoint(resource))
        return "declared by the tool"

    def refuse(self, effect: str, denial: AccessDenied) -> NoReturn:
        """Record and raise a refusal, also one that was met before the resource was known, as on a path's way."""
        self.note(Decision(effect, denial.resource, False, denial.rule))
        raise denial

    def note(self, decision: Decision) -> None:
        """Record a decision, also one that another process took within this scope."""
        if self.record:
            self.record(decision)
