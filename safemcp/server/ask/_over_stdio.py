"""Serving one client on stdio, with --ask. As over HTTP, this process runs no tool."""

from contextlib import closing

from safemcp.config.policy import Policy
from safemcp.core.confine.this_process import confine
from safemcp.core.errors import ConfinementError
from safemcp.core.policy.grants import Grant
from safemcp.core.policy.principals import DEFAULT_PRINCIPAL
from safemcp.records.recorder import Recorder
from safemcp.server._dispatch import Service
from safemcp.server._serve_stdio import listing_for_any_roots, roots_decide, run_on
from safemcp.server._setup import Setup, warn
from safemcp.server._stdio_transport import Stdio, claim_stdio
from safemcp.server._tenants import Tenants
from safemcp.server._worker import Executor
from safemcp.server.ask._asking import Asking, Desk


class AskingOverStdio:
    """Making one confines this process."""

    def __init__(self, setup: Setup, policy: Policy, principal: str | None, *, client_roots: bool) -> None:
        self._setup, self._principal = setup, principal or DEFAULT_PRINCIPAL
        client_roots &= not policy.principals
        self._policy = policy = policy.for_principal(principal)
        self._roots_decide = client_roots and roots_decide(setup, policy)
        self._pipes = claim_stdio()
        self._desk = Desk()
        self._tenants = Tenants(setup, {self._principal: policy}, self._pipes)
        self._recorder = Recorder(setup.name, setup.audit_log)
        for line in confine(Policy(write=[self._desk.directory], without=policy.without)).warnings:
            warn(f"Warning: {line}")

    async def serve(self) -> None:
        setup, policy, principal = self._setup, self._policy, self._principal
        asking = Asking(setup, self._desk, self._tenants, principal, self._recorder)
        workers = asking.workers
        await workers.ready()
        if workers.current.failure and not self._roots_decide:
            reason, _, remedy = workers.current.failure.partition("\n")
            raise ConfinementError("worker-failed", reason, remedy)

        def listing() -> list[dict[str, object]]:
            return listing_for_any_roots(setup, policy, workers.listing) if self._roots_decide else workers.listing

        async def choose(roots: tuple[Grant, ...] | None) -> Executor:
            await stdio.drained()
            if self._roots_decide and roots is not None:
                await workers.follow(roots)
            return workers

        service = Service(setup, policy, principal, self._recorder.client(principal), listing, choose, asking)
        with closing(Stdio(*self._pipes, setup.limits)) as stdio:
            await run_on(stdio, service)
