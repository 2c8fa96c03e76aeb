"""Pods are found by their shape, so every workload kind is covered, custom ones included."""

import re
from collections.abc import Iterator

from safemcp.audit.model._container import Container, Fact, Mount, Variable
from safemcp.audit.syntax._node import Node

_CONTAINERS = ("initContainers", "containers", "ephemeralContainers")
NAMESPACES = {"hostPID": "pid", "hostNetwork": "network", "hostIPC": "ipc"}
# These have keys such as `hostPID` or `containers` in order to describe, limit or measure pods, and start none.
_KINDS_WITHOUT_PODS = {
    "ConfigMap",
    "CustomResourceDefinition",
    "PodMetrics",
    "PodSecurityPolicy",
    "SealedSecret",
    "Secret",
    "SecurityContextConstraints",
    "StorageClass",
}
_GROUPS_WITHOUT_PODS = re.compile(
    r"(?:policy|(?:admissionregistration|apiextensions|autoscaling|metrics|networking|storage)\.k8s\.io"
    r"|(?:constraints|templates)\.gatekeeper\.sh|(?:\w+\.)?kyverno\.io|policies\.kubewarden\.io|wgpolicyk8s\.io)/"
)
_KEYS_WITHOUT_PODS = ("status", "metadata", "selector", "nodeSelector", "matchLabels", "openAPIV3Schema")


def starts_no_pod(kind: str, node: Node) -> bool:
    return kind in _KINDS_WITHOUT_PODS or bool(_GROUPS_WITHOUT_PODS.match(node["apiVersion"].text))


def _is_pod(node: Node) -> bool:
    has_containers = any(isinstance(node[key].value, list) for key in _CONTAINERS)
    return has_containers or any(key in node for key in NAMESPACES)


def _is_container(node: Node) -> bool:
    has_privileges = "privileged" in node["securityContext"] or "capabilities" in node["securityContext"]
    return has_privileges or ("image" in node and "volumeMounts" in node)


def pods_in(node: Node, volumes: Node) -> Iterator[tuple[Node, Node]]:
    """The metadata and spec of each pod or pod template in an object.

    Argo and Tekton, among others, have containers with no pod around them. `volumes` is what those can mount.
    """
    if "apiVersion" in node and starts_no_pod(node["kind"].text, node):  # One object can carry others.
        return
    if _is_container(node):
        yield node["metadata"], Node({"containers": Node([node], node.line), "volumes": volumes}, node.line)
    for key, child in node.mapping.items():
        if key in _KEYS_WITHOUT_PODS:
            continue
        if _is_pod(child):
            yield node["metadata"], child
        else:
            for item in child:
                yield from pods_in(item, node["volumes"] or volumes)


def containers_of(name: str, metadata: Node, pod: Node, handlers: dict[str, str]) -> list[Container]:
    """`handlers` gives the runtime behind each RuntimeClass."""
    host_paths = {volume["name"].text: volume["hostPath"]["path"] for volume in pod["volumes"]}
    # A patch may set a pod's privileges and name no container.
    specs = [spec for key in _CONTAINERS for spec in pod[key]] or [Node({}, pod.line)]
    containers = []
    for spec in specs:
        container = _container(f"{name}/{spec['name'].text}", spec, pod)
        container.security_options = list(_security_options(spec, pod, metadata["annotations"]))
        container.mounts = list(_mounts(spec, host_paths))
        if runtime := _fact(pod["runtimeClassName"]):
            container.runtime = Fact(handlers.get(runtime.value, runtime.value), runtime.line)
        containers.append(container)
    # A patch or an injected container may mount what none here does.
    mounted = {mount["name"].text for spec in specs for mount in spec["volumeMounts"]}
    for volume, path in host_paths.items():
        if path and volume not in mounted:
            containers[-1].mounts.append(Mount(path.text, "", False, path.line))
    return containers


def _fact(node: Node) -> Fact | None:
    return Fact(node.text, node.line) if node.text else None


def _setting(spec: Node, pod: Node, key: str) -> Node:
    return spec["securityContext"][key] or pod["securityContext"][key]


def _container(name: str, spec: Node, pod: Node) -> Container:
    container = Container(name, spec.line, "kubernetes", _fact(spec["image"]))
    container.command = [Fact(item.text, item.line) for item in (*spec["command"], *spec["args"])]
    container.capabilities = [Fact(item.text, item.line) for item in _setting(spec, pod, "capabilities")["add"]]
    container.host_namespaces = [Fact(kind, pod[key].line) for key, kind in NAMESPACES.items() if pod[key].flag]
    for item in spec["env"]:
        container.environment.append(Variable(item["name"].text, item["value"].text, item["value"].line))
    container.user = _fact(_setting(spec, pod, "runAsUser"))
    non_root = _setting(spec, pod, "runAsNonRoot")
    if not container.user and non_root.flag:
        container.user = Fact("not root", non_root.line)
    for node in (_setting(spec, pod, "privileged"), _setting(spec, pod, "windowsOptions")["hostProcess"]):
        if node.flag:
            container.privileged = Fact("true", node.line)
    resources = spec["resources"]["requests"].mapping | spec["resources"]["limits"].mapping
    for resource, amount in resources.items():
        if resource.startswith("nvidia.com/") and amount.text != "0":
            container.gpu = Fact(resource, amount.line)
    return container


def _security_options(spec: Node, pod: Node, annotations: Node) -> Iterator[Fact]:
    """The profiles that are switched off, in the words of `docker run --security-opt`."""
    apparmor_annotation = f"container.apparmor.security.beta.kubernetes.io/{spec['name'].text}"
    for node, off, option in (
        (_setting(spec, pod, "seccompProfile")["type"], "unconfined", "seccomp=unconfined"),
        (annotations["seccomp.security.alpha.kubernetes.io/pod"], "unconfined", "seccomp=unconfined"),
        (_setting(spec, pod, "appArmorProfile")["type"], "unconfined", "apparmor=unconfined"),
        (annotations[apparmor_annotation], "unconfined", "apparmor=unconfined"),
        (_setting(spec, pod, "seLinuxOptions")["type"], "spc_t", "label=disable"),
        (_setting(spec, pod, "procMount"), "unmasked", "systempaths=unconfined"),
    ):
        if node.text.lower() == off:
            yield Fact(option, node.line)


def _mounts(spec: Node, host_paths: dict[str, Node]) -> Iterator[Mount]:
    for mount in spec["volumeMounts"]:
        if path := host_paths.get(mount["name"].text):
            below = mount["subPath"].text
            source = f"{path.text.rstrip('/')}/{below}" if below else path.text
            yield Mount(source, mount["mountPath"].text, bool(mount["readOnly"].flag), path.line)
