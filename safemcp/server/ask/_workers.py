"""One principal's workers. The newest has every approved grant and takes the calls; an earlier one keeps its jobs.

A job is known by two names in structured results. `handle` starts one, and a call with that `handle` among its
arguments goes to the same worker. When such a call gives an `exit_code`, the job has ended and has been read.
"""

import asyncio
import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from mcp.server.mcpserver.exceptions import ToolError

from safemcp.config.policy import Policy
from safemcp.core.policy.grants import Grant
from safemcp.core.text import printable
from safemcp.records.recorder import Recorder
from safemcp.server._call import Reporter
from safemcp.server._results import Result
from safemcp.server._setup import warn
from safemcp.server._spawner import Worker
from safemcp.server._tenants import Tenants
from safemcp.server._worker_messages import Request
from safemcp.server.ask._access import Access, identity, widened

_MAX_APPROVED = 100
_MAX_HANDLES = 10_000


class Workers:
    """Stands in for whichever worker a call belongs to."""

    def __init__(self, tenants: Tenants, principal: str, recorder: Recorder) -> None:
        self._tenants = tenants
        self._principal = principal
        self._recorder = recorder
        self._approved: list[Access] = []
        self._roots: dict[str, object] = {}  # each with its identity: one that was made again needs another worker
        self._changing = asyncio.Lock()
        self._owners: dict[str, Worker] = {}  # by handle
        self._unfinished: set[str] = set()
        self._in_flight: Counter[Worker] = Counter()
        self._earlier: list[Worker] = []
        self.current = self._spawn([])
        self._founder = self.current  # it holds what all of the commands share, so it is never retired
        self.listing: list[dict[str, Any]] = []

    @property
    def policy(self) -> Policy:
        """What is in force, apart from the changes that the server's `prepare` hook makes."""
        policy = self._tenants.policies[self._principal]
        roots = filter(os.path.isdir, self._roots)
        return widened(dataclasses.replace(policy, write=(*policy.write, *roots)), self._standing())

    def _standing(self) -> list[Access]:
        return [access for access in self._approved if access.stands]

    def _spawn(self, approved: Sequence[Access]) -> Worker:
        return self._tenants.spawn(self._principal, self._recorder.client(self._principal), approved, list(self._roots))

    async def ready(self) -> None:
        await self.current.ready.wait()
        self.listing = self.current.listing

    async def grant(self, access: Access, record: Callable[[], None]) -> None:
        """`record` is called just before it applies, and may raise to stop that. Raises ToolError."""
        if access.obstacle:
            raise ToolError(f"{printable(access.resource)}: {access.obstacle}")
        async with self._changing:
            if len(self._approved) >= _MAX_APPROVED:
                raise ToolError(f"{_MAX_APPROVED} grants are approved, which is the limit. Put some in the policy.")
            _require_standing(access)
            approved = [*self._standing(), access]
            worker = self._spawn(approved)
            try:
                await worker.ready.wait()
                if worker.failure:
                    raise ToolError(worker.failure)
                _require_standing(access)  # again, now that the worker has opened it
                record()
            except BaseException:
                worker.hang_up()
                raise
            self._replace(worker, approved)
            self.listing = worker.listing

    async def follow(self, roots: Sequence[Grant]) -> None:
        """Make the client's roots the grants. Jobs end with the roots that they ran under."""
        wanted: dict[str, object] = {root.spelling: identity(root.path) for root in roots}
        async with self._changing:
            if list(wanted.items()) != list(self._roots.items()):
                self._roots = wanted
                self._owners.clear()
                self._unfinished.clear()
                self._renew()

    def _renew(self) -> None:
        standing = self._standing()
        self._replace(self._spawn(standing), standing)

    def _replace(self, worker: Worker, approved: list[Access]) -> None:
        for lapsed in set(self._approved).difference(approved):
            warn(f"Warning: {printable(lapsed.resource)} is gone or was replaced, so its approval has lapsed.")
        self._approved = approved
        if self._founder.failure and not self._roots:
            self._founder = worker
        if self.current is not self._founder:
            self._earlier.append(self.current)
        self.current = worker
        self._retire_idle()

    def _retire_idle(self) -> None:
        for worker in list(self._earlier):
            has_jobs = any(self._owners[handle] is worker for handle in self._unfinished)
            if worker.failure or not (has_jobs or self._in_flight[worker]):
                self._earlier.remove(worker)
                worker.retire()

    async def run(self, request: Request, report: Reporter | None) -> Result:
        # A sandbox may refuse every command once one of its grants is gone.
        if self.current.failure or self._standing() != self._approved:
            self._renew()
        given = request.arguments.get("handle")
        handle = given if isinstance(given, str) else ""
        worker = self._owners.get(handle, self.current)
        if worker is not self._founder and worker not in self._earlier:
            worker = self.current  # which says that it has no such job, if the owner is gone
        self._in_flight[worker] += 1
        try:
            result = await worker.run(request, report)
            self._note_job(worker, handle, result.get("structuredContent"))
            return result
        finally:
            self._in_flight -= Counter([worker])
            self._retire_idle()

    def _note_job(self, worker: Worker, asked_about: str, data: object) -> None:
        if not isinstance(data, dict):
            return
        if isinstance(handle := data.get("handle"), str) and handle and handle not in self._owners:
            self._owners[handle] = worker
            self._unfinished.add(handle)
        if data.get("exit_code") is not None:
            self._unfinished.discard(asked_about)
        if len(self._owners) > _MAX_HANDLES:
            oldest = min(self._owners, key=lambda each: each in self._unfinished)  # a finished one, if there is any
            self._unfinished.discard(oldest)
            del self._owners[oldest]


def _require_standing(access: Access) -> None:
    if not access.stands:
        raise ToolError(
            f"{printable(access.resource)} is no longer what was shown: it was moved or replaced. Ask again."
        )
