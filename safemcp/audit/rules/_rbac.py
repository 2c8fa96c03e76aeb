"""Kubernetes roles and bindings that lead to a node or to the whole cluster."""

from collections.abc import Iterator
from typing import NamedTuple

from safemcp.audit.model._finding import Finding, Severity
from safemcp.audit.syntax._node import Node

LOW, MEDIUM, HIGH, CRITICAL = Severity.LOW, Severity.MEDIUM, Severity.HIGH, Severity.CRITICAL

_WRITE = {"create", "update", "patch"}
_ROLES = {"roles", "clusterroles"}
_WORKLOADS = {"deployments", "daemonsets", "statefulsets", "replicasets"}
_RBAC = "rbac.authorization.k8s.io"
_RUN_A_POD = "start a pod, which can be privileged unless admission control forbids it"


class _Power(NamedTuple):
    group: str
    resources: set[str]
    verbs: set[str]
    in_namespace: Severity
    across_cluster: Severity
    effect: str


_POWERS = (
    _Power("", {"pods"}, _WRITE, HIGH, HIGH, _RUN_A_POD),
    _Power("apps", _WORKLOADS, _WRITE, MEDIUM, HIGH, _RUN_A_POD),
    _Power("batch", {"jobs", "cronjobs"}, _WRITE, MEDIUM, HIGH, _RUN_A_POD),
    _Power("", {"pods/exec", "pods/attach"}, {"create", "get"}, HIGH, HIGH, "run commands in other pods"),
    _Power("", {"pods/ephemeralcontainers"}, _WRITE, HIGH, HIGH, "add containers to other pods"),
    _Power("", {"nodes/proxy"}, {"create", "get"}, LOW, HIGH, "run commands through the kubelet"),
    _Power("", {"secrets"}, {"get", "list", "watch"}, MEDIUM, HIGH, "read secrets"),
    _Power("", {"serviceaccounts/token"}, {"create"}, HIGH, HIGH, "get other accounts' tokens"),
    _Power("", {"persistentvolumes"}, {"create"}, LOW, HIGH, "make a volume of any host path"),
    _Power("", {"users", "groups", "serviceaccounts"}, {"impersonate"}, HIGH, CRITICAL, "act as others"),
    _Power(_RBAC, _ROLES, {"bind", "escalate"}, HIGH, CRITICAL, "grant itself any right"),
    _Power("admissionregistration.k8s.io", {"mutatingwebhookconfigurations"}, _WRITE, LOW, HIGH, "rewrite pods"),
)
_BUILT_IN = ("cluster-admin", "admin", "edit")
_EVERYONE = {
    "system:anonymous": HIGH,
    "system:unauthenticated": HIGH,
    "system:authenticated": MEDIUM,
    "system:serviceaccounts": MEDIUM,
}


def audit_rbac(objects: list[tuple[str, Node]]) -> Iterator[Finding]:
    bound = {
        (kind, node["roleRef"]["name"].text) for kind, node in objects if node["roleRef"]["kind"].text == "ClusterRole"
    }
    for kind, node in objects:
        name = node["metadata"]["name"].text
        if kind in ("Role", "ClusterRole"):
            # A ClusterRole that only RoleBindings use holds in their namespaces alone.
            only_in_namespaces = ("RoleBinding", name) in bound and ("ClusterRoleBinding", name) not in bound
            wide = kind == "ClusterRole" and not only_in_namespaces
            for rule in node["rules"]:
                yield from _rule(rule, name, wide)
        elif kind in ("RoleBinding", "ClusterRoleBinding"):
            yield from _binding(node, name, kind == "ClusterRoleBinding")


def _allows(granted: set[str], needed: set[str]) -> bool:
    return "*" in granted or not granted.isdisjoint(needed)


def _rule(rule: Node, role: str, wide: bool) -> Iterator[Finding]:
    groups = set(rule["apiGroups"].texts) or {""}
    verbs = set(rule["verbs"].texts)
    resources = set(rule["resources"].texts)
    for resource in rule["resources"].texts:
        if resource.startswith("*/"):  # That subresource of every resource.
            subresource = resource.removeprefix("*/")
            resources |= {f"pods/{subresource}", f"nodes/{subresource}"}
    powers = [
        power
        for power in _POWERS
        if _allows(groups, {power.group}) and _allows(resources, power.resources) and _allows(verbs, power.verbs)
    ]
    if not powers:
        return
    severity = max(power.across_cluster if wide else power.in_namespace for power in powers)
    if rule["resourceNames"].value:
        severity = Severity(severity - 1)
    effects = "; ".join(dict.fromkeys(power.effect for power in powers))
    message = f"{'Across the cluster' if wide else 'In its namespace'}, the role can {effects}."
    yield Finding("rbac", severity, rule.line, message, "List only the resources and verbs that are needed.", role)


def _binding(binding: Node, name: str, wide: bool) -> Iterator[Finding]:
    role = binding["roleRef"]["name"]
    if role.text in _BUILT_IN and binding["roleRef"]["kind"].text != "Role":
        severity = CRITICAL if wide else HIGH
        message = f"The binding grants {role.text} {'across the cluster' if wide else 'in its namespace'}."
        yield Finding("rbac", severity, role.line, message, "Bind a role that lists only what is needed.", name)
    for subject in binding["subjects"]:
        if (who := subject["name"].text) in _EVERYONE:
            message = f"The role is granted to {who}."
            yield Finding("rbac", _EVERYONE[who], subject.line, message, "Name one account.", name)
