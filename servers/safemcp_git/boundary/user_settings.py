"""The user's own git settings. They are trusted, and are read once, before confinement."""

import os
import re
import tempfile
from collections.abc import Iterable

from safemcp_git.boundary import installed_git, overrides
from safemcp_git.boundary.configuration import entries
from safemcp_git.boundary.discovery import Layout, read_small
from safemcp_git.boundary.installed_git import run_unconfined

# What changes the outcome of a command, and not what changes its looks. Filters, drivers and hooks are here
# so that their use is noticed; they are switched off with the repository's own.
_KEPT = re.compile(
    r"(user|author|committer|i18n)\.\w+|core\.(autocrlf|eol|safecrlf|whitespace|commentchar|hookspath|abbrev)"
    r"|(commit|tag|push)\.gpgsign|tag\.forcesignannotated|commit\.cleanup|diff\.(algorithm|renames|renamelimit)"
    r"|merge\.(ff|conflictstyle|renames|renamelimit|verifysignatures)|pull\.(ff|rebase)|branch\.autosetupmerge"
    r"|filter\..+\.(clean|smudge|process|required)|merge\..+\.driver|(transfer|fetch)\.fsckobjects"
    r"|hook\..+\.(command|event|enabled)|init\.defaultbranch"
)
_VARIABLES = ("EMAIL", *(f"GIT_{who}_{what}" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL", "DATE")))


def environment(store: str) -> dict[str, str]:
    """What git needs in order to use the copy of the user's settings in `store`."""
    identity = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return identity | {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": f"{store}/config"}


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _config_entry(key: str, value: str) -> str:
    head, _, name = key.rpartition(".")
    section, has_subsection, subsection = head.partition(".")
    if has_subsection:
        section += f" {_quoted(subsection)}"
    return f"[{section}]\n{name} = {_quoted(value)}\n"


def copy_settings(layout: Layout, urls: Iterable[str], store: str) -> None:
    """Put the user's harmless settings, as they apply to this repository, where the sandbox can read them."""
    with tempfile.TemporaryDirectory() as empty:
        # includeIf needs the git directory's path and the remotes' URLs. With an empty directory as the common one,
        # this unconfined git has those and never opens the repository's configuration.
        for name in ("objects", "refs"):
            os.mkdir(f"{empty}/{name}")
        env = overrides.variables(("remote.any.url", url) for url in urls) | {
            "GIT_DIR": layout.git_dir,
            "GIT_COMMON_DIR": empty,
        }
        listing = run_unconfined(installed_git.program().path, "config", "--list", "-z", "--show-scope", env=env)
    pairs = [(key, value) for scope, key, value in entries(listing) if scope in ("system", "global")]
    found = dict(pairs)
    # A list, since a hook can have several events. For other keys the last value wins.
    kept = [(key, value) for key, value in pairs if _KEPT.fullmatch(key)] + [("safe.directory", "*")]
    if "core.hookspath" in found:
        kept.append(("core.hookspath", os.path.expanduser(found["core.hookspath"])))
    files = {}
    defaults = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    for key, name in (("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")):
        source = os.path.expanduser(found.get(key, f"{defaults}/git/{name}"))
        if os.path.isabs(source):
            files[name] = read_small(source)
            source = f"{store}/{name}"
        kept.append((key, source))
    files["config"] = "".join(_config_entry(key, value) for key, value in kept)
    for name, text in files.items():
        with open(f"{store}/{name}", "wb") as file:
            file.write(os.fsencode(text) + b"\n")
            os.fchmod(file.fileno(), 0o444)  # git may run as the repository's owner
