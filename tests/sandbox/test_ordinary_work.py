"""A sandbox that people switch off protects nobody. All of this works with no flags."""

import os
import shutil
import subprocess

import pytest

from safemcp import AccessDenied
from safemcp.core.linux import landlock

pytestmark = pytest.mark.also_as_root

with_namespaces = pytest.mark.parametrize("column", ["namespaces", "namespaces-abi2", "gvisor"], indirect=True)


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


@pytest.mark.slow
def test_pytest_and_asyncio(sh, work):
    (work / "test_it.py").write_text("""
import asyncio, concurrent.futures, getpass, pty, sqlite3, ssl, subprocess, os

def test_it(tmp_path):
    async def main():
        child = await asyncio.create_subprocess_exec("sleep", "100")
        child.terminate()
        return await child.wait(), await asyncio.to_thread(int, "1")
    assert asyncio.run(main()) == (-15, 1)
    sqlite3.connect(tmp_path / "db").execute("create table t (a)")
    ssl.create_default_context()
    master, slave = pty.openpty()
    subprocess.run("test -t 1 && stty rows 5 <&1 && echo tty", shell=True, stdout=slave, check=True)
    assert os.read(master, 3) == b"tty"
""")
    assert "1 passed" in sh.ok("python3 -m pytest -q -p no:safemcp")


@pytest.mark.slow
@pytest.mark.parametrize("column", ["namespaces", "plain"], indirect=True)
def test_a_virtualenv_with_pip(sh):
    assert "pip" in sh.ok("python3 -m venv .venv && .venv/bin/pip --version")


@pytest.mark.slow
def test_multiprocessing(make, column, work):
    sh = make() if column.startswith("namespaces") else make(write=[work, "/dev/shm"], unprotect=["/dev/shm"])
    code = "import multiprocessing as m; print(m.get_context('fork').Pool(2).map(abs, [-1, -2]))"
    assert sh.ok(f'python3 -c "{code}"') == "[1, 2]"


@pytest.mark.slow
@needs("node", "npm")
def test_node_and_npm(sh, work):
    (work / "dep").mkdir()
    (work / "dep/package.json").write_text('{"name": "dep", "version": "1.0.0"}')
    (work / "dep/index.js").write_text("module.exports = require('child_process').execSync('echo 42') + ''")
    script = """
    (cd dep && npm pack --silent) >/dev/null
    npm init -y >/dev/null && npm install --offline --no-audit ./dep/dep-1.0.0.tgz >/dev/null
    npm pkg set scripts.test="node -p 'require(\\"dep\\")'" && npm test --silent
    """
    assert sh.ok(script) == "42"


@pytest.mark.slow
@needs("make", "gcc")
def test_make_and_gcc(sh, work):
    (work / "hello.c").write_text('#include <stdio.h>\nint main(void) { puts("hello"); }\n')
    (work / "Makefile").write_text("out/hello: hello\n\tinstall -D -m 755 $< $@\n")
    assert sh.ok("make -sj2 && out/hello") == "hello"


def test_git_that_only_reads(make, work):
    (work / "f").write_text("one\n")
    setup = (
        "git init -q && git add f && git -c user.name=a -c user.email=a@example.com commit -qm first && echo two >> f"
    )
    subprocess.run(setup, shell=True, cwd=work, check=True)
    result = make()("git status --short && git log --format=%s && git diff | tail -1 && git blame -s f | wc -l")
    assert (result.stdout, result.denials) == (b" M f\nfirst\n+two\n2\n", ())


def test_tar_and_metadata(sh, work):
    sh.ok("""
    mkdir -p a/b; echo x > a/b/f; chmod 750 a/b/f; touch -d 2001-02-03 a/b/f; ln -s b/f a/link; touch -h a/link
    tar czf a.tgz a; mkdir out; tar xzpf a.tgz -C out --no-same-owner; cp -a out/a copy; sed -i s/x/y/ a/b/f
    python3 -c "import shutil; shutil.copytree('copy', 'again', symlinks=True)"; chmod -R u+w again; mv again out/
    """)
    status = (work / "out/again/link").stat()
    assert (status.st_mode & 0o777, status.st_mtime < 1e9) == (0o750, True)
    assert (work / "a/b/f").stat().st_mode & 0o777 == 0o750


def test_truncating_by_name(sh, work, column):
    """Before Landlock judged it, in ABI 3, only mounts or the broker can keep it inside the grants."""
    (work / "f").write_text("12345")
    result = sh("python3 -ISc \"import os; os.truncate('f', 2)\"")
    if column == "plain-no-broker" and "truncate" not in landlock.probe().features:
        assert (b"Operation not permitted" in result.stderr, (work / "f").read_text()) == (True, "12345")
    else:
        assert (result.stderr, (work / "f").read_text()) == (b"", "12")
    sh.ok("truncate -s 1 f")  # it uses ftruncate
    assert (work / "f").read_text() == "1"


