"""The last steps before a command, which the runtimes share. If one fails, the command does not run."""

import os
import signal
import stat
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from safemcp.core.confine.restriction import lower_limit, restrict
from safemcp.core.fs.anchors import descend, open_exactly
from safemcp.core.linux import privileges
from safemcp.core.linux.files import close_all_but, closing
from safemcp.core.linux.landlock import (
    DEVICE,
    EXECUTE,
    MAKE_REG,
    READ,
    REMOVE_FILE,
    TRUNCATE,
    WRITE,
    WRITE_FILE,
    Ruleset,
)
from safemcp.core.linux.processes import become_subreaper
from safemcp.core.policy.paths import within
from safemcp.core.process.channel import Channel
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.helper import start_helper
from safemcp.core.process.messages import Execute, Failed, Order, Stdio, Trapping
from safemcp.core.sandbox.plan import Brokering, Confinement, Plan
from safemcp.core.sandbox.program import execute
from safemcp.core.sandbox.runtimes.interface import Prepared, View
from safemcp.core.sandbox.terminal import Terminal

_NOT_CONFINED = 125  # as a shell has it
_SPARE_TASKS = 256
_FOR_COMPANIONS = READ | WRITE_FILE | TRUNCATE | MAKE_REG | REMOVE_FILE  # see broker/companions.py

# Exec resets a handled signal, but not one that Python, or whoever started the server, ignores.
IGNORED = [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]

# Descriptors for the directories that a command may start in, by path.
Places = Mapping[str, int]


def open_places(confinement: Confinement, home: str) -> Places:
    """Before dropping privileges: once root has become a grant's owner, the directories above may be closed to it."""
    places = {path: open_exactly(path) for path, _ in confinement.shape.grants}
    with suppress(OSError):  # it matters only to a command that starts there
        places[home] = open_exactly(home)
    return places


def become_owner(plan: Plan) -> None:
    privileges.forbid_new_privileges()
    if plan.owner:
        uid, gid = plan.owner
        privileges.drop_capabilities(privileges.mask(["CAP_SETGID", "CAP_SETUID"]))
        os.setgroups([])
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)


def become_supervisor() -> None:
    privileges.set_dumpable(False)  # the command has our uid, and must not get at our descriptors
    become_subreaper()


def drop_privileges(plan: Plan) -> None:
    """Leave the supervisor the command's identity, and no more."""
    become_owner(plan)
    privileges.drop_capabilities()
    become_supervisor()


def confine_supervisor(confinement: Confinement, places: Places, view: View) -> None:
    """Bind the broker, so that a mistake of its own reaches nothing that the command's policy does not grant.

    The command's rules then nest inside these, which is what lets its supervisor read its memory.
    """
    plan, brokering = confinement.plan, confinement.shape.brokering
    if brokering is Brokering.NOTHING:
        return
    unrestricted = EXECUTE if brokering is Brokering.READS else EXECUTE | READ
    with Ruleset(view.landlock & {"files", "refer", "truncate"}, unrestricted=unrestricted) as ruleset:
        system = [(path, rights) for path, rights in view.system if rights & ~unrestricted]
        _allow_system(ruleset, [*system, *view.supervisor_only])
        for path in view.private:
            _allow_unless_link(ruleset, path, WRITE)
        for path in plan.programs:
            _allow_unless_link(ruleset, path, READ)
        for path, writable in confinement.shape.grants:
            ruleset.allow(places[path], WRITE if writable else READ)
        for directory in {os.path.dirname(grant.path) for grant in confinement.lone_files}:
            if directory in view.host_directories:
                ruleset.allow(view.host_directories[directory], _FOR_COMPANIONS)
            else:
                _allow_unless_link(ruleset, directory, _FOR_COMPANIONS)
        _allow_stdio(ruleset, confinement.stdio)
        restrict(ruleset, b"", capabilities=plan.capabilities)


def confine_thread(confinement: Confinement, places: Places, view: View, *, traps: bool) -> int | None:
    """Bind the thread that becomes the command. `traps` says that the runtime's own allowlist has some."""
    plan, shape = confinement.plan, confinement.shape
    brokered = shape.brokering is not Brokering.NOTHING
    program = plan.broker[shape.brokering] + plan.seccomp if brokered else plan.seccomp
    listen = brokered or (traps and plan.can_trap)
    if not view.landlock:
        return restrict(None, program, listen=listen)
    run = execute_right(plan)
    with Ruleset(view.landlock) as ruleset:
        _allow_system(ruleset, view.system)
        # With a broker, nothing in or above a writable grant is writable here. That is the floor under every call that
        # the broker resumes, and under the command if the broker dies.
        for path in view.private:
            _allow_unless_link(ruleset, path, (READ if brokered and shape.overlaps_writable(path) else WRITE) | run)
        for path, writable in shape.grants:
            ruleset.allow(places[path], (WRITE if writable and not brokered else READ) | run)
        for path in plan.programs:
            _allow_unless_link(ruleset, path, READ | EXECUTE)
        _allow_stdio(ruleset, confinement.stdio)
        return restrict(ruleset, program, capabilities=plan.capabilities, listen=listen)


