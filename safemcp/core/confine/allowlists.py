"""The system calls that each kind of confined process may make, as data. Any call not named here gets ENOSYS.

The groups come first. The allowlists that are made of them stand side by side at the end.
"""

import os
from typing import NamedTuple

from safemcp.core.linux import constants as k
from safemcp.core.linux import seccomp
from safemcp.core.linux.seccomp import Arg, Rule

Rules = tuple[Rule, ...]


class Allowlist(NamedTuple):
    """`refuse` gives EPERM, and `notify` hands the call to the supervisor. They win over `allow`, in that order."""

    allow: Rules
    refuse: Rules = ()
    notify: Rules = ()

    def compile(self) -> bytes:
        return seccomp.build(self.allow, self.refuse, self.notify)


def calls(names: str, *args: Arg) -> Rules:
    """A rule for each name, all with the same conditions."""
    return tuple(Rule(name, args) for name in names.split())


def one_of(names: str, position: int, *values: int) -> Rules:
    """Rules that match when an int argument has one of these values."""
    return tuple(rule for value in values for rule in calls(names, Arg(position, value)))


def _has_bit(position: int, bit: int) -> Arg:
    return Arg(position, bit, bit)


def _opens(flags: int, mask: int) -> Rules:
    return calls("open", Arg(1, flags, mask)) + calls("openat", Arg(2, flags, mask))


def _internet(kind: int, protocol: int) -> Rules:
    """The protocol is named too, or Multipath TCP would pass, which Landlock does not judge."""
    return tuple(
        Rule("socket", (Arg(0, family), Arg(1, kind, k.SOCK_TYPE_MASK), Arg(2, given)))
        for family in (k.AF_INET, k.AF_INET6)
        for given in (0, protocol)
    )


def _connected_unix(name: str) -> Rules:
    return tuple(
        Rule(name, (Arg(0, k.AF_UNIX), Arg(1, kind, k.SOCK_TYPE_MASK))) for kind in (k.SOCK_STREAM, k.SOCK_SEQPACKET)
    )


def _socket_option(level: int, option: int) -> Rules:
    return calls("setsockopt", Arg(1, level), Arg(2, option))


def _without(rules: Rules, unwanted: Rules) -> Rules:
    return tuple(rule for rule in rules if rule not in unwanted)


MEMORY = calls("""
    brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock mlockall munlockall membarrier
    memfd_create get_mempolicy pkey_alloc pkey_free pkey_mprotect map_shadow_stack mseal
""")

DESCRIPTORS = calls("""
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close close_range dup dup2 dup3
    pipe pipe2 fcntl flock fsync fdatasync sync_file_range ftruncate fallocate fadvise64 readahead
    sendfile copy_file_range splice tee getdents getdents64 fstat fstatfs fgetxattr flistxattr fchdir
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    eventfd eventfd2 signalfd signalfd4 timerfd_create timerfd_settime timerfd_gettime
    inotify_init inotify_init1 inotify_add_watch inotify_rm_watch
""")

# Landlock judges those of these that open or change something.
PATHS = calls("""
    open openat creat mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink symlinkat
    mknod mknodat stat lstat newfstatat statx statfs access faccessat faccessat2 readlink readlinkat
    getxattr lgetxattr listxattr llistxattr getcwd chdir umask
""")

PROCESS = calls("""
    exit exit_group wait4 waitid pidfd_open restart_syscall arch_prctl set_tid_address set_robust_list rseq
    futex futex_waitv futex_wait futex_wake futex_requeue sched_yield getcpu getrandom uname sysinfo times
    getpid getppid gettid getuid geteuid getgid getegid getresuid getresgid getgroups getpgrp getpgid getsid
    setsid setpgid getrlimit setrlimit getrusage getpriority sched_getaffinity sched_getparam sched_getscheduler
    sched_getattr sched_get_priority_min sched_get_priority_max sched_rr_get_interval
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack pause
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time alarm getitimer setitimer
    timer_create timer_settime timer_gettime timer_getoverrun timer_delete
""")

