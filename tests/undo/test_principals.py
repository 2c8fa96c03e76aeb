"""Undo over HTTP, where each principal has a journal of its own."""

import hashlib
import importlib.util
from pathlib import Path

import pytest

from wire import script

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.fixture(scope="module")
def serve():
    """The HTTP tests' own server. Their directory cannot be imported, since `http` is taken."""
    spec = importlib.util.spec_from_file_location("http_fixtures", Path(__file__).parents[1] / "http/conftest.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Served


@pytest.fixture
def policy(tmp_path, work):
    """Alice and Bob share a directory, so only their journals keep them apart."""
    lines = ["version = 1", "undo = true"]
    for name in ("alice", "bob"):
        digest = hashlib.sha256(f"{name}-token".encode()).hexdigest()
        lines += [f"[principals.{name}]", f'tokens = ["sha256:{digest}"]', 'write = ["work"]']
    (tmp_path / "policy.toml").write_text("\n".join(lines))
    return tmp_path / "policy.toml"


async def test_a_principal_neither_sees_nor_undoes_anothers_changes(serve, policy, work, picture, terminal):
    before = picture(work)
    with serve(script("safemcp-filesystem"), "--policy", policy) as server:
        async with server.client("alice-token") as alice, server.client("bob-token") as bob:
            await alice.ok("delete_path", path="src", recursive=True)
            assert "No changes" in await bob.ok("list_changes")
            assert "no change 1" in await bob.error("list_changes", id=1)
            assert "no change 1" in await bob.error("undo_change", id=1)
            assert "no change to undo" in await bob.error("undo_change")

            await bob.ok("write_file", path="notes.txt", content="his")
            assert not (work / "src").exists()
            assert "notes.txt" not in await alice.ok("list_changes")
            await alice.ok("undo_change")
    assert (work / "notes.txt").read_text() == "his"
    assert terminal("undo", work).returncode == 1
    assert terminal("undo", work, "--principal", "bob").returncode == 0
    assert picture(work) == before


@pytest.mark.parametrize("without", [[], ["--without", "namespaces"]], ids=["namespaces", "without"])
async def test_a_command_cannot_read_anothers_journal_inside_its_grant(serve, policy, work, monkeypatch, without):
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "state"))
    saved = work / "state/safemcp/undo/alice/1/contents"
    with serve(script("safemcp-shell"), "--policy", policy, *without) as server:
        async with server.client("alice-token") as alice, server.client("bob-token") as bob:
            await alice.ok("run_command", command="rm notes.txt")
            assert saved.read_text() == "one\n"
            for act in (f"grep one {saved}", f"rm {saved}", "mv state moved"):
                assert (await bob.data("run_command", command=f"! {act}"))["exit_code"] == 0
            await alice.ok("undo_change")
    assert (work / "notes.txt").read_text() == "one\n"
