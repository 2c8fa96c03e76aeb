"""What one command leaves behind must not widen the next, blind the index, or stop the sandbox."""

import os
import shutil
import subprocess
import tempfile

import pytest

from safemcp import Commands, ConfinementError

from .test_guarded_paths import fill, plain, reported, with_mounts

pytestmark = [pytest.mark.slow, pytest.mark.also_as_root]

SCANNED = ["namespaces-no-broker", "plain-no-broker"]
both = pytest.mark.parametrize("column", SCANNED, indirect=True)
every = pytest.mark.parametrize("column", ["namespaces", "plain", *SCANNED], indirect=True)


@every
def test_private_directories_inside_a_grant_cannot_be_redirected(make, work, outside, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(work))  # as when /tmp is granted
    (outside / "home").mkdir()
    (outside / "home").chmod(0o755)
    sh = make()
    sh.ok(f'state=$(echo safemcp-*); mv "$state" old; ln -s {outside} "$state"')
    assert sh(f"touch {outside}/home/made").exit_code != 0
    sh.sandbox.close()
    assert (os.listdir(outside / "home"), (outside / "home").stat().st_mode & 0o777) == ([], 0o755)


@every
def test_a_link_from_path_into_a_grant_cannot_be_redirected(make, work, outside, tmp_path, monkeypatch):
    shutil.copy("/bin/true", work / "tool")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tool").symlink_to(work / "tool")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    sh = make()
    sh.ok(f"tool; rm tool; ln -s {outside} tool")
    assert sh(f"cat {outside}/secret").stdout == b""


@pytest.mark.parametrize("column", ["plain", "plain-no-broker"], indirect=True)
def test_a_listed_program_in_a_grant_cannot_be_redirected(make, work, outside):
    shutil.copy("/bin/true", work / "tool")
    with open("/proc/self/maps") as maps:
        loader = next(line.split()[-1] for line in maps if "/ld-" in line)
    sandbox = make(commands=Commands(programs=[str(work / "tool"), "/bin/cat", loader])).sandbox
    (work / "tool").unlink()
    (work / "tool").symlink_to(outside)
    result = sandbox.run(["/bin/cat", outside / "secret"])
    assert (result.exit_code, result.stdout) == (1, b"")


@every
@pytest.mark.parametrize(
    "script",
    [
        "touch f; ln -s f/x .envrc",
        "ln -s loop loop; ln -s loop/x .envrc",
        "ln -s $(printf %0300d 0) .envrc",
        "mkdir a; touch a/.envrc; chmod 0 a",
    ],
)
def test_no_tree_stops_later_commands(sh, script):
    assert sh(script).denials
    assert sh.ok("echo still") == "still"


GO_DEEP = "n=$(printf %0200d 0); for i in $(seq 22); do mkdir -p $n; cd $n; done"


@with_mounts
def test_a_tree_too_deep_to_search_is_masked(sh):
    assert sh(f"{GO_DEEP}; echo canary | tee .netrc .envrc").denials
    assert b"canary" not in sh(f"{GO_DEEP}; cat .netrc").stdout
    assert sh.ok("echo still") == "still"


@plain
@pytest.mark.parametrize("made", ["before the start", "by the host", "by a command"])
def test_with_neither_layer_a_tree_too_deep_to_search_stops_commands_until_it_is_removed(make, work, made):
    script = f"{GO_DEEP}; echo canary > .netrc; cat .netrc"
    sh = None if made == "before the start" else make()
    if made == "by a command":
        assert sh(script).denials
    else:
        assert subprocess.check_output(["bash", "-c", script], cwd=work) == b"canary\n"
    with pytest.raises(ConfinementError, match=r"too deep to be searched.*\nRemove it"):
        make()("true") if sh is None else sh(f"{GO_DEEP}; cat .netrc")
    subprocess.run(["rm", "-r", "0" * 200], cwd=work, check=True)
    assert (sh or make()).ok("echo again") == "again"


