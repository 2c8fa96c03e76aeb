"""The table of formats. Each is a module with the two functions of `Format`; the first to recognise a file has it."""

from collections.abc import Iterable
from typing import Protocol

from safemcp.audit.model._finding import Finding, Unreadable
from safemcp.audit.readers import _devcontainer, _docker_inspect, _dockerfile, _policy_file
from safemcp.audit.readers.clients import _reader as clients
from safemcp.audit.readers.compose import _reader as compose
from safemcp.audit.readers.kubernetes import _reader as kubernetes
from safemcp.audit.syntax._source import Source


class Format(Protocol):
    def recognises(self, source: Source) -> bool: ...

    def audit(self, source: Source) -> Iterable[Finding | Unreadable]: ...


FORMATS: list[Format] = [kubernetes, _docker_inspect, _devcontainer, clients, compose, _policy_file, _dockerfile]
