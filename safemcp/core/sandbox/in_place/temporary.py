"""A private temporary directory for a confined process, which could not remove it: a helper does."""

import functools
import os
import sys
import tempfile
from contextlib import closing

from safemcp.core.errors import ConfinementError
from safemcp.core.linux import privileges
from safemcp.core.linux.files import close_all_but
from safemcp.core.process.channel import Channel
from safemcp.core.process.helper import blank, fork_detached, start_helper
from safemcp.core.process.messages import Ready
from safemcp.core.process.scratch import remove_scratch

_lifelines: list[Channel] = []  # open until this process ends


def make_temporary() -> str:
    """Call it before confining."""
    try:
        directory = os.path.realpath(tempfile.mkdtemp(prefix="safemcp-"))
    except OSError as error:
        reason = f"Cannot make a private temporary directory: {error}."
        raise ConfinementError("sandbox-failed", reason, "Point TMPDIR at a writable directory.") from None
    _lifelines.append(start_helper(functools.partial(_remove_afterwards, directory), fork=fork_detached).channel)
    return directory


def _remove_afterwards(directory: str, owner: Channel) -> None:
    os.setsid()
    privileges.set_dumpable(False)
    blank([0, 1, 2])
    close_all_but([owner.fileno()])
    try:
        owner.receive(Ready)
    finally:
        remove_scratch(directory)


def use_temporary(directory: str) -> None:
    os.environ["TMPDIR"] = os.environ["SQLITE_TMPDIR"] = tempfile.tempdir = directory
    if sqlite3 := sys.modules.get("sqlite3"):  # it read the variables when it was imported
        quoted = directory.replace("'", "''")
        with closing(sqlite3.connect(":memory:")) as database:
            database.execute(f"PRAGMA temp_store_directory = '{quoted}'")  # which sets it for the whole process
