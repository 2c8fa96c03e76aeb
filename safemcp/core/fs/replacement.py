"""Writing by replacement: fill a new file, sync it, then give it the name.

Readers, a kill and a full disk all see the old file or the new one, whole. The old inode is never written, since a
hard link may make it a file outside the grants too.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from safemcp.core.fs.anchors import failure, open_name
from safemcp.core.fs.locks import lock_directory
from safemcp.core.fs.regular_files import READ, require_regular
from safemcp.core.fs.resolver import DIRECTORY, Place
from safemcp.core.linux.constants import O_PATH
from safemcp.core.linux.files import rename_no_replace

_CHUNK = 8 << 20
_MOST_UNSYNCED = 64 << 20
_ANY_WRITE_BIT = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_LONGEST_BOM = 4
_ACL = "system.posix_acl_access"


class Changed(Exception):
    """Another process replaced or changed the file since it was opened."""


def temporary_name() -> str:
    return f".safemcp-{os.urandom(8).hex()}.tmp"


def sync_directory(directory: int) -> None:
    # A drop-box directory cannot be opened, and some filesystems cannot sync one. The change is made either way.
    with suppress(PermissionError):
        fd = os.open(".", DIRECTORY, dir_fd=directory)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(fd)


def adopt(fd: int, directory: int) -> None:
    """What root creates in someone's directory belongs to that someone, or they could not edit it."""
    if os.geteuid() == 0 and (parent := os.fstat(directory)).st_uid != 0:
        with suppress(OSError):
            os.fchown(fd, parent.st_uid, parent.st_gid)


def copy_metadata(source: int, target: int, *, owner: bool = True, set_id: bool = False) -> None:
    status = os.fstat(source)
    if owner:
        _copy_owner(status, target)
    mode = _mode_to_keep(status, os.fstat(target), owner=owner, set_id=set_id)
    _copy_attributes(source, target)
    try:
        os.fchmod(target, mode)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP):  # FAT and some network filesystems have no modes
            raise


def _copy_owner(source: os.stat_result, target: int) -> None:
    try:
        os.fchown(target, source.st_uid, source.st_gid)
    except OSError:
        # Only root can give a file away, but a member of the group can keep that.
        with suppress(OSError):
            os.fchown(target, -1, source.st_gid)


def _mode_to_keep(source: os.stat_result, target: os.stat_result, *, owner: bool, set_id: bool) -> int:
    mode = stat.S_IMODE(source.st_mode)
    if not set_id:
        # Setuid vouches for the old content. Kept, it would let a caller choose what runs as the file's owner.
        mode &= ~stat.S_ISUID
        if not owner:
            mode &= ~stat.S_ISGID
    # Set-id bits must not pass to another owner.
    if target.st_uid != source.st_uid:
        mode &= ~stat.S_ISUID
    if target.st_gid != source.st_gid:
        mode &= ~stat.S_ISGID
    return mode


def _copy_attributes(source: int, target: int) -> None:
    names: list[str] = []
    with suppress(OSError):
        names = os.listxattr(source)
        if _ACL not in names:
            os.removexattr(target, _ACL)  # inherited from the directory, and wider than what the file had
    # The ACL goes last: it can take away the write permission that setting the others needs.
    for name in sorted(names, key=lambda name: name == _ACL):
        try:
            # The kernel drops file capabilities on any write, too.
            if name != "security.capability":
                os.setxattr(target, name, os.getxattr(source, name))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise


def change_mode(place: Place, mode: int) -> None:
    """Follows no link, which `os.chmod` of a name cannot promise on Linux."""
    place.status()  # "file/" is ENOTDIR
    try:
        fd = open_name(place.directory, place.name, READ)
        handle: int | str = fd
    except PermissionError:
        fd = open_name(place.directory, place.name, O_PATH)
        handle = f"/proc/self/fd/{fd}"  # fchmod refuses an O_PATH descriptor
    try:
        status = os.fstat(fd)
        if not stat.S_ISDIR(status.st_mode):
            require_regular(status, place.path)
            if status.st_nlink > 1:
                raise OSError(errno.EMLINK, "The file has other hard links; rewrite it first", place.path)
        os.chmod(handle, mode)
    finally:
        os.close(fd)


def copy_data(source: int, target: int, checkpoint: Callable[[], None]) -> None:
    offset = synced = 0
    while sent := os.sendfile(target, source, offset, _CHUNK):
        offset += sent
        if offset - synced >= _MOST_UNSYNCED:
            # Neither the last sync nor the discarding of a draft can be cancelled, so leave little for either to do.
            os.fdatasync(target)
            os.posix_fadvise(target, 0, 0, os.POSIX_FADV_DONTNEED)
            synced = offset
        checkpoint()


