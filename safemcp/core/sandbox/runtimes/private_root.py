"""What a command sees, with namespaces.

The launcher builds a private root once. Each supervisor gets a copy of it, and adds the mounts for its own command.
A mount point cannot be renamed or removed from inside, so every directory above a guarded path is made one: otherwise
a command could move the parent aside and put its own in its place.
"""

import os
import pwd
import stat
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from safemcp.core.fs.anchors import open_exactly
from safemcp.core.linux import mounts
from safemcp.core.linux.files import closing
from safemcp.core.linux.mounts import MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY
from safemcp.core.policy.paths import ancestors, outermost, within, within_any
from safemcp.core.sandbox import ownership
from safemcp.core.sandbox.index import LONGEST_PATH, is_socket
from safemcp.core.sandbox.plan import DEVICES, Confinement, Plan, Shape, State
from safemcp.core.sandbox.toolchains import links_on

HOME = "/run/safemcp/home"
TEMP = "/run/safemcp/tmp"
RUNTIME_STATE = "/run/safemcp/runtime"  # an empty directory, for a runtime to mount something of its own on

_MASKS = "/run/safemcp/masks"
_RESOLVER = "/etc/resolv.conf"
_USERS = "/etc/passwd"
_READ = MS_RDONLY | MS_NOSUID | MS_NODEV
_WRITE = MS_NOSUID | MS_NODEV
_DEV_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/ptmx": "pts/ptmx",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}


def clone(path: str, attributes: int) -> int:
    with closing(open_exactly(path)) as source:
        return mounts.clone_tree(source, attributes)


def attach(tree: int, path: str) -> None:
    with closing(tree), closing(open_exactly(path)) as target:
        mounts.attach(tree, target)


def _attach_anew(tree: int, path: str) -> None:
    """Make the mount point first, if there is none."""
    if not os.path.lexists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if stat.S_ISDIR(os.fstat(tree).st_mode):
            os.mkdir(path)
        else:
            os.mknod(path)
    attach(tree, path)


def _freeze(path: str) -> None:
    with closing(open_exactly(path)) as fd:
        mounts.set_attributes(fd, MS_RDONLY, recursive=False)


def hold_directories(plan: Plan) -> dict[str, int]:
    """Before `build`: mounts that no path leads to, through which the broker reaches a lone file's companions."""
    return {path: clone(path, _WRITE) for path in {os.path.dirname(grant.path) for grant in plan.grants if grant.alone}}


def build(plan: Plan) -> None:
    """Move this process into a root that holds only what the plan shows."""
    mask = os.umask(0o022)
    mounts.stop_propagation()
    granted = [grant.path for grant in plan.grants]
    system = [path for path in outermost(map(os.path.realpath, plan.readable)) if not within_any(path, granted)]
    own_users = bool(plan.policy.commands.carry_settings) and _USERS in system
    if own_users:
        system.remove(_USERS)
    private = {"/tmp": f"{plan.state}/tmp", TEMP: f"{plan.state}/tmp", "/dev/shm": f"{plan.state}/shm", HOME: plan.home}
    private = {place: source for place, source in private.items() if not within_any(place, granted)}

    # For each place, where it comes from and how it is mounted. The host's /proc is here only because the kernel wants
    # to see one before it mounts another. It is always covered.
    sources = {"/proc": ("/proc", 0)}
    sources |= {place: (source, _WRITE) for place, source in private.items()}
    sources |= {path: (path, MS_RDONLY) for path in DEVICES if os.path.exists(path)}
    sources |= {path: (path, _READ) for path in system}
    sources |= {grant.path: (grant.path, _WRITE if grant.writable else _READ) for grant in plan.grants}
    trees = {place: clone(*sources[place]) for place in sorted(sources)}
    spellings = (*plan.readable, *(grant.spelling for grant in plan.grants))
    links = dict(link for path in spellings for link in links_on(path)) | _DEV_LINKS

    root = f"{plan.state}/root"
    frames = _Frames(root, private, sources)
    for place, tree in trees.items():
        frames.lead_to(place)
        _attach_anew(tree, root + place)
    for place, target in links.items():
        if not within_any(place, (*system, *granted, "/proc")):
            frames.lead_to(place)
            os.makedirs(os.path.dirname(root + place), exist_ok=True)
            os.symlink(target, root + place)
    for directory in ("/dev/pts", _MASKS, RUNTIME_STATE):
        os.makedirs(root + directory, exist_ok=True)
    os.mkdir(f"{root}{_MASKS}/directory", 0)
    os.mknod(f"{root}{_MASKS}/file", 0)
    if not within_any(_RESOLVER, (*system, *granted)) and not os.path.lexists(root + _RESOLVER):
        os.makedirs(os.path.dirname(root + _RESOLVER), exist_ok=True)
        os.mknod(root + _RESOLVER, 0o444)
    if own_users:
        write_users(root + _USERS, plan.owner[0] if plan.owner else os.getuid())
    frames.freeze()
    mounts.pivot(root)
    os.umask(mask)


def write_users(path: str, uid: int) -> None:
    """The JVM and ssh ask the password database for the home. Under gVisor a command's id is 0."""
    with open(_USERS, errors="surrogateescape") as file:
        users = [fields for line in file if len(fields := line.rstrip("\n").split(":")) == 7]
    if str(uid) not in (fields[2] for fields in users):
        name = "user"
        with suppress(KeyError):  # the host may get its users from a service that commands cannot ask
            name = pwd.getpwuid(uid).pw_name
        users.append([name, "x", str(uid), str(uid), "", HOME, "/bin/sh"])
    with open(path, "w", errors="surrogateescape") as file:
        for name, _, number, group, comment, home, shell in users:
            print(
                name,
                "x",
                number,
                group,
                comment,
                HOME if number in (str(uid), "0") else home,
                shell,
                sep=":",
                file=file,
            )


