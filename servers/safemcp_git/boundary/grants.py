"""From a policy to repositories: which are served, which may be written, and who gets the remote tools."""

import dataclasses
import os
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress

from safemcp import AccessDenied, Policy, PolicyError
from safemcp_git.boundary import discovery
from safemcp_git.boundary.discovery import Layout, within


def around_client(paths: tuple[str, ...]) -> tuple[str, ...]:
    """The repositories that a client's roots are in; failing that, the one around the working directory."""
    if tops := tuple(top for path in paths if (top := discovery.top_of(os.path.realpath(path)))):
        return tops
    if not paths and (top := discovery.top_of(os.getcwd())):
        return (top,)
    where = f"The client's roots ({', '.join(paths)}) are" if paths else f"The working directory, {os.getcwd()}, is"
    raise PolicyError("missing-grant", f"{where} not in a Git repository.", "Name one with -r REPO.")


def areas(policy: Policy, create_in: Iterable[str]) -> tuple[str, ...]:
    """Those directories of --create-in that this policy, which may be one principal's, grants for writing."""
    writable = set(map(os.path.realpath, policy.write))
    return tuple(path for path in dict.fromkeys(create_in) if path in writable)


def repositories(policy: Policy, areas: Collection[str] = ()) -> dict[str, bool]:
    """Each granted repository or area, and whether it is writable. A grant of a part of one must not open all of it."""
    grants = {os.path.realpath(path): path in policy.write for path in (*policy.read, *policy.write)}
    tops = {path: writable for path, writable in grants.items() if path in areas or discovery.top_of(path) == path}
    for path in grants:
        if not any(within(path, top) for top in tops):
            print(f"Warning: {path!r} is not the top of a Git repository, skipping", file=sys.stderr)
    if not tops:
        remedy = "Name the top of one with -r REPO, or in the policy's `write` or `read`."
        raise PolicyError("missing-grant", "No Git repository is granted.", remedy)
    return tops


def needed(policy: Policy, layouts: Iterable[Layout], writable: list[str]) -> Policy:
    """What the server itself needs. Grants inside a writable repository stay, since the innermost decides."""

    def inside(path: str) -> bool:
        return any(within(os.path.realpath(path), top) for top in writable)

    read = [*(path for layout in layouts for path in layout.own if not inside(path)), *filter(inside, policy.read)]
    return dataclasses.replace(policy, write=(*writable, *filter(inside, policy.write)), read=tuple(read))


def remotes_by_host(policy: Policy, local_tools: list[str]) -> Policy:
    """A principal who may reach no host is left with the local tools."""
    principals = []
    for principal in policy.principals:
        own = policy.for_principal(principal.name)
        tools = []
        for name in local_tools:
            with suppress(AccessDenied):
                own.check_tool(name)
                tools.append(name)
        principals.append(principal if own.host_patterns else dataclasses.replace(principal, tools=tuple(tools)))
    return dataclasses.replace(policy, principals=tuple(principals))