class Draft:
    """A new file in `directory`. It has no name until it is complete, where the filesystem can do that."""

    def __init__(self, directory: int, mode: int) -> None:
        self._directory = directory
        self._name: str | None = None
        self.fd = -1
        with suppress(OSError):
            if os.path.isdir("/proc/self/fd"):
                self.fd = os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=directory)
        if self.fd < 0:
            self._name = temporary_name()
            self.fd = os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=directory)

    def publish(self, name: str, *, replace: bool) -> None:
        if replace:
            # A link cannot replace a name, so an unnamed file first needs a temporary one.
            if self._name is None:
                temporary = temporary_name()
                self._link(temporary, reported_as=name)
                self._name = temporary
            os.rename(self._name, name, src_dir_fd=self._directory, dst_dir_fd=self._directory)
        elif self._name is None:
            self._link(name, reported_as=name)
        else:
            rename_no_replace(self._directory, self._name, self._directory, name)
        self._name = None

    def _link(self, name: str, *, reported_as: str) -> None:
        try:
            os.link(f"/proc/self/fd/{self.fd}", name, dst_dir_fd=self._directory)
        except OSError as error:
            raise failure(error.errno or errno.EIO, reported_as) from None

    def close(self) -> None:
        if self._name:
            with suppress(OSError):
                os.unlink(self._name, dir_fd=self._directory)
        os.close(self.fd)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """Size and mode too, because two changes within one checkpoint of the clock can have the same ctime."""
    return status.st_ino, status.st_ctime_ns, status.st_size, status.st_mode


class Replacement:
    """The file now at `place`, as `old` (-1 if there is none), and the draft that will succeed it."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.old = -1
        self._before: os.stat_result | None = None
        self._draft: Draft | None = None
        try:
            self._open_old()
        except BaseException:
            self.close()
            raise

    def _open_old(self) -> None:
        place = self.place
        try:
            require_regular(self._unless_link(), place.path)
            try:
                self.old = open_name(place.directory, place.name, READ)
            except PermissionError:
                self.old = open_name(place.directory, place.name, O_PATH)  # write-only: its mode can still be kept
        except FileNotFoundError:
            return
        self._before = os.fstat(self.old)
        require_regular(self._before, place.path)
        # Replacing needs only the directory's permission, but whoever made the file read-only meant it.
        writable = os.access(place.name, os.W_OK, dir_fd=place.directory)
        if not writable or not self._before.st_mode & _ANY_WRITE_BIT:
            raise OSError(errno.EACCES, "Permission denied (the file is read-only)", place.path)

    def _unless_link(self) -> os.stat_result:
        status = os.stat(self.place.name, dir_fd=self.place.directory, follow_symlinks=False)
        if stat.S_ISLNK(status.st_mode):
            raise failure(errno.ELOOP, self.place.path)
        return status

    @property
    def fd(self) -> int:
        """Where to write the new content."""
        if self._draft is None:
            self._draft = Draft(self.place.directory, 0o666 if self.old < 0 else 0o600)
        return self._draft.fd

    def readable(self) -> int:
        """`old`, for a caller that needs its content."""
        if fcntl.fcntl(self.old, fcntl.F_GETFL) & O_PATH:
            raise failure(errno.EACCES, self.place.path)
        return self.old

    def keep_old(self, checkpoint: Callable[[], None]) -> bytes:
        """Start with the old content, to append to it. Returns its first bytes."""
        if self.old < 0:
            return b""
        copy_data(self.readable(), self.fd, checkpoint)
        return os.pread(self.old, _LONGEST_BOM, 0)

    def write(self, data: bytes) -> None:
        view = memoryview(data).cast("B")
        while view:
            view = view[os.write(self.fd, view) :]

    def commit(self, *, exclusive: bool = False, if_unchanged: bool = False) -> None:
        if self.old >= 0:
            copy_metadata(self.old, self.fd)
        else:
            adopt(self.fd, self.place.directory)
        os.fsync(self.fd)
        assert self._draft
        with lock_directory(self.place.directory):
            if if_unchanged and self._changed():
                raise Changed
            if if_unchanged and self.old < 0:
                # What is moved or copied to this name arrives without the lock.
                try:
                    self._draft.publish(self.place.name, replace=False)
                except FileExistsError:
                    raise Changed from None
            else:
                self._draft.publish(self.place.name, replace=not exclusive)
        sync_directory(self.place.directory)

    def _changed(self) -> bool:
        try:
            now = os.stat(self.place.name, dir_fd=self.place.directory, follow_symlinks=False)
        except FileNotFoundError:
            return self._before is not None
        # `old` is still open, so its inode number cannot have been reused.
        return self._before is None or _stamp(self._before) != _stamp(now)

    def close(self) -> None:
        if self._draft:
            self._draft.close()
        if self.old >= 0:
            os.close(self.old)
        self._draft = None
        self.old = -1
