"""What the kernel stops and what it lets through, at every Landlock version."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.also_as_root

HERE = Path(__file__).parent


def test_the_forbidden_acts_succeed_unconfined(python):
    result = python(args=[HERE / "forbidden_acts.py", "free"])
    assert {name: code for name, code in result["outcomes"].items() if code != "ok"} == {}
    assert result["traces"] == {"files": True, "process": True, "network": True}


def test_the_forbidden_acts_fail_confined_and_leave_no_trace(python, abi):
    result = python(args=[HERE / "forbidden_acts.py", "confined"], abi=abi)
    allowed = {name for name, code in result["outcomes"].items() if code not in ("EACCES", "EPERM", "EXDEV", "ENOSYS")}
    # With the signal scope an owner may be set, and the kernel then withholds the signal.
    assert allowed == ({"set owner", "set owner, high bit"} if abi >= 6 else set())
    assert result["traces"] == {"files": False, "process": False, "network": False}


def test_ordinary_work_succeeds(python, abi):
    assert python(args=[HERE / "ordinary_work.py"], abi=abi) == abi


def test_a_link_out_of_a_grant_leads_nowhere(python, tmp_path):
    (tmp_path / "rw/link").symlink_to(tmp_path / "out/file")
    assert python("""
        before = outcome(lambda: open("rw/link"))
        confine(Policy(write=["rw"]))
        answer([before, outcome(lambda: open("rw/link", "w"))])
    """) == ["ok", "EACCES"]
    assert (tmp_path / "out/file").read_text() == "out"


def test_without_a_write_grant_no_metadata_changes(python, tmp_path):
    assert python("""
        fd = os.open("ro/file", os.O_RDONLY)
        os.fchmod(fd, 0o600)
        confine(Policy(read=["ro/file"]))
        acts = [lambda: os.fchmod(fd, 0o777), lambda: os.utime(fd), lambda: os.setxattr(fd, "user.a", b"")]
        answer([open("ro/file").read(), *map(outcome, acts)])
    """) == ["ro", "EPERM", "EPERM", "EPERM"]
    assert (tmp_path / "ro/file").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("cap", "without"), [("", []), (2, []), ("", ["openat2"])])
def test_the_report_tells_the_truth_about_access_mode_3(python, cap, without):
    result, reported = python(
        f"""
        import struct
        sys.path.append(HERE)
        from raw import syscall
        report = confine(Policy(write=["rw"], without={without}))
        result = outcome(lambda: syscall(437, -100, b"out/file", struct.pack("QQQ", 3, 0, 0), 24))
        answer([result, any("access mode 3" in gap for gap in report.gaps)])
        """,
        abi=cap,
    )
    assert reported == (result == "ok")
    if cap or without:
        assert result == "ENOSYS"


def test_namespace_flags_and_unlisted_calls_are_refused(python):
    # Each call has arguments that the kernel itself rejects, so the error shows who answered.
    before, after = python("""
        sys.path.append(HERE)
        from raw import number, syscall
        NEWUSER, FS = 0x10000000, 0x200
        calls = [(number(56, 220), NEWUSER | FS, 0, 0, 0, 0), (435, None, 0), (number(101, 117), 2, 0, 0, 0)]
        results = lambda: [outcome(lambda: syscall(*call)) for call in calls]
        before = results()
        confine(Policy())
        answer([before, results()])
    """)
    assert before == ["EINVAL", "EINVAL", "ESRCH"]
    assert after == ["EPERM", "ENOSYS", "EPERM"]


def test_an_x32_call_kills_the_process():
    code = "import safemcp as s; import ctypes; s.confine(s.Policy()); ctypes.CDLL(None).syscall(0x40000027)"
    code = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); " + code
    status = subprocess.run([sys.executable, "-c", code], capture_output=True).returncode
    assert status == (-signal.SIGSYS if os.uname().machine == "x86_64" else 0)  # elsewhere, only an unknown call


def test_confining_again_narrows_and_never_widens(python):
    assert python("""
        confine(Policy(write=["rw", "ro"]))
        confine(Policy(read=["ro"], write=["out"]))
        answer([outcome(lambda: open(f"{name}/file")) for name in ("ro", "rw", "out")])
    """) == ["ok", "EACCES", "EACCES"]


def test_other_threads_are_bound_or_nothing_changes(python, abi):
    result = python(
        """
        import socket
        from concurrent.futures import ThreadPoolExecutor
        from safemcp.core.linux.privileges import drop_capabilities
        drop_capabilities()
        acts = [lambda: open("out/file"), socket.socket]
        with ThreadPoolExecutor(1) as pool:
            assert list(pool.map(outcome, acts)) == ["ok", "ok"]
            answer([outcome(lambda: confine(Policy())), *pool.map(outcome, acts), *map(outcome, acts)])
        """,
        abi=abi,
    )
    assert result == (["ok", *["EACCES", "EPERM"] * 2] if abi >= 8 else ["unbound-threads", *["ok"] * 4])


@pytest.mark.root
def test_threads_with_capabilities_are_refused_until_they_end(python):
    assert python("""
        import threading
        status = lambda: [line for line in open("/proc/self/status") if line.startswith(("Cap", "NoNew", "Seccomp"))]
        before, stop = status(), threading.Event()
        thread = threading.Thread(target=stop.wait)
        thread.start()
        refused = outcome(lambda: confine(Policy()))
        unchanged = status() == before
        stop.set()
        thread.join()
        answer([refused, unchanged, outcome(lambda: confine(Policy()))])
    """) == ["unbound-threads", True, "ok"]


@pytest.mark.root
@pytest.mark.parametrize(
    ("arguments", "owner", "kept"),
    [
        ("Policy(write=['rw'])", 0, 0),
        ("Policy(write=['rw'])", 12345, 0b11011),
        ("Policy(read=['rw/file'])", 12345, 0b10),
        ("Policy(write=['rw']), rules_via_root=True", 0, 0b11011),
    ],
)
def test_root_keeps_only_the_file_capabilities_that_it_needs(python, tmp_path, arguments, owner, kept):
    os.chown(tmp_path / "rw", owner, owner)
    (tmp_path / "rw").chmod(0o700)
    sets, reported, runtime_owners = python(f"""
        status = open("/proc/self/status")
        report = confine({arguments})
        assert open("rw/file").read() == "rw"
        from pathlib import Path
        owners = [place.stat().st_uid for path in map(Path, report.readable) for place in (path, *path.parents)]
        answer([{{line[3:6]: int(line[7:], 16) for line in status if line[:3] == "Cap"}}, report.capabilities, owners])
    """)
    if any(runtime_owners):  # a checkout that another user owns
        kept = kept or 0b11011
    assert sets == {"Inh": 0, "Prm": kept, "Eff": kept, "Bnd": 0, "Amb": 0}
    assert len(reported) == kept.bit_count()


@pytest.mark.root
def test_a_write_grant_does_not_allow_device_nodes(python, tmp_path):
    # The ruleset alone, with CAP_MKNOD still held, so that only Landlock can be what refuses.
    assert python("""
        from safemcp.core.linux import landlock
        make_null = lambda path: outcome(lambda: os.mknod(path, 0o20600, os.makedev(1, 3)))
        before = make_null("rw/before")
        with landlock.Ruleset(landlock.probe().features) as ruleset:
            ruleset.allow(os.open("rw", os.O_PATH), landlock.WRITE)
            ruleset.restrict()
        answer([before, make_null("rw/after"), outcome(lambda: open("rw/plain", "w"))])
    """) == ["ok", "EACCES", "ok"]
    assert not (tmp_path / "rw/after").exists()
