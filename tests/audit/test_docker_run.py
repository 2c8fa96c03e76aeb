import shlex

import pytest

from safemcp.audit.model._finding import Unreadable
from safemcp.audit.readers._docker_run import container_from_argv
from safemcp.audit.rules._containers import audit_container


def rules(argv):
    return {finding.rule for finding in audit_container(container_from_argv(argv, 1))}


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        *((each, "privileged") for each in ("--privileged", "--privileged=True", "--rm -it --init --privileged=1")),
        ("--name x -p 80:80 -w /w --some-future-option 1 --privileged", "privileged"),
        *((each, "host-mount") for each in ("-v /:/h", "-v=/:/h", "-v/:/h", "-itv /:/h", "--volume=/etc:/h")),
        ("--mount Type=BIND,Source=/,Target=/h", "host-mount"),
        ("--mount type=volume,dst=/h,volume-opt=o=bind,volume-opt=device=/etc", "host-mount"),
        ("--device /dev/sda:/dev/x", "host-mount"),
        ("--mount type=bind,src=/var/run/docker.sock,dst=/s,ro", "runtime-socket"),
        ("--device-cgroup-rule 'a *:* rwm'", "host-mount"),
        ("--use-api-socket", "runtime-socket"),
        *((each, "capability") for each in ("--cap-add sys_admin", "--cap-add=CHOWN,CAP_SYS_MODULE")),
        *((each, "host-namespace") for each in ("--pid host", "--net=host", "--network name=host", "--ipc=host")),
        ("--security-opt seccomp:unconfined", "unconfined-profile"),
        *((each, "root-user") for each in ("-u0", "-u root", "--user=0:0")),
        *((each, "gpu-toolkit") for each in ("--gpus all", "--runtime=nvidia", "--device nvidia.com/gpu=all")),
        ("-ie LD_PRELOAD=/x.so", "ld-preload"),
    ],
)
def test_each_spelling(options, rule):
    assert rule in rules(shlex.split(f"docker run {options} image"))
    assert rule not in rules(shlex.split(f"docker run image {options}"))


@pytest.mark.parametrize(
    "line",
    [
        "/usr/bin/podman --log-level debug container run --privileged image",
        "Docker.EXE -H ssh://box create --privileged image",
        "sudo -u me env A=b timeout 5 nerdctl run --privileged image",
        "bash -lc 'cd /x&&exec docker run 2>/dev/null -u $(id -u):$(id -g) \\\n --privileged image | tee log'",
        "sh -c 'docker pull image\ndocker run \"$@\"' sh --privileged image",
        "cmd /C 'docker run --privileged image'",
        "wsl -d Debian -- docker run --privileged image",
    ],
)
def test_through_wrappers(line):
    container = container_from_argv(shlex.split(line), 1)
    assert container.privileged
    assert container.image.value == "image"


def test_what_is_harmless_or_no_container():
    assert not rules(shlex.split("docker run --privileged --privileged=false -v data:/d -e --privileged image"))
    for line in ("docker ps", "docker", "echo docker run --privileged x", "sh -c", "env", ""):
        assert container_from_argv(shlex.split(line), 1) is None


@pytest.mark.parametrize(
    "argv",
    [
        ["docker", "run", "${FLAGS}", "--privileged", "x"],
        ["docker", "run", "--pid host", "x"],
        ["sh", "-c", "docker run 'x"],
        ["env"] * 5000,
        ["sh", "-c", "x " * 100_000],
    ],
)
def test_what_cannot_be_read_is_not_called_clean(argv):
    with pytest.raises(Unreadable):
        container_from_argv(argv, 1)
