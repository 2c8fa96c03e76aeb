"""The names that /etc/hosts gives to an address. A command reads that file too, and then asks the stub nothing."""

import functools
import os
from contextlib import suppress

from safemcp.core.policy.hosts import canonical_host, is_address

PATH = "/etc/hosts"
_MAX_NAMES = 1000  # for one address. A list that blocks advertisements gives 127.0.0.1 many more


def names_at(address: str) -> list[str]:
    """Canonical names, in the file's order, for a canonical address."""
    try:
        status = os.stat(PATH)
        return _read(PATH, (status.st_ino, status.st_size, status.st_ctime_ns)).get(address, [])
    except OSError:
        return []


@functools.lru_cache(1)
def _read(path: str, version: object) -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            address, *written = line.partition("#")[0].split() or [""]
            with suppress(ValueError):
                names = table.setdefault(canonical_host(address), [])
                for text in written[: _MAX_NAMES - len(names)]:
                    with suppress(ValueError):
                        if not is_address(name := canonical_host(text)):
                            names.append(name)
    return table
