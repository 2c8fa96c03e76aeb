"""Guesses at failures that come from what commands lack of the user's set-up. They are advice, and decide nothing."""

import os
import re
from collections.abc import Iterator

from safemcp import Sandbox

# Matched against lower-case text.
_NO_REPOSITORY = re.compile(r"not a git repository|git failed\. is it installed|error reading '[^\n]{0,300}\.git'")
_NO_IDENTITY = re.compile(r"please tell me who you are|empty ident name")
_NO_CREDENTIAL = re.compile(
    r"\b(?:e401|eneedauth)\b|\b401 (?:unauthorized|client error)|(?:error|status|code):? 401\b|could not read username"
    r"|permission denied \(publickey|host key verification failed|no token found|gpg failed to sign"
)
_UNTRUSTED = re.compile(
    r"certificate.verify.failed|unable to get local issuer|self.signed.cert|pkix path building failed"
    r"|certificate verification failed|unknownissuer|signed by unknown authority"
)
_BROKEN_STAT = re.compile(r"\b(?:ls|stat): [^\n]{0,300}invalid argument")
_MANAGED = r"/\.?(?:pyenv|rbenv|nodenv|goenv|nvm|fnm|volta|asdf|mise|sdkman|rustup)/"
_INSTALLING = re.compile(rf"{_MANAGED}[^\n]{{0,300}}(?:read-only file system|permission denied|isn't writable)")
_NPM_GLOBAL = re.compile(
    r"\b(?:enoent|eacces|erofs): [^\n]{0,40}(?:mkdir|symlink|rename) [^\n]{0,600}/lib/node_modules\b"
)
_ABOVE = re.compile(r"/(\.cargo/config(?:\.toml)?|\.yarnrc(?:\.yml)?|\.tool-versions|uv\.toml)\b")
_NO_PROGRAM = re.compile(r"bad interpreter|required file not found|error while loading shared libraries")
_OTHER_PROCESS = re.compile(
    r"\b(?:ptrace|p?kill)\b[^\n]{0,80}(?:no such process|not permitted)|i refuse to debug myself"
)
_TMPFILE = re.compile(r"\b(?:tmpfile|mkstemp|mkdtemp)\b[^\n]{0,80}permission denied")
_PROCESS_LIST = re.compile(r"fatal library error, (?:reap|lookup)|mount -t proc|sun\.jvmstat\.")

_SECRETS = (
    "The user's tokens, passwords and keys are not in the sandbox. The operator can pass a token with --env NAME, "
    "or the user can run this step outside."
)
_STORE = (
    "The server's certificate is not trusted in the sandbox. If it is outside, `safemcp doctor` shows the operator "
    "why that store was not carried."
)
_STAT = (
    "gVisor's runsc is too old for this system's `stat` and `ls`. Use `find DIR -maxdepth 1 -ls` instead. "
    "The operator can install a newer runsc, or drop --runtime gvisor."
)
_TOOLCHAIN = (
    "The user's toolchains are read-only. Use a version that is installed, install one below $HOME, "
    "or ask the user to install it outside."
)
_PROGRAM = (
    "If this works outside, the program's interpreter or libraries lie outside what commands may read. "
    "The operator can add their installation with --read-only DIR."
)
_OWN_PROCESSES = (
    "A command can signal and trace only the processes that it started. End a job with stop_command, "
    "and start a program under its debugger rather than attaching to it."
)
_NO_TMP = "For scratch files, use $TMPDIR: without namespaces there is no /tmp, short of --write /tmp."
_NO_PROCESS_LIST = (
    "Without namespaces, processes cannot be listed, so ps, pgrep, jps and jstack fail. Use `jobs` and $! within a "
    "command, and read_output for a job. `safemcp doctor` shows the operator how to get namespaces."
)


def causes(sandbox: Sandbox, text: str) -> Iterator[tuple[str, str]]:
    """Each is a subject and a message."""
    advice = sandbox.environment.get("SAFEMCP_GIT_ADVICE")
    if advice and _NO_REPOSITORY.search(text):
        yield "git repository", advice
    if _NO_IDENTITY.search(text):
        yield "git identity", "None was carried. Ask the user for one, and set it with `git config --global`."
    if _NO_CREDENTIAL.search(text):
        yield "credentials", _SECRETS
    if _UNTRUSTED.search(text):
        yield "certificates", _STORE
    if _INSTALLING.search(text):
        yield "toolchain", _TOOLCHAIN
    if _NPM_GLOBAL.search(text):
        yield "npm -g", "Node's installation is read-only. Use npx, install in the project, or add --prefix ~/.local."
    if not sandbox.namespaces and "permission denied" in text and (found := _ABOVE.search(text)):
        flag = "--read-only ~/.cargo" if "cargo" in found[1] else "its path in `read` of a --policy file"
        why = "The tool found the user's own file, which is closed because it may hold a secret."
        yield found[1], f"{why} If it holds none, the operator can add {flag}."
    if _NO_PROGRAM.search(text):
        yield "program", _PROGRAM
    if _OTHER_PROCESS.search(text):
        yield "process", _OWN_PROCESSES


def missing_features(sandbox: Sandbox, text: str) -> Iterator[tuple[str, str]]:
    """Like `causes`, but these can mean nothing else, so they hold even if the command as a whole succeeded."""
    if sandbox.policy.commands.runtime == "gvisor" and _BROKEN_STAT.search(text):
        yield "stat", _STAT
    if not sandbox.namespaces and _TMPFILE.search(text):
        yield "/tmp", f"C's tmpfile() always uses /tmp. {_NO_TMP}"
    if not sandbox.namespaces and _PROCESS_LIST.search(text):
        yield "/proc", _NO_PROCESS_LIST


def about_path(sandbox: Sandbox, path: str) -> str:
    """More to say of a path outside the grants, or nothing."""
    if sandbox.namespaces:
        return ""
    if path.startswith(os.path.expanduser("~/.")):
        return " That is in the user's own home. Point the program at $HOME, which has their harmless settings."
    if path == "/tmp" or path.startswith("/tmp/"):
        return f" {_NO_TMP}"
    return ""
