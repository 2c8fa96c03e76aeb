"""Dockerfiles. Secrets and packages count in every stage; the user and LD_PRELOAD, in the image that results."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from safemcp.audit.model._container import Container, Fact, Variable, split_words
from safemcp.audit.model._finding import Finding, Severity, Unreadable
from safemcp.audit.rules._containers import audit_container
from safemcp.audit.rules._secrets import named_arguments, secret_findings
from safemcp.audit.rules._versions import findings_in
from safemcp.audit.syntax._source import MAX_VALUES, Source
from safemcp.audit.syntax._variables import TEMPLATE, Variables

# Under any other name, such as dockerfile_utils.go, a file has to start like a Dockerfile.
NAME = re.compile(r"(?i:(?:^|[._-])(?:docker|container)file$)|^(?:Docker|Container)file[._-](?!.*(?:ignore|md)$)")
_HERE_DOCUMENT = re.compile(r""""(?>(?:[^"\\]++|\\.)*)"|'[^']*+'|(?:^|\s)<<-?["']?([A-Za-z_]\w*)["']?""")
_BACKTICK_ESCAPE = re.compile(r"(?:#[^\n]*+\n){0,3}?# *escape *= *`", re.I)
_START = re.compile(
    r"(?>(?:\s*+(?:#|ARG\b)[^\n]*+)*)\s*+FROM[ \t]++(?:--\S++ ++)?\S++(?: ++AS ++\S++)?[ \t]*+$", re.I | re.M
)
_SECRET_FIX = "Use `RUN --mount=type=secret`, or pass it when the container starts, and replace the secret."
_USER_FIX = "End the last stage with a USER other than root."
_MAX_STAGES = 200
_ENTITLEMENTS = {"--security=insecure": "security.insecure", "--network=host": "network.host"}


def recognises(source: Source) -> bool:
    return not source.documents and bool(NAME.search(source.path.name) or _START.match(source.text))


def _instructions(text: str) -> Iterator[tuple[str, str, int]]:
    """Each keyword, its arguments and its first line, with continuations and here-documents joined."""
    escape = "`" if _BACKTICK_ESCAPE.match(text) else "\\"
    lines = enumerate(text.split("\n"), 1)
    # Both draw on one iterator: a here-document takes raw lines, and all else skips comments and blanks.
    code = ((number, line.rstrip()) for number, line in lines if line.strip() and not line.strip().startswith("#"))
    for number, line in code:
        parts = []
        while line.endswith(escape):
            parts.append(line.removesuffix(escape))
            _, line = next(code, (0, ""))
        keyword, *rest = "".join([*parts, line]).split(None, 1) or [""]
        if keyword.upper() in ("RUN", "COPY", "ADD") and rest:
            for closing_word in filter(None, _HERE_DOCUMENT.findall(rest[0])):
                rest += _here_document(lines, closing_word, number)
        yield keyword.upper(), "\n".join(rest), number


def _here_document(lines: Iterator[tuple[int, str]], closing_word: str, start: int) -> list[str]:
    body: list[str] = []
    for _, line in lines:
        if line.strip() == closing_word:
            return body
        body.append(line)
    raise Unreadable("a here-document never ends; add its closing word", start)


def _assignments(keyword: str, arguments: str) -> Iterator[tuple[str, str | None]]:
    words = [word.value for word in split_words(arguments, 0)]
    if keyword == "ENV" and words and "=" not in words[0]:  # The old form: ENV NAME VALUE
        yield words[0], " ".join(words[1:])
        return
    for word in words:
        name, equals, value = word.partition("=")
        yield name, value if equals else None


@dataclass
class _Stage:
    image: Fact
    user: Fact | None = None
    environment: dict[str, Variable] = field(default_factory=dict)


class _Build:
    """The stages and variables of a Dockerfile, as far as it has been read."""

    def __init__(self) -> None:
        self.stage: _Stage | None = None
        self._variables = Variables()
        self._global_arguments = self._variables.values  # Those declared before the first FROM.
        self._named_stages: dict[str, _Stage] = {}
        self._stage_count = 0

    def start_stage(self, arguments: str, line: int) -> Iterator[Finding]:
        self._stage_count += 1
        if self._stage_count > _MAX_STAGES:
            raise Unreadable(f"more than {_MAX_STAGES} stages; split it", line)
        self._variables.values = self._global_arguments
        words = self._variables.expand(arguments, line).split()
        image, *as_name = [word for word in words if not word.startswith("--")] or [""]
        parent = self._named_stages.get(image.lower(), _Stage(Fact(image, line)))
        self.stage = replace(parent, environment=dict(parent.environment))
        if len(as_name) >= 2:  # AS NAME
            self._named_stages[as_name[1].lower()] = self.stage
        self._variables.values = {name: variable.value for name, variable in self.stage.environment.items()}
        yield from findings_in(image, line)

    def assign(self, keyword: str, arguments: str, line: int) -> Iterator[Finding]:
        for name, written in _assignments(keyword, arguments):
            yield from secret_findings(name, Variables().expand(written or "", line), line, "", _SECRET_FIX)
            value = self._global_arguments.get(name) if written is None else self._variables.expand(written, line)
            if value is not None:
                self._variables.values[name] = value
                if self.stage and keyword == "ENV":
                    self.stage.environment[name] = Variable(name, value, line, inline=False)

    def set_user(self, arguments: str, line: int) -> None:
        if self.stage:
            self.stage.user = Fact(self._variables.expand(arguments, line).strip("\"'"), line)

    def run(self, keyword: str, arguments: str, line: int) -> Iterator[Finding]:
        if arguments.startswith("["):  # From ["a", "b"] to "a" "b".
            arguments = re.sub(r'",\s*"', '" "', arguments.strip("[] "))
        argv = [word.value for word in split_words(arguments, line)]
        yield from findings_in(self._variables.expand(" ".join(argv), line), line)
        for name, value in named_arguments(argv):
            yield from secret_findings(name, value, line, "", _SECRET_FIX)
        if keyword == "RUN":
            yield from _run_options(argv, line)


def audit(source: Source) -> Iterator[Finding | Unreadable]:
    if source.text.count("\n") > MAX_VALUES:
        raise Unreadable(f"more than {MAX_VALUES:,} lines; split it")
    build = _Build()
    for keyword, arguments, line in _instructions(source.text):
        if keyword.startswith(("{{", "{%")) or (keyword in ("FROM", "USER") and "{{" in arguments):
            yield Unreadable(TEMPLATE, line)
        if keyword == "FROM":
            yield from build.start_stage(arguments, line)
        elif keyword in ("ARG", "ENV"):
            yield from build.assign(keyword, arguments, line)
        elif keyword == "USER":
            build.set_user(arguments, line)
        elif keyword in ("RUN", "CMD", "ENTRYPOINT", "ADD"):
            yield from build.run(keyword, arguments, line)
    if not build.stage:
        raise Unreadable("it has no FROM line; add one, or leave the file out with --exclude")
    yield from _image(build.stage)


def _run_options(argv: list[str], line: int) -> Iterator[Finding]:
    step = Container("", line)
    for option in takewhile(lambda word: word.startswith("--"), argv):
        step.add_entitlement(_ENTITLEMENTS.get(option, ""), line)
    yield from audit_container(step)


def _image(stage: _Stage) -> Iterator[Finding]:
    base, line = stage.image
    container = Container("", line, user=stage.user, environment=list(stage.environment.values()))
    if re.search(r"(?:^|/)nvidia/", base):  # These images ask for every GPU in their own environment.
        container.gpu = stage.image
    for finding in audit_container(container):
        yield replace(finding, fix=_USER_FIX) if finding.rule == "root-user" else finding
    if not stage.user and not re.search("nonroot|unprivileged|rootless", base):
        message = "No USER is set, so the image runs as root unless its base names one."
        yield Finding("root-user", Severity.LOW, line, message, _USER_FIX)
