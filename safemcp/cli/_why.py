"""`safemcp why`: the decision for one principal, tool, effect and resource, and the rule behind it."""

import argparse
import json
import os
from contextlib import closing

from safemcp.config.policy import Policy
from safemcp.core.errors import AccessDenied, SafeMCPError
from safemcp.core.fs.anchors import Anchors
from safemcp.core.fs.resolver import Resolver
from safemcp.core.fs.trees import judge_tree
from safemcp.core.policy.hosts import authority
from safemcp.core.policy.principals import EFFECTS, SECRET
from safemcp.core.policy.reach import endpoint
from safemcp.core.scope import Decision, Scope
from safemcp.core.text import printable


def _decide(policy: Policy, tool: str | None, effect: str, resource: str) -> Decision:
    """By the very code that a server runs. Raises AccessDenied."""
    if tool:
        policy.check_tool(tool)
    decisions: list[Decision] = []
    scope = Scope.of(policy, files=True).narrow(tool=tool).for_call(decisions.append)
    if effect in ("connect", SECRET):
        scope.require(effect, resource if effect == SECRET else _canonical(resource))
        return decisions[-1]
    if effect == "execute":
        scope.require(effect, resource)
    with closing(Anchors(scope.rules)) as anchors:
        resolver = Resolver(anchors, scope)
        path = resolver.absolute(os.path.expanduser(resource))
        real = resolver.real(path, "read" if effect == "execute" else effect, follow=effect != "delete")
        if effect == "delete" and os.path.isdir(real):
            with resolver.place(path, effect, follow=False) as place:
                judge_tree(resolver, place, (effect,))  # one protected name inside keeps the whole tree
    return decisions[-1]


def _canonical(host: str) -> str:
    try:
        return authority(*endpoint(host))
    except AccessDenied as error:
        raise SafeMCPError("bad-host", f"{error.reason}.", error.remedy) from None


def run(prog: str, argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=prog,
        description="Say whether a policy allows an effect, and why. Exits 0 if it does and 1 if not. A tool's own "
        "declared needs and a client's roots can narrow the answer further.",
    )
    parser.add_argument("--policy", required=True, metavar="FILE")
    parser.add_argument("--principal", metavar="NAME", help="needed if the policy has principals")
    parser.add_argument("--tool", metavar="NAME", help="without it, rules for particular tools are left out")
    parser.add_argument("--effect", required=True, choices=(*EFFECTS, SECRET))
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("resource", metavar="PATH|HOST[:PORT]|NAME", help="for execute, the working directory")
    args = parser.parse_args(argv)
    policy = Policy.load(args.policy).for_principal(args.principal)
    try:
        decision = _decide(policy, args.tool, args.effect, args.resource)
        answer = {"decision": "allow", "resource": decision.resource, "rule": decision.rule}
    except AccessDenied as denial:
        answer = {"decision": "deny", "resource": denial.resource or args.resource, "rule": denial.rule}
        answer["remedy"] = denial.remedy
    except OSError as error:
        raise SafeMCPError("bad-path", f"Cannot resolve the path: {printable(str(error))}.", "Correct it.") from None
    if args.json:
        print(json.dumps({**answer, "effect": args.effect}))
    else:
        print(printable(f"{answer['decision']}: {args.effect} {answer['resource']}"))
        print(printable(f"rule: {answer['rule']}"))
        if remedy := answer.get("remedy"):
            print(remedy)
    return 0 if answer["decision"] == "allow" else 1
