"""`confine`, for a server whose tools connect with any library. Only its sockets go to a supervisor."""

import dataclasses
import os
import ssl
from collections.abc import Callable

from safemcp.core.confine.report import Report
from safemcp.core.confine.restriction import restrict
from safemcp.core.confine.this_process import capabilities_to_keep, confine_trapping_sockets, require_one_thread
from safemcp.core.errors import ConfinementError
from safemcp.core.policy.grants import find_grants
from safemcp.core.policy.paths import within_any
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.rules import Rules
from safemcp.core.process.scratch import remove_scratch
from safemcp.core.sandbox.in_place.harden import on_this_host, point_at_private_places
from safemcp.core.sandbox.in_place.supervision import supervise_this_process
from safemcp.core.sandbox.index import is_socket
from safemcp.core.sandbox.ledger import Ledger
from safemcp.core.sandbox.plan import Confinement, Shape
from safemcp.core.sandbox.preflight import preflight
from safemcp.core.sandbox.runtimes.interface import View


def confine_with_hosts(policy: Policy) -> Report:
    """As `confine(policy, rules_via_root=True)`, but the hosts can be reached, and there is a temporary directory."""
    require_one_thread("run")
    network = Policy(
        read=[grant.path for grant in find_grants(policy) if is_socket(grant.path)],
        hosts=policy.hosts,
        public_hosts=policy.public_hosts,
        upstream_proxy=policy.upstream_proxy,
        rules=[rule for rule in policy.rules if rule.covers("connect") and not rule.paths],
        without=[*policy.without, "broker"],
    )
    rules = Rules(on_this_host(network), find_grants(network))
    settled = preflight(rules, None, ())
    if not settled.plan.can_trap:
        remove_scratch(settled.plan.state)
        reason = "A tool that makes its own sockets needs seccomp to trap them, and this host or policy lacks that."
        remedy = "See `safemcp doctor`, or have the tool take an httpx2.Client, which needs no socket."
        raise ConfinementError("unenforceable-rule", reason, remedy)
    shape = Shape(tuple((grant.path, False) for grant in rules.grants), network=True, piped=False)
    confinement = Confinement(settled.plan, shape, rules, {}, Ledger())
    temporary = settled.environment["TMPDIR"]

    def drop_capabilities() -> None:
        restrict(None, b"", capabilities=capabilities_to_keep((), writes=bool(policy.write), always=True))

    def supervise(bind: Callable[[], int | None]) -> None:
        supervise_this_process(network, confinement, View(private=[temporary]), drop_capabilities, bind)

    with_certificates = dataclasses.replace(policy, read=(*policy.read, *_certificates(policy)))
    report = confine_trapping_sockets(with_certificates, temporary, supervise)
    point_at_private_places(settled)
    # Every connection reaches the proxy anyway. Sent there by these, a library would hide its host from the server.
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
        os.environ.pop(name, None)
    return report


def _certificates(policy: Policy) -> list[str]:
    """A library reads them when it first speaks TLS."""
    defaults = ssl.get_default_verify_paths()
    chosen = (os.environ.get(name) for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    found = {os.path.realpath(path) for path in (defaults.cafile, defaults.capath, *chosen) if path}
    granted = [grant.path for grant in find_grants(policy)]
    return sorted(path for path in found if os.path.exists(path) and not within_any(path, granted))
