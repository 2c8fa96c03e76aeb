"""From a policy and this host to a runtime and a plan. What cannot be enforced is refused here."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from safemcp.core.confine import allowlists, probes
from safemcp.core.confine.isolation import chosen_variables
from safemcp.core.confine.layers import find_landlock, find_seccomp
from safemcp.core.errors import ConfinementError, PolicyError
from safemcp.core.policy.hosts import Hosts
from safemcp.core.policy.paths import StrPath, within_any
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.rules import Rules
from safemcp.core.sandbox.plan import STAGED_FD, Brokering, Plan
from safemcp.core.sandbox.runtimes.gvisor import Gvisor
from safemcp.core.sandbox.runtimes.interface import Layers, Runtime
from safemcp.core.sandbox.runtimes.landlock import Landlock
from safemcp.core.sandbox.runtimes.namespaces import Namespaces
from safemcp.core.sandbox.runtimes.resident import Resident
from safemcp.core.sandbox.toolchains import CERTIFICATES, Toolchains

_INHERITED = (
    *("PATH", "LANG", "LANGUAGE", "TZ", "TERM", "COLORTERM", "NO_COLOR", "USER", "LOGNAME"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT", "RBENV_VERSION", "PYENV_VERSION", "RUSTUP_TOOLCHAIN"),
    *CERTIFICATES,
)
_NEVER_GRANTED = ("/", "/dev", "/run")
_NOTHING_GRANTED_IN = ("/proc", "/sys", "/run/safemcp")
_FIRST_PROXY_PORT = 43128


class Preflight(NamedTuple):
    runtime: Runtime
    plan: Plan
    environment: dict[str, str]
    warnings: list[str]


def find_layers(policy: Policy) -> tuple[Runtime, Layers]:
    """What this host offers to the policy's commands."""
    landlock, seccomp = find_landlock(policy).features, find_seccomp(policy)
    no_traps = probes.failure(probes.try_trapping) if seccomp else "seccomp is switched off"
    runtime = _choose_runtime(policy, can_trap=not no_traps)
    return runtime, Layers(landlock, seccomp, not no_traps, _why_no_broker(policy, runtime, landlock) or no_traps)


def preflight(rules: Rules, home: str | None, tools: Iterable[str], state: str | None = None) -> Preflight:
    """`state` holds the private directories of another launcher, if this one is to share them."""
    policy = rules.policy
    runtime, layers = find_layers(policy)
    landlock, seccomp = layers.landlock, layers.seccomp
    _refuse_on_any_runtime(rules, layers)
    runtime.refuse(rules, layers)
    runtime.provide(rules)

    environ = _ours(policy) | chosen_variables(policy.commands)
    found = (shutil.which(tool, path=environ.get("PATH")) for tool in (*tools, *runtime.tools))
    toolchains = Toolchains(environ, [os.path.abspath(tool) for tool in found if tool], rules)
    program = runtime.allowlist(policy, layers).compile() if seccomp else b""
    owner = _owner(rules)
    state, home = _make_state(state, home or policy.commands.home, owner)
    readable = (*toolchains.paths, *policy.commands.programs)
    writable = [home, *(grant.path for grant in rules.grants if grant.writable)]
    services = tuple(Hosts(policy.hosts).loopback_services())
    plan = Plan(
        policy=replace(policy, upstream_proxy=None),  # which may hold a password
        grants=rules.grants,
        sealed=rules.sealed,
        readable=readable,
        fixed=tuple(path for path in dict.fromkeys(map(os.path.realpath, readable)) if not within_any(path, writable)),
        programs=tuple(map(os.path.realpath, policy.commands.programs)),
        landlock=landlock,
        seccomp=program,
        can_trap=layers.can_trap,
        broker={} if layers.no_broker else _broker_programs(rules, runtime, landlock),
        owner=owner,
        state=state,
        home=home,
        proxy_port=next(port for port in range(_FIRST_PROXY_PORT, 65536) if ("127.0.0.1", port) not in services),
        services=services,
    )
    return Preflight(runtime, plan, _environment(plan, runtime, toolchains), _warnings(plan, runtime, layers))


def _choose_runtime(policy: Policy, *, can_trap: bool) -> Runtime:
    lacking = "switched off" if "namespaces" in policy.without else probes.failure(probes.try_namespaces)
    if policy.commands.runtime == "gvisor":
        return Gvisor(lacking)
    if policy.commands.runtime == "microvm":
        from safemcp.core.sandbox.runtimes.microvm.runtime import choose  # others are spared the time

        return choose(policy, lacking, can_trap=can_trap)
    if not lacking:
        return Namespaces(can_trap=can_trap)
    if can_trap and Resident.suits(policy):
        return Resident(lacking, can_trap=True)
    return Landlock(lacking, can_trap=can_trap)


def _why_no_broker(policy: Policy, runtime: Runtime, landlock: frozenset[str]) -> str:
    if "broker" in policy.without:
        return "switched off"
    if not runtime.has_broker:
        return f"{policy.commands.runtime} has none"
    return "" if landlock else "it needs Landlock"


def _broker_programs(rules: Rules, runtime: Runtime, landlock: frozenset[str]) -> dict[Brokering, bytes]:
    companions = any(grant.alone for grant in rules.grants)  # only the broker can reach them
    return {
        brokering: allowlists.for_broker(
            landlock,
            reads=brokering is Brokering.READS or companions,
            index="**" not in rules.policy.unprotect,
            on_host=not runtime.namespaces,
            staged_fd=STAGED_FD,
            stats=companions and runtime.namespaces,
        )
        for brokering in (Brokering.WRITES, Brokering.READS)
    }


