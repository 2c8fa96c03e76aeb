"""`harden`: this process becomes what a command is on a host without namespaces, and carries on."""

import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from safemcp.core.confine.isolation import chosen_variables
from safemcp.core.confine.python_paths import runtime_paths
from safemcp.core.confine.report import Report
from safemcp.core.confine.this_process import capabilities_to_keep, require_one_thread
from safemcp.core.errors import ConfinementError, PolicyError, SafeMCPError
from safemcp.core.linux import landlock
from safemcp.core.linux.syscalls import require_linux
from safemcp.core.policy.paths import within_any
from safemcp.core.policy.policy import Commands, Policy
from safemcp.core.policy.rules import Rules
from safemcp.core.process.scratch import remove_scratch
from safemcp.core.sandbox import command
from safemcp.core.sandbox.guard import BrokerGuard
from safemcp.core.sandbox.in_place import notices
from safemcp.core.sandbox.in_place.account import describe
from safemcp.core.sandbox.in_place.supervision import supervise_this_process
from safemcp.core.sandbox.in_place.temporary import use_temporary
from safemcp.core.sandbox.ledger import Ledger
from safemcp.core.sandbox.plan import Confinement, Plan, Shape
from safemcp.core.sandbox.preflight import Preflight, preflight
from safemcp.core.sandbox.runtimes.landlock import host_view
from safemcp.core.scope import Scope
from safemcp.core.text import printable

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_LIMITS = ("timeout", "max_memory", "max_processes", "max_file_size")


def harden(policy: Policy) -> Report:
    """Confine this process and all that it starts, for good, to the policy's files and hosts.

    Call it at the top of a program, before any thread starts. The program can still import, start the system's
    programs, and use a private temporary directory. What is refused is said on stderr.

    Raises:
        PolicyError: A grant or a secret does not exist.
        ConfinementError: A rule cannot be enforced. Nothing has changed, unless the code is "confinement-failed": then
            the process may be partly confined, and should exit.
    """
    require_linux()
    policy = policy.for_principal(None)
    if unenforceable := next(_beyond_a_process(policy), None):
        remedy = "Take it out of the policy, or start the program with `safemcp run`."
        raise ConfinementError("unenforceable-rule", f"harden() cannot enforce {unenforceable}.", remedy)
    require_one_thread("harden")
    rules = Scope.of(on_this_host(policy), files=True).rules
    _refuse_denied_names_in_modules(rules)
    _refuse_secret_files_in_modules(rules)
    home = policy.commands.home
    settled = preflight(rules, os.fspath(home) if home else None, [sys.executable])
    try:
        if not settled.plan.broker:
            reason = "harden() needs Landlock, seccomp and the write broker, and this host or policy lacks one."
            raise ConfinementError("unenforceable-rule", reason, "See `safemcp doctor`, or use confine().")
        return _harden(policy, rules, settled)
    except SafeMCPError:
        remove_scratch(settled.plan.state)
        raise
    except OSError as error:
        reason = f"The kernel refused to confine this process: {error}."
        raise ConfinementError("confinement-failed", reason, "Do not carry on in it. See `safemcp doctor`.") from error


def on_this_host(policy: Policy) -> Policy:
    """Namespaces would change what the program sees. A memory limit keeps preflight from the resident runtime."""
    commands = dataclasses.replace(policy.commands, max_memory=Commands().max_memory, max_file_size=None)
    return dataclasses.replace(policy, without=(*policy.without, "namespaces"), commands=commands)


def _beyond_a_process(policy: Policy) -> Iterator[str]:
    """What takes a view of the program's tool calls, or a parent that outlives it."""
    if policy.tools is not None or policy.max_rate or policy.ask:
        yield "`tools`, `max_rate` or `ask`: it does not see tool calls"
    if policy.undo:
        yield "`undo`: it does not see where one call ends"
    for rule in policy.rules:
        if rule.tools:
            yield f"the rule {rule.name}: it does not see which tool is running"
        elif rule.covers("execute"):
            yield f"the rule {rule.name}: list the `programs` that may run instead"
    if policy.commands.runtime != Commands().runtime:
        yield f"the runtime {policy.commands.runtime}: a running process cannot move there"
    for limit in _LIMITS:
        if getattr(policy.commands, limit) not in (None, getattr(Commands(), limit)):
            yield f"`{limit}`: it sets no limits"


