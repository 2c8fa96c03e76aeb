"""What `safemcp run --mcp` adds to a run: files that the server cannot write, its scope, and the relay on its stdio."""

import dataclasses
import os
from collections.abc import Callable
from typing import TypeVar

from safemcp.core.errors import ConfinementError
from safemcp.core.policy.paths import within, within_any
from safemcp.core.policy.policy import Policy
from safemcp.core.sandbox.client import LauncherClient
from safemcp.core.sandbox.job import Job
from safemcp.core.scope import Scope
from safemcp.records.recorder import Recorder
from safemcp.wrap.authority import Authority
from safemcp.wrap.catalog import Catalog
from safemcp.wrap.pins import PinFile
from safemcp.wrap.relay import Relay

P = TypeVar("P", bound=Policy)

_LAST_WORDS_SECONDS = 10  # for a client to read what the server wrote before it ended


class Session:
    """Its methods are called in their order. Raises PolicyError if the pin file or the log cannot be used."""

    def __init__(
        self, program: str, principal: str, pin: str | None, audit_log: str | None, say: Callable[[str], None]
    ) -> None:
        self._say = say
        self._pins = PinFile(pin) if pin else None
        self._recorder = None
        self._sealed: list[str] = []
        if self._pins:
            with self._pins.changing():  # makes it, or finds out now that it is damaged
                self._sealed += [self._pins.spelling, self._pins.draft]
        if audit_log:
            self._sealed.append(path := os.path.abspath(os.path.expanduser(audit_log)))
            self._recorder = Recorder(os.path.basename(program), path).client(principal)

    def sealing(self, policy: P) -> P:
        return dataclasses.replace(policy, sealed=(*policy.sealed, *self._sealed))

    def scope(self, whole: Scope, launcher: LauncherClient) -> Scope:
        """The scope to start the server in."""
        for path in map(os.path.realpath, self._sealed):
            if within(path, launcher.home):
                reason = f"The server could change {path}: it is in its HOME."
                raise ConfinementError("unenforceable-rule", reason, "Name a file outside it.")
        writable = [grant.path for grant in whole.rules.grants if grant.writable]
        # A mount guards a file, and not the name under which the next version of it is written.
        if self._pins and not launcher.has_broker and within_any(self._pins.path, writable):
            reason = f"Without the write broker, the server could change {self._pins.path}: it is in a writable grant."
            raise ConfinementError("unenforceable-rule", reason, "Keep the pin file outside the grants.")
        self._authority = Authority(whole, self._recorder, launcher.narrow_hosts)
        return self._authority

    def start(self, start_server: Callable[[tuple[int, int, int]], Job]) -> Job:
        """Start the server on pipes, and relay between those and copies of our own stdin and stdout."""
        their_input, to_server = os.pipe()
        from_server, their_output = os.pipe()
        job = start_server((their_input, their_output, 2))
        os.close(their_input)
        os.close(their_output)
        catalog = Catalog(self._authority.rules.policy, self._pins, self._say)
        client = os.dup(0), os.dup(1)
        for fd in client:
            os.set_blocking(fd, True)
        self._relay = Relay(client, (from_server, to_server), catalog, self._authority, self._say, job.stop)
        return job

    def finish(self) -> bool:
        """Whether the relay worked to the end."""
        self._relay.finish(_LAST_WORDS_SECONDS)
        return not self._relay.failed
