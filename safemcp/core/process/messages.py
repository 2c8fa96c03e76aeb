"""Every message between the sandbox's processes and the proxy. core/README.md shows who those are."""

from dataclasses import dataclass

from safemcp.core.process.encoding import Descriptor, message


@message
class Ready:
    """The step that the other side is waiting for is done."""


@message
class Failed:
    """It cannot be done. The fields are those of the ConfinementError that the caller gets."""

    reason: str
    remedy: str = "See `safemcp doctor`, or start again."
    code: str = "sandbox-failed"


@message
class MapIds:
    """From the launcher to the keeper: give my new user namespace all of your ids."""


@message
class Founded:
    """From the first launcher of a sandbox to any later one: its private directories and its namespaces."""

    state: str
    namespaces: tuple[Descriptor, ...]


@dataclass(frozen=True)
class Order:
    """One command. The launcher holds its grants to the policy, and the proxy its hosts."""

    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    timeout: float
    grants: tuple[tuple[str, bool], ...]  # real paths, and whether each is writable
    hosts: tuple[str, ...]
    piped: bool  # whether its stdio are pipes, which need no Landlock rule
    announce: bool = False  # whether the caller is to be asked before each file is changed
    tty: bool = False


Stdio = tuple[Descriptor, Descriptor, Descriptor]


@message
class Run:
    """From the caller to the launcher, and on to a supervisor. `events` is a channel back to the caller."""

    order: Order
    stdio: Stdio
    events: Descriptor


@message
class Execute:
    """From a supervisor to the confined process that waits to become the command."""

    order: Order
    stdio: Stdio


@message
class Trapping:
    """From that process to its supervisor: its trapped calls arrive here."""

    listener: Descriptor


@message
class Finished:
    """From a supervisor to the launcher: nothing of the command is left."""

    can_run_another: bool


@message
class Lent:
    """From a proxy that has secrets, as it starts: a stand-in for each name, and its authority's certificate as PEM."""

    stand_ins: dict[str, str]
    authority: str


@message
class Serve:
    """To the proxy, from a supervisor or from a server that fetches.

    Attributes:
        stream: A connection, or with `listening`, a socket to accept them on.
        target: The address and port that the command asked for, to tunnel to. None speaks HTTP.
        hosts: Patterns that a request must match, as well as the proxy's own.
        events: Identifies the command, takes the reports if `report` asks for them, and is shut down when it ends.
        answer: With a target, a channel on which the command's `connect` waits for `Ready` or `NotConnected`.
        patient: Whether that may wait for as long as connecting takes. If not, a slow host gets `Ready` early.
    """

    stream: Descriptor
    listening: bool
    target: tuple[str, int] | None
    hosts: tuple[str, ...]
    events: Descriptor
    report: bool
    answer: Descriptor | None = None
    patient: bool = False


@message
class NotConnected:
    """From the proxy, on a `Serve`'s answer channel. `code` is the errno for the command's `connect`."""

    code: int


@message
class AnswerNames:
    """To the proxy: DNS questions arrive on `stream`, which is a bound UDP socket or one end of a SEQPACKET pair.

    `hosts` and `events` are as for `Serve`.
    """

    stream: Descriptor
    hosts: tuple[str, ...]
    events: Descriptor


@message
class Relay:
    """To the proxy, from the launcher: a connection to a published port, and one to the command that listens there."""

    outside: Descriptor
    inside: Descriptor


@message
class Narrow:
    """To the proxy, from the caller: until the next of these, every command must match `hosts` too.

    `Ready` comes on the channel `answer` once the connections that do not match have been closed.
    """

    hosts: tuple[str, ...]
    answer: Descriptor


# On a command's events channel, from the caller.


@message
class Signal:
    number: int


@message
class Stop:
    pass


# On a command's events channel, to the caller.


@message
class Denied:
    """`times` counts the refusals of this target since the last such message. With an `effect`, it is recorded."""

    kind: str
    target: str
    message: str
    rule: str = ""
    remedy: str = ""
    effect: str = ""
    times: int = 1


@message
class Asking:
    """The proxy connects, and the broker changes a file, only once it gets `Ready` on the channel `answer`."""

    effect: str
    resource: str
    answer: Descriptor


@message
class Exited:
    code: int
    timed_out: bool


@message
class Ended:
    """The last word about a command, apart from the proxy's. `denials` are the guarded paths that changed."""

    denials: tuple[Denied, ...] = ()
