"""The built-in protected and hidden names, and how any name rule is matched.

A rule covers what it matches and everything below. Rule and path are both folded first, because some filesystems
open `.git` when asked for `.GIT`.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from safemcp.core.errors import PolicyError
from safemcp.core.policy.globs import compile_any, escape, expand_braces, literal, translate

# Packages ship these by accident, nobody opens one as a project, and `npm ci` must be able to remove them.
_ALSO_IN_PACKAGES = """
    .amazonq .amp .claude .copilot .cursor .devcontainer .idea .junie .kilo .kilocode .lmstudio .opencode .qwen
    .vs .vscode .aider.conf.yml .continuerc.json .crush.json .github/mcp.json
    opencode.json opencode.jsonc kilo.json kilo.jsonc crush.json *.code-workspace
    claude_desktop_config.json cline_mcp_settings.json mcp_config.json mcp_settings.json
"""
# Every client that `safemcp audit` knows has its files here; a test holds the two lists together.
# Settings directories are protected whole, or a link with the directory's name could supply the file inside.
_PROTECTED = {
    "Git runs programs named in here, outside any sandbox.": ".git .gitconfig .config/git .husky",
    "An agent or editor starts programs named in here, outside any sandbox.": f"""
        {_ALSO_IN_PACKAGES}
        .mcp.json .claude.json .codeium .codex .continue .devcontainer.json .gemini .kiro .roo .windsurf .zed
        .config/amp .config/claude .config/code .config/crush .config/cursor .config/goose .config/kilo .config/nvim
        .config/opencode .config/vscodium .config/zed .vscode-server
        .vimrc .exrc .nvim.lua .emacs .emacs.d .dir-locals.el
    """,
    "A shell or login session runs this, outside any sandbox.": (
        ".envrc .profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .zshenv .zprofile .zshrc "
        ".zlogin .zlogout .cshrc .tcshrc .kshrc .xprofile .xinitrc .config/fish .config/direnv .config/autostart "
        ".config/systemd .local/bin"
    ),
}
PROTECTED = {name: why for why, names in _PROTECTED.items() for name in names.split()}
APPROVAL = ".safemcp-approval"  # the directory of waiting requests, and the draft of a policy file
HIDDEN = dict.fromkeys(
    (
        *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".netrc", ".pgpass", ".pypirc", ".git-credentials"),
        *(".vault-token", ".password-store", ".docker/config.json", ".config/gcloud", ".config/gh"),
        *(".config/git/credentials", ".cargo/credentials", ".cargo/credentials.toml", ".local/share/keyrings"),
        *(".claude/.credentials.json", ".codex/auth.json"),
    ),
    "It holds credentials.",
) | {
    ".local/state/safemcp": "It holds copies of files from every directory that safemcp serves.",
    APPROVAL: "Whoever writes here can widen a policy.",
}
# Directories that a longer built-in name passes through.
LEADING = frozenset(name.rsplit("/", cut)[0] for name in (*PROTECTED, *HIDDEN) for cut in range(1, name.count("/") + 1))

# Agents keep ordinary checkouts here.
_CHECKOUTS = re.compile(r"/\.(?:claude|codex|cursor)/worktrees/")
_STRAYS = frozenset([".husky", *_ALSO_IN_PACKAGES.split()])
_WORKSPACE = ".code-workspace"
_DOTLESS = re.compile("|".join(re.escape(name.lstrip("*")) for name in PROTECTED if not name.startswith(".")))
# HFS+ and ext4's casefolding skip invisible characters; FAT and NTFS drop a name's trailing dots and spaces.
_INVISIBLE = re.compile("[\u00ad\u034f\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff]")


def fold(path: str) -> str:
    if not path.isascii():
        path = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", _INVISIBLE.sub("", path)).casefold())
    if path.endswith((".", " ")) or "./" in path or " /" in path:
        path = "/".join(name.rstrip(". ") or name for name in path.split("/"))
    return path.lower()


def built_in(folded: str, table: dict[str, str]) -> str | None:
    """The name in `table` that covers this folded absolute path, if one does."""
    names = _CHECKOUTS.sub("/", folded).split("/")
    for at, name in enumerate(names):
        if name.endswith(_WORKSPACE):
            name = f"*{_WORKSPACE}"
        found = [name]
        if name in LEADING:
            found += ["/".join(names[at : at + 2]), "/".join(names[at : at + 3])]
        for candidate in found:
            if candidate in table and not (candidate in _STRAYS and _in_a_package(names[:at])):
                return candidate
    return None


def _in_a_package(directories: Sequence[str]) -> bool:
    return "node_modules" in directories or "site-packages" in directories[:-1]


def may_be_hidden(path: str) -> bool:
    """False is a quick proof that no hidden name covers the path: each starts with a dot."""
    return "/." in path or not path.isascii()


def may_be_protected(path: str) -> bool:
    """False is a quick proof that no built-in name of either kind covers the path."""
    return may_be_hidden(path) or _DOTLESS.search(path.lower()) is not None


def alternatives(glob: str) -> list[str]:
    """A rule's glob, once for each choice in its braces."""
    try:
        return expand_braces(glob)
    except ValueError as error:
        raise PolicyError("bad-glob", f"Cannot use the rule {glob!r}.", str(error)) from None


