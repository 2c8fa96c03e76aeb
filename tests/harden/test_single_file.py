"""A writable grant of one file, for `harden`, `safemcp run` and `Sandbox`."""

import contextlib
import os
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from safemcp import Policy, PolicyError, Root, Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.also_as_root]

SAFEMCP = Path(sys.executable).with_name("safemcp")
WAYS = ["harden", "namespaces", "landlock"]
# A rule against reading makes the broker open every file itself.
DENY = pytest.mark.parametrize("deny", [[], ["*.key"]], ids=["landlock reads", "broker reads"])

ATTEMPTS = """
    import os, sqlite3, subprocess
    attempts = {
        "read": lambda: open("diary").read(),
        "read below": lambda: open("sub/diary").read(),
        "list": lambda: os.listdir(".").index("diary"),
        "run": lambda: subprocess.run(["./program"], check=True),
        "follow": lambda: open("shop.db-shm").read(),
        "attach": lambda: sqlite3.connect("shop.db").execute("VACUUM INTO 'copy.db'"),
        "make to read": lambda: os.open("made", os.O_RDONLY | os.O_CREAT),
        "empty": lambda: os.open("sub/diary", os.O_RDONLY | os.O_TRUNC),
        "append": lambda: open("diary", "a").write("more"),
        "near name": lambda: open("shop.db-wal2", "w"),
        "directory": lambda: os.mkdir("shop.db-wal"),
        "link": lambda: os.link("diary", "shop.db-journal"),
        "chmod": lambda: os.chmod("diary", 0o600),
        "move": lambda: os.rename("program", "moved"),
        "remove": lambda: os.unlink("diary"),
        "remove the file": lambda: os.unlink("shop.db"),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
            print(name)
        except (OSError, ValueError, sqlite3.Error):
            pass
"""


@pytest.fixture
def database(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/shop.db").touch()
    return tmp_path / "data/shop.db"


def start(way, database, body, deny=(), read=()):
    """The program works in the database's directory. `harden` finds its script there too."""
    source = f"import os\nos.chdir({str(database.parent)!r})\n{textwrap.dedent(body)}"
    command = [sys.executable, "-c", source]
    if way == "harden":
        policy = f"Policy(write=[{str(database)!r}], deny={list(deny)}, read={list(map(str, read))})"
        database.with_name("server.py").write_text(f"from safemcp import Policy, harden\nharden({policy})\n{source}")
        command = [sys.executable, database.with_name("server.py")]
    elif way != "unconfined":
        flags = [*(f"--deny={glob}" for glob in deny), *(f"--read-only={path}" for path in read)]
        flags += ["--without=namespaces"] if way == "landlock" else []
        command = [SAFEMCP, "run", "--write", database, *flags, "--", *command]
    env = os.environ | {"XDG_CACHE_HOME": str(database.parents[1] / "cache")}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=database.parents[1], env=env, text=True, **pipes)


def run(*arguments, **options):
    with start(*arguments, **options) as process:
        return process.communicate()


