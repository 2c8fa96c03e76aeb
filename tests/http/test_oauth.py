import json
import subprocess
import time
from urllib.parse import parse_qs

import pytest

import loopback
from safemcp import Policy, PolicyError, SafeServer

pytestmark = pytest.mark.anyio

RESOURCE = "https://mcp.example.com/mcp"
GOOD = {"active": True, "aud": RESOURCE, "sub": "user-1", "exp": int(time.time()) + 86400, "scope": "mail files"}
TOKENS = {
    "good": {},
    "second": {"sub": "user-2"},
    "revoked": {"active": False},
    "expired": {"exp": int(time.time()) - 1},
    "other-audience": {"aud": "https://other.example.com/mcp"},
    "longer-audience": {"aud": RESOURCE + "2"},
    "no-audience": {"aud": None},
    "no-scope": {"scope": "mail"},
    "stranger": {"sub": "alice"},
    "no-subject": {"sub": None},
}


def introspect(request):
    token = parse_qs(request.body.decode())["token"][0]
    return (200, {}, json.dumps(GOOD | TOKENS[token]).encode()) if token in TOKENS else (500, {}, b"")


@pytest.fixture(scope="module")
def server(serve, toy, tenancy, tmp_path_factory):
    policy = tenancy(tmp_path_factory.mktemp("oauth"), alice='subjects = ["user-1"]', bob='subjects = ["user-2"]')
    with loopback.web(introspect) as issuer, serve(*toy, "--policy", policy, "--introspect", issuer.host) as server:
        server.issuer = issuer
        yield server


async def test_the_subject_chooses_the_principal(server, revision):
    for token, name in {"good": "alice", "second": "bob", "bob-token": "bob"}.items():
        async with server.client(token, revision) as client:
            assert await client.ok("whoami") == name
            assert await client.ok("read", path="secret") == f"canary of {name}"
    assert {request.body for request in server.issuer.seen} >= {b"token=good", b"token=second"}
    assert not any(b"bob-token" in request.body for request in server.issuer.seen)


@pytest.mark.parametrize(
    ("token", "status", "error"),
    [
        *((token, 401, "invalid_token") for token in ("revoked", "expired", None)),
        *((f"{kind}-audience", 401, "invalid_token") for kind in ("other", "longer", "no")),
        ("no-scope", 403, "insufficient_scope"),
        ("stranger", 403, "access_denied"),
        ("no-subject", 403, "access_denied"),
    ],
)
def test_refusals(server, token, status, error):
    reply = server.post(token)
    assert (reply.status_code, reply.json()["error"]) == (status, error)
    metadata = "https://mcp.example.com/.well-known/oauth-protected-resource/mcp"
    assert reply.headers["www-authenticate"] == f'Bearer error="{error}", resource_metadata="{metadata}", scope="files"'


def test_a_failing_verifier_lets_nobody_in_and_logs_no_token(server):
    assert server.post("breaks-the-issuer").status_code == 503
    assert "verifier failed" in server.stderr
    assert "breaks-the-issuer" not in server.stderr


def test_the_metadata_needs_no_token(server):
    url = server.url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
    about = server.http.get(url, headers={"host": "mcp.example.com"}).json()
    issuers = ["https://login.example.com"]
    assert about == {"resource": RESOURCE, "authorization_servers": issuers, "scopes_supported": ["files"]}


async def test_the_verifier_and_the_tools_reach_no_other_host(server):
    with loopback.web(introspect) as other:
        assert server.http.post(other.url, data={"token": "good"}).json() == GOOD
        assert server.post(f"good@{server.issuer.port}").status_code == 200
        assert server.post(f"good@{other.port}").status_code == 503
        assert server.post(f"dial@{other.port}").status_code == 503
        async with server.client("alice-token") as client:
            for port in (other.port, server.issuer.port):
                assert "EPERM" in await client.error("dial", port=port)
            assert await client.ok("internet_sockets") == "0"
        assert other.connections == 1


@pytest.mark.slow
def test_a_policy_that_no_oauth_token_could_satisfy_is_refused(toy, tmp_path):
    command = [*toy, tmp_path, "--http", "0", "--introspect", "login.example.com"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "no principal has `subjects`" in done.stderr) == (1, True)


@pytest.mark.parametrize("wrong", [{"resource": "/mcp"}, {"issuer": 'https://a"b'}, {"scopes": ["read write"]}])
def test_bad_settings(wrong):
    with pytest.raises(PolicyError, match="OAuth"):
        SafeServer("toy", Policy()).oauth(print, **{"resource": RESOURCE, "issuer": RESOURCE} | wrong)