class _Frames:
    """The directories that only lead to what is shown. They end up read-only, also inside a private directory."""

    def __init__(self, root: str, private: Collection[str], shown: Collection[str]) -> None:
        self._root = root
        self._private = private
        self._shown = shown
        self._mounted: list[str] = []
        self._mount(root)

    def _mount(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)
        mounts.mount("tmpfs", path, options="mode=755")
        self._mounted.append(path)

    def lead_to(self, place: str) -> None:
        for top in self._private:
            if place.startswith(f"{top}/"):
                first = f"{top}/{place.removeprefix(top).split('/')[1]}"
                if first != place and first not in self._shown and not os.path.ismount(self._root + first):
                    self._mount(self._root + first)

    def freeze(self) -> None:
        for path in self._mounted:
            _freeze(path)


def finish(confinement: Confinement) -> None:
    """In a supervisor's new namespaces: finish the root for one command."""
    plan, shape = confinement.plan, confinement.shape
    mounts.mount("proc", "/proc", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC)
    mounts.mount("devpts", "/dev/pts", MS_NOSUID | MS_NOEXEC, "newinstance,ptmxmode=666,mode=620")
    if set(shape.grants) != {(grant.path, grant.writable) for grant in plan.grants}:
        _narrow(plan, shape)
    marks = {path: state for path, state in confinement.marks.items() if not _is_open_socket(confinement, path)}
    _guard(shape, marks)


def _is_open_socket(confinement: Confinement, path: str) -> bool:
    """Every socket is marked, also one that a command made or that is granted by its path."""
    if not is_socket(path) or confinement.rules.refusal(path, "read"):
        return False
    with suppress(OSError), confinement.ledger.alone(), closing(open_exactly(path)) as fd:
        return path in dict(confinement.shape.grants) or ownership.is_own_socket_file(confinement.ledger, fd)
    return False


def set_name_server(address: str) -> None:
    """After `finish`."""
    mounts.mount("tmpfs", RUNTIME_STATE, options="mode=755")
    with open(f"{RUNTIME_STATE}/resolv.conf", "w") as file:
        os.fchmod(file.fileno(), 0o444)
        file.write(f"nameserver {address}\nsearch .\n")
    _freeze(RUNTIME_STATE)
    with suppress(FileNotFoundError):  # /etc is granted, and the host has none
        attach(clone(file.name, _READ), _RESOLVER)


def _narrow(plan: Plan, shape: Shape) -> None:
    """Cover the policy's grants, and show the command's own on top."""
    trees = {path: clone(path, _WRITE if writable else _READ) for path, writable in sorted(shape.grants)}
    covers = [top for top in outermost(grant.path for grant in plan.grants) if top not in trees]
    for top in covers:
        if os.path.isdir(top):
            mounts.mount("tmpfs", top, options="mode=755")
        else:
            _mask(top)
    for path, tree in trees.items():
        _attach_anew(tree, path)
    for top in covers:
        _freeze(top)


def _mask(path: str) -> None:
    kind = "directory" if stat.S_ISDIR(os.lstat(path).st_mode) else "file"
    attach(clone(f"{_MASKS}/{kind}", _READ), path)


def _pin(top: str, directories: Sequence[str]) -> None:
    """Make them mount points under a clean copy of the grant: a rename across a visible one would give EXDEV."""
    if directories:
        clean = clone(top, 0)
        for path in sorted(directories, reverse=True):
            with suppress(FileNotFoundError):
                _mask(path)
        attach(clean, top)


def _wanted(shown: Sequence[str], marks: Mapping[str, State]) -> dict[str, State]:
    """The marks that concern these grants."""
    wanted = {path: state for path, state in marks.items() if within_any(path, shown)}
    for top in shown:  # a narrowed grant may start inside a guarded directory
        if above := [path for path in marks if within(top, path)]:
            wanted[top] = marks[max(above, key=len)]
    for path, state in list(wanted.items()):
        # The host reads `.envrc` through its link, so what that points to is guarded with it.
        if state is not State.OPEN and os.path.islink(path):
            with suppress(OSError):  # a link that leads nowhere must not stop every command
                target = os.path.realpath(path, strict=True)
                inside = any(within(target, top) and target != top for top in shown)
                if inside and len(os.fsencode(target)) <= LONGEST_PATH:
                    wanted[target] = max(state, wanted.get(target, state))
    return wanted


def _guard(shape: Shape, marks: Mapping[str, State]) -> None:
    shown = [path for path, _ in shape.grants]
    wanted = _wanted(shown, marks)
    above_any = {parent for path in (*wanted, *shown) for parent in ancestors(path)}
    for top in outermost(shape.writable):
        _pin(top, [path for path in above_any if within(path, top) and path != top])
    # An opening inside a read-only directory is copied while it is still writable.
    openings = {}
    for path, state in wanted.items():
        if state is State.OPEN:
            with suppress(FileNotFoundError):
                openings[path] = clone(path, 0)
    masked: set[str] = set()
    for path, state in sorted(wanted.items()):
        if not masked.isdisjoint(ancestors(path)):
            continue
        with suppress(FileNotFoundError):  # gone since it was indexed: there is nothing left to guard
            if state is State.MASKED:
                _mask(path)
                masked.add(path)
            elif state is State.READ_ONLY:
                attach(clone(path, _READ), path)
            elif path in openings:
                attach(openings[path], path)
