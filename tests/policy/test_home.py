"""A rule that is spelt through `~` or a link holds for files and for commands alike."""

import os
import subprocess

import pytest

from safemcp import AccessDenied, ConfinementError, Policy, Root, Sandbox
from wire import script


@pytest.fixture(params=["plain", "odd [name]{a,b}", "link"])
def home(request, tmp_path, monkeypatch):
    """The real directory. HOME names it, perhaps through a link, and it is not the user's own."""
    real = tmp_path / ("real" if request.param == "link" else request.param)
    (real / "private").mkdir(parents=True)
    (real / "private/f").write_text("canary")
    if request.param == "link":
        (tmp_path / "link").symlink_to(real)
    monkeypatch.setenv("HOME", str(tmp_path / request.param))
    return real


def assert_denied(policy):
    with Root(policy) as root, pytest.raises(AccessDenied):
        root.read_text("private/f")
    with Sandbox(policy) as sandbox:
        result = sandbox.run(["cat", "private/f"])
    assert (result.exit_code, result.stdout) == (1, b"")


@pytest.mark.slow
@pytest.mark.parametrize("glob", ["~/private", "{~/other,~/private}", "~/{other,priv*}"])
def test_deny(home, glob, monkeypatch):
    with Sandbox(Policy(write=[home])) as sandbox:
        assert sandbox.run(["cat", "private/f"]).stdout == b"canary"
    policy = Policy(write=[home], deny=[glob])
    monkeypatch.delenv("HOME")
    assert_denied(policy)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    ['principals.ada.deny = ["~/private"]', 'principals.ada = {}\n[[rules]]\ndeny = ["read"]\npaths = ["~/private"]'],
)
def test_the_policy_file(home, tmp_path, text):
    (tmp_path / "policy.toml").write_text(f'version = 1\nwrite = ["{home}"]\n{text}\n')
    assert_denied(Policy.load(tmp_path / "policy.toml").for_principal("ada"))


@pytest.mark.slow
def test_unprotect(home):
    (home / ".bashrc").touch()
    with Sandbox(Policy(write=[home], unprotect=["~/.bashrc"])) as sandbox:
        assert sandbox.run(["sh", "-c", "echo x > .bashrc"]).exit_code == 0


@pytest.mark.slow
def test_safemcp_run(home, tmp_path):
    argv = [script("safemcp"), "run", home, "--deny", "~/private", "--", "cat", "private/f"]
    done = subprocess.run(argv, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}, capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"")


def test_with_neither_namespaces_nor_the_broker_it_is_refused(home):
    with pytest.raises(ConfinementError):
        Sandbox(Policy(write=[home], deny=["~/private"], without=["namespaces", "broker"]))


def test_a_name_may_start_with_a_tilde(tmp_path):
    with Root(Policy(write=[tmp_path], deny=["~$*"])) as root, pytest.raises(AccessDenied):
        root.write_text("~$report.docx", "")
