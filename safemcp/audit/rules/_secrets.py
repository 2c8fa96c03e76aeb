"""Whether a name and value are a secret written in the file, and how to keep one out of a report."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from safemcp.audit.model._finding import Finding, Severity

REDACTED = "<redacted>"

# Tokens that their issuers made recognisable.
_ISSUED = re.compile(
    r"(?<![A-Za-z0-9])(?:gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}|sk-[\w-]{20,}"
    r"|[sr]k_live_\w{16,}|xox[abeprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|(?:hf|npm|ntn)_[A-Za-z0-9]{30,}"
    r"|pypi-[\w-]{50,}|eyJ[\w-]{8,512}+\.eyJ[\w-]++\.[\w-]*|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*)"
)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*+:)([^\s/]{1,256})(?=@)")
# Names and values within a value: a query or connection string, a command line, and JSON.
_PARAMETERS = (
    re.compile(r"(?:^|(?<=[?&;:\s]))([\w.-]++)=([^&;\s]++)"),
    re.compile(r"(?<!\S)(--[\w-]++) ++([^-&;|<>\s][^&;\s]*+)"),
    re.compile(r'"([\w.-]++)"\s*+:\s*+"([^"]*+)"'),
)
_NAME = re.compile(
    r"(?:secret|token|password|passwd|passphrase|credentials?|authorization|cookie|(?:^|_)(?:(?:require)?pass|pat|auth)|_pwd"
    r"|(?:api|access|secret|private|license|encryption|signing|master|app|auth|service|role)_?key)(?:_base|_\d+)?$"
)
# Any other key is a secret only if it looks generated, and is not one of the kinds that are published.
_KEY = re.compile(r"(?:^|_)key$")
_PUBLIC = re.compile(r"pub|gpg|pgp|apt|site|anon|cache|client|search")
_KEY_VALUE = re.compile(r"(?!(?:0x)?[0-9A-F]++$)[A-Za-z0-9]++")  # Capital hexadecimal is a fingerprint.
_SWITCH = re.compile(r"__(?:no|disabled?|enable|skip|ask|with|without)_")  # adduser --disabled-password NAME
_WORDS = re.compile(r"(?>(?:(?:[A-Z]?[a-z]++\d{0,4}+|\d{1,4}+)(?:[-_. ]|$))+)")
_REFERENCE = re.compile(r"\$[{(]|^\$[A-Za-z_]\w*$|^%\w+%$|\{\{|^(?:op|vault|env|file|secret|arn):|^(?:~|\.\.?)/")
_FILE = re.compile(r"/(?:run|etc|var|home|root|opt|srv|mnt|app|tmp|secrets?|Users)/|^[A-Z]:\\|\.(?:json|pem|key|txt)$")
_PLACEHOLDER = re.compile(
    r"^<.*>$|^\[.*\]$|(?:^|[_ -])(?:your|here$)|^(?:change|replace|insert)[_ -]?(?:me|this|it|with)|placeholder"
    r"|x{6}|\*{3}|\.{3}|^(?:true|false|yes|no|on|off|none|null|0|1|todo|unset|dummy|required|optional|disabled|enabled"
    r"|basic|bearer|oauth2?|token)$",
    re.IGNORECASE,
)
# Our own `--secret NAME=HOST`, which holds no value.
_PLACE_OF_A_SECRET = re.compile(r"\w+=((?:localhost|[a-z0-9-]+\.[a-z0-9.-]+|\[[0-9a-f:]+\])(?::\d+)?(?:/.*)?)")


def _is_literal(value: str) -> bool:
    return bool(value) and not any(pattern.search(value) for pattern in (_REFERENCE, _FILE, _PLACEHOLDER))


def _is_generated(secret: str) -> bool:
    mixed = re.search(r"\d", secret) and re.search(r"[A-Za-z]", secret)
    return len(secret) >= 16 and bool(mixed) and not _WORDS.fullmatch(secret)


def _snake_case(name: str) -> str:
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"\W", "_", separated).lower()


def _is_private_key(name: str, value: str) -> bool:
    if not _KEY.search(name) or _PUBLIC.search(name):
        return False
    return bool(_KEY_VALUE.fullmatch(value)) and _is_generated(value)


def _named_secret(name: str, value: str) -> str:
    name = _snake_case(name)
    value = re.sub(r"(?i)^(?:bearer|basic|token)\s+", "", value.strip().strip("\"'"))
    is_address = value.startswith(("http://", "https://"))
    is_version = re.fullmatch(r"=\d[\d.]*+", value)  # What is left of `google-auth==2.0`.
    if is_address or is_version or _SWITCH.match(name):
        return ""
    if (_NAME.search(name) or _is_private_key(name, value)) and _is_literal(value):
        return value
    return ""


def secret_in(name: str, value: str) -> str:
    """The secret part of the value of a variable, header, option or URL; empty if there is none."""
    if (issued := _ISSUED.search(value)) and not _PLACEHOLDER.search(issued[0]):
        return issued[0]
    if (url := _URL_PASSWORD.search(value)) and _is_literal(url[2]):
        return url[2]
    if secret := _named_secret(name, value):
        return secret
    for pattern in _PARAMETERS:
        for inner_name, inner_value in pattern.findall(value):
            if secret := _named_secret(inner_name, inner_value):
                return secret
    return ""


def secret_findings(name: str, value: str, line: int, subject: str, fix: str) -> Iterator[Finding]:
    """High for what looks issued or generated; medium for a word such as a development database's password."""
    if secret := secret_in(name, value):
        severity = Severity.HIGH if _is_generated(secret) or _ISSUED.search(secret) else Severity.MEDIUM
        message = f"{name or 'An argument'} holds a secret that is written in the file."
        yield Finding("inline-secret", severity, line, message, fix, subject, secret=secret)


def named_arguments(argv: Sequence[str]) -> Iterator[tuple[str, str]]:
    """For each argument, a name and a value: from `--name=value`, `NAME=value`, `Name: value` or `--name value`."""
    for previous, argument in zip(["", *argv], argv, strict=False):
        if re.fullmatch(r"-[a-z]{0,4}c", previous) and " " in argument:  # A shell's script.
            yield "", argument
        elif previous == "--secret" and (match := _PLACE_OF_A_SECRET.fullmatch(argument)):
            yield "", match[1]
        elif match := re.fullmatch(r"([\w.-]++)(?:=|:(?!//)\s*)(.*)", argument, re.DOTALL):
            yield match[1], match[2]
        else:
            follows_option = re.fullmatch(r"--?[\w-]+", previous) and not argument.startswith("-")
            yield previous if follows_option else "", argument


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Remove the given secrets, where they stand as whole words or are long, and whatever looks like one."""
    for secret in secrets:
        if secret in text:
            pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<![\w-]){re.escape(secret)}(?![\w-])"
            text = re.sub(pattern, REDACTED, text)
    return _ISSUED.sub(REDACTED, _URL_PASSWORD.sub(rf"\1{REDACTED}", text))


def without_secrets(findings: list[Finding]) -> Iterator[Finding]:
    """A second line of defence, for a secret that is also part of a path or a name in the same file.

    A plain word is left alone: blanking every "postgres" would garble the report, and give the password away.
    """
    secrets = {item.secret for item in findings if len(item.secret) >= (12 if item.secret.isalpha() else 6)}
    longest_first = sorted(secrets, key=len, reverse=True)
    for item in findings:
        message, fix, subject = (redact(part, longest_first) for part in (item.message, item.fix, item.subject))
        yield replace(item, message=message, fix=fix, subject=subject, secret="")
