"""Waiting for another program's lock.

An editor's `git status` takes the index's lock at any moment, so looking first proves nothing. Git is run, and run
again if it met a lock. No lock of another program is ever removed.
"""

import asyncio
import os
import random
import re
import time

from safemcp import CommandResult
from safemcp_git.boundary.discovery import Layout
from safemcp_git.boundary.interruption import Interrupted, messages

WAIT = 5  # seconds
# Git can wait for these locks itself, which is safe in the middle of a command too. For the index's it cannot.
SETTINGS = dict.fromkeys(
    ("core.filesreflocktimeout", "core.packedrefstimeout", "core.configlocktimeout", "reftable.locktimeout"),
    str(WAIT * 1000),
)
_HELD = re.compile(
    rb"^(?:error|fatal): .*?(?:[Uu]nable to create '(.*\.lock)'|could not lock config file (.*)): File exists", re.M
)
_REFTABLE = re.compile(rb"^(?:error|fatal): .*cannot lock references", re.M)
_UNEXPLAINED = re.compile(rb"^(?:error|fatal): (?:Unable to write index\.|could not write index|stash failed)$", re.M)
_NOT_WAITED_FOR_BY_GIT = ("/index.lock", "/config.lock", "/shallow.lock")
_MAX_TRIES = 50
_MAX_SECONDS = 30


def met(layout: Layout, command: str, result: CommandResult) -> str:
    """The lock file that made this command fail, or ""."""
    if not result.exit_code:
        return ""
    said = messages(result)
    if found := _HELD.search(said):
        return os.path.join(layout.root, os.fsdecode(found[1] or found[2] + b".lock"))
    if _REFTABLE.search(said):
        return f"{layout.common_dir}/reftable/tables.list.lock"
    # Older releases of `git stash` fail without a word, and `git merge` does not say why.
    silent = command == "stash" and not result.stderr and not result.stdout
    return f"{layout.git_dir}/index.lock" if silent or _UNEXPLAINED.search(said) else ""


class Patience:
    """The waiting that one step may do."""

    def __init__(self) -> None:
        self._tries = 0
        self._end = time.monotonic() + _MAX_SECONDS

    async def pause(self, lock: str) -> None:
        """Return when it is time to try again. Raise if the lock stays, or keeps coming back."""
        self._tries += 1
        if self._tries > _MAX_TRIES or time.monotonic() > self._end:
            cause = f"Git failed {self._tries} times, most likely because another program keeps taking {lock}."
            raise Interrupted(cause, "Wait until that has finished.")
        deadline = time.monotonic() + (WAIT if lock.endswith(_NOT_WAITED_FOR_BY_GIT) else 0)
        while True:
            await asyncio.sleep(random.uniform(0, 0.02))  # unevenly, so as not to keep step with a program that polls
            if not os.path.lexists(lock):
                return
            if time.monotonic() > deadline:
                raise Interrupted(
                    f"Another program holds {lock}.",
                    "Wait until it has finished. If no git is running, ask the user to remove that file.",
                )
