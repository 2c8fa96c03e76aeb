"""What a relayed server may do just now. It is one process, so all the calls in flight must have the same rules.

Rules only deny. While no tool is called, the rules of every tool are in force at once, so waiting gains nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence

from safemcp.core.policy.policy import Policy
from safemcp.core.policy.principals import SECRET
from safemcp.core.policy.reach import Reach
from safemcp.core.policy.rules import Rules
from safemcp.core.scope import Decision, Scope
from safemcp.records.call_record import CallRecord
from safemcp.records.messages import RecorderClient

Turn = frozenset[int]  # the rules by tool that are in force, by their place in the policy

STARTING: Turn = frozenset()  # until the server first speaks, so that npx and uvx can fetch it


class Authority(Scope):
    """The scope of the server's process. It decides by the present turn, and records for the calls in flight.

    Attributes:
        calls: The records of those. What the server does outside any is recorded with no tool.
    """

    def __init__(
        self, whole: Scope, recorder: RecorderClient | None, narrow_hosts: Callable[[Sequence[str]], None]
    ) -> None:
        super().__init__(whole.rules, whole.reach, self._record if recorder or whole.record else None)
        self.lifetime = whole.lifetime
        self.calls: tuple[CallRecord, ...] = ()
        self.turn = STARTING
        self._has_started = False
        self._narrow_hosts = narrow_hosts
        self._whole = whole
        self._recorder = recorder
        self._outside_calls = CallRecord(recorder, "", audited=True) if recorder else None
        rules = whole.rules.policy.rules
        # The tools that a rule about files or programs names are withheld.
        self._by_tool = {
            place: rule
            for place, rule in enumerate(rules)
            if rule.tools and whole.reach.patterns and set(rule.effects) - {"read", "write", "delete", "execute"}
        }
        self.idle: Turn = frozenset(self._by_tool)
        self._decider = Scope(whole.rules, whole.reach, self.record)
        self._deciders = {STARTING: self._decider}

    def turn_of(self, tool: str) -> Turn:
        return frozenset(place for place, rule in self._by_tool.items() if rule.is_for_tool(tool))

    def new_record(self, tool: str) -> CallRecord | None:
        return CallRecord(self._recorder, tool, audited=True) if self._recorder else None

    def enter(self, turn: Turn, *, afresh: bool = False) -> None:
        """Returns once no connection that `turn` forbids is left. With `afresh`, each host is recorded again."""
        self._has_started = True
        if turn == self.turn and not afresh:
            return
        self.turn, self._decider = turn, self._decider_for(turn)
        if self.reach.patterns:
            self._narrow_hosts(self._decider.reach.patterns)

    def _decider_for(self, turn: Turn) -> Scope:
        if turn not in self._deciders:
            policy = self._with_in_force(turn)
            rules = Rules(policy, self.rules.grants, self.rules.sealed, self.rules.aliases)
            self._deciders[turn] = Scope(rules, Reach(policy), self.record)
        return self._deciders[turn]

    def _with_in_force(self, turn: Turn) -> Policy:
        policy = self.rules.policy
        in_force = [dataclasses.replace(self._by_tool[place], tools=()) for place in sorted(turn)]
        return dataclasses.replace(policy, rules=(*policy.rules, *in_force))

    def require(self, effect: str, resource: str) -> None:
        is_too_early = effect == SECRET and not self._has_started  # a secret that is tied to a tool waits for its call
        (self._decider_for(self.idle) if is_too_early else self._decider).require(effect, resource)

    def _record(self, decision: Decision) -> None:
        self._whole.note(decision)
        if self._outside_calls:
            for call in self.calls or (self._outside_calls,):
                call.add(decision)
                call.denied |= not decision.allowed
