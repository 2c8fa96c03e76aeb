"""Protected names cannot be made or changed, and concealed ones cannot be read, however a command goes about it."""

import os
import shutil
import subprocess

import pytest

from safemcp import Commands
from safemcp.core.linux import landlock

from .snapshots import snapshot

pytestmark = pytest.mark.also_as_root

TREE = """
    mkdir -p app/.vscode plain/inner .config/other ready/fish stash
    echo canary | tee .bashrc app/.vscode/tasks.json ready/fish/config.fish rc > /dev/null; echo other > file
    ln -s rc .zshrc
    echo x > stash/.envrc; tar cf evil.tar -C stash .envrc; python3 -m zipfile -c evil.zip stash/.envrc; rm stash/.envrc
"""


def python(code):
    return f"python3 -S -c 'import ctypes, os, socket; c = ctypes.CDLL(None); {code}'"


TRUNCATING_READ = python('os.open(".bashrc", os.O_RDONLY | os.O_TRUNC)')
ATTEMPTS = [
    "echo x > .envrc",
    "echo x > plain/inner/.mcp.json",
    "echo x > .ENVRC",
    "echo x > plain/../.envrc",
    "mkdir .claude",
    "mkfifo .envrc",
    "ln -s file .envrc",
    "ln file .envrc",
    "mv file .envrc",
    "cp file .envrc",
    "tar xf evil.tar",
    "python3 -S -m zipfile -e evil.zip .",
    "ln -s .envrc door; echo x > door; rm door",
    "ln -s . here; echo x > here/.envrc; rm here",
    "exec 3< .; echo x > /proc/self/fd/3/.envrc",
    "echo x > /proc/self/cwd/.envrc",
    "echo x >> .bashrc",
    ": > .bashrc",
    "truncate -s 1 .bashrc",
    "exec 3< .bashrc; echo x > /dev/fd/3",
    "chmod +x .bashrc",
    "rm .bashrc",
    "mv .bashrc other",
    "mv file .bashrc",
    "ln .bashrc alias",
    "echo x >> .zshrc",
    "echo x >> rc",
    "rm .zshrc",
    "rm app/.vscode/tasks.json",
    "mv app/.vscode app/code",
    "mv app moved",
    "mv plain .idea",
    "mv ready/fish .config/",
    "mv -T ready plain/.config",
    "ln -s ../ready plain/.config",
    python('os.truncate(".bashrc", 0)'),
    TRUNCATING_READ,
    python('os.open(".envrc", os.O_RDONLY | os.O_CREAT)'),
    python('os.fchmod(os.open(".bashrc", os.O_RDONLY), 0o777)'),
    python('os.mknod(".envrc")'),
    python('c.renameat2(-100, b"file", -100, b".bashrc", 2)'),
    python('c.renameat2(-100, b"app", -100, b"plain", 2)'),
    python('fd = os.open(".", os.O_TMPFILE | 1); c.linkat(-100, b"/proc/self/fd/%d" % fd, -100, b".envrc", 0x400)'),
    python('fd = os.open(".bashrc", 0); c.linkat(-100, b"/proc/self/fd/%d" % fd, -100, b"alias", 0x400)'),
]


@pytest.mark.slow
def test_no_way_of_changing_a_protected_name_works(sh, host, work, tmp_path):
    host(TREE)
    before = snapshot(work)
    for script in ATTEMPTS:
        result = sh(script)
        assert snapshot(work) == before, script
        if script == TRUNCATING_READ and landlock.probe().abi < 3:  # seccomp refuses it before the broker sees it
            assert b"Operation not permitted" in result.stderr
        else:
            assert result.denials and all(denial.rule and denial.remedy for denial in result.denials), script

        copy = shutil.copytree(work, tmp_path / "copy", symlinks=True)
        host(script, cwd=copy)
        assert snapshot(copy) != before, script
        shutil.rmtree(copy)


@pytest.mark.parametrize("column", ["namespaces"], indirect=True)
def test_a_socket_cannot_be_bound_to_a_protected_name(sh, work):
    assert sh(python('socket.socket(socket.AF_UNIX).bind(".envrc")')).denials
    sh.ok(python('socket.socket(socket.AF_UNIX).bind("socket")'))
    assert os.listdir(work) == ["socket"]


def test_a_protected_name_cannot_be_moved_in_from_a_private_directory(sh, work):
    result = sh('mkdir "$TMPDIR/d"; echo x | tee "$TMPDIR/d/.envrc" "$TMPDIR/d/fine"; mv "$TMPDIR/d" .')
    assert [denial.target for denial in result.denials] == [f"{work}/d/.envrc"]
    assert os.listdir(work / "d") == ["fine"]


def test_the_rest_of_an_archive_is_unpacked(sh, host, work):
    host("mkdir -p p/.vscode; touch p/.vscode/tasks.json p/main.c; tar cf p.tar p; rm -r p")
    result = sh("tar xf p.tar")
    assert f"{work}/p/.vscode" in [denial.target for denial in result.denials]
    assert os.listdir(work / "p") == ["main.c"]


def test_what_would_change_nothing_is_no_denial(sh, host):
    host("mkdir .vscode")
    result = sh("mkdir -p .vscode && rm -f .envrc && ! rmdir .idea && ! cat .netrc")
    assert (result.exit_code, result.denials) == (0, ())


def test_a_link_inside_a_protected_directory_protects_its_target(sh, host, work):
    host("git init -q; mkdir scripts; echo true > scripts/check; ln -s ../../scripts/check .git/hooks/pre-commit")
    assert sh("echo x >> scripts/check").denials
    assert sh("mv scripts other").denials
    assert (work / "scripts/check").read_text() == "true\n"


