"""`Repo`: a repository, as one tool call sees it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from safemcp import AccessDenied, Call
from safemcp_git.boundary import hook_lookup
from safemcp_git.boundary.configuration import Settings
from safemcp_git.boundary.git import Git
from safemcp_git.boundary.interruption import Watch
from safemcp_git.boundary.options import Options
from safemcp_git.boundary.served import ServedRepository


def outside(path: str) -> AccessDenied:
    """The cause to give a refusal in the reference server's words, so that the log shows it as a denial."""
    return AccessDenied("outside", "path outside the repository", "Use a path inside it.", resource=path)


class Repo:
    """Paths are relative to `root`, and are `str` as `os.fsdecode` gives them."""

    def __init__(
        self,
        served: ServedRepository,
        call: Call,
        options: Options,
        *,
        writes: bool,
        granted: Sequence[ServedRepository] = (),
    ) -> None:
        self.served = served
        self.granted = granted  # all that the server serves, for the tools that involve a second repository
        self.root = served.layout.root
        self.git_dir = served.layout.git_dir
        self.call = call
        self.max_output = call.max_output
        self.options = options
        self.watch = Watch()
        self.notes: list[str] = []  # each follows the result's text, in a content block of its own
        self.left: dict[str, str | None] | None = None  # its position, if a tool has read that after its last change
        self.git = Git(served, call, options, writes=writes)

    def other(self, served: ServedRepository, *, writes: bool) -> "Repo":
        """Another repository, in the same call."""
        other = Repo(served, self.call, self.options, writes=writes, granted=self.granted)
        other.notes = self.notes
        return other

    async def settings(self) -> Settings:
        return await self.served.current_settings(self.call)

    async def config(self) -> Mapping[str, str]:
        """The user's and the repository's settings as written, with keys as `git config --list` spells them."""
        return (await self.settings()).values

    def has(self, name: str) -> bool:
        """Whether the git directory holds `name`, such as rebase-merge. A ref need not be a file: ask git."""
        return os.path.lexists(f"{self.git_dir}/{name}")

    def scratch(self, name: str) -> str:
        """A private path for git's plumbing in a writing tool. Writers take turns, so a fixed name will do."""
        writer = self.served.sandboxes.writer
        assert writer
        return f"{writer.environment['TMPDIR']}/{name}"

    def concealed(self, path: str) -> bool:
        """Whether the name is hidden or denied."""
        return self.served.conceals(self.call, path)

    def check(self, path: str, effect: str) -> None:
        """Raise AccessDenied if the rules refuse this. Only a refusal is recorded."""
        whole = os.path.normpath(f"{self.root}/{path}")
        try:
            self.call.files.check(whole, effect)
        except AccessDenied:
            with suppress(OSError, ValueError):
                if os.path.realpath(whole) == whole:  # `require` follows links, and git does not
                    self.call.require(effect, whole)
            raise

    async def hooks(self, *events: str) -> list[hook_lookup.Hook]:
        settings = await self.settings()
        return [hook for event in events for hook in hook_lookup.for_event(self.served, settings, event)]
