"""What confine() refuses, what it reports, and what it leaves readable."""

import errno
import struct

import pytest

from safemcp.core.linux import landlock

pytestmark = pytest.mark.also_as_root

ABI = landlock.probe().abi
TRY = """
{setup}
code = outcome(lambda: confine({arguments}))
answer([code, outcome(lambda: open("out/file"))])
"""
HOST_WITHOUT = """
from safemcp.core.linux import privileges, seccomp
from safemcp.core.confine import allowlists as s
bpf = seccomp.build([rule for rule in s.BASE + s.EXEC + s.calls("prlimit64") if rule.name != {!r}])
privileges.forbid_new_privileges()
seccomp.load(bpf)
"""


@pytest.mark.parametrize(
    ("setup", "arguments", "cap", "code"),
    [
        ("", "Policy(write=['rw'], deny=['.env'])", "", "unenforceable-rule"),
        ("", "Policy(write=['rw'], read=['rw/file'])", "", "unenforceable-rule"),
        ("", "Policy()", 0, "no-landlock"),
        ("", "Policy()", "-1", "bad-abi-cap"),
        ("", "Policy()", "three", "bad-abi-cap"),
        ("sys.modules['pyseccomp'] = None", "Policy()", "", "no-libseccomp"),
        ("sys.platform = 'darwin'", "Policy()", "", "unsupported-platform"),
        (HOST_WITHOUT.format("seccomp"), "Policy()", "", "no-seccomp"),
        (HOST_WITHOUT.format("landlock_create_ruleset"), "Policy()", "", "no-landlock"),
        (HOST_WITHOUT.format("landlock_restrict_self"), "Policy()", "", "confinement-failed"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_what_cannot_be_enforced_is_refused(python, setup, arguments, cap, code):
    assert python(TRY.format(setup=setup, arguments=arguments), abi=cap) == [code, "ok"]


REPORT = """
import socket
report = confine({})
states = {{protection.name: protection.state for protection in report.protections}}
assert all(text in str(report) for text in (*states, *report.gaps, *report.warnings, *report.readable))
answer([states, report.warnings, outcome(lambda: open("out/file")), outcome(socket.socket)])
"""


def test_rules_left_to_root_are_reported_as_such(python):
    states, warnings, *acts = python(
        REPORT.format("Policy(write=['rw'], read=['rw/file'], deny=['.env']), rules_via_root=True")
    )
    assert (states["deny"], states["nested-read-only"], states["files"]) == ("library-only", "library-only", "enforced")
    assert (warnings, acts) == ([], ["EACCES", "EPERM"])


@pytest.mark.parametrize(
    ("layer", "files", "network", "acts"),
    [
        ("landlock", "waived", "enforced", ["ok", "EPERM"]),
        # Landlock judges truncation from ABI 3, and TCP from ABI 4.
        ("seccomp", "enforced" if ABI >= 3 else "partial", "partial" if ABI >= 4 else "waived", ["EACCES", "ok"]),
    ],
    ids=["landlock", "seccomp"],
)
def test_a_waived_layer_is_reported_and_the_other_holds(python, layer, files, network, acts):
    states, warnings, *outcomes = python(REPORT.format(f"Policy(without=[{layer!r}])"))
    assert (states[layer], states["files"], states["network"], outcomes) == ("waived", files, network, acts)
    assert [layer in warning.lower() for warning in warnings] == [True]


def test_a_cap_is_reported(python):
    [warning] = python(REPORT.format("Policy()"), abi=1)[1]
    assert "capped at ABI 1" in warning


def test_each_version_adds_to_the_one_before():
    assert landlock.features_at(0) == set()
    assert landlock.features_at(3) == {"files", "refer", "truncate"}
    assert landlock.features_at(6) - landlock.features_at(5) == {"signals", "abstract-unix"}
    assert landlock.features_at(99) == set(landlock.FEATURES)


def test_a_kernel_that_reports_scopes_and_rejects_them_is_not_believed(monkeypatch):
    real = landlock.syscall

    def backport(nr, attributes, *args):
        if attributes and struct.unpack("=QQQ", attributes)[2]:
            raise OSError(errno.EINVAL, "")
        return real(nr, attributes, *args)

    monkeypatch.setattr(landlock, "syscall", backport)
    support = landlock.probe()
    assert support.features == landlock.features_at(support.abi) - {"signals", "abstract-unix"}


@pytest.mark.parametrize("start", [["out/main.py"], ["-m", "out.main"]])
def test_imports_stay_possible_without_opening_the_users_directories(python, tmp_path, start):
    for name in ("library", "home/me", "elsewhere/package"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "late.py").write_text("")
    (tmp_path / "home/me/file").write_text("")
    (tmp_path / "elsewhere/package/__init__.py").write_text("")
    (tmp_path / "out/main.py").write_text(f"""
import json, os, sys
from safemcp import Policy, confine
top = {str(tmp_path)!r}
sys.path.append(top + "/elsewhere")
import package
sys.path[-1:] = ["/", "", top + "/ro"]
sys.path.insert(0, top + "/library")
os.chdir("ro")
confine(Policy())
import late, package.late
def readable(name):
    try:
        return bool(open(top + "/" + name))
    except PermissionError:
        return False
print(json.dumps([name for name in ("rw/file", "ro/file", "library/late.py") if readable(name)]))
""")
    assert python(args=start) == ["library/late.py"]


def test_the_home_directory_and_its_ancestors_are_never_runtime(python, tmp_path):
    (tmp_path / "out/me").mkdir()
    code = """
        sys.path += ["out", "out/me"]
        confine(Policy())
        answer([outcome(lambda: os.listdir(path)) for path in ("out", "out/me")])
    """
    assert python(code) == ["ok", "ok"]
    assert python(code, env={"HOME": str(tmp_path / "out/me")}) == ["EACCES", "EACCES"]


def test_the_building_blocks_import_little(python):
    code = """
import json, sys
from safemcp.core.linux import landlock, privileges, seccomp
from safemcp.core.confine import allowlists
print(json.dumps([name for name in ("pyseccomp", "safemcp.core.policy", "mcp") if name in sys.modules]))
"""
    assert python(args=["-c", code]) == []


def test_a_notify_rule_reaches_the_listener(python):
    # With its listener closed, a trapped call fails with ENOSYS; one that no rule matches gets EPERM.
    assert python("""
        from safemcp.core.linux import privileges, seccomp
        from safemcp.core.confine import allowlists
        bpf = seccomp.build(allowlists.BASE, notify=allowlists.one_of("kill", 1, 0))
        privileges.forbid_new_privileges()
        os.close(seccomp.load_and_listen(bpf))
        answer([outcome(lambda: os.kill(os.getpid(), number)) for number in (0, 18)])
    """) == ["ENOSYS", "EPERM"]
