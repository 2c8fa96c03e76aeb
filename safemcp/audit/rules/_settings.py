"""The rules over safemcp's own settings, whether a policy file or a flag gave them."""

import os
import re
from collections.abc import Iterator

from safemcp.audit.model._finding import NOTE, Finding, Severity
from safemcp.audit.model._host_paths import is_broad

_LAYERS = {
    "landlock": (Severity.HIGH, "Landlock no longer holds the process to its directories"),
    "seccomp": (Severity.HIGH, "nothing filters system calls, sockets among them"),
    "namespaces": (Severity.MEDIUM, "commands can write protected paths such as .git"),
    "openat2": (Severity.LOW, "paths are resolved by the slower walk"),
}
# Anyone can get a name under these, and receive what is sent to it.
_SHARED_DOMAINS = """
    amazonaws.com s3.amazonaws.com cloudfront.net azurewebsites.net blob.core.windows.net windows.net googleapis.com
    appspot.com run.app web.app github.io workers.dev pages.dev trycloudflare.com vercel.app netlify.app herokuapp.com
    fly.dev ngrok.io ngrok.app ngrok-free.app nip.io sslip.io duckdns.org co.uk com.au co.jp com.cn com.br
"""
_METADATA = re.compile(r"169\.254\.|\[fd00:ec2::|100\.100\.100\.200|metadata\.google\.internal")


def too_broad(path: str) -> bool:
    return is_broad(path) or (bool(path) and os.path.normpath(path) == os.path.expanduser("~"))


def root_findings(path: str, line: int, subject: str, *, writable: bool = True) -> Iterator[Finding]:
    if too_broad(path):
        message = f"The server may {'read and change' if writable else 'read'} everything in {path}."
        yield Finding("broad-root", Severity.HIGH, line, message, "Name only the project's directories.", subject)


def _host_findings(host: str, line: int, subject: str) -> Iterator[Finding]:
    name = re.sub(r"\.?(?::\d+)?$", "", host.lower()[:300])
    if re.fullmatch(r"\*+(?:\.[\w*-]+)?|0\.0\.0\.0(?:/0)?", name):
        severity, message = Severity.HIGH, f"{host} is too wide, and safemcp refuses to start with it."
    elif _METADATA.match(name):
        severity, message = Severity.HIGH, f"{host} is a cloud's metadata service, which hands out credentials."
    elif name.startswith("*.") and name[2:] in _SHARED_DOMAINS.split():
        severity, message = Severity.MEDIUM, f"Anyone can have a name under {host}, so data can be sent to anyone."
    else:
        return
    yield Finding("open-egress", severity, line, message, "Allow only the hosts that the work needs, by name.", subject)


def setting_findings(key: str, value: str, line: int, subject: str) -> Iterator[Finding]:
    """Judge one value of a key of the policy file. A flag is judged as the key that it adds to."""
    if key in ("read", "write"):
        yield from root_findings(value, line, subject, writable=key == "write")
    elif key == "hosts":
        yield from _host_findings(value, line, subject)
    elif key == "public_hosts":
        message = "Every public host is allowed, so data can be sent to anyone."
        fix = "Allow hosts by name, or give this server nothing private to read."
        yield Finding("open-egress", Severity.MEDIUM, line, message, fix, subject)
    elif key == "without" and value in _LAYERS:
        severity, effect = _LAYERS[value]
        fix = f"Stop waiving {value}. `safemcp doctor` shows what this host can enforce."
        yield Finding("unconfined-server", severity, line, f"Without {value}, {effect}.", fix, subject)
    elif key == "unprotect":
        severity = Severity.MEDIUM if value.strip("*/.?") else Severity.HIGH
        message = f"Unprotecting {value} opens files that the host runs, or that hold credentials, to tools."
        yield Finding("unconfined-server", severity, line, message, "Unprotect only the files you must.", subject)
    elif key == "policy":
        yield Finding(NOTE, Severity.INFO, line, f"Its policy file is not followed; audit {value} too.", "", subject)
    elif key == "git_write":
        message = "Commands may change .git, and so can make git run code on the host."
        yield Finding("unconfined-server", Severity.MEDIUM, line, message, "Use safemcp-git to commit.", subject)
