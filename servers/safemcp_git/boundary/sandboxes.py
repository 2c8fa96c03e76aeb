"""The second layer: the sandboxes of one repository, which hold whatever git is tricked into trying.

| sandbox | writes         | executes              | network       |
| reader  | nothing        | git                   | none          |
| writer  | the repository | git                   | none          |
| hooks   | the repository | anything              | none          |
| network | git's own data | git and its transport | allowed hosts |

Each also reaches the directories of --create-in, where the repository may have worktrees. The network sandbox of such a
directory writes all of it, since the git directories in there are not known at start.

Git must see a denied file to know that it is unchanged, so the tools apply the name rules. Only hooks have them
applied by the kernel.
"""

import copy
import dataclasses
import os
import sys
from typing import Self

from safemcp import Commands, ConfinementError, Policy, PolicyError, Sandbox
from safemcp_git.boundary import installed_git
from safemcp_git.boundary.discovery import Layout, within
from safemcp_git.boundary.options import Options

_HOOKS_WITHOUT_BROKER = (
    "Without the write broker, --allow-hooks lets a determined hook make git run its code on the host."
)


class Sandboxes:
    """Make them before the process confines itself. There is only a reader until `open_for_writing`."""

    def __init__(self, layout: Layout, policy: Policy, options: Options) -> None:
        self._layout = layout
        self._policy = policy
        self._options = options
        self.writer: Sandbox | None = None
        self.hooks: Sandbox | None = None
        self.network: Sandbox | None = None

        only_git = Commands(programs=installed_git.program().local, timeout=options.timeout, max_memory=None)
        reach = (*layout.reach, *options.create_in)
        self._reading = Policy(read=reach, unprotect=["**"], without=policy.without, commands=only_git)
        # Landlock alone keeps a reader in, and namespaces would double the time of a call.
        self._light = _sandbox(dataclasses.replace(self._reading, without=(*policy.without, "namespaces")), [])
        # For the copy of the user's settings. It is removed with the sandbox, which a confined process could not do.
        self.store = self._light.environment["HOME"]
        root_in_anothers_repository = os.geteuid() == 0 and os.stat(layout.root).st_uid != 0
        if "landlock" in policy.without or root_in_anothers_repository:
            self.reader = _sandbox(dataclasses.replace(self._reading, read=(*reach, self.store)), [])
        else:
            self.reader = self._light

    def open_for_writing(self) -> None:
        layout = self._layout
        policy = self._policy
        own = tuple(dict.fromkeys((*layout.own, *self._options.create_in)))
        writing = dataclasses.replace(self._reading, write=own, read=(*layout.alternates, self.store))
        directory = f"{layout.common_dir}/hooks"
        hooks = [directory] if os.path.isdir(directory) and not os.path.islink(directory) else []
        self.writer = _sandbox(writing, hooks, policy.sealed)
        if self._options.allow_hooks:
            self.hooks = _sandbox(_for_hooks(writing, policy, layout, self._options), hooks)
            if not self.hooks.broker:
                print(f"Warning: {_HOOKS_WITHOUT_BROKER}", file=sys.stderr)
        if policy.host_patterns:
            stores = layout.own if layout.root in self._options.create_in else [layout.common_dir]
            self.network = _sandbox(_for_network(writing, policy, stores), hooks, policy.sealed)

    def without_network(self) -> Self:
        offline = copy.copy(self)
        offline.network = None
        return offline


def _sandbox(policy: Policy, hooks: list[str], sealed: tuple[str, ...] = ()) -> Sandbox:
    """With the hooks and `sealed` read-only too, which takes the broker or namespaces."""
    try:
        stricter = dataclasses.replace(policy, read=(*policy.read, *hooks), sealed=(*policy.sealed, *sealed))
        return Sandbox(stricter, tools=["git"])
    except ConfinementError as error:
        if error.code != "unenforceable-rule" or not (hooks or sealed):
            raise
        return Sandbox(policy, tools=["git"])


def _for_hooks(writing: Policy, policy: Policy, layout: Layout, options: Options) -> Policy:
    """No tool stands between a hook and the files, so the kernel gets every rule. All tools share this sandbox."""
    if rule := next((rule for rule in policy.rules if "execute" in rule.effects), None):
        reason = f"--allow-hooks runs programs, which the rule {rule.name} denies."
        raise PolicyError("conflict", reason, "Drop the flag, or the rule.")
    return dataclasses.replace(
        writing,
        read=(*writing.read, *filter(layout.holds, policy.read)),
        deny=policy.deny,
        unprotect=policy.unprotect,
        sealed=policy.sealed,
        rules=tuple(dataclasses.replace(rule, tools=()) for rule in policy.rules if rule.paths),
        commands=dataclasses.replace(
            policy.commands, git_write=True, timeout=options.timeout, publish=(), home=None, carry_settings=False
        ),
    )


def _for_network(writing: Policy, policy: Policy, stores: list[str]) -> Policy:
    others = [path for path in writing.write if not any(within(path, store) for store in stores)]
    programs = [*writing.commands.programs, installed_git.program().transport]
    return dataclasses.replace(
        writing,
        write=tuple(stores),
        read=(*others, *writing.read),
        hosts=policy.hosts,
        public_hosts=policy.public_hosts,
        upstream_proxy=policy.upstream_proxy,
        secrets=policy.secrets,
        secret_files=policy.secret_files,
        # The proxy holds resolved addresses to the first kind, and gets no secret that the second denies to all tools.
        rules=tuple(rule for rule in policy.rules if rule.hosts or rule.effects == ("secret",)),
        commands=dataclasses.replace(writing.commands, programs=programs),
    )
