"""Serving one client on stdio. Tools run in this process, unless the client's roots decide the grants."""

import dataclasses
import os
from contextlib import closing
from typing import Any

from mcp.server import NotificationOptions, ServerRequestContext
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import NotificationParams

from safemcp.config.policy import Policy
from safemcp.core.errors import PolicyError
from safemcp.core.policy.grants import Grant
from safemcp.core.policy.principals import DEFAULT_PRINCIPAL
from safemcp.core.process.channel import Channel
from safemcp.records.messages import RecorderClient
from safemcp.records.recorder import Recorder
from safemcp.server._dispatch import Service
from safemcp.server._roots import offers_roots
from safemcp.server._runner import ToolRunner, offered
from safemcp.server._setup import Setup, warn
from safemcp.server._spawner import Spawner, Worker, stop_workers
from safemcp.server._stdio_transport import Stdio, claim_stdio
from safemcp.server._stopping import stop_on_signal
from safemcp.server._worker import Executor, work


def roots_decide(setup: Setup, policy: Policy) -> bool:
    """For a server that lets them. Raises PolicyError."""
    if policy.read or policy.write:
        return False
    if setup.would_publish(policy):
        reason = "Ports cannot be published while the client's roots decide: each set of roots has its own sandbox."
        raise PolicyError("conflict", reason, "Name a directory, or drop --publish.")
    return True


def listing_for_any_roots(setup: Setup, policy: Policy, without_roots: list[dict[str, Any]]) -> list[dict[str, Any]]:
    described = {entry["name"]: entry for entry in without_roots}
    return [described.get(name) or tool.describe(None) for name, tool in offered(setup, policy, writable=True).items()]


async def run_on(stdio: Stdio, service: Service) -> None:
    """Until the client leaves."""
    stop_on_signal(stdio.stop)
    options = service.sdk.create_initialization_options(NotificationOptions(tools_changed=True))
    await service.sdk.run(stdio, stdio, options)
    await stop_workers()


class OverStdio:
    """Making one confines this process."""

    def __init__(self, setup: Setup, policy: Policy, principal: str | None, *, client_roots: bool) -> None:
        self._setup, self._principal = setup, principal or DEFAULT_PRINCIPAL
        client_roots &= not policy.principals
        self._policy = policy = policy.for_principal(principal)
        self._pipes = claim_stdio()

        def for_roots(directories: tuple[str, ...], calls: Channel, questions: Channel) -> None:
            def confine(recorder: RecorderClient) -> ToolRunner:
                own = setup.prepare(dataclasses.replace(policy, write=directories))
                return ToolRunner(setup, own, recorder, principal=self._principal)

            work(confine, calls, questions)

        by_roots = client_roots and roots_decide(setup, policy)
        self._spawner = Spawner(for_roots, self._pipes) if by_roots else None
        self._recorder = Recorder(setup.name, setup.audit_log)
        self._own_recorder = self._recorder.client(self._principal)
        self._needs_roots: PolicyError | None = None
        prepared = policy
        try:
            prepared = setup.prepare(policy)
        except PolicyError as error:
            if not by_roots:
                raise
            self._needs_roots = error
        self._has_grants = bool(prepared.read or prepared.write)
        self._runner = ToolRunner(setup, prepared, self._own_recorder, principal=self._principal)
        self._listing = self._runner.listing
        if by_roots:
            self._listing = listing_for_any_roots(setup, policy, self._listing)
        self._worker: tuple[object, Worker] | None = None
        self._offered_roots = False
        for line in self._runner.report.warnings:
            warn(f"Warning: {line}")

    async def serve(self) -> None:
        async def choose(roots: tuple[Grant, ...] | None) -> Executor:
            await stdio.drained()
            return self._runner if roots is None or self._spawner is None else self._for_roots(self._spawner, roots)

        async def initialized(context: ServerRequestContext[Any], params: object) -> None:
            self._offered_roots = offers_roots(context.session)
            self._exit_if_rootless()
            await service.roots.changed(context, params)

        service = Service(self._setup, self._policy, self._principal, self._own_recorder, lambda: self._listing, choose)
        service.sdk.add_notification_handler("notifications/initialized", NotificationParams, initialized)
        async with self._runner.serving():
            with closing(Stdio(*self._pipes, self._setup.limits)) as stdio:
                await run_on(stdio, service)
        self._exit_if_rootless()

    def _exit_if_rootless(self) -> None:
        if self._needs_roots and not self._offered_roots:
            warn(f"Error: {self._needs_roots}")
            os._exit(1)

    def _for_roots(self, spawner: Spawner, roots: tuple[Grant, ...]) -> Executor:
        # A root that was deleted and made again is another directory, and needs another worker.
        key = [(root, os.path.isdir(root.path) and os.stat(root.path).st_ino) for root in roots]
        if self._worker and (self._worker[0] != key or self._worker[1].failure):
            self._worker[1].retire()
            self._worker = None
        if roots:
            self._offered_roots = True
            if self._worker is None:
                directories = [root.spelling for root in roots]
                self._worker = key, spawner.spawn(directories, self._recorder.client(self._principal))
            return self._worker[1]
        if self._has_grants:
            return self._runner
        raise ToolError(
            str(self._needs_roots)
            if self._needs_roots
            else "Access denied - no directory is allowed: the server was started without one, and the client offers "
            "no root.\nName a directory on the server's command line, or open a folder in the client."
        )
