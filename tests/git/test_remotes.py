"""Fetch, pull and push, against `git http-backend` on loopback with TLS."""

import base64
import itertools
import os
import subprocess
from types import SimpleNamespace

import pytest

import loopback

TOKEN = "t0ken-for-tests"
HEADER = "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
_names = (f"topic{n}" for n in itertools.count())


def backend(repo, elsewhere):
    def respond(request):
        path, _, query = request.path.partition("?")
        if request.headers["Authorization"] != HEADER:
            return 401, {"WWW-Authenticate": "Basic"}, b""
        if path.startswith("/echo"):
            return 500, {"Content-Type": "text/plain"}, f"you sent {HEADER}, that is {TOKEN}".encode()
        if path.startswith("/moved"):
            return 302, {"Location": elsewhere.url + request.path}, b""
        env = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in request.headers.items()}
        env |= {"GIT_PROJECT_ROOT": str(repo), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "ada", "PATH_INFO": path}
        env |= {"QUERY_STRING": query, "REQUEST_METHOD": request.method, "CONTENT_LENGTH": str(len(request.body))}
        env["CONTENT_TYPE"] = request.headers.get("Content-Type", "")
        done = subprocess.run(["git", "http-backend"], env=repo.env | env, input=request.body, capture_output=True)
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), headers, body

    return respond


@pytest.fixture(scope="module", params=[[], ["--without", "namespaces"]], ids=["default", "without namespaces"])
def world(request, make_repo, serve, tmp_path_factory):
    tls, ca = loopback.make_tls(tmp_path_factory.mktemp("tls"))
    theirs, ours = make_repo({"a.txt": "a\n"}), make_repo()
    ours.git("pull", str(theirs), "main")
    with (
        loopback.web(lambda request: None, tls) as second,
        loopback.web(lambda request: None, tls) as unlisted,
        loopback.web(backend(theirs, second), tls) as host,
    ):
        remotes = {"origin": f"{host.url}/.git", "echo": f"{host.url}/echo", "moved": f"{host.url}/moved"}
        remotes |= {"second": f"{second.url}/r", "unlisted": f"{unlisted.url}/r", "local": str(theirs)}
        for name, url in remotes.items():
            ours.git("remote", "add", name, url)
        flags = ["--allow-host", host.host, "--allow-host", second.host, "--token-env", "TOKEN", "--allow-hooks"]
        flags += ["--audit-log", log := tmp_path_factory.mktemp("log") / "log"]
        with serve("-r", ours, *flags, *request.param, env={"TOKEN": TOKEN, "GIT_SSL_CAINFO": str(ca)}) as wire:
            yield SimpleNamespace(wire=wire, ours=ours, theirs=theirs, host=host, second=second, unlisted=unlisted)
            assert TOKEN not in wire.stderr
    assert host.host in log.read_text() and TOKEN not in log.read_text() and HEADER[6:] not in log.read_text()
    assert not any(TOKEN.encode() in path.read_bytes() for path in ours.path.rglob("*") if path.is_file())


@pytest.fixture
def branch(world):
    """A new branch that we are on. The configuration is put back afterwards."""
    world.ours.git("switch", "-c", name := next(_names), "main")
    config = (world.ours / ".git/config").read_bytes()
    yield name
    world.ours.write(".git/config", config)


def test_there_are_no_remote_tools_without_a_host(serve, make_repo):
    with serve("-r", make_repo()) as wire:
        assert not {"git_fetch", "git_pull", "git_push"} & set(wire.tools())


def test_fetch_pull_and_push(world, branch):
    new = world.theirs.commit("theirs", {"b.txt": "b\n"})
    world.wire.ok("git_fetch")
    assert world.ours.git("rev-parse", "origin/main") == new
    world.wire.ok("git_pull", branch="main")
    assert (world.ours / "b.txt").read_text() == "b\n"
    mine = world.ours.commit("ours")
    assert f"Pushed {branch} to origin" in world.wire.ok("git_push", set_upstream=True)
    assert world.theirs.git("rev-parse", branch) == world.ours.git("rev-parse", "@{upstream}") == mine
    assert "up to date" in world.wire.ok("git_pull")
    world.theirs.git("branch", "-D", branch)
    assert "[deleted]" in world.wire.ok("git_fetch", prune=True)


def test_nothing_is_forced_whatever_the_configuration_says(world, branch):
    pushed = world.ours.commit("pushed")
    world.wire.ok("git_push")
    world.ours.git("commit", "--amend", "--allow-empty", "-m", "rewritten")
    world.ours.git("config", "remote.origin.mirror", "true")
    world.ours.git("config", "remote.origin.push", "+refs/heads/*:refs/heads/*")
    world.ours.git("config", "remote.origin.fetch", "+refs/heads/*:refs/heads/*")
    assert "rejected" in world.wire.error("git_push")
    for refspec in (f"+{branch}", f":{branch}", f"{branch}:main", "*"):
        assert "Invalid branch name" in world.wire.error("git_push", branch=refspec)
    before = world.ours.git("branch", "-v")
    world.wire.ok("git_fetch")
    assert (world.theirs.git("rev-parse", branch), world.ours.git("branch", "-v")) == (pushed, before)


def test_only_remotes_and_urls_from_the_start_count(world, branch):
    seen = len(world.second.seen)
    world.ours.git("remote", "add", "late", f"{world.second.url}/r")
    for remote in ("late", f"{world.second.url}/r"):
        assert "when the server started" in world.wire.error("git_push", remote=remote)
    for key in ("url", "pushurl"):
        world.ours.git("config", f"remote.origin.{key}", f"{world.second.url}/r")
    world.wire.ok("git_push")
    diversions = {f"url.{world.second.url}.insteadOf": world.host.url, "http.sslVerify": "false"}
    diversions |= {f"url.{world.second.url}.pushInsteadOf": world.host.url, "http.proxy": world.second.url}
    for key, value in diversions.items():
        world.ours.git("config", key, value)
        assert "could divert" in world.wire.error("git_push")
        world.ours.git("config", "--unset", key)
    assert len(world.second.seen) == seen
    assert "not an HTTP(S) URL" in world.wire.error("git_fetch", remote="local")
    world.wire.error("git_fetch", remote="unlisted")
    assert world.unlisted.connections == 0


def test_the_token_goes_to_its_host_and_is_never_shown(world):
    echoed = world.wire.error("git_fetch", remote="echo")
    assert "you sent" in echoed and TOKEN not in echoed and HEADER not in echoed
    assert "302" in world.wire.error("git_fetch", remote="moved")
    world.wire.error("git_fetch", remote="second")
    assert world.second.seen and not any(request.headers["Authorization"] for request in world.second.seen)


def test_what_can_drop_a_tracking_branch_is_marked_destructive(world):
    hints = {name: tool["annotations"] for name, tool in world.wire.tools().items()}
    remote = {name: hint["destructiveHint"] for name, hint in hints.items() if hint["openWorldHint"]}
    assert remote == {"git_clone": False, "git_fetch": True, "git_pull": True, "git_push": False}


def test_the_pre_push_hook_can_refuse_and_gets_no_token(world, branch):
    hook = world.ours.write(".git/hooks/pre-push", "#!/bin/sh\ncat\nenv\nexit 1\n", 0o755)
    try:
        refusal = world.wire.error("git_push")
    finally:
        os.remove(hook)
    assert f"refs/heads/{branch}" in refusal and "PATH=" in refusal
    assert TOKEN not in refusal and HEADER not in refusal
    assert not world.theirs.git("branch", "--list", branch)
