"""The containers that one Compose service starts: its own, one for each lifecycle hook, and its build's."""

import re
from collections.abc import Iterator

from safemcp.audit.model._container import Container, Fact, Mount, Variable, is_host_path, split_words
from safemcp.audit.readers.compose._merge import as_mapping, long_build
from safemcp.audit.readers.compose._project import Model, Project, read_variables
from safemcp.audit.rules._secrets import secret_in
from safemcp.audit.syntax._node import Node
from safemcp.audit.syntax._variables import Variables

HOOKS = ("pre_start", "post_start", "pre_stop")
NAMESPACES = {
    "pid": "pid",
    "network_mode": "network",
    "ipc": "ipc",
    "uts": "uts",
    "userns_mode": "user",
    "cgroup": "cgroup",
}
# What a hook has from its service, as far as that changes how the hook's own settings are judged.
_INHERITED_BY_HOOKS = ("user", "runtime", "gpus", *NAMESPACES)


def hooks_of(service: Node) -> list[Node]:
    on_change = [watch["exec"] for watch in service["develop"]["watch"]]
    lifecycle = [hook for key in HOOKS for hook in service[key]]
    return [hook for hook in (*lifecycle, *on_change) if hook.mapping]


class Services:
    def __init__(self, project: Project, model: Model) -> None:
        self._project = project
        self._model = model

    def containers(self, name: str, service: Node) -> Iterator[Container]:
        """All have the service's name and line, so one waiver covers them, and what they share is reported once."""
        main = self._container(name, service)
        main.offline = self._offline(service)
        yield main
        inherited = {key: service[key] for key in _INHERITED_BY_HOOKS}
        for hook in hooks_of(service):
            yield self._container(name, Node(inherited | hook.mapping, service.line))
        if service["build"]:
            builder = Container(name, service.line, "compose", user=main.user)
            self._add_build(builder, long_build(service["build"]))
            yield builder

    def facts(self, node: Node) -> list[Fact]:
        return [fact for item in node if (fact := self._fact(item))]

    def _text(self, node: Node) -> str:
        return self._project.text(node)

    def _fact(self, node: Node) -> Fact | None:
        text = self._text(node)
        return Fact(text, node.line) if text else None

    def _flag(self, node: Node) -> bool:
        return bool(Node(self._text(node), node.line).flag)

    def _declared(self, section: str, name: str) -> Node:
        return self._model.get((section, name), Node(None, 0))

    def _container(self, name: str, service: Node) -> Container:
        container = Container(name, service.line, "compose", self._fact(service["image"]))
        container.user = self._fact(service["user"])
        container.runtime = self._fact(service["runtime"])
        container.capabilities = self.facts(service["cap_add"])
        container.security_options = self.facts(service["security_opt"])
        if self._flag(service["privileged"]):
            container.privileged = Fact("true", service["privileged"].line)
        for node in (service["entrypoint"], service["command"]):
            for value, line in self.facts(node):
                container.command += split_words(value, line) if node.text else [Fact(value, line)]
        self._add_namespaces(container, service)
        self._add_environment(container, service)
        self._add_devices(container, service)
        if self._flag(service["use_api_socket"]):
            container.mounts.append(Mount("/var/run/docker.sock", "", False, service["use_api_socket"].line))
        for volume in service["volumes"]:
            self._add_volume(container, volume)
        self._add_files(container, "secrets", service["secrets"])
        self._add_files(container, "configs", service["configs"])
        return container

    def _add_build(self, builder: Container, build: Node) -> None:
        if self._flag(build["privileged"]):
            builder.privileged = Fact("true", build["privileged"].line)
        for entitlement, line in self.facts(build["entitlements"]):
            builder.add_entitlement(entitlement, line)
        if self._text(build["network"]) == "host":
            builder.host_namespaces.append(Fact("network", build["network"].line))
        self._add_files(builder, "secrets", build["secrets"])
        for context in (build["context"], *as_mapping(build["additional_contexts"]).values()):
            written = self._text(context)
            is_remote = re.search(r"://|^git@|^service:", written)
            source = self._project.host_path(written, context.line)
            if written and not is_remote and source.startswith(("/", "~", "..", "${HOME}")):
                builder.mounts.append(Mount(source, "", True, context.line))

    def _add_namespaces(self, container: Container, service: Node) -> None:
        for key, namespace in NAMESPACES.items():
            if self._text(service[key]).lower() == "host":
                container.host_namespaces.append(Fact(namespace, service[key].line))
        for network, node in as_mapping(service["networks"]).items():
            declared = self._declared("networks", network)
            real_name = self._text(declared["name"] or declared["external"]["name"]) or network
            if declared["external"] and real_name == "host":
                container.host_namespaces.append(Fact("network", node.line))

    def _add_environment(self, container: Container, service: Node) -> None:
        environment = as_mapping(service["environment"])
        for name, node in environment.items():
            # A default is in the file even when .env replaces it.
            written = Variables().expand(node.text, node.line)
            inline = bool(secret_in(name, written))
            container.environment.append(Variable(name, written if inline else self._text(node), node.line, inline))
        for item in service["env_file"]:
            for name, value in read_variables([self._project.file(item["path"] or item)], {}).items():
                if name not in environment:
                    container.environment.append(Variable(name, value, item.line, inline=False))

    def _add_devices(self, container: Container, service: Node) -> None:
        container.devices = self.facts(service["device_cgroup_rules"])
        for device in service["devices"]:
            container.devices.append(Fact(self._text(device["source"] or device).partition(":")[0], device.line))
        for device in service["deploy"]["resources"]["reservations"]["devices"]:
            if "gpu" in device["capabilities"].texts or device["driver"].text == "nvidia":
                container.gpu = Fact("gpu", device.line)
        if service["gpus"].value:
            container.gpu = Fact("gpu", service["gpus"].line)

    def _add_files(self, container: Container, section: str, items: Node) -> None:
        """Outside a swarm, a secret or config is a read-only bind mount."""
        for item in items:
            file = self._declared(section, self._text(item["source"] or item))["file"]
            if written := self._text(file):
                container.mounts.append(Mount(self._project.host_path(written, file.line), "", True, item.line))

    def _add_volume(self, container: Container, volume: Node) -> None:
        if volume.text:
            mount = Mount.parse(self._text(volume), volume.line)
            is_bind = mount is not None and is_host_path(mount.source)
        else:
            source = volume["source"]
            mount = Mount(
                self._text(source), self._text(volume["target"]), self._flag(volume["read_only"]), source.line
            )
            is_bind = self._text(volume["type"]) == "bind" or is_host_path(mount.source)
        if mount is None or not mount.source:
            return
        if is_bind:
            container.mounts.append(mount._replace(source=self._project.host_path(mount.source, mount.line)))
        # The local driver can make a named volume of any host directory.
        options = self._declared("volumes", mount.source)["driver_opts"]
        if "bind" in self._text(options["o"]) and (device := self._text(options["device"])):
            device = self._project.host_path(device, options["device"].line)
            container.mounts.append(Mount(device, mount.target, mount.read_only, volume.line))

    def _offline(self, service: Node) -> bool | None:
        if mode := self._text(service["network_mode"]):
            return None if ":" in mode else mode == "none"  # `service:NAME` has that one's network.
        networks = as_mapping(service["networks"]) or ["default"]
        return all(self._flag(self._declared("networks", name)["internal"]) for name in networks)
