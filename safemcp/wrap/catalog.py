"""What the model is shown of a server's lists, and so what it may ask for."""

import shlex
from collections.abc import Callable
from typing import Any

from safemcp.core.errors import AccessDenied, PolicyError
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.principals import Rule
from safemcp.core.text import printable
from safemcp.wrap.lines import Json, flaw
from safemcp.wrap.pins import KINDS, PinFile, Pins

# For each method, the key of its list and the capability that announces it.
LISTS = {
    "tools/list": ("tools", "tools"),
    "prompts/list": ("prompts", "prompts"),
    "resources/templates/list": ("resourceTemplates", "resources"),
}
GREETINGS = ("initialize", "server/discover")


def _needs_own_process(rule: Rule, policy: Policy) -> bool:
    """A process has one set of rights to files and programs for as long as it runs, whichever tool it is serving."""
    changes_files = bool(policy.write) and rule.covers("delete")
    return changes_files or rule.covers("read") or rule.covers("execute")


class Catalog:
    """Where anything depends on a tool's name, only a name that the server has listed may be called.

    Otherwise a server that ignores case, or has aliases, would run a tool under a name that no rule matches.
    """

    def __init__(self, policy: Policy, pins: PinFile | None, say: Callable[[str], None]) -> None:
        self._policy = policy
        self._pins = pins
        self._say = say
        self._said: set[str] = set()
        self._judged = set(KINDS) if pins else set()
        if policy.tools is not None or any(rule.tools for rule in policy.rules):
            self._judged.add("tools")
        self._unenforceable = [rule for rule in policy.rules if rule.tools and _needs_own_process(rule, policy)]
        self._listed: dict[str, dict[str, AccessDenied | None]] = {kind: {} for kind in KINDS}
        self._first_listing: set[str] = set()  # the kinds whose first use is under way: more pages are to come

    def must_list(self, method: str, name: str) -> bool:
        """Whether `method` must be asked, to its last page, before this tool or prompt is decided."""
        kind, _ = LISTS[method]
        if kind in self._first_listing:  # a call ends the first use, and the pages after it would count as new
            return True
        if kind not in self._judged or (name in self._listed[kind] and self._listed[kind][name] is None):
            return False
        return self._by_policy(kind, name) is None

    def admit(self, method: str, name: str) -> None:
        """Raises AccessDenied unless this tool or prompt, of those that `method` lists, may be used."""
        kind, _ = LISTS[method]
        if kind not in self._judged:
            return
        if name not in self._listed[kind]:
            reason = f"the server lists no {KINDS[kind]} named {printable(name[:100])}"
            unlisted = AccessDenied("tool", reason, "Use one that it lists.", rule="not listed")
            raise self._by_policy(kind, name) or unlisted
        if denial := self._listed[kind][name]:
            raise denial.with_traceback(None)
        self._first_listing.discard(kind)

    def changed(self, kind: str) -> None:
        self._listed[kind].clear()
        self._first_listing.discard(kind)

    def _by_policy(self, kind: str, tool: str) -> AccessDenied | None:
        if kind != "tools":
            return None
        try:
            self._policy.check_tool(tool)
        except AccessDenied as denial:
            return denial
        for rule in self._unenforceable:
            if rule.is_for_tool(tool):
                reason = f"the tool {printable(tool)} is withheld: the rule {rule.name} cannot be enforced on it alone"
                remedy = "Only hosts can differ between another server's tools. Take `tools` out of the rule."
                self._say_once(f"{reason}. {remedy}")
                return AccessDenied("rule", reason, remedy, rule=f"rule {rule.name}")
        return None

    def page(self, method: str, result: Json) -> Json:
        """One page of a list, less what is withheld. It is the same object if nothing is."""
        kind, _ = LISTS[method]
        if kind not in self._judged:
            return result
        entries = result.get(kind)
        named = [entry for entry in entries if _has_one_name(entry)] if type(entries) is list else []
        verdicts = {entry["name"]: self._by_policy(kind, entry["name"]) for entry in named}
        allowed = [(entry["name"], entry) for entry in named if not verdicts.get(entry["name"])]
        verdicts |= self._by_pins(kind, allowed)
        if not result.get("nextCursor"):
            self._first_listing.discard(kind)
        self._listed[kind] |= verdicts
        shown = [entry for entry in named if not verdicts.get(entry["name"])]
        return result if shown == entries else result | {kind: shown}

    def greeting(self, result: Json) -> Json:
        """The answer to `initialize` or `server/discover`, less instructions that have changed."""
        if self._pins is None:
            return result
        capabilities = result.get("capabilities")
        for kind, capability in LISTS.values():
            if type(capabilities) is dict and capability not in capabilities:
                self._by_pins(kind, [])  # its first use: one that appears later is new
                self._first_listing.discard(kind)
        instructions = result.get("instructions")
        verdicts = self._by_pins("instructions", [("instructions", instructions)] if instructions else [])
        self._first_listing.discard("instructions")
        if verdicts.get("instructions"):
            return {key: value for key, value in result.items() if key != "instructions"}
        return result

    def _by_pins(self, kind: str, definitions: list[tuple[str, Any]]) -> dict[str, AccessDenied | None]:
        if self._pins is None:
            return {}
        try:
            with self._pins.changing() as pins:
                withheld = self._compare(pins, kind, definitions)
        except PolicyError as error:
            self._say_once(f"{error.reason} {error.remedy}")
            denial = AccessDenied("pin", "the server's pin file cannot be used", error.reason, rule="pin")
            return {name: denial for name, _ in definitions}
        return {name: self._not_accepted(kind, name) if name in withheld else None for name, _ in definitions}

    def _compare(self, pins: Pins, kind: str, definitions: list[tuple[str, Any]]) -> set[str]:
        if kind not in pins.accepted:
            pins.accepted[kind] = {}
            self._first_listing.add(kind)
        withheld = set()
        for name, definition in definitions:
            if kind in self._first_listing:
                pins.accepted[kind].setdefault(name, definition)
            if name not in withheld and not pins.judge(kind, name, definition):
                withheld.add(name)
        return withheld

    def _not_accepted(self, kind: str, name: str) -> AccessDenied:
        assert self._pins
        reason = f"the {KINDS[kind]} {printable(name[:100])} is new or has changed, and is withheld"
        remedy = f"The operator can see the difference with: safemcp pin {shlex.quote(self._pins.spelling)}"
        self._say_once(f"{reason}. {remedy}")
        return AccessDenied("pin", reason, remedy, rule="pin")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)


def _has_one_name(entry: Any) -> bool:
    return type(entry) is dict and type(entry.get("name")) is str and not flaw({"result": entry})
