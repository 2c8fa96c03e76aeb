"""Which URL git may connect to, and with which credential.

Git is given a URL as it was at start, and refspecs of ours. So nothing under `remote.NAME` (mirror, push, a forcing
fetch, uploadpack, vcs, proxy) has any say. The token is a header for that URL alone, and no redirect is followed.
In a directory of --create-in the caller may clone any URL of an allowed host, so remotes there are taken as they are.
"""

import base64
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from safemcp import ToolError
from safemcp_git.boundary.access import NETWORK
from safemcp_git.boundary.arguments import not_option
from safemcp_git.boundary.configuration import Settings
from safemcp_git.boundary.repo import Repo
from safemcp_git.text.spelling import decode

_HARMLESS = re.compile(r"http\.(.*\.)?(postbuffer|version|lowspeedlimit|lowspeedtime|maxrequests)")
_HTTP_URL = re.compile(r"(?P<scheme>https?://)(?:(?P<login>[^/]*)@)?(?P<rest>[\w.\[\]:-]+(?::\d+)?(?:/[!-~]*)?)")


class Remote(NamedTuple):
    name: str
    url: str
    credential: str  # USER:TOKEN, or nothing
    secret: str = ""  # the name of the secret whose stand-in that token is

    @property
    def address(self) -> str:
        """HOST:PORT."""
        parts = urlsplit(self.url)
        if parts.port:
            return parts.netloc
        port = 443 if parts.scheme == "https" else 80
        return f"{parts.netloc.rstrip(':')}:{port}"


def _is_token_host(url: str, allowed: str) -> bool:
    ours = urlsplit(f"//{allowed}")
    theirs = urlsplit(url)
    return theirs.scheme == "https" and (ours.hostname, ours.port or 443) == (theirs.hostname, theirs.port or 443)


async def choose_remote(repo: Repo, name: str | None, branch: str, *, push: bool = False) -> Remote:
    if repo.served.sandboxes.network is None:
        raise ToolError("A repository inside another has no remotes here. The operator can name it with -r.")
    settings = await repo.settings()
    name = not_option(name or _default_remote(settings, branch, push=push), "remote")
    parts = _HTTP_URL.fullmatch(_url_at_start(repo.served.at_start or settings, name, push=push))
    if not parts:
        raise ToolError(f"The remote {name!r} is not an HTTP(S) URL. Add one that is, and start the server again.")
    return _remote(repo, settings, name, parts)


async def remote_to_clone(repo: Repo, url: str) -> Remote:
    """The one place where a caller chooses a URL. The token goes with it, so that takes the operator's --create-in."""
    parts = _HTTP_URL.fullmatch(not_option(url, "url"))
    if not parts:
        raise ToolError("Invalid url. Give an HTTP(S) URL, or the path of a served repository. SSH is not supported.")
    if parts["login"] is not None:
        raise ToolError("Leave the user and password out of the URL. The operator can give a token with --secret.")
    if not repo.served.in_area:
        raise ToolError("A clone from a host goes only into a directory that the operator names with --create-in DIR.")
    if repo.served.sandboxes.network is None:
        raise ToolError("No host is allowed. The operator can allow one with --allow-host HOST.")
    return _remote(repo, await repo.settings(), "origin", parts)


def _remote(repo: Repo, settings: Settings, name: str, parts: re.Match[str]) -> Remote:
    url = parts["scheme"] + parts["rest"]
    _require_undiverted(settings, url)
    try:
        if not urlsplit(url).hostname or urlsplit(url).port == 0:
            raise ValueError
        token = repo.options.token if _is_token_host(url, repo.options.token_host) else ""
    except ValueError:
        raise ToolError(f"The URL of the remote {name!r} is malformed. Correct it, and start again.") from None
    login = unquote(parts["login"] or "")
    if not token and (lent := _stand_in_for(repo, url)):
        secret, stand_in = lent
        return Remote(name, url, _credential(stand_in, login), secret)
    return Remote(name, url, _credential(token, login))


