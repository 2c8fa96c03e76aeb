"""Recorded calls and undos in this process, put together as a server does it."""

from contextlib import contextmanager

from safemcp import Policy
from safemcp.core.fs.anchors import Anchors
from safemcp.core.fs.resolver import Resolver
from safemcp.core.fs.root import ScopedRoot
from safemcp.core.scope import Decision, Scope
from safemcp.records.undo.history import History
from safemcp.records.undo.journal import Journal
from safemcp.records.undo.recording import Recording
from safemcp.records.undo.restore import undo


class Call:
    def __init__(self, recording, resolver):
        self.recording = recording
        self.resolver = resolver
        self.files = ScopedRoot(resolver)

    def announce(self, effect, *paths):
        """As the broker does for a command."""
        for path in paths:
            self.resolver.scope.note(Decision(effect, str(path), True, "test"))


class Calls:
    def __init__(self, *directories, **policy):
        self._scope = Scope.of(Policy(write=directories, **policy))
        self._resolver = Resolver(Anchors(self._scope.rules), self._scope)
        self.journal = Journal("default")
        self.journal.create()

    @contextmanager
    def call(self):
        recording = Recording(self.journal, self._resolver, "test")
        recording.hold()
        try:
            yield Call(recording, Resolver(self._resolver.anchors, self._scope.for_call(recording.hear)))
        finally:
            recording.end_call()

    def undo(self, id=None):
        with self.call() as call:
            return undo(call.recording, call.resolver, id)

    def listing(self):
        return History(self.journal, self._resolver).listing()

    def last(self):
        return next(self.journal.changes(), None)
