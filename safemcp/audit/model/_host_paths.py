"""What a host path is, judged by its spelling alone: the file may describe another machine."""

import posixpath
import re

_HOME_VARIABLE = re.compile(
    r"^(?:~[\w.-]*|\$HOME|%USERPROFILE%|(?:\$\{(?:(?:localEnv|env):)?(?:HOME|USERPROFILE|userHome)\})+)(?=/|$)", re.I
)
_HOME_PATH = re.compile(r"^(?:/root|(?:/var|/mnt/[a-z]|/[a-z])?/(?:home|users)/[^/]+)(?=/|$)", re.I)


def normalise(path: str) -> str:
    """One spelling for each place: forward slashes, no drive letter, no `..`, and `~` for anyone's home."""
    path = re.sub(r"^[A-Za-z]:(?=/|$)", "/", path.strip().replace("\\", "/"))
    path = posixpath.normpath(re.sub("/+", "/", _HOME_VARIABLE.sub("/home/user", path)))
    path = re.sub(r"^/var/run(?=/|$)", "/run", path)
    return _HOME_PATH.sub("~", path)


def is_broad(path: str) -> bool:
    """Whether this is `/`, a home directory, or the directory of all homes."""
    return normalise(path).lower() in ("/", "~", "/home", "/users")


def within(path: str, *parents: str) -> bool:
    return any(path == parent or path.startswith(parent.rstrip("/") + "/") for parent in parents)