def _allow_system(ruleset: Ruleset, system: Iterable[tuple[str, int]]) -> None:
    for path, rights in system:
        with suppress(FileNotFoundError, PermissionError):  # what cannot be reached needs no rule
            ruleset.allow(path, rights)


def execute_right(plan: Plan) -> int:
    """Whatever can be read can be executed, unless the policy lists the programs."""
    return 0 if plan.programs else EXECUTE


def _allow_unless_link(ruleset: Ruleset, path: str, rights: int) -> None:
    """The path may lie in a grant, where an earlier command could have put a link in its place."""
    with suppress(OSError), closing(open_exactly(path)) as fd:
        if not stat.S_ISLNK(os.fstat(fd).st_mode):
            ruleset.allow(fd, rights)


def _allow_stdio(ruleset: Ruleset, stdio: Iterable[int]) -> None:
    """So that /dev/stderr can be opened when it is a terminal or a file."""
    import fcntl  # Windows lacks it, and importing must work there

    for fd in stdio:
        status = os.fstat(fd)
        if os.isatty(fd) or (stat.S_ISREG(status.st_mode) and status.st_nlink):
            writes = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            with suppress(OSError):
                ruleset.allow(fd, DEVICE & ~READ if writes else READ)


def apply_limits(plan: Plan, other_tasks: int) -> None:
    """`other_tasks` are the user's that are not the command's, which the kernel counts too."""
    import resource  # Windows lacks it, and importing must work there

    limits = plan.policy.commands
    # Shared mappings escape this one in any case, so it only fails a mistake early. The census is what holds.
    lower_limit(resource.RLIMIT_DATA, limits.max_memory, for_good=not plan.can_trap)
    lower_limit(resource.RLIMIT_FSIZE, limits.max_file_size)
    lower_limit(resource.RLIMIT_CORE, 0)
    if limits.max_processes:
        # This only backs up the supervisor's count, against a fork bomb.
        lower_limit(resource.RLIMIT_NPROC, other_tasks + 2 * limits.max_processes + _SPARE_TASKS)


def change_directory(cwd: str, places: Places) -> None:
    top = max((path for path in places if within(cwd, path)), key=len)
    with closing(descend(places[top], cwd[len(top) + 1 :] or ".", os.O_PATH | os.O_DIRECTORY, cwd)) as directory:
        os.fchdir(directory)


class WaitingProcess(Prepared):
    """A child of the supervisor that confines itself, waits for its order, and then becomes the command."""

    kept_descriptors: Sequence[int] = ()  # for an `_execute` that does not exec

    def __init__(self, confinement: Confinement, places: Places, view: View, other_tasks: int = 0) -> None:
        self.view = view
        self._terminal = Terminal() if confinement.shape.tty else None
        self._confinement = confinement._replace(stdio=[self._terminal.device]) if self._terminal else confinement
        self._places = places
        self._other_tasks = other_tasks
        self.pid, self._channel = start_helper(self._become)

    @abstractmethod
    def _confine(self) -> int | None:
        """In the child. Returns the descriptor that brings its trapped calls, if it has any."""

    def start(self, order: Order, stdio: Stdio) -> None:
        if self._terminal:
            stdio = self._terminal.connect(stdio)
        with suppress(BrokenPipeError):  # it has failed already, and is about to say how
            self._channel.send(Execute(order, stdio))
        while report := self._channel.receive(Trapping, Failed):  # the channel closes on exec
            if isinstance(report, Failed):
                raise RuntimeError(report.reason)
            if isinstance(report, Trapping):
                self.traps = report.listener.fd

    def finish(self) -> None:
        if self._terminal:
            self._terminal.drain()

    def _become(self, supervisor: Channel) -> NoReturn:
        try:
            os.setsid()
            for number in IGNORED:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            if listener := self._confine():
                supervisor.send(Trapping(Descriptor(listener)))
            order = _take_order(supervisor)
            change_directory(order.cwd, self._places)
            close_all_but([supervisor.fileno(), *self.kept_descriptors])
            self._execute(order, supervisor)
        except BaseException as error:
            supervisor.send(Failed(f"confining the command failed: {error}"))
            os._exit(_NOT_CONFINED)

    def _execute(self, order: Order, supervisor: Channel) -> NoReturn:
        """The supervisor waits until its channel closes."""
        apply_limits(self._confinement.plan, self._other_tasks)
        execute(order)


def _take_order(supervisor: Channel) -> Order:
    """Wait for the command, and take on its stdio."""
    request = supervisor.receive(Execute)
    if request is None:
        os._exit(0)
    for number, given in enumerate(request.stdio):
        os.dup2(given.fd, number)
    if request.order.tty:
        os.login_tty(0)
    return request.order
