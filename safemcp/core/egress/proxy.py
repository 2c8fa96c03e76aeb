"""Starting the proxy's process. It is in the host's network, and listens on nothing: the sandbox hands it sockets."""

import functools
import os
import sys
from collections.abc import Callable, Sequence

from safemcp.core.egress.loan import Loan, read_pairs
from safemcp.core.errors import PolicyError
from safemcp.core.policy.hosts import Hosts
from safemcp.core.policy.upstream import Upstreams, find_upstreams
from safemcp.core.process.channel import Channel
from safemcp.core.process.helper import Helper, in_new_interpreter, start_helper
from safemcp.core.process.messages import Failed, Lent


def start_proxy(
    patterns: Sequence[str],
    upstream_proxy: str | None = None,
    *,
    loan: Loan | None = None,
    fork: Callable[[], int] | None = None,
) -> Helper:
    """It exits when its channel closes. With a `loan`, it first sends `Lent` or `Failed`.

    Without `upstream_proxy`, this process's proxy variables name the upstream.
    """
    upstreams = find_upstreams(upstream_proxy, os.environ, _warn_once) if patterns else None
    main = functools.partial(run_proxy, Hosts(patterns).patterns, upstreams=upstreams, loan=loan)
    return start_helper(in_new_interpreter(main), fork=fork)


def run_proxy(
    patterns: Sequence[str], channel: Channel, upstreams: Upstreams | None = None, loan: Loan | None = None
) -> None:
    """Make this process, which must have one thread, the proxy. It exits when the channel closes."""
    # Imported here, so that a process that only starts a proxy is spared the time and the memory.
    from safemcp.core.egress.restriction import restrict_self
    from safemcp.core.egress.service import Setup, serve_and_exit
    from safemcp.core.egress.tls import Authority
    from safemcp.core.egress.vault import Vault

    try:
        pairs = read_pairs(loan) if loan else {}
        authority = Authority(loan) if loan else None
    except PolicyError as error:
        channel.send(Failed(error.reason, error.remedy, error.code))
        return
    restrict_self()
    if authority:  # only now, so that no command starts while our memory can be read
        channel.send(Lent({name: pair.stand_in.decode() for name, pair in pairs.items()}, authority.certificate))
    vault = Vault(loan.places if loan else (), pairs)
    serve_and_exit(channel, Setup(Hosts(patterns), upstreams or Upstreams(), vault, authority))


@functools.cache
def _warn_once(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr, flush=True)