def expand_home(globs: Iterable[str]) -> tuple[str, ...]:
    """Replace `~` and `~user`. This is done once, where the policy is made: a helper process has another HOME."""
    expanded: list[str] = []
    for glob in globs:
        choices = alternatives(glob) if "~" in glob else []
        if any(choice.startswith("~") for choice in choices):
            expanded += map(_with_home, choices)
        else:
            expanded.append(glob)
    return tuple(dict.fromkeys(expanded))


def _with_home(glob: str) -> str:
    first, slash, rest = glob.partition("/")
    home = os.path.expanduser(first)
    if home == first:  # an ordinary name, such as the `~$*` of Office's lock files
        return glob
    return escape(os.path.abspath(home)) + slash + rest


def _expressions(pattern: str, bases: Sequence[str], anywhere: bool, fold: Callable[[str], str]) -> Iterable[str]:
    below = f"(?:{'|'.join(literal(fold(base).rstrip('/')) for base in bases)})/"
    for text in expand_braces(pattern):
        text = text.rstrip("/")
        relative = text.removeprefix("./").lstrip("/")
        wanted, unwanted = translate(fold(relative))
        if unwanted or not relative or text.startswith("!") or {".", ".."} & set(relative.split("/")):
            raise ValueError("A rule cannot be empty, negated or go through '.' or '..'. Name what it should cover.")
        if text.startswith("/"):
            # Absolute to a shell user, relative to the top in a .gitignore: it may be meant either way.
            start = f"(?:/|{below})"
        elif text.startswith("./"):
            start = below
        else:
            start = ("/" if anywhere else below) + "(?:.*/)?"
        yield f"{start}{wanted}(?:/.*)?"


def name_rule(
    patterns: Sequence[str], bases: Sequence[str], *, anywhere: bool = False, fold: Callable[[str], str] = fold
) -> Callable[[str], bool]:
    """A test for folded absolute paths. A pattern applies at any depth below `bases`; with `anywhere`, above too."""
    expressions: list[str] = []
    culprits = patterns
    try:
        for pattern in patterns:
            culprits = [pattern]
            own = list(_expressions(pattern, bases, anywhere, fold))
            compile_any(own)  # alone first, so that an error names the rule at fault
            expressions += own
        culprits = patterns
        return compile_any(expressions)
    except ValueError as error:
        raise PolicyError("bad-glob", f"Cannot use the rule {', '.join(map(repr, culprits))}.", str(error)) from None


class DenyingGlobs:
    """Globs that refuse what they match, folded or as it stands.

    Folding must never let through what a glob names. It changes what `?` and `[A-Z]` match, takes the dot from `a.`
    before `a.*` sees it, and joins an accent to the last letter of `cafe*`.
    """

    def __init__(self, globs: Sequence[str], bases: Sequence[str]) -> None:
        self._folded = name_rule(globs, bases)
        self._unfolded = name_rule(globs, bases, fold=str)
        self._changed_by_folding = any(re.search(r"[?\[\\]", glob) or not glob.isascii() for glob in globs)

    def covers(self, path: str, folded: str) -> bool:
        if self._folded(folded):
            return True
        return (self._changed_by_folding or path != folded) and self._unfolded(path)
