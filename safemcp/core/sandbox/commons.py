"""What a sandbox's commands have in common, so that a launcher with a wider policy can be started beside the first.

A launcher never changes its policy. The first one that is made with a `Commons` founds the private directories and the
namespaces, publishes the ports, and cleans up. Later ones join those, so old and new commands can still talk.
"""

import select
from typing import Self

from safemcp.core.process.channel import Channel
from safemcp.core.process.messages import Founded
from safemcp.core.sandbox.ledger import Ledger


class Commons:
    """Forked processes share it. It gives power over the sandbox, so one that will run tools must `close` it first."""

    def __init__(self, descriptors: tuple[int, int, int] | None = None) -> None:
        """`descriptors` are another process's."""
        if descriptors:
            self.ledger = Ledger(descriptors[0])
            self._slot, self._box = Channel(descriptors[1]), Channel(descriptors[2])
        else:
            self.ledger = Ledger()
            self._slot, self._box = Channel.pair()  # the founder's message waits in here, with its namespaces

    @property
    def descriptors(self) -> tuple[int, int, int]:
        return self.ledger.fd, self._slot.fileno(), self._box.fileno()

    def found(self, founded: Founded) -> None:
        self._slot.send(founded)

    def look_up(self) -> Founded | None:
        """None if there is no founder. The caller must close the namespaces."""
        with self.ledger.alone():
            if founded := self.take():
                self.found(founded)
        return founded

    def take(self) -> Founded | None:
        """The same, but the next launcher will be a founder."""
        poller = select.poll()
        poller.register(self._box, select.POLLIN)
        return self._box.receive(Founded) if poller.poll(0) else None

    def keep_only_ledger(self) -> None:
        self._slot.close()
        self._box.close()

    def close(self) -> None:
        self.keep_only_ledger()
        self.ledger.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
