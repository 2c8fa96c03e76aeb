"""Wrapping and unwrapping a file's entries. Nothing is written until `Rewrite.save`."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from safemcp.audit.model._finding import Unreadable
from safemcp.audit.readers.clients._own_servers import server_named
from safemcp.audit.readers.clients._reader import with_line_split
from safemcp.core.policy.secrets import Secret
from safemcp.wrap.clients._config_file import ConfigFile
from safemcp.wrap.clients._edits import Edit, applied, unwrapping, wrapping
from safemcp.wrap.clients._proposal import Flag, propose
from safemcp.wrap.clients._record import Folder, Record
from safemcp.wrap.clients._server import Server, Skipped, servers_in

_NO_RECORD = "Its record is missing or unreadable, so its quotes may differ from the original's."
_NOT_CHECKED = "Its flags and variables are as the file has them. `safemcp audit` judges those."
_OTHER_PROGRAM = "it looks wrapped, but its command is not this safemcp. Unwrap it, and wrap again."


@dataclass
class Outcome:
    name: str
    verdict: str
    flags: list[Flag] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Rewrite:
    """Call `wrap` or `unwrap` once. Both raise Unreadable."""

    def __init__(self, file: ConfigFile) -> None:
        self.file = file
        self.text = file.text
        self.outcomes: list[Outcome] = []
        self.left_out: list[str] = []  # The names of the entries that `wrap` skipped.
        self._servers = list(servers_in(file.parse(file.text)))
        self._words = [server.words for server in self._servers]  # As they are to be.
        self._edits: list[Edit] = []
        self._records: dict[Folder, Record] = {}
        if not self._servers:
            raise Unreadable("it lists no MCP servers; name a client's configuration, and check its key")

    def wrap(self, safemcp: str, secrets: Sequence[Secret] = ()) -> None:
        for at, server in enumerate(self._servers):
            try:
                if not _wrapped(server):
                    self._words[at] = self._wrap(server, safemcp, secrets)
                elif _is_same_program(server.words[0], safemcp):
                    self.outcomes.append(Outcome(server.entry.name, "already wrapped", notes=[_NOT_CHECKED]))
                else:
                    raise Skipped(_OTHER_PROGRAM)
            except (Skipped, Unreadable) as why:
                self.outcomes.append(Outcome(server.entry.name, f"skipped: {why}"))
                self.left_out.append(server.entry.name)
        given = [flag for outcome in self.outcomes for flag in outcome.flags]
        given += [flag for server in self._servers if _wrapped(server) for flag in itertools.pairwise(server.words)]
        for secret in secrets:
            if ("--secret", str(secret)) not in given:
                remedy = "correct the name, or unwrap the entry first"
                raise Unreadable(f"no entry that can be wrapped has the variable {secret.name}; {remedy}")
        self._apply()

    def unwrap(self) -> None:
        for at, server in enumerate(self._servers):
            try:
                self._words[at] = self._unwrap(server)
            except Skipped as why:
                self.outcomes.append(Outcome(server.entry.name, f"skipped: {why}"))
        self._apply()

    def save(self) -> None:
        """Raises OSError and Unreadable."""
        for folder, record in self._records.items():
            folder.save(record)
        self.file.replace(self.text)

    def _wrap(self, written: Server, safemcp: str, secrets: Sequence[Secret]) -> list[str]:
        server = _split(written)
        folder = self._new_folder(server)
        proposal = propose(server, self.file.path, folder.home, secrets)
        flags = [("--pin", folder.pin), *proposal.flags]
        groups = [(safemcp,), ("run", "--mcp"), *flags, ("--",)]
        edits, self._records[folder] = wrapping(self.file.text, written.entry.node, groups, server.words)
        self._edits += edits
        self.outcomes.append(Outcome(server.entry.name, "wrapped", flags, proposal.notes))
        return [*(word for group in groups for word in group), *server.words]

    def _new_folder(self, server: Server) -> Folder:
        """The same each time, so that wrapping again keeps the pin, but never one that another entry has."""
        taken = {*self._records, *map(_wrapped, self._servers)}
        identity = [os.path.realpath(self.file.path), server.project]
        while (folder := Folder.named(server.entry.name, identity)) in taken:
            identity.append("again")
        return folder

    def _unwrap(self, server: Server) -> list[str]:
        folder = _wrapped(server)
        if not folder:
            raise Skipped("`safemcp wrap` did not write it.")
        count = server.words.index("--") + 1
        record = folder.load()
        self._edits += unwrapping(self.file.text, server.entry.node, count, record or Record())
        self.outcomes.append(Outcome(server.entry.name, "unwrapped", notes=[] if record else [_NO_RECORD]))
        return server.words[count:]

    def _apply(self) -> None:
        """Read the result back: a layout that the edits misjudge must not cost the person their file."""
        text = applied(self.file.text, self._edits)
        try:
            found = [server.words for server in servers_in(self.file.parse(text))]
        except Unreadable:
            found = []
        if list(map(" ".join, found)) != list(map(" ".join, self._words)):
            raise Unreadable("its layout cannot be edited safely, so nothing was written; reformat it and try again")
        self.text = text


def _split(server: Server) -> Server:
    """With a command that is a whole line, as Cursor allows, split into words."""
    if isinstance(server.entry.node["command"].value, list) or os.path.exists(server.entry.node["command"].text):
        return server
    return replace(server, entry=with_line_split(server.entry))


def _is_same_program(command: str, safemcp: str) -> bool:
    """A project can ship a program of that name, and an entry that looks like ours."""
    return os.path.isabs(command) and command.isprintable() and os.path.realpath(command) == os.path.realpath(safemcp)


def _wrapped(server: Server) -> Folder | None:
    """An entry is ours if its pin is, wherever it has since been moved and whatever it is now called."""
    words = server.words
    if "--" not in words[:-1] or server_named(words[0], words[1:]) != "run":
        return None
    flags = words[: words.index("--")]
    return Folder.of_pin(words[flags.index("--pin") + 1]) if "--pin" in flags else None
