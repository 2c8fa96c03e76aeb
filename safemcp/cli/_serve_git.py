"""The git server's tools, for `safemcp serve --all-tools`.

Alone, that server turns a grant into whatever its repository needs. Here the file tools and commands share the
policy, so it stays as it is, and a repository is served only if the grants hold all of it.
"""

import argparse
import os
import sys
from dataclasses import replace

from safemcp.config.policy import Policy
from safemcp.core.errors import PolicyError
from safemcp.core.policy.paths import within_any
from safemcp.server._server import SafeServer
from safemcp_git._registry import Registry
from safemcp_git.boundary import discovery, grants
from safemcp_git.boundary.options import Options
from safemcp_git.tools import register


def _require_granted(top: str, policy: Policy, options: Options) -> None:
    """A linked worktree keeps its git data elsewhere."""
    write = [os.path.realpath(path) for path in policy.write]
    flag, granted = (
        ("--write", write) if top in write else ("--read-only", [*write, *map(os.path.realpath, policy.read)])
    )
    data = discovery.at(top, options.alternates).common_dir
    if not within_any(data, granted):
        raise PolicyError("missing-grant", f"Its git data is in {data!r}.", f"Add that with {flag}.")


def _places_to_create_in(policy: Policy) -> tuple[str, ...]:
    """Commands can make repositories in any writable directory, so the tools must serve those too."""
    writable = [*policy.write, *(path for principal in policy.principals for path in principal.write or ())]
    return tuple(path for path in map(os.path.realpath, writable) if discovery.top_of(path) in (None, path))


def _only_repositories(policy: Policy, options: Options) -> Policy:
    """Without the grants that the tools cannot serve."""
    tops = []
    for path in dict.fromkeys(map(os.path.realpath, (*policy.write, *policy.read))):
        if discovery.top_of(path) == path:
            try:
                _require_granted(path, policy, options)
                tops.append(path)
            except PolicyError as error:
                print(f"Warning: the git_* tools leave out {path!r}. {error}", file=sys.stderr)
        elif path in grants.areas(policy, options.create_in):
            tops.append(path)

    def inside(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(path for path in paths if within_any(os.path.realpath(path), tops))

    return replace(policy, read=inside(policy.read), write=inside(policy.write))


def add_git_tools(server: SafeServer, args: argparse.Namespace) -> None:
    given = server.policy
    options = Options(
        allow_hooks=args.allow_hooks,
        allow_unsigned=args.allow_unsigned,
        alternates=tuple(os.path.realpath(os.path.expanduser(path)) for path in args.allow_alternate),
        create_in=_places_to_create_in(given),
        unprotect=given.unprotect,
        remotes=given.has_any_hosts,
        undo=given.undo,
        timeout=given.commands.timeout,
    )
    tools = Registry(server, options)
    register(tools)

    @server.prepare
    def open_repositories(policy: Policy) -> Policy:
        repositories = _only_repositories(policy, options)
        if repositories.read or repositories.write:
            tools.open(repositories)
        return policy