def refuse_impossible_grants(rules: Rules) -> None:
    """Those that commands cannot have on any host."""
    for grant in rules.grants:
        if grant.path in _NEVER_GRANTED or within_any(grant.path, _NOTHING_GRANTED_IN):
            reason = f"Commands cannot be granted {grant.path}: it would expose the host's processes or devices."
            raise PolicyError("broad-grant", reason, "Grant the directories that they need.")
    for _, port in Hosts(rules.policy.hosts).loopback_services():
        if port in rules.policy.commands.publish:
            reason = f"Port {port} is both published and allowed as a service of the host."
            raise PolicyError("conflict", reason, "Keep one: commands reach their own listeners without --allow-host.")


def _refuse_on_any_runtime(rules: Rules, layers: Layers) -> None:
    refuse_impossible_grants(rules)
    if not (rules.policy.write and rules.permits("write")):
        return
    if rules.policy.undo and layers.no_broker:
        reason = f"--undo needs the write broker to see what commands change, and there is none ({layers.no_broker})."
        raise ConfinementError("unenforceable-rule", reason, "Pass --no-undo, or see `safemcp doctor`.")
    for rule in rules.policy.rules:
        if rule.in_force and rule.covers("delete") and not rule.covers("write"):
            reason = f"The rule {rule.name} cannot be enforced on commands: one that may write may delete."
            raise ConfinementError("unenforceable-rule", reason, "Deny write too, or limit the rule to other tools.")


def _owner(rules: Rules) -> tuple[int, int] | None:
    """Root has no power over another user's files once its capabilities are gone, so it becomes that user."""
    if os.geteuid() != 0 or not rules.grants:
        return None
    status = os.stat(rules.grants[0].path)
    return (status.st_uid, status.st_gid) if status.st_uid != 0 else None


def _make_state(state: str | None, home: StrPath | None, owner: tuple[int, int] | None) -> tuple[str, str]:
    """The directory that holds the private ones, and the real path of HOME."""
    try:
        state = state or os.path.realpath(tempfile.mkdtemp(prefix="safemcp-"))
        home = os.path.realpath(os.path.expanduser(home) if home else f"{state}/home")
        for path in (f"{state}/tmp", f"{state}/shm", f"{state}/root", home):
            os.makedirs(path, 0o700, exist_ok=True)
            if owner:
                os.chown(path, *owner)
        os.chmod(state, 0o711)
    except OSError as error:
        reason = f"Cannot make the sandbox's private directories: {error}."
        raise ConfinementError("sandbox-failed", reason, "Point TMPDIR at a writable directory.") from None
    return state, home


def _ours(policy: Policy) -> dict[str, str]:
    """Our variables. When settings are carried, those for certificates are among them, if their stores passed."""
    withheld = CERTIFICATES if policy.commands.carry_settings else ()
    return {name: value for name, value in os.environ.items() if name not in withheld}


def _environment(plan: Plan, runtime: Runtime, toolchains: Toolchains) -> dict[str, str]:
    variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
    variables |= {
        name: value for name, value in _ours(plan.policy).items() if name in _INHERITED or name.startswith("LC_")
    }
    variables |= toolchains.variables | runtime.environment(plan)
    variables["XDG_CACHE_HOME"] = f"{variables['HOME']}/.cache"
    variables["GIT_OPTIONAL_LOCKS"] = "0"  # `git status` would otherwise try to write the index
    if plan.policy.host_patterns:
        url = f"http://127.0.0.1:{plan.proxy_port}"
        variables |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), url)
        own_names = f"localhost,127.0.0.1,::1,0.0.0.0,{os.uname().nodename}"
        variables |= dict.fromkeys(("NO_PROXY", "no_proxy"), own_names)
        variables["NODE_USE_ENV_PROXY"] = "1"
    variables |= chosen_variables(plan.policy.commands)
    if plan.policy.commands.carry_settings:
        variables["PATH"] = os.pathsep.join([variables["PATH"], *toolchains.more_path])
        if not runtime.namespaces:
            variables["JAVA_TOOL_OPTIONS"] = (
                f"{_java_options(variables)} {variables.get('JAVA_TOOL_OPTIONS', '')}".strip()
            )
    return variables


def _java_options(variables: dict[str, str]) -> str:
    """The JVM ignores HOME and TMPDIR, and Maven stops at a system's settings.xml that it sees and cannot read."""
    home = variables["HOME"]
    places = {"user.home": home, "java.io.tmpdir": variables["TMPDIR"], "maven.conf": f"{home}/.m2/conf"}
    return " ".join([*(shlex.quote(f"-D{name}={path}") for name, path in places.items()), "-XX:+PerfDisableSharedMem"])


def _warnings(plan: Plan, runtime: Runtime, layers: Layers) -> list[str]:
    warnings = runtime.warnings(plan.policy, layers)
    if not plan.landlock:
        warnings.append("Commands run without Landlock: only mounts, if any, hold them to their grants.")
    if not plan.seccomp:
        warnings.append("Commands run without seccomp: they can make any system call.")
    if layers.no_broker and any(grant.alone for grant in plan.grants):
        warnings.append(
            "Without the write broker, SQLite cannot keep its journal beside a file that is granted alone. "
            "Grant a directory that holds the database."
        )
    if plan.policy.commands.git_write and layers.no_broker:
        warnings.append(
            "Without the write broker, --allow-git-write lets a determined command make git run its code on the host."
        )
    return warnings
