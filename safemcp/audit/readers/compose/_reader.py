"""Compose files."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from safemcp.audit.model._finding import Finding, Severity, Unreadable, UnsetVariable, placed
from safemcp.audit.readers import _dockerfile
from safemcp.audit.readers.compose._merge import as_mapping
from safemcp.audit.readers.compose._project import RESOURCES, WORKLOADS, Project
from safemcp.audit.readers.compose._services import HOOKS, NAMESPACES, Services, hooks_of
from safemcp.audit.rules._containers import audit_container
from safemcp.audit.rules._secrets import secret_findings
from safemcp.audit.syntax._node import Node
from safemcp.audit.syntax._source import Source
from safemcp.audit.syntax._variables import TEMPLATE, Variables, placeholders

# With one of these unknown, a clean report would mean nothing.
_SWITCHES = ("privileged", "cap_add", "security_opt", "pid", "network_mode", "use_api_socket")
_BUILD_SWITCHES = ("privileged", "entitlements", "network")
_DECISIVE = {*_SWITCHES, *NAMESPACES, "entitlements", "image", "volumes", "devices", "user", "runtime"}
_SECTIONS = (*WORKLOADS, *RESOURCES, "models", "env", "include")
_SERVICE_KEYS = {*_DECISIVE, *HOOKS, "build", "extends"}


def recognises(source: Source) -> bool:
    root, name = source.root, source.path.name.lower()
    if "compose" in name and ("services" in root or "include" in root or _strays(root)):
        return True
    if "kind" in root or name.startswith("values"):  # A chart's values often have a `services` table.
        return False
    # CI pipelines have `jobs` and `include` too.
    jobs = [job for job in root["jobs"].mapping.values() if "compose" in name or "triggers" in job]
    if any(map(_is_service, [*root["services"].mapping.values(), *jobs])):
        return True
    only_ours = all(key in (*_SECTIONS, "name", "version") or key.startswith("x-") for key in root.mapping)
    for entry in root["include"]:
        if only_ours and (source.named or "path" in entry or "compose" in entry.text or root["services"].mapping):
            return True
    return False


def _is_service(node: Node) -> bool:
    return not _SERVICE_KEYS.isdisjoint(node.mapping)


def _strays(root: Node) -> list[Node]:
    """Services at the top level: the first version of the format, or a slip in indentation."""
    others = {key: node for key, node in root.mapping.items() if not key.startswith("x-") and key not in _SECTIONS}
    return [node for key, node in others.items() if key.lower() == "services" or _is_service(node)]


def audit(source: Source) -> Iterator[Finding | Unreadable]:
    project = Project(source)
    paths = _with_override(source.path)
    results = list(_audit_stack(project, paths))
    if len(paths) > 1:
        # `docker compose -f compose.yaml` ignores the override, and that is how production is often started.
        known = {(item.rule, item.line, item.subject) for item in results if isinstance(item, Finding)}
        for item in _audit_stack(project, paths[:1]):
            if isinstance(item, Finding) and (item.rule, item.line, item.subject) not in known:
                results.append(replace(item, message=f"{item.message} This holds without {paths[1].name}."))
    for document in project.documents():
        results += _layout_mistakes(document)
    for item in (*results, *project.problems):
        yield item if item.file else placed(item, *project.locate(item.line))


def _with_override(path: Path) -> list[Path]:
    """The files that a bare `docker compose up` reads, if this is one of them."""
    match = re.fullmatch(r"((?:docker-)?compose)(\.override)?\.ya?ml", path.name)
    if not match:
        return [path]
    stem, is_override = match.groups()
    other_stem = stem if is_override else f"{stem}.override"
    for suffix in ("yaml", "yml"):
        other = path.with_name(f"{other_stem}.{suffix}")
        if os.path.isfile(other):
            return [other, path] if is_override else [path, other]
    return [path]


def _layout_mistakes(document: Node) -> Iterator[Unreadable]:
    if not isinstance(document.value, dict):
        yield Unreadable("not a Compose file; it should be one mapping", document.line)
    for stray in _strays(document):
        yield Unreadable("a service is outside `services`; move it there", stray.line)
    for section in WORKLOADS:
        declared = document[section]
        if declared and not isinstance(declared.value, dict):
            yield Unreadable(f"`{section}` is not a mapping; write `{section}: {{NAME: ...}}`", declared.line)


def _audit_stack(project: Project, paths: list[Path]) -> Iterator[Finding | Unreadable]:
    try:
        model = project.model(paths)
        services = Services(project, model)
        for (section, name), service in model.items():
            if section in WORKLOADS:
                yield from _unknowns(services, service)
                yield from _audit_service(services, name, service)
    except Unreadable as problem:
        yield problem


def _unknowns(services: Services, service: Node) -> Iterator[Unreadable]:
    if service and not isinstance(service.value, dict):
        yield Unreadable("a service is not a mapping; check its indentation", service.line)
    for line in placeholders(service, _DECISIVE, ("{{", "{%")):
        yield Unreadable(TEMPLATE, line)
    containers = [service, *hooks_of(service)]
    switches = [(key, container[key]) for container in containers for key in _SWITCHES]
    switches += [(key, service["build"][key]) for key in _BUILD_SWITCHES]
    remedy = "set it in .env or give a default"
    for key, node in switches:
        for value, line in services.facts(node):
            if re.search(r"(?:^|[=:])\$\{", value):
                yield UnsetVariable(f"`{key}` depends on a variable with no value; {remedy}", line)
    for container in containers:
        for value, line in services.facts(container["volumes"]):
            if re.fullmatch(r"\$\{\w++\}", value):
                yield UnsetVariable(f"a volume is a variable with no value; {remedy}", line)


def _audit_service(services: Services, name: str, service: Node) -> Iterator[Finding | Unreadable]:
    for container in services.containers(name, service):
        yield from audit_container(container)
    provider = service["provider"]["type"]
    if provider and provider.text != "model":  # That one is Docker's own model runner.
        message = "A provider is a program that Compose runs on the host, with all of your authority."
        fix = "Run the service in a container, or check the program and waive this."
        yield Finding("unconfined-server", Severity.MEDIUM, provider.line, message, fix, name)
    inline = service["build"]["dockerfile_inline"]
    if inline.text:
        try:
            for item in _dockerfile.audit(Source(Path(), inline.text)):
                yield placed(item, "", inline.line)
        except Unreadable as error:
            yield placed(error, "", inline.line)
    for argument, node in as_mapping(service["build"]["args"]).items():
        fix = "Use a build secret, and replace this one."
        yield from secret_findings(argument, Variables().expand(node.text, node.line), node.line, name, fix)
