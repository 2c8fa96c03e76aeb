"""The guest's mounts: those that commands share, and those of one command."""

import os
import stat
from collections.abc import Sequence

from safemcp.core.linux import mounts
from safemcp.core.linux.files import closing
from safemcp.core.linux.mounts import MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY
from safemcp.core.sandbox.runtimes.microvm.protocol import RESOLVER, STAGING, TEMP

_DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
_DEV_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
_KERNELS_OWN = MS_NOSUID | MS_NODEV | MS_NOEXEC
# Nothing is cached but mapped pages, so a command sees the host's changes at once. A lock is asked for each second.
_FILES = "trans=fd,rfdno={0},wfdno={0},version=9p2000.L,access=any,cache=mmap,msize=131072,locktimeout=1"


def _clone(path: str) -> int:
    with closing(os.open(path, os.O_PATH | os.O_NOFOLLOW)) as source:
        return mounts.clone_tree(source, 0)


def _attach(tree: int, path: str) -> None:
    """Make the mount point first, if there is none."""
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if stat.S_ISDIR(os.fstat(tree).st_mode):
            os.mkdir(path)
        else:
            os.mknod(path)
    with closing(tree), closing(os.open(path, os.O_PATH)) as target:
        mounts.attach(tree, target)


def _shown_in(directory: str) -> dict[str, int]:
    """What the host shows there, which a mount is about to cover: the ways to grants and toolchains."""
    paths = [f"{directory}/{name}" for name in os.listdir(directory)] if os.path.isdir(directory) else []
    return {path: _clone(path) for path in paths if path != "/dev/shm"}


def build() -> None:
    """Once every module has been imported, since those lie where /proc is to be."""
    os.umask(0)
    mounts.mount("proc", "/proc", _KERNELS_OWN)
    mounts.mount("sysfs", "/sys", _KERNELS_OWN)
    shown = _shown_in("/tmp") | _shown_in("/dev") | _shown_in("/dev/shm")
    stores = {path: os.path.basename(path) for path in _shown_in(TEMP)}
    contents = {name: _read(path) for path, name in stores.items()}

    mounts.mount("tmpfs", TEMP, options="mode=1777")
    for name, content in contents.items():
        with open(os.open(f"{TEMP}/{name}", os.O_WRONLY | os.O_CREAT, 0o444), "wb") as file:
            file.write(content)
    if any(path.startswith("/tmp/") for path in shown):  # a program may want one of those names in its $TMPDIR
        mounts.mount("tmpfs", "/tmp", options="mode=1777")
    else:
        _attach(_clone(TEMP), "/tmp")
    mounts.mount("tmpfs", "/dev", MS_NOSUID, "mode=755")
    for name, number in _DEVICES.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR | 0o666, os.makedev(*number))
    for name, text in _DEV_LINKS.items():
        os.symlink(text, f"/dev/{name}")
    os.mkdir("/dev/pts")
    os.mkdir("/dev/shm")
    mounts.mount("tmpfs", "/dev/shm", options="mode=1777")
    for path, tree in shown.items():
        _attach(tree, path)
    _freeze("/dev")


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _freeze(path: str) -> None:
    with closing(os.open(path, os.O_PATH)) as fd:
        mounts.set_attributes(fd, MS_RDONLY, recursive=False)


def finish(files: int, places: Sequence[str], name_server: str) -> None:
    """In a leader's new namespaces. `files` is the stream to its bridge's file server."""
    mounts.mount("proc", "/proc", _KERNELS_OWN)
    mounts.mount("devpts", "/dev/pts", MS_NOSUID | MS_NOEXEC, "newinstance,ptmxmode=666,mode=620")
    mounts.mount("9p", STAGING, options=_FILES.format(files))
    trees = {place: _clone(f"{STAGING}/{position}") for position, place in enumerate(places)}
    covers = []
    for place, tree in trees.items():
        top = place
        while not os.path.exists(top):  # this command has only a part of a grant
            top = os.path.dirname(top)
        if top != place and not os.access(top, os.W_OK):
            mounts.mount("tmpfs", top, options="mode=755")
            covers.append(top)
        _attach(tree, place)
    for top in covers:
        _freeze(top)

    mounts.mount("tmpfs", STAGING, options="mode=755")
    with open(f"{STAGING}/resolv.conf", "w") as file:
        file.write(f"nameserver {name_server}\nsearch .\n")
    _freeze(STAGING)
    if os.path.exists(RESOLVER):
        _attach(_clone(file.name), RESOLVER)