@pytest.mark.parametrize("column", ["namespaces", "plain", "namespaces-abi2", "plain-abi2"], indirect=True)
def test_truncating_in_an_open_for_reading_needs_abi_3(sh, work):
    (work / "f").write_text("12345")
    result = sh("python3 -ISc \"import os; os.open('f', os.O_RDONLY | os.O_TRUNC)\"")
    refused = b"Operation not permitted" in result.stderr
    assert (refused, (work / "f").read_text()) == ((False, "") if landlock.probe().abi >= 3 else (True, "12345"))


def test_pipes_signals_and_devices(sh):
    script = """
    diff <(echo a) <(echo a); mkfifo p; echo fifo > p & cat p; (yes || echo "sigpipe $?" >&2) 2>e | head -1; cat e
    head -c4 /dev/urandom | wc -c; echo out > /dev/stdout; cat <<< here
    timeout 0.05 sleep 100 || echo $?; sleep 100 & kill $!; wait $! || echo $?
    """
    assert sh.ok(script).split() == ["fifo", "y", "sigpipe", "141", "4", "out", "here", "124", "143"]


@with_namespaces
@pytest.mark.parametrize(
    "address", ["socket.AF_INET, ('localhost', 8123)", "socket.AF_UNIX, '/tmp/s'", "socket.AF_UNIX, 's'"]
)
def test_its_own_processes_talk_over_sockets(sh, address):
    code = f"""
import os, socket
family, address = {address}
server = socket.socket(family); server.bind(address); server.listen()
if os.fork() == 0:
    client = socket.socket(family); client.connect(address); client.send(b"hi"); os._exit(0)
print(server.accept()[0].recv(2).decode())
"""
    assert sh.ok("python3 -", stdin=code.encode()) == "hi"


@pytest.mark.slow
def test_home_and_temp_are_private_and_last_as_long_as_the_sandbox(make, tmp_path, monkeypatch):
    (temp := tmp_path / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temp))
    sh = make()
    sh.ok("mkdir -p $XDG_CACHE_HOME/ro; echo 1 > ~/a; echo 2 > $TMPDIR/b; touch ~/.cache/ro/f; chmod 500 ~/.cache/ro")
    assert sh.ok("cat ~/a $TMPDIR/b") == "1\n2"
    other = make(options={"home": tmp_path / "kept"})
    assert other("cat ~/a || cat $TMPDIR/b || ! touch ~/mine").exit_code == 1
    sh.sandbox.close()
    other.sandbox.close()
    assert (list(temp.iterdir()), os.listdir(tmp_path / "kept")) == ([], ["mine"])


def test_argv_cwd_and_stdin_pass_untouched(make, work, outside, tmp_path, column):
    (work / "sub dir").mkdir()
    (tmp_path / "link").symlink_to(work)
    sh = make(write=[tmp_path / "link"])
    words = ["$(id)", "a b", "*", "\n", "é", "x" * 100_000, os.fsdecode(b"\xff")]
    if column == "gvisor":
        with pytest.raises(ValueError, match="only UTF-8"):
            sh.sandbox.run(["echo", words.pop()])
    assert sh.sandbox.run(["printf", "%s\\0", *words]).stdout == b"".join(os.fsencode(w) + b"\0" for w in words)
    assert sh.ok(f"pwd; cd {tmp_path}/link; echo *", cwd="sub dir") == f"{work}/sub dir\nsub dir"
    data = os.urandom(3 << 20)
    assert sh.sandbox.run(["cat"], stdin=data, max_output=len(data)).stdout == data
    assert sh.ok("true", stdin=data) == ""
    with pytest.raises(AccessDenied):
        sh("true", cwd=outside)
    with pytest.raises(FileNotFoundError, match="working directory"):
        sh("true", cwd="absent")
    missing = sh.sandbox.run(["no-such-program"])
    assert (missing.exit_code, b"no-such-program" in missing.stderr) == (127, True)


@pytest.mark.root
def test_started_as_root_it_becomes_the_owner(make, work, column):
    (work / "theirs").write_text("old")
    for path, mode in ((work / "theirs", 0o600), (work, 0o700)):
        os.chown(path, 4321, 4322)
        path.chmod(mode)
    assert make().ok("echo new > theirs; touch made; chmod 600 made; id -u > /dev/stdout; id -G") == (
        "0\n0" if column == "gvisor" else "4321\n4322"
    )
    assert {(path.stat().st_uid, path.stat().st_gid) for path in work.iterdir()} == {(4321, 4322)}
