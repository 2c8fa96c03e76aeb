"""The output of `docker inspect` and `podman inspect`, for containers and images."""

from collections.abc import Iterator

from safemcp.audit.model._container import Container, Fact, Mount, Variable
from safemcp.audit.model._finding import Finding, Unreadable
from safemcp.audit.rules._containers import audit_container
from safemcp.audit.syntax._node import Node
from safemcp.audit.syntax._source import Source

_NAMESPACES = {"PidMode": "pid", "NetworkMode": "network", "IpcMode": "ipc", "UTSMode": "uts", "UsernsMode": "user"}


def _is_inspected(node: Node) -> bool:
    return bool(node.any_case("HostConfig").mapping or ("Id" in node and node["Config"].mapping))


def recognises(source: Source) -> bool:
    return any(_is_inspected(node) for document in source.documents for node in document)


def audit(source: Source) -> Iterator[Finding | Unreadable]:
    for document in source.documents:
        for node in document:
            if _is_inspected(node):
                yield from audit_container(_container(node))
            else:
                yield Unreadable("neither a container nor an image; inspect only those", node.line)


def _facts(node: Node) -> list[Fact]:
    return [Fact(item.text, item.line) for item in node if item.text]


def _first(*nodes: Node) -> Fact | None:
    return next((fact for node in nodes for fact in _facts(node)), None)


def _name(node: Node) -> str:
    if name := node.any_case("Name").text.lstrip("/"):
        return name
    tags = node["RepoTags"].texts
    return tags[0] if tags else node["Id"].text[:12]  # As much of it as docker shows.


def _container(node: Node) -> Container:
    # A request to create a container has the same shape, with Config's keys at the top and in any letter case.
    host = node.any_case("HostConfig").any_case
    config = (node.any_case("Config") or node).any_case
    container = Container(_name(node), node.line)
    container.image = _first(config("Image"), node["RepoTags"])
    container.runtime = _first(node["OCIRuntime"], host("Runtime"))
    container.command = _facts(config("Entrypoint")) + _facts(config("Cmd"))
    container.capabilities = _facts(host("CapAdd"))
    container.security_options = _facts(host("SecurityOpt"))
    if config("User"):
        container.user = Fact(config("User").text, config("User").line)
    if host("NetworkMode"):
        container.offline = host("NetworkMode").text == "none"
    if host("Privileged").flag:
        container.privileged = Fact("true", host("Privileged").line)
    elif host("ReadonlyPaths").value == []:  # All that is left of --security-opt systempaths=unconfined.
        container.security_options.append(Fact("systempaths=unconfined", host("ReadonlyPaths").line))
    for key, namespace in _NAMESPACES.items():
        if host(key).text == "host":
            container.host_namespaces.append(Fact(namespace, host(key).line))
    for value, line in _facts(config("Env")):
        variable, _, value = value.partition("=")
        container.environment.append(Variable(variable, value, line))
    _add_devices(container, node)
    _add_mounts(container, node)
    return container


def _add_devices(container: Container, node: Node) -> None:
    host = node.any_case("HostConfig").any_case
    container.devices = _facts(host("DeviceCgroupRules"))
    for device in host("Devices"):
        container.devices += _facts(device.any_case("PathOnHost"))
    for request in host("DeviceRequests"):
        container.devices += _facts(request["DeviceIDs"])
        if request["Driver"].text == "nvidia" or any("gpu" in group.texts for group in request["Capabilities"]):
            container.gpu = Fact("gpu", request.line)


def _add_mounts(container: Container, node: Node) -> None:
    """One mount is listed in up to three places."""
    host = node.any_case("HostConfig").any_case
    for bind in _facts(host("Binds")):
        container.add_volume(*bind)
    targets = {mount.target for mount in container.mounts}
    for mount in (*host("Mounts"), *node["Mounts"]):
        source = mount.any_case("Source")
        target = (mount.any_case("Target") or mount["Destination"]).text
        if mount.any_case("Type").text in ("bind", "npipe") and target not in targets:
            targets.add(target)
            read_only = bool(mount.any_case("ReadOnly").flag) or mount["RW"].flag is False
            container.mounts.append(Mount(source.text, target, read_only, source.line))
