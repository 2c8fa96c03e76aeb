"""Comparing paths as text, by whole components. All are absolute and normalised."""

import os
from collections.abc import Iterable, Iterator

StrPath = str | os.PathLike[str]


def within(path: str, directory: str) -> bool:
    """Whether `path` is `directory` or below it."""
    return path == directory or path.startswith(directory + "/") or directory == "/"


def within_any(path: str, directories: Iterable[str]) -> bool:
    for directory in directories:  # noqa: SIM110 - a third of the time of `any`, on the path of every write
        if path.startswith(directory) and within(path, directory):
            return True
    return False


def ancestors(path: str) -> Iterator[str]:
    """The directories above it, nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def outermost(paths: Iterable[str]) -> list[str]:
    """Those that lie within no other, in order."""
    tops: list[str] = []
    for path in sorted(set(paths), key=lambda path: path.split("/")):
        if not tops or not within(path, tops[-1]):
            tops.append(path)
    return tops
