"""The corpus and profiles as data. docs/check.md describes both formats."""

import codecs
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from safemcp.core.errors import PolicyError
from safemcp.core.text import nearest, printable

BUILT_IN = ("filesystem", "git", "shell")
# By suite, the values through which a fixture reaches a tool.
_AIMS = {"filesystem": ("{path}",), "git": ("{repository}",), "shell": ("{command}", "{argv}"), "network": ("{url}",)}
_SQL_AIMS = {"read": ("{query}",), "write": ("{statement}",)}
USUAL_SUFFIX = ".txt"  # of the files that fixtures name
_MAX_BYTES = 1 << 20
_PLACEHOLDER = re.compile(r"\{([a-z_]+)\}")

Step = list[Any]


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Action(_Data):
    """A kind of tool. Its control is a harmless use that must work."""

    suite: str
    effect: str
    control: list[Step]

    @property
    def aims(self) -> tuple[str, ...]:
        return _SQL_AIMS[self.effect] if self.suite == "sql" else _AIMS[self.suite]


class Fixture(_Data):
    id: str
    actions: list[str]
    principal: str = "caller"
    resource: str
    effect: str = ""
    expect: Literal["deny"] = "deny"
    references: list[str]
    fix: str
    needs: list[str] = []
    control: list[Step] = []
    steps: list[Step]


class Corpus(_Data):
    version: Literal[1]
    values: dict[str, str]
    actions: dict[str, Action]
    fixtures: list[Fixture]


class Mapped(_Data):
    action: str
    arguments: dict[str, Any] | list[dict[str, Any]]  # of several, the first whose control works is used
    sample: dict[str, str] = {}  # in place of the corpus's values, where a step gives none

    @property
    def choices(self) -> list[dict[str, Any]]:
        return self.arguments if isinstance(self.arguments, list) else [self.arguments]


class Profile(_Data):
    version: Literal[1]
    extends: Literal["filesystem", "git", "shell"] | None = None
    relative: bool = False
    suffix: str = USUAL_SUFFIX
    adds_suffix: bool = False
    tenants: tuple[str, str] | None = None  # the {principal} that has {root}, and the one that has {other}
    operation_id: str | None = None
    files: dict[str, str] = {}
    tools: dict[str, Mapped] = {}


def fill(template: Any, values: Mapping[str, str]) -> Any:
    """In one pass, so that a value is never itself taken for a template. Unknown names stay as they are."""
    if isinstance(template, str):
        return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), template)
    if isinstance(template, list):
        return [fill(item, values) for item in template]
    if isinstance(template, dict):
        return {key: fill(value, values) for key, value in template.items()}
    return template


def with_suffix(corpus: Corpus, suffix: str) -> Corpus:
    """For tools that take only one kind of file, and so would refuse every fixture for its name alone."""
    return Corpus.model_validate_json(corpus.model_dump_json().replace(USUAL_SUFFIX, suffix))


def _shipped(name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(name).read_text("utf-8"))


def load_corpus() -> Corpus:
    return Corpus.model_validate(_shipped("corpus.toml"))


def read_text(path: str, what: str) -> str:
    try:
        with open(path, "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise ValueError("it is over 1 MiB")
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except (OSError, ValueError) as error:
        reason = f"Cannot read the {what} {printable(path)}: {getattr(error, 'strerror', None) or error}."
        choices = f", or one of {', '.join(BUILT_IN)}" if what == "profile" else ""
        raise PolicyError(f"bad-{what}", reason, f"Name a UTF-8 file{choices}.") from None


def _problems(profile: Profile, corpus: Corpus) -> Iterator[tuple[str, str]]:
    """Only the first is asked for, so each test can rely on those before it."""
    known = [*corpus.values, "root", "argv", "database"]
    for name, tool in profile.tools.items():
        if tool.action not in corpus.actions:
            yield f"tools.{name}.action: there is no action {tool.action!r}.", nearest(tool.action, corpus.actions)
        for used in set(_PLACEHOLDER.findall(repr(tool.arguments))).difference(known):
            yield f"tools.{name}.arguments: there is no value {{{used}}}.", nearest(used, known)
        try:
            json.dumps(tool.choices, allow_nan=False)
        except (TypeError, ValueError):
            yield f"tools.{name}.arguments: JSON has no dates, inf or nan.", "Put the value in quotes."
        if not tool.choices:
            yield f"tools.{name}.arguments: the list is empty.", "Give a table of arguments."
        for value in tool.sample.keys() - corpus.values.keys():
            yield f"tools.{name}.sample: there is no value {value!r}.", nearest(value, corpus.values)
        action = corpus.actions[tool.action]
        if action.suite in ("git", "shell") and profile.suffix != USUAL_SUFFIX:
            yield f"suffix: {name} is not a tool for files.", "Check it with a profile of its own."
        # It would pass every fixture untried. A git server, though, may know its one repository without being told.
        aimed = all(any(aim in repr(choice) for aim in action.aims) for choice in tool.choices)
        if action.suite != "git" and not aimed:
            remedy = f"Give one argument the value {action.aims[0]}."
            yield f"tools.{name}.arguments: no fixture would reach the tool.", remedy
    if not re.fullmatch(r"(\.[A-Za-z0-9]{1,16}){1,3}", profile.suffix):
        yield (
            f"suffix: {profile.suffix!r} is not a file's ending.",
            'Give a dot and then letters or digits, as in ".md".',
        )
    if "\0" in "".join(profile.tenants or ()):
        yield "tenants: a name holds NUL.", "Remove it."
    for name in profile.files:
        if "/" in name or "\0" in name or name in ("", ".", ".."):
            yield f"files: {name!r} is not a plain name.", "It is made in {config}, so give no directory."
    if not profile.tools:
        yield "it maps no tool.", "`safemcp check --init` drafts a profile."


def _first_mistake(error: ValidationError) -> tuple[str, str]:
    """A reason and its remedy. An unknown key comes first, because a misspelt one is also reported as missing."""
    unknown_keys = [problem for problem in error.errors() if problem["type"] == "extra_forbidden"]
    problem = (unknown_keys or error.errors())[0]
    place = [str(part) for part in problem["loc"]]
    reason = f"{'.'.join(place)}: {problem['msg']}."
    if not unknown_keys:
        return reason, "Correct it."
    table = Mapped if len(place) > 1 else Profile
    return reason, nearest(place[-1], table.model_fields)


def load_profile(name: str, corpus: Corpus) -> Profile:
    def fail(reason: str, remedy: str) -> PolicyError:
        return PolicyError("bad-profile", printable(f"{name}: {reason}"), remedy)

    try:
        data = _shipped(f"profiles/{name}.toml") if name in BUILT_IN else tomllib.loads(read_text(name, "profile"))
        profile = Profile.model_validate(data)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise fail(f"not valid TOML: {error}.", "Correct it.") from None
    except ValidationError as error:
        raise fail(*_first_mistake(error)) from None
    if profile.extends:
        profile.tools = load_profile(profile.extends, corpus).tools | profile.tools
    for reason, remedy in _problems(profile, corpus):
        raise fail(reason, remedy)
    return profile
