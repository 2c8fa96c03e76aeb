"""`CommandLine`: from the standard flags to a server."""

import argparse
import dataclasses
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from safemcp.config import flags
from safemcp.config.policy import Policy
from safemcp.core.errors import SafeMCPError
from safemcp.server._sdk import require_sdk

if TYPE_CHECKING:
    from safemcp.server._server import SafeServer

# The first release lacked these, so an author may have a flag of the same name.
_NEWER_FLAGS = {
    *("--undo", "--no-undo", "--ask", "--allow-public-hosts", "--upstream-proxy", "--publish", "--home"),
    *("--secret", "--secret-file"),
}


class CommandLine(argparse.ArgumentParser):
    """An ArgumentParser that has the standard flags, and makes a SafeServer from them. Add your own flags as usual."""

    def __init__(
        self,
        prog: str,
        description: str,
        *,
        version: str = "",
        max_output: int = 1 << 20,
        client_roots: bool = False,
        commands: bool = False,
        hosts: bool = False,
        directories: bool = True,
        conflict_handler: str = "error",
    ) -> None:
        # An abbreviation would stop working as soon as a later release added a flag with the same start.
        super().__init__(prog, description=description, allow_abbrev=False, conflict_handler=conflict_handler)
        self._version = version
        self._client_roots = client_roots
        self._directories = directories
        self._commands = commands
        if directories:
            self.add_argument("directories", nargs="*", metavar="DIR", help="a directory to read and write")
        flags.add_standard_flags(self, max_output=max_output)
        self.add_argument("--version", action="version", version=f"{prog} {version}")
        if hosts or commands:
            flags.add_host_flags(self)
        if commands:
            flags.add_command_flags(self)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        if _NEWER_FLAGS.isdisjoint(names):
            return super().add_argument(*names, **options)
        return self.add_argument_group(conflict_handler="resolve").add_argument(*names, **options)

    def server(
        self,
        args: argparse.Namespace | None = None,
        *,
        instructions: str | None = None,
        read: Iterable[str] = (),
        write: Iterable[str] = (),
    ) -> "SafeServer":
        """The server that the flags describe. Without `args`, they are read from `sys.argv`.

        `read` and `write` are grants to put before those of the flags.
        """
        args = args or self.parse_intermixed_args()
        try:
            policy = self._policy(args, Policy(read=read, write=write))
            require_sdk(self.prog)
            # These are slow to import, and `--help` does not need them.
            from safemcp.server._limits import Limits
            from safemcp.server._server import SafeServer

            return SafeServer(
                self.prog,
                policy,
                version=self._version,
                instructions=instructions,
                limits=Limits(max_output=args.max_output),
                client_roots=self._client_roots,
                principal=args.principal,
                audit_log=args.audit_log,
                http=args.http,
            )
        except SafeMCPError as error:
            self.exit(1, f"Error: {error}\n")

    def policy(self, args: argparse.Namespace) -> Policy:
        """The policy that the flags describe. If they are wrong, it says why and exits."""
        try:
            return self._policy(args, Policy())
        except SafeMCPError as error:
            self.exit(1, f"Error: {error}\n")

    def _file(self, path: str | None) -> Policy:
        return Policy() if path is None else Policy.load(path)

    def _policy(self, args: argparse.Namespace, first: Policy) -> Policy:
        policy = flags.with_flags(self._file(args.policy), first, args, self)
        if self._commands:
            policy = dataclasses.replace(policy, commands=flags.with_command_flags(policy.commands, args))
        if policy.principals and args.http is None:
            # A principal whom the file gives no directory has none: it must not get to choose its own through roots.
            self._client_roots = False
            return policy.for_principal(args.principal)
        if self._directories and not (policy.read or policy.write or policy.principals):
            if not self._client_roots:
                self.error("name at least one directory")
            if args.http is None:
                self.print_usage(sys.stderr)
                print("No directory was given, so the client's roots decide.", file=sys.stderr)
        return policy
