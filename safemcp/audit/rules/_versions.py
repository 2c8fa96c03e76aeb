"""Finds versions with a known vulnerability in a command line, a RUN line or an image name.

A request is a finding only if the newest version that it allows is affected, since that is the one installed.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from safemcp.audit.model._finding import Finding, Severity
from safemcp.audit.rules._advisories import ADVISORIES, FILESYSTEM, GIT, SPELLINGS, Advisory


class _Version(NamedTuple):
    """A number is infinite where a request leaves it free. So is `pre_release` for a release, which follows them."""

    major: float
    minor: float
    patch: float
    pre_release: float


_REQUEST = (
    r"(?<![\w.-])(?:{names})"
    r"(?:\[[\w, -]{{0,200}}\])?"  # pip's extras
    r"(?:\s?(?:>=?|!=)\s?[\w.*]{{1,30}},)?"  # a lower bound, which does not decide what is installed
    r"(?P<operator>\s?(?:===?|~=|<=?)\s?|@(?:[~^=]|<=?)?|[=:]|(?P<file>[-_]|/releases/download/))['\"]?v?"
    r"(?P<version>\d{{1,8}}(?:\.\d{{1,8}}){{0,3}}(?:[-~.]?(?:rc|a|b|dev|alpha|beta)\.?\d{{1,4}})?)(?!\w)"
    r"(?P<rest>\.[x*]|[-+~][\w.+~-]{{1,60}})?"
)
_PATTERNS = {package: re.compile(_REQUEST.format(names=names), re.I) for package, names in SPELLINGS.items()}
_DISTRIBUTION = re.compile(r"ubuntu\d|deb\d|\+ds|dfsg|el\d|fc\d|amzn|^-r\d")
_OURS = {FILESYSTEM: "safemcp-filesystem", GIT: "safemcp-git"}


def _parse(text: str, *, keep: int = 3, fill: float = 0) -> _Version:
    """The numbers that are missing, and those after the first `keep`, become `fill`."""
    release, *pre_release = re.split(r"[-~.]?[a-z]+\.?", text.lower())
    numbers = [float(number) for number in release.split(".")[:keep]]
    while len(numbers) < 3:
        numbers.append(fill)
    major, minor, patch = numbers
    return _Version(major, minor, patch, int(pre_release[0]) if pre_release and keep == 3 else math.inf)


def _newest(match: re.Match[str]) -> _Version:
    """The newest version that a request allows."""
    operator, text = match["operator"].strip(), match["version"]
    given = _parse(text)
    if operator.endswith("<"):
        return given._replace(pre_release=-1)  # Just before it, and before its pre-releases.
    if operator == "@^":
        return _parse(text, keep=1 if given.major else 2, fill=math.inf)
    if operator == "@~":
        return _parse(text, keep=2, fill=math.inf)
    if operator == "~=":
        return _parse(text, keep=min(text.count("."), 2), fill=math.inf)
    # npm's `@1.2` and an image's `:1.2` follow the series; pip's `==1.2` is 1.2.0.
    follows_series = operator in ("@", ":") or match["rest"] in (".*", ".x")
    if follows_series and given.pre_release == math.inf:
        return _parse(text, fill=math.inf)
    return given


def _affects(advisory: Advisory, version: _Version) -> bool:
    for first, fixed in advisory.ranges:
        if _parse(first) <= version and (fixed is None or version < _parse(fixed)):
            return True
    return False


def _affecting(package: str, match: re.Match[str]) -> list[Advisory]:
    if (match["file"] or match["operator"] in (":", "=")) and "." not in match["version"]:
        return []  # `langflow:7860` is a port, and `langflow-1` a container.
    return [row for row in ADVISORIES if row.package == package and _affects(row, _newest(match))]


def _fixed(package: str, match: re.Match[str]) -> str:
    """The first later version that no row affects. Where the numbering began again, that is a lower one."""
    rows = [row for row in ADVISORIES if row.package == package]
    fixes = sorted({fixed for row in rows for _, fixed in row.ranges if fixed}, key=_parse)
    clean = [version for version in fixes if not any(_affects(row, _parse(version)) for row in rows)]
    later = [version for version in clean if _parse(version) > _newest(match)]
    return later[0] if later else clean[-1]


def findings_in(text: str, line: int, subject: str = "") -> Iterator[Finding]:
    """One finding for each affected version that `text` asks for."""
    for package, pattern in _PATTERNS.items():
        by_version = {match["version"]: match for match in pattern.finditer(text)}
        for match in by_version.values():
            if not (rows := _affecting(package, match)):
                continue
            severity = max(row.severity for row in rows)
            bound = match["operator"].strip().lstrip("@=:") if not match["file"] else ""
            effects = "; ".join(f"{row.id} ({row.effect})" for row in rows)
            message = f"{package} {bound}{match['version']} has {effects}."
            if package == "runc" and _DISTRIBUTION.search(match["rest"] or ""):
                severity = Severity.MEDIUM
                message += " This is a distribution's build, which may have the fixes under an older number."
            instead = f", or use {_OURS[package]}" if package in _OURS else ""
            later = "or a later 2.x (versions that are dates are older)" if package == FILESYSTEM else "or later"
            fix = f"Upgrade to {_fixed(package, match)} {later}{instead}. See {rows[-1].source}"
            yield Finding("vulnerable-package", severity, line, message, fix, subject)


def upgraded(word: str) -> str:
    """An argument, with an affected version raised to the first fixed one."""
    for package, pattern in _PATTERNS.items():
        if (match := pattern.search(word)) and _affecting(package, match):
            operator = match["operator"].replace("<=", "<").replace("@<", "@").replace("<", "==")
            word = word[: match.start("operator")] + operator + _fixed(package, match) + word[match.end() :]
    return word
