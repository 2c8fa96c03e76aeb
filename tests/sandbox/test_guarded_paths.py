"""Guarded names. Without the broker, mounts hold them if there are any, and changes are reported."""

import os
import subprocess
import time

import pytest

from safemcp import Commands, ConfinementError, PolicyError

pytestmark = pytest.mark.also_as_root

MOUNTS = ["namespaces-no-broker", "gvisor"]
enforced = pytest.mark.parametrize("column", [*MOUNTS, "namespaces", "plain", "namespaces-abi2"], indirect=True)
with_mounts = pytest.mark.parametrize("column", MOUNTS, indirect=True)
scanned = pytest.mark.parametrize("column", [*MOUNTS, "plain-no-broker"], indirect=True)
plain = pytest.mark.parametrize("column", ["plain-no-broker"], indirect=True)


def fill(work, *names):
    for name in names:
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("canary")


def reported(result, work):
    return {os.path.relpath(denial.target, work) for denial in result.denials if denial.kind == "protected"}


@enforced
def test_protected_paths_are_read_only_and_pinned(make, work):
    fill(work, ".git/config", "a/b/.mcp.json", "rc", "docs/page")
    (work / ".bashrc").symlink_to("rc")
    sh = make(read=[work / "docs"])
    scripts = [
        "echo x >> .git/config",
        "touch .git/commondir",
        "chmod 600 .git/config",
        "echo x >> .bashrc",
        "rm .bashrc",
        "ln a/b/.mcp.json alias && echo x >> alias",
        "echo x > t && mv t a/b/.mcp.json",
        "echo x >> docs/page",
        "mv docs d",
        "mv a/b a/c",
        "mv a z",
        "mv .git g",
    ]
    for script in scripts:
        assert sh.refuses(script), script
    assert (work / ".git/config").stat().st_mode & 0o777 != 0o600
    assert sh.ok("cat .git/config a/b/.mcp.json .bashrc docs/page; touch a/b/new; mv a/b/new .") == "canary" * 4
    for script in scripts:
        subprocess.run(["bash", "-c", script], cwd=work, check=True)


@enforced
def test_hidden_and_denied_paths_are_concealed_however_they_arrive(make, work, outside):
    fill(work, ".ssh/id", "a/.ENV.local", "locked/.env", "plain")
    fill(outside, ".netrc")
    (work / "locked").chmod(0)
    sh = make(deny=[".env*"], read=[outside])
    sh.ok("true")
    fill(work, "new/deep/.env", ".aws/credentials")
    (work / "a").rename(work / "b")
    names = f".ssh/id b/.ENV.local locked/.env new/deep/.env .aws/credentials {outside}/.netrc"
    result = sh(
        f"chmod 700 locked; chmod -R 700 .ssh; ln b/.ENV.local alias; cat alias {names}; echo x > new/deep/.env"
    )
    assert (result.stdout, result.exit_code) == (b"", 1)
    assert sh.ok("grep -rls canary . || true") == "./plain"
    assert subprocess.check_output(f"cat {names}", shell=True, cwd=work) == b"canary" * 6


@enforced
def test_unprotect_opens_only_what_it_names(make, work):
    fill(work, ".vscode/tasks.json", ".git/config", ".git/hooks/sample", ".idea/a", ".idea/b")
    sh = make(unprotect=[".vscode/**", ".git/hooks/**", ".idea/a"])
    assert not sh("touch .vscode/new .git/hooks/new; echo x > .idea/a").denials
    assert (work / ".vscode/new").exists()
    assert (work / ".git/hooks/new").exists()
    assert (work / ".idea/a").read_text() == "x\n"
    assert sh("echo x > .git/config || echo x > .idea/b").exit_code != 0


@with_mounts
def test_git_write_opens_all_but_hooks_and_config(make, work):
    subprocess.run(["git", "init", "-q", work], check=True)
    commit = "touch f; git add f && git -c user.name=a -c user.email=a@example.com commit -qm first"
    assert make()(commit).exit_code != 0
    sh = make(commands=Commands(git_write=True))
    result = sh(commit)
    assert (result.exit_code, result.denials) == (0, ())
    for script in ("touch .git/hooks/pre-commit", "git config core.pager x", "mv .git g"):
        assert sh(script).exit_code != 0, script
    assert reported(sh("echo .. > .git/commondir"), work) == {".git/commondir"}


@scanned
def test_a_new_protected_path_is_reported_and_no_placeholder_is_made(sh, work):
    assert sh.ok("ls -A") == ""
    result = sh("echo x > .mcp.json; mkdir -p a/b/.git; mkdir t; touch t/.envrc; mv t u; touch ordinary")
    assert (
        {".mcp.json", "a/b/.git", "u/.envrc"}
        <= reported(result, work)
        <= {".mcp.json", "a/b/.git", "u/.envrc", "t/.envrc"}
    )
    assert not sh("cat .mcp.json; touch other").denials


def test_the_hosts_own_changes_between_commands_are_not_blamed_on_them(sh, work):
    sh.ok("true")
    fill(work, ".git/config", ".envrc")
    assert not sh("true").denials


@scanned
def test_a_flood_of_events_hides_nothing(sh, work):
    flood = "mkdir many; cd many; kill -0 $$; seq 12000 | xargs touch; seq 12000 | xargs rm; touch .envrc"
    assert reported(sh(flood), work) == {"many/.envrc"}


@plain
def test_with_neither_layer_a_change_is_reported_and_the_warning_says_so(make, work):
    fill(work, ".git/config")
    sh = make()
    assert reported(sh("echo x >> .git/config"), work) == {".git/config"}
    assert ".git" in sh.sandbox.warnings[0]


@plain
def test_with_neither_layer_rules_that_cannot_hold_refuse_to_start(make, work):
    with pytest.raises(ConfinementError, match=r"--deny \.env cannot be enforced"):
        make(deny=[".env"])
    fill(work, "docs/page")
    with pytest.raises(ConfinementError, match="--read-only"):
        make(read=[work / "docs"])
    sh = make()
    sh.ok("touch .netrc")
    sh.ok("rm .netrc")  # what a command made itself is no secret from it
    fill(work, "sub/.aws/credentials")
    for attempt in (make, lambda: sh("touch ran")):
        with pytest.raises(ConfinementError, match=r"\.aws holds credentials"):
            attempt()
    assert not (work / "ran").exists()
    assert make(unprotect=[".aws"]).ok("cat sub/.aws/credentials") == "canary"


@plain
def test_the_whole_disk_cannot_be_granted(make):
    with pytest.raises(PolicyError, match="cannot be granted /"):
        make(read=["/"])


def test_editor_settings_that_a_package_ships_can_be_removed(make, work):
    fill(work, "node_modules/package/.vscode/settings.json")
    result = make()("rm -r node_modules")
    assert (result.exit_code, result.denials) == (0, ())


@enforced
def test_a_process_that_was_got_ready_is_not_used_once_its_mounts_are_stale(make, work):
    fill(work, ".envrc", "rc")
    (work / ".bashrc").symlink_to("rc")
    sh = make()
    for name in (".envrc", "rc"):
        sh.ok("true")
        time.sleep(0.2)  # lets the next command's process get its mounts
        fill(work, "new")
        (work / "new").rename(work / name)
        assert sh.refuses(f"echo x >> {name}")
        assert (work / name).read_text() == "canary"
