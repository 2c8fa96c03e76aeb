"""From a principal's policy to the one that its launcher gets, with a HOME and the user's settings."""

import os
import stat
from dataclasses import replace
from typing import Generic

from safemcp.config.state import P
from safemcp.core.confine import probes
from safemcp.core.policy.grants import find_grants
from safemcp.core.policy.paths import ancestors
from safemcp.core.sandbox.toolchains import CERTIFICATES
from safemcp.core.scope import Scope
from safemcp.core.text import printable
from safemcp.home import kept, repository
from safemcp.home.carried import File
from safemcp.home.collect import collect
from safemcp.home.install import install

GIT_ADVICE = "SAFEMCP_GIT_ADVICE"  # the shell server repeats it when git fails
# Without namespaces, Maven is pointed at this directory in place of the system's, whose settings it may not read.
_MAVEN_LOGGING = ".m2/conf/logging/simplelogger.properties"
_MAVEN_STYLE = ("showThreadName=false", "showLogName=false", "levelInBrackets=true", "logFile=System.out")


class Home(Generic[P]):
    """Make it before confining, start launchers with its `policy`, and `furnish` the HOME of each.

    `default` is the directory to use if the policy asks for none.
    """

    def __init__(self, policy: P, principal: str, default: str | None = None) -> None:
        commands = policy.commands
        self.warnings: list[str] = []
        self._files: dict[str, File] = {}
        carries = commands.keep_home if commands.carry_settings is None else commands.carry_settings
        commands = replace(commands, home=self._place(policy, principal, default), carry_settings=carries)
        if carries:
            rules = Scope.of(policy, files=True).rules
            carried = collect(rules, os.environ)
            style = "".join(f"org.slf4j.simpleLogger.{line}\n" for line in _MAVEN_STYLE)
            self._files = carried.files | {_MAVEN_LOGGING: File(style)}
            variables = dict(carried.variables)
            if advice := repository.advice(rules):
                variables[GIT_ADVICE] = advice
                self.warnings.append(advice)
            for entry in carried.entries:
                if not entry.name:
                    self.warnings.append(f"Commands go without the settings in {entry.place}: {entry.reason}.")
                elif not entry.carried and entry.name in CERTIFICATES:
                    remedy = f"To pass it as it is, add --env {entry.name}."
                    self.warnings.append(f"Commands go without {entry.name}: {entry.reason}. {remedy}")
            env = (*(f"{name}={value}" for name, value in variables.items()), *commands.env)
            commands = replace(commands, env=env, readable=(*commands.readable, *carried.readable))
        self.policy = replace(policy, commands=commands)

    def _place(self, policy: P, principal: str, default: str | None) -> str | None:
        grants = find_grants(policy, files=True)
        try:
            if policy.commands.home:
                home = kept.chosen_home(os.fspath(policy.commands.home), policy)
            elif policy.commands.keep_home and grants:
                home = kept.kept_home(grants[0].path, principal)
            elif default:
                home = default
            else:
                return None
        except OSError as error:
            self.warnings.append(f"HOME will not last: {printable(str(error))}. Pass --home DIR.")
            return None
        if grants and _out_of_reach(home, os.stat(grants[0].path).st_uid, policy):
            why = f"the grant's owner cannot reach {printable(home)}"
            self.warnings.append(f"HOME will not last: {why}. Pass --home with a place that they can.")
            return None
        return home

    def furnish(self, directory: str) -> None:
        if self._files or self.policy.commands.home:
            self.warnings += install(directory, self._files)


def _out_of_reach(home: str, owner: int, policy: P) -> bool:
    """Root's commands become the first grant's owner. Without namespaces they get to HOME by its real path."""
    if os.geteuid() != 0 or owner == 0:
        return False
    above = [os.stat(path) for path in ancestors(home)]
    closed = any(status.st_uid != owner and not status.st_mode & stat.S_IXOTH for status in above)
    return closed and ("namespaces" in policy.without or bool(probes.failure(probes.try_namespaces)))
