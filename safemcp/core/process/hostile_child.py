"""Running code that may be hostile in a child, whose end depends on nothing that it does."""

import os
import select
import tempfile
from collections.abc import Callable

from safemcp.core.linux.processes import become_subreaper, pidfd_open
from safemcp.core.process import tree
from safemcp.core.process.channel import Channel
from safemcp.core.process.helper import start_helper
from safemcp.core.process.scratch import remove_scratch


def run_guarded(work: Callable[[], object], lifeline: Channel, *, grace: float, scratch: bool) -> None:
    """Run `work` in a child. This process stays unconfined, and kills it and all that it started.

    Args:
        lifeline: The time has come when this hangs up, or the child ends.
        grace: Seconds that the child then gets to end by itself.
        scratch: Give the child a temporary directory, and remove it. A Sandbox that is killed cannot remove its own.
    """
    become_subreaper()
    if scratch:
        tempfile.tempdir = os.path.realpath(tempfile.mkdtemp(prefix="safemcp-"))
        os.chmod(tempfile.tempdir, 0o711)

    def in_child(guard: Channel) -> None:
        guard.close()
        work()

    child = start_helper(in_child)
    poller = select.poll()
    poller.register(lifeline, select.POLLRDHUP)
    poller.register(pidfd_open(child.pid), select.POLLIN)
    poller.poll()
    poller.unregister(lifeline)
    poller.poll(grace * 1000)
    tree.kill_all()
    if scratch:
        remove_scratch(tempfile.gettempdir())
