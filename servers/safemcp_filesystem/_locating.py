"""How a path argument becomes an absolute path.

Nothing here decides access: whatever `locate` returns is still checked by `Root`.
"""

import contextlib
import os
import re

from safemcp import Root, ToolError
from safemcp_filesystem._names import shown, unshown
from safemcp_filesystem.text.accents import normalized

_DRIVE = re.compile(r"[A-Za-z]:(?:[\\/]|\Z)")
_SPACE = re.compile(r"\s")
_PATH_MAX = 4096


class Locator:
    """Finds what the paths of one call mean. It lists a directory once, however many names are missing there."""

    def __init__(self, files: Root) -> None:
        self._files = files
        self._odd_names: dict[str, dict[str, list[str]]] = {}  # by real directory, then by appearance

    def locate(self, given: str) -> str:
        """The absolute path that a caller means by `given`, in the spelling that exists on disk if there is one."""
        path = _absolute(self._files, given)
        if path.isascii() or len(path) > _PATH_MAX or self._is_present(path):
            return path
        return self._respell(path)

    def locate_with_ending(self, given: str) -> str:
        """The same, for a path that will be replaced, moved or deleted.

        A last "/", "." or ".." is kept for Root to judge as the kernel would. Collapsed, "a/b/.." would delete "a".
        """
        parent, last = os.path.split(given.rstrip("/"))
        if last in (".", ".."):
            return os.path.join(self.locate(parent), last)
        path = self.locate(given)
        return os.path.join(path, "") if given.endswith("/") else path

    def suggestion(self, path: str) -> str:
        """For a missing path, a line that names an existing one which looks the same. Otherwise nothing."""
        parent, name = os.path.split(path)
        if not any(character.isspace() for character in name):
            return ""
        for other in self._lookalikes(parent, name):
            if other != name:
                spaces = ", ".join(sorted({f"U+{ord(character):04X}" for character in other if character.isspace()}))
                return f"\nDid you mean '{shown(os.path.join(parent, other))}'? The spaces in that name are {spaces}."
        return ""

    def _is_present(self, path: str) -> bool:
        try:
            self._files.stat(path, follow_symlinks=False)
        except FileNotFoundError:
            return False
        except OSError:
            pass  # the operation itself will report it
        return True

    def _respell(self, path: str) -> str:
        """Match each missing component by Unicode equivalence, as names that came from macOS are decomposed."""
        around = [directory for directory in self._files.directories if _inside(path, directory)]
        if not around:
            return path
        found = max(around, key=len)
        parts = path[len(found) :].strip("/").split("/")
        for index, part in enumerate(parts):
            if not self._is_present(os.path.join(found, part)):
                wanted = normalized("NFC", part)
                twins = [name for name in self._lookalikes(found, part) if normalized("NFC", name) == wanted]
                if len(twins) > 1:
                    raise ToolError(f"Ambiguous Unicode path component: {shown(part)}")
                if not twins:
                    return os.path.join(found, *parts[index:])
                part = twins[0]
            found = os.path.join(found, part)
        return found

    def _lookalikes(self, directory: str, name: str) -> list[str]:
        """The names in a directory that look like this one."""
        usual = _appearance(name)
        found: list[str] = []
        with contextlib.suppress(OSError):
            found += self._odd_names_in(self._files.resolve(directory)).get(usual, [])
            self._files.stat(os.path.join(directory, usual), follow_symlinks=False)
            found.append(usual)
        return found

    def _odd_names_in(self, directory: str) -> dict[str, list[str]]:
        """The names that are not spelled as they appear. The others need no listing, and would fill memory."""
        if directory not in self._odd_names:
            odd = self._odd_names[directory] = {}
            for entry in self._files.scandir(directory):
                if (usual := _appearance(entry.name)) != entry.name:
                    odd.setdefault(usual, []).append(entry.name)
        return self._odd_names[directory]


def locate(files: Root, given: str) -> str:
    """`Locator.locate`, for a call that has one path."""
    return Locator(files).locate(given)


def _absolute(files: Root, given: str) -> str:
    """`locate` without a look at the disk."""
    if _DRIVE.match(given):
        raise ToolError(f"Access denied - Windows-style path received on a POSIX host: {given}")
    path = unshown(given)
    if path == "~" or path.startswith("~/"):
        path = os.path.expanduser(path)
    if path.startswith("/"):
        return _collapse(path)
    directories = files.directories
    candidates = [_collapse(f"{directory}/{path}") for directory in directories]
    for candidate in candidates:
        if any(_inside(candidate, directory) for directory in directories):
            return candidate
    return candidates[0] if candidates else path


def _appearance(name: str) -> str:
    # macOS puts U+202F before the AM or PM in a screenshot's name, and nobody types that.
    return normalized("NFC", _SPACE.sub(" ", name))


def _collapse(path: str) -> str:
    path = os.path.normpath(path) if "\0" not in path else path  # some Python versions cut the path at a NUL
    return path[1:] if path.startswith("//") else path


def _inside(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")
