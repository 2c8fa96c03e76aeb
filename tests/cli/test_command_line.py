import os
import subprocess

import pytest

from wire import Wire, script

SERVER = script("safemcp-filesystem")


def run(*args):
    return subprocess.run([SERVER, *map(str, args)], input="", capture_output=True, text=True)


def test_directories_are_expanded_ordered_and_listed_once(tmp_path):
    for name in ("a", "b", "real"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("real")
    (tmp_path / "file").touch()
    given = ["~/b", "--deny", "x", "a", "link", "a/", "absent", "file", ""]
    with Wire(SERVER, *given, cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path)}) as wire:
        listed = wire.ok("list_allowed_directories").split("\n")
        assert listed == ["Allowed directories:", *(str(tmp_path / name) for name in ("b", "a", "link", "real"))]
        assert f"Warning: Cannot access directory {tmp_path}/absent, skipping" in wire.stderr
        assert f"Warning: {tmp_path}/file is not a directory, skipping" in wire.stderr
    assert wire.process.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "status", "expected"),
    [
        (["--help"], 0, "--read-only DIR"),
        (["{}/absent"], 1, "Error: None of the specified directories are accessible"),
        (["{}", "--without", "landlok"], 1, "Did you mean 'landlock'?"),
        (["{}", "--deny", "!a"], 1, "Cannot use the rule '!a'"),
        (["{}", "--max-output", "0"], 1, "at least 256"),
        (["{}", "--read-only", "{}"], 2, "both as read-only and as writable"),
    ],
)
def test_start_up_messages(tmp_path, args, status, expected):
    done = run(*(arg.format(tmp_path) for arg in args))
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)
    assert expected in done.stdout + done.stderr


@pytest.mark.slow
def test_it_refuses_to_start_without_landlock_unless_told(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFEMCP_MAX_LANDLOCK_ABI", "0")
    refused = run(tmp_path)
    assert refused.returncode == 1
    assert "--without landlock" in refused.stderr
    assert run(tmp_path, "--without", "landlock").returncode == 0


@pytest.mark.root
def test_started_as_root_it_works_in_anothers_directory_and_files_keep_their_owner(tmp_path):
    (tmp_path / "old").write_text("old")
    for path, mode in ((tmp_path / "old", 0o600), (tmp_path, 0o700)):
        os.chown(path, 4321, 4322)
        path.chmod(mode)
    with Wire(SERVER, tmp_path) as wire:
        wire.ok("edit_file", path="old", edits=[{"oldText": "old", "newText": "new"}])
        wire.ok("create_directory", path="a/b")
        wire.ok("write_file", path="a/b/new", content="x")
    assert (tmp_path / "old").read_text() == "new"
    assert {(path.stat().st_uid, path.stat().st_gid) for path in tmp_path.rglob("*")} == {(4321, 4322)}


@pytest.mark.slow
@pytest.mark.parametrize("restriction", ["flag", "file", "flag for one file"])
def test_a_read_only_grant_inside_a_principals_directory_restricts_it(tmp_path, restriction):
    for name in ("work/docs", "others"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "work/docs/a").write_text("kept")
    listed = ["others", "work/docs"] if restriction == "file" else ["others"]
    (tmp_path / "policy.toml").write_text(f'version = 1\nread = {listed}\nprincipals.ada.write = ["work"]\n')
    flags = {"flag": ["--read-only", "work/docs"], "flag for one file": ["--read-only", "work/docs/a"], "file": []}
    with Wire(SERVER, "--policy", "policy.toml", "--principal", "ada", *flags[restriction], cwd=tmp_path) as wire:
        assert "read-only" in wire.error("write_file", path="docs/a", content="changed")
        wire.error("move_file", source="docs", destination="moved")
        assert wire.ok("read_text_file", path="docs/a") == "kept"
        wire.ok("write_file", path="b", content="new")
        assert "outside" in wire.error("list_directory", path=str(tmp_path / "others"))


@pytest.mark.parametrize(
    ("path", "expected"), [("work", "both as read-only and as writable"), ("work/absent", "it does not exist")]
)
def test_a_restriction_that_cannot_hold_stops_the_start(tmp_path, path, expected):
    (tmp_path / "work").mkdir()
    (tmp_path / "policy.toml").write_text('version = 1\nprincipals.ada.write = ["work"]\n')
    for grant in ([tmp_path / "work"], ["--policy", tmp_path / "policy.toml", "--principal", "ada"]):
        done = run(*grant, "--read-only", tmp_path / path)
        assert done.returncode and expected in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("control", ["\x1b", "\x9b", "\x85", "\u2028", "\u202e"])
def test_no_control_character_reaches_the_terminal(tmp_path, control):
    escaped = f"\\u{ord(control):04x}"
    for text in (
        f'"a{escaped}" = 1',
        f'read = ["a{escaped}"]',
        f'deny = ["!{escaped}"]',
        f'principals."{escaped}" = {{}}',
    ):
        (tmp_path / "policy.toml").write_text(f"version = 1\n{text}\n")
        done = run("--policy", tmp_path / "policy.toml")
        assert done.returncode == 1 and control not in done.stderr, text
    assert control not in run(tmp_path / f"a{control}").stderr
