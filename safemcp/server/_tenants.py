"""Starting the workers that run each principal's tools, for a process that runs none itself."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence

from safemcp.config.policy import Policy
from safemcp.core.errors import PolicyError
from safemcp.core.process.channel import Channel
from safemcp.core.sandbox.commons import Commons
from safemcp.core.scope import Scope
from safemcp.records.messages import RecorderClient
from safemcp.server._runner import ToolRunner, distrust_writable_modules
from safemcp.server._setup import Setup
from safemcp.server._spawner import Spawner, Worker
from safemcp.server._worker import work
from safemcp.server.ask._access import Access, widened


def _directories(policy: Policy) -> list[str]:
    return [os.path.realpath(path) for path in (*policy.read, *policy.write)]


class Tenants:
    """Make it before confining, and before opening what no worker may hold. None gets the descriptors in `withhold`.

    Attributes:
        policies: By principal.
        directories: The real paths of each principal's grants, as they were at the start.
    """

    def __init__(self, setup: Setup, policies: Mapping[str, Policy], withhold: Iterable[int] = ()) -> None:
        self._setup = setup
        self.policies = policies
        self.directories = {name: _directories(own) for name, own in policies.items()}
        for own in policies.values():  # what one principal writes must not be imported by any process
            distrust_writable_modules(Scope.of(own))
        self._commons = {name: Commons() for name, own in policies.items() if own.ask}
        self._spawner = Spawner(self._work, withhold)
        for commons in self._commons.values():
            commons.close()

    def spawn(
        self, name: str, recorder: RecorderClient, approved: Sequence[Access] = (), roots: Sequence[str] = ()
    ) -> Worker:
        """`roots` are the client's, if those are the grants."""
        return self._spawner.spawn([name, json.dumps(approved), *roots], recorder)

    def _work(self, subject: tuple[str, ...], calls: Channel, questions: Channel) -> None:
        name, approved, *roots = subject
        for owner in list(self._commons):
            if owner != name or roots:  # each set of roots has a sandbox of its own
                self._commons.pop(owner).close()

        def confine(recorder: RecorderClient) -> ToolRunner:
            policy = self.policies[name]
            # A worker may start late. A link made meanwhile must not move its grants.
            if _directories(policy) != self.directories[name]:
                reason = "A granted directory now leads somewhere else than when the server started."
                raise PolicyError("grant-moved", reason, "The operator can put it back, or restart the server.")
            policy = dataclasses.replace(policy, write=(*policy.write, *roots))
            policy = self._setup.prepare(widened(policy, (Access(*each) for each in json.loads(approved))))
            return ToolRunner(self._setup, policy, recorder, principal=name, commons=self._commons.get(name))

        work(confine, calls, questions)
