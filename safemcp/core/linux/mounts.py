"""Namespaces and mounts. Mounts are made through descriptors, so that no path is looked up twice."""

import os
import signal
import struct
from collections.abc import Sequence

from safemcp.core.linux.constants import (
    AT_EMPTY_PATH,
    AT_RECURSIVE,
    CLONE_NEWIPC,
    CLONE_NEWNET,
    CLONE_NEWNS,
    CLONE_NEWPID,
    CLONE_NEWUSER,
)
from safemcp.core.linux.syscalls import syscall

# mount_setattr's MOUNT_ATTR_* have the same values as these four.
MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MNT_DETACH = 2
OPEN_TREE_CLONE = 1
MOVE_MOUNT_F_EMPTY_PATH = 0x04
MOVE_MOUNT_T_EMPTY_PATH = 0x40


def enter_user_namespace() -> None:
    """With mounts of its own. It has no ids until they are mapped."""
    syscall("unshare", CLONE_NEWUSER | CLONE_NEWNS)


def map_own_ids(uid: int, gid: int, *, as_root: bool = False) -> None:
    inner_uid, inner_gid = (0, 0) if as_root else (uid, gid)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{inner_uid} {uid} 1"), ("gid_map", f"{inner_gid} {gid} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def map_all_ids(pid: int) -> None:
    """As root, from outside: give a process's new user namespace every id that ours has."""
    for name in ("uid_map", "gid_map"):
        with open(f"/proc/self/{name}") as ours, open(f"/proc/{pid}/{name}", "w") as theirs:
            theirs.write("".join(f"{first} {first} {count}\n" for first, _, count in map(str.split, ours)))


def enter_network_and_ipc() -> None:
    """New ones, which this process's children share."""
    syscall("unshare", CLONE_NEWNET | CLONE_NEWIPC)


def open_shared_namespaces() -> list[int]:
    return [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("user", "net", "ipc")]


def join_shared_namespaces(namespaces: Sequence[int]) -> None:
    """Those that another process opened, with mounts of our own."""
    for fd in namespaces:
        syscall("setns", fd, 0)
    syscall("unshare", CLONE_NEWNS)


def fork_into_namespaces(*, network: bool = True) -> int:
    """Like fork, for a process with one thread. The child is process 1, with its own mounts, and perhaps network."""
    flags = CLONE_NEWNS | CLONE_NEWPID | (CLONE_NEWNET if network else 0)
    return syscall("clone", flags | signal.SIGCHLD, 0, 0, 0, 0)


def mount(kind: str, target: str, flags: int = MS_NOSUID | MS_NODEV, options: str = "") -> None:
    syscall("mount", kind.encode(), os.fsencode(target), kind.encode(), flags, options.encode())


def stop_propagation() -> None:
    syscall("mount", None, b"/", None, MS_REC | MS_PRIVATE, None)


def set_attributes(fd: int, attributes: int, *, recursive: bool = True) -> None:
    flags = AT_EMPTY_PATH | AT_RECURSIVE if recursive else AT_EMPTY_PATH
    request = struct.pack("=QQQQ", attributes, 0, 0, 0)  # to set, to clear, propagation, user namespace
    syscall("mount_setattr", fd, b"", flags, request, len(request))


def clone_tree(fd: int, attributes: int) -> int:
    """A detached copy of the mounts at and below `fd`."""
    tree = syscall("open_tree", fd, b"", OPEN_TREE_CLONE | os.O_CLOEXEC | AT_EMPTY_PATH | AT_RECURSIVE)
    if attributes:
        set_attributes(tree, attributes)
    return tree


def attach(tree: int, target: int) -> None:
    syscall("move_mount", tree, b"", target, b"", MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH)


def pivot(directory: str) -> None:
    os.chdir(directory)
    syscall("pivot_root", b".", b".")
    syscall("umount2", b".", MNT_DETACH)
    os.chdir("/")