def _stand_in_for(repo: Repo, url: str) -> tuple[str, str] | None:
    """The first --secret for this URL, and its stand-in. The proxy has the last word on where it may go."""
    network = repo.served.sandboxes.network
    assert network
    path = f"{urlsplit(url).path}/"
    for secret in network.policy.secrets:
        name, _, place = secret.partition("=")
        host, slash, prefix = place.partition("/")
        if _is_token_host(url, host) and path.startswith(f"{slash}{prefix}/") and name in network.environment:
            return name, network.environment[name]
    return None


def _default_remote(settings: Settings, branch: str, *, push: bool) -> str:
    keys = [f"branch.{branch}.pushremote", "remote.pushdefault"] if push else []
    for key in (*keys, f"branch.{branch}.remote"):
        if name := settings.values.get(key):
            return name
    return "origin"


def _url_at_start(settings: Settings, name: str, *, push: bool) -> str:
    at_start = dict(reversed(settings.pairs))  # git fetches from a remote's first URL
    if push and (url := at_start.get(f"remote.{name}.pushurl")):
        return url
    if url := at_start.get(f"remote.{name}.url"):
        return url
    known = sorted(match[1] for key in at_start if (match := re.fullmatch(r"remote\.(.*)\.url", key)))
    raise ToolError(f"There was no remote {name!r} when the server started. There was: {', '.join(known) or 'none'}.")


def _require_undiverted(settings: Settings, url: str) -> None:
    for key, value in settings.pairs:
        rewrites = re.fullmatch(r"url\..*\.(push)?insteadof", key) and url.startswith(value)
        names_the_url_as_a_remote = key.startswith(f"remote.{url}.")
        changes_http = key.startswith("http.") and not _HARMLESS.fullmatch(key)
        if rewrites or names_the_url_as_a_remote or changes_http:
            setting = f"{key.partition('.')[0]}.*.{key.rpartition('.')[2]}" if key.count(".") > 1 else key
            raise ToolError(f"The repository sets {setting}, which could divert the connection. Remove that setting.")


def _credential(token: str, login: str) -> str:
    """The operator's token outranks the password in `login`, which is the URL's own USER:PASSWORD."""
    if ":" in token:
        return token
    user, _, password = login.partition(":")
    secret = token or password
    return f"{user or 'x-access-token'}:{secret}" if secret else ""


async def connect(repo: Repo, remote: Remote, *args: str) -> str:
    repo.call.require("connect", remote.address)
    if remote.secret:
        repo.call.require("secret", remote.secret)
    encoded = base64.b64encode(remote.credential.encode()).decode()
    # No setting is more specific than the whole URL, so these hold even if the configuration has just changed.
    http = {"sslverify": "true", "followredirects": "false", "cookiefile": "", "savecookies": "false"}
    http["extraheader"] = f"Authorization: Basic {encoded}" if encoded else ""
    settings = {f"http.{remote.url.rstrip('/')}/.{key}": value for key, value in http.items()}
    settings |= {"fetch.bundleuri": "", "transfer.bundleuri": "false", "fetch.uriprotocols": "", "push.pushoption": ""}
    env = {"GIT_ALLOW_PROTOCOL": remote.url.partition(":")[0]}
    result = await repo.git.run(args, access=NETWORK, ok=None, env=env, settings=settings)
    text = "\n".join([decode(result.stdout + result.stderr).rstrip(), *(each.message for each in result.denials)])
    for secret in filter(None, (encoded, remote.credential.partition(":")[2])):  # a server may echo it
        text = text.replace(secret, "[token]")
    if result.exit_code:
        if "could not read Username" in text:
            text += "\nThe remote wants a valid token. The operator can give one with --secret NAME=HOST."
        raise ToolError(f"git {args[0]} failed (exit code {result.exit_code}):\n{text}")
    return text
