"""Opening a real path exactly as named. All of Root's safety against races rests on this file.

We hold a descriptor for each outermost grant. `open` is given a real path: absolute, with no `.`, `..` or empty
component. It goes down from that descriptor and follows no link, by one openat2 call or one component at a time. So
what it opens had, at each step, the name that the rules were asked about. If another process puts a link in the
way the open fails with ELOOP; it cannot land elsewhere.
"""

import errno
import os
import stat
import sys
import weakref

from safemcp.core.fs.link_search import LinkSearch
from safemcp.core.fs.shared_descriptor import SharedDescriptor
from safemcp.core.linux.constants import O_PATH
from safemcp.core.linux.files import closing, opener_beneath
from safemcp.core.linux.syscalls import require_linux
from safemcp.core.policy.grants import Grant
from safemcp.core.policy.paths import outermost
from safemcp.core.policy.rules import Rules

_ENCODING = sys.getfilesystemencoding()
# `descend` has no length limit, is not upset by renames, and passes filters that forbid openat2.
_WORTH_DESCENDING = (errno.EAGAIN, errno.ENAMETOOLONG, errno.EPERM, errno.EXDEV)


def failure(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def open_name(directory: int, name: str, flags: int) -> int:
    """Open one component. A link gives ELOOP whatever the flags, as it does with openat2."""
    try:
        fd = os.open(name, flags | os.O_NOFOLLOW, dir_fd=directory)
    except NotADirectoryError:
        mode = os.stat(name, dir_fd=directory, follow_symlinks=False).st_mode
        # If it is a directory by now, it was swapped under us; ELOOP makes the caller look again.
        if stat.S_ISLNK(mode) or stat.S_ISDIR(mode):
            raise failure(errno.ELOOP, name) from None
        raise
    if flags == O_PATH and stat.S_ISLNK(os.fstat(fd).st_mode):
        os.close(fd)
        raise failure(errno.ELOOP, name)
    return fd


def _close_all(anchors: list[tuple[str, SharedDescriptor]]) -> None:
    for _, anchor in anchors:
        anchor.close()


def _directory_of(grant: Grant) -> str:
    """A single file is reached through its directory."""
    return grant.path if os.path.isdir(grant.path) else os.path.dirname(grant.path)


class Anchors:
    def __init__(self, rules: Rules) -> None:
        require_linux()
        self.links = LinkSearch(rules)
        self._openat2 = "openat2" not in rules.policy.without
        self._anchors: list[tuple[str, SharedDescriptor]] = []
        self.close = weakref.finalize(self, _close_all, self._anchors)
        for top in outermost(map(_directory_of, rules.grants)):
            fd = os.open(top, O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
            self._anchors.append((top.rstrip("/") + "/", SharedDescriptor(fd)))

    @property
    def closed(self) -> bool:
        return not self.close.alive

    def open(self, real: str, flags: int) -> int:
        for prefix, shared in self._anchors:
            if not real.startswith(prefix) and real != prefix[:-1]:
                continue
            anchor = shared.acquire()
            if anchor is None:
                break
            try:
                relative = real[len(prefix) :] or "."
                if flags & os.O_DIRECTORY:  # every write and listing comes this way
                    _require_current(anchor, prefix)
                if self._openat2:
                    fd = opener_beneath(flags)(anchor, relative.encode(_ENCODING, "surrogateescape"))
                    if fd >= 0:
                        return fd
                    if fd == -errno.ENOSYS:
                        self._openat2 = False
                    elif -fd not in _WORTH_DESCENDING:
                        _require_current(anchor, prefix)
                        raise failure(-fd, real)
                return descend(anchor, relative, flags, real)
            finally:
                shared.release()
        raise ValueError("This Root is closed.")


def _require_current(anchor: int, path: str) -> None:
    """After a re-clone, say, we hold the old directory. Work there would be reported under the new one's name."""
    try:
        now = os.stat(path[:-1] or "/", follow_symlinks=False)
    except OSError:
        return
    if stat.S_ISDIR(now.st_mode) and not os.path.samestat(now, os.fstat(anchor)):
        raise OSError(errno.ESTALE, "The allowed directory was replaced after it was opened; restart", path[:-1])


def descend(anchor: int, relative: str, flags: int, real: str) -> int:
    names = relative.split("/")
    assert ".." not in names
    current = anchor
    for index, name in enumerate(names, 1):
        parent = current
        try:
            current = open_name(parent, name, flags if index == len(names) else O_PATH | os.O_DIRECTORY)
        except OSError as error:
            raise failure(error.errno or errno.EIO, real) from None
        finally:
            if parent != anchor:
                os.close(parent)
    return current


def open_exactly(path: str) -> int:
    """An O_PATH descriptor for any real path, following no link. A link at the end is opened itself.

    This uses ambient authority: it is for paths that the policy itself names.
    """
    parent, name = os.path.split(path)
    with (
        closing(os.open("/", O_PATH)) as top,
        closing(descend(top, parent.lstrip("/") or ".", O_PATH | os.O_DIRECTORY, path)) as directory,
    ):
        return os.open(name or ".", O_PATH | os.O_NOFOLLOW, dir_fd=directory)