def _harden(policy: Policy, rules: Rules, settled: Preflight) -> Report:
    plan = _with_our_python(settled.plan, rules)
    readable = rules.grants if rules.permits("read") else ()
    grants = tuple(dict.fromkeys((grant.path, grant.writable and rules.permits("write")) for grant in readable))
    shape = Shape(grants, network=bool(policy.host_patterns), piped=False)
    guard = BrokerGuard(rules, mask_sockets=False)
    guard.admit()
    guard.index.close()
    shape = shape._replace(brokering=settled.runtime.brokering(shape, guard.brokering(writes=True)))
    stdio = [fd for fd in (0, 1, 2) if os.path.lexists(f"/proc/self/fd/{fd}")]
    confinement = Confinement(plan, shape, rules, {}, Ledger(), stdio)
    view = host_view(plan)
    view = view._replace(system=[*view.system, *_modules_beside_the_script(rules)])
    report = describe(policy, plan, rules, landlock.probe().abi)

    with ExitStack() as stack:
        places = command.open_places(confinement, plan.home)
        for fd in places.values():
            stack.callback(os.close, fd)

        def bind() -> int | None:
            own = view._replace(system=[*view.system, ("/proc/self", landlock.READ)])
            return command.confine_thread(confinement, places, own, traps=True)

        bind_both = functools.partial(command.confine_supervisor, confinement, places, view)
        supervise_this_process(policy, confinement, view, bind_both, bind)
    point_at_private_places(settled)
    if policy.commands.home:
        os.environ["HOME"] = plan.home
    elif not rules.grant_for(os.path.realpath(os.path.expanduser("~/.gitconfig"))):
        os.environ["GIT_CONFIG_GLOBAL"] = f"{plan.home}/.gitconfig"  # git dies of one that it can see and not read
    os.environ.update(chosen_variables(policy.commands))
    _mention_closed_dotenv(rules)
    return report


def _mention_closed_dotenv(rules: Rules) -> None:
    """FastMCP and python-dotenv look for one unasked, and raise if they can see it and cannot read it."""
    found = [os.path.join(directory, ".env") for directory in (".", _script_directory() or ".")]
    for path in dict.fromkeys(map(os.path.realpath, filter(os.path.isfile, found))):
        if rules.refusal(path, "read"):
            remedy = "If the program stops at it, add that file to the policy's `read`, or move it."
            notices.say(f"{path} cannot be read now. {remedy}")


def _script_directory() -> str | None:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.path.dirname(os.path.realpath(script)) if script else None


def _with_our_python(plan: Plan, rules: Rules) -> Plan:
    """It stays who it is, and can go on importing. A place that it may write to is covered by its grant."""
    writable = [grant.path for grant in rules.grants if grant.writable]
    python = [path for path in runtime_paths() if not within_any(path, writable)]
    capabilities = capabilities_to_keep([*python, *(grant.path for grant in rules.grants)], writes=bool(writable))
    fixed = tuple(dict.fromkeys([*plan.fixed, *python]))
    return dataclasses.replace(plan, fixed=fixed, owner=None, capabilities=capabilities)


def _modules_beside_the_script(rules: Rules) -> Iterator[tuple[str, int]]:
    """Python finds them by listing the directory. Its other files may be anything of the user's, and stay closed."""
    directory = _script_directory()
    if directory is None or rules.grant_for(directory):
        return
    yield directory, landlock.READ_DIR
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            is_module = entry.name.endswith(".py") or os.path.isfile(f"{entry.path}/__init__.py")
            if is_module and not entry.is_symlink():
                yield entry.path, landlock.READ


def _refuse_denied_names_in_modules(rules: Rules) -> None:
    """A package is opened whole, and outside the grants no name is judged."""
    if not (rules.policy.deny or rules.policy.rules):
        return
    for module in (path for path, rights in _modules_beside_the_script(rules) if rights == landlock.READ):
        inside = (os.path.join(top, name) for top, _, names in os.walk(module) for name in names)
        for path in (module, *inside):
            if not rules.grant_for(path) and (refusal := rules.name_refusal(path, "read")):
                reason = f"harden() cannot enforce {refusal.rule}: {printable(path)} is among the program's modules."
                remedy = f"Move it, or add {printable(module)} to the policy's `read`, where names are judged."
                raise ConfinementError("unenforceable-rule", reason, remedy)


def _refuse_secret_files_in_modules(rules: Rules) -> None:
    modules = [path for path, rights in _modules_beside_the_script(rules) if rights == landlock.READ]
    for name, path in rules.policy.secret_files:
        if within_any(os.path.realpath(path), modules):
            reason = f"{path} holds the secret {name}, and lies among the program's modules, where it can be read."
            raise PolicyError("conflict", reason, "Move the file, to ~/.config for instance.")


def point_at_private_places(settled: Preflight) -> None:
    """The temporary directory, and our proxy in place of the operator's, which is out of reach now."""
    for name in list(os.environ):
        if name.lower() in _PROXY_VARIABLES:
            del os.environ[name]
    ours = (*_PROXY_VARIABLES, "node_use_env_proxy", "localdomain", "tmpdir")
    os.environ.update({name: value for name, value in settled.environment.items() if name.lower() in ours})
    use_temporary(os.environ["TMPDIR"])