# A confined process may confine itself further.
TIGHTEN = calls("landlock_create_ruleset landlock_add_rule landlock_restrict_self seccomp capget capset")

PRCTL = one_of(
    "prctl",
    0,
    *(k.PR_SET_PDEATHSIG, k.PR_GET_PDEATHSIG, k.PR_GET_DUMPABLE, k.PR_SET_DUMPABLE, k.PR_SET_NAME, k.PR_GET_NAME),
    *(k.PR_GET_SECCOMP, k.PR_SET_SECCOMP, k.PR_CAPBSET_READ, k.PR_CAPBSET_DROP, k.PR_CAP_AMBIENT, k.PR_SET_VMA),
    *(k.PR_SET_TIMERSLACK, k.PR_GET_TIMERSLACK, k.PR_SET_CHILD_SUBREAPER, k.PR_GET_CHILD_SUBREAPER),
    *(k.PR_SET_NO_NEW_PRIVS, k.PR_GET_NO_NEW_PRIVS),
)

# clone3 keeps its flags in memory, out of a filter's sight. It stays ENOSYS, and libc falls back to clone.
_NEW_NAMESPACES = k.CLONE_NEWNS | k.CLONE_NEWCGROUP | k.CLONE_NEWUTS | k.CLONE_NEWIPC
_NEW_NAMESPACES |= k.CLONE_NEWUSER | k.CLONE_NEWPID | k.CLONE_NEWNET
FORK = calls("fork vfork") + calls("clone", Arg(0, 0, _NEW_NAMESPACES))

IOCTL = one_of(
    "ioctl",
    1,
    *(k.TCGETS, k.TCGETS2, k.TIOCGPGRP, k.TIOCOUTQ, k.TIOCGWINSZ),
    *(k.FIONREAD, k.FIONBIO, k.FIONCLEX, k.FIOCLEX, k.FICLONE, k.FICLONERANGE),
)

OPEN_SOCKETS = calls("""
    accept accept4 sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg shutdown
    getsockname getpeername getsockopt setsockopt
""")

# Not a datagram pair, which could address other sockets.
SOCKET_PAIRS = _connected_unix("socketpair")

BASE = MEMORY + DESCRIPTORS + PATHS + PROCESS + TIGHTEN + PRCTL + FORK + IOCTL + OPEN_SOCKETS + SOCKET_PAIRS

EXEC = calls("execve execveat")
_SIGNALS_BY_ID = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
SIGNALS = calls(_SIGNALS_BY_ID) + calls("pidfd_send_signal")

# The kernel signals a descriptor's owner. On a terminal, O_ASYNC makes the foreground process group the owner.
SIGNALS_BY_DESCRIPTOR = one_of("fcntl", 1, k.F_SETOWN, k.F_SETSIG, k.F_SETOWN_EX)
SIGNALS_BY_DESCRIPTOR += calls("fcntl", Arg(1, k.F_SETFL), _has_bit(2, k.O_ASYNC))

# Landlock does not judge changes of mode, owner, times or attributes. It did judge the opening of a descriptor.
_NO_PATH = Arg(1, 0, 2**64 - 1)
METADATA_BY_DESCRIPTOR = calls("fchmod fchown fsetxattr fremovexattr") + calls("utimensat", _NO_PATH)
METADATA_BY_PATH = calls("""
    chmod fchmodat fchmodat2 chown lchown fchownat utime utimes futimesat setxattr lsetxattr removexattr lremovexattr
""")
METADATA = calls("chmod fchmod fchmodat chown lchown fchown fchownat utimensat")
XATTRS = calls("setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr")

# These would be ENOSYS anyway; EPERM is the truer message.
PRIVILEGED = calls("pidfd_getfd unshare setns mount umount2 pivot_root chroot setgroups")

