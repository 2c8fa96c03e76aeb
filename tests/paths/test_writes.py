import errno
import os
import signal
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from safemcp import AccessDenied

pytestmark = pytest.mark.also_as_root

ACL = "system.posix_acl_access"


def acl(owner):
    entries = [(1, owner, -1), (2, 4, 4242), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def program(code, top):
    return [sys.executable, "-c", f"import os, sys, safemcp\nroot = safemcp.Root(sys.argv[1])\n{code}", str(top)]


def through_open(root, path):
    with root.open(path, "w") as file:
        file.write("OLD")


@pytest.fixture(
    params=[lambda r, p: r.write_text(p, "OLD"), lambda r, p: r.update(p, bytes.upper), through_open],
    ids=["write", "update", "open"],
)
def rewrite(request, root):
    return lambda path: request.param(root, path)


@pytest.fixture
def file(top):
    (top / "file").write_text("old")
    return top / "file"


@pytest.fixture(params=["unnamed", "named"])
def drafts(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # fails, as on a filesystem without it


def test_mode_xattrs_and_acl_are_kept(rewrite, file, drafts):
    os.setxattr(file, "user.note", b"kept")
    os.setxattr(file, ACL, acl(7))
    rewrite("file")
    assert (file.read_text(), file.stat().st_mode & 0o7777) == ("OLD", 0o740)
    assert (os.getxattr(file, "user.note"), os.getxattr(file, ACL)) == (b"kept", acl(7))
    assert os.listdir(file.parent) == ["file"]


def test_a_default_acl_does_not_widen_an_existing_file(rewrite, top, file):
    os.setxattr(top, "system.posix_acl_default", acl(7))
    rewrite("file")
    assert ACL not in os.listxattr(file)


def test_a_read_only_copy_keeps_its_xattrs(root, top, file):
    os.setxattr(file, ACL, acl(6))
    os.setxattr(file, "user.note", b"kept")
    file.chmod(0o440)
    root.copy("file", "copy")
    assert os.getxattr(top / "copy", "user.note") == b"kept"


def test_setuid_never_passes_to_new_content(root, rewrite, top, file):
    file.chmod(0o6755)
    root.copy("file", "copy")
    rewrite("file")
    assert (file.stat().st_mode & 0o7777, (top / "copy").stat().st_mode & 0o7777) == (0o2755, 0o755)


@pytest.mark.root
def test_owners_are_kept_and_new_files_belong_to_the_directorys_owner(root, rewrite, top, file):
    os.chown(top, 4000, 4001)
    os.chown(file, 4002, 4003)
    rewrite("file")
    root.mkdir("a/b", parents=True)
    root.write_text("a/b/new", "")
    root.copy("a", "c")
    owners = {path: (path.stat().st_uid, path.stat().st_gid) for path in top.rglob("*")}
    assert owners.pop(file) == (4002, 4003)
    assert set(owners.values()) == {(4000, 4001)}


def test_hard_links_are_broken(root, rewrite, tmp_path, file):
    os.link(file, tmp_path / "outside")
    with pytest.raises(OSError, match="hard links"):
        root.chmod("file", 0o777)
    rewrite("file")
    assert (file.read_text(), (tmp_path / "outside").read_text()) == ("OLD", "old")


def test_the_longest_name(rewrite, top, file, drafts, snapshot):
    file.rename(top / ("n" * 255))
    rewrite("n" * 255)
    assert snapshot(top) == {"n" * 255: "OLD"}


def test_a_read_only_file_is_refused_until_its_mode_is_changed(root, rewrite, file):
    file.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        rewrite("file")
    assert file.read_text() == "old"
    root.chmod("file", 0)
    root.chmod("file", 0o644)
    rewrite("file")
    assert file.read_text() == "OLD"


@pytest.mark.parametrize(
    "code",
    [
        "file = root.open('file', 'wb'); file.write(bytes(1 << 20)); file.flush(); os.kill(os.getpid(), 9)",
        "os.fsync = lambda fd: os.kill(os.getpid(), 9); root.write_text('file', 'new')",
    ],
)
def test_a_kill_leaves_the_old_file_and_no_litter(top, file, snapshot, code):
    assert subprocess.run(program(code, top)).returncode == -signal.SIGKILL
    assert snapshot(top) == {"file": "old"}


OVERFILL = """
root.write_text("file", "old")
root.mkdir("tree")
root.write_bytes("tree/big", bytes(150_000))
{limit}
def stream(mode, piece):
    with root.open("file", mode) as file:
        for _ in range(300):
            file.write(piece)
def careless():
    file = root.open("file", "wb")
    try:
        file.write(bytes(300_000))
    finally:
        file.close()
for act in (
    lambda: root.write_bytes("file", bytes(300_000)),
    lambda: root.write_bytes("new", bytes(300_000)),
    lambda: root.write_bytes("file", bytes(300_000), append=True),
    lambda: root.copy("tree", "copy"),
    lambda: stream("w", "x" * 1000),
    lambda: stream("ab", bytes(1000)),
    careless,
):
    try:
        act()
    except OSError as error:
        print(error.errno, root.read_text("file"), *sorted(os.listdir(sys.argv[1])))
"""


def test_a_file_size_limit_leaves_the_old_file(top):
    code = OVERFILL.format(limit="import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))")
    assert subprocess.check_output(program(code, top), text=True) == f"{errno.EFBIG} old file tree\n" * 7


def test_a_full_disk_leaves_the_old_file(top):
    mounted = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=256k none "$0" && exec "$@"', top]
    if subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("needs user namespaces")
    output = subprocess.check_output([*mounted, *program(OVERFILL.format(limit=""), top)], text=True)
    assert output == f"{errno.ENOSPC} old file tree\n" * 7


def test_parallel_updates_and_appends_from_threads_all_land(root, top, file):
    def add(n):
        root.update("file", lambda old: old + b" %d" % n) if n % 2 else root.write_text("file", f" {n}", append=True)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(60)))
    assert sorted(file.read_text().split()) == sorted(["old", *map(str, range(60))])