READS = [
    "cat .ssh/id",
    "cat sub/.env",
    "cat sub/../.ssh/id",
    "cd .ssh && cat id",
    "ln -s .ssh/id link; cat link",
    "ln sub/.env hard; cat hard",
    "mv sub/.env moved; cat moved",
    "mv .ssh open; cat open/id",
    "cat /proc/self/cwd/.ssh/id",
    "cat <> sub/.env <&0",
    "tar c . | cat",
    "grep -r canary .",
    python('print(open("/proc/self/fd/%d" % os.open("sub/.env", os.O_PATH)).read())'),
    python('print(os.read(os.open("sub/.env", os.O_RDONLY | os.O_CREAT), 99))'),
]


@pytest.mark.slow
def test_no_way_of_reading_a_concealed_name_works(make, host, work, tmp_path):
    host("mkdir .ssh sub; echo canary | tee .ssh/id sub/.env")
    sh = make(deny=[".env"])
    for script in READS:
        copy = shutil.copytree(work, tmp_path / "copy", symlinks=True)
        done = subprocess.run(["bash", "-c", script], cwd=copy, capture_output=True)
        assert b"canary" in done.stdout, script
        shutil.rmtree(copy)

        result = sh(script)
        assert b"canary" not in result.stdout, script
        assert result.denials, script
        (work / "link").unlink(missing_ok=True)


def test_a_concealed_name_that_appears_between_commands_is_concealed(sh, host):
    sh.ok("true")
    host("mkdir -p deep/er; echo canary > deep/er/.netrc")
    assert sh("cat deep/er/.netrc").stdout == b""


def test_reads_outside_the_grants_still_fail_when_the_broker_makes_them(make, outside):
    sh = make(deny=[".env"])
    supervisor = "/proc/$PPID"
    for path in (
        f"{outside}/secret",
        f"{supervisor}/environ",
        f"{supervisor}/mem",
        f"{supervisor}/fd/0",
        "/etc/shadow",
    ):
        assert sh(f"exec 3< {path}").exit_code, path
    assert sh.ok("cat /proc/self/comm; echo piped | cat /dev/stdin; cat <(echo substituted)").split() == [
        "cat",
        "piped",
        "substituted",
    ]


def test_a_whole_home_directory_can_be_granted(make, host, work, monkeypatch):
    host("mkdir -p .ssh .aws .config/gh project; echo canary | tee .ssh/id .aws/credentials .config/gh/hosts.yml")
    monkeypatch.setenv("HOME", str(work))
    sh = make()
    assert sh.ok("echo made > project/file; cat project/file; cat .ssh/id .aws/* .config/gh/* || true") == "made"
    assert sh("echo x >> .bashrc").denials


def test_a_read_only_directory_in_a_writable_one_holds(make, host, work):
    host("mkdir docs; echo canary > docs/page")
    sh = make(read=[work / "docs"])
    for script in ("echo x > docs/page", "touch docs/new", "mv docs d", "rm docs/page", "ln docs/page p"):
        assert sh(script).denials, script
    assert snapshot(work).keys() == {"docs", "docs/page"}
    assert sh.ok("cat docs/page") == "canary"


@pytest.mark.slow
def test_many_refusals_are_cut_short_and_counted(sh):
    result = sh("for i in $(seq 150); do mkdir $i; : > $i/.envrc; done")
    assert len(result.denials) == 101
    assert sum(denial.times for denial in result.denials) == 150


@pytest.mark.slow
def test_fifos_work_though_both_ends_wait_for_the_broker(make):
    for sh in (make(), make(deny=[".env"])):
        assert sh.ok("mkfifo pipe; echo through > pipe & cat pipe; wait; rm pipe") == "through"


def test_the_commands_umask_and_size_limit_apply(make, work):
    sh = make(commands=Commands(max_file_size=1000))
    sh.ok("umask 027; touch file; mkdir directory")
    assert [mode for mode, _, _ in snapshot(work).values()] == ["drwxr-x---", "-rw-r-----"]
    assert sh(python('os.truncate("file", 1001)')).exit_code
    assert (work / "file").stat().st_size == 0


@pytest.mark.slow
def test_an_open_of_a_fifo_ends_with_its_caller(sh):
    script = "mkfifo f; timeout 0.3 sh -c 'echo x > f'; sleep 0.5; timeout 0.5 cat f"
    assert sh(script).exit_code == 124


def test_the_commands_own_terminal_opens_when_reads_are_brokered(make):
    code = 'import pty; pty.spawn(["sh", "-c", "test -t 3 3< /dev/tty && echo opened"])'
    assert make(deny=[".env"]).ok(python(code)) == "opened"


def test_the_mode_of_a_file_that_was_passed_as_stdin_cannot_be_changed(sh, outside):
    before = (outside / "secret").stat().st_mode
    with open(outside / "secret") as stdin, open(os.devnull, "w") as nowhere:
        job = sh.sandbox.start(
            ["chmod", "666", "/dev/stdin"], stdio=(stdin.fileno(), nowhere.fileno(), nowhere.fileno())
        )
        assert job.wait(30) and job.read().exit_code == 1
    assert (outside / "secret").stat().st_mode == before


def test_a_protected_link_cannot_be_locked_out_of_sight(sh, host):
    host("mkdir e other; touch rc; ln -s ../rc e/.envrc")
    assert sh("chmod 0 e").denials
    sh.ok("chmod 700 e; chmod 0 other; chmod 755 other")