# The kernel keeps these to the command's own processes: see broker/debuggers.py.
TRACING = calls("ptrace process_vm_readv process_vm_writev")
BEGIN_TRACING = one_of("ptrace", 0, k.PTRACE_TRACEME, k.PTRACE_ATTACH, k.PTRACE_SEIZE)
FOR_DEBUGGERS = one_of("personality", 0, k.PER_LINUX, k.ADDR_NO_RANDOMIZE, k.PER_QUERY)
FOR_DEBUGGERS += one_of("prctl", 0, k.PR_SET_PTRACER)

# A writable mapping of 64 GiB or more, at a fixed place and with nothing set aside for it.
_FIXED_AND_UNRESERVED = Arg(3, k.MAP_FIXED | k.MAP_NORESERVE, k.MAP_FIXED | k.MAP_NORESERVE)
SHADOW_MEMORY = tuple(
    Rule("mmap", (_has_bit(1, 1 << bit), _has_bit(2, k.PROT_WRITE), _FIXED_AND_UNRESERVED)) for bit in range(36, 48)
)

# With no capabilities these can change nothing; make and posix_spawn use them all the same.
SET_IDS = calls("setuid setgid setreuid setregid setresuid setresgid setfsuid setfsgid")

# TCP Fast Open connects without connect(), or long after it.
FAST_OPEN = calls("sendto sendmmsg", _has_bit(3, k.MSG_FASTOPEN)) + calls("sendmsg", _has_bit(2, k.MSG_FASTOPEN))
FAST_OPEN += _socket_option(k.IPPROTO_TCP, k.TCP_FASTOPEN_CONNECT)

# Access mode 3 asks for neither reading nor writing, so Landlock has nothing to check.
ACCESS_MODE_3 = _opens(k.O_ACCMODE, k.O_ACCMODE)

# What empties a file unchecked before Landlock ABI 3. openat2 then stays ENOSYS, as its flags cannot be filtered.
UNCHECKED_TRUNCATION = calls("truncate") + _opens(k.O_RDONLY | k.O_TRUNC, k.O_ACCMODE | k.O_TRUNC)

# Terminal modes, sizes, sessions and new ptys. Never TIOCSTI, which types into the terminal.
TERMINAL = one_of(
    "ioctl",
    1,
    *(k.TCSETS, k.TCSETSW, k.TCSETSF, k.TCSETS2, k.TCSETSW2, k.TCSETSF2, k.TCSBRK, k.TCXONC, k.TCFLSH),
    *(k.TIOCSCTTY, k.TIOCNOTTY, k.TIOCSPGRP, k.TIOCGSID, k.TIOCSWINSZ, k.TIOCPKT, k.TIOCGPTN, k.TIOCSPTLCK),
)
PTY_PEER = one_of("ioctl", 1, k.TIOCGPTPEER)
INTERFACES = one_of("ioctl", 1, k.SIOCGIFNAME, k.SIOCGIFCONF, k.SIOCGIFFLAGS, k.SIOCGIFADDR, k.SIOCGIFINDEX)
INTERFACES += one_of("ioctl", 1, k.SIOCGIFBRDADDR, k.SIOCGIFNETMASK, k.SIOCGIFMTU, k.SIOCGIFHWADDR)

# Once ours is closed, a listener of the command's own could resume the calls that we trap.
LISTENING = calls("seccomp", _has_bit(1, seccomp.SECCOMP_FILTER_FLAG_NEW_LISTENER))

ANY_COMMAND = BASE + EXEC + SET_IDS + TERMINAL + INTERFACES + FOR_DEBUGGERS + calls("sync syncfs vmsplice shmdt")

TCP = _internet(k.SOCK_STREAM, k.IPPROTO_TCP)
UDP = _internet(k.SOCK_DGRAM, k.IPPROTO_UDP)
# With no capabilities this can only list interfaces and routes, which dev servers do.
ROUTING = calls("socket", Arg(0, k.AF_NETLINK), Arg(2, k.NETLINK_ROUTE))
SYSTEM_V = calls("shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl")

# The supervisor could not read the arguments of a process that is not dumpable.
UNDUMPABLE = calls("prctl", Arg(0, k.PR_SET_DUMPABLE), Arg(1, 0))