@pytest.mark.slow
def test_parallel_updates_from_processes_all_land(top, file):
    file.write_text("0")
    code = (
        "print(flush=True); sys.stdin.read()\nfor _ in range(40): root.update('file', lambda n: b'%d' % (int(n) + 1))"
    )
    workers = [subprocess.Popen(program(code, top), stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(4)]
    for worker in workers:
        with worker.stdout:
            worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait() for worker in workers] == [0] * 4
    assert file.read_text() == "160"


def test_update_leaves_the_file_alone_if_unchanged_too_large_or_failing(root, file):
    inode = file.stat().st_ino
    root.update("file", bytes.lower)
    with pytest.raises(OSError, match="too large"):
        root.update("file", bytes.upper, max_bytes=2)
    with pytest.raises(ValueError, match="invalid literal"):
        root.update("file", int)
    assert (file.stat().st_ino, file.read_text()) == (inode, "old")


@pytest.mark.parametrize("mode", ["w", "wb", "a", "ab", "x", "xb"])
def test_a_stream_is_published_only_by_a_clean_close(root, top, file, snapshot, drafts, mode):
    name, data = "new" if "x" in mode else "file", b"data" if "b" in mode else "data"
    with pytest.raises(KeyError), root.open(name, mode) as stream:
        stream.write(data)
        stream.flush()
        raise KeyError
    root.open(name, mode).write(data)
    if "b" not in mode:
        for options in ({"newline": "?"}, {"encoding": "hex"}, {"encoding": "unknown"}):
            with pytest.raises((ValueError, LookupError)):
                root.open(name, mode, **options)
    assert snapshot(top) == {"file": "old"}
    with root.open(name, mode) as stream:
        stream.write(data)
    stream.close()
    assert snapshot(top) == {"file": "old", name: "olddata" if "a" in mode else "data"}


@pytest.mark.parametrize(("mode", "code"), [("x", errno.EEXIST), ("a", errno.EBUSY)])
def test_a_stream_does_not_overwrite_what_arrived_meanwhile(root, top, snapshot, drafts, mode, code):
    with pytest.raises(OSError) as caught, root.open("file", mode) as stream:
        stream.write("ours")
        (top / "file").write_text("theirs")
    assert (caught.value.errno, snapshot(top)) == (code, {"file": "theirs"})


@pytest.mark.parametrize("stored", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "utf-8"])
def test_appending_keeps_the_byte_order_and_adds_no_second_mark(root, top, file, stored):
    encoding = stored[:6] if stored != "utf-8" else "utf-8-sig"
    file.write_bytes("\ufeffa\r\n".encode(stored))
    root.write_text("file", "é", encoding, append=True)
    with root.open("file", "a", encoding=encoding) as stream:
        stream.write("z")
    assert file.read_bytes() == "\ufeffa\r\néz".encode(stored)
    root.write_text("new", "é", encoding, append=True)
    assert (top / "new").read_bytes() == "é".encode(encoding)


@pytest.mark.parametrize("kind", ["fifo", "socket"])
def test_special_files_are_refused_without_waiting(root, rewrite, top, monkeypatch, kind):
    monkeypatch.chdir(top)
    with socket.socket(socket.AF_UNIX) as listener:
        os.mkfifo(kind) if kind == "fifo" else listener.bind(kind)
    for act in (root.read_bytes, rewrite, lambda path: root.copy(path, "copy")):
        with pytest.raises(AccessDenied, match="not a regular file"):
            act(kind)
    assert [(entry.name, entry.kind) for entry in root.scandir()] == [(kind, "special")]
    root.remove(kind)
    assert not os.listdir(top)
