"""From a bearer token to a principal."""

import hashlib
import logging
import re
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import httpx2
from mcp.server.auth.provider import TokenVerifier

from safemcp.config.policy import Policy
from safemcp.core.errors import PolicyError
from safemcp.core.policy.principals import DEFAULT_PRINCIPAL
from safemcp.core.scope import Scope
from safemcp.server._setup import warn


@dataclass(frozen=True)
class OAuth:
    verifier: Callable[[httpx2.AsyncClient], TokenVerifier]
    resource: str
    issuer: str
    scopes: Sequence[str]
    hosts: Sequence[str]

    def __post_init__(self) -> None:
        # The resource and the scopes are quoted in a header.
        for url in (self.resource, self.issuer):
            if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%/:@+-]*)?", url, re.ASCII):
                remedy = "Give the whole URL, such as https://mcp.example.com/mcp, without a query."
                raise PolicyError("bad-value", f"OAuth cannot use the URL {url!r}.", remedy)
        for scope in self.scopes:
            if not re.fullmatch(r"[!#-\[\]-~]+", scope):
                raise PolicyError("bad-value", f"{scope!r} is not an OAuth scope.", "Give a list, one scope each.")


class Refused(Exception):
    """The HTTP status, the error's name in RFC 6750, and what to do about it."""


INVALID_TOKEN = (401, "invalid_token", "Send a valid token as `Authorization: Bearer TOKEN`.")


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode("latin-1")).hexdigest()


class Tokens:
    """Make it before confining. `principals` are all who can be proved."""

    def __init__(self, policy: Policy, principal: str | None, oauth: OAuth | None) -> None:
        self._oauth = oauth
        self._by_digest = {token: each.name for each in policy.principals for token in each.tokens}
        self._by_subject = {subject: each.name for each in policy.principals for subject in each.subjects if oauth}
        self._generated = None
        if oauth:
            if not self._by_subject:
                reason = "OAuth is set up, but no principal has `subjects`, so nobody could get in."
                raise PolicyError(
                    "unknown-principal", reason, "List each principal's OAuth subjects in the policy file."
                )
            from safemcp.server._http_client import HttpClients

            scope = Scope.of(Policy(hosts=oauth.hosts))
            self._http = HttpClients(scope.reach.patterns, policy.upstream_proxy)
            self._verifier = oauth.verifier(self._http.for_asyncio(scope))
        if principal and (self._by_digest or oauth):
            reason = "With --http and tokens in the policy, the token says who the principal is."
            raise PolicyError("conflict", reason, "Drop --principal.")
        if not self._by_digest and not oauth:
            self._generated = secrets.token_urlsafe(32)
            self._by_digest = {_digest(self._generated): principal or DEFAULT_PRINCIPAL}
        self.principals = list(dict.fromkeys((*self._by_digest.values(), *self._by_subject.values())))

    def announce(self) -> None:
        if self._generated:
            warn(f"No token is configured, so here is one for this run. Authorization: Bearer {self._generated}")

    async def principal(self, token: str) -> str:
        # Looking up a hash gives no timing clue about the token.
        if name := self._by_digest.get(_digest(token)):
            return name
        if not self._oauth:
            raise Refused(*INVALID_TOKEN)
        try:
            access = await self._verifier.verify_token(token)
        except Exception as error:
            logging.getLogger("safemcp").error("The token verifier failed with %s", type(error).__name__)
            raise Refused(503, "temporarily_unavailable", "The token could not be checked. Try again.") from None
        # The SDK leaves the audience unchecked by default, and a token for another server would then work here.
        if not access or (access.resource or "").rstrip("/") != self._oauth.resource.rstrip("/"):
            raise Refused(*INVALID_TOKEN)
        if access.expires_at is not None and access.expires_at <= time.time():
            raise Refused(*INVALID_TOKEN)
        if not set(self._oauth.scopes) <= set(access.scopes):
            raise Refused(403, "insufficient_scope", f"Get a token with the scopes: {' '.join(self._oauth.scopes)}.")
        # Not insufficient_scope, which would send the client to ask for another token in vain.
        if not (name := self._by_subject.get(access.subject or "")):
            raise Refused(403, "access_denied", "The operator can add the token's subject to a principal's `subjects`.")
        return name