# In namespaces, these reach only the sandbox's own sockets and objects, and the command's own processes.
WITHIN_NAMESPACES = SYSTEM_V + calls("""
    connect bind listen prlimit64 setpriority sched_setaffinity sched_setparam sched_setscheduler sched_setattr
    ioprio_get ioprio_set
""")

# On the host's network, the broker stands in for a namespace: see broker/sockets/calls.py.
BROKERED_SOCKETS = UDP + calls("connect bind listen getsockname") + _socket_option(k.IPPROTO_IP, k.IP_RECVERR)
BROKERED_SOCKETS += _socket_option(k.IPPROTO_IPV6, k.IPV6_RECVERR) + _socket_option(k.IPPROTO_IPV6, k.IPV6_V6ONLY)
BROKERED_SOCKETS += calls("recvfrom", Arg(4, 0, differs=True))
SOURCE_ROUTING = _socket_option(k.IPPROTO_IP, k.IP_OPTIONS) + _socket_option(k.IPPROTO_IPV6, k.IPV6_RTHDR)
SOURCE_ROUTING += _socket_option(k.IPPROTO_IPV6, k.IPV6_2292PKTOPTIONS)


def on_self(pid: int) -> Rules:
    """Limits and scheduling, for the caller only."""
    rules = one_of("prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr", 0, 0, pid)
    return rules + tuple(Rule("setpriority", (Arg(0, k.PRIO_PROCESS), Arg(1, who))) for who in (0, pid))


def for_process(landlock: frozenset[str], *, pid: int, writes: bool, openat2: bool) -> Allowlist:
    """For `confine`: no network and no programs. `landlock` are the features in force."""
    allow = BASE + on_self(pid)
    refuse = EXEC + calls("socket connect bind listen") + METADATA_BY_PATH + FAST_OPEN + ACCESS_MODE_3
    refuse += PRIVILEGED + TRACING + _without(SET_IDS, calls("setfsuid setfsgid"))

    if writes:
        allow += METADATA_BY_DESCRIPTOR
    else:
        refuse += tuple(Rule(rule.name) for rule in METADATA_BY_DESCRIPTOR)

    if landlock and "truncate" not in landlock:
        refuse += UNCHECKED_TRUNCATION
    else:
        allow += calls("truncate openat2" if openat2 else "truncate")

    if "signals" in landlock:
        allow += SIGNALS
    else:
        allow += one_of(_SIGNALS_BY_ID, 0, pid)
        refuse += calls("pidfd_send_signal") + SIGNALS_BY_DESCRIPTOR
    return Allowlist(allow, refuse)


def with_brokered_sockets(base: Allowlist) -> Allowlist:
    """For a confined process that has a supervisor."""
    allow = base.allow + TCP + ROUTING + _connected_unix("socket")
    refuse = _without(base.refuse, calls("socket connect bind listen")) + SOURCE_ROUTING + LISTENING
    return Allowlist(allow, refuse, BROKERED_SOCKETS)


def for_proxy(landlock: frozenset[str], *, pid: int) -> Allowlist:
    """A process that writes nothing, and may connect."""
    base = for_process(landlock, pid=pid, writes=False, openat2=False)
    outgoing = calls("socket connect bind")  # getaddrinfo binds a netlink socket
    return Allowlist(base.allow + outgoing, _without(base.refuse, outgoing))


def for_command_in_namespaces(*, can_trap: bool) -> Allowlist:
    """It has the sandbox's network and IPC and its own processes. All that it may not change is mounted read-only."""
    allow = ANY_COMMAND + WITHIN_NAMESPACES + SIGNALS + PTY_PEER + TRACING
    allow += METADATA + XATTRS + calls("utime utimes futimesat fchmodat2 truncate openat2")
    allow += TCP + UDP + ROUTING + one_of("socket socketpair", 0, k.AF_UNIX)  # not vsock, which ignores namespaces
    notify = calls("connect bind") + UNDUMPABLE + SHADOW_MEMORY if can_trap else ()
    return Allowlist(allow, PRIVILEGED + ACCESS_MODE_3, notify)


