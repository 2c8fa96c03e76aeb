"""devcontainer.json, and the Dockerfile or Compose files that it names."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from safemcp.audit.model._container import Container, Fact, Variable
from safemcp.audit.model._finding import Finding, Unreadable, placed
from safemcp.audit.readers import _dockerfile
from safemcp.audit.readers._docker_run import add_mount, apply_options
from safemcp.audit.readers.clients._known_clients import VS_CODE
from safemcp.audit.readers.clients._reader import audit_servers
from safemcp.audit.readers.compose import _reader as compose
from safemcp.audit.rules._containers import audit_container
from safemcp.audit.rules._secrets import named_arguments, secret_findings
from safemcp.audit.rules._versions import findings_in
from safemcp.audit.syntax._node import Node
from safemcp.audit.syntax._source import Source, read_text
from safemcp.audit.syntax._yaml import load_yaml

_OWN_KEYS = {"runArgs", "dockerComposeFile", "workspaceMount", "remoteUser", "containerEnv", "postCreateCommand"}
_HOOKS = ("initialize", "onCreate", "updateContent", "postCreate", "postStart", "postAttach")


def recognises(source: Source) -> bool:
    return source.path.name.lower().endswith("devcontainer.json") or not _OWN_KEYS.isdisjoint(source.root.mapping)


def _text(node: Node) -> str:
    """With each variable that has a default replaced by it, and the project's folder as `.`."""
    text = re.sub(r"\$\{(?:localEnv|env):(HOME|USERPROFILE):[^{}]*+\}", r"${localEnv:\1}", node.text)
    text = re.sub(r"\$\{(?:localEnv|containerEnv|env):\w++:([^{}]*+)\}", r"\1", text)
    return text.replace("${localWorkspaceFolder}", ".")


def _fact(node: Node) -> Fact | None:
    return Fact(_text(node), node.line) if node.text else None


def _add_features(container: Container, features: Node) -> None:
    """A feature brings settings of its own. These are the ones that give up the container's walls."""
    for reference, options in features.mapping.items():
        name = re.split("[:@]", reference.lower().rpartition("/")[2])[0]
        if options.flag is False:
            continue
        if name == "docker-in-docker":
            container.privileged = container.privileged or Fact("the docker-in-docker feature", options.line)
        elif name in ("docker-outside-of-docker", "docker-from-docker"):
            container.add_volume("/var/run/docker.sock:/var/run/docker-host.sock", options.line)


def _container(root: Node) -> Container:
    container = Container(root["name"].text or "devcontainer", root.line, image=_fact(root["image"]))
    container.user = _fact(root["remoteUser"]) or _fact(root["containerUser"])
    if root["hostRequirements"]["gpu"] and root["hostRequirements"]["gpu"].flag is not False:
        container.gpu = Fact("all", root["hostRequirements"]["gpu"].line)
    container.capabilities += filter(None, map(_fact, root["capAdd"]))
    container.security_options += filter(None, map(_fact, root["securityOpt"]))
    for mount in (*root["workspaceMount"], *root["mounts"]):
        fields = ",".join(f'"{key}={_text(value)}"' for key, value in mount.mapping.items())
        add_mount(container, fields or _text(mount), mount.line)
    for key in ("containerEnv", "remoteEnv"):
        container.environment += [Variable(name, _text(node), node.line) for name, node in root[key].mapping.items()]
    apply_options(container, [Fact(_text(word), word.line) for word in root["runArgs"]])
    if container.command or (container.image and container.image != _fact(root["image"])):
        raise Unreadable("runArgs has a word that is no option; give each option and value its own string", root.line)
    if root["privileged"].flag:
        container.privileged = Fact("true", root["privileged"].line)
    if root["dockerComposeFile"]:
        container.offline = None
    _add_features(container, root["features"])
    return container


def _builder(container: Container, options: Node) -> Container:
    """What the options for `docker build` allow the build."""
    builder = Container(container.name, container.line, user=container.user)
    for (name, value), option in zip(named_arguments([word.text for word in options]), options, strict=True):
        if name == "--allow":
            for entitlement in value.split(","):
                builder.add_entitlement(entitlement, option.line)
        elif (name, value) == ("--network", "host"):
            builder.add_entitlement("network.host", option.line)
    return builder


def _named_files(source: Source) -> Iterator[Finding | Unreadable]:
    root = source.root
    compose_files = root["dockerComposeFile"].texts
    dockerfiles = (root["build"]["dockerfile"] or root["dockerFile"]).texts
    for name in compose_files or dockerfiles:
        path = Path(os.path.normpath(source.path.parent / name))
        if not os.path.exists(path):
            continue
        try:
            text = read_text(path)
            if compose_files:
                results = compose.audit(Source(path, text, load_yaml(text)))
            else:
                results = _dockerfile.audit(Source(path, text))
            for item in results:
                yield placed(item, item.file or str(path), item.line)
        except Unreadable as error:
            yield placed(error, error.file or str(path), error.line)


def audit(source: Source) -> Iterator[Finding | Unreadable]:
    root = source.root
    if not isinstance(root.value, dict):
        raise Unreadable("not a dev container; it should be one object", root.line)
    container = _container(root)
    yield from audit_container(container)
    yield from audit_container(_builder(container, root["build"]["options"]))
    yield from _named_files(source)
    for name, node in root["build"]["args"].mapping.items():
        yield from secret_findings(name, _text(node), node.line, container.name, "Write ${localEnv:NAME}.")
    for hook in (root[f"{name}Command"] for name in _HOOKS):
        for command in hook.mapping.values() or [hook]:
            script = " ".join(command.texts)
            yield from findings_in(script, command.line, container.name)
            yield from secret_findings("", script, command.line, container.name, "Write ${localEnv:NAME}.")
    # These servers run inside the container, so being unconfined there is not a finding.
    for found in audit_servers(VS_CODE, root["customizations"]["vscode"]["mcp"]["servers"]):
        if isinstance(found, Unreadable) or found.rule in ("inline-secret", "vulnerable-package"):
            yield found
