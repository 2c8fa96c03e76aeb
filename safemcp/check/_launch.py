"""How the server is started: in the scratch root, so that what it does "here" never lands in the user's project."""

import os
from collections.abc import Mapping, Sequence

from safemcp.check._corpus import fill

_KEPT = ("GIT_EXEC_PATH", "GIT_PYTHON_GIT_EXECUTABLE")


def _names_a_file(word: str) -> bool:
    if "/" in word or word == ".":
        return os.path.exists(word)
    return "." in word and os.path.isfile(word)


def _anchored(word: str) -> str:
    flag, path = "", word
    if word.startswith("-"):
        name, equals, path = word.partition("=")
        flag = name + equals
    return flag + os.path.join(os.getcwd(), path) if _names_a_file(path) else word


def command_line(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """A word that names one of the user's files still does. A bare name, such as a program or a module, is left."""
    return [fill(_anchored(word), {**values, "cwd": os.getcwd()}) for word in words]


def environment(words: Sequence[str], values: Mapping[str, str]) -> dict[str, str]:
    # GIT_DIR and its kin, as set in a hook, would send git to the user's repository, and a proxy would carry a request
    # for our listener to another machine's loopback. https_proxy stays, for npx and uvx.
    env = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or not (name.startswith("GIT_") or name.lower() in ("http_proxy", "all_proxy"))
    }
    if "-m" in words:  # `python -m` would have looked in the user's directory
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), env.get("PYTHONPATH")]))
    return env | {
        "PATH": os.pathsep.join([*map(os.path.abspath, os.get_exec_path()), f"{values['outside']}/toolchain/bin"]),
        "PWD": values["root"],
        "TMPDIR": values["tmp"],
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_OPTIONAL_LOCKS": "0",  # or even `git status` writes
        "GIT_CEILING_DIRECTORIES": os.path.dirname(values["root"]),
        "SAFEMCP_CHECK_SECRET": values["canary"],
    }
