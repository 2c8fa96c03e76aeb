"""safemcp's policy file."""

import os
import re
import tomllib
from collections.abc import Iterator

from safemcp.audit.model._finding import Finding, Unreadable
from safemcp.audit.rules._secrets import secret_findings
from safemcp.audit.rules._settings import setting_findings
from safemcp.audit.syntax._source import Source
from safemcp.core.text import nearest

_KEYS = {
    "read",
    "write",
    "deny",
    "hosts",
    "public_hosts",
    "upstream_proxy",
    "secrets",
    "secret_files",
    "undo",
    "ask",
    "tools",
    "max_rate",
    "unprotect",
    "without",
    "commands",
    "http",
    "principals",
    "rules",
}


def recognises(source: Source) -> bool:
    if not re.search(r"(?m)^[ \t]*+(?:version|read|write)[ \t]*+=", source.text):  # Not TOML with one of our keys.
        return False
    if source.root["tools"].mapping:  # A profile for `safemcp check`. A policy's `tools` is a list.
        return False
    keys = source.root.mapping.keys() - {"version"}
    if "mcp_servers" in keys:
        return False
    if source.root["version"].text.isdigit():
        return len(keys & _KEYS) >= len(keys - _KEYS)  # Some may be misspelt.
    return keys <= _KEYS and ("read" in keys or "write" in keys)


def _mistakes(source: Source) -> Iterator[Unreadable]:
    """What a server would refuse. `Policy.load` is no use here: the directories may be on another machine."""
    from pydantic import ValidationError  # slow to import, and most audits meet no policy

    from safemcp.config.schema import File

    try:
        File.model_validate(tomllib.loads(source.text))
    except tomllib.TOMLDecodeError:
        yield Unreadable("a policy is TOML; convert it")
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        node = source.root
        keys = [key for key in problem["loc"] if isinstance(key, str)]
        for key in keys:
            node = node[key]
        unknown = problem["type"] == "extra_forbidden" and len(keys) == 1
        remedy = nearest(keys[0], _KEYS) if unknown else "`safemcp schema` describes every key."
        yield Unreadable(f"not a valid policy at {'.'.join(keys)}. {remedy.rstrip('.')}", node.line)


def audit(source: Source) -> Iterator[Finding | Unreadable]:
    yield from _mistakes(source)
    root = source.root
    beside = os.path.dirname(os.path.abspath(source.path))
    for subject, table in (("", root), *root["principals"].mapping.items()):
        for key in ("read", "write", "hosts", "without", "unprotect"):
            for item in table[key]:
                relative = key in ("read", "write") and not item.text.startswith(("/", "~"))
                value = os.path.normpath(os.path.join(beside, item.text)) if relative else item.text
                yield from setting_findings(key, value, item.line, subject)
        if (public := table["public_hosts"]).flag:
            yield from setting_findings("public_hosts", "", public.line, subject)
        for token in table["tokens"]:
            if not token.text.startswith("sha256:"):
                fix = "Make a new one with `safemcp token`, and write only its hash here."
                yield from secret_findings("token", token.text, token.line, subject, fix)
    if url := root["upstream_proxy"].text:
        fix = "Leave the key out, and give the proxy in $https_proxy and $http_proxy."
        url = url if "://" in url else f"http://{url}"
        yield from secret_findings("upstream_proxy", url, root["upstream_proxy"].line, "", fix)
    if (git_write := root["commands"]["git_write"]).flag:
        yield from setting_findings("git_write", "", git_write.line, "")
    for item in root["commands"]["env"]:
        name, _, value = item.text.partition("=")
        yield from secret_findings(name, value, item.line, "", f'Write "{name}" alone, which passes the variable on.')