@plain
@pytest.mark.parametrize("mode", [0o000, 0o300])
def test_with_neither_layer_a_credential_store_is_not_read_by_unlocking_its_directory(make, work, mode):
    fill(work, "locked/.netrc")
    (work / "locked").chmod(mode)
    try:
        with pytest.raises(ConfinementError, match="holds credentials" if os.geteuid() == 0 else "cannot be listed"):
            make()
    finally:
        (work / "locked").chmod(0o700)


@plain
def test_a_change_in_a_directory_that_is_locked_again_is_reported(make, work):
    fill(work, "a/.envrc")
    sh = make()
    sh("chmod 0 a")
    script = "import os; os.chmod('a', 0o700); open('a/.envrc', 'w').close(); os.chmod('a', 0)"
    assert reported(sh.sandbox.run(["python3", "-c", script]), work) & {"a", "a/.envrc"}


@both
def test_long_names_do_not_lose_the_report(sh, work):
    deep = "/".join(["\N{GRINNING FACE}" * 60] * 14)
    result = sh(f"touch .envrc; mkdir -p {deep}; cd {deep}; for i in $(seq 30); do mkdir $i; touch $i/.envrc; done")
    assert ".envrc" in reported(result, work)


@both
@pytest.mark.parametrize(
    "script",
    [
        """python3 -c 'import ctypes; assert not ctypes.CDLL(None).renameat2(-100, b"a", -100, b"b", 2)'""",
        'python3 -c \'import os; os.mkdir("a/x"); os.rmdir("a/x"); os.rmdir("a"); os.symlink("b", "a")\'',
    ],
    ids=["exchange", "link"],
)
def test_swapping_directories_does_not_blind_the_index(make, work, script):
    (work / "a").mkdir()
    (work / "b/x").mkdir(parents=True)
    sh = make()
    sh.ok(script.replace("import os;", 'import os; os.mkdir("busy"); import time; time.sleep(0.01);'))
    assert reported(sh("mkdir -p b/x; touch b/x/.envrc"), work) == {"b/x/.envrc"}


@plain
def test_locking_a_directory_does_not_blind_the_index(make, work):
    (work / "a").mkdir()
    sh = make()
    script = "os.mkdir('busy'); time.sleep(0.01); os.mkdir('a/b'); os.chmod('a', 0)"
    sh.sandbox.run(["python3", "-c", f"import os, time; {script}"])
    assert "a/b/.envrc" in reported(sh("chmod 700 a; touch a/b/.envrc"), work)


@plain
def test_a_write_through_a_new_hard_link_is_reported(make, work):
    fill(work, ".git/config")
    assert reported(make()("ln .git/config alias; echo x >> alias; rm alias"), work) == {".git/config"}


@both
def test_a_link_that_supplies_protected_names_is_reported(sh, work):
    assert reported(sh("mkdir -p x/fish; touch x/fish/config.fish; ln -s x .config"), work) == {".config"}


@plain
def test_a_commands_own_credential_name_does_not_excuse_the_hosts(sh, work):
    sh.ok("mkdir .aws; touch .aws/config")
    sh.ok("true")
    fill(work, ".aws/credentials")
    with pytest.raises(ConfinementError, match="holds credentials"):
        sh("cat .aws/credentials")


@with_mounts
def test_files_are_renamed_and_linked_across_pinned_directories(make, work):
    fill(work, "a/b/.vscode/settings.json", "a/b/file")
    sh = make()
    sh.ok("""python3 -c 'import os; os.rename("a/b/file", "file"); os.link("file", "a/again")'""")
    assert sh("mv a z || mv a/b a/c").exit_code != 0


@pytest.mark.parametrize("column", ["namespaces-abi2"], indirect=True)
def test_an_interrupt_does_not_end_the_supervisor(sh):
    assert sh.ok("kill -INT 1; sleep 0.1; echo still") == "still"
