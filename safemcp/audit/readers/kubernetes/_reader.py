"""The objects of a manifest, and what each kind can give away."""

import re
from collections.abc import Iterator

from safemcp.audit.model._container import Container, Mount
from safemcp.audit.model._finding import Finding, Severity, Unreadable
from safemcp.audit.readers.kubernetes._network_policies import governs_egress, is_offline, open_rules
from safemcp.audit.readers.kubernetes._pods import NAMESPACES, containers_of, pods_in, starts_no_pod
from safemcp.audit.rules._containers import audit_container
from safemcp.audit.rules._rbac import audit_rbac
from safemcp.audit.rules._secrets import secret_findings
from safemcp.audit.syntax._node import Node
from safemcp.audit.syntax._source import Source
from safemcp.audit.syntax._variables import TEMPLATE, placeholders

_DECISIVE = {*NAMESPACES, "securityContext", "hostPath", "image", "readOnly", "runtimeClassName", "roleRef", "verbs"}
_PATCHES = ("patches", "patchesJson6902", "patchesStrategicMerge")
_PATCHED = (*NAMESPACES, "privileged", "hostPath", "SYS_", "Unconfined")
# A Helm expression outside a comment, or a line for ytt.
_CHART = re.compile(r"^(?>(?:[^#\n{]++|\{(?!\{))*)\{\{-? *+(?:\$?\.(?:Values|Release|Chart)\b|include )|^ *+#@ ", re.M)


def recognises(source: Source) -> bool:
    return next(_objects(source.documents), None) is not None


def _objects(nodes: list[Node], kind: str = "") -> Iterator[tuple[str, Node]]:
    """Each object with its kind. The items of a PodList, as the API returns it, do not repeat theirs."""
    for node in nodes:
        own = node["kind"].text or kind
        if isinstance(node.value, list):
            yield from _objects(node.value)
        elif own.endswith("List") and "items" in node:
            yield "List", Node(None, node.line)
            yield from _objects(list(node["items"]), own.removesuffix("List"))
        elif own and (kind or "apiVersion" in node or "metadata" in node):
            yield own, node


def audit(source: Source) -> Iterator[Finding | Unreadable]:
    objects = list(_objects(source.documents))
    chart = _CHART.search(source.text)
    if chart:
        yield Unreadable(TEMPLATE, source.text.count("\n", 0, chart.start()) + 1)
    for document in source.documents:
        if "apiVersion" in document and not document["kind"].text:
            yield Unreadable("an object has no `kind`; give it one", document.line)
    handlers = {node["metadata"]["name"].text: node["handler"].text for kind, node in objects if kind == "RuntimeClass"}
    policies = [node for kind, node in objects if kind == "NetworkPolicy" and governs_egress(node["spec"])]
    yield from audit_rbac(objects)
    for kind, node in objects:
        name = node["metadata"]["name"].text or kind
        yield from _data(kind, name, node)
        if starts_no_pod(kind, node):
            continue
        if kind == "Kustomization" and (line := next(placeholders(node, _PATCHES, _PATCHED), 0)):
            yield Unreadable("a patch changes a pod's privileges; use `kustomize build | safemcp audit -`", line)
        if not chart and (line := next(placeholders(node, _DECISIVE, ("{{", "{%", "${")), 0)):
            yield Unreadable(TEMPLATE, line)
        pods = list(pods_in(node, Node(None, node.line)))
        if not pods and kind == "Pod":
            yield Unreadable("a Pod has no list at spec.containers; check its indentation", node.line)
        for metadata, pod in pods:
            offline = is_offline(policies, node, metadata["labels"]) and not pod["hostNetwork"].flag
            for container in containers_of(name, metadata, pod, handlers):
                container.offline = offline
                yield from audit_container(container)


def _data(kind: str, name: str, node: Node) -> Iterator[Finding]:
    """Objects that hold no pod, but give one something."""
    if kind == "PersistentVolume" and (path := (node["spec"]["hostPath"] or node["spec"]["local"])["path"]):
        volume = Container(name, node.line, "kubernetes", mounts=[Mount(path.text, "", False, path.line)])
        yield from (finding for finding in audit_container(volume) if finding.line == path.line)
    if kind == "NetworkPolicy" and governs_egress(node["spec"]):
        for rule in open_rules(node["spec"]):
            message, fix = "An egress rule allows every address.", "List the destinations under `to`."
            yield Finding("open-egress", Severity.LOW, rule.line, message, fix, name)
    if kind in ("Secret", "ConfigMap") and "sops" not in node:
        fix = "Create the Secret outside version control, or encrypt it, and replace the value."
        for key, value in (node["data"].mapping | node["stringData"].mapping).items():
            yield from secret_findings(key, value.text, value.line, name, fix)