def on_the_host(database, statement):
    with contextlib.closing(sqlite3.connect(database, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@pytest.mark.parametrize(("way", "deny"), [*((way, []) for way in WAYS), ("landlock", ["*.key"])])
def test_sqlite_works_in_each_journal_mode_and_shares_with_the_host(way, deny, database):
    body = """
        import sqlite3
        db = sqlite3.connect("shop.db", isolation_level=None)
        db.execute("CREATE TABLE modes (name)")
        for mode in ("persist", "truncate", "delete", "wal"):
            db.execute("INSERT INTO modes VALUES (?)", db.execute(f"PRAGMA journal_mode={mode}").fetchone())
        print("written", flush=True)
        input()
        print(db.execute("SELECT count(*) FROM modes").fetchone()[0])
        db.execute("VACUUM")
        db.close()
    """
    with start(way, database, body, deny) as process:
        assert process.stdout.readline() == "written\n", process.stderr.read()
        assert on_the_host(database, "SELECT * FROM modes") == [("persist",), ("truncate",), ("delete",), ("wal",)]
        on_the_host(database, "INSERT INTO modes VALUES ('host')")
        assert process.communicate("\n") == ("5\n", "")
    assert [path.name for path in database.parent.glob("shop*")] == ["shop.db"]


@pytest.mark.parametrize("way", ["harden", "namespaces"])
def test_a_crash_is_rolled_back_from_the_journal(way, database):
    on_the_host(database, "CREATE TABLE fruit AS SELECT 'pear' AS name")
    crash = """
        import sqlite3
        db = sqlite3.connect("shop.db")
        db.execute("PRAGMA cache_size=1")
        db.execute("UPDATE fruit SET name = 'half done'")
        db.executemany("INSERT INTO fruit VALUES (?)", [["x" * 4000]] * 100)
        os._exit(1)
    """
    run(way, database, crash)
    assert b"half done" in database.read_bytes()
    out, err = run(way, database, "import sqlite3; print(*sqlite3.connect('shop.db').execute('SELECT * FROM fruit'))")
    assert out == "('pear',)\n", err


def furnish(directory):
    (directory / "sub").mkdir()
    for name in ("diary", "sub/diary", "program"):
        (directory / name).write_text("#!/bin/sh\n")
        (directory / name).chmod(0o755)
    (directory / "shop.db-shm").symlink_to("diary")


def state(directory):
    files = (path for path in directory.rglob("*") if path.name != "server.py")
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in files}


def test_each_attempt_works_unconfined(database):
    furnish(database.parent)
    out, err = run("unconfined", database, ATTEMPTS)
    assert len(out.splitlines()) == ATTEMPTS.count("lambda"), (out, err)


@DENY
@pytest.mark.parametrize("way", WAYS)
def test_nothing_else_in_the_directory_opens(way, deny, database):
    furnish(database.parent)
    before = state(database.parent)
    out, err = run(way, database, ATTEMPTS, deny)
    assert out.splitlines() == (["list"] if way == "harden" else []), err  # Python lists its script's directory
    assert state(database.parent) == before
    assert f"--write {database.parent}." in err


@pytest.mark.parametrize(("way", "deny"), [("namespaces", []), ("landlock", ["*.key"])])
def test_the_directory_can_be_read_only(way, deny, database):
    furnish(database.parent)
    database.with_name("shop.db-shm").unlink()
    before = state(database.parent)
    out, err = run(way, database, ATTEMPTS, deny, read=[database.parent])
    assert out.splitlines() == ["read", "read below", "list", "run"], err
    assert state(database.parent) == before
    run(
        way,
        database,
        "import sqlite3; sqlite3.connect('shop.db').execute('CREATE TABLE t (c)')",
        deny,
        [database.parent],
    )
    assert on_the_host(database, "SELECT * FROM t") == []


@pytest.mark.parametrize("without", [[], ["namespaces"]])
def test_in_a_sandbox(without, database):
    with Sandbox(Policy(write=[database], without=without)) as sandbox:
        script = (
            'echo one > "$0"; echo two >> "$0"; echo 123 > "$0-wal"; stat -c %s "$0-wal"; cat "$0-wal"; rm -f "$0-wal"'
        )
        assert sandbox.run(["sh", "-ec", script, database], tty=True).stdout.split() == [b"4", b"123"]
        replaced = sandbox.run(["sed", "-i", "s/one/1/", database])
        assert replaced.exit_code and f"--write {database.parent}" in replaced.denials[0].message
        for name in (database, f"{database}-wal"):
            assert sandbox.run(["sh", "-c", 'echo three > "$0"', name], read_only=True).exit_code
    assert database.read_text() == "one\ntwo\n"
    assert os.listdir(database.parent) == ["shop.db"]


def test_a_change_can_be_undone(database):
    on_the_host(database, "CREATE TABLE fruit (name)")
    top = database.parents[1]
    env = os.environ | {"XDG_CACHE_HOME": str(top / "cache"), "XDG_STATE_HOME": str(top / "state")}
    drop = [sys.executable, "-c", f"import sqlite3; sqlite3.connect({str(database)!r}).execute('DROP TABLE fruit')"]
    subprocess.run([SAFEMCP, "run", database, "--undo", "--", *drop], env=env, check=True)
    assert on_the_host(database, "SELECT name FROM sqlite_master") == []
    subprocess.run([SAFEMCP, "undo", database.parent], env=env, check=True)
    assert on_the_host(database, "SELECT name FROM sqlite_master") == [("fruit",)]


def test_without_the_broker_it_says_what_will_not_work(database):
    with Sandbox(Policy(write=[database], without=["broker"])) as sandbox:
        assert any("SQLite" in warning for warning in sandbox.warnings)
        sandbox.run(["sh", "-c", 'echo one > "$0"', database])
    assert database.read_text() == "one\n"


def test_root_replaces_files_and_so_refuses_one(database):
    with pytest.raises(PolicyError, match="grant a directory"):
        Root(Policy(write=[database]))
