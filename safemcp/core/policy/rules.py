"""The decision for files: may this effect reach this real path? `Rules.refusal` is all of it.

Making a `Rules` looks at the host, to learn how its paths are really spelt. Asking it does no I/O.
"""

import copy
import shlex
from collections.abc import Iterable, Sequence
from typing import Self

from safemcp.core.errors import AccessDenied
from safemcp.core.policy.aliases import Aliases
from safemcp.core.policy.grants import Grant, nested_read_only, real_spellings, sealed_paths, ways_to
from safemcp.core.policy.names import (
    HIDDEN,
    LEADING,
    PROTECTED,
    DenyingGlobs,
    built_in,
    fold,
    may_be_hidden,
    may_be_protected,
    name_rule,
)
from safemcp.core.policy.paths import ancestors, within, within_any
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.principals import EFFECTS, FILE_EFFECTS, Rule
from safemcp.core.text import printable

# No glob lists this name, since a policy cannot hold a NUL. So one that matches it matches by a wildcard.
_UNLISTED_NAME = "\0"


class Rules:
    """A policy whose grants have been found. `sealed` paths are never writable, whatever the policy says."""

    def __init__(
        self, policy: Policy, grants: Sequence[Grant], sealed: Iterable[str] = (), aliases: Aliases | None = None
    ) -> None:
        self.policy = policy
        self.effects = frozenset(EFFECTS)
        self.aliases = Aliases() if aliases is None else aliases
        self.sealed = tuple(dict.fromkeys((*sealed, *sealed_paths(policy))))
        self.protected = PROTECTED
        self._policy_grants = tuple(grants)
        bases = [name for grant in grants for name in (grant.path, grant.spelling)]

        def denying(globs: Sequence[str]) -> DenyingGlobs:
            return DenyingGlobs(real_spellings(globs, grants), bases)

        self._denied = denying(policy.deny)
        self._each_denied = [(glob, denying([glob])) for glob in policy.deny]
        self._lifted = name_rule(real_spellings(policy.unprotect, grants), bases, anywhere=True)

        in_force = [rule for rule in policy.rules if rule.in_force and not rule.hosts]
        self._path_rules = [(rule, denying(rule.paths)) for rule in in_force if rule.paths]
        self._in_any_rule = denying([glob for rule in policy.rules for glob in rule.paths])
        self._forbidden: dict[str, Rule] = {}  # the effects that a rule denies everywhere
        for rule in in_force:
            for effect in EFFECTS:
                if not rule.paths and rule.covers(effect):
                    self._forbidden.setdefault(effect, rule)
        self._only_built_in = not policy.deny and not self._path_rules

        self._ways_to_sealed = {way: path for path in policy.sealed for way in ways_to(path)}
        self._sealed = tuple(dict.fromkeys(map(fold, (*self.sealed, *self._ways_to_sealed))))
        self._pinned = self._sealed
        self.set_grants(grants)

    def set_grants(self, grants: Sequence[Grant]) -> None:
        """Only for rules that nobody else has yet."""
        self.grants = tuple(grants)
        self.directories = tuple(dict.fromkeys(name for grant in grants for name in (grant.spelling, grant.path)))
        companions = [companion for grant in grants for companion in grant.companions()]
        self.lone_files = {grant.path for grant in grants if grant.alone} | {each.path for each in companions}
        self._innermost_first = sorted([*grants, *companions], key=lambda grant: -len(grant.path))
        # Grants and sealed paths are pinned: moving a directory above one would carry it out from its rule.
        self._pinned = (*self._pinned, *(fold(grant.path) for grant in grants))
        self._holding_pinned = {"/", *self._pinned, *(above for path in self._pinned for above in ancestors(path))}
        self._read_only = [(fold(grant.path), grant) for grant in grants if not grant.writable]

    # Narrowing.

    def for_tool(self, name: str) -> "Rules":
        """With that tool's rules in force too."""
        if not self.policy.rules:
            return self
        rules = Rules(self.policy.for_tool(name), self._policy_grants, self.sealed, self.aliases)
        if self.grants != self._policy_grants:
            rules = rules.narrowed(self.grants)
        return rules.limited_to(self.effects)

    def limited_to(self, effects: Iterable[str]) -> Self:
        rules = copy.copy(self)
        rules.effects = self.effects & frozenset(effects)
        return rules

    def narrowed(self, wanted: Sequence[Grant]) -> Self:
        """Only what lies both in our grants and in `wanted`. Name rules keep their anchors, so none is lifted."""
        grants: list[Grant] = []
        for other in wanted:
            if outer := self.grant_for(other.path):
                grants.append(Grant(other.path, other.spelling, outer.writable))
            grants += [grant for grant in self.grants if within(grant.path, other.path)]
        rules = copy.copy(self)
        rules.set_grants(list(dict.fromkeys(grants)))
        return rules

    def apart_from(self, name: str) -> Self:
        """As if one protected name were ordinary. It is for code that has a finer rule of its own for that name."""
        rules = copy.copy(self)
        rules.protected = {other: why for other, why in self.protected.items() if other != name}
        return rules

    # The decision.

    def refusal(self, path: str, effect: str) -> AccessDenied | None:
        grant = self.grant_for(path)
        if grant is None:
            return self.outside(path)
        if effect not in self.effects or effect in self._forbidden:
            return self.effect_refusal(effect, path)
        if effect == "read":
            return None if self.plain(path) else self.name_refusal(path, effect)
        if not self.unguarded(path) and (refusal := self.name_refusal(path, effect)):
            return refusal
        return self._change_refusal(path, effect, grant)

    def effect_refusal(self, effect: str, resource: str) -> AccessDenied | None:
        """Whatever the resource is."""
        if effect not in self.effects:
            reason = f"this tool may not {effect}: {printable(resource)}"
            remedy = f"Its author can add {effect!r} to the tool's effects."
            return AccessDenied("undeclared", reason, remedy, resource=resource, rule="not declared by the tool")
        if rule := self._forbidden.get(effect):
            return rule.denial(effect, resource)
        return None

    def name_refusal(self, path: str, effect: str) -> AccessDenied | None:
        """By the path's own name, or by one that it has through a link."""
        if refusal := self._own_name_refusal(path, effect):
            return refusal
        if not self.aliases:
            return None
        for alias in self.aliases.of(path):
            refusal = self._own_name_refusal(alias, effect)
            if refusal and not (refusal.code in ("hidden", "protected") and self._lifted(fold(path))):
                reason = f"{refusal.reason}, which leads to {printable(path)}"
                return AccessDenied(refusal.code, reason, refusal.remedy, resource=path, rule=refusal.rule)
        return None

    def _own_name_refusal(self, path: str, effect: str) -> AccessDenied | None:
        folded = fold(path)
        if self._denied.covers(path, folded):
            glob = next(glob for glob, alone in self._each_denied if alone.covers(path, folded))
            remedy = "The operator excluded it with --deny."
            return AccessDenied("denied", f"denied path: {printable(path)}", remedy, resource=path, rule=f"deny {glob}")
        for rule, paths in self._path_rules:
            if rule.covers(effect) and paths.covers(path, folded):
                return rule.denial(effect, path)
        if (name := built_in(folded, HIDDEN)) and not self._lifted(folded):
            return _built_in_denial("hidden", path, name, HIDDEN[name])
        if effect != "read" and (name := built_in(folded, self.protected)) and not self._lifted(folded):
            return _built_in_denial("protected", path, name, PROTECTED[name])
        return None

    def _change_refusal(self, path: str, effect: str, grant: Grant) -> AccessDenied | None:
        folded = fold(path)
        # Where case is ignored, DOCS/a is in the read-only grant docs, although it seems to be in the one around it.
        for name, inner in self._read_only:
            if _depth(inner.path) > _depth(grant.path) and within(folded, name):
                grant = inner
        if not grant.writable:
            remedy = f"The operator can allow writing with --write {shlex.quote(printable(grant.spelling))}."
            rule = f"read {grant.spelling}"
            return AccessDenied(
                "read-only", f"read-only directory: {printable(path)}", remedy, resource=path, rule=rule
            )
        if within_any(folded, self._sealed):
            remedy = "The server's own code, policy and log are never writable by a tool. Change it by hand."
            return AccessDenied("sealed", f"protected path: {printable(path)}", remedy, resource=path, rule="sealed")
        if effect == "delete" and folded in self._holding_pinned:
            reason = f"{printable(path)} is, or holds, an allowed directory or the server's own files"
            remedy = "Move or delete the entries inside it instead."
            return AccessDenied("pinned", reason, remedy, resource=path, rule="pinned")
        return None

    def check(self, path: str, effect: str) -> None:
        if refusal := self.refusal(path, effect):
            raise refusal

    def check_new_link(self, path: str) -> None:
        """Refuse a link that protected or sealed files would then be reached through."""
        folded = fold(path)
        if (
            any(self._leads(name) for name in (path, *self.aliases.of(path)))
            or self.aliases.pass_through(path)
            or any(within(sealed, folded) for sealed in self._sealed)
        ):
            reason = f"protected path: {printable(path)}"
            remedy = "A link with this name would stand in for protected files. Use a real directory."
            raise AccessDenied("protected", reason, remedy, resource=path, rule="built-in link rule")

    def _leads(self, path: str) -> bool:
        """A link named `.config` would supply `.config/fish` from wherever it points."""
        folded = fold(path)
        return any(folded.endswith(f"/{name}") for name in LEADING) and not self._lifted(folded)

    def outside(self, path: str, *, by_link: bool = False) -> AccessDenied:
        if not self.grants:
            remedy = "The operator can name one when starting."
            return AccessDenied("no-grant", "no directory is allowed", remedy, resource=path)
        code, what = ("symlink-outside", "symlink target") if by_link else ("outside", "path")
        reason = printable(f"{what} outside allowed directories: {path} not in {', '.join(self.directories)}")
        return AccessDenied(code, reason, "Use a path in one of those, or ask the operator for a grant.", resource=path)

    # Smaller questions.

    def grant_for(self, path: str) -> Grant | None:
        for grant in self._innermost_first:
            if within(path, grant.path):
                return grant
        return None

    def grant_name(self, path: str) -> str:
        """The rule that allows an allowed path."""
        grant = self.grant_for(path)
        assert grant
        return f"{'write' if grant.writable else 'read'} {grant.spelling}"

    def leads_to_grant(self, path: str) -> bool:
        return any(within(name, path) for name in self.directories)

    def permits(self, effect: str) -> bool:
        """Whether the effect is allowed anywhere at all."""
        return effect in self.effects and effect not in self._forbidden

    def plain(self, path: str) -> bool:
        """A quick proof that no name rule keeps `path` from being read."""
        return self._only_built_in and not may_be_hidden(path) and not self.aliases.conceal

    def unguarded(self, path: str) -> bool:
        """A quick proof that no name rule covers `path` at all."""
        return self._only_built_in and not may_be_protected(path) and not self.aliases

    def conceals(self, path: str) -> bool:
        return not self.plain(path) and self.name_refusal(path, "read") is not None

    def conceals_own_name(self, path: str) -> bool:
        """Leaving aside the names that it has through links."""
        return not self.plain(path) and self._own_name_refusal(path, "read") is not None

    def is_unprotected(self, path: str) -> bool:
        return self._lifted(fold(path))

    @property
    def conceals_by_rule(self) -> bool:
        """Whether the operator has named anything that may not be read."""
        return bool(self.policy.deny) or any(rule.covers("read") for rule, _ in self._path_rules)

    def lifts_all_below(self, directory: str) -> bool:
        """Whether `unprotect` covers all that a directory could hold, as `.vscode/**` does, if not its own name."""
        return self._lifted(f"{fold(directory)}/{_UNLISTED_NAME}")

    def denies(self, path: str) -> bool:
        """Whether one of the operator's `deny` globs covers this very name."""
        return bool(self.policy.deny) and self._denied.covers(path, fold(path))

    def guards_link(self, link: str, effect: str) -> bool:
        """Whether a link's own name, or one that it could lead to, is refused for reading or for `effect`."""
        if self.policy.rules and self._in_any_rule.covers(link, fold(link)):  # it may be in force for some tool
            return True
        if self._only_built_in and not may_be_protected(link):
            return False
        return bool(self._leads(link) or self._own_name_refusal(link, "read") or self._own_name_refusal(link, effect))

    def beyond_landlock(self) -> str | None:
        """The first of the operator's rules that only `Root` upholds, since Landlock grants whole trees."""
        if not self.grants:
            return None
        writable = [grant.path for grant in self.grants if grant.writable]
        granted = FILE_EFFECTS if writable else {"read"}
        rules = [rule for rule, _ in self._path_rules if writable or rule.covers("read")]
        rules += [rule for effect, rule in self._forbidden.items() if effect in granted]
        found = [
            *(f"deny {glob!r}" for glob in self.policy.deny),
            *(f"keep {path} read-only" for path in nested_read_only(self.grants)),
            *(f"keep {path} unchanged" for way, path in self._ways_to_sealed.items() if within_any(way, writable)),
            *(f"apply the rule {rule.name}" for rule in rules),
        ]
        return found[0] if found else None


def _depth(directory: str) -> int:
    return directory.rstrip("/").count("/")


def _built_in_denial(code: str, path: str, name: str, why: str) -> AccessDenied:
    start = path.lower().find(f"/{name}")
    glob = shlex.quote(printable(path[start + 1 :]) if start >= 0 else name)
    remedy = f"{why} The operator can allow it with --unprotect {glob}."
    rule = f"built-in {code} name {name}"
    return AccessDenied(code, f"{code} path: {printable(path)}", remedy, resource=path, rule=rule)
