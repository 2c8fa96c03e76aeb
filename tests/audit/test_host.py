import json
import os
import subprocess
import sys

import pytest

from safemcp.audit.model._finding import Severity, Unreadable
from safemcp.audit.readers._this_machine import audit_self

pytestmark = pytest.mark.also_as_root

FIRST = {"pid": 4026531836, "ipc": 4026531839, "uts": 4026531838, "net": 4026531833}
ALL, DOCKERS = "000001ffffffffff", "00000000a80425fb"
MACHINE = ["8:1 / / rw - ext4", "0:2 / /proc rw - proc", "0:3 / /sys rw - sysfs", "0:4 / /sys/fs/cgroup rw - cgroup2"]
DOCKER = [
    "0:1 / / rw - overlay",
    "0:2 / /proc rw - proc",
    "0:2 /sys /proc/sys ro - proc",
    "0:3 / /sys ro - sysfs",
    "0:4 / /sys/fs/cgroup ro - cgroup2",
    "8:1 /var/lib/docker/containers/1/hosts /etc/hosts rw - ext4",
    "8:1 /var/lib/docker/volumes/data/_data /data rw - ext4",
    "8:1 /usr/libexec/docker-init /sbin/docker-init ro - ext4",
    "8:1 /home/me/my\\040project /work rw shared:1 - ext4",
    "8:16 / /claim rw - ext4",
]


@pytest.fixture
def audit(tmp_path):
    def run(mounts, *, uid=0, caps=DOCKERS, seccomp=2, first=(), least=Severity.HIGH, **files):
        (own := tmp_path / "proc/self").joinpath("ns").mkdir(parents=True)
        for name, number in FIRST.items():
            (own / "ns" / name).symlink_to(f"{name}:[{number if name in first else 4026532999}]")
        (own / "status").write_text(f"Uid:\t{uid}\t{uid}\t{uid}\t{uid}\nCapBnd:\t{caps}\nSeccomp:\t{seccomp}\n")
        (own / "mountinfo").write_text("".join(f"1 1 {mount} source rw\n" for mount in mounts))
        for name, text in ({"uid_map": "0 0 4294967295"} | files).items():
            (tmp_path / "proc/version" if name == "version" else own / name).write_text(text)
        return {finding.rule for finding in audit_self(tmp_path) if finding.severity >= least}

    return run


@pytest.mark.parametrize(
    ("mounts", "state", "expected"),
    [
        (MACHINE, {"uid": 1000, "caps": ALL, "seccomp": 0, "first": FIRST, "least": Severity.LOW}, ""),
        (MACHINE, {"caps": ALL, "seccomp": 0, "first": FIRST, "least": Severity.LOW}, "root-user"),
        (MACHINE, {"uid": 1000, "caps": ALL, "seccomp": 0, "version": "6.6-microsoft-standard-WSL2"}, ""),
        (DOCKER, {}, ""),
        (DOCKER, {"uid": 1000, "seccomp": 0}, ""),
        (DOCKER, {"caps": ALL, "uid_map": "0 1000 1\n1 100000 65536"}, ""),
        ([*MACHINE[:3], "0:4 / /sys/fs/cgroup rw - cgroup"], {"version": "4.19.0-gvisor"}, ""),
        ([*DOCKER[:2], "0:3 / /sys rw - sysfs"], {"caps": ALL}, "privileged proc-writable"),
        (DOCKER, {"caps": "00000000a82425fb"}, "capability"),
        (DOCKER, {"first": ["pid"]}, "host-namespace"),
        (DOCKER, {"environ": "A=b\0LD_PRELOAD=/x.so\0"}, "ld-preload"),
        ([*DOCKER, "0:9 /docker.sock /run/docker.sock ro - tmpfs"], {}, "runtime-socket"),
        ([*DOCKER, "8:1 / /host rw - ext4"], {}, "host-mount"),
        ([*DOCKER, "8:1 /etc /e rw - ext4"], {}, "host-mount"),
        ([*DOCKER, "0:9 / /sys/fs/cgroup/rdma rw - cgroup"], {}, "cgroup-writable"),
    ],
)
def test_on_a_made_up_proc(audit, mounts, state, expected):
    assert audit(mounts, **state) == set(expected.split())


def test_without_proc_nothing_is_called_clean(tmp_path):
    with pytest.raises(Unreadable, match="/proc"):
        list(audit_self(tmp_path))


def in_namespaces(flags, script, *arguments):
    script += '; exec "$0" -m safemcp audit --self --format json'
    argv = ["unshare", *flags, "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec", script, sys.executable]
    done = subprocess.run([*argv, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1), done.stderr
    return {finding["rule"] for finding in json.loads(done.stdout)["findings"]}


def test_in_a_real_user_namespace_a_mounted_socket_is_seen(tmp_path):
    (tmp_path / "docker.sock").touch()
    flags = ["--map-root-user", "--net", "--ipc", "--uts"]
    before = in_namespaces(flags, "true")
    after = in_namespaces(flags, 'mount --bind "$1" "$1"', str(tmp_path / "docker.sock"))
    assert after - before == {"runtime-socket"}
    assert not before & {"privileged", "capability", "host-namespace", "open-egress"}


def test_root_of_an_outer_user_namespace_is_not_the_real_root():
    found = in_namespaces(["--map-root-user", "unshare", "--map-root-user"], "true")
    assert ("proc-writable" in found) == (os.geteuid() == 0)


@pytest.mark.root
def test_in_real_namespaces_a_writable_proc_is_seen_until_it_is_closed():
    assert "proc-writable" in in_namespaces([], "true")
    assert "proc-writable" not in in_namespaces([], "mount --bind -o ro /proc/sys /proc/sys")
