"""Starting a sandbox's proxy with the operator's secrets, and what commands are given in their place."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from safemcp.core.egress.loan import Loan
from safemcp.core.egress.proxy import start_proxy
from safemcp.core.errors import PolicyError
from safemcp.core.policy.paths import within_any
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.reach import Reach
from safemcp.core.policy.secrets import Secret
from safemcp.core.process.helper import Helper
from safemcp.core.process.messages import Failed, Lent
from safemcp.core.sandbox.plan import Plan

# Most of these replace a program's store, so the file that they name holds the operator's roots too.
_TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("npm_config_cafile", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT"),
)
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def start_proxy_for(
    policy: Policy, plan: Plan, environment: Mapping[str, str], fork: Callable[[], int] | None = None
) -> tuple[Helper, dict[str, str]]:
    """The proxy, and the variables to add to the commands' `environment`. Raises PolicyError for a bad secret."""
    reach = Reach(policy)
    loan = _loan(policy, reach.secrets, plan, environment) if reach.secrets else None
    proxy = start_proxy(reach.patterns, policy.upstream_proxy, loan=loan, fork=fork)
    if loan is None:
        return proxy, {}
    lent = proxy.channel.receive(Lent, Failed)
    if not isinstance(lent, Lent):
        proxy.channel.close()
        proxy.wait()
        failed = lent if isinstance(lent, Failed) else Failed("The proxy did not start.", "Its error is on stderr.")
        raise PolicyError(failed.code, failed.reason, failed.remedy)
    store = _write_store(lent.authority + "".join(loan.roots.values()), f"{plan.state}/tmp")
    trust = dict.fromkeys(_TRUST_VARIABLES, os.path.join(environment["TMPDIR"], store))
    return proxy, trust | _git_logins(loan.places, environment) | lent.stand_ins


def _loan(policy: Policy, places: Sequence[Secret], plan: Plan, environment: Mapping[str, str]) -> Loan:
    writable = [plan.home, *(grant.path for grant in plan.grants if grant.writable)]
    readable = [*writable, *plan.fixed, *map(os.path.realpath, plan.readable)]
    files = dict(policy.secret_files)
    for name, path in files.items():
        if within_any(os.path.realpath(path), readable):
            reason = f"{path} holds the secret {name}, and lies where commands can read, among programs or in HOME."
            raise PolicyError("conflict", reason, "Move the file, to ~/.config for instance.")
    names = {place.name for place in places}
    variables = {name: os.environ.get(name) for name in names - files.keys()}
    others = {name: value for name, value in environment.items() if name not in names}
    stores = [path for path in _stores(policy) if not within_any(os.path.realpath(path), writable)]
    return Loan(places, files, variables, others, _roots_by_file(stores))


def _stores(policy: Policy) -> Iterator[str]:
    """The system's, and those that the operator's variables and carried settings name."""
    import ssl  # slow to import

    system = ssl.get_default_verify_paths()
    bundle = system.openssl_cafile  # not `cafile`, which SSL_CERT_FILE replaces
    yield from filter(None, [bundle, *map(os.environ.get, _TRUST_VARIABLES)])
    yield from policy.commands.readable
    if system.capath and (not os.path.isfile(bundle) or "SSL_CERT_DIR" in os.environ):
        yield from map(str, Path(system.capath).iterdir())


def _roots_by_file(stores: Sequence[str]) -> dict[str, str]:
    """Each certificate is given once, since stores often repeat the system's."""
    seen: set[str] = set()
    roots = {}
    for path in stores:
        if new := [root for root in _certificates_in(path) if root not in seen]:
            seen.update(new)
            roots[path] = "".join(f"{root}\n" for root in new)
    return roots


def _certificates_in(path: str) -> list[str]:
    """Only those, since a file may hold a key as well."""
    with suppress(OSError):
        return _CERTIFICATE.findall(Path(path).read_text("ascii", "replace"))
    return []


def _write_store(certificates: str, directory: str) -> str:
    """Its name starts with a dot, so that `rm -rf /tmp/*` spares it."""
    fd, path = tempfile.mkstemp(".pem", ".trust-", directory)
    with open(fd, "w") as file:
        os.fchmod(fd, 0o444)
        file.write(certificates)
    return os.path.basename(path)


def _git_logins(places: Sequence[Secret], environment: Mapping[str, str]) -> dict[str, str]:
    """Git has no variable for a token. With these, a plain `git push` answers the host with the stand-in."""
    count = environment.get("GIT_CONFIG_COUNT", "")
    at = int(count) if count.isdecimal() else 0
    variables = {}
    for place in places:
        helper = f'!answer() {{ echo username=x-access-token; echo "password=${place.name}"; }}; answer'
        variables[f"GIT_CONFIG_KEY_{at}"] = f"credential.https://{place.place}.helper"
        variables[f"GIT_CONFIG_VALUE_{at}"] = helper
        at += 1
    return variables | {"GIT_CONFIG_COUNT": str(at)}
