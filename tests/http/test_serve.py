"""`safemcp serve` for several principals."""

import os

import pytest

from wire import script

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_each_principal_has_its_own_files_home_and_history(serve, tenancy, tmp_path):
    policy = tenancy(tmp_path, alice="", bob="")
    env = os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")}
    with serve(script("safemcp"), "serve", "--policy", policy, env=env) as server:
        async with server.client("alice-token") as alice, server.client("bob-token") as bob:
            await alice.ok("write_file", path="plan", content="hers\n")
            assert (await alice.data("run_command", command="tee ~/copy < plan", tty=True))["stdout"] == "hers\n"
            assert (await bob.data("run_command", command="cat ~/copy"))["exit_code"] == 1
            assert "Access denied" in await bob.error("read_text_file", path="../alice-files/plan")
            assert "plan" not in await bob.ok("list_changes")
            await alice.ok("undo_change")
    assert not (tmp_path / "alice-files/plan").exists()
