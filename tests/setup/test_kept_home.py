"""HOME lasts, for one project and one principal, and is nobody else's."""

import os

import pytest

from safemcp import Commands, Policy, PolicyError
from safemcp.home.prepare import Home

COUNT = "echo >> ~/starts; wc -l < ~/starts"


@pytest.fixture
def place(user, monkeypatch):
    monkeypatch.setenv("HOME", str(user.home))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)

    def place(principal="default", write=(user.project,), read=(), **commands):
        policy = Policy(write=write, read=read, commands=Commands(carry_settings=False, **commands))
        return Home(policy, principal).policy.commands.home

    return place


def test_only_the_principal_and_the_first_grant_choose_it(user, place):
    (other := user.home / "other/app").mkdir(parents=True)
    (link := user.top / "link").symlink_to(user.project)
    first = place(keep_home=True)
    assert first.startswith(f"{user.home}/.local/state/safemcp/homes/")
    assert place(keep_home=True, write=[link, other], read=[user.top]) == first
    others = [place(keep_home=True, write=[other]), place("ada", keep_home=True), place("..", keep_home=True)]
    assert len({first, *others}) == 4
    assert all("/homes/" in os.path.realpath(path) for path in others)
    assert place() is None


def test_a_link_in_its_place_is_refused(user, place):
    os.rmdir(home := place(keep_home=True))
    os.symlink(user.home, home)
    with pytest.raises(PolicyError, match="not a plain directory"):
        place(keep_home=True)


@pytest.mark.parametrize(
    "name",
    [".", "..", ".ssh/x", ".config", ".cargo", ".m2", ".local", "code", "code/app/h", "/etc/h", "/tmp", "old", "link"],
)
def test_a_chosen_home_may_expose_nothing(user, place, name):
    user.write("old/.aws/credentials", "key")
    (user.home / "papers").mkdir()
    (user.home / "link").symlink_to("papers")
    with pytest.raises(PolicyError, match="Cannot keep the commands' HOME"):
        place(home=user.home / name)
    assert place(home=user.home / "agent") == str(user.home / "agent")


def test_each_principal_gets_a_subdirectory_that_no_other_can_reach(user):
    text = 'version = 1\nwrite = ["code/app"]\n[commands]\nhome = "homes"\n[principals.ada]\n[principals.".."]\n'
    policy = Policy.load(user.write("policy.toml", text))
    homes = [policy.for_principal(name).commands.home for name in ("ada", "..")]
    assert homes == [f"{user.home}/homes/ada", f"{user.home}/homes/%2E%2E"]
    with pytest.raises(PolicyError, match="overlaps the grant"):
        Policy.load(user.write("policy.toml", text + 'read = ["."]\n')).for_principal("ada")


@pytest.mark.slow
@pytest.mark.parametrize("state", [None, "state"])
def test_it_lasts_and_a_grant_of_the_whole_home_does_not_reach_it(user, column, state):
    if state:
        user.env["XDG_STATE_HOME"] = str(user.home / state)
    for start in "12":
        with user.serve(*column) as server:
            assert server.out(COUNT) == start
    (starts,) = user.home.rglob("starts")
    user.outside(f"cat {starts}")
    with user.serve(*column, grant=user.home) as server:
        assert server.out(f"mkdir -p ~/a/b && echo x > ~/a/b/c && mv ~/a ~/d && ls ~/d >/dev/null && {COUNT}") == "1"
        for command in (f"cat {starts}", f"echo >> {starts}", f"mv {starts.parent} taken"):
            assert server.run(command)["exit_code"]
        assert server.call("read_text_file", path=str(starts))["isError"]
    assert starts.read_text() == "\n\n"


@pytest.mark.slow
def test_the_flag_serves_the_shell_and_run(user, column):
    flags = [*column, "--home", user.top / "kept"]
    with user.shell(*flags) as shell:
        assert shell.out(f"mkdir ~/.ssh; {COUNT}") == "1"
    assert user.safemcp("run", user.project, *flags, "--", "sh", "-c", COUNT).stdout == "2\n"
    refused = user.safemcp("run", user.project, "--home", user.home, "--", "true")
    assert refused.returncode == 125 and "your own home" in refused.stderr


@pytest.mark.slow
def test_the_password_database_and_tmp_work_or_name_the_remedy(user, column):
    with user.shell(*column) as shell:
        if column:
            assert "$TMPDIR" in shell.advice(f"touch /tmp/{user.top.name}-scratch")
            user.write(".toolrc", "")
            assert "$HOME" in shell.advice(f"cat {user.home}/.toolrc")
        else:
            assert shell.out("touch /tmp/scratch; getent passwd $(id -u) | cut -d: -f6") == shell.out("echo $HOME")


@pytest.mark.gvisor
def test_under_gvisor_a_broken_stat_is_explained(user):
    with user.shell("--runtime", "gvisor") as shell:
        assert shell.out("getent passwd $(id -u) | cut -d: -f6") == shell.out("echo $HOME")
        for command in ("stat .", "ls -la | head"):
            result = shell.run(command)
            assert not result["stderr"] or "newer runsc" in result["denials"][0]["message"]
        assert shell.out("find . -maxdepth 1 -ls")