def for_command_in_guest() -> Allowlist:
    """The same inside a microVM, where only its connections are trapped."""
    return for_command_in_namespaces(can_trap=False)._replace(notify=calls("connect"))


def for_monitor(landlock: frozenset[str], *, pid: int, kvm: bool) -> Allowlist:
    """A microVM's monitor: a process that writes nothing and has no network, and that is yet to be executed."""
    base = for_process(landlock, pid=pid, writes=False, openat2=False)
    allow = base.allow + EXEC
    if kvm:
        allow += calls("ioctl", Arg(1, k.KVMIO << 8, 0xFF00))
    return Allowlist(allow, _without(base.refuse, EXEC))


def for_command_on_host(landlock: frozenset[str], *, can_trap: bool, may_trace: bool) -> Allowlist:
    """It shares the host's network and processes, so what Landlock cannot judge is refused or goes to the broker."""
    allow = ANY_COMMAND + on_self(0)
    refuse = PRIVILEGED + ACCESS_MODE_3 + FAST_OPEN + SOURCE_ROUTING + LISTENING
    notify = METADATA + XATTRS + PTY_PEER + SYSTEM_V

    if can_trap:
        allow += TCP + ROUTING + _connected_unix("socket")
        notify += BROKERED_SOCKETS + UNDUMPABLE + SHADOW_MEMORY + BEGIN_TRACING
    else:
        refuse += calls("socket connect bind listen")

    if may_trace:
        allow += TRACING
    else:
        refuse += _without(TRACING, calls("ptrace") if can_trap else ())

    if landlock and "truncate" not in landlock:
        refuse += UNCHECKED_TRUNCATION
    else:
        allow += calls("truncate openat2")

    if "signals" in landlock:
        allow += SIGNALS
    else:
        notify += calls(_SIGNALS_BY_ID)
        refuse += SIGNALS_BY_DESCRIPTOR
    return Allowlist(allow, refuse, notify) if can_trap else Allowlist(allow, refuse + notify)


def for_broker(
    landlock: frozenset[str], *, reads: bool, index: bool, on_host: bool, staged_fd: int, stats: bool = False
) -> bytes:
    """What goes in front of either of the last two, to hand the broker every call that can change a file or a name.

    With `reads`, it gets every open, and with `index` at least those that look like git's of its index: they have no
    flag at all, which is rare. `on_host` adds those that look like `shm_open`'s, or a sanitizer's of /proc. `stats`
    adds each `stat` of a name.
    """
    # Programs fall back from these to calls that are trapped. The flags of openat2 are out of a filter's sight.
    absent = calls("openat2 utime utimes futimesat fchmodat2")
    refuse = ACCESS_MODE_3 + LISTENING
    if "truncate" not in landlock:
        refuse += _opens(k.O_RDONLY | k.O_TRUNC, k.O_ACCMODE | k.O_TRUNC)

    notify = (
        METADATA
        + XATTRS
        + calls("""
        creat truncate mkdir mkdirat mknod mknodat symlink symlinkat link linkat rename renameat renameat2
        unlink unlinkat rmdir
    """)
    )
    if reads:
        notify += _opens(0, k.O_PATH)
    else:
        notify += tuple(rule for bit in (k.O_WRONLY, k.O_RDWR, k.O_CREAT, k.O_TRUNC) for rule in _opens(bit, bit))
    if (index or on_host) and not reads:
        notify += _opens(k.O_RDONLY, k.INT_MASK & ~k.O_LARGEFILE)
    if on_host and not reads:
        notify += _opens(os.O_NOFOLLOW | os.O_CLOEXEC, k.INT_MASK) + _opens(os.O_DIRECTORY, k.INT_MASK)
    if stats:
        notify += calls("stat lstat")
        notify += calls("newfstatat", Arg(3, 0, k.AT_EMPTY_PATH)) + calls("statx", Arg(2, 0, k.AT_EMPTY_PATH))
    notify += one_of("close", 0, staged_fd)
    return seccomp.build_overlay(absent, refuse, notify)
